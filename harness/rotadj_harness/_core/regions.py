"""Sets of an array's elements: finding those that matter, and saying where they lie."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np

MOST_BOXES, ONE_BY_ONE = 4, 64


def support(matters: Callable[[np.ndarray], bool], among: np.ndarray) -> np.ndarray:
    """Narrow a mask to the elements that matter, given a test of whether any in a mask does.

    Each axis is trimmed by bisection. Gaps are found only among `ONE_BY_ONE` slices or elements.
    """
    if not (among.any() and matters(among)):
        return np.zeros_like(among)

    def part(axis: np.ndarray, indices: np.ndarray) -> np.ndarray:
        return among & np.isin(axis, indices)

    everything = np.arange(among.size).reshape(among.shape)
    for axis in (*np.indices(among.shape, sparse=True), everything):
        kept = np.unique(np.broadcast_to(axis, among.shape)[among])
        for _ in "up", "down":
            ends = range(1, len(kept))
            idle = bisect_left(ends, True, key=lambda n: matters(part(axis, kept[:n])))
            kept = kept[idle:][::-1]
        if 2 < len(kept) <= ONE_BY_ONE:
            kept = kept[[True, *(matters(part(axis, each)) for each in kept[1:-1]), True]]
        among = part(axis, kept)
    return among


def sliced(name: str, mask: np.ndarray) -> str:
    """A set of elements as Python's slices, such as `b[0:16, 3]`."""
    boxes = [f"`{name}[{', '.join(box) or '()'}]`" for box in islice(_boxes(mask), MOST_BOXES + 1)]
    if len(boxes) > MOST_BOXES:
        return f"{', '.join(boxes[: MOST_BOXES - 1])} and more, {mask.sum()} in all"
    return ", ".join(boxes) or f"nothing of `{name}`"


def _boxes(mask: np.ndarray) -> Iterator[tuple[str, ...]]:
    if not mask.ndim:
        yield from [()] * bool(mask)
        return
    alike: dict[bytes, list[int]] = {}
    for n in np.flatnonzero(mask.reshape(len(mask), -1).any(1)).tolist():
        alike.setdefault(mask[n].tobytes(), []).append(n)
    for indices in alike.values():
        for span in _spans(indices):
            yield from ((span, *rest) for rest in _boxes(mask[indices[0]]))


def _spans(indices: list[int]) -> Iterator[str]:
    steps = np.diff(indices)
    if len(indices) > 2 and steps.min() == steps.max() > 1:
        yield f"{indices[0]}:{indices[-1] + 1}:{steps[0]}"
        return
    for run in np.split(indices, np.flatnonzero(steps > 1) + 1):
        yield f"{run[0]}:{run[-1] + 1}" if len(run) > 1 else str(run[0])


def pattern(wrong: np.ndarray) -> str:
    """Where the wrong elements of a result lie, in words."""
    if (count := wrong.sum()) in (1, wrong.size):
        return f"all {count} are wrong" if count > 1 else "no other is wrong" * (wrong.size > 1)
    for axis, word in zip(range(-1, -wrong.ndim - 1, -1), ("column", "row"), strict=False):
        lines = np.moveaxis(wrong, axis, 0).reshape(wrong.shape[axis], -1)
        if wrong.ndim > 1 and (lines == lines[:, :1]).all() and (words := some(word, lines[:, 0])):
            return f"{count} of {wrong.size} are wrong: {words}"
    return f"{count} of {wrong.size} are wrong: {sliced('', wrong)}"


def some(noun: str, chosen: np.ndarray) -> str | None:
    """Words such as "the last row" or "every block but the first", if any fit."""
    for end, n in ("last", -1), ("first", 0):
        if chosen[n] and chosen.sum() == 1 < len(chosen):
            return f"the {end} {noun}"
        if not chosen[n] and chosen.sum() == len(chosen) - 1 > 1:
            return f"every {noun} but the {end}"
    return None
