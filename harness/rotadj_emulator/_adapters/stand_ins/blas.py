"""The routines of `cupy.cublas` other than products. Each is BLAS's own, on pointers and steps."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from rotadj_emulator._adapters.stand_ins.host import Host
from rotadj_emulator._driver.cublas import ADJOINT, LETTERS, Matrix, operand

LOWER, LEFT = 0, 0
"""The first values of `cublasFillMode_t` and `cublasSideMode_t`."""

Step = tuple[Matrix, Callable[..., ArrayLike], *tuple[Matrix, ...]]
"""A routine's work: the matrix to write, the function that gives its values, and its inputs."""


class _Routines:
    """The BLAS routines of one dtype.

    Each takes the C arguments after the handle, and returns its `Step`.
    """

    def __init__(self, dtype: str) -> None:
        self._dtype = np.dtype(dtype)

    def _vector(
        self, start: int, length: int = 1, step: int = 1, dtype: DTypeLike | None = None
    ) -> Matrix:
        return Matrix(start, np.dtype(dtype or self._dtype), (length, 1), (step, 0))

    def _matrix(self, start: int, rows: int, columns: int, leading: int, how: int = 0) -> Matrix:
        return operand(start, self._dtype, how, (rows, columns), leading)

    def _reducing(
        self,
        function: Callable[..., ArrayLike],
        dtype: DTypeLike,
        n: int,
        x: int,
        dx: int,
        out: int,
    ) -> Step:
        return self._vector(out, dtype=dtype), function, self._vector(x, n, dx)

    def amax(self, *arguments: int) -> Step:
        return self._reducing(lambda x: _sizes(x).argmax() + 1, "i4", *arguments)

    def amin(self, *arguments: int) -> Step:
        return self._reducing(lambda x: _sizes(x).argmin() + 1, "i4", *arguments)

    def asum(self, *arguments: int) -> Step:
        return self._reducing(lambda x: _sizes(x).sum(), self._dtype.char.lower(), *arguments)

    def nrm2(self, *arguments: int) -> Step:
        return self._reducing(np.linalg.norm, self._dtype.char.lower(), *arguments)

    def dotu(self, n: int, x: int, dx: int, y: int, dy: int, out: int) -> Step:
        return (
            self._vector(out),
            lambda x, y: x.T @ y,
            self._vector(x, n, dx),
            self._vector(y, n, dy),
        )

    def dotc(self, *arguments: int) -> Step:
        out, _, *inputs = self.dotu(*arguments)
        return out, np.vdot, *inputs

    def scal(self, n: int, alpha: int, x: int, dx: int) -> Step:
        return self._vector(x, n, dx), np.multiply, self._vector(alpha), self._vector(x, n, dx)

    def axpy(self, n: int, alpha: int, x: int, dx: int, y: int, dy: int) -> Step:
        inputs = self._vector(alpha), self._vector(x, n, dx), self._vector(y, n, dy)
        return inputs[-1], lambda alpha, x, y: alpha * x + y, *inputs

    def geru(self, m: int, n: int, alpha: int, x: int, dx: int, y: int, dy: int, *a: int) -> Step:
        inputs = self._vector(alpha), self._vector(x, m, dx), self._vector(y, n, dy)
        out = self._matrix(a[0], m, n, a[1])
        return out, lambda alpha, x, y, a: alpha * (x @ y.T) + a, *inputs, out

    def gerc(self, *arguments: int) -> Step:
        out, plain, *inputs = self.geru(*arguments)
        return out, lambda alpha, x, y, a: plain(alpha, x, y.conj(), a), *inputs

    def geam(
        self, how_a: int, how_b: int, m: int, n: int, alpha: int, a: int, lda: int, beta: int,
        b: int, ldb: int, c: int, ldc: int,
    ) -> Step:  # fmt: skip
        def total(alpha: np.ndarray, a: np.ndarray, beta: np.ndarray, b: np.ndarray) -> ArrayLike:
            terms = (alpha, a, how_a), (beta, b, how_b)
            return sum(k * (x.conj() if how == ADJOINT else x) for k, x, how in terms if k)

        first, second = self._matrix(a, m, n, lda, how_a), self._matrix(b, m, n, ldb, how_b)
        return (
            self._matrix(c, m, n, ldc),
            total,
            self._vector(alpha),
            first,
            self._vector(beta),
            second,
        )

    def dgmm(self, side: int, m: int, n: int, a: int, lda: int, x: int, dx: int, *c: int) -> Step:
        inputs = self._matrix(a, m, n, lda), self._vector(x, m if side == LEFT else n, dx)
        return (
            self._matrix(c[0], m, n, c[1]),
            lambda a, x: a * (x if side == LEFT else x.T),
            *inputs,
        )

    def syrk(
        self, half: int, how: int, n: int, k: int, alpha: int, a: int, lda: int, beta: int,
        c: int, ldc: int,
    ) -> Step:  # fmt: skip
        def updated(alpha: np.ndarray, a: np.ndarray, beta: np.ndarray, c: np.ndarray) -> ArrayLike:
            lower = np.tri(n, dtype=bool)
            whole = alpha * (a @ a.T) + (beta * c if beta else 0)
            return np.where(lower if half == LOWER else lower.T, whole, c)

        out, factor = self._matrix(c, n, n, ldc), self._matrix(a, n, k, lda, how)
        return out, updated, self._vector(alpha), factor, self._vector(beta), out

    def sbmv(
        self, half: int, n: int, k: int, alpha: int, a: int, lda: int, x: int, dx: int, beta: int,
        y: int, dy: int,
    ) -> Step:  # fmt: skip
        def product(
            alpha: np.ndarray, bands: np.ndarray, x: np.ndarray, beta: np.ndarray, y: np.ndarray
        ) -> ArrayLike:
            own = (
                bands[d, : n - d] if half == LOWER else bands[k - d, d:]
                for d in range(min(k + 1, n))
            )
            upper = sum(np.diag(band, d) for d, band in enumerate(own))
            return alpha * ((upper + np.triu(upper, 1).T) @ x) + (beta * y if beta else 0)

        inputs = self._vector(alpha), self._matrix(a, k + 1, n, lda), self._vector(x, n, dx)
        return self._vector(y, n, dy), product, *inputs, self._vector(beta), self._vector(y, n, dy)


def _sizes(values: np.ndarray) -> np.ndarray:
    """Each element's size as BLAS measures it: |re| + |im|."""
    return abs(values.real) + abs(values.imag)


def routines(host: Host) -> dict[str, Callable[..., None]]:
    """The routines of every dtype, by the names that CuPy's binding has for them."""

    def queued(name: str, plan: Callable[..., Step]) -> Callable[..., None]:
        def call(handle: int, *arguments: int) -> None:
            out, function, *inputs = plan(*arguments)
            # A factor on the host may be gone by the time that a graph runs.
            values = [
                e.load() if host.gpu.memory.kind_at(e.start) else e.load().copy() for e in inputs
            ]
            host.queue(
                f"cuBLAS's {name}",
                lambda: out.store(host.gpu, np.asarray(function(*values))),
                values,
                [out.load()],
            )

        return call

    named: dict[str, Callable[..., None]] = {}
    for letter, real in zip("sdcz", ("", "", "s", "d"), strict=True):
        own = _Routines(LETTERS[letter.upper()])
        plain = ("scal", "axpy", "dotu", "dotc", "geru", "gerc", "geam", "dgmm", "syrk", "sbmv")
        names = {letter + each: each for each in plain}
        names |= {f"i{letter}{each}": each for each in ("amax", "amin")}
        names |= {f"{real}{letter}{each}": each for each in ("asum", "nrm2")}
        names |= {f"{letter}dot": "dotu", f"{letter}ger": "geru"}
        named |= {name: queued(name, getattr(own, each)) for name, each in names.items()}
    return named
