"""`check_operator`: is one function the adjoint of another?"""

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import DTypeLike

from rotadj.extend import KINDS
from rotadj_harness._core import laws
from rotadj_harness._core.comparisons import Bound, Claims, Comparison, inner, nowhere, widened
from rotadj_harness._core.guards import Caller
from rotadj_harness._core.laws import AdjointPair, Linear, signed_noise
from rotadj_harness._core.precision import Precision, dtype_name
from rotadj_harness._kernels import report
from rotadj_harness._kernels.arrays import FLOATS, Value
from rotadj_harness._kernels.report import Broken, Function, Report, UserFunction

PROBES = 8
LARGEST_MATRIX = 1024  # Inputs plus outputs, up to which the matrices are compared whole.


def check_operator(
    forward: Function,
    adjoint: Function,
    shape: int | tuple[int, ...],
    dtype: DTypeLike,
    *,
    arrays: str = "numpy",
    device: str | None = None,
    seed: int = 0,
    precision: str | float | None = None,
) -> Report:
    """Check that `forward` is linear and that `adjoint` is its adjoint.

    `shape` and `dtype` are those of `forward`'s input. The inner product is `Re <a, b>`, so maps
    between real and complex arrays are covered too. `arrays` is "numpy", "torch", "cupy" or "jax",
    and `device` is for torch. `precision` is "tf32", a dtype's name or an epsilon, for functions
    that round more coarsely than `dtype` by design.
    """
    if arrays not in (names := (*KINDS, "jax")):
        raise ValueError(f"arrays must be one of {names}, not {arrays!r}")
    if (name := dtype_name(dtype)) not in FLOATS:
        raise TypeError(f"dtype must be one of {FLOATS}, not {name}")
    if name == "bfloat16" and arrays not in ("torch", "jax"):
        raise TypeError('dtype bfloat16 needs arrays="torch" or "jax"')
    if arrays == "jax":
        report.in_jax(np.zeros(1), name)
    shape = tuple(map(operator.index, np.atleast_1d(shape)))
    if min(shape, default=1) < 1:
        raise ValueError(f"shape must not be empty or negative: {shape}")
    kind = KINDS["numpy" if arrays == "jax" else arrays]
    how = Caller(kind, kind.home(device or "cpu")), arrays == "jax"
    first, second = UserFunction("forward", forward, *how), UserFunction("adjoint", adjoint, *how)
    pair = _Pair(_Side(first, shape, name, seed, Precision.of(name, precision)), second)
    tests = {"calls": pair.calls, "linearity": pair.linearity}
    tests["scaling"] = lambda: (claim for side in pair.sides for claim in laws.scaling(side, 1 / 3))
    tests["history"] = lambda: (claim for side in pair.sides for claim in side.history())
    return report.tried(**tests, adjoint=lambda: laws.adjoint(pair))


@dataclass
class _Side(Linear):
    """The forward or the adjoint, as a problem for the general laws.

    Nothing is known of its terms, so errors are judged by norm.
    """

    function: UserFunction
    shape: tuple[int, ...]
    dtype: str
    seed: int
    precision: Precision
    ceiling: float = 0.0
    """The largest norm that the rounding error in one result can have."""
    noise: float = 0.0
    """The measured norm of the rounding error in one result."""
    weights, trials = (0.7, -1.3), PROBES

    def __post_init__(self) -> None:
        self.name, self.caller = self.function.name, self.function.caller
        self.is_complex = self.dtype.startswith("complex")
        self._in_new_memory: dict[int, np.ndarray] = {}

    def __call__(self, x: np.ndarray) -> np.ndarray:
        result = self.function(x, self.dtype).numbers
        if not np.isfinite(result).all():
            raise Broken(f"{self.name} returns NaN or infinity for finite input")
        return widened(result)

    def draw(self, number: int) -> np.ndarray:
        random = np.random.default_rng([self.seed, self.name == "adjoint", number])
        real, imaginary = (signed_noise(random, self.shape) for _ in range(2))
        return Value.of("", real + 1j * imaginary if self.is_complex else real, self.dtype).numbers

    def size(self, x: np.ndarray) -> Bound:
        return 1.0

    def alike(self, what: str, got: np.ndarray, expected: np.ndarray, size: Bound) -> Comparison:
        """The claim that two results differ by at most `ceiling`, in norm.

        `size` is not used, since all inputs are of about one size, which the ceiling allows for.
        """
        change = _rms([got - expected])
        return Comparison(f"{what} in the input's precision", change, 0, self.ceiling)

    def against_reference(self, x: np.ndarray, got: np.ndarray) -> Comparison:
        """The claim that a result is what the function itself gave on fresh memory."""
        change = _rms([got - self._in_new_memory[id(x)]])
        return Comparison(f"{self.name} depends on an earlier call", change, 0, self.ceiling)

    def history(self) -> Claims:
        inputs = list(map(self.draw, range(3)))
        self._in_new_memory = {id(x): self(x) for x in inputs}
        return laws.history([("the values", self, x) for x in inputs])

    def matrix(self, other: "_Side") -> np.ndarray:
        """The function's results for impulses, as real rows. A complex number takes two places."""
        units = (1, 1j) if self.is_complex else (1,)
        impulses = np.concatenate([np.eye(math.prod(self.shape)) * unit for unit in units])
        rows = np.array([self(impulse.reshape(self.shape)).ravel() for impulse in impulses])
        return np.hstack([rows.real, rows.imag]) if other.is_complex else rows.real


class _Pair(AdjointPair):
    """The two functions of `check_operator`, with its laws. `calls` must run first."""

    forward: _Side
    adjoint: _Side
    is_real = True

    def __init__(self, forward: _Side, adjoint: UserFunction) -> None:
        self.forward, self._adjoint_function = forward, adjoint

    def calls(self) -> Claims:
        """Both functions run, on the right shapes. This also measures the operator's size."""
        forward = self.forward
        _, y, dtype = forward.function(forward.draw(0), forward.dtype)
        if not y.size:
            raise Broken("forward returns an empty array")
        dtype = dtype if dtype in FLOATS else forward.draw(0).real.dtype.name
        self.adjoint = replace(forward, function=self._adjoint_function, shape=y.shape, dtype=dtype)
        back = self.adjoint(self.adjoint.draw(0))
        what = f"adjoint returns shape {back.shape}, not {forward.shape}"
        yield nowhere(what, back.shape != forward.shape)
        self.sides = forward, self.adjoint
        # For random signs, either side's norm estimates the matrix's Frobenius norm.
        self._norm = max(_rms(side(side.draw(n)) for n in range(PROBES)) for side in self.sides)
        # A sum of n terms in sequence errs by sqrt(n) roundings. The rest allows for cancellation.
        roundings = 256 + 8 * math.sqrt(max(y.size, back.size))
        for side in self.sides:
            side.ceiling = forward.precision.roundings(roundings, 4) * self._norm

    def linearity(self) -> Claims:
        """Both functions are linear. What is left over is rounding, kept as their `noise`."""
        for side in self.sides:
            claims = list(laws.linearity(side))
            side.noise = min(_rms(claim.got for claim in claims[:PROBES]), side.ceiling)
            yield from claims

    def product_bound(self, x: np.ndarray, y: np.ndarray) -> float:
        """The bound of the dot test, which grows only with the root of the number of entries.

        No input has a small element, so one wrong entry shifts a product by its whole size.
        """
        noise = self.forward.noise + self.adjoint.noise
        return 8 * noise + self.forward.precision.roundings(32, 2) * self._norm

    def matrices(self) -> tuple[np.ndarray, np.ndarray, Bound] | None:
        x, y = self.forward.draw(0), self.adjoint.draw(0)
        if x.size + y.size > LARGEST_MATRIX:
            return None
        matrix = self.forward.matrix(self.adjoint)
        lengths = np.linalg.norm(matrix, axis=1) + np.linalg.norm(matrix, axis=0)[:, None]
        room = self.product_bound(x, y) / (self._norm or 1) * (lengths + abs(matrix).max())
        return matrix, self.adjoint.matrix(self.forward), room

    def locate(self, x: np.ndarray, y: np.ndarray) -> str:
        """Name one matrix entry in which the two functions disagree.

        The mismatch is bilinear, so halving each input in turn follows it to one entry.
        """
        probes = [x, y]

        def mismatch(which: int, part: slice) -> float:
            kept = np.zeros(probes[which].size, probes[which].dtype)
            kept[part] = probes[which].ravel()[part]
            a, b = (kept.reshape(p.shape) if n == which else p for n, p in enumerate(probes))
            return abs((inner(self.forward(a), b) - inner(a, self.adjoint(b))).real)

        places = []
        for which, probe in enumerate((x, y)):
            start, stop = 0, probe.size
            while stop - start > 1:
                half = (start + stop) // 2
                lower = mismatch(which, slice(start, half)) >= mismatch(which, slice(half, stop))
                start, stop = (start, half) if lower else (half, stop)
            probes[which] = probe * (np.arange(probe.size) == start).reshape(probe.shape)
            places.append(tuple(map(int, np.unravel_index(start, probe.shape))))
        return f"; see the entry that links input {places[0]} and output {places[1]}"


def _rms(arrays: Iterable[complex | np.ndarray]) -> float:
    return math.sqrt(np.mean([inner(array, array).real for array in arrays]))
