"""The runtime's allocations, copies and sets in two and three dimensions, and its CUDA arrays."""

import ctypes
from typing import NamedTuple

from rotadj_emulator._device.gpu import gpu
from rotadj_emulator._driver.exports import Int, Ints, Words, export
from rotadj_emulator._driver.memory import Strided, allocate, copy_rows, fill_rows, free_when_idle
from rotadj_emulator._errors import CudaError, Status

PITCH_ALIGNMENT = 512


class Extent(ctypes.Structure):
    """C's `cudaExtent`."""

    _fields_ = tuple((name, ctypes.c_uint64) for name in ("width", "height", "depth"))


class Pitched(ctypes.Structure):
    """C's `cudaPitchedPtr`."""

    _fields_ = tuple((name, ctypes.c_uint64) for name in ("start", "pitch", "width", "height"))


class _Side(ctypes.Structure):
    _fields_ = (("array", ctypes.c_uint64), ("position", ctypes.c_uint64 * 3), ("memory", Pitched))


class _Copy3d(ctypes.Structure):
    """C's `cudaMemcpy3DParms`."""

    _fields_ = (("source", _Side), ("target", _Side), ("extent", Extent), ("kind", ctypes.c_int))


def _rows(start: int, pitch: int, width: int, height: int, may_join: bool) -> Strided:
    if width > pitch:
        raise CudaError(Status.INVALID_PITCH_VALUE)
    if may_join and width == pitch:
        return Strided(start, width * height)
    return Strided(start, width, range(0, height * pitch, pitch or 1))


def _box(memory: Pitched, extent: Extent, x: int = 0, y: int = 0, z: int = 0) -> Strided:
    if x + extent.width > memory.pitch:
        raise CudaError(Status.INVALID_PITCH_VALUE)
    rows = (k * memory.height + j for k in range(extent.depth) for j in range(extent.height))
    start = memory.start + (z * memory.height + y) * memory.pitch + x
    return Strided(start, extent.width, [row * memory.pitch for row in rows])


@export("cudaMallocPitch cuMemAllocPitch")
def allocate_2d(pointer: Words, pitch: Words, width: int, height: int) -> None:
    pitch[0] = width + -width % PITCH_ALIGNMENT
    allocate(pointer, pitch[0] * height)


@export("cudaMalloc3D")
def allocate_3d(record: Words, extent: Extent) -> None:
    pitch = ctypes.pointer(ctypes.c_uint64())
    allocate_2d(record, pitch, extent.width, extent.height * extent.depth)
    record[1], record[2], record[3] = pitch[0], extent.width, extent.height


class _CudaArray(NamedTuple):
    """Opaque memory for textures. It can be filled and read back, but no kernel can sample it."""

    memory: Pitched
    element: int
    """The size of one element, in bytes."""


@export("cudaMalloc3DArray")
def allocate_array(handle: Words, bits: Ints, extent: Extent) -> None:
    if not (extent.width and (element := sum(bits[:4]) // 8)):
        raise CudaError(Status.INVALID_VALUE)
    width, height = extent.width * element, max(extent.height, 1)
    allocate(start := ctypes.pointer(ctypes.c_uint64()), width * height * max(extent.depth, 1))
    handle[0] = gpu.handle_for(_CudaArray(Pitched(start[0], width, width, height), element))


@export("cudaMallocArray")
def allocate_flat_array(handle: Words, bits: Ints, width: int, height: int) -> None:
    allocate_array(handle, bits, Extent(width, height, 0))


@export("cudaFreeArray")
def free_array(handle: int) -> None:
    if handle:
        free_when_idle(gpu.resource(handle, _CudaArray, remove=True).memory.start)


@export("cudaMemcpy2DAsync")
@export("cudaMemcpy2D", handle=None)
def copy_2d(
    target: int, target_pitch: int, source: int, source_pitch: int,
    width: int, height: int, kind: Int, handle: int | None,
) -> None:  # fmt: skip
    to = _rows(target, target_pitch, width, height, may_join=target_pitch == source_pitch)
    of = _rows(source, source_pitch, width, height, may_join=target_pitch == source_pitch)
    copy_rows(to, of, kind, handle)


@export("cudaMemcpy3DAsync")
@export("cudaMemcpy3D", handle=None)
def copy_3d(record: int, handle: int | None) -> None:
    copy = _Copy3d.from_address(record)
    target, source = copy.target, copy.source
    arrays = [gpu.resource(e.array, _CudaArray) if e.array else None for e in (target, source)]
    # With an array on either side, the width is counted in its elements.
    width = copy.extent.width * max((array.element for array in arrays if array), default=1)

    def box(side: _Side, array: _CudaArray | None) -> Strided:
        (memory, element), (x, y, z) = array or (side.memory, 1), side.position
        return _box(memory, Extent(width, copy.extent.height, copy.extent.depth), x * element, y, z)

    copy_rows(box(target, arrays[0]), box(source, arrays[1]), copy.kind, handle)


@export("cudaMemset2DAsync")
@export("cudaMemset2D", handle=0)
def fill_2d(target: int, pitch: int, byte: Int, width: int, height: int, handle: int) -> None:
    fill_rows(_rows(target, pitch, width, height, True), bytes([byte & 0xFF]), handle)


@export("cudaMemset3DAsync")
@export("cudaMemset3D", handle=0)
def fill_3d(target: Pitched, byte: Int, extent: Extent, handle: int) -> None:
    fill_rows(_box(target, extent), bytes([byte & 0xFF]), handle)
