"""What the built-in backends share: one entry for the four operators, and the `fft` method."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rotadj._arguments import Call
from rotadj._arrays import kind_of
from rotadj._backend import METHOD_NAMES, PROMISES, Backend, Geometry
from rotadj._mapping import Mapping

UNORDERED = tuple(promise for promise in PROMISES if promise != "deterministic")
"""The promises of a backend whose atomic adds land in any order."""

HOST_FFT_PIXELS, DEVICE_FFT_PIXELS = 2**18, 2**24

Prepared = Callable[[np.ndarray, np.ndarray, float], None]
"""A function of the source, `out` and the angle. All else about the call is fixed."""


class Job(NamedTuple):
    """One call into a backend."""

    op: str
    source: Any
    out: Any
    geometry: Geometry
    direction: Any = None
    fill: Any = 0
    add: bool = False

    @property
    def transposed(self) -> bool:
        return self.op.endswith("adjoint")

    def part(self, images: slice) -> "Job":
        """The job for some of the images, once those before them are done."""
        method, angle, center, shared = self.geometry
        sums = len(self.out) < len(self.source)
        return self._replace(
            source=self.source[images],
            out=self.out if sums else self.out[images],
            geometry=Geometry(method, angle[images], center[images], shared),
            direction=None if self.direction is None else self.direction[images],
            add=self.add or (sums and images.start > 0),
        )

    def mapping(self) -> tuple[Mapping, Any]:
        """The images' affine maps and directions; a single one of each if they are shared."""
        own = slice(1 if self.geometry.shared else None)
        angle, center = self.geometry.angle[own], self.geometry.center[own]
        direction = None if self.direction is None else self.direction[own]
        return Mapping.of(angle, center, *self.source.shape[1:]), direction

    def store(self, result: Any) -> None:
        """Put an image for each of the source's into `out`."""
        sums = len(self.out) < len(result)
        kind_of(result).store(self.out, result.sum(0)[None] if sums else result, self.add)


class BuiltIn(Backend):
    methods = METHOD_NAMES
    promises: tuple[str, ...] = PROMISES

    def forward(self, x: Any, out: Any, geometry: Geometry, fill: Any = 0) -> None:
        self._run(Job("forward", x, out, geometry, None, fill))

    def adjoint(self, y: Any, out: Any, geometry: Geometry, add: bool = False) -> None:
        self._run(Job("adjoint", y, out, geometry, None, 0, add))

    def tangent(self, x: Any, out: Any, geometry: Geometry, direction: Any) -> None:
        self._run(Job("tangent", x, out, geometry, direction))

    def tangent_adjoint(
        self, y: Any, out: Any, geometry: Geometry, direction: Any, add: bool = False
    ) -> None:
        self._run(Job("tangent_adjoint", y, out, geometry, direction, 0, add))

    def prepare(self, call: Call, stack: tuple[int, ...], add: bool) -> Prepared | None:
        """A quicker way to make `call` again and again on dense arrays, if the backend has one."""
        return None

    def interpolate(self, job: Job) -> None:
        """Do a job with one of the methods that have taps."""
        raise NotImplementedError

    def _run(self, job: Job) -> None:
        method = job.geometry.method
        if method == "fft":
            on_host = kind_of(job.out).device(job.out) == "cpu"
            pixels = HOST_FFT_PIXELS if on_host else DEVICE_FFT_PIXELS
            step = math.ceil(pixels / max(job.source.shape[1:]) ** 2)
            for start in range(0, len(job.source), step):
                self._shear(job.part(slice(start, start + step)), on_host)
        elif method != "nearest" or job.direction is None:
            self.interpolate(job)
        elif not job.add:
            job.out[...] = 0

    def _shear(self, job: Job, on_host: bool) -> None:
        from rotadj import _fourier  # It imports SciPy, which is slow.

        kind, source = kind_of(job.source), job.source
        mapping, direction = job.mapping()
        with np.errstate(all="ignore"):  # The other methods do not warn of infinities either.
            result = _fourier.transform(source, mapping, direction, job.transposed)
        permutes = mapping.permutes(*source.shape[1:])
        if direction is None and (not on_host or permutes.any()):
            # The shears give a permutation only to rounding, and would spread its NaNs.
            moved = kind.empty(source.shape, kind.dtype(source), kind.device(source))
            nearest = job.geometry._replace(method="nearest")
            self.interpolate(Job(job.op, source, moved, nearest))
            result = kind.xp.where(permutes, moved, result)
        job.store(result)
