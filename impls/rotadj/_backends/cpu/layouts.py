"""Which jobs have arrays that a kernel other than the usual one reads faster."""

import numpy as np

from rotadj._backends.cpu.interleaved import WIDEST_PIXEL_BYTES
from rotadj._backends.cpu.memory import vector_width
from rotadj._model.job import ANGLE, CENTER, SHIFT, Job, Variant
from rotadj._model.methods import TAPPED

FEWEST_ADJOINT_CHANNELS = 8  # Finding a pixel's readers costs as much as scattering a few planes.


def interleaved_lanes(variant: Variant, job: Job) -> int:
    """How many channels the interleaved kernel would take at once, or 0 if it does not suit."""
    source, dtype = job.source, np.dtype(variant.dtype)
    fewest, width = (
        FEWEST_ADJOINT_CHANNELS if variant.operation.is_adjoint else 2,
        vector_width(dtype),
    )
    if source.strides[0] != source.itemsize or len(source) < fewest or not job.is_shared:
        return 0
    if job.sums or variant.projects or not _is_oblique(variant, job):
        return 0
    with np.errstate(
        invalid="ignore"
    ):  # A spare pixel of the source's type stands for the outside.
        if source.dtype != dtype and np.array(job.fill).astype(source.dtype) != job.fill:
            return 0
    return width if len(source) >= width else min(len(source), 4)


def channels_at_once(variant: Variant) -> int:
    return WIDEST_PIXEL_BYTES // np.dtype(variant.dtype).itemsize


def upright(variant: Variant, job: Job) -> Job:
    """A source in Fortran order has dense rows after a quarter turn, which the pose undoes."""
    source = job.source
    is_on_its_side = source.strides[1] == source.itemsize < abs(source.strides[2])
    if not is_on_its_side or variant.method == "nearest" or not _is_oblique(variant, job):
        return job

    def turned(places: np.ndarray) -> np.ndarray:
        return np.stack([source.shape[2] - 1 - places[:, 1], places[:, 0]], 1)

    poses, center = job.poses.copy(), job.poses[:, CENTER]
    cos, sin, landing = np.cos(poses[:, ANGLE]), np.sin(poses[:, ANGLE]), center + poses[:, SHIFT]
    if variant.operation.is_adjoint:
        poses[:, ANGLE], poses[:, SHIFT] = np.arctan2(cos, -sin), turned(landing) - center
    else:
        poses[:, ANGLE], poses[:, CENTER] = np.arctan2(-cos, sin), turned(center)
        poses[:, SHIFT] = landing - turned(center)
    return job._replace(source=np.rot90(source, 1, (1, 2)), poses=poses)


def _is_oblique(variant: Variant, job: Job) -> bool:
    """Derivatives and quarter turns, with their kinks and exact bits, go the usual way."""
    if variant.operation.is_derivative or variant.method not in TAPPED:
        return False
    return bool(abs(np.sin(2 * job.poses[:, ANGLE])).min() > 1e-4)
