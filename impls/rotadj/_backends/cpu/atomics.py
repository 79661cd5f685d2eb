"""The atomic adjoint: each output adds into the pixels that it read, with atomic adds."""

from collections.abc import Callable
from typing import Any

from numba.extending import register_jitable

from rotadj._backends.cpu.calls import this_call
from rotadj._backends.cpu.entries import entry, position, settle, velocity
from rotadj._backends.cpu.memory import Buffer
from rotadj._backends.cpu.staged import staged
from rotadj._backends.cpu.stencils import Operator
from rotadj._backends.cpu.strips import Strip
from rotadj._backends.cpu.team import EVERY_TASK, share_out
from rotadj._backends.cpu.vectors import FLOAT64, INT64, Value, when
from rotadj._backends.frames import Frame, Motion, permutes

ADDS_PER_TASK = 256  # Few, so that the threads interleave finely.


def scatter_atomically(operator: Operator) -> Callable[..., None]:
    """The function that scatters one strip of the source into a target that holds a sum."""
    method, derivative = operator.method, operator.derivative
    taps, can_move = method.taps(derivative), method.interpolates and not derivative

    @staged
    def spread(
        source: Buffer, index: Any, target: Buffer, image: Value, maps: Any, moves: Value
    ) -> None:
        pixel, real, (_, height, width) = source.read(index), source.element, target.shape
        frame, motion = maps
        anchors = frame.anchor_row, frame.anchor_column
        place = [at.to(FLOAT64) - anchor for at, anchor in zip(index[1:], anchors, strict=True)]
        speeds = velocity(frame, motion, place[0], place[1], real) if derivative else None
        (top, down), (left, across) = (
            settle(method, at, real, derivative) for at in position(frame, *place)
        )
        top, left = (top + frame.anchor_row).to(INT64), (left + frame.anchor_column).to(INT64)
        for a in taps:
            for b in taps:
                weight, read = entry(method, (down - a, across - b), speeds)
                row, column = top + a, left + b
                read = read & (row >= 0) & (row < height) & (column >= 0) & (column < width)
                with when(read & moves):
                    target.write([image, row, column], pixel)
                with when(read & (moves == 0)):
                    target.atomic_add([image, row, column], [weight * part for part in pixel])

    @register_jitable
    def work_on(
        source: Any, target: Any, strip: Strip, frame: Frame, motion: Motion, zero: Any, _: int
    ) -> None:
        term, image, top, bottom, left, right, add, _, _ = strip
        # A lone permutation is stored, because adding would lose the sign of a zero.
        moves = can_move and permutes(frame) and len(source) == len(target) and not add
        for row in range(top, bottom):
            for column in range(left, right):
                spread(source, (term, row, column), target, image, (frame, motion), moves)

    return work_on


@staged
def _add(out: Buffer, cell: Value, values: Buffer, k: Value) -> None:
    out.atomic_add([cell], values.read([k]))


def add_at(
    task: int, scratch: int, mailboxes: int, helpers: int, out: Any, index: Any, values: Any
) -> None:
    """`out[index[k]] += values[k]`."""
    if task == EVERY_TASK:
        count = (len(index) + ADDS_PER_TASK - 1) // ADDS_PER_TASK
        share_out(scratch, mailboxes, helpers, count, this_call())
        return
    for k in range(task * ADDS_PER_TASK, min((task + 1) * ADDS_PER_TASK, len(index))):
        _add(out, index[k], values, k)
