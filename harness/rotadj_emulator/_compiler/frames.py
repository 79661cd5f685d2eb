"""A form's handlers under construction, and their view of the runtime.

A handler gets its entry, the warp, the mask of the running lanes and the machine. It ends with a
tail call of the next entry's handler, or returns to the scheduler once it has parked its lanes.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rotadj_emulator._compiler.forms import HEADER_BYTES, Argument, Form, Is
from rotadj_emulator._llvm import Code, Module, Value, listed, where
from rotadj_emulator._runtime.pointers import symbol_of
from rotadj_emulator._runtime.records import offset_of
from rotadj_emulator._runtime.rows import WARP
from rotadj_emulator._runtime.stamps import enter_lane
from rotadj_emulator._runtime.state import Block, Machine, Warp

_NEXT = "next"


class Frame:
    """The state of one form's translation."""

    def __init__(self, name: str) -> None:
        self.form, self.name, self.module = Form(), name, Module()
        self.lane: Value | None = None
        """The lane in hand, in code that goes lane by lane."""
        self._begin_a_handler()

    def _begin_a_handler(self) -> None:
        self.code = Code(self.module)
        self._arguments: list[Argument] = []
        self._size, self._may_wait = HEADER_BYTES, False
        words = [self.code.parameter() for _ in range(4)]
        self.entry, self.warp, self.running, self.machine = words
        row, sense = (self.entry.advanced(at).load("i32") for at in (8, 12))
        self.mask = self.running & (self.warp.advanced(row).load("i32") ^ sense).resized(64)
        """The running lanes whose guard holds. A handler's code runs only if there are any."""
        with self.code.when(self.mask.equals(0)):
            self.code.leave(f"br label %{_NEXT}")

    def _end_the_handler(self) -> None:
        self.code.place(_NEXT)
        if self._may_wait:
            with self.code.when((self.running & ~self.warp_field("ready")).differs(0)):
                self.park(self.following, self.running)
                self.leave()
        self.jump(self.following, self.running)
        self.code.define(symbol := f"{self.name}_{len(self.form.handlers)}")
        self.form.handlers[symbol] = self._arguments

    def finish(self) -> str:
        """The LLVM text of all the form's handlers."""
        self._end_the_handler()
        for leaves in self.form.reads, self.form.writes:
            leaves[:] = dict.fromkeys(leaves)
        return "\n".join(self.module.values())

    def wait(self, function: Callable[..., object], *arguments: Value | int) -> Value:
        """Call the runtime where it may stop some lanes. They go on after this handler."""
        self._may_wait = True
        return self.runtime(function, *arguments)

    def retry_unless(self, is_done: Value) -> None:
        """Run this entry again later, if the runtime has made its lanes rest and returned 0."""
        with self.code.when(is_done.equals(0)):
            self.park(self.following, self.running)
            self.park(self.entry, self.mask)
            self.leave()

    def resume(self) -> None:
        """Begin another handler, for what follows a `wait`. No value is carried over."""
        self._end_the_handler()
        self._begin_a_handler()

    @property
    def following(self) -> Value:
        """The address of the next entry. The handler must have taken all its arguments."""
        return self.entry + (self._size + -self._size % 8)

    def jump(self, entry: Value, lanes: Value) -> None:
        words = listed([entry, self.warp, lanes, self.machine])
        result = self.code.emit("i64", f"musttail call i64 {entry.load('ptr').name}({words})")
        self.code.leave(f"ret {result}")

    def park(self, entry: Value, lanes: Value) -> None:
        pc = (entry - self.machine_field("code")).resized(32)
        self.in_warp("pcs").blend(pc.spread(WARP), lanes)

    def leave(self) -> None:
        """Return to the scheduler."""
        self.code.leave("ret i64 0")

    def place_of(self, argument: Argument) -> Value:
        """Add an argument to the entry, and return a pointer to it."""
        self._arguments.append(argument)
        place = self.entry.advanced(self._size)
        self._size += max(argument.type.size, 4)
        return place

    def argument(self, argument: Argument) -> Value:
        return self.place_of(argument).load(f"i{max(argument.type.bits, 8)}")

    def row(self, leaf: int, writes: bool = False) -> Value:
        """A pointer to a leaf's row."""
        (self.form.writes if writes else self.form.reads).append(leaf)
        return self.warp.advanced(self.argument(Argument(Is.ROW, leaf)))

    def load(self, row: Value, bits: int) -> Value:
        """The lanes of a row, or the one in hand. A predicate's row is a mask."""
        if bits == 1:
            mask = row.load("i32")
            return (mask >> self.lane.resized(32)).resized(1) if self.lane else mask.as_truths(WARP)
        if self.lane:
            return row.advanced(self.lane * (bits // 8)).load(f"i{bits}")
        return row.load(f"i{bits}", WARP)

    def store(self, row: Value, value: Value) -> None:
        """Write the lanes of a row that the instruction is for, or the one in hand."""
        if value.bits == 1:
            lanes = (self.code.word(1) << self.lane if self.lane else self.mask).resized(32)
            truths = value.as_mask() if value.lanes > 1 else where(value, lanes, 0)
            old = row.load("i32")
            row.store(old ^ (old ^ truths) & lanes)
        elif self.lane:
            row.advanced(self.lane * (value.bits // 8)).store(value)
        else:
            row.blend(value.spread(WARP), self.mask)

    @property
    def lane_numbers(self) -> Value:
        """Each lane's number, or that of the one in hand."""
        return self.lane.resized(32) if self.lane else self.code.vector("i32", range(WARP))

    def in_lanes(self, truths: Value) -> Value:
        """The mask of the instruction's lanes in which something holds."""
        return self.mask & truths.spread(WARP).as_mask().resized(64)

    def uniform(self, value: Value) -> Value:
        """One number for a value that all lanes must agree on."""
        return value.lane(self.mask.intrinsic("cttz")) if value.lanes > 1 else value

    @contextmanager
    def each_lane(self, enters: bool = True) -> Iterator[Value]:
        """Make the code inside the block go lane by lane. If it `enters`, each is the thread."""
        with self.code.each_bit(self.mask) as self.lane:
            if enters:
                self.runtime(enter_lane, self.lane)
            yield self.lane
        self.lane = None

    def in_machine(self, *path: str) -> Value:
        """A pointer to a field of the `Machine`."""
        return self.machine.advanced(offset_of(Machine.dtype, *path))

    def in_warp(self, *path: str) -> Value:
        return self.warp.advanced(offset_of(Warp.dtype, *path))

    def pass_rows(self, *rows: Value) -> None:
        """Put operands in `machine.others`, for the runtime."""
        for n, row in enumerate(rows):
            self.in_machine("others").advanced(4 * WARP * n).store(row.spread(WARP))

    def machine_field(self, name: str) -> Value:
        return self.in_machine(name).load("i64")

    def warp_field(self, name: str) -> Value:
        return self.in_warp(name).load("i64")

    def block_field(self, name: str) -> Value:
        return self.machine_field("block").advanced(offset_of(Block.dtype, name)).load("i64")

    def runtime(self, function: Callable[..., object], *arguments: Value | int) -> Value:
        """Call a function of the runtime, with the machine and these 64-bit words."""
        self.form.calls.append(function)
        words = map(self.code.word, arguments)
        return self.code.call(symbol_of(function), "i64", self.machine, *words)
