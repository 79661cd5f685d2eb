"""What the built-in backends share: the public interface on top of jobs, splines and `fft`."""

import math
from functools import partial, partialmethod

import numpy as np

from rotadj._arrays.kinds import Kind, kind_of
from rotadj._arrays.specs import Spec
from rotadj._backends import splines
from rotadj._backends.mapping import Mapping
from rotadj._model.backend import PROMISES, Backend, Geometry
from rotadj._model.job import ANGLE, CENTER, POSE_SIZE, RATES, SHIFT, Direct, Job, Step, Variant
from rotadj._model.methods import BASES, CROPPED, METHOD_NAMES, SPLINES
from rotadj._model.operation import Operation
from rotadj._model.prefilters import prefilter_of
from rotadj._model.types import Array, Device, SameKind

UNORDERED = tuple(promise for promise in PROMISES if promise != "deterministic")
"""The promises of a backend whose atomic adds land in any order."""

HOST_FFT_PIXELS, DEVICE_FFT_PIXELS = 2**18, 2**24
"""The pixels that `fft` works on at once, on the CPU and on a GPU."""


class BuiltIn(Backend):
    """The base of the built-in backends, which work on jobs.

    A subclass writes `interpolate`, or `interpolator` if it has something to prepare.
    """

    methods = METHOD_NAMES
    promises: tuple[str, ...] = PROMISES
    scatters = False
    """Whether the backend's adjoints add atomically."""
    takes_bare_poses = False
    """Whether a job with one pose may hold a `BarePose`, if it goes straight to a kernel."""
    projects = False
    """Whether the backend has kernels for variants that project."""
    fills_channels = False
    """Whether a job of a method with taps may have a fill for each of its images."""
    has_modes = False
    """Whether the backend's kernels and its prefilter apply a variant's mode."""

    def suited_to(self, kind: Kind, device: Device, variant: Variant) -> "BuiltIn":
        """The backend as it best serves a caller's kind of array. The variant has no dtype yet."""
        return self

    def takes(self, variant: Variant, array: Spec) -> bool:
        """Whether the backend works on this array in place, although it is not dense `dtype`."""
        return False

    def packs(self, variant: Variant, source: Spec, target: Spec) -> bool:
        """Whether the backend takes the channels of these arrays' pixels together."""
        return False

    def direct(self, variant: Variant, source: Spec, target: Spec) -> Direct | None:
        """A step for NumPy's stacks with these layouts, if one call of a kernel does their job."""
        return None

    def sums_rates(self, variant: Variant) -> bool:
        """Whether `rates` serves this tangent."""
        return False

    def rates(self, variant: Variant, job: Job, places: Array, pooled: int) -> Array:
        """For each image of the target, which is only read, its product with the five tangents.

        The two rows of `places` say which image of the source and which pose go with it. Of each
        run of `pooled` neighbours, which have one pose, only the sum is wanted.
        """
        raise NotImplementedError

    def smear(self, job: Job) -> bool:
        """Sum the rotations of rows that repeat without end, and say whether that was done."""
        return False

    def interpolate(self, variant: Variant, job: Job) -> None:
        """Do a job with one of the methods that have taps."""
        raise NotImplementedError

    def interpolator(self, variant: Variant) -> Step:
        """The function that does a variant's jobs, for a method that has taps."""
        return partial(self.interpolate, variant)

    def prefilter(self, variant: Variant) -> splines.Filter:
        weights = prefilter_of(variant.method, variant.dtype)
        return partial(splines.filter_by_lines, splines.by_slices, weights)

    def bind(self, variant: Variant) -> Step:
        """The function that a plan calls for each job."""
        operation, method, dtype, mode, *_ = variant
        plain = variant if self.has_modes else variant._replace(mode="constant")
        if method == "nearest" and operation.is_derivative:
            return lambda job: store(job, 0)
        if method == "fft":
            step: Step = partial(_shear, variant)
        elif method in SPLINES or (method in BASES and mode == CROPPED):
            taps = self.interpolator(plain._replace(method=SPLINES.get(method, method)))
            step = splines.prefiltered(variant, taps, self.prefilter(variant))
        else:
            return self.interpolator(plain)
        if operation.is_derivative or method in BASES or variant.projects:
            return step
        mode = mode if variant.continues else "constant"  # A permutation needs no cropping.
        move = self.interpolator(Variant(operation, "nearest", dtype, mode))
        return partial(splines.with_exact_turns, variant, step, move)

    def _run(
        self,
        operation: Operation,
        x: Array,
        out: Array,
        geometry: Geometry,
        direction: Array | None = None,
        shift: Array | None = None,
        **options: SameKind,
    ) -> None:
        """Make a job of a call through the public interface, and do it."""
        kind, rows = kind_of(geometry.angle), slice(1 if geometry.shared else None)
        angle, width = geometry.angle[rows], POSE_SIZE * (1 + operation.is_derivative)
        poses = kind.full((len(angle), width), 0, "float64", kind.device(angle))
        poses[:, ANGLE], poses[:, CENTER] = angle, geometry.center[rows]
        for values, first in (shift, SHIFT.start), (direction, RATES.start):
            if values is not None:
                poses[:, first : first + values.shape[1]] = values[rows]
        variant = Variant(operation, geometry.method, kind_of(out).dtype(out))
        self.bind(variant)(Job(x, out, poses, **options))

    forward, adjoint, tangent, tangent_adjoint = map(partial(partialmethod, _run), Operation)


def _shear(variant: Variant, job: Job) -> None:
    """Do a job with the `fft` method, a few images at a time."""
    from rotadj._backends import fourier  # It imports SciPy, which is slow.

    kind, operation = kind_of(job.target), variant.operation
    device, longest = kind.device(job.target), max(job.source.shape[1:] + job.target.shape[1:])
    budget = HOST_FFT_PIXELS if device == "cpu" else DEVICE_FFT_PIXELS
    for part in job.parts(math.ceil(budget / longest**2)):
        mapping = Mapping.of_job(operation, part)
        with np.errstate(all="ignore"):  # The other methods do not warn of infinities either.
            result = fourier.transform(part.source, mapping, operation.is_adjoint)
        store(part, part.summed(result))


def store(job: Job, result: Array | int) -> None:
    """Write a result to a job's target, or add it if the job says so."""
    kind_of(job.target).store(job.target, result, job.add)
