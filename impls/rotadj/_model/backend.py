"""The interface that every implementation stands behind."""

from collections.abc import Sequence
from typing import NamedTuple

from rotadj._model.types import DTYPES, SameKind

PROMISES = (
    "deterministic",
    "exact-quarter-turns",
    "accurate-positions",
    "symmetric-kinks",
    "non-finite",
)
"""The properties that a backend may list in `promises`, for the harness to check."""
PRECISIONS = ("tf32", "float16", "bfloat16", *DTYPES)
"""The names that a backend may give as its `precision`."""
OPT_INS = ("broadcasts", "strides", "fill", "sums", "integers", "shift")
"""The extensions of the interface that a backend may list in `accepts`."""


class Geometry(NamedTuple):
    """How each of `B` images turns. The arrays are float64, and of the backend's own kind."""

    method: str
    angle: SameKind
    """The angles in radians, of shape `(B,)`."""
    center: SameKind
    """The centres' rows and columns, of shape `(B, 2)`."""
    shared: bool = False
    """True only if all images have one angle, centre, shift and direction."""


class Backend:
    """One implementation of rotation and its adjoint.

    Images are `(B, H, W)`, C-contiguous, of one dtype and not empty. `out` arrives holding
    anything and must be overwritten. Only `forward` is required.
    """

    name: str = ""
    """The name that `register` was given."""
    arrays: str = "numpy"
    """The kind of array that the methods get: "numpy", "torch" or "cupy"."""
    methods: Sequence[str] = ("bilinear",)
    dtypes: Sequence[str] = DTYPES
    promises: Sequence[str] = ()
    """The stricter properties that the harness is to hold this backend to."""
    devices: Sequence[str] = ()
    """The device types that a torch backend runs on, such as "cuda". Empty means any."""
    precision: str | float | None = None
    """The backend's rounding, if coarser than its dtypes': "tf32", a dtype's name or an epsilon."""
    accepts: Sequence[str] = ()
    """What the backend takes beyond dense batches of one size:

    - "broadcasts": a source that repeats one image, with a stride of 0.
    - "strides": any strides in the source.
    - "fill": `forward(..., fill=value)`.
    - "sums": the adjoints take `add=True`, and an `out` of one image that gets the sum of all.
    - "integers": `forward` takes integers and bools with `nearest`.
    - "shift": each method takes `shift=table`, of shape `(B, 2)`, which is subtracted from an
      output's row and column before it is turned. With it, `out` may have other sides than the
      source, and `direction` has two more columns for the shift's rates.
    """

    def why_unavailable(self) -> str | None:
        """Why this backend cannot run here and what to install, or None if it can."""
        return None

    def forward(self, x: SameKind, out: SameKind, geometry: Geometry) -> None:
        """Write `A x`."""
        raise self._lacks("forward")

    def adjoint(self, y: SameKind, out: SameKind, geometry: Geometry) -> None:
        """Write `A^T y`."""
        raise self._lacks("adjoint")

    def tangent(self, x: SameKind, out: SameKind, geometry: Geometry, direction: SameKind) -> None:
        """Write the derivative of `A x` along `direction`, `(B, 3)`: angle, centre row, column."""
        raise self._lacks("tangent")

    def tangent_adjoint(
        self, y: SameKind, out: SameKind, geometry: Geometry, direction: SameKind
    ) -> None:
        """Write the transpose of `tangent`, applied to `y`."""
        raise self._lacks("tangent_adjoint")

    def scatter_add(self, out: SameKind, index: SameKind, values: SameKind) -> None:
        """Do `out[index[k]] += values[k]` on 1-D arrays, with the backend's atomics."""
        raise self._lacks("scatter_add")

    def _lacks(self, function: str) -> NotImplementedError:
        return NotImplementedError(f"backend {self.name!r} does not implement {function}")


def implements(backend: Backend, function: str) -> bool:
    """Whether a backend has its own version of one of `Backend`'s methods."""
    own = getattr(backend, function)
    return own is not None and getattr(own, "__func__", own) is not getattr(Backend, function)
