"""Following undefined values: a register that nothing wrote, or a shuffle from an absent lane.

Each register that might hold one gets a shadow, which is true in the lanes where it does. Such a
value is a hazard only if it reaches global memory, or decides an address or a branch. Bits are not
followed one by one, so what is packed from parts is undefined only if all of them are.
The instructions that keep the shadows are at the end of this file.
"""

from collections.abc import Callable, Iterable
from functools import partial, reduce
from operator import and_, or_

from rotadj_emulator._compiler.basic_blocks import BasicBlock
from rotadj_emulator._compiler.statements import Statement
from rotadj_emulator._compiler.step import Step, opcode
from rotadj_emulator._llvm import Value
from rotadj_emulator._ptx.body import Instruction, Offset, Operand, leaves, made
from rotadj_emulator._ptx.declarations import PRED, Immediate, Variable, register
from rotadj_emulator._ptx.flow import ENDS, grouped
from rotadj_emulator._runtime.requests import Request
from rotadj_emulator._runtime.rows import WARP

_PACKS = {"mov", "prmt", "bfi", "and", "or", "lop3", "shf"}
_GIVE_DEFINED = {"ld", "ldu", "atom", "ldmatrix", "wmma", "mma", "wgmma", "movmatrix", "mbarrier"}
_GIVE_DEFINED |= {"vote", "match", "redux", "bar", "barrier", "call", "$pass", "$unspill"}
"""The opcodes whose results are not computed from the lane's own registers."""
_DECIDE = {"$branch", *ENDS}


class Undefined:
    """The shadows of one function's registers."""

    def __init__(self, blocks: dict[BasicBlock, list[Statement]], blank: list[Variable]) -> None:
        self._blocks, self._blank = blocks, [each for each in blank if each.space == "reg"]
        statements = [each for block in blocks.values() for each in block]
        shuffles = (each for each in statements if each.instruction.opcode == "shfl")
        pending = [*self._blank, *(_written(each)[0] for each in shuffles)]
        self._shadows, self._is_in_memory = dict[Operand, Variable](), False
        if not pending:
            return
        self._never_written = set(self._blank).difference(*map(_written, statements))
        used = ((each, [*each.reads, *leaves(each.instruction.guard or [])]) for each in statements)
        readers = grouped((variable, each) for each, variables in used for variable in variables)
        while pending:
            if (variable := pending.pop()) not in self._shadows:
                self._shadows[variable] = register(PRED)
                for each in readers[variable]:
                    pending += self._reached(each, statements)

    def _reached(self, reader: Statement, statements: list[Statement]) -> list[Variable]:
        """The registers that an undefined operand of an instruction may get to."""
        if _may_be_private(reader.instruction, "st") and not self._is_in_memory:
            self._is_in_memory = True
            loads = (each for each in statements if _may_be_private(each.instruction, "ld"))
            return [variable for each in loads for variable in _written(each)]
        return [] if reader.instruction.opcode in _GIVE_DEFINED else _written(reader)

    def follow(self, statement_of: Callable[[Instruction], Statement]) -> bool:
        """Add the instructions that keep the shadows, and return whether there are any."""
        for number, statements in enumerate(self._blocks.values() if self._shadows else ()):
            starts = [made("mov.pred", self._shadows[each], Immediate(1)) for each in self._blank]
            followed = [statements[0], *map(statement_of, starts * (number == 0))]
            for each in statements[1:]:
                before, after = self._updates(each)
                followed += map(statement_of, [*self._checks(each), *before])
                followed += [each, *map(statement_of, after)]
            statements[:] = followed
        return bool(self._shadows)

    def _of(self, operands: Iterable[Operand]) -> list[Operand]:
        return [self._shadows[each] for each in operands if each in self._shadows]

    def _or_false(self, operand: Operand) -> Operand:
        return self._shadows.get(leaves(operand)[0], Immediate(0))

    def _checks(self, statement: Statement) -> Iterable[Instruction]:
        each = statement.instruction
        stores = each.opcode in ("st", "atom", "red") and "global" in each.modifiers
        if each.guard and (stores or each.opcode in _DECIDE):
            for shadow in self._of(leaves(each.guard)):
                yield Instruction("$needs", ["branch"], [shadow], None, each.lines)
        bases = (operand.base for operand in each.operands if isinstance(operand, Offset))
        if statement.form.sites and (shadows := self._of(bases)):
            yield made("$needs.address", *shadows, like=each)
        if stores:
            values = leaves(each.operands[1 + (each.opcode == "atom") :])
            # A register that no instruction writes is a struct's padding.
            if shadows := self._of(value for value in values if value not in self._never_written):
                yield made("$needs.value", *shadows, like=each)

    def _updates(self, statement: Statement) -> tuple[list[Instruction], list[Instruction]]:
        """What keeps the shadows of an instruction's results: before it, and after it."""
        each, targets = statement.instruction, self._of(_written(statement))
        sources, operands, alike = statement.reads, each.operands, partial(made, like=each)
        before, after, shadows = [], [], map(self._or_false, operands[1:])
        if each.opcode == "shfl":
            before, after = [alike("$offer", next(shadows))], [alike("$carried", targets[:1])]
            after += (alike("mov.pred", other, Immediate(0)) for other in targets[1:])
        elif self._is_in_memory and _may_be_private(each, "ld"):
            before, after = [alike("$carry", Immediate(0))], [alike("$carried", targets)]
        elif _may_be_private(each, "st") and self._shadows.keys() >= set(leaves(operands[1])):
            before = [alike("$carry", *self._of(leaves(operands[1])))]
            after = [made("$carried", [])]
        elif targets and each.opcode == "selp":
            before = [alike("$shadow.chosen", targets, *shadows, operands[3])]
        elif targets and each.name in ("and.pred", "or.pred"):
            before = [alike(f"$shadow.{each.opcode}", targets, *shadows, *operands[1:])]
        elif targets:
            known, packs = self._of(sources), each.opcode in _PACKS
            is_defined = each.opcode in _GIVE_DEFINED or (packs and len(known) < len(sources))
            name = "$shadow.all" if packs and known and not is_defined else "$shadow.any"
            before = [alike(name, targets, *known * (not is_defined))]
        if each.guard and each.opcode not in _GIVE_DEFINED:
            for shadow in self._of(leaves(each.guard)):
                before += (made("or.pred", target, target, shadow) for target in targets)
        return before, after


def _written(statement: Statement) -> list[Variable]:
    return [each for each in statement.writes if each.space == "reg"]


def _may_be_private(each: Instruction, opcode: str) -> bool:
    """Whether an instruction is a load, or a store, that may be of shared or local memory."""
    return each.opcode == opcode and not each.is_in("global", "param", "const", "async")


def _truths(step: Step, operands: list[Operand]) -> list[Value]:
    return [step.read(each, PRED).spread(WARP) for each in operands]


@opcode("$shadow")
def shadow(step: Step) -> None:
    """Set the shadows of an instruction's results, from those of its operands."""
    how = step.required("any", "all", "chosen", "and", "or")
    given = _truths(step, step.operands[1:])
    if how == "chosen":
        a, b, unsure, choice = given
        result = a & choice | b & ~choice | unsure
    elif how in ("and", "or"):  # One defined operand may settle the result.
        a, b, *values = given
        first, second = values if how == "and" else (~each for each in values)
        result = a & (b | second) | b & first
    else:
        result = reduce(and_ if how == "all" else or_, given or [step.code.constant("i1", 0)])
    for target in leaves(step.operands[0]):
        step.write(target, result)


@opcode("$needs")
def needs(step: Step) -> None:
    request = Request["UNDEFINED_" + step.required("value", "address", "branch").upper()]
    step.complain(request, reduce(or_, _truths(step, step.operands)))


@opcode("$offer")
def offer(step: Step) -> None:
    """Say which lanes bring an undefined value to a shuffle."""
    step.store(step.in_warp("undefined"), *_truths(step, step.operands))


@opcode("$carry")
def carry(step: Step) -> None:
    """Tell the sanitizer which lanes of the next store are undefined."""
    step.in_machine("undefined").store(step.in_lanes(reduce(and_, _truths(step, step.operands))))


@opcode("$carried")
def carried(step: Step) -> None:
    """Take the lanes in which the last load or shuffle has met an undefined value."""
    lanes = step.machine_field("undefined").as_truths(WARP)
    step.in_machine("undefined").store(step.code.word(0))
    for target in leaves(step.operands[0]):
        step.write(target, lanes)
