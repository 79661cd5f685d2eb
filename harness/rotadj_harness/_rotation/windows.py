"""The reference on small windows of a result that is too large to compute whole."""

from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np

from rotadj.extend import SNAP, Operation
from rotadj_harness._core.comparisons import Comparison
from rotadj_harness._core.precision import Precision
from rotadj_harness._rotation import oracle
from rotadj_harness._rotation.cases import SPLINES, Case

Window = tuple[slice, slice, slice]
"""A part of a stack, as slices of its images, rows and columns. The images must have one pose."""

MARGIN = 4  # The farthest tap, with room for a position's slack.
SPLINE_MARGIN = 64  # A prefilter's weights are below rounding from here on, at any angle.
TILE, STRIP, BLOCK = 32, 256, 2048
RANDOM_TILES, SUSPECTS = 12, 3


def crop(op: Operation, case: Case, window: Window) -> tuple[Case, Window]:
    """A window of the result as a small case, and the part of the source that it depends on.

    The small case's positions have the slack of the whole case's.
    """
    number = window[0].start % len(case.poses)
    (angle, *center), shift = case.poses[number], case.all_shifts[number]
    margin = SPLINE_MARGIN if case.method in SPLINES else MARGIN
    spans = ((each.start - margin, each.stop + margin) for each in window[1:])
    corners, turn = np.array(list(product(*spans))), oracle.matrix(angle)
    if op.is_adjoint:
        corners = (corners - center) @ turn + center + shift
    else:
        corners = (corners - shift - center) @ turn.T + center
    last = np.subtract(case.shape_for(op)[1:], 1)
    low, high = (np.clip(each, 0, last).astype(int) for each in (corners.min(0), corners.max(0)))
    source = window[0], slice(low[0], high[0] + 1), slice(low[1], high[1] + 1)

    inputs, outputs = (window, source) if op.is_adjoint else (source, window)
    origin, other = (np.array([each.start for each in w[1:]]) for w in (inputs, outputs))
    pose, moved = (angle, *(center - origin).tolist()), tuple((shift + origin - other).tolist())
    small = case.but(shape=_sizes(inputs), output_sides=_sizes(outputs)[1:])
    small = small.but(poses=(pose,), shifts=(moved,), rates=tuple(case.direction()[number]))
    whole = case.but(shape=(1, *case.sides), poses=case.poses[number:][:1], shifts=(tuple(shift),))
    growth = oracle.reach(whole).item() / oracle.reach(small).max()
    return small.but(epsilon=Precision.of(case.dtype).epsilon * growth), source


def agreement(op: Operation, x: np.ndarray, got: np.ndarray, case: Case, at: Window) -> Comparison:
    """`oracle.agreement` within a window."""
    small, part = crop(op, case, at)
    claim = oracle.agreement(op, x[part], got[at], small)
    if op.is_adjoint:  # The source is not zero where a tie or a kink is in doubt.
        doubts = ~oracle.decided(op, small, oracle.slack(small) + 2 * SNAP)
        widest, off_the_grid = small.but(method="bicubic"), np.full((len(doubts), 2), 0.25)
        is_in_doubt = oracle.exact(Operation.ADJOINT, doubts, widest, off_the_grid) != 0
        claim = claim._replace(bound=np.where(is_in_doubt, np.inf, claim.bound))
    start = tuple(int(each.start) for each in at)
    return claim._replace(what=f"{claim.what} in the window from {start}")


def samples(shape: tuple[int, int, int], random: np.random.Generator) -> Iterator[Window]:
    """Windows to check: the first and last row, the last column, and corner and random tiles."""
    count, height, width = shape
    for image, row in ((0, 0), (count - 1, height - 1)):
        for left in range(0, width, max(STRIP, width // 32)):
            yield _window(shape, (image, row, left), (1, 1, STRIP))
    for top in range(0, height, max(STRIP, height // 32)):
        yield _window(shape, (count - 1, top, width - 1), (1, STRIP, 1))
    corners = product([count - 1], *({0, max(side - TILE, 0)} for side in (height, width)))
    for start in (*corners, *random.integers(shape, size=(RANDOM_TILES, 3)).tolist()):
        yield _window(shape, start, (1, TILE, TILE))


def suspects(op: Operation, source: np.ndarray, got: np.ndarray, case: Case) -> list[Window]:
    """The windows in which a result differs most from the fast CPU backend's.

    That backend only says where to look, and never gives a verdict.
    """
    limit = 2 * oracle.tolerance(op, case.resized((1, *case.sides))).max()
    block = max(BLOCK**2 // got[0].size, 1), BLOCK, BLOCK
    found = []
    for start in product(*map(range, (0, 0, 0), got.shape, block)):
        window = _window(got.shape, start, block)
        small, part = crop(op, case, window)
        differs = abs(got[window] - oracle.exact(op, source[part], small, by="numba-cpu")) > limit
        if differs.any():
            for axis in (1, 2):
                differs = np.add.reduceat(differs, range(0, differs.shape[axis], TILE), axis, int)
            place = np.multiply(np.unravel_index(differs.argmax(), differs.shape), (1, TILE, TILE))
            found.append((-differs.max(), (start + place).tolist()))
    return [_window(got.shape, start, (1, TILE, TILE)) for _, start in sorted(found)[:SUSPECTS]]


def _window(shape: tuple[int, ...], start: Sequence[int], sizes: Sequence[int]) -> Window:
    images, rows, columns = map(slice, start, np.minimum(np.add(start, sizes), shape).tolist())
    return images, rows, columns


def _sizes(window: Window) -> tuple[int, int, int]:
    count, height, width = (int(each.stop - each.start) for each in window)
    return count, height, width
