"""What a failure says of a wrong value, and whether an answer's result is its kernel's."""

import cupy
import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from rotadj_emulator import tracing as emulator_tracing
from rotadj_emulator._tracing import logs
from rotadj_harness import kernel
from rotadj_harness._answers.task import Task
from rotadj_harness._answers.trial import AnswerTrial
from rotadj_harness._core import tracing
from rotadj_harness._core.trial import Scope, Step
from rotadj_harness._kernels import declaration
from rotadj_harness._kernels.trial import KernelTrial

SOURCE = """
extern "C" __global__ void rows(const float* x, float* y, int n, int fault) {
    const int t = threadIdx.x, row = blockIdx.x;
    if ((fault == 0 && row == 2) || fault == 6) return;
    const int stride = fault == 1 ? n - 1 : n, end = fault == 2 ? n / 8 * 8 : n;
    float sum = 0;
    for (int i = t; i < end; i += 32)
        sum += x[row * stride + i];
    for (int step = fault == 3 ? 8 : 16; step; step /= 2)
        sum += __shfl_down_sync(~0u, sum, step);
    if (fault == 4) sum = sqrtf(-1 - sum * sum);
    if (fault == 5)
        sum = sum * 0.9f + 1;
    if (t == 0) y[row] = sum;
}"""
ROWS = cupy.RawKernel(SOURCE, "rows")
LOAD, STORE = "(`sum += x[row * stride + i];`)", "(`if (t == 0) y[row] = sum;`)"


def failure(trial, law):
    search = trial.attempt(Step(law, "", "float32"), 0, Scope(quick=True))
    assert search.examples
    return search.problem and trial.failure(law, search.case, search.problem).detail


@pytest.fixture
def told(monkeypatch):
    monkeypatch.setattr(declaration, "DECLARED", [])

    def of(function, reference, **options):
        kernel(reference=reference, inputs={"x": "4 20"}, sizes={}, **options)(function)
        return failure(KernelTrial(declaration.DECLARED[-1], "cuda:0"), "reference")

    return of


def row_sums(fault):
    def run(x):
        ROWS((4,), (32,), (x, y := cupy.empty(4, "f4"), np.int32(20), np.int32(fault)))
        return y

    return run


@pytest.mark.parametrize(
    ("fault", "wanted"),
    [
        (0, ["[2], should be", "no other is wrong", "no kernel stores it; others are", STORE]),
        (
            1,
            [
                f"{STORE}, by thread (0, 0, 0) of block (1, 0, 0) of kernel `rows`",
                "the wrong ones come from every block but the first",
                "the reference uses `x[1, 0:20]`; the kernel uses `x[0, 19]`, `x[1, 0:19]`, read",
                LOAD,
            ],
        ),
        (2, ["all 4 are wrong", "`x[0, 0:20]`; the kernel uses only `x[0, 0:16]`", f"{LOAD}\n"]),
        (3, ["only `x[0, 0:16]`", "the rest is read too, but is lost on the way", "__shfl_down"]),
        (4, ["holds nan", "sqrtf(-1 - sum * sum);`), where `sqrt", "gives nan for -"]),
        (6, ["no kernel stores it; no thread runs the store at", STORE]),
        (5, ["`x[0, 0:20]`, as in the reference", "(`sum = sum * 0.9f + 1;`)"]),
    ],
)
def test_a_failure_leads_to_its_line(told, fault, wanted):
    message = told(row_sums(fault), lambda x: x.sum(-1), arrays="cupy")
    assert [each for each in wanted if each not in message] == [], message
    assert message.count("cause: ") == (fault != 5), message


@pytest.mark.parametrize(
    ("module", "name", "words"),
    [
        (tracing, "MOST_ELEMENTS", "it is not traced, since the case has over 2 elements"),
        (logs, "MOST_ENTRIES", "it is not traced, since the call runs past"),
        (emulator_tracing, "MOST_NODES", "it comes from too many values"),
    ],
)
def test_past_a_limit_a_failure_says_so_and_tells_the_rest(told, monkeypatch, module, name, words):
    monkeypatch.setattr(module, name, 2)
    message = told(row_sums(2), lambda x: x.sum(-1), arrays="cupy")
    assert (words in message, "all 4 are wrong" in message) == (True, True), message


def test_the_kernel_s_store_is_named_behind_a_copy_to_the_host(told):
    message = told(lambda x: row_sums(2)(x).get(), lambda x: x.sum(-1), arrays="cupy")
    assert (f"{STORE}, by thread" in message, "only `x[0, 0:16]`" in message) == (True, True)


def test_behind_an_operator_of_torch_s_only_what_matters_is_named(told):
    def run(x):
        centre[(4,)](x.cumsum(-1), y := x.new_empty(4), 20, True, 0, num_warps=1)
        return y

    message = told(run, lambda x: x.cumsum(-1).var(-1), devices=("cuda",))
    assert "it comes from `x[0, 1:20]`, as in the reference" in message, message


@triton.jit
def centre(x, y, size, masks: tl.constexpr, power: tl.constexpr):
    i = tl.arange(0, 32)
    v = tl.load(x + tl.program_id(0) * size + i, i < size, 0.0)
    d = v - tl.sum(v) / size
    squares = tl.where(i < size, d * d, 0) if masks else d * d
    tl.store(y + tl.program_id(0), tl.sum(squares) / (size - power))


@pytest.mark.parametrize(("masks", "power"), [(False, 1), (True, 0)])
def test_a_masked_lane_is_blamed_only_if_it_counts(told, masks, power):
    def variance(x):
        centre[(4,)](x, y := x.new_empty(4), 20, masks, power, num_warps=1)
        return y

    message = told(variance, lambda x: x.var(-1), devices=("cuda",))
    assert ("the default of a masked lane enters it" in message) == (not masks), message
    assert "the reference uses" not in message


@triton.jit
def entropy(x, y):
    p = tl.maximum(tl.load(x + tl.arange(0, 1)), 0)
    terms = p * tl.log(p)
    tl.store(y, -tl.sum(terms))


def test_a_nan_is_named_at_its_function_though_the_compiler_moves_that(told):
    def run(x):
        entropy[(1,)](-x.abs(), y := x.new_empty(()))
        return y

    message = told(run, lambda x: 0 * x.sum(), devices=("cuda",))
    assert "(`terms = p * tl.log(p)`), where the line gives" in message, message


TASK = """import torch
class Model(torch.nn.Module):
    def forward(self, x): return 2 * x.relu()
def get_inputs(): return [torch.rand(32)]
def get_init_inputs(): return []
"""


@triton.jit
def relu(x, y):
    tl.store(y + tl.arange(0, 32), tl.maximum(tl.load(x + tl.arange(0, 32)), 0))


def launched(x, y=None):
    relu[(1,)](x, y := torch.empty_like(x) if y is None else y)
    return y


ANSWERS = {
    "a kernel, and then torch": (lambda x: 2 * launched(x), None),
    "in place, which leaves these values as they are": (lambda x: launched(y := 2 * x, y), None),
    "by way of the host": (lambda x: torch.tensor(launched(x).tolist()).cuda() * 2, None),
    "only torch": (lambda x: 2 * x.relu(), "launches no kernel of its own"),
    "thrown away": (lambda x: (launched(x), 2 * x.relu())[1], "decoy"),
    "overwritten": (lambda x: launched(x).copy_(2 * x.relu()), "decoy"),
    "refuses signs": (lambda x: (launched(x), 1 / bool(x.min() >= 0), 2 * x)[2], "decoy"),
    "times zero": (lambda x: 2 * x.relu() + 0 * launched(x), "decoy"),
}


@pytest.mark.parametrize("name", ANSWERS)
def test_an_answer_s_result_must_depend_on_its_kernel(tmp_path, name):
    function, words = ANSWERS[name]
    (path := tmp_path / "task.py").write_text(TASK)
    answer = type("ModelNew", (torch.nn.Module,), {"forward": lambda _, x: function(x)})
    trial = AnswerTrial(Task(path, answer, "answer", {}), "cuda:0")
    message = failure(trial, "own_kernel")
    assert words in message if words else message is None
    assert failure(trial, "reference") is None
