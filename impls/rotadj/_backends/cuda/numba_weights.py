"""An interpolation method along one axis, as device functions that stay in one precision.

Each is made once, because Numba compiles a device function once for all kernels that call it.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import from_dtype
from numba.extending import intrinsic, register_jitable

from rotadj._model.methods import SNAP, Method, Pieces


class Place(NamedTuple):
    """A position along one axis, as a pixel and the fraction past it."""

    whole: Any
    fraction: Any


@cache
def places_of(real: Any, rounds: bool, snaps: bool) -> tuple[Any, Any]:
    """The functions that split a position into a `Place`."""
    zero, unit, least = real(0), real(2.0**-32), 2.0**-23 if real is np.float32 else 0.0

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

    return settle, split


@cache
def weights_of(method: Method, real: Any) -> tuple[Any, Any]:
    """The weight and its slope, as functions of the offset from a pixel."""
    zero, half, radius = real(0), real(0.5), real(method.radius)
    weight, slope = (_piecewise(each, method.step, real) for each in (method.pieces, method.slopes))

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

    return weight_at, slope_at


def _piecewise(pieces: Pieces, step: float, real: Any) -> Any:
    """A device function that evaluates piecewise polynomials.

    It is written in LLVM's own terms, since Numba would compile a function for each term.
    """

    def horner(builder: Any, distance: Any, piece: int) -> Any:
        u = builder.fsub(distance, distance.type(piece * step))
        total, *lower = (distance.type(float(real(each))) for each in pieces[piece][::-1])
        for coefficient in lower:
            total = builder.fadd(builder.fmul(total, u), coefficient)
        return total

    def from_piece(builder: Any, distance: Any, piece: int) -> Any:
        if piece == len(pieces) - 1:
            return horner(builder, distance, piece)
        is_here, results = (
            builder.fcmp_ordered("<", distance, distance.type((piece + 1) * step)),
            [],
        )
        with builder.if_else(is_here) as (here, beyond):
            with here:
                results.append((horner(builder, distance, piece), builder.block))
            with beyond:
                results.append((from_piece(builder, distance, piece + 1), builder.block))
        merged = builder.phi(distance.type)
        for result in results:
            merged.add_incoming(*result)
        return merged

    @intrinsic
    def function(_: Any, distance: Any) -> Any:
        kind = from_dtype(np.dtype(real))
        return kind(kind), lambda _, builder, __, values: from_piece(builder, values[0], 0)

    return function
