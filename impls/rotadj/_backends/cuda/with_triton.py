"""The `triton` backend, which needs only torch and Triton, on NVIDIA's GPUs or AMD's."""

from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

from rotadj._arrays.kinds import INSTALL, TORCH
from rotadj._arrays.specs import Spec
from rotadj._backends.built_in import BuiltIn
from rotadj._backends.cuda.launch import TILE, described, grid_of
from rotadj._model.job import BarePose, Job, Step, Variant
from rotadj._model.methods import METHODS, Method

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

        return partial(_launch, gather, variant)


@dataclass(frozen=True)
class Form:
    """What the kernel is compiled for. Triton's cache on disk goes by its `repr`."""

    method: Method
    adjoint: bool
    derivative: bool
    lanes: int
    group: int
    fills: bool
    """Whether the fill is other than zero."""
    rounds: bool
    kinks: bool
    """Whether it takes slopes that jump."""
    moves: bool
    """Whether a map from pixels to pixels only copies."""
    first_tap: int
    side: int
    """That of the square of the source which a pixel reads."""
    pieces: int
    degree: int


@cache
def options_for(variant: Variant, group: int, fills: bool) -> dict[str, Any]:
    """The keywords of a launch."""
    method, operation = METHODS[variant.method], variant.operation
    taps = method.taps(operation.is_derivative)
    form = Form(
        method,
        adjoint=operation.is_adjoint,
        derivative=operation.is_derivative,
        lanes=2 if variant.dtype.startswith("complex") else 1,
        group=group,
        fills=fills,
        rounds=method.rounds,
        kinks=method.kinked and operation.is_derivative,
        moves=method.interpolates and not operation.is_derivative,
        first_tap=taps.start,
        side=method.readers if operation.is_adjoint else len(taps),
        pieces=len(method.pieces),
        degree=len(method.pieces[0]) - 1,
    )
    # With fewer warps a thread makes more pixels, which share the cost of the map.
    warps = 8 if group > 1 or form.side > 4 else 4 if form.side > 2 else 2
    # Fusing at the compiler's choice would let the bits depend on the group.
    return {"FORM": form, "num_warps": warps, "enable_fp_fusion": False}


def _launch(kernel: Any, variant: Variant, job: Job) -> None:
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
        **options_for(variant, group, bool(fill)),
    )
