"""NumPy in the place of cuBLAS's gemm and gemv, whose kernels are machine code."""

import ctypes
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from rotadj_emulator import _findings
from rotadj_emulator._device.callers import calling_line
from rotadj_emulator._device.extents import View
from rotadj_emulator._device.gpu import gpu
from rotadj_emulator._device.memory import Span, array_at
from rotadj_emulator._driver.exports import Int, Ints, Long, Words, c_string, export, getter, serve
from rotadj_emulator._driver.memory import INFERRED
from rotadj_emulator._driver.pitched import copy_2d
from rotadj_emulator._errors import CudaError, NotEmulatedError

AS_IT_IS, TRANSPOSED, ADJOINT = range(3)
BFLOAT16 = "u2"
"""The dtype that holds the bits of a bfloat16, since NumPy has no such float."""
DATA_TYPES = {0: "f4", 1: "f8", 2: "f2", 3: "i1", 4: "c8", 5: "c16", 10: "i4", 14: BFLOAT16}
"""NumPy's dtype for each value of `cudaDataType`."""
COMPUTE_TYPES = {64: "f2", 65: "f2", 70: "f8", 71: "f8", 72: "i4", 73: "i4"}
"""NumPy's dtype for values of `cublasComputeType_t`. The others are kinds of float32."""
PAIRINGS = {
    "f2": {(2, 2)},
    "i4": {(3, 10)},
    "f4": {(0, 0), (2, 2), (14, 14), (2, 0), (3, 0), (14, 0), (4, 4)},
    "c8": {(4, 4)},
    "f8": {(1, 1), (5, 5)},
    "c16": {(5, 5)},
}
"""The data types of A and B, and of C, that `cublasGemmEx` takes for each type of its sums."""
BITS_BY_COMPUTE_TYPE, BITS_BY_MATH_MODE = {69: 23, 74: 10, 75: 7, 77: 10}, {1: 10, 3: 10}
"""The fraction bits that tensor cores keep of a float32. The compute type has the first word."""
LETTERS = {"H": 2, "S": 0, "D": 1, "C": 4, "Z": 5}
"""The data type for the letter in the name of a BLAS routine."""


class BlasStatus(IntEnum):
    SUCCESS = 0
    NOT_INITIALIZED = 1
    INVALID_VALUE = 7
    EXECUTION_FAILED = 13
    NOT_SUPPORTED = 15


@dataclass
class Handle:
    """The settings behind a `cublasHandle_t`."""

    stream: int = 0
    pointer_mode: int = 0
    """Where alpha and beta are: 0 for the host's memory, and 1 for the device's."""
    math_mode: int = 0


def settings_of(handle: int, remove: bool = False) -> Handle:
    try:
        return gpu.resource(handle, Handle, remove)
    except CudaError:
        raise CudaError(BlasStatus.NOT_INITIALIZED) from None


def _set(field: str, handle: int, value: int) -> None:
    setattr(settings_of(handle), field, value)


class Matrix(NamedTuple):
    """A matrix as it is stored: the address of its first element, and its strides in bytes."""

    start: int
    dtype: np.dtype
    shape: tuple[int, int]
    strides: tuple[int, int]

    @property
    def span(self) -> Span:
        return View.of(self.start, self.shape, self.strides, self.dtype.itemsize).span

    def load(self) -> np.ndarray:
        values = array_at(self.start, self.shape, self.dtype, self.strides)
        return (values.astype("u4") << 16).view("f4") if self.dtype == BFLOAT16 else values

    def flags(self) -> np.ndarray | None:
        """For each element, the flags of its written bytes, or None if all count as written."""
        array = gpu.memory.arrays.at((span := self.span).start)
        if not array or array.written is None or not array.holds(span.start, span.size):
            return None
        start = array.written.ctypes.data + self.start - array.start
        return array_at(start, (*self.shape, self.dtype.itemsize), "u1", (*self.strides, 1))

    def store(self, values: np.ndarray) -> None:
        if self.dtype == BFLOAT16:
            bits = values.astype("f4").view("u4")
            values = np.where(np.isnan(values), 0x7FFF, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
        array_at(self.start, self.shape, self.dtype, self.strides)[...] = values
        if (flags := self.flags()) is not None:
            flags[...] = 1


def matrix_at(dtype: DTypeLike, start: int, m: int, n: int, leading: int, how: int = 0) -> Matrix:
    """The m by n matrix that a column-major one gives, when it is taken as `how` says."""
    strides = (size := np.dtype(dtype).itemsize), leading * size
    return Matrix(start, np.dtype(dtype), (m, n), strides[::-1] if how else strides)


def vector_at(dtype: DTypeLike, start: int, length: int = 1, step: int = 1) -> Matrix:
    """A vector as one column. A negative step starts at the end."""
    stride = step * np.dtype(dtype).itemsize
    return Matrix(start - min((length - 1) * stride, 0), np.dtype(dtype), (length, 1), (stride, 0))


def _report(kind: str, name: str, argument: str, story: str) -> CudaError:
    """Report a hazard, and return the error for a call that cannot go on after it."""
    file, line = calling_line() or (None, None)
    _findings.report(_findings.Hazard(kind, name, f"at {argument}", story, file, line))
    return CudaError(BlasStatus.EXECUTION_FAILED)


def _require(name: str, argument: str, span: Span) -> None:
    """Fail unless a kernel may touch an argument's bytes."""
    array = gpu.memory.arrays.at(span.start)
    if span.size and not (array and array.holds(span.start, span.size)):
        where = f"an array of {array.size} bytes" if array else "device memory"
        story = f"its {span.size} bytes do not lie within {where}"
        raise _report("out of bounds", name, argument, story)


def _read(name: str, letter: str, matrix: Matrix) -> np.ndarray:
    """A matrix's values. An element that nothing has written is a hazard."""
    flags = matrix.flags() if gpu.sanitizes and not gpu.options.sample else None
    if flags is not None and not flags.all():
        _report("uninitialised", name, letter, "it reads elements that nothing has written")
    return matrix.load()


def _rounded(x: np.ndarray, bits: int) -> np.ndarray:
    """Round float32 numbers, real or complex, to fewer fraction bits. Others stay as they are."""
    if x.dtype not in ("f4", "c8") or bits == 23:
        return x
    parts, dropped = np.ascontiguousarray(x).view("f4"), 23 - bits
    raw = parts.view("u4")
    nearest = (raw + (1 << dropped - 1) - 1 + (raw >> dropped & 1)) >> dropped << dropped
    return np.where(np.isnan(parts), parts, nearest.view("f4")).view(x.dtype)


def _multiply(
    name: str, handle: int, scalars: dict[str, Matrix], bits: int | None,
    products: Sequence[tuple[Matrix, Matrix, Matrix]], conjugates: tuple[bool, bool],
) -> None:  # fmt: skip
    """Queue C = alpha A B + beta C for each of the products.

    So many fraction `bits` are kept of float32 inputs. If that is None, the math mode decides.
    """
    settings, products = settings_of(handle), [each for each in products if all(each[2].shape)]
    for matrices in products:
        for letter, matrix in zip("ABC", matrices, strict=True):
            _require(name, letter, matrix.span)
    if not all(scalar.start for scalar in scalars.values()):
        raise CudaError(BlasStatus.INVALID_VALUE)
    for letter, scalar in scalars.items():
        argument = f"{letter}, in the {'device' if settings.pointer_mode else 'host'} pointer mode"
        if settings.pointer_mode:
            _require(name, argument, scalar.span)
        elif gpu.memory.kind_at(scalar.start) == "device":
            story = "the host reads it, but it is in device memory"
            raise _report("out of bounds", name, argument, story)

    read = partial(_read, name)
    early = [] if settings.pointer_mode else [read(*each)[0, 0] for each in scalars.items()]
    kept = bits or BITS_BY_MATH_MODE.get(settings.math_mode & 15, 23)

    def work() -> None:
        alpha, beta = early or [read(*each)[0, 0] for each in scalars.items()]
        for *inputs, c in products:
            wide = np.result_type(alpha, "f4") if c.dtype.kind != "i" else "i4"
            with np.errstate(all="ignore"):  # A matrix whose factor is 0 is not read.
                total = beta * read("C", c).astype(wide) if beta else np.zeros(1, wide)
                if alpha:
                    a, b = (_rounded(x, kept).astype(wide) for x in map(read, "AB", inputs))
                    a, b = a.conj() if conjugates[0] else a, b.conj() if conjugates[1] else b
                    total = alpha * (a @ b) + total
                c.store(total)

    reads = [matrix.span for each in products for matrix in each[:2]]
    reads += [] if early else [scalar.span for scalar in scalars.values()]
    writes = [span for *_, c in products for span in _columns(c)]
    gpu.streams.submit(gpu.stream(settings.stream), f"{name}, by NumPy", work, reads, writes)


def _columns(matrix: Matrix) -> list[Span]:
    """The spans of a matrix without its gaps, since two streams may each write a block of it."""
    (rows, columns), (down, across), size = matrix.shape, matrix.strides, matrix.dtype.itemsize
    if down != size or across == rows * size:
        return [matrix.span]
    return [Span(matrix.start + n * across, rows * size) for n in range(columns)]


def _dtype(number: int) -> np.dtype:
    if number not in DATA_TYPES:
        raise NotEmulatedError(f"cuBLAS on the data type {number} of `cudaDataType`")
    return np.dtype(DATA_TYPES[number])


def _starts(name: str, letter: str, start: int, step: int | None, count: int) -> Sequence[int]:
    """The addresses of a batch: each `step` bytes after the last, or else listed at `start`."""
    if step is not None:
        return [start + n * step for n in range(count)]
    if count < 0:
        raise CudaError(BlasStatus.INVALID_VALUE)
    _require(name, f"the pointers to {letter}", Span(start, 8 * count))
    return struct.unpack(f"{count}Q", ctypes.string_at(start, 8 * count))


_SINGLE = {"step_a": 0, "step_b": 0, "step_c": 0, "count": 1}
_LISTED = dict.fromkeys(("step_a", "step_b", "step_c"))


@export("cublasGemmStridedBatchedEx", name="cublasGemmEx")
@export("cublasGemmEx", name="cublasGemmEx", **_SINGLE)
def gemm(
    handle: int, how_a: Int, how_b: Int, m: Int, n: Int, k: Int, alpha: int,
    a: int, type_a: Int, lda: Int, step_a: Long, b: int, type_b: Int, ldb: Int, step_b: Long,
    beta: int, c: int, type_c: Int, ldc: Int, step_c: Long, count: Int, compute: Int, name: str,
) -> None:  # fmt: skip
    """Check the arguments of a batch of products, and queue it."""
    source, _, target = map(_dtype, (type_a, type_b, type_c))
    # Older code gives a `cudaDataType` for the sums.
    scalar = DATA_TYPES.get(compute) or COMPUTE_TYPES.get(compute, "f4")
    is_askew = scalar == "i4" and (a | b | lda | ldb) % 4
    if type_a != type_b or (type_a, type_c) not in PAIRINGS.get(scalar, ()) or is_askew:
        raise CudaError(BlasStatus.NOT_SUPPORTED)
    batches = []
    for letter, start, dtype, how, shape, leading, step in (
        ("A", a, source, how_a, (m, k), lda, step_a),
        ("B", b, source, how_b, (k, n), ldb, step_b),
        ("C", c, target, AS_IT_IS, (m, n), ldc, step_c),
    ):
        if how not in range(3) or min(shape) < 0 or leading < max(shape[bool(how)], 1):
            raise CudaError(BlasStatus.INVALID_VALUE)
        starts = _starts(name, letter, start, step and step * dtype.itemsize, count)
        batches.append([matrix_at(dtype, each, *shape, leading, how) for each in starts])
    dtype = target if target.kind == "c" else np.dtype(scalar)
    scalars = {"alpha": vector_at(dtype, alpha), "beta": vector_at(dtype, beta)}
    products, conjugates = list(zip(*batches, strict=True)), (how_a == ADJOINT, how_b == ADJOINT)
    _multiply(name, handle, scalars, BITS_BY_COMPUTE_TYPE.get(compute), products, conjugates)


def gemv(
    handle: int, how: Int, m: Int, n: Int, alpha: int, a: int, lda: Int,
    x: int, step_x: Int, beta: int, y: int, step_y: Int, dtype: np.dtype, name: str,
) -> None:  # fmt: skip
    if how not in range(3) or min(m, n) < 0 or lda < max(m, 1) or not (step_x and step_y):
        raise CudaError(BlasStatus.INVALID_VALUE)
    rows, columns = (n, m) if how else (m, n)
    matrix = matrix_at(dtype, a, rows, columns, lda, how)
    source, target = vector_at(dtype, x, columns, step_x), vector_at(dtype, y, rows, step_y)
    scalars = {"alpha": vector_at(dtype, alpha), "beta": vector_at(dtype, beta)}
    products = [(matrix, source, target)] * bool(m and n)
    _multiply(name, handle, scalars, 23, products, (how == ADJOINT, False))


for _letter, _type in LETTERS.items():
    _stem = f"cublas{_letter}"
    _types = dict.fromkeys(("type_a", "type_b", "type_c", "compute"), _type)
    export(f"{_stem}gemm", name=f"{_stem}gemm", **_types, **_SINGLE)(gemm)
    export(f"{_stem}gemmStridedBatched", name=f"{_stem}gemm", **_types)(gemm)
    export(f"{_stem}gemmBatched", name=f"{_stem}gemmBatched", **_types, **_LISTED)(gemm)
    export(f"{_stem}gemv", name=f"{_stem}gemv", dtype=_dtype(_type))(gemv)

getter("cublasCreate cublasLtCreate", [Words], Handle)
getter("cublasGetStream", [int, Words], lambda handle: settings_of(handle).stream)
getter("cublasGetPointerMode", [int, Ints], lambda handle: settings_of(handle).pointer_mode)
getter("cublasGetMathMode", [int, Ints], lambda handle: settings_of(handle).math_mode)
serve("cublasSetStream", [int, int], partial(_set, "stream"))
serve("cublasSetPointerMode", [int, Int], partial(_set, "pointer_mode"))
serve("cublasSetMathMode", [int, Int], partial(_set, "math_mode"))


@export("cublasDestroy cublasLtDestroy")
def destroy(handle: int) -> None:
    settings_of(handle, remove=True)


@export("cublasGetStatusName cublasGetStatusString")
def status_name(status: Int) -> int:
    known = next((each for each in BlasStatus if each == status), BlasStatus.NOT_SUPPORTED)
    return c_string(f"CUBLAS_STATUS_{known.name}")


@export("cublasSetMatrix cublasGetMatrix")
def copy_matrix(m: Int, n: Int, size: Int, source: int, lda: Int, target: int, ldb: Int) -> None:
    copy_2d(target, ldb * size, source, lda * size, m * size, n, INFERRED, None)


@export("cublasSetVector cublasGetVector")
def copy_vector(count: Int, size: Int, source: int, step_x: Int, target: int, step_y: Int) -> None:
    shape = (count, 1) if step_x == step_y == 1 else (1, count)
    copy_matrix(*shape, size, source, step_x * shape[0], target, step_y * shape[0])
