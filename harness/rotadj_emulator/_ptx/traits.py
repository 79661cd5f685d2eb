"""What the rest of a kernel says about one of its loads, stores or atomics."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import product
from typing import NamedTuple

from rotadj_emulator._ptx.body import Body, Instruction, Offset, Operand, elements_of, leaves
from rotadj_emulator._ptx.declarations import TYPES, Immediate
from rotadj_emulator._ptx.flow import Flow, closure, grouped
from rotadj_emulator._ptx.origins import ANYWHERE, SHARED, Origins, Provenance

_LOADS, _ACCESSES = ("ld", "atom"), {"ld", "ldu", "st", "atom", "red"}
_HAVE_ADDRESSES = {*_ACCESSES, "cvta", "cp", "ldmatrix", "stmatrix", "tensormap"}
_ORDERS = {"relaxed", "release", "volatile"}
_STRONG = {"volatile", "relaxed", "acquire"}

WIDEST = 16
"""The bytes of the widest load into which NVIDIA's assembler may merge loads of shared memory."""

_BOUNDARIES = {"bra", "brx", "call", "bar", "barrier", "mbarrier", "fence", "membar", "cp"}
_WRITES = {"st", "stmatrix", "atom", "red"}


class Traits(NamedTuple):
    """All that shapes an instruction's machine code, beside its own text."""

    counts: bool = False
    in_kernel: bool = True
    is_flag: bool = False
    """Whether it is volatile, and signals between threads."""
    is_guess: bool = False
    """Whether a compare-and-swap verifies what it loads."""
    used: tuple[bool, ...] = ()
    """Whether the kernel uses each of the values that it gives."""
    awaited_in: str = ""
    """The memory in which a loop may be polling for this write: "shared", "global" or none."""
    adds_zero: bool = False
    neighbours: int = 0
    """The bytes that are loaded near it, as `_neighbours` gives them to the profiler."""
    follows_undefined: bool = False


_PLAIN = Traits()


class Flags:
    """Which accesses of a kernel signal between threads, and which only carry data.

    To the memory model each volatile access is an atomic, so a sum made with them would be no
    race, although it loses updates. Here a volatile load is an atomic only if a branch depends on
    it. In shared memory, where old code counts on warps in lock step, that branch must end a loop.
    """

    def __init__(self, bodies: list[Body], provenance: Provenance) -> None:
        self._provenance, every = provenance, [e for body in bodies for e in body.instructions]
        volatile = {each for each in every if "volatile" in each.modifiers}
        strong = {each for each in every if each.opcode == "red" or _is_a_strong_read(each)}
        spins, polls = set[Instruction](), strong - volatile
        for body in (each for each in bodies if not strong.isdisjoint(each.instructions)):
            spins |= _loads_behind(body, [body.instructions[n] for n in Flow(body).loop_exits()])
            # The compiler may put a copy of a loop's first load before the loop.
            lines = {each.lines for each in spins if each.lines}
            decides = _loads_behind(body, body.instructions)
            polls |= {each for each in decides if not self.is_shared(each) or each.lines in lines}
        spaces = set(map(self.is_shared, polls := polls | spins))
        stores = {each for each in volatile if each.opcode == "st"}
        self.volatile = polls | {each for each in stores if self.is_shared(each) in spaces}
        """The accesses for which volatile means atomic: polls, and stores that might be polled."""
        self._awaited = frozenset().union(*map(self._origins, spins))

    def may_end_a_wait(self, write: Instruction) -> bool:
        """Whether a loop might be polling the place of an atomic write."""
        origins = self._origins(write)
        is_unknown = ANYWHERE in origins | self._awaited
        return bool(self._awaited and (is_unknown or origins & self._awaited))

    def is_shared(self, access: Instruction) -> bool:
        return self._origins(access) == {SHARED}

    def _origins(self, access: Instruction) -> Origins:
        space = "shared" if access.is_in("shared") else None
        return self._provenance.of(access.operands[access.opcode in _LOADS], space)


def _is_a_strong_read(instruction: Instruction) -> bool:
    is_marked = not _STRONG.isdisjoint(instruction.modifiers)
    return instruction.opcode == "atom" or (instruction.opcode == "ld" and is_marked)


def _loads_behind(body: Body, guarded: Iterable[Instruction]) -> set[Instruction]:
    """The strong reads on which these instructions' guards, or the function's results, depend."""
    writers: dict[Operand, list[Instruction]] = defaultdict(list)
    pending = [leaf for each in guarded if each.guard for leaf in leaves(each.guard)]
    for each in body.instructions:
        written = leaves(each.operands[:1])
        if each.opcode == "st":  # A value can be followed through a variable, but no pointer.
            written = [leaf for leaf in written if getattr(leaf, "space", "reg") != "reg"]
            pending += written * ("param" in each.modifiers)
        for leaf in written:
            writers[leaf].append(each)
    found = set()
    while pending:
        for each in writers.pop(pending.pop(), ()):
            sources = leaves(each.operands[1:])
            if each.opcode in _LOADS:
                found.add(each)
                sources = [leaf for leaf in sources if getattr(leaf, "space", "") == "shared"]
            pending += sources
    return set(filter(_is_a_strong_read, found))


class Purposes:
    """What one function uses the values that it loads for, which may excuse a load."""

    def __init__(self, body: Body, flags: Flags, counts: bool, follows_undefined: bool) -> None:
        self._flags, self._neighbours = flags, _neighbours(body) if counts else {}
        self._of_addresses = Traits(counts, body.function.is_kernel)
        self._of_shuffles = Traits(follows_undefined=follows_undefined)
        self._computed_with = {leaf for each in body.instructions for leaf in _computes_with(each)}
        """The registers that are read by something else than a store of their value."""
        self._stored = set(leaves([e.operands[1] for e in body.instructions if e.opcode == "st"]))
        swaps = [each for each in body.instructions if "cas" in each.modifiers]
        moves = (each.operands for each in body.instructions if swaps and each.opcode == "mov")
        copied = grouped(pair for to, of in moves for pair in product(leaves(to), leaves(of)))
        self._guesses = closure(leaves([each.operands[2] for each in swaps]), copied.__getitem__)
        """The registers that a compare-and-swap verifies, so that a stale value does no harm."""

    def traits(self, access: Instruction) -> Traits:
        opcode, flags = access.opcode, self._flags
        if opcode not in _HAVE_ADDRESSES:
            return self._of_shuffles if opcode == "shfl" else _PLAIN
        if opcode not in _ACCESSES:
            return self._of_addresses
        given = elements_of(access.operands[0])
        traits = self._of_addresses._replace(is_flag=access in flags.volatile)
        if opcode in ("ld", "ldu"):
            used = tuple(each in self._computed_with or len(given) == 1 for each in given)
            near = self._neighbours.get(access, 0)
            return traits._replace(is_guess=given[0] in self._guesses, used=used, neighbours=near)
        if opcode == "atom":
            used = tuple(each in self._computed_with or each in self._stored for each in given)
            traits = traits._replace(used=used)
        if opcode == "st" and _ORDERS.isdisjoint(access.modifiers):
            return traits
        place = "shared" if flags.is_shared(access) else "global"
        adds_zero = access.operands[1 + (opcode == "atom")] == Immediate(0)
        return traits._replace(awaited_in=place * flags.may_end_a_wait(access), adds_zero=adds_zero)


def _computes_with(instruction: Instruction) -> list[Operand]:
    if instruction.opcode == "st" and "param" not in instruction.modifiers:
        return leaves(instruction.operands[0])
    return instruction.leaves[len(instruction.results) :]


def _neighbours(body: Body) -> dict[Instruction, int]:
    """For each plain scalar load, the bytes near it that its basic block loads from the same base.

    Bit `WIDEST + n` stands for the byte that lies `n` past the load's own address.
    """
    starts = {label.position for label in body.labels}
    groups: dict[tuple[Operand, Operand | None], set[int]] = {}
    loads: dict[Instruction, tuple[int, set[int]]] = {}
    for position, each in enumerate(body.instructions):
        may_alias = each.opcode in _WRITES and {"global", "local"}.isdisjoint(each.modifiers)
        if position in starts or each.opcode in _BOUNDARIES or may_alias:
            groups = {}
        match each.opcode, each.modifiers, each.operands:
            case "ld", ["shared" | "shared::cta", type], [_, Offset(base, offset)]:
                loaded = groups.setdefault((base, each.guard), set())
                loaded.update(range(offset, offset + TYPES[type].size))
                loads[each] = offset, loaded
        for written in leaves(each.operands[:1]):
            groups = {key: loaded for key, loaded in groups.items() if key[0] is not written}
    return {
        each: sum(1 << WIDEST + n for n in range(-WIDEST, WIDEST) if offset + n in loaded)
        for each, (offset, loaded) in loads.items()
    }
