"""The `triton` backend, which needs only torch and Triton, on NVIDIA's GPUs or AMD's."""

from functools import partial
from importlib.util import find_spec
from typing import Any

from rotadj._arrays.kinds import INSTALL, TORCH
from rotadj._arrays.specs import Spec
from rotadj._backends.built_in import BuiltIn
from rotadj._backends.cuda.launch import TILE, described, grid_of
from rotadj._model.job import BarePose, Job, Step, Variant
from rotadj._model.methods import METHODS

GROUPS = 1, 4, 8
"""How many images of one pose can share their weights. Each size is a kernel to compile."""


class Triton(BuiltIn):
    arrays = "torch"
    devices = ("cuda",)
    accepts = ("broadcasts", "strides", "fill", "shift")
    takes_bare_poses = True

    def why_unavailable(self) -> str | None:
        if find_spec("triton") is None:
            return f"Triton is missing; {INSTALL.format('triton', 'triton')}"
        if reason := TORCH.why_unavailable(self.devices):
            return reason
        from triton.runtime import driver

        # Starting the driver raises if Triton finds no C compiler to build it with.
        return None if driver.active.utils else "Triton has no driver for this GPU"

    def takes(self, variant: Variant, array: Spec) -> bool:
        return array.dtype == variant.dtype

    def interpolator(self, variant: Variant) -> Step:
        from rotadj._backends.cuda.triton_kernel import gather

        return partial(_launch, gather, {group: constants(variant, group) for group in GROUPS})


def constants(variant: Variant, group: int) -> dict[str, Any]:
    """The keywords that choose one compiled form of the kernel."""
    method, operation = METHODS[variant.method], variant.operation
    taps = method.taps(operation.is_derivative)
    side = method.readers if operation.is_adjoint else len(taps)
    return {
        "ADJOINT": operation.is_adjoint,
        "DERIVATIVE": operation.is_derivative,
        "ROUNDS": method.rounds,
        "KINKS": method.kinked and operation.is_derivative,
        "MOVES": method.interpolates and not operation.is_derivative,
        "PIECES": (method.step, method.pieces, method.slopes),
        "FIRST_TAP": taps.start,
        "SIDE": side,
        "GROUP": group,
        "LANES": 2 if variant.dtype.startswith("complex") else 1,
        # With fewer warps a thread makes more pixels, which share the cost of the map.
        "num_warps": 4 if group == 1 and side <= 4 else 8,
        # Fusing at the compiler's choice would let the bits depend on the group.
        "enable_fp_fusion": False,
    }


def _launch(kernel: Any, forms: dict[int, dict[str, Any]], job: Job) -> None:
    source, target, poses, fill, _ = job
    count, height, width = target.shape
    sharing = count if job.is_shared else 1
    group = next((size for size in GROUPS if size >= sharing), GROUPS[-1])
    table = poses if type(poses) is BarePose else TORCH.dense(poses, "float64")
    numbers, rounding, addresses, step, singles, _ = described(table)
    if source.is_complex():
        source, target = map(TORCH.xp.view_as_real, (source, target))
    kernel[grid_of(height, width, TILE, TILE, -(-count // group))](
        *(source, *source.stride()[:3], *source.shape[1:3]),
        *(target, *target.stride()[:3], height, width),
        *(count, float(fill.real), float(fill.imag)),
        *(*numbers, rounding, *addresses, 0 if job.is_shared else step, singles),
        **forms[group],
    )
