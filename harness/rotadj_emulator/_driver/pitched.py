"""The runtime's allocations, copies and sets in two and three dimensions."""

import ctypes
from typing import Annotated, Any

from rotadj_emulator._device.gpu import VirtualGpu
from rotadj_emulator._driver.exports import Int, Words, export
from rotadj_emulator._driver.memory import Rows, allocate, copy_rows, fill_rows
from rotadj_emulator._errors import CudaError, NotEmulatedError, Status

PITCH_ALIGNMENT = 512


def _record(name: str, words: str) -> Any:
    fields = [(each, ctypes.c_uint64) for each in words.split()]
    return type(name, (ctypes.Structure,), {"_fields_": fields})


_Extent = _record("cudaExtent", "width height depth")
_Position = _record("cudaPos", "x y z")
_Pitched = _record("cudaPitchedPtr", "start pitch width height")
Extent = Annotated[Any, _Extent]
Pitched = Annotated[Any, _Pitched]


class _Side(ctypes.Structure):
    _fields_ = (("array", ctypes.c_uint64), ("position", _Position), ("memory", _Pitched))


class _Copy3d(ctypes.Structure):
    _fields_ = (("source", _Side), ("target", _Side), ("extent", _Extent), ("kind", ctypes.c_int))


def _rows(start: int, pitch: int, width: int, height: int) -> Rows:
    if width > pitch:
        raise CudaError(Status.INVALID_PITCH_VALUE)
    if width == pitch:
        return Rows(start, width * height)
    return Rows(start, width, range(0, height * pitch, pitch))


def _box(memory: Any, extent: Any, x: int = 0, y: int = 0, z: int = 0) -> Rows:
    if x + extent.width > memory.pitch:
        raise CudaError(Status.INVALID_PITCH_VALUE)
    rows = (k * memory.height + j for k in range(extent.depth) for j in range(extent.height))
    start = memory.start + (z * memory.height + y) * memory.pitch + x
    return Rows(start, extent.width, [row * memory.pitch for row in rows])


@export("cudaMallocPitch", "cuMemAllocPitch")
def allocate_2d(gpu: VirtualGpu, pointer: Words, pitch: Words, width: int, height: int) -> None:
    pitch[0] = width + -width % PITCH_ALIGNMENT
    allocate(gpu, pointer, pitch[0] * height)


@export("cudaMalloc3D")
def allocate_3d(gpu: VirtualGpu, record: Words, extent: Extent) -> None:
    pitch = [0]
    allocate_2d(gpu, record, pitch, extent.width, extent.height * extent.depth)
    record[1], record[2], record[3] = pitch[0], extent.width, extent.height


@export("cudaMemcpy2DAsync")
def copy_2d(
    gpu: VirtualGpu, target: int, target_pitch: int, source: int, source_pitch: int,
    width: int, height: int, kind: Int, handle: int | None,
) -> None:  # fmt: skip
    if width > min(target_pitch, source_pitch):
        raise CudaError(Status.INVALID_PITCH_VALUE)
    to, of = (
        Rows(start, width, range(0, height * pitch, pitch or 1))
        for start, pitch in ((target, target_pitch), (source, source_pitch))
    )
    copy_rows(gpu, to, of, kind, handle)


@export("cudaMemcpy2D")
def copy_2d_now(
    gpu: VirtualGpu, target: int, target_pitch: int, source: int, source_pitch: int,
    width: int, height: int, kind: Int,
) -> None:  # fmt: skip
    copy_2d(gpu, target, target_pitch, source, source_pitch, width, height, kind, None)


@export("cudaMemcpy3DAsync")
def copy_3d(gpu: VirtualGpu, record: int, handle: int | None) -> None:
    copy = _Copy3d.from_address(record)
    if copy.source.array or copy.target.array:
        raise NotEmulatedError("a copy to or from a CUDA array, which holds a texture")
    target, source = (
        _box(side.memory, copy.extent, side.position.x, side.position.y, side.position.z)
        for side in (copy.target, copy.source)
    )
    copy_rows(gpu, target, source, copy.kind, handle)


@export("cudaMemcpy3D")
def copy_3d_now(gpu: VirtualGpu, record: int) -> None:
    copy_3d(gpu, record, None)


@export("cudaMemset2DAsync")
def fill_2d(
    gpu: VirtualGpu, target: int, pitch: int, byte: Int, width: int, height: int, handle: int
) -> None:
    fill_rows(gpu, _rows(target, pitch, width, height), bytes([byte & 0xFF]), handle)


@export("cudaMemset2D")
def fill_2d_now(
    gpu: VirtualGpu, target: int, pitch: int, byte: Int, width: int, height: int
) -> None:
    fill_2d(gpu, target, pitch, byte, width, height, 0)


@export("cudaMemset3DAsync")
def fill_3d(gpu: VirtualGpu, target: Pitched, byte: Int, extent: Extent, handle: int) -> None:
    fill_rows(gpu, _box(target, extent), bytes([byte & 0xFF]), handle)


@export("cudaMemset3D")
def fill_3d_now(gpu: VirtualGpu, target: Pitched, byte: Int, extent: Extent) -> None:
    fill_3d(gpu, target, byte, extent, 0)
