"""A function's body as a list of instructions, with every name resolved."""

import re
from collections import ChainMap, Counter
from dataclasses import dataclass, field
from typing import NamedTuple, cast

from rotadj_emulator._errors import NotEmulatedError
from rotadj_emulator._ptx.declarations import NAME, SPACES, Immediate, Variable, declared, immediate
from rotadj_emulator._ptx.module import Function, Line, Module

_STATEMENT = re.compile(
    rf"\s*(?:(?P<brace>[{{}}])|\.loc\s(?P<loc>[^\n]*)|(?P<label>{NAME})\s*:(?!:)|(?P<text>[^;]+);)"
)
_INSTRUCTION = re.compile(rf"(?:@(!?{NAME})\s+)?([\w.:]+)\s*(.*)", re.S)
_OPERAND = re.compile(r"(?:\{[^}]*\}|\([^)]*\)|\[[^]]*\]|[^,])+")


@dataclass(eq=False)
class Label:
    position: int
    """The index of the instruction that follows the label."""
    targets: list["Operand"] = field(default_factory=list)
    """The labels in the jump table, if this label names one."""


class Negated(NamedTuple):
    predicate: "Operand"


class Offset(NamedTuple):
    """The operand `[base+offset]` in a memory access, or `base+offset` elsewhere."""

    base: "Operand"
    offset: int


Operand = Variable | Function | Label | Immediate | Negated | Offset | list["Operand"] | str
"""A list is a vector, an argument list or a pair `a|b`. A string is a name that PTX predefines."""

_WRAPPED = Negated, Offset
_HAVE_NO_RESULT = "st", "red", "bra", "brx", "bar", "barrier", "nanosleep", "cp", "stmatrix"

Scope = ChainMap[str, Variable | Function | Label]


@dataclass(eq=False, slots=True)
class Instruction:
    opcode: str
    modifiers: list[str]
    operands: list[Operand]
    guard: Operand | None
    lines: tuple[Line, ...]
    """The instruction's source line, followed by those of the calls that it was inlined at."""
    number: int = -1
    """Its number among the instructions of a kernel, and then of the functions that it calls."""
    leaves: list[Operand] = field(init=False)

    def __post_init__(self) -> None:
        self.leaves = leaves(self.operands)

    @property
    def name(self) -> str:
        return ".".join([self.opcode, *self.modifiers])

    @property
    def results(self) -> list[Operand]:
        """The leaves that it writes. They come first among its `leaves`."""
        return [] if self.opcode in _HAVE_NO_RESULT else leaves(self.operands[:1])

    @property
    def predicate(self) -> Variable:
        return cast(Variable, getattr(self.guard, "predicate", self.guard))

    def is_in(self, *spaces: str) -> bool:
        """Whether it names one of these state spaces, or a part of one such as `shared::cta`."""
        return any(each.startswith(spaces) for each in self.modifiers)


def made(name: str, *operands: Operand, like: Instruction | None = None) -> Instruction:
    """An instruction that the translator adds. It has the guard and the lines of `like`."""
    opcode, *modifiers = name.split(".")
    guard, lines = (like.guard, like.lines) if like else (None, ())
    return Instruction(opcode, modifiers, list(operands), guard, lines)


def negated(guard: Operand) -> Operand:
    return guard.predicate if isinstance(guard, Negated) else Negated(guard)


class Body:
    """A function's instructions, labels and variables, read from its text."""

    def __init__(self, function: Function, module: Module) -> None:
        self.function = function
        self.variables: list[Variable] = []
        """What the body declares, apart from registers."""
        self.labels: list[Label] = []
        self._statements: list[tuple[str, Scope, tuple[Line, ...]]] = []
        self._tables: list[tuple[str, Scope, Label]] = []
        self._inlined: dict[tuple[int, ...], tuple[Line, ...]] = {}
        signature = {each.name: each for each in function.results + function.parameters}
        self._read(ChainMap({}, {**module.variables, **module.functions, **signature}))
        # A label may be used before it is defined, so names are resolved last.
        self.instructions = [_instruction(*statement) for statement in self._statements]
        for text, scope, label in self._tables:
            label.targets = _operands(text, scope)
        if function.is_kernel:
            self._name_parameters()

    def _name_parameters(self) -> None:
        """Make a load name its parameter, where it goes through a register that only holds that.

        The pointers in a struct then keep their origins.
        """
        parameters, holds = set(self.function.parameters), dict[Operand, Variable]()
        for each in self.instructions:
            source = each.operands[1] if each.opcode == "mov" else None
            if isinstance(source, Variable) and source in parameters:
                holds[leaves(each.operands[0])[0]] = source
        if not holds:
            return
        writes = Counter(leaf for each in self.instructions for leaf in leaves(each.operands[:1]))
        for each in self.instructions:
            match each.opcode, each.operands:
                case "ld", [_, Offset(base, offset)] if "param" in each.modifiers:
                    if base in holds and writes[base] == 1 and 0 <= offset < holds[base].size:
                        each.operands[1] = Offset(holds[base], offset)
                        each.leaves[-1] = holds[base]

    def _read(self, scope: Scope) -> None:
        lines: tuple[Line, ...] = ()
        for found in _STATEMENT.finditer(self.function.body):
            text = found["text"]
            if found["brace"]:
                scope = scope.new_child() if found["brace"] == "{" else scope.parents
            elif found["loc"]:
                lines = self._lines(found["loc"])
            elif found["label"]:
                self.labels.append(Label(len(self._statements)))
                scope[found["label"]] = self.labels[-1]
            elif text.startswith(".branchtargets"):
                self._tables.append((text.split(None, 1)[1], scope, self.labels[-1]))
            elif text.startswith(tuple(f".{space}" for space in SPACES)):
                for variable in declared(text):
                    scope[variable.name] = variable
                    self.variables += [variable] * (variable.space != "reg")
            elif not text.startswith((".pragma", ".callprototype", ".calltargets")):
                self._statements.append((text, scope, lines))

    def _lines(self, directive: str) -> tuple[Line, ...]:
        """The source line of a `.loc` directive, and those of the calls that it was inlined at."""
        triples = re.findall(r"\b(\d+)\s+(\d+)\s+(\d+)", directive)
        own, *caller = (tuple(map(int, each)) for each in triples)
        places = [Line(self.function.files.get(file, ""), line) for file, line, _ in (own, *caller)]
        callers = self._inlined.get(caller[0], places[1:]) if caller else ()
        self._inlined[own] = (places[0], *callers)
        return self._inlined[own]


def _instruction(text: str, scope: Scope, lines: tuple[Line, ...]) -> Instruction:
    if not (found := _INSTRUCTION.match(text)):
        raise NotEmulatedError(f"the PTX statement `{text}`")
    opcode, *modifiers = found[2].split(".")
    guard = _operand(found[1], scope) if found[1] else None
    return Instruction(opcode, modifiers, _operands(found[3], scope), guard, lines)


def _operands(text: str, scope: Scope) -> list[Operand]:
    return [_operand(part.strip(), scope) for part in _OPERAND.findall(text) if part.strip()]


def _operand(text: str, scope: Scope) -> Operand:
    for names in scope.maps:
        if text in names:
            return names[text]
    if text[0] in "{(":
        return _operands(text[1:-1], scope)
    if text[0] == "[" and "," in text:  # A tensor map and coordinates.
        return _operands(text[:-1].replace(",", "],", 1), scope)
    if "|" in text:
        return _operands(text.replace("|", ","), scope)
    if text[0] == "!":
        return Negated(_operand(text[1:], scope))
    if text[0] != "[" and (number := immediate(text)):
        return number
    if found := re.fullmatch(r"\[?\s*([\w$%]+)\s*(?:\+?\s*(-?\w+))?\s*\]?", text):
        if text[0] == "[" or found[2]:
            return Offset(_operand(found[1], scope), int(found[2] or "0", 0))
        return _numbered_register(text, scope)
    return text


def _numbered_register(name: str, scope: Scope) -> Operand:
    """Resolve a name such as `%r5` to a variable of its own, in the scope that declared `%r<8>`."""
    key = name.rstrip("0123456789") + "<>"
    for names in scope.maps:
        if isinstance(run := names.get(key), Variable):
            names[name] = Variable(name, run.space, run.type, run.size, run.alignment)
            return names[name]
    return name


def elements_of(operand: Operand) -> list[Operand]:
    return operand if isinstance(operand, list) else [operand]


def leaves(operand: Operand) -> list[Operand]:
    """The names and numbers that an operand is made of."""
    if not isinstance(operand, list):
        return leaves(operand[0]) if isinstance(operand, _WRAPPED) else [operand]
    found: list[Operand] = []
    for part in operand:
        found += [part] if type(part) is Variable else leaves(part)
    return found
