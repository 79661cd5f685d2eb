"""What a verdict learns from Triton and from the virtual GPU."""

from contextlib import suppress

import cupy
import pytest
import torch
import triton
import triton.language as tl

from rotadj_emulator import profiling
from rotadj_harness import Input, kernel
from rotadj_harness._core.trial import Scope, Step
from rotadj_harness._kernels import declaration
from rotadj_harness._kernels.trial import KernelTrial


@pytest.fixture
def complaint(monkeypatch, gpu):
    monkeypatch.setattr(declaration, "DECLARED", [])
    monkeypatch.setattr(gpu.engine, "coverage", type(gpu.engine.coverage)())

    def of(function, law, seed=0, **options):
        kernel(**{"inputs": {"x": "N"}, "devices": ("cuda",)} | options)(function)
        trial = KernelTrial(declaration.DECLARED[-1], "cuda:0")
        outcome = trial.attempt(Step(law, "", "float32"), seed, Scope())
        return outcome.problem and trial.failure(law, outcome.case, outcome.problem).detail

    return of


@triton.jit
def twice(x, y, size, block: tl.constexpr):
    index = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(y + index, 2 * tl.load(x + index, index < size), index < size)


def tuned(*blocks, **options):
    return triton.autotune([triton.Config({"block": b}) for b in blocks], [], **options)(twice)


@pytest.mark.parametrize("seed", range(5))
def test_every_configuration_is_compared_and_the_wrong_one_is_named(complaint, seed):
    def double(x, run=tuned(128, 64, 256)):  # noqa: B008
        run[(len(x) // 128,)](x, y := torch.empty_like(x), len(x))
        return y

    message = complaint(double, "sizes", seed, reference=lambda x: 2 * x, sizes={"N": 256})
    assert "`twice` in the configuration block=64 " in message


@pytest.mark.parametrize("restores", [[], ["x"]])
def test_tuning_in_place_must_restore_the_input(complaint, restores):
    def double(x, run=tuned(128, 256, restore_value=restores)):  # noqa: B008
        run[(1,)](x, x, len(x))

    def reference(x):
        x *= 2

    options = {"reference": reference, "mutates": ("x",)}
    message = complaint(double, "reference", sizes={"N": 128}, **options)
    assert message is None if restores else "in the call that tunes" in message


@triton.jit
def centre(x, y):
    lanes = tl.arange(0, 32)
    scaled = tl.load(x + lanes) * 1.1e4
    tl.store(y + lanes, (scaled - tl.max(scaled, 0) == 0).to(tl.float32))


def test_a_failure_that_fusion_causes_says_so(complaint):
    def is_top(x):
        centre[(1,)](x, y := torch.empty_like(x), num_warps=1)
        return y

    message = complaint(
        is_top, "reference", reference=lambda x: (x == x.max()).to(x.dtype), sizes={"N": 32}
    )
    assert "enable_fp_fusion=False" in message


def copying(body):
    source = f"""extern "C" __global__ void copy(const float* x, float* y, int n) {{
        y[threadIdx.x] = x[threadIdx.x];
        {body}
    }}"""

    def copy(x, run=cupy.RawKernel(source, "copy")):  # noqa: B008
        run((1,), (len(x),), (x, y := cupy.empty_like(x), cupy.int32(len(x))))
        return y

    return copy


COPY = {"reference": lambda x: x, "sizes": {"N": (1, 300)}, "arrays": "cupy"}


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("if (n == 177) y[threadIdx.x] = 0;", "N=177"),
        ("if (x[threadIdx.x] > 5000.0f) y[threadIdx.x] = 0;", "near 5000.0 values"),
    ],
)
def test_a_constant_of_the_kernel_becomes_a_size_or_a_value(complaint, body, words):
    assert complaint(copying(body), "values", **COPY) is None
    assert words in complaint(copying(body), "branches", **COPY)


def test_a_line_that_no_case_reaches_is_quoted(complaint):
    body = "if (n > 4000)\natomicAdd(y, 1.0f);\nif (n == 177)\natomicAdd(y + threadIdx.x, 0.0f);"
    assert complaint(copying(body), "branches", **COPY) is None
    assert profiling.unrun_lines() == ["CUDA source line 4 (`atomicAdd(y, 1.0f);`)"]


def test_a_launch_on_the_default_stream_fails_streams(complaint):
    def double(x, stream=None):
        y = torch.empty_like(x)
        with torch.cuda.stream(stream or torch.cuda.current_stream()):
            twice[(triton.cdiv(len(x), 128),)](x, y, len(x), 128)
        return y

    def astray(x):
        return double(x, torch.cuda.default_stream())

    options = {"reference": lambda x: 2 * x, "sizes": {"N": (1, 300)}}
    assert not complaint(double, "streams", **options)
    assert "race in kernel `twice`" in complaint(astray, "streams", **options)


def test_a_refused_launch_that_goes_unchecked_is_the_cause(complaint):
    copy = cupy.RawKernel('extern "C" __global__ void k(float* y) { y[0] = 1; }', "k")

    def ones(x):
        y = cupy.zeros_like(x)
        with suppress(cupy.cuda.driver.CUDADriverError):
            copy((1,), (2048,), (y,))
        return y

    message = complaint(
        ones, "reference", reference=lambda x: 1 + 0 * x, sizes={"N": 1}, arrays="cupy"
    )
    assert "goes unchecked: kernel `k`" in message


@pytest.mark.parametrize("key", [[], ["size"]])
def test_an_autotuner_s_choice_is_carried_to_the_next_size(complaint, key):
    def fitting(configs, arguments, **_):
        return [each for each in configs if each.kwargs["block"] >= arguments["size"]]

    configs = [triton.Config({"block": block}) for block in (128, 256)]
    run = triton.autotune(configs, key, {"early_config_prune": fitting})(twice)

    def double(x):
        run[(1,)](x, y := torch.zeros_like(x), len(x))
        return y

    message = complaint(double, "resizing", reference=lambda x: 2 * x, sizes={"N": (1, 256)})
    assert message is None if key else "beside a call at N=1" in message


@triton.jit
def add_up(x, y, size):
    places = tl.program_id(0) * 32 + tl.arange(0, 32)
    tl.atomic_add(y, tl.sum(tl.load(x + places, places < size, 0)))


@pytest.mark.parametrize("is_atomic", [False, True])
def test_atomic_sums_are_not_deterministic(complaint, is_atomic):
    def total(x):
        add_up[(triton.cdiv(len(x), 32),)](x, y := x.new_zeros(1), len(x))
        return y[0] if is_atomic else x.sum()

    options = {"reference": torch.sum, "sizes": {"N": (1, 999)}, "deterministic": True}
    message = complaint(total, "deterministic", **options)
    assert "differs between runs" in message if is_atomic else message is None


@pytest.mark.parametrize("guards", [False, True])
def test_any_device_needs_a_guard(complaint, guards):
    def double(x):
        with torch.cuda.device(x.device if guards else 0):
            twice[(1,)](x, y := torch.empty_like(x), len(x), 128)
        return y

    options = {"reference": lambda x: 2 * x, "sizes": {"N": 128}, "accepts": ("any_device",)}
    message = complaint(double, "devices", **options)
    assert message is None if guards else "on device 1" in message


@pytest.mark.parametrize(
    ("index", "axis", "words"),
    [("long long", "x", None), ("int", "x", "32 bits"), ("long long", "y", "past a limit")],
)
def test_a_trial_launch_finds_what_needs_the_greatest_sizes(complaint, index, axis, words):
    source = f"""extern "C" __global__ void copy(const __half* x, __half* y, int n) {{
        for (int c = threadIdx.x; c < n; c += 256) {{
            {index} at = ({index})blockIdx.{axis} * n + c;
            y[at] = x[at];
        }}
    }}"""
    run = cupy.RawKernel(f"struct __half {{ short bits; }};\n{source}", "copy")

    def copy(x):
        grid, y = (len(x), 1) if axis == "x" else (1, len(x)), cupy.zeros_like(x)
        run(grid, (256,), (x, y, cupy.int32(x.shape[1])))
        return y

    inputs, sizes = {"x": Input("M N", dtype="float16")}, {"M": (1, 2**17 + 9), "N": (1, 2**14)}
    message = complaint(copy, "launch", **COPY | {"inputs": inputs, "sizes": sizes})
    assert cupy.get_default_memory_pool().total_bytes() < 2**30
    assert words in message if words else message is None


@pytest.mark.parametrize("reads", [False, True])
def test_torch_s_operators_only_reserve_in_a_trial_launch(monkeypatch, reads):
    def double(x):
        square = (x @ x).relu_()  # It would take hours.
        count = square.count_nonzero().item() if reads else square.numel()
        twice[(triton.cdiv(count, 128),)](square, y := torch.zeros_like(x), count, 128)
        return y

    monkeypatch.setattr(declaration, "DECLARED", [])
    kernel(reference=abs, inputs={"x": "N N"}, sizes={"N": 20_000}, devices=("cuda",))(double)
    trial = KernelTrial(declaration.DECLARED[0], "cuda:0")
    outcome = trial.attempt(Step("launch", "", "float32"), 0, Scope())
    assert outcome.problem is None
    assert "depends on values" in outcome.skipped if reads else "N=20000" in trial.note
