"""CuPy's binding of cuBLAS. Its products are the driver's, which C++ gets too."""

from collections.abc import Callable
from functools import partial
from typing import Any

import cupy
import numpy as np
from numpy.typing import ArrayLike

from rotadj_emulator._adapters.stand_ins.host import provide, queue
from rotadj_emulator._device.gpu import gpu
from rotadj_emulator._device.locking import locked
from rotadj_emulator._driver import cublas
from rotadj_emulator._driver.cublas import ADJOINT, Matrix, matrix_at, settings_of, vector_at
from rotadj_emulator._driver.exports import HANDLERS
from rotadj_emulator._errors import CudaError

CONSTANTS = {
    "OP_N": 0, "OP_T": 1, "OP_C": 2, "POINTER_MODE_HOST": 0, "POINTER_MODE_DEVICE": 1,
    "DEFAULT_MATH": 0, "TENSOR_OP_MATH": 1, "GEMM_DEFAULT": -1, "GEMM_DEFAULT_TENSOR_OP": 99,
    "COMPUTE_16F": 64, "COMPUTE_32F": 68, "COMPUTE_32F_PEDANTIC": 69, "COMPUTE_64F": 70,
    "COMPUTE_64F_PEDANTIC": 71, "COMPUTE_32F_FAST_TF32": 77,
    "FILL_MODE_LOWER": 0, "FILL_MODE_UPPER": 1, "SIDE_LEFT": 0, "SIDE_RIGHT": 1,
}  # fmt: skip
LOWER, LEFT = CONSTANTS["FILL_MODE_LOWER"], CONSTANTS["SIDE_LEFT"]

Step = tuple[Matrix, Callable[..., ArrayLike], *tuple[Matrix, ...]]
"""A routine's work: the matrix to write, the function that gives its values, and its inputs."""


class CUBLASError(RuntimeError):
    pass


def _routines(letter: str, dtype: str) -> dict[str, Callable[..., Step]]:
    """One dtype's routines, by their names in CuPy. Each takes the C arguments after the handle."""
    vector, matrix = partial(vector_at, dtype), partial(matrix_at, dtype)

    def reduction(function: Callable[..., ArrayLike], to: str) -> Callable[..., Step]:
        return lambda n, x, dx, out: (vector_at(to, out), function, vector(x, n, dx))

    def dot(how: np.ufunc, n: int, x: int, dx: int, y: int, dy: int, out: int) -> Step:
        return vector(out), lambda x, y: how(x).T @ y, vector(x, n, dx), vector(y, n, dy)

    def scal(n: int, alpha: int, x: int, dx: int) -> Step:
        return vector(x, n, dx), np.multiply, vector(alpha), vector(x, n, dx)

    def axpy(n: int, alpha: int, x: int, dx: int, y: int, dy: int) -> Step:
        out = vector(y, n, dy)
        return out, lambda alpha, x, y: alpha * x + y, vector(alpha), vector(x, n, dx), out

    def ger(f: np.ufunc, m: int, n: int, k: int, x: int, dx: int, y: int, dy: int, *a: int) -> Step:
        out, inputs = matrix(a[0], m, n, a[1]), (vector(k), vector(x, m, dx), vector(y, n, dy))
        return out, lambda k, x, y, a: k * (x @ f(y).T) + a, *inputs, out

    def geam(
        how_a: int, how_b: int, m: int, n: int, alpha: int, a: int, lda: int, beta: int,
        b: int, ldb: int, c: int, ldc: int,
    ) -> Step:  # fmt: skip
        def total(alpha: np.ndarray, a: np.ndarray, beta: np.ndarray, b: np.ndarray) -> ArrayLike:
            terms = (alpha, a, how_a), (beta, b, how_b)
            return sum(k * (x.conj() if how == ADJOINT else x) for k, x, how in terms if k)

        first, second = matrix(a, m, n, lda, how_a), matrix(b, m, n, ldb, how_b)
        return matrix(c, m, n, ldc), total, vector(alpha), first, vector(beta), second

    def dgmm(side: int, m: int, n: int, a: int, lda: int, x: int, dx: int, *c: int) -> Step:
        inputs = matrix(a, m, n, lda), vector(x, m if side == LEFT else n, dx)
        return matrix(c[0], m, n, c[1]), lambda a, x: a * (x if side == LEFT else x.T), *inputs

    def syrk(half: int, how: int, n: int, k: int, alpha: int, a: int, lda: int, *rest: int) -> Step:
        def updated(alpha: np.ndarray, a: np.ndarray, beta: np.ndarray, c: np.ndarray) -> ArrayLike:
            lower = np.tri(n, dtype=bool)
            whole = alpha * (a @ a.T) + (beta * c if beta else 0)
            return np.where(lower if half == LOWER else lower.T, whole, c)

        beta, c, ldc = rest
        out = matrix(c, n, n, ldc)
        return out, updated, vector(alpha), matrix(a, n, k, lda, how), vector(beta), out

    def sbmv(
        half: int, n: int, k: int, alpha: int, a: int, lda: int, x: int, dx: int, beta: int, *y: int
    ) -> Step:
        def product(alpha: Any, bands: Any, x: Any, beta: Any, y: Any) -> ArrayLike:
            rows = (bands[d, : n - d] if half == LOWER else bands[k - d, d:] for d in range(k + 1))
            upper = sum(np.diag(row, d) for d, row in enumerate(rows) if d < n)
            return alpha * ((upper + np.triu(upper, 1).T) @ x) + (beta * y if beta else 0)

        out, bands = vector(y[0], n, y[1]), matrix(a, k + 1, n, lda)
        return out, product, vector(alpha), bands, vector(x, n, dx), vector(beta), out

    real, stem = dtype.lower(), {"c": "sc", "z": "dz"}.get(letter, letter)
    return {
        **{letter + each.__name__: each for each in (scal, axpy, geam, dgmm, syrk, sbmv)},
        f"i{letter}amax": reduction(lambda x: _sizes(x).argmax() + 1, "i4"),
        f"i{letter}amin": reduction(lambda x: _sizes(x).argmin() + 1, "i4"),
        f"{stem}asum": reduction(lambda x: _sizes(x).sum(), real),
        f"{stem}nrm2": reduction(np.linalg.norm, real),
        letter + ("dot" if dtype == real else "dotu"): partial(dot, np.positive),
        letter + ("ger" if dtype == real else "geru"): partial(ger, np.positive),
        f"{letter}dotc": partial(dot, np.conjugate),
        f"{letter}gerc": partial(ger, np.conjugate),
    }


def _sizes(values: np.ndarray) -> np.ndarray:
    """Each element's size as BLAS measures it: |re| + |im|."""
    return abs(values.real) + abs(values.imag)


def _by_numpy(name: str, routine: Callable[..., Step], handle: int, *arguments: int) -> None:
    out, function, *inputs = routine(*arguments)
    # A factor on the host may be gone by the time that a graph runs.
    values = [e.load() if gpu.memory.kind_at(e.start) else e.load().copy() for e in inputs]
    queue(f"cuBLAS's {name}", function, *values, out=out.load())


@locked
def _by_the_driver(name: str, handle: int, *arguments: int) -> None:
    gpu.set_device(gpu.current_device)
    try:
        settings_of(handle).stream = cupy.cuda.get_current_stream().ptr
        HANDLERS[f"cublas{name[0].upper()}{name[1:]}"][0](handle, *arguments)
    except CudaError as error:
        raise CUBLASError(f"CUBLAS_STATUS_{error.status.name}") from error


def stand_in() -> None:
    contents: dict[str, object] = {f"CUBLAS_{name}": value for name, value in CONSTANTS.items()}
    names = ["gemmEx", "gemmStridedBatchedEx", "setMathMode", "setPointerMode"]
    for letter, dtype in zip("sdcz", "fdFD", strict=True):
        names += [letter + each for each in ("gemm", "gemmBatched", "gemmStridedBatched", "gemv")]
        for name, routine in _routines(letter, dtype).items():
            contents[name] = partial(_by_numpy, name, routine)
    contents.update(
        {name: partial(_by_the_driver, name) for name in names},
        CUBLASError=CUBLASError,
        create=lambda: gpu.handle_for(cublas.Handle()),
        destroy=bool,  # CuPy calls this as Python ends, when a function of ours may be gone.
        sgemmEx=lambda *arguments: _by_the_driver("gemmEx", *arguments, CONSTANTS["COMPUTE_32F"]),
        getPointerMode=lambda handle: settings_of(handle).pointer_mode,
    )
    provide("cupy_backends.cuda.libs.cublas", "cuBLAS", contents)
