"""What Triton makes of the `triton` backend's kernel, for NVIDIA's cards and for AMD's."""

import re
from itertools import product

import pytest

from rotadj._backends.cuda import with_triton
from rotadj._model.job import Variant
from rotadj._model.methods import METHODS
from rotadj.extend import Operation
from rotadj_emulator.profiling import assemble
from rotadj_harness._commands import doctor

triton = pytest.importorskip("triton")

TARGETS = {"sm_80": ("cuda", 80, 32), "sm_90": ("cuda", 90, 32), "gfx942": ("hip", "gfx942", 64)}


def compiled(variant, is_grouped, fills, target):
    from rotadj._backends.cuda.triton_kernel import gather

    options = dict(with_triton.options_for(variant, is_grouped, fills, TARGETS[target][2]))
    types = {each.name: each.annotation_type or "i32" for each in gather.params}
    types |= {"source": "*fp32", "target": "*fp32", "FORM": "constexpr"}
    source = triton.compiler.ASTSource(gather, types, {"FORM": options.pop("FORM")})
    return triton.compile(source, triton.backends.compiler.GPUTarget(*TARGETS[target]), options)


def forms():
    """CI takes the bilinear adjoint of a stack, which needs most registers of the usual ones."""
    for operation, method, is_grouped in product(Operation, METHODS, (False, True)):
        if not (operation.is_derivative and METHODS[method].rounds):
            is_usual = (operation, method, is_grouped) == (Operation.ADJOINT, "bilinear", True)
            marks = pytest.mark.slow if is_usual else pytest.mark.exhaustive
            variant = Variant(operation, method, "float32")
            for fills in (False, True)[: 1 + (operation is Operation.FORWARD)]:
                name = f"{operation}-{method}" + "-stack" * is_grouped + "-fills" * fills
                yield pytest.param(variant, is_grouped, fills, marks=marks, id=name)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("variant", "is_grouped", "fills"), list(forms()))
def test_it_compiles_with_no_spills_and_no_atomics(variant, is_grouped, fills, target):
    code = compiled(variant, is_grouped, fills, target).asm
    if target == "gfx942":
        spills = re.findall(
            r"\.([sv]gpr_spill_count|private_segment_fixed_size): +(\d+)", code["amdgcn"]
        )
        assert [int(count) for _, count in spills] == [0, 0, 0], spills
        assert "_atomic_" not in code["amdgcn"]
    else:
        assert f".target {target}" in code["ptx"]
        assert assemble(code["ptx"]).spilled_bytes == 0
        assert not doctor.atomics_in(code["ptx"])
