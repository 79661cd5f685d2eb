"""torch's demand for repeatable results, which atomic adds cannot meet."""

import warnings

from rotadj._arrays.kinds import TORCH
from rotadj._arrays.specs import Spec
from rotadj._backends.built_in import BuiltIn
from rotadj._model.job import Job
from rotadj._plan.call import Call
from rotadj._plan.stages.stage import Planner, Stage


class Alerting(Stage):
    """Raises or warns, as torch's own operations do, if an atomic adjoint must be deterministic."""

    def __init__(self, call: Call, source: Spec, target: Spec, plan: Planner) -> None:
        super().__init__(call, source, target, plan)
        self._message = (
            f"the adjoint of backend {call.backend.name!r} has no deterministic implementation, but"
            " torch.use_deterministic_algorithms(True) is set; use a backend without atomics"
        )

    @staticmethod
    def is_needed(call: Call, source: Spec, target: Spec) -> bool:
        scatters = isinstance(call.backend, BuiltIn) and call.backend.scatters
        return (
            scatters and source.kind is TORCH and call.operation.is_adjoint and call.method != "fft"
        )

    def forward(self, job: Job) -> None:
        if TORCH.xp.are_deterministic_algorithms_enabled():
            if not TORCH.xp.is_deterministic_algorithms_warn_only_enabled():
                raise RuntimeError(self._message)
            warnings.warn(self._message, stacklevel=2)
        self.inner(job)
