"""Windows on an image that goes on without end, as `np.pad` continues it, and their transpose.

A window's `starts` are its first row and column in the image, as whole floats of shape `(B, 2)`.
One row of them serves all images.
"""

import math

from rotadj._arrays.kinds import CUPY, NUMPY, kind_of
from rotadj._backends.cuda.folding import fold_rows
from rotadj._model.types import Array, Sides


def period_of(size: int, mode: str) -> int:
    """After how many pixels an axis repeats, in a mode that mirrors or wraps."""
    return {"wrap": size, "symmetric": 2 * size, "reflect": max(2 * size - 2, 1)}[mode]


def take(images: Array, starts: Array, sides: Sides, mode: str) -> Array:
    """Copy a window with these sides out of each continued image."""
    rows, columns = (_shown(starts[:, k], sides[k], images.shape[1 + k], mode) for k in (0, 1))
    return images[_numbered(images), rows[:, :, None], columns[:, None]]


def fold(window: Array, starts: Array, images: Array, mode: str) -> None:
    """Add each pixel of a window to the one that it shows. A lone image gets them all."""
    if kind_of(images) is NUMPY:
        from rotadj._backends.cpu import borders, kernels

        arguments = window, starts.astype("int64"), images, borders.RULES.index(mode)
        kernels.folding_kernel(images.dtype)(0, 0, 0, *arguments)
        return
    for axis in (0, 1):
        window = _fold_rows(window, starts[:, axis], images.shape[1 + axis], mode).swapaxes(1, 2)
    images += window.sum(0) if len(images) < len(window) else window


def _shown(starts: Array, length: int, size: int, mode: str) -> Array:
    """The image's row that each of a window's rows shows."""
    kind = kind_of(starts)
    places = kind.cast(starts[:, None] + kind.arange(length, kind.device(starts)), "int64")
    return shown(places, size, mode)


def shown(places: Array, size: int, mode: str) -> Array:
    """The image's row that each of these rows of the continued image shows."""
    kind = kind_of(places)
    if mode == "edge":
        return kind.xp.clip(places, 0, size - 1)
    period = period_of(size, mode)
    places = places % period
    return kind.xp.where(places < size, places, period - int(mode == "symmetric") - places)


def _fold_rows(window: Array, starts: Array, size: int, mode: str) -> Array:
    """Add each row of a window to the row of the image that it shows.

    Each row of the image fetches its terms, since atomic adds would land in any order.
    """
    kind, length = kind_of(window), window.shape[1]
    if kind is CUPY:
        return fold_rows(window, starts, size, mode, 1 if mode == "edge" else period_of(size, mode))
    xp, device = kind.xp, kind.device(window)

    def total(places: Array) -> Array:
        is_there = (places >= 0) & (places < length)
        rows = kind.cast(xp.clip(places, 0, length - 1), "int64")
        terms = window[_numbered(window), rows]
        return xp.where(is_there[..., None], terms, 0).sum(2)

    own, start = kind.arange(size, device)[:, None], starts[:, None, None]
    if mode == "edge":
        rows, seen = total(own - start), _shown(starts, length, size, mode)
        for end in (0, size - 1):
            rows[:, end] = xp.where(seen[..., None] == end, window, 0).sum(1)
        return rows
    period = period_of(size, mode)
    repeats = period * kind.arange(math.ceil(length / period), device)
    rows, twin = total((own - start) % period + repeats), -own - int(mode == "symmetric")
    if mode == "wrap":
        return rows
    is_its_own_twin = (twin - own) % period == 0
    return rows + total(xp.where(is_its_own_twin, length, (twin - start) % period + repeats))


def _numbered(images: Array) -> Array:
    kind = kind_of(images)
    return kind.cast(kind.arange(len(images), kind.device(images)), "int64")[:, None, None]
