"""A backend under test, called through its public interface, as problems for the general laws."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from rotadj import Backend, Geometry
from rotadj.extend import DTYPES, KINDS, Operation, implements, is_built_in
from rotadj_harness._core.comparisons import Bound, Comparison, widened
from rotadj_harness._core.guards import Caller, Conditions, Watch, unwatched
from rotadj_harness._core.laws import AdjointPair, Linear
from rotadj_harness._core.precision import Precision
from rotadj_harness._rotation import oracle
from rotadj_harness._rotation.cases import Case

COMPILE_SECONDS = 120.0  # A built-in backend may need this on top of the time limit.

LARGEST_MATRIX = 48
"""The most pixels for which two matrices are compared entry by entry."""


class GuardedBackend:
    """A backend under test, whose operations take NumPy arrays and run as guarded calls."""

    patience = math.inf
    """The seconds that a call may be expected to take. A slower case is left out."""

    def __init__(self, backend: Backend, device: str = "cpu", watch: Watch = unwatched) -> None:
        """Wrap a backend that works on `device`."""
        self.backend, self.built_in = backend, is_built_in(backend.name)
        kind = KINDS[backend.arrays]
        self.caller = Caller(kind, "cpu" if kind.name == "numpy" else device, watch)
        self.caller.conditions = Conditions(grace=COMPILE_SECONDS * self.built_in)
        self.dtypes: Iterable[str] = [each for each in DTYPES if each in backend.dtypes]
        self.operations = [each for each in Operation if implements(backend, each)]
        self.rotations = [each for each in self.operations if not each.is_derivative]
        """The forward, and the adjoint if there is one."""

    def apply(self, operation: Operation, source: np.ndarray, case: Case) -> np.ndarray:
        """Run an operation on `source`, with the poses of a case."""
        poses = case.per_image(case.poses)
        geometry = Geometry(case.method, poses[:, 0], poses[:, 1:], len(case.poses) == 1)
        rates = [case.per_image(case.direction())] if operation.is_derivative else []
        shift = {"shift": case.per_image(case.all_shifts)} if case.is_shifted else {}
        like = np.broadcast_to(source.dtype.type(0), case.shape_for(operation.transposed))
        return self.run(operation, source, like, geometry, *rates, **shift)

    def run(self, op: Operation, x: np.ndarray, like: np.ndarray, *pose: Any, **shift: Any) -> Any:
        """Run an operation on a backend's arguments in a guarded call. `like` stands for out."""
        geometry, *rates = pose
        inputs = {"input": x, "angle": geometry.angle, "centre": geometry.center}
        inputs |= dict(zip(["direction"], rates, strict=False)) | shift

        def call(out: object, source: object, angle: object, center: object, *rest: object) -> None:
            given = geometry._replace(angle=angle, center=center)
            function = partial(getattr(self.backend, op), source, out, given, *rest[: len(rates)])
            options = dict.fromkeys(shift, rest[-1]) if shift else {}
            self.caller.conditions.spy(lambda: [out, function(**options)], [source])

        return self.caller.writing(op, call, like, inputs)

    def problems(self, case: Case) -> list["Rotating"]:
        return [Rotating(self, operation, case) for operation in self.operations]

    def scatter_add(self, out: np.ndarray, index: np.ndarray, values: np.ndarray) -> np.ndarray:
        inputs = {"index": index, "values": values}
        return self.caller.updating("scatter_add", self.backend.scatter_add, out, inputs)


@dataclass
class Rotating(Linear):
    """One operation of a backend on one case, as a problem for the general laws."""

    subject: GuardedBackend
    operation: Operation
    case: Case

    def __post_init__(self) -> None:
        self.name, self.caller = self.operation.value, self.subject.caller
        self.precision = Precision.of(self.case.dtype, self.case.precision)
        self.weights = (0.3 - 1.1j if self.case.is_complex else -1.3), 40.7

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self.subject.apply(self.operation, x, self.case)

    def draw(self, number: int) -> np.ndarray:
        return self.case.images(number, self.operation)

    def against_reference(self, x: np.ndarray, got: np.ndarray) -> Comparison:
        return oracle.agreement(self.operation, x, got, self.case)

    def size(self, x: np.ndarray) -> Bound:
        return oracle.peak(x)

    def alike(self, what: str, got: np.ndarray, expected: np.ndarray, size: Bound) -> Comparison:
        """The claim that two results differ only as two rounded sums do.

        A derivative's terms grow with the positions' speed.
        """
        gain = 4 * oracle.speed(self.case) if self.operation.is_derivative else 1.0
        return Comparison(what, got, expected, 4 * oracle.rounding(self.case) * size * gain)


class Decided(Rotating):
    """A `Rotating` whose inputs have one right result.

    An adjoint's input is zero wherever a tie or a kink is in doubt.
    """

    def draw(self, number: int) -> np.ndarray:
        if not self.operation.is_adjoint:
            return super().draw(number)
        return super().draw(number + 1) * oracle.decided(self.operation, self.case)


class Transposes(AdjointPair):
    """An operation of a backend and its transpose, as a pair for the law `adjoint`."""

    forward: Rotating

    def __init__(self, subject: GuardedBackend, operation: Operation, case: Case) -> None:
        self.forward = Rotating(subject, operation, case)
        self.adjoint = Rotating(subject, operation.transposed, case)

    def product_bound(self, x: np.ndarray, y: np.ndarray) -> float:
        """The bound of the dot test.

        The two sides may round a position differently, but must settle a tie or a kink alike.
        """
        operation, case = self.forward.operation, self.forward.case
        room = oracle.tolerance(operation, case) * oracle.peak(x)
        if operation is Operation.FORWARD and case.data == "smooth" and case.method != "nearest":
            moved = oracle.sensitivity(operation, x, case, oracle.exact(operation, x, case))
            room = moved + oracle.rounding(case) * oracle.peak(x)
        terms = 2 * room * abs(widened(y))
        # Against random signs, errors add in squares. Eight deviations are never reached by chance.
        by_chance = 8 * np.linalg.norm(terms) if case.data == "noise" else math.inf
        return float(min(terms.sum(), by_chance))

    def matrices(self) -> tuple[np.ndarray, np.ndarray, Bound] | None:
        operation, case = self.forward.operation, self.forward.case
        if max(math.prod(case.sides), math.prod(case.output_shape[1:])) > LARGEST_MATRIX:
            return None
        bound = oracle.tolerance(operation, case)[0]
        return self._matrix(operation), self._matrix(operation.transposed), bound

    def _matrix(self, operation: Operation) -> np.ndarray:
        case = self.forward.case
        sides = case.shape_for(operation)[1:]
        size, unit = math.prod(sides), 0.6 + 0.8j if case.is_complex else 1
        impulses = (np.eye(size) * unit).reshape(size, *sides).astype(case.dtype)
        basis = case.but(shape=(size, *case.sides), poses=case.poses[:1], shifts=case.shifts[:1])
        basis = basis.but(rates=tuple(case.direction()[0]))
        return self.forward.subject.apply(operation, impulses, basis).reshape(size, -1)
