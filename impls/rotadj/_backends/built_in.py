"""What the built-in backends share: the public interface on top of jobs, and the `fft` method."""

import math
from functools import partial

import numpy as np

from rotadj._arrays.kinds import kind_of
from rotadj._backends.mapping import Mapping
from rotadj._model.backend import PROMISES, Backend, Geometry
from rotadj._model.job import ANGLE, CENTER, POSE_SIZE, RATES, SHIFT, Job, Step, Variant
from rotadj._model.methods import METHOD_NAMES
from rotadj._model.operation import Operation
from rotadj._model.types import Array

UNORDERED = tuple(promise for promise in PROMISES if promise != "deterministic")
"""The promises of a backend whose atomic adds land in any order."""

HOST_FFT_PIXELS, DEVICE_FFT_PIXELS = 2**18, 2**24


class BuiltIn(Backend):
    """A subclass writes `interpolate`, or `interpolator` if it has something to prepare."""

    methods = METHOD_NAMES
    promises: tuple[str, ...] = PROMISES
    scatters = False
    """Whether its adjoints add atomically."""
    writes_any_strides = False
    takes_bare_poses = False
    """Whether a job with one pose may hold a `BarePose`, unless its method is `fft`."""

    def interpolate(self, variant: Variant, job: Job) -> None:
        """Do a job with one of the methods that have taps."""
        raise NotImplementedError

    def interpolator(self, variant: Variant) -> Step:
        return partial(self.interpolate, variant)

    def bind(self, variant: Variant) -> Step:
        """The function that a plan calls for each job."""
        if variant.method == "nearest" and variant.operation.is_derivative:
            return lambda job: store(job, 0)
        return (
            partial(self._shear, variant) if variant.method == "fft" else self.interpolator(variant)
        )

    def forward(
        self,
        x: Array,
        out: Array,
        geometry: Geometry,
        fill: complex = 0,
        shift: Array | None = None,
    ) -> None:
        self._run(Operation.FORWARD, geometry, Job(x, out, _poses(geometry, shift), fill))

    def adjoint(
        self,
        y: Array,
        out: Array,
        geometry: Geometry,
        add: bool = False,
        shift: Array | None = None,
    ) -> None:
        self._run(Operation.ADJOINT, geometry, Job(y, out, _poses(geometry, shift), add=add))

    def tangent(
        self, x: Array, out: Array, geometry: Geometry, direction: Array, shift: Array | None = None
    ) -> None:
        self._run(Operation.TANGENT, geometry, Job(x, out, _poses(geometry, shift, direction)))

    def tangent_adjoint(
        self,
        y: Array,
        out: Array,
        geometry: Geometry,
        direction: Array,
        add: bool = False,
        shift: Array | None = None,
    ) -> None:
        job = Job(y, out, _poses(geometry, shift, direction), add=add)
        self._run(Operation.TANGENT_ADJOINT, geometry, job)

    def _run(self, operation: Operation, geometry: Geometry, job: Job) -> None:
        self.bind(Variant(operation, geometry.method, kind_of(job.target).dtype(job.target)))(job)

    def _shear(self, variant: Variant, job: Job) -> None:
        from rotadj._backends import fourier  # It imports SciPy, which is slow.

        kind, operation = kind_of(job.target), variant.operation
        device, longest = kind.device(job.target), max(job.source.shape[1:] + job.target.shape[1:])
        budget = HOST_FFT_PIXELS if device == "cpu" else DEVICE_FFT_PIXELS
        for part in job.parts(math.ceil(budget / longest**2)):
            mapping = Mapping.of_job(operation, part)
            with np.errstate(all="ignore"):  # The other methods do not warn of infinities either.
                result = fourier.transform(part.source, mapping, operation.is_adjoint)
            permutes = None if operation.is_derivative else mapping.permutes()
            if permutes is not None and (device != "cpu" or permutes.any()):
                # The shears give a permutation only to rounding, and would spread its NaNs.
                moved = kind.empty(result.shape, variant.dtype, device)
                self.bind(variant._replace(method="nearest"))(Job(part.source, moved, part.poses))
                result = kind.xp.where(permutes, moved, result)
            store(part, result.sum(0)[None] if part.sums else result)


def store(job: Job, result: Array | int) -> None:
    kind_of(job.target).store(job.target, result, job.add)


def _poses(geometry: Geometry, shift: Array | None, direction: Array | None = None) -> Array:
    kind, rows = kind_of(geometry.angle), slice(1 if geometry.shared else None)
    angle = geometry.angle[rows]
    shape = len(angle), POSE_SIZE * (1 if direction is None else 2)
    poses = kind.full(shape, 0, "float64", kind.device(angle))
    poses[:, ANGLE], poses[:, CENTER] = angle, geometry.center[rows]
    if shift is not None:
        poses[:, SHIFT] = shift[rows]
    if direction is not None:
        poses[:, RATES][:, : direction.shape[1]] = direction[rows]
    return poses
