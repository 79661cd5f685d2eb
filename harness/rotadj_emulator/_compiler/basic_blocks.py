"""A function as basic blocks, with its calls and its bookkeeping spelled out.

An opcode that starts with `$` is the translator's own. `opcodes/control.py` has most of them.
"""

import math
from dataclasses import dataclass, field
from functools import partial

from rotadj_emulator._compiler.flight import Flight
from rotadj_emulator._compiler.program import Counted
from rotadj_emulator._compiler.statements import Unit, function_address
from rotadj_emulator._errors import NotEmulatedError
from rotadj_emulator._ptx.body import Body, Instruction, Label, Operand, leaves, made, negated
from rotadj_emulator._ptx.declarations import B32, B64, PRED, Immediate, Variable, packed, register
from rotadj_emulator._ptx.flow import ENDS, depth_first, grouped, live_words
from rotadj_emulator._ptx.module import Function, Line
from rotadj_emulator._ptx.origins import call_parts

FRAME_ALIGNMENT = 64

_ACCESSES = "ld", "st", "atom", "red"
_NOT_GLOBAL = "shared", "param", "local"


@dataclass(eq=False)
class BasicBlock(Label):
    """Instructions that are entered only at the first. Its `position` is that of its entry."""

    instructions: list[Instruction] = field(default_factory=list)
    lines: set[Line] = field(default_factory=set)
    """The source lines that have run once this has."""
    guard: Operand | None = None
    branch_lines: tuple[Line, ...] = ()
    target: "BasicBlock | None" = None
    """Where the lanes go whose `guard` holds, at the end."""
    following: "BasicBlock | None" = None
    """Where the other lanes go, or where a call returns to."""
    callee: Function | None = None
    call: list[Instruction] = field(default_factory=list)
    """What passes the arguments and the return address to the `callee`."""

    @property
    def successors(self) -> list["BasicBlock"]:
        return [each for each in (self.target, self.following) if each]


class Routine:
    """The blocks of one function, in the order of its source."""

    def __init__(self, unit: Unit, body: Body, returns: dict[Function, Variable]) -> None:
        self._unit, self.body, self._returns = unit, body, returns
        self.locals: dict[Variable, Variable] = {}
        """The register with the address of each variable in local memory."""
        self._starts = {label.position: BasicBlock(0) for label in body.labels}
        self._epilogue = self._starts.setdefault(len(body.instructions), BasicBlock(0))
        self.blocks = [BasicBlock(0)]
        self.frame_bytes = self._push_frame()
        self._read()
        self._begin(self._epilogue)
        if body.function.is_kernel:
            self._add("exit")
        else:
            if self.frame_bytes:
                self._add("$push_frame", "_", Immediate(-self.frame_bytes))
            self._add("$return", returns[body.function])

    def _add(self, name: str, *operands: Operand, like: Instruction | None = None) -> None:
        self.blocks[-1].instructions.append(made(name, *operands, like=like))

    def _begin(self, block: BasicBlock | None = None, is_entered: bool = True) -> None:
        """Go on to another block, which the present one falls into if that `is_entered`."""
        self.blocks.append(block or BasicBlock(0))
        self.blocks[-2].following = self.blocks[-1] if is_entered else None

    def _branch(self, guard: Operand | None, target: BasicBlock) -> None:
        block = self.blocks[-1]
        self._begin(is_entered=bool(guard))
        if guard:
            block.guard, block.target = guard, target
        else:
            block.following = target

    def _block_at(self, label: Operand) -> BasicBlock:
        if not isinstance(label, Label):
            raise NotEmulatedError(f"a branch to {label}")
        return self._starts[label.position]

    def _read(self) -> None:
        body, variant, program = self.body, self._unit.variant, self._unit.program
        live, heads = live_words(body) if variant.counts else [], dict[BasicBlock, int]()
        flight = Flight(body) if variant.watches_shared else None
        steps = _changes_of_step(body, set(self._starts)) if variant.keeps_in_step else {}
        for position, instruction in enumerate(body.instructions):
            if position in self._starts:
                self._begin(self._starts[position])
            if variant.counts:
                self._count(instruction, heads, live[position])
            if position in steps:  # Outside the guard, since every lane must take the step.
                self._add("$step", Immediate(steps[position]))
            opcode, lines = instruction.opcode, {each for each in instruction.lines if each.number}
            if opcode == "setp":
                numbers = (each.value for each in instruction.leaves if isinstance(each, Immediate))
                program.constants.update(filter(math.isfinite, numbers))
            if instruction.guard and opcode in _ACCESSES:
                self._add("$mark", Immediate(len(program.marks)), like=instruction)
                program.marks.append(lines)
            else:
                self.blocks[-1].lines |= lines
            self._translate(instruction)
            if flight:
                self.blocks[-1].instructions += flight.checks_after(instruction)

    def _count(self, each: Instruction, heads: dict[BasicBlock, int], live: int) -> None:
        """Describe an instruction to the profiler. The first of a block is counted for all."""
        if (head := heads.setdefault(self.blocks[-1], each.number)) == each.number:
            self._add("$count", Immediate(head))
        counted = Counted(each.lines, head, each.name, bool(each.guard), live)
        self._unit.program.counted.append(counted)

    def _translate(self, instruction: Instruction) -> None:
        opcode, guard = instruction.opcode, instruction.guard
        self.blocks[-1].branch_lines = instruction.lines
        if opcode == "bra":
            self._branch(guard, self._block_at(instruction.operands[0]))
        elif opcode == "ret" and not self.body.function.is_kernel:
            self._branch(guard, self._epilogue)
        elif opcode in ENDS:
            self.blocks[-1].instructions.append(instruction)
            self._begin(is_entered=bool(guard))
        elif opcode == "brx" or (opcode == "call" and _has_ptx(instruction)):
            after = BasicBlock(0)
            if guard:
                self._branch(negated(guard), after)
            (self._switch if opcode == "brx" else self._call)(instruction, after)
            self._begin(after, is_entered=False)
        elif opcode in ("mma", "wmma", "wgmma"):
            self._multiply(instruction)
        elif self._unit.variant.watches_shared or not _fences_only_shared(instruction):
            self.blocks[-1].instructions.append(instruction)

    def _multiply(self, instruction: Instruction) -> None:
        """Add a product, whose fragments must be rows. So a number there gets a register."""
        wide = next((each for each in ("f64", "f32") if each in instruction.modifiers), "")
        for fragment in (each for each in instruction.operands if isinstance(each, list)):
            for n, number in enumerate(fragment):
                if isinstance(number, Immediate):
                    type = wide if isinstance(number.value, float) and wide else "b32"
                    fragment[n] = register(B64 if wide == "f64" else B32)
                    self._add(f"mov.{type}", fragment[n], number)
        self.blocks[-1].instructions.append(instruction)

    def _dispatch(self, jump: Instruction, value: Operand, cases: dict[int, BasicBlock]) -> None:
        """Branch by a value. One that has no case traps."""
        bits = value.type.bits if isinstance(value, Variable) else 32
        for number, target in cases.items():
            self._add(f"setp.eq.u{bits}", matches := register(PRED), value, Immediate(number))
            self._branch(matches, target)
        self.blocks[-1].instructions.append(Instruction("trap", [], [], None, jump.lines))

    def _switch(self, instruction: Instruction, _: BasicBlock) -> None:
        index, table = instruction.operands
        targets = table.targets if isinstance(table, Label) else [table]
        self._dispatch(instruction, index, dict(enumerate(map(self._block_at, targets))))

    def _call(self, instruction: Instruction, after: BasicBlock) -> None:
        results, callee, arguments = call_parts(instruction.operands)
        if isinstance(callee, Function):
            if not _fits(callee, results, arguments):
                name = callee.name
                raise NotEmulatedError(f"a call that does not match the definition of `{name}`")
            self._invoke(callee, instruction, after)
            return
        others, module = (body.function for body in self._unit.bodies[1:]), self._unit.module
        cases = {each: BasicBlock(0) for each in others if _fits(each, results, arguments)}
        addresses = {function_address(each, module): block for each, block in cases.items()}
        self._dispatch(instruction, callee, addresses)
        for function, block in cases.items():
            self._begin(block, is_entered=False)
            self._invoke(function, instruction, after)

    def _invoke(self, callee: Function, instruction: Instruction, after: BasicBlock) -> None:
        (results, _, arguments), block = call_parts(instruction.operands), self.blocks[-1]
        self._begin()
        passed = zip(callee.parameters, arguments, strict=True)
        block.callee, block.call = callee, [made("$pass", *pair) for pair in passed]
        operands: list[Operand] = [self._returns[callee], self.blocks[-1]]
        block.call.append(Instruction("$address", [], operands, None, instruction.lines))
        for pair in zip(results, callee.results, strict=False):
            self._add("$pass", *pair)
        self._branch(None, after)

    def _push_frame(self) -> int:
        """Lay out the local memory, and return its size. A parameter is copied there if need be."""
        body = self.body
        moved = [leaves(each.operands[1]) for each in body.instructions if each.opcode == "mov"]
        copies = [each for each in body.function.parameters if [each] in moved]
        variables = [each for each in body.variables if each.space == "local"]
        offsets, size = packed(variables + copies * (not body.function.is_kernel))
        if not offsets:
            return 0
        # The padding goes first, so that an overrun at the end is seen at once.
        size += -size % max(variable.alignment for variable in offsets)
        padding, base = -size % FRAME_ALIGNMENT, register(B64)
        self._unit.program.local_bytes += size
        self._add("$push_frame", base, Immediate(size + padding))
        self.blocks[-1].instructions[-1].lines = body.instructions[0].lines
        for variable, offset in offsets.items():
            self.locals[variable] = register(B64)
            self._add("add.u64", self.locals[variable], base, Immediate(padding + offset))
            if variable.space == "param":
                self._add("$copy_to_local", self.locals[variable], variable)
        return size + padding


def _fences_only_shared(each: Instruction) -> bool:
    return each.opcode == "fence" and "async" in each.modifiers and each.is_in("shared")


def _has_ptx(call: Instruction) -> bool:
    return not isinstance(call_parts(call.operands)[1], str)


def _fits(function: Function, results: list[Operand], arguments: list[Operand]) -> bool:
    """Whether a call fits a signature. Across modules, either side may lack the other's result."""
    pairs = zip(function.results, results, strict=False)
    is_small_enough = all(own.size <= getattr(given, "size", 0) for own, given in pairs)
    return is_small_enough and len(function.parameters) == len(arguments)


def _changes_of_step(body: Body, labels: set[int]) -> dict[int, bool]:
    """The positions at which a run of global loads or stores may begin, and whether it stores."""
    changes: dict[int, bool] = {}
    latest = None
    for position, each in enumerate(body.instructions):
        if position in labels or each.opcode == "call":
            latest = None
        is_generic = each.opcode in ("ld", "st", "atom") and not each.is_in(*_NOT_GLOBAL)
        if is_generic or ("global" in each.modifiers and each.opcode not in ("fence", "prefetch")):
            if latest != (is_store := each.opcode in ("st", "atom", "red", "tensormap")):
                changes[position] = is_store
            latest = is_store
    return changes


def placed(blocks: list[BasicBlock]) -> list[BasicBlock]:
    """The blocks that can be reached from the first, in the table's order.

    Lanes with the lowest program counter run first. So a warp that has parted comes together again
    if each block stands after all that lead to it, and each loop stands in one piece before its
    exits. A loop has one way back, at its end, where its lanes wait for each other.
    """
    source = {block: number for number, block in enumerate(blocks)}
    latest_first = partial(sorted, key=source.__getitem__, reverse=True)
    order, latches = depth_first(blocks[0], lambda block: latest_first(block.successors))
    rank = {block: number for number, block in enumerate(order)}
    before = grouped((later, block) for block in order for later in block.successors)
    keys: dict[BasicBlock, list[float]] = {block: [] for block in order}
    """The heads of the loops round each block, from the outermost."""
    bodies = {}
    for head in sorted(latches, key=rank.__getitem__):
        bodies[head], pending = {head}, list(latches[head])
        while pending:
            if (block := pending.pop()) not in bodies[head] and rank[block] > rank[head]:
                bodies[head].add(block)
                pending += before[block]
        for block in bodies[head]:
            keys[block].append(rank[head])
    loops = {head: list(keys[head]) for head in latches}
    for block in order:
        keys[block].append(rank[block])
    for head, ends in latches.items():
        if ends != [max(bodies[head], key=keys.__getitem__)] or keys[ends[0]][:-1] != loops[head]:
            latch = BasicBlock(0, following=head)
            keys[latch] = [*loops[head], math.inf]
            for block in ends:
                block.target = latch if block.target is head else block.target
                block.following = latch if block.following is head else block.following
    return sorted(keys, key=keys.__getitem__)
