"""The filter that turns pixels into the coefficients of the spline through them.

It is the inverse of the B-spline's own samples. Its response falls off geometrically, so it is cut
where the rest is below rounding. Unlike the usual recursion, such a filter works on any tile by
itself, is its own transpose, and keeps a NaN near to where it was.
"""

from functools import cache

import numpy as np

from rotadj._model.methods import METHODS, SPLINES
from rotadj._model.types import DType

LONGEST = 64
"""The most weights that a prefilter can have, from its middle outwards."""


@cache
def prefilter_of(method: str, dtype: DType) -> tuple[float, ...]:
    """A prefilter's weights at distances 0, 1, 2, ... A method that is no spline has only a 1."""
    if method not in SPLINES:
        return (1.0,)
    basis = METHODS[SPLINES[method]]
    middle = basis.radius - 1
    samples = basis.weight(abs(np.arange(-middle, middle + 1.0)), np.where)
    poles = np.array([root.real for root in np.roots(samples) if abs(root) < 1])
    residues = poles ** (middle - 1) / np.polyval(np.polyder(samples), poles)
    weights = poles ** np.arange(LONGEST)[:, None] @ residues
    tails = 2 * abs(weights)[::-1].cumsum()[::-1]
    return tuple(weights[tails > np.finfo(dtype).eps / 2].tolist())


def reach_of(method: str, dtype: DType) -> int:
    """How far from a position a method reads along either axis, with its prefilter."""
    return METHODS[SPLINES.get(method, method)].radius + len(prefilter_of(method, dtype)) - 1
