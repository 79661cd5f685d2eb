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
from numba.extending import register_jitable

from rotadj._backends.cuda.numba_memory import in_llvm
from rotadj._model.methods import SNAP, Method, Pieces

Curve = Callable[[float], float]
"""A device function of one real number, which keeps that number's precision."""


class Place(NamedTuple):
    """A position along one axis, as a pixel and the fraction past it."""

    whole: types.Integer
    fraction: types.Float


@cache
def settler(real: type, rounds: bool, snaps: bool) -> Callable[[float], Place]:
    """The function that splits a float64 position, and decides ties and kinks."""
    zero, least = real(0), 2.0**-23 if real is np.float32 else 0.0

    def settle(at: float) -> Place:
        whole = math.floor(at + (0.5 + SNAP if rounds else SNAP if snaps else 0.0))
        fraction = at - whole
        if rounds or (snaps and fraction <= SNAP):
            return Place(np.int64(whole), zero)
        if snaps:  # Rounding to float32 must not put on a kink what is off it.
            fraction = min(max(fraction, least), 1.0 - least)
        return Place(np.int64(whole), real(fraction))

    return register_jitable(settle)


@register_jitable
def split(at: int) -> Place:
    """Split a fixed-point position, which only float32 uses."""
    return Place(at >> 32, np.float32(np.uint32(at & 0xFFFFFFFF)) * np.float32(2.0**-32))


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
        end, results = distance.type((piece + 1) * step), []
        with builder.if_else(builder.fcmp_ordered("<", distance, end)) as (here, beyond):
            with here:
                results.append((horner(builder, distance, piece), builder.block))
            with beyond:
                results.append((from_piece(builder, distance, piece + 1), builder.block))
        merged = builder.phi(distance.type)
        for result in results:
            merged.add_incoming(*result)
        return merged

    kind = from_dtype(np.dtype(real))
    return in_llvm(lambda _, builder, distance: from_piece(builder, distance, 0), kind, kind)
