"""An interpolation method along one axis, as device functions that stay in one precision."""

import math
from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable

from rotadj._model.methods import SNAP, Method, Pieces


class Place(NamedTuple):
    whole: Any
    fraction: Any


def weights_of(method: Method, real: Any, derivative: bool) -> tuple[Any, Any, Any, Any]:
    rounds, snaps = method.rounds, derivative and method.kinked
    zero, half, radius, unit = real(0), real(0.5), real(method.radius), real(2.0**-32)
    least = 2.0**-23 if real is np.float32 else 0.0
    weight, slope = (_piecewise(each, method.step, real) for each in (method.pieces, method.slopes))

    @register_jitable
    def settle(at: float) -> Place:
        """Split a float64 position, deciding ties and kinks."""
        whole = math.floor(at + (0.5 + SNAP if rounds else SNAP if snaps else 0.0))
        fraction = at - whole
        if rounds or (snaps and fraction <= SNAP):
            return Place(np.int64(whole), zero)
        if snaps:  # Rounding to float32 must not put on a kink what is off it.
            fraction = min(max(fraction, least), 1.0 - least)
        return Place(np.int64(whole), real(fraction))

    @register_jitable
    def split(at: int) -> Place:
        """Split a fixed-point position."""
        return Place(at >> 32, real(np.uint32(at & 0xFFFFFFFF)) * unit)

    @register_jitable
    def weight_at(offset: Any) -> Any:
        return weight(abs(offset)) if abs(offset) < radius else zero

    @register_jitable
    def slope_at(offset: Any) -> Any:
        """On a kink, the mean of the two one-sided slopes."""
        distance = abs(offset)
        if distance == zero or distance > radius:
            return zero
        value = slope(distance) * half if distance == radius else slope(distance)
        return -value if offset < zero else value

    return settle, split, weight_at, slope_at


def _piecewise(pieces: Pieces, step: float, real: Any, start: float = 0) -> Any:
    here, begins, ends = _horner(pieces[0], real), real(start), real(start + step)
    if len(pieces) == 1:
        return register_jitable(lambda distance: here(distance - begins))
    beyond = _piecewise(pieces[1:], step, real, start + step)
    return register_jitable(
        lambda distance: here(distance - begins) if distance < ends else beyond(distance)
    )


def _horner(coefficients: tuple[float, ...], real: Any) -> Any:
    constant = real(coefficients[0])
    if len(coefficients) == 1:
        return register_jitable(lambda u: constant)
    higher = _horner(coefficients[1:], real)
    return register_jitable(lambda u: higher(u) * u + constant)
