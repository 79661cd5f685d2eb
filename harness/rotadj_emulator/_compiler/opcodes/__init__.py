"""The opcode table. Each entry is a function under `@opcode`, after the PTX manual's definition."""

from rotadj_emulator._compiler.opcodes import (
    bits,
    comparisons,
    control,
    conversions,
    copies,
    floats,
    integers,
    matrices,
    memory,
    ordering,
    warps,
)
from rotadj_emulator._compiler.opcodes.control import RETURN, symbol_of

__all__ = [
    "RETURN",
    "bits",
    "comparisons",
    "control",
    "conversions",
    "copies",
    "floats",
    "integers",
    "matrices",
    "memory",
    "ordering",
    "symbol_of",
    "warps",
]
