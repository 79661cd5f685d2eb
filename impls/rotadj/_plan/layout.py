"""The shapes of a call: which axes are the image, its two frames, and how the batch broadcasts.

A call that could mean two things is refused, with the spelling of each meaning.
"""

import math
from typing import NamedTuple

import numpy as np

from rotadj._model.types import Array, Pair, Shape, Sides
from rotadj._plan.arguments import LAST_AXES, Pose, Request, as_shape, on_the_host

LONGEST_SIDE = 2**28
"""The longest side that an image may have.

Columns are counted in 32-bit lanes, with room for positions well outside the image.
"""

LONGEST_FFT_SIDE = 2**14
"""The longest side with `fft`, which works on a square of that side, and so takes about 10 GB."""
COLOURS, SHORTEST_SIDE = (3, 4), 16


class Layout(NamedTuple):
    """The shapes of a checked call."""

    axes: tuple[int, int]
    """The row axis and the column axis, counted from the end."""
    input_sides: Sides
    output_sides: Sides
    poses: Shape
    """The batch shapes of angle, centre, shift and direction, broadcast together."""
    batch: Shape
    """The poses' batch and the images', broadcast together."""
    result: Shape

    def offset(self, center: object) -> Pair:
        """Where the input's first pixel lies in the output's frame, before it turns."""
        (height, width), (rows, columns) = self.input_sides, self.output_sides
        if isinstance(center, str) and center == "fft":
            return rows // 2 - height // 2, columns // 2 - width // 2
        return (rows - height) / 2, (columns - width) / 2


def layout_of(request: Request, shape: Shape, pose: Pose, direction: Array | None) -> Layout:
    """Check that a call's shapes fit, and lay them out. `shape` is that of the array passed in."""
    name = "y" if request.operation.is_adjoint else "x"
    input_shape = shape if request.input_shape is None else request.input_shape
    owner = name if request.input_shape is None else "input_shape"
    axes = image_axes(request.axes, input_shape, owner)
    input_sides = output_sides = _sides(input_shape, axes, owner, request.method)
    if request.output_shape is not None:
        output_sides = _requested_sides(request.output_shape, request.method)
    elif request.input_shape is not None and len(shape) >= -min(axes):
        output_sides = _sides(shape, axes, name, request.method)

    batch, poses = batch_of(input_shape, axes), tuple[int, ...]()
    if request.is_users:
        refuse_poses(_pose_batches(pose, None), batch, request.projects)
    for argument, own in _pose_batches(pose, direction).items():
        batch, poses = broadcast(batch, own, argument), broadcast(poses, own, argument)
    batch = broadcast(batch, request.fills, "fill")
    rotated = with_sides(batch, axes, output_sides)
    if request.input_shape is not None and rotated != shape:
        if request.projects:
            given, wanted = without_row(shape, axes), without_row(rotated, axes)
            raise ValueError(
                f"y has shape {given}, but input_shape {input_shape} projects to {wanted}"
                f" at these angles, on {output_sides[1]} detectors; the angles' axes come first"
            )
        raise ValueError(f"y has shape {shape}, but input_shape {input_shape} rotates to {rotated}")
    return Layout(axes, input_sides, output_sides, poses, batch, request.input_shape or rotated)


def expanded(request: Request, shape: Shape, pose: Pose) -> Request:
    """The request, with "expand" replaced by the sides that hold the whole image at every angle."""
    if request.output_shape != "expand":
        return request
    if not isinstance(pose.center, str):
        raise ValueError("output_shape='expand' needs the center 'middle' or 'fft', not numbers")
    rows, columns = image_axes(request.axes, shape, "x")
    sides = int(shape[rows]), int(shape[columns])
    if isinstance(pose.angle, float) and pose.center == "middle":
        return request._replace(output_shape=holding_sides(pose.angle, *sides))
    angle = pose.angle if isinstance(pose.angle, float) else on_the_host(pose.angle, "angle")
    angles = np.ravel(angle).astype(float) if np.size(angle) else np.zeros(1)
    cos, sin = np.cos(angles), np.sin(angles)
    lengths = (_holding(steps, sides, pose.center) for steps in ((cos, -sin), (sin, cos)))
    return request._replace(output_shape=tuple(lengths))


def holding_sides(angle: float, height: int, width: int) -> Sides:
    """The sides that hold an image at one angle about its middle. NumPy would take far longer."""
    cos, sin = abs(math.cos(angle)), abs(math.sin(angle))
    return int(cos * height + sin * width + 0.5), int(sin * height + cos * width + 0.5)


def _holding(steps: tuple[np.ndarray, np.ndarray], sides: Sides, center: str) -> int:
    """The length of an output axis, along which an input's row and column advance by `steps`."""
    length = int((abs(steps[0]) * sides[0] + abs(steps[1]) * sides[1]).max() + 0.5)
    if center != "fft" or 0 in sides:
        return length
    # About the middle, that length keeps each pixel a quarter of one inside the frame. This centre
    # is off the middle of an even side, so the same margin may take a longer one.
    down, across = (np.array([[0], [side - 1]]) - side // 2 for side in sides)
    corners = (steps[0] * down)[:, None] + steps[1] * across
    before, after = math.ceil(-corners.min() - 0.25), math.ceil(corners.max() - 0.25)
    return max(length, 2 * before, 2 * after + 1)


def image_axes(axes: Shape | None, shape: Shape, owner: str) -> tuple[int, int]:
    """Check `axes`, and count them from the end. An error names the argument `owner`."""
    axes, rank = as_shape(axes, "axes"), len(shape)
    if rank < 2:
        raise ValueError(f"{owner} must have at least 2 dimensions, not shape {shape}")
    if min(shape) < 0:
        raise ValueError(f"{owner} must not have a negative size: {shape}")
    if axes is None:
        refuse_colours(shape, owner)
        return LAST_AXES
    is_inside = len(axes) == 2 and -rank <= axes[0] < rank and -rank <= axes[1] < rank
    if not (is_inside and (axes[0] - axes[1]) % rank):
        raise ValueError(f"axes must be two different axes of a {rank}-D array, not {axes}")
    return axes[0] % rank - rank, axes[1] % rank - rank


def _sides(shape: Shape, axes: tuple[int, int], owner: str, method: str) -> Sides:
    sides = shape[axes[0]], shape[axes[1]]
    if max(sides) > (limit := LONGEST_FFT_SIDE if method == "fft" else LONGEST_SIDE):
        raise ValueError(f"{owner} has sides {sides}; the limit with method {method!r} is {limit}")
    return sides


def _requested_sides(sides: Shape | str, method: str) -> Sides:
    if isinstance(sides, str) or len(sides) != 2 or min(sides) < 0:
        raise ValueError(
            f"output_shape must be None, 'expand' or the sides (height, width), not {sides!r}"
        )
    return _sides(sides, (0, 1), "output_shape", method)


def _pose_batches(pose: Pose, direction: Array | None) -> dict[str, Shape]:
    vectors = {"center": pose.center, "shift": pose.shift, "direction": direction}
    batches = {name: tuple(getattr(value, "shape", ()))[:-1] for name, value in vectors.items()}
    return {"angle": tuple(getattr(pose.angle, "shape", ()))} | batches


def batch_of(shape: Shape, axes: tuple[int, int]) -> Shape:
    return tuple(size for axis, size in enumerate(shape, -len(shape)) if axis not in axes)


def images_last(shape: Shape, axes: tuple[int, int]) -> Shape:
    return *batch_of(shape, axes), shape[axes[0]], shape[axes[1]]


def without_row(shape: Shape, axes: tuple[int, int]) -> Shape:
    """A projection's shape, as its caller sees it."""
    return tuple(size for axis, size in enumerate(shape, -len(shape)) if axis != axes[0])


def with_sides(batch: Shape, axes: tuple[int, int], sides: Sides) -> Shape:
    """A batch's shape with the image's sides put in at `axes`. This undoes `batch_of`."""
    shape = list(batch)
    for axis, side in sorted(zip(axes, sides, strict=True), reverse=True):
        shape.insert(len(shape) + axis + 1, side)
    return tuple(shape)


def full_batch(shape: Shape, pose: Pose, direction: Array | None) -> Shape:
    """The batch of a call on an array whose image axes are last."""
    batch = tuple(shape[:-2])
    for argument, own in _pose_batches(pose, direction).items():
        batch = broadcast(batch, own, argument)
    return batch


def broadcast(batch: Shape, other: Shape, name: str) -> Shape:
    if not other or other == batch:
        return batch
    rank = max(len(batch), len(other))
    pairs = zip(padded(batch, rank), padded(other, rank), strict=True)
    if len(sizes := [b if a == 1 else a for a, b in pairs if a == b or a == 1 or b == 1]) == rank:
        return tuple(sizes)
    message = f"{name} has batch shape {other}, which does not broadcast against the batch {batch}"
    if batch[: len(other)] == other:
        index = ", ".join([":"] * len(other) + ["None"] * (len(batch) - len(other)))
        message += f"; for one per entry of the leading axes, pass {name}[{index}]"
    raise ValueError(message)


def padded(shape: Shape, rank: int) -> Shape:
    """A shape with leading ones, up to `rank` axes."""
    return (1,) * (rank - len(shape)) + tuple(shape)


def refuse_colours(shape: Shape, owner: str) -> None:
    """Refuse an array with no `axes` whose last axis looks like a picture's colours."""
    if len(shape) > 2 and shape[-1] in COLOURS and min(shape[-3:-1]) >= SHORTEST_SIDE:
        raise ValueError(
            f"{owner} has shape {tuple(shape)}, which may be colour or narrow images; pass"
            " axes=(-3, -2) for colour, or axes=(-2, -1) for narrow images"
        )


def refuse_poses(poses: dict[str, Shape], batch: Shape, projects: bool) -> None:
    """Refuse a part of the pose that could go with the images' batch in two ways.

    `poses` has each part's batch shape.
    """
    for name, own in poses.items():
        if not 0 < len(own) <= len(batch) or math.prod(own) == 1:
            continue
        missing, whole = len(batch) - len(own), [":"] * len(own)
        if projects and name == "angle":
            each = ["None", *(whole + ["None"] * missing) * (missing > 0)]
            raise ValueError(
                f"angle has shape {own}, which adds no axis to the batch {batch}; pass"
                f" {_indexed(name, whole + ['None'] * len(batch))} for all views of each slice, or"
                f" {_indexed(name, each)} for one view each"
            )
        if missing:
            raise ValueError(
                f"{name} has batch shape {own}, with fewer axes than the batch {batch}; pass"
                f" {_indexed(name, whole + ['None'] * missing)} for the leading axes, such as"
                f" images, or {_indexed(name, ['None'] * missing)} for the last, such as channels"
            )


def _indexed(name: str, index: list[str]) -> str:
    return f"{name}[{', '.join(index)}]"
