"""One form under translation, as an entry of the opcode table sees it."""

from collections.abc import Callable
from typing import NoReturn

from rotadj_emulator._compiler.forms import Access, Argument, Is, Key, Leaf
from rotadj_emulator._compiler.frames import Frame
from rotadj_emulator._compiler.registers import special
from rotadj_emulator._compiler.rounding import decoded, flushed
from rotadj_emulator._errors import NotEmulatedError
from rotadj_emulator._llvm import Value, joined
from rotadj_emulator._ptx.body import Negated, Offset, Operand, elements_of, made
from rotadj_emulator._ptx.declarations import B32, B64, S32, TYPES, Immediate, Type, pattern_of
from rotadj_emulator._runtime import counters, requests, sanitizer, stamps
from rotadj_emulator._runtime.accesses import WRITES
from rotadj_emulator._runtime.filter import load_lanes, store_lanes
from rotadj_emulator._runtime.requests import Request
from rotadj_emulator._runtime.rows import WARP

Handler = Callable[["Step"], None]

OPCODES: dict[tuple[str, str], Handler] = {}
"""The handlers, by opcode and the kind of the last type. With no type, the kind is "-"."""

ANY_KIND, INTEGERS, FLOATS = "busfp-", "bus", "f"
SHARED_SPACES = "shared", "shared::cta", "shared::cluster"
SPACES = "global", "const", "local", *SHARED_SPACES, "param", "param::entry", "param::func"
CACHE_HINTS = "L1::", "L2::", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "weak"


def opcode(names: str, kinds: str = ANY_KIND) -> Callable[[Handler], Handler]:
    """Enter a function in the table. A name such as "cvt.pack" takes those with that modifier."""

    def add(handler: Handler) -> Handler:
        OPCODES.update({(name, kind): handler for name in names.split() for kind in kinds})
        return handler

    return add


class Step(Frame):
    """One instruction, with the means for its handler to read operands and write results.

    A value has a lane for each thread of the warp, or is one number if they all agree. A handler
    must ask about every modifier. One that it leaves is refused, never ignored.

    A global or generic address is the host's own. Any other is an offset into a window.
    """

    def __init__(self, name: str, key: Key) -> None:
        super().__init__(name)
        self.instruction, self.traits = (instruction := made(key[0], *key[1])), key[2]
        self.opcode, self.operands = instruction.opcode, instruction.operands
        self.types = [TYPES[each] for each in instruction.modifiers if each in TYPES]
        self._unasked = {each for each in instruction.modifiers if each not in TYPES}

    def translate(self) -> None:
        kind = self.types[-1].kind if self.types else "-"
        names = {f"{self.opcode}.{each}": each for each in self.instruction.modifiers}
        name = next((each for each in names if (each, kind) in OPCODES), self.opcode)
        self._unasked.discard(names.get(name, ""))
        (OPCODES.get((name, kind)) or self.refuse())(self)
        if self._unasked:
            self.refuse()

    def refuse(self) -> NoReturn:
        raise NotEmulatedError(f"the PTX instruction `{self.instruction.name}`")

    @property
    def type(self) -> Type:
        """The last type, which is that of the sources."""
        return self.types[-1] if self.types else self.refuse()

    @property
    def site(self) -> Value:
        """The number of the instruction's first site, by which the runtime names it."""
        self.form.sites = self.form.sites or [Access()]
        return self.argument(Argument(Is.SITE)).resized(64)

    def has(self, modifier: str) -> bool:
        """Whether the instruction has a modifier, which now counts as handled."""
        self._unasked.discard(modifier)
        return modifier in self.instruction.modifiers

    def choice(self, *modifiers: str) -> str | None:
        """The first of these modifiers that the instruction has."""
        return next(filter(self.has, modifiers), None)

    def required(self, *modifiers: str) -> str:
        """The first of these modifiers that the instruction has. With none, it is refused."""
        return self.choice(*modifiers) or self.refuse()

    def needs(self, *modifiers: str) -> None:
        """Refuse an instruction that lacks any of these modifiers."""
        for modifier in modifiers:
            self.required(modifier)

    def ignore(self, *prefixes: str) -> None:
        """Pass over hints that cannot change a result."""
        self._unasked = {each for each in self._unasked if not each.startswith(prefixes)}

    def sources(self, count: int) -> list[Value]:
        """The operands after the destination, in the instruction's type."""
        if len(self.operands) != count + 1:
            self.refuse()
        return [self.read(operand, self.type) for operand in self.operands[1:]]

    def source(self, index: int, type: Type | None = None) -> Value:
        return self.read(self.operands[index], type or self.type)

    def number(self, index: int) -> int:
        """The value of an operand that must be a constant."""
        operand = self.operands[index]
        return int(operand.value) if isinstance(operand, Immediate) else self.refuse()

    def result(self, value: Value) -> None:
        self.write(self.operands[0], value)

    def results(self, *values: Value) -> None:
        """Write to a destination of the form `d` or `d|p`."""
        for target, value in zip(elements_of(self.operands[0]), values, strict=False):
            self.write(target, value)

    def read(self, operand: Operand, type: Type) -> Value:
        """An operand's bits, as an integer of the type's size."""
        return self._raw(operand, type).resized(type.bits).with_sign(type.signed)

    def numbers(self, operand: Operand, type: Type, flush: bool = False) -> list[Value]:
        """A floating operand's value, or the two of a packed pair."""
        parts = self.read(operand, type).split(type.bits // type.lane.bits)
        values = [decoded(part, type.lane) for part in parts]
        return [flushed(value, type.lane) for value in values] if flush else values

    def write(self, operand: Operand, value: Value) -> None:
        """Write a value to an operand. A wider register gets it extended, by its sign if signed."""
        if isinstance(operand, list):
            for part, piece in zip(operand, value.as_bits().split(len(operand)), strict=True):
                self.write(part, piece)
        elif isinstance(operand, Leaf) and operand.space == "reg":
            row = self.row(operand.index, writes=True)
            self.store(row, value.as_bits().resized(operand.type.bits))
        elif operand != "_":
            self.refuse()

    def _raw(self, operand: Operand, type: Type) -> Value:
        match operand:
            case Leaf(what=Is.ROW) if operand.space != "param":
                return self.load(self.row(operand.index), operand.type.bits)
            case Leaf(what=Is.NUMBER):
                return self.argument(Argument(Is.NUMBER, operand.index, type))
            case Leaf(what=Is.VARIABLE):
                number = self.argument(Argument(Is.NUMBER, operand.index))
                return self.machine_field("variables").advanced(8 * number).load("i64")
            case Leaf(what=Is.LABEL):
                distance = self.argument(Argument(Is.LABEL, operand.index))
                return self.entry + distance.with_sign(True).resized(64)
            case Immediate():
                return self.code.constant(f"i{type.bits}", pattern_of(operand, type))
            case Negated(predicate):
                return ~self.read(predicate, type)
            case Offset(Leaf() as base):
                offset = Argument(Is.NUMBER, base.index + 1, B64 if type.bits > 32 else B32)
                return self.read(base, offset.type) + self.argument(offset)
            case Offset(base, number):
                return self._raw(base, type) + number
            case list():
                part = TYPES[f"b{type.bits // len(operand)}"]
                return joined([self.read(each, part) for each in operand])
            case str() if value := special(self, operand):
                return value
        raise NotEmulatedError(f"the PTX operand `{operand}` of `{self.instruction.name}`")

    def space(self, address: Operand = "") -> str | None:
        """The state space that the instruction names. A variable in an address brings its own."""
        named = self.choice(*SPACES)
        return _space_at(address, named and named.partition(":")[0])

    def window(self, space: str | None) -> Value:
        """The host's address at which a state space begins."""
        if space in ("shared", "local"):
            return self.block_field(f"{space}_window")
        return self.machine_field("parameters") if space == "param" else self.code.word(0)

    def offset(self, operand: Operand, space: str | None) -> Value:
        """An address in its own state space. One in shared memory has 32 bits."""
        return self.read(operand, S32 if space == "shared" else B64)

    def address(self, operand: Operand, space: str | None) -> Value:
        """The host's address for an operand in a state space."""
        space = _space_at(operand, space)
        return self.offset(operand, space).resized(64) + self.window(space)

    def declare(self, *accesses: Access) -> Value:
        """Give each of the instruction's accesses a site, and return the number of the first."""
        self.form.sites = list(accesses)
        return self.site

    def count(self, site: Access, offsets: Value, lanes: Value | None = None) -> None:
        """Count a warp's access for the profiler, if the kernel is translated with counters."""
        if self.traits.counts and site.space not in ("const", "param"):
            addresses = offsets.resized(64) + self.window(site.space)
            self.in_machine("addresses").store(addresses.spread(WARP))
            skips_l1 = bool(site.access & WRITES or {"cg", "cv"} & {*self.instruction.modifiers})
            about = self.argument(Argument(Is.POSITION)), lanes or self.mask, site.size, skips_l1
            self.runtime(counters.count_access, *about, self.traits.neighbours)

    def aim(self, access: Access, offsets: Value) -> None:
        """Give the runtime the lanes' addresses, from each one's `offset`."""
        addresses = offsets if access.is_windowed else offsets + self.window(access.space)
        self.in_machine("addresses").store(addresses.spread(WARP))

    def load_lanes(self, access: Access, offsets: Value, elements: int = 1) -> list[Value]:
        """Load so many elements for each lane, under the sanitizer."""
        self.aim(access, offsets)
        place = self.runtime(load_lanes, self.declare(access), self.mask)
        whole = place.load(f"i{8 * access.size // elements}", WARP * elements)
        return [whole.shuffled(range(n, WARP * elements, elements)) for n in range(elements)]

    def store_lanes(self, access: Access, offsets: Value, elements: list[Value]) -> None:
        """Store each lane's elements, under the sanitizer."""
        rows = [each.spread(WARP) for each in elements]
        while half := len(rows) // 2:
            zipped = [n // 2 + n % 2 * rows[0].lanes for n in range(2 * rows[0].lanes)]
            rows = [a.shuffled(zipped, b) for a, b in zip(rows[:half], rows[half:], strict=True)]
        self.in_machine("values").store(rows[0])
        self.aim(access, offsets)
        self.runtime(store_lanes, self.declare(access), self.mask)

    def checked(self, access: Access, further: int = 0) -> Value:
        """The address that the lane in hand is to use, once the sanitizer has seen the host's."""
        address = self.address(access.pointer, access.space) + further
        return self.runtime(sanitizer.access, self.declare(access), address, access.size)

    def complain(self, request: Request, is_wrong: Value, number: int = 0) -> None:
        """Report a hazard for the first lane in which something `is_wrong`."""
        with self.code.when((lanes := self.in_lanes(is_wrong)).differs(0)):
            self.runtime(stamps.enter_lane, lanes.intrinsic("cttz"))
            self.runtime(requests.report, request, self.site, number)


def _space_at(operand: Operand, space: str | None) -> str | None:
    base = operand.base if isinstance(operand, Offset) else operand
    return base.space if isinstance(base, Leaf) and base.space not in ("reg", "") else space
