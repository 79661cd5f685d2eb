"""Which jobs have arrays that a kernel other than the usual one reads faster."""

import math

import numpy as np

from rotadj._backends.cpu.memory import vector_width
from rotadj._model.job import ANGLE, CENTER, SHIFT, Job, Variant
from rotadj._model.methods import QUARTER_TURN_LIMIT, QUARTER_TURN_ROUNDING, TAPPED
from rotadj._model.operation import Operation

PLANES = 16
"""The images that are rotated into planes before they are woven into the result."""
TINY_PIXELS = 2**9
"""The largest image that costs more to set up than to make."""
SHORTEST_SLIDE = 128
"""The shortest row that repays compiling a kernel for shifts alone."""
FEWEST_ADJOINT_CHANNELS = 8
"""The fewest channels for an interleaved adjoint. Finding readers costs as much as a few planes."""


def interleaved_lanes(variant: Variant, job: Job) -> int:
    """How many channels the interleaved kernel would take at once, or 0 if it does not suit."""
    source, dtype = job.source, np.dtype(variant.dtype)
    is_adjoint, width = variant.operation.is_adjoint, vector_width(dtype)
    fewest = FEWEST_ADJOINT_CHANNELS if is_adjoint else 2
    if source.strides[0] != source.itemsize or len(source) < fewest or not job.is_shared:
        return 0
    overlaps = min(map(abs, source.strides[1:])) < len(source) * source.itemsize
    if is_adjoint and variant.mode != "constant":
        return 0
    if overlaps or job.sums or variant.projects or max(map(abs, source.strides)) >= 2**31:
        return 0
    if not _has_plain_taps(variant) or not _is_oblique(job):
        return 0
    if source.dtype != dtype and not (type(job.fill) is int and job.fill == 0):
        with np.errstate(all="ignore"):  # A spare pixel of the source's type is the outside.
            if (np.array(job.fill).astype(source.dtype) != job.fill).any():
                return 0
    return width if len(source) >= width else 4 if len(source) >= 4 else 2


def is_worth_weaving(job: Job) -> bool:
    """Whether to make planes and weave them into the target.

    Its batch must be its fastest axis, and at least twice as long as the planes in between.
    """
    is_long = len(job.source) == len(job.target) >= 2 * PLANES
    is_long &= not (job.add and job.target.dtype == np.float16)  # It would be rounded twice.
    is_long &= job.target.shape[2] >= PLANES
    return is_long and job.target.strides[0] == job.target.itemsize and job.target.strides[1] != 0


def only_slides(variant: Variant, job: Job) -> bool:
    """Whether long rows are shifted and not turned. Their fractions are alike only in float32."""
    if job.poses.item(ANGLE) or job.target.shape[2] < SHORTEST_SLIDE:
        return False
    is_single = variant.dtype in ("float32", "complex64") and variant.method != "nearest"
    return is_single and variant.operation is Operation.FORWARD and not job.poses[:, ANGLE].any()


def are_tiny(variant: Variant, job: Job) -> bool:
    """Whether small images with one pose had better be interleaved, made, and parted again."""
    source, target, _, fill, _ = job
    is_small = all(PLANES <= math.prod(each.shape[1:]) <= TINY_PIXELS for each in (source, target))
    if not (is_small and job.is_shared) or variant.projects or isinstance(fill, np.ndarray):
        return False
    is_dense = source.flags.c_contiguous and target.flags.c_contiguous
    is_plain = variant.operation is Operation.FORWARD and variant.method in TAPPED
    return is_dense and is_plain and _is_oblique(job)


def as_transposes(variant: Variant, job: Job) -> tuple[np.ndarray, np.ndarray] | None:
    """Views of the source and the target that are transposes, if a job is a whole quarter turn."""
    (source, target, poses, _, add), angle = job, job.poses.item(ANGLE)
    if abs(math.cos(angle)) > min(QUARTER_TURN_ROUNDING * abs(angle), QUARTER_TURN_LIMIT):
        return None
    count, height, width = source.shape
    is_alike = (target.shape, target.dtype) == ((count, width, height), source.dtype)
    is_alike &= min(height, width) >= PLANES and job.is_shared and not (add or variant.projects)
    rows, columns = (target if variant.operation.is_adjoint else source).shape[1:]
    centred = [(rows - 1) / 2, (columns - 1) / 2, (columns - rows) / 2, (rows - columns) / 2]
    if not (is_alike and _has_plain_taps(variant) and poses[0, 1:].tolist() == centred):
        return None
    is_left = (math.sin(angle) > 0) != variant.operation.is_adjoint
    return (source, target[:, ::-1]) if is_left else (source[:, ::-1], target)


def upright(variant: Variant, job: Job) -> Job:
    """The same job on views with dense rows, if an array is in Fortran order.

    Such an array has dense rows after a quarter turn, which the pose undoes.
    """
    is_turnable = variant.method != "nearest" and not variant.projects and _has_plain_taps(variant)
    for name in ("source", "target") if is_turnable and _is_oblique(job) else ():
        images = getattr(job, name)
        if 0 < images.strides[1] < abs(images.strides[2]):
            is_output = (name == "source") == variant.operation.is_adjoint
            poses = _turned(job.poses, images.shape[2], is_output)
            job = job._replace(poses=poses, **{name: np.rot90(images, 1, (1, 2))})
    return job


def _turned(poses: np.ndarray, width: int, is_output: bool) -> np.ndarray:
    """The poses that give the same maps, once `np.rot90` has turned the input or the output."""

    def moved(places: np.ndarray) -> np.ndarray:
        return np.stack([width - 1 - places[:, 1], places[:, 0]], 1)

    cos, sin, center = np.cos(poses[:, ANGLE]), np.sin(poses[:, ANGLE]), poses[:, CENTER]
    landing = center + poses[:, SHIFT]
    if is_output:
        return np.column_stack([np.arctan2(cos, -sin), center, moved(landing) - center])
    return np.column_stack([np.arctan2(-cos, sin), moved(center), landing - moved(center)])


def _has_plain_taps(variant: Variant) -> bool:
    """Whether a variant may leave the usual kernel. A derivative, with its kinks, may not."""
    return not variant.operation.is_derivative and variant.method in TAPPED


def _is_oblique(job: Job) -> bool:
    """Whether a job is well off the quarter turns, whose exact bits need the usual kernel."""
    if job.is_shared:
        return abs(math.sin(angle := job.poses.item(ANGLE)) * math.cos(angle)) > 5e-5
    return bool(abs(np.sin(angles := job.poses[:, ANGLE]) * np.cos(angles)).min() > 5e-5)
