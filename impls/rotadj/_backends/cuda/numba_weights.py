"""An interpolation method along one axis, as device functions that stay in one precision.

Each is made once, because Numba compiles a device function once for all kernels that call it.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.extending import intrinsic, register_jitable

from rotadj._backends.cuda.numba_memory import Lowering
from rotadj._model.methods import SNAP, Method, Pieces

Curve = Callable[[float], float]
"""A device function of one real number, which keeps that number's precision."""


class Place(NamedTuple):
    """A position along one axis, as a pixel and the fraction past it."""

    whole: types.Integer
    fraction: types.Float


@cache
def places_of(
    real: type, rounds: bool, snaps: bool
) -> tuple[Callable[[float], Place], Callable[[int], Place]]:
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
def weights_of(method: Method, real: type) -> tuple[Curve, Curve]:
    """The weight and its slope, as functions of the offset from a pixel."""
    zero, half, radius = real(0), real(0.5), real(method.radius)
    weight, slope = (_piecewise(each, method.step, real) for each in (method.pieces, method.slopes))

    @register_jitable
    def weight_at(offset: float) -> float:
        return weight(abs(offset)) if abs(offset) < radius else zero

    @register_jitable
    def slope_at(offset: float) -> float:
        """On a kink, the mean of the two one-sided slopes."""
        distance = abs(offset)
        if distance == zero or distance > radius:
            return zero
        value = slope(distance) * half if distance == radius else slope(distance)
        return -value if offset < zero else value

    return weight_at, slope_at


def _piecewise(pieces: Pieces, step: float, real: type) -> Curve:
    """A device function that evaluates piecewise polynomials.

    It is written in LLVM's own terms, since Numba would compile a function for each term.
    """

    def horner(builder: ir.IRBuilder, distance: ir.Value, piece: int) -> ir.Value:
        u = builder.fsub(distance, distance.type(piece * step))
        total, *lower = (distance.type(float(real(each))) for each in pieces[piece][::-1])
        for coefficient in lower:
            total = builder.fadd(builder.fmul(total, u), coefficient)
        return total

    def from_piece(builder: ir.IRBuilder, distance: ir.Value, piece: int) -> ir.Value:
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
    def function(_: object, distance: types.Type) -> Lowering:
        kind = from_dtype(np.dtype(real))
        return kind(kind), lambda _, builder, __, values: from_piece(builder, values[0], 0)

    return function
