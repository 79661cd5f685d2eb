"""The body of every rotation kernel: cut the result into strips, and work on one as a task."""

from typing import Any

from rotadj._backends.cpu.calls import this_call
from rotadj._backends.cpu.scatter import TILE_ROW_BYTES
from rotadj._backends.cpu.strips import STRIP_ROWS, Strip, strip_columns, trim
from rotadj._backends.cpu.team import EVERY_TASK, share_out
from rotadj._backends.cpu.traffic import finish
from rotadj._backends.frames import Motion, frame_of, inverse_of, motion_of, permutes

# Each kernel is a copy of `run_tasks` with its own values for these.
work_on: Any = None
"""The function for one strip."""
move: Any = None
"""The function that stands in for it where every position is a pixel, if there is one."""
transposed = False
derivative = False
atomic = False
group = 1
"""How many images `work_on` makes at once."""


def run_tasks(
    task: int,
    scratch: int,
    mailboxes: int,
    helpers: int,
    source: Any,
    target: Any,
    poses: Any,
    fill: Any,
    add: bool,
) -> None:
    """Apply the kernel to each source image. A lone target image gets the sum of them all.

    One thread makes all of a strip's terms, in order, and no bit depends on where strips are cut.
    So none depends on the threads. If the target's rows are all one row, it makes them all.
    """
    images, terms = len(target), len(source) // len(target)
    _, height, width = source.shape if atomic else target.shape  # The strips are cut from these.
    sides = max(source.shape[1], target.shape[1]), max(source.shape[2], target.shape[2])
    band = height if target.strides[1] == 0 and not transposed else STRIP_ROWS
    bands = (height + band - 1) // band
    groups = (images + group - 1) // group
    columns = strip_columns(groups * bands, width, helpers == 0)
    # A back-projection has many terms, so it pays to collect each tile only once.
    keeps_sums = transposed and not atomic and terms > 1 and source.strides[1] == 0
    columns = TILE_ROW_BYTES // (group * target.itemsize) if keeps_sums else columns
    strips = (width + columns - 1) // columns
    if task == EVERY_TASK:
        share_out(scratch, mailboxes, helpers, groups * bands * strips, this_call())
        return

    if abs(target.strides[0]) < abs(
        target.strides[2]
    ):  # Images that share cache lines go together.
        task = task % groups * bands * strips + task // groups
    image = min(task // (bands * strips) * group, images - group)  # The last two may overlap.
    first, left = task // strips % bands * band, task % strips * columns
    last, right = min(first + band, height), min(left + columns, width)
    for term in range(image * terms, (image + 1) * terms):
        pose = poses[min(term, len(poses) - 1)]
        frame = frame_of(pose, sides[0], sides[1])
        motion = motion_of(frame, pose) if derivative else Motion(0.0, 0.0, 0.0)
        reads, writes = (inverse_of(frame), frame) if transposed else (frame, inverse_of(frame))
        adds = add or term > image * terms
        if keeps_sums:
            ends = term % terms == 0, term % terms == terms - 1
            strip = Strip(term, image, first, last, left, right, add, *ends)
            work_on(source, target, strip, frame, motion, fill, scratch)
            continue
        for top in range(first, last, STRIP_ROWS):
            bottom = min(top + STRIP_ROWS, last)
            for k in range(group):
                strip = Strip(term + k, image + k, top, bottom, left, right, adds, True, True)
                if not atomic:
                    strip = trim(source, target, strip, writes, fill)
                if strip.left == strip.right:
                    continue
                if move is not None and permutes(frame):
                    move(source, target, strip, reads, motion, fill, scratch)
                elif k == 0:
                    work_on(source, target, strip, frame, motion, fill, scratch)
    finish(target)
