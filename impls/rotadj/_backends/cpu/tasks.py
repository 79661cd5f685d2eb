"""The loop that every thread runs: claim a strip of tiles, work on each, until none is left."""

from typing import Any, NamedTuple

import numpy as np

from rotadj._backends.cpu.memory import Buffer, on_stack
from rotadj._backends.cpu.staged import staged
from rotadj._backends.cpu.traffic import finish
from rotadj._backends.cpu.vectors import Value
from rotadj._backends.frames import Motion, frame_of, inverse_of, motion_of, permutes

STRIP_ROWS, STRIP_COLUMNS = 64, 8192

work_on: Any = None
"""The function for one strip. Each kernel is a copy of `run_tasks` with its own bound here."""
move: Any = None
"""The function that stands in for it where every position is a pixel, if there is one."""
transposed = False


class Strip(NamedTuple):
    """A piece of the target's `image`, and the source's image that makes one `term` of it."""

    term: int
    image: int
    top: int
    bottom: int
    left: int
    right: int
    add: bool


@staged
def claim(tickets: Buffer) -> Value:
    """The next task that no thread has taken."""
    number = tickets.shape[0].like
    return tickets.atomic_add([number(0)], [number(1)])[0]


def run_tasks(
    tickets: Any,
    source: Any,
    target: Any,
    turn: float,
    angle: Any,
    center: Any,
    direction: Any,
    fill: Any,
    add: bool,
) -> None:
    """Apply the kernel to each source image. A lone target image gets the sum of them all.

    A lone angle and centre serve all images, and `turn` is added to each angle. With that, and an
    empty `tickets` for a thread that works alone, a small call need not make any array.

    One thread makes all of a strip's terms, in order, so the bits never depend on the threads.
    """
    if not len(tickets):
        tickets = on_stack(1, np.int64)
        tickets[0] = 0
    images, height, width = target.shape
    terms = source.shape[0] // images
    bands = (height + STRIP_ROWS - 1) // STRIP_ROWS
    strips = (width + STRIP_COLUMNS - 1) // STRIP_COLUMNS
    task = claim(tickets)
    while task < images * bands * strips:
        image = task // (bands * strips)
        top, left = task // strips % bands * STRIP_ROWS, task % strips * STRIP_COLUMNS
        bottom, right = min(top + STRIP_ROWS, height), min(left + STRIP_COLUMNS, width)
        for term in range(image * terms, (image + 1) * terms):
            own = min(term, len(angle) - 1)
            cy, cx = center[own, 0], center[own, 1]
            frame = frame_of(angle[own] + turn, cy, cx, height, width)
            motion = Motion(0.0, 0.0, 0.0)
            if direction is not None:
                spin, dcy, dcx = direction[own, 0], direction[own, 1], direction[own, 2]
                motion = motion_of(frame, cy, cx, spin, dcy, dcx)
            strip = Strip(term, image, top, bottom, left, right, add or term > image * terms)
            if move is not None and permutes(frame):
                move(
                    source, target, strip, inverse_of(frame) if transposed else frame, motion, fill
                )
            else:
                work_on(source, target, strip, frame, motion, fill)
        task = claim(tickets)
    finish(target)
