"""Vector clocks over all the actors of a grid, as trees that share their unchanged parts.

A clock is a time or a node. A time holds for every actor under it, so one number can stand for a
warp or a block, and 0 knows nothing. A node has a clock for each value of the key's next five
bits. Nodes never change, so a clock is copied by its number. Times count from the launch.
"""

from typing import Annotated

from rotadj_emulator._runtime.detectors import Clocks
from rotadj_emulator._runtime.lanes import lanes_in, select
from rotadj_emulator._runtime.pointers import address_of, core, fill
from rotadj_emulator._runtime.records import U4, Record, offset_of
from rotadj_emulator._runtime.requests import Request, ask
from rotadj_emulator._runtime.rows import ALL, ROW32, Row
from rotadj_emulator._runtime.state import MIXER, Machine

BITS, WIDTH = 5, 32
"""The bits in one digit of an actor's key, and so the number of a node's parts."""
NODE = 2**31
"""The first clock value that stands for a node. Smaller ones are times."""
FIRST_LIMIT, MEMOS = 2**15, 2**12
"""The heap's count of nodes at the first collection, and the memo table's size."""

MOST_STEPS = 2048
"""The budget of one join.

Past it, whole subtrees count at their latest time, which may hide a race.
"""


class Node(Record):
    """An inner node of a clock's tree."""

    latest: U4
    """The latest time anywhere under the node."""
    moved: U4
    """The node's number in the new heap, during a collection."""
    parts: Annotated[list[U4], WIDTH]


class Memo(Record):
    """A remembered join. A warp's threads make the same joins, and should get the same node."""

    operands: int
    result: int


_MEMO_BYTES, _IN_MACHINE = MEMOS * Memo.dtype.itemsize, offset_of(Machine.dtype, "clocks")


def part(heap: Clocks, clock: int, digit: int) -> int:
    """The subtree of a clock for one value of the next digit."""
    return clock if clock < NODE else Node.at(heap.nodes, clock - NODE).parts[digit]


def _parts(heap: Clocks, clock: int) -> Row:
    if clock < NODE:
        return ROW32.cast(clock)
    return ROW32.load(Node.at(heap.nodes, clock - NODE).parts)


def time_of(heap: Clocks, clock: int, key: int) -> int:
    """The time up to which a clock knows one actor's accesses."""
    shift = heap.depth * BITS
    while clock >= NODE:
        shift -= BITS
        clock = part(heap, clock, key >> shift & WIDTH - 1)
    return clock


@core
def with_part(heap: Clocks, clock: int, digit: int, value: int) -> int:
    """A clock like the given one, with the subtree for one digit replaced."""
    if part(heap, clock, digit) == value:
        return clock
    _reserve(heap)
    node = _new_node(heap)
    ROW32.store(node.parts, _parts(heap, clock))
    node.parts[digit], node.latest = value, max(_latest(heap, clock), _latest(heap, value))
    return NODE + heap.count - 1


def of_lanes(heap: Clocks, time: int, lanes: int) -> int:
    """The part of a clock that knows some of a warp's lanes up to a time."""
    if lanes & ALL == ALL:
        return time
    _reserve(heap)
    node = _new_node(heap)
    node.latest = time
    ROW32.store(node.parts, select(lanes, ROW32.cast(time), 0))
    return NODE + heap.count - 1


def join(heap: Clocks, first: int, second: int) -> int:
    """The clock that knows what either of two knows. It is one of them, if that will do."""
    if first == second or not second:
        return first
    _reserve(heap)
    heap.budget = MOST_STEPS
    return _join(heap, first, second)


@core
def _join(heap: Clocks, first: int, second: int) -> int:
    latest = max(_latest(heap, first), _latest(heap, second))
    if not first or not second:
        return first | second
    heap.budget -= 1
    if first == latest or second == latest or heap.budget < 0:
        return latest
    operands = first << 32 | second
    memo = Memo.at(heap.memo, operands * MIXER >> 40 & MEMOS - 1)
    if memo.operands == operands:
        return memo.result
    node, a, b = _new_node(heap), _parts(heap, first), _parts(heap, second)
    number = NODE + heap.count - 1
    ROW32.store(node.parts, select(a == 0, b, a))
    for n in lanes_in((a != b) & (a != 0) & (b != 0)):
        node.parts[n] = _join(heap, part(heap, first, n), part(heap, second, n))
    both = ROW32.load(node.parts)
    is_first, is_second = not (both != a), not (both != b)
    node.latest = latest
    memo.operands, memo.result = operands, first if is_first else second if is_second else number
    return memo.result


def _latest(heap: Clocks, clock: int) -> int:
    return clock if clock < NODE else Node.at(heap.nodes, clock - NODE).latest


def _reserve(heap: Clocks) -> None:
    """See that the nodes of one join will fit. The heap may move, so no caller may hold a node."""
    if heap.count + MOST_STEPS >= heap.capacity:
        ask(Machine.at(address_of(heap) - _IN_MACHINE), Request.MORE_NODES, 0, 0)


def _new_node(heap: Clocks) -> Node:
    node = Node.at(heap.nodes, heap.count)
    node.moved = 0
    heap.count += 1
    return node


def start_afresh(heap: Clocks) -> None:
    """Begin a new heap. The old one's clocks can still be brought over with `kept`."""
    if heap.count:
        heap.nodes, heap.spare, heap.count = heap.spare, heap.nodes, 0
        fill(heap.memo, _MEMO_BYTES, 0)
    heap.limit = FIRST_LIMIT


@core
def kept(heap: Clocks, clock: int) -> int:
    """Copy a clock from the old heap, and return its new number."""
    if clock < NODE:
        return clock
    old = Node.at(heap.spare, clock - NODE)
    if not old.moved:
        node = _new_node(heap)
        old.moved, node.latest = NODE + heap.count - 1, old.latest
        for n in range(WIDTH):
            node.parts[n] = kept(heap, old.parts[n])
        heap.limit += 2
    return old.moved
