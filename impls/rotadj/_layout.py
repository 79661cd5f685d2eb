"""The shapes of a call: which axes are the image, and how the batch broadcasts."""

import operator
from typing import Any, NamedTuple

from rotadj._arrays import is_instance, kind_of

Shape = tuple[int, ...]

LAST_AXES = (-2, -1)

LONGEST_SIDE = 2**28
"""Columns are counted in 32-bit lanes, with room for positions well outside the image."""

LONGEST_FFT_SIDE = 2**14
"""`fft` works on a square of the longer side, which takes about 10 GB at this length."""


class Layout(NamedTuple):
    axes: tuple[int, int]
    """The row axis and the column axis, counted from the end."""
    sides: tuple[int, int]
    batch: Shape
    """The source's batch and the geometry's, broadcast."""
    result: Shape

    def images_last(self, array: Any) -> Any:
        if self.axes == LAST_AXES:
            return array
        return kind_of(array).xp.moveaxis(array, self.axes, LAST_AXES)

    def split(self, shape: Shape) -> Shape:
        """The batch of an array of this shape."""
        return tuple(size for axis, size in enumerate(shape, -len(shape)) if axis not in self.axes)


def as_integers(values: Any, name: str) -> Shape:
    try:
        if any(isinstance(value, bool) for value in values):
            raise TypeError
        # A size that torch.compile leaves open would be fixed by reading it.
        return tuple(v if is_instance(v, "torch", "SymInt") else operator.index(v) for v in values)
    except TypeError:
        raise TypeError(f"{name} must be a sequence of integers, not {values!r}") from None


def layout_of(
    name: str,
    shape: Shape,
    axes: Shape,
    angle: Shape,
    center: Shape,
    input_shape: Shape | None,
    method: str,
) -> Layout:
    """Check that the shapes fit. `angle` and `center` are those arguments' batch shapes."""
    forward_input, owner = (shape, name) if input_shape is None else (input_shape, "input_shape")
    rank = len(forward_input)
    if rank < 2:
        raise ValueError(f"{owner} must have at least 2 dimensions, not shape {forward_input}")
    if min(forward_input) < 0:
        raise ValueError(f"{owner} must not have a negative size: {forward_input}")
    if (
        len(axes) != 2
        or not all(-rank <= a < rank for a in axes)
        or (axes[0] - axes[1]) % rank == 0
    ):
        raise ValueError(f"axes must be two different axes of a {rank}-D array, not {axes}")
    rows, columns = (axis % rank - rank for axis in axes)
    sides = forward_input[rows], forward_input[columns]
    limit = LONGEST_FFT_SIDE if method == "fft" else LONGEST_SIDE
    if max(sides) > limit:
        raise ValueError(f"{owner} has sides {sides}; the limit with method {method!r} is {limit}")

    layout = Layout((rows, columns), sides, (), ())
    batch = broadcast(layout.split(forward_input), angle, "angle")
    batch = broadcast(batch, center, "center")
    rotated = list(batch)
    for axis, side in sorted(zip(layout.axes, sides, strict=True), reverse=True):
        rotated.insert(len(rotated) + axis + 1, side)
    if input_shape is not None and tuple(rotated) != shape:
        raise ValueError(
            f"{name} has shape {shape}, but input_shape {input_shape} rotates to {tuple(rotated)}"
        )
    return layout._replace(batch=batch, result=input_shape or tuple(rotated))


def broadcast(batch: Shape, other: Shape, name: str) -> Shape:
    if not other:
        return batch
    rank = max(len(batch), len(other))
    pairs = list(zip(padded(batch, rank), padded(other, rank), strict=True))
    if all(a == b or a == 1 or b == 1 for a, b in pairs):
        return tuple(b if a == 1 else a for a, b in pairs)
    message = f"{name} has batch shape {other}, which does not broadcast against the batch {batch}"
    if batch[: len(other)] == other:
        index = ", ".join([":"] * len(other) + ["None"] * (len(batch) - len(other)))
        message += f"; for one per entry of the leading axes, pass {name}[{index}]"
    raise ValueError(message)


def padded(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + tuple(shape)
