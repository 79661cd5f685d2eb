"""Tensor maps that the host makes, with the checks of NVIDIA's driver."""

import ctypes
import math
from collections.abc import Sequence

import numpy as np

from rotadj_emulator import _findings
from rotadj_emulator._device.gpu import gpu
from rotadj_emulator._driver.exports import Int, Ints, Words, export
from rotadj_emulator._errors import CudaError, NotEmulatedError, Status
from rotadj_emulator._ptx.declarations import TYPES
from rotadj_emulator._runtime import copies

MAP_BYTES, MAP_ALIGNMENT = 128, 64

_IN_PTX = {8: 9, 9: 10, 10: 8}
"""The element types that PTX numbers differently from the driver."""
_STRIDES, _SWIZZLED_BYTES = range(0, 2**40, 16), {0: math.inf, 1: 32, 2: 64, 3: 128}


def encoded(
    element: int, address: int, sides: Sequence[int], strides: Sequence[int],
    box: Sequence[int], steps: Sequence[int], swizzle: int, fills_nan: int,
) -> bytes:  # fmt: skip
    """A tensor map's bytes. The innermost axis comes first, with no stride; strides count bytes."""
    if not 0 <= element < len(copies.ELEMENTS):
        raise CudaError(Status.INVALID_VALUE)
    type = TYPES[copies.ELEMENTS[element := _IN_PTX.get(element, element)]]
    row, longest_box, longest_step = box[0] * type.size, copies.LONGEST_BOX, copies.LONGEST_STEP
    rules = {
        "an address that is a multiple of 16": address and address % 16 == 0,
        "sides from 1 to 2^32": all(0 < side <= 2**32 for side in sides),
        "strides that are multiples of 16 bytes": all(int(s) in _STRIDES for s in strides),
        f"a box with sides from 1 to {longest_box}": all(0 < side <= longest_box for side in box),
        "a box whose rows are multiples of 16 bytes": row % 16 == 0,
        f"element strides from 1 to {longest_step}": all(0 < s <= longest_step for s in steps),
        "rows no longer than its swizzle": row <= _SWIZZLED_BYTES.get(swizzle, -1),
        "a floating type for a fill of NaN": not fills_nan or type.kind == "f",
    }
    for rule, holds in rules.items():
        if not holds:
            raise _findings.refused(Status.INVALID_VALUE, f"a tensor map needs {rule}")
    record = np.zeros((), copies.TensorMap.dtype)
    record["global_address"], record["rank"], record["elemtype"] = address, len(sides) - 1, element
    record["swizzle_mode"], record["fill_mode"] = swizzle, fills_nan
    arrays = {"global_stride": strides, "box_dim": box, "element_stride": steps}
    for name, values in (arrays | {"global_dim": [min(n, 2**32 - 1) for n in sides]}).items():
        record[name][: len(values)] = values
    return record.tobytes().ljust(MAP_BYTES, b"\0")


@export("cuTensorMapEncodeTiled")
def encode(
    map: int, element: Int, axes: Int, address: int, sides: Words, strides: Words,
    box: Ints, steps: Ints, interleave: Int, swizzle: Int, promotion: Int, fill: Int,
) -> None:  # fmt: skip
    if not gpu.card.has_clusters:
        raise _findings.refused(Status.NOT_SUPPORTED, f"the {gpu.card.name} has no tensor maps")
    if interleave:
        raise NotEmulatedError("an interleaved tensor map")
    if map % MAP_ALIGNMENT or not 0 < axes <= copies.MOST_AXES:
        raise CudaError(Status.INVALID_VALUE)
    shape = sides[:axes], strides[: axes - 1] if axes > 1 else [], box[:axes], steps[:axes]
    ctypes.memmove(map, encoded(element, address, *shape, swizzle, fill), MAP_BYTES)


@export("cuTensorMapReplaceAddress")
def replace_address(map: Words, address: int) -> None:
    if address % 16:
        raise CudaError(Status.INVALID_VALUE)
    map[0] = address
