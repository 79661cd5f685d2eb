"""The opcode table. Each entry is a function under `@opcode`, after the PTX manual's definition."""

from rotadj_emulator._compiler.opcodes import (
    bits,
    comparisons,
    control,
    conversions,
    floats,
    integers,
    matrices,
    memory,
    warps,
)
from rotadj_emulator._compiler.opcodes.control import RETURN, symbol_of

__all__ = [
    "RETURN",
    "bits",
    "comparisons",
    "control",
    "conversions",
    "floats",
    "integers",
    "matrices",
    "memory",
    "symbol_of",
    "warps",
]
