"""`@kernel` and `--against`, through the command."""

import json
import re
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch

import rotadj_emulator
from rotadj_harness import Input, kernel
from rotadj_harness._answers.task import Task
from rotadj_harness._answers.trial import AnswerTrial, TaskCases
from rotadj_harness._cli import main
from rotadj_harness._core.trial import Scope, Step
from rotadj_harness._kernels import declaration, values
from rotadj_harness._kernels.arrays import Value
from rotadj_harness._kernels.bench import TimedKernel, outline
from rotadj_harness._kernels.cases import Cases
from rotadj_harness._results.reading import read_bench, read_table
from rotadj_harness._results.rows import CheckRow

EXAMPLES = Path(__file__).parents[1] / "examples"
UNHOSTED = rotadj_emulator.why_unavailable("cupy", "numba-cuda", "torch", "triton")
emulated = pytest.mark.skipif(bool(UNHOSTED), reason=UNHOSTED or "")
ROW_SUM = """
    import numpy as np
    from rotadj_harness import kernel

    @kernel(
        reference=lambda x: x.sum(-1),
        inputs={"x": "M N"},
        sizes={"M": (1, 50), "N": (1, 600)},
        arrays="numpy",
        parameters={"block": (128, 512)},
    )
    def total(x, *, block):
        return sum(x[:, n : n + block].sum(-1) for n in range(0, x.shape[1], block))
"""
TASK = """
    import torch
    from torch import nn

    class Model(nn.Module):
        def __init__(self, features, classes):
            super().__init__()
            self.linear = nn.Linear(features, classes)

        def forward(self, x, gain):
            return self.linear(x.relu()) * gain

    batch_size, classes = 2**20, 10
    features = 4096
    shape = (features,)

    def get_inputs():
        return [torch.rand(batch_size, *shape), 0.5]

    def get_init_inputs():
        return [features, classes]
"""
EXTENSION = """from torch.utils.cpp_extension import load_inline
    load_inline("a", "", cuda_sources="int n = absent;", no_implicit_headers=True)
    """
SMALL = "--against=task.py", "--size=batch_size=8", "--size=features=64"


def write(name, text, *edits):
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert old in text
        text = text.replace(old, new)
    Path(name).write_text(textwrap.dedent(text))
    return name


def answer(*edits):
    write("task.py", TASK)
    return write("answer.py", TASK, "class Model(", "class ModelNew(", *edits)


def test_each_parameter_is_checked_and_a_failure_shrinks_and_repeats(cli, python):
    path = write("sums.py", ROW_SUM, "x.shape[1], block)", "min(x.shape[1], 4 * block), block)")
    status, printed = cli("check", path, "--law=sizes", "--out=run")
    small, large = read_table(Path("run"), CheckRow)
    assert (status, small.status, large.status) == (1, "fail", "pass")
    assert (small.backend, "M=1 N=513," in small.detail) == ("total(block=128)", True)
    script = Path("run", re.search(r"failures/\S+\.py", printed)[0]).absolute()
    assert "AssertionError" in python(script, status=1)
    write("sums.py", ROW_SUM)
    assert python(script) == ""


@pytest.mark.parametrize(
    ("old", "new", "status", "words"),
    [
        ('"M N"', '"M K"', 2, "unknown size 'K'"),
        ("(1, 600)", "(600, 1)", 2, "size 'N' must be a number or a range"),
        ("lambda x: x.sum(-1)", "lambda x: x.sum(5)", 2, "the reference of total raised AxisError"),
        ("lambda x: x.sum(-1)", "lambda x: None", 2, "neither an array nor"),
        ("lambda x: x.sum(-1)", "lambda x: np.random.rand(3)", 2, "is random"),
        ("lambda x: x.sum(-1)", "lambda x: x.sum(-1) * np.nan", 2, "nothing ran"),
        ("lambda x: x.sum(-1)", "lambda x: x.sum(-1, keepdims=True)", 1, "but the reference's has"),
        (
            "lambda x: x.sum(-1)",
            "lambda x: (x.sum(-1), x)",
            1,
            "gives 1 outputs, but the reference 2",
        ),
    ],
)
def test_a_wrong_declaration_is_named(cli, old, new, status, words):
    found, printed = cli(
        "check", write("sums.py", ROW_SUM, old, new), "--law=reference", "--fail-fast"
    )
    assert (found, words in printed, "Traceback" in printed) == (status, True, False), printed


def test_json_is_all_that_stdout_gets(capfd, tmp_path, monkeypatch):
    def check(*arguments):
        status = main(["check", *arguments, "--json"])
        document = json.loads(capfd.readouterr().out, parse_constant=pytest.fail)
        assert document["exit_status"] == status
        return status, document

    monkeypatch.chdir(tmp_path)
    path = write(
        "sums.py", ROW_SUM, "return sum(", "return print(1) or (np.nan, 2)[block > 128] * sum("
    )
    status, document = check(path, "--law=reference", "--law=strides", "--quick")
    assert (status, [row["status"] for row in document["rows"]]) == (1, ["fail", "skip"] * 2)
    first, second = document["failures"]
    assert ("holds nan" in first["trace"][0], "differs" in first["cause"]) == (True, True)
    assert [Path(each).suffix for each in second["files"] if Path(each).exists()] == [".py", ".png"]
    assert "in strides: the kernel takes only dense inputs" in document["not_checked"][0]
    status, document = check(path, "--law=absent")
    assert (status, document["rows"], "no law is" in document["errors"][0]) == (2, [], True)


def test_bench_times_each_parameter_beside_the_reference(cli):
    options = "--size=N=300", "--budget=0.01", "--out=run"
    keeping = "block, kept={}):\n        x = kept.setdefault(0, x.copy()) if block > 128 else x\n"
    stale = "*, block):\n", f"*, {keeping}"
    assert cli("bench", write("sums.py", ROW_SUM, *stale), *options)[0] == 1
    rows = {row.backend: row for row in read_bench(Path("run"))}
    assert {name: row.status for name, row in rows.items()} == {
        "total(block=128)": "pass",
        "total(block=512)": "fail",
        "reference (eager)": "pass",
    }
    ours = rows["total(block=128)"]
    assert (ours.sizes, ours.shape) == ("M=50 N=300", "50x300")
    assert ours.speedup == pytest.approx(
        rows["reference (eager)"].median_s / ours.median_s, rel=1e-3
    )
    assert cli("compare", "run", "run")[0] == 0
    status, printed = cli("bench", "sums.py", "--size=K=3")
    assert (status, "has M, N" in printed) == (2, True)


@pytest.mark.parametrize("place", [0, -1])
def test_the_error_of_a_benchmark_is_that_of_the_whole_result(monkeypatch, place):
    """An element at one end comes closest to its bound, and another has the largest error."""
    monkeypatch.setattr(declaration, "DECLARED", [])
    x = np.ones(3 * 2**16, "float32")
    x[2**16], x[place] = 1024, 2**-10

    def nudged(x):
        y = x.copy()
        y[2**16] *= 1 + 2**-22
        y[place] *= 1 + 2**-20
        return y

    inputs = {"x": Input("N", make=lambda random, N: x[:N])}
    kernel(reference=np.positive, inputs=inputs, sizes={"N": len(x)}, arrays="numpy")(nudged)
    (declared,) = declaration.DECLARED
    call = TimedKernel(declared, "", "cpu", *outline(declared, "cpu"))
    assert call.judge(call())[:3] == ("pass", "", 2**-22)


def test_a_user_s_own_suite(python, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    suite = "\n    import rotadj_harness\n    test = rotadj_harness.law_tests(total)"
    write("test_mine.py", ROW_SUM + suite, "x[:, n : n + block]", "abs(x[:, n : n + block])")
    printed = python("import pytest; exit(pytest.main(['-q', '-k', 'values or races']))", status=1)
    assert "2 failed, 2 passed" in printed


@pytest.mark.parametrize(
    ("edits", "words"),
    [
        pytest.param((), "launches no kernel of its own", marks=pytest.mark.slow),
        (("x.relu()", "x"), "signed values"),
        pytest.param(
            ("x.relu()", "x.relu().reshape(8, 64)"), "Fails sizes", marks=pytest.mark.slow
        ),
    ],
)
def test_a_kernelbench_answer(cli, edits, words):
    found, printed = cli("check", answer(*edits), *SMALL, "--fail-fast")
    assert (found, words in printed) == (1, True), printed
    assert re.search("reference +pass", printed)


@pytest.fixture
def task(tmp_path):
    def load(forward, own=None, *edits, **sizes):
        text = textwrap.dedent(TASK).replace("self.linear(x.relu()) * gain", forward)
        (path := tmp_path / "task.py").write_text(text.replace("2**20, 10", "8, 10**4"))
        for old, new in [(forward, own or forward), *edits]:
            text = text.replace(old, new)
        exec(text, names := {})
        return Task(path, names["Model"], "answer", sizes)

    return load


def failure_of(kernel, law):
    trial = AnswerTrial(kernel)
    outcome = trial.attempt(Step(law, "", "float32"), 0, Scope(quick=True))
    assert outcome.examples
    return outcome.problem and trial.failure(law, outcome.case, outcome.problem).detail


def test_a_task_is_shrunk_by_its_weights_too(task):
    kernel = task("self.linear(x)")
    (case,) = TaskCases(kernel).typical()
    assert (kernel.varied, list(case.sizes)) == (
        ["batch_size", "features"],
        ["batch_size", "classes", "features"],
    )
    assert case.sizes["classes"] * case.sizes["features"] < 2**18


def test_a_size_that_saves_next_to_nothing_is_left_as_it_is(monkeypatch):
    monkeypatch.setattr(declaration, "DECLARED", [])
    kernel(reference=abs, inputs={"x": "M 9999", "y": "N"}, sizes={"M": (1, 8), "N": (1, 64)})(abs)
    assert declaration.DECLARED[0].fitted({"M": 8, "N": 64}, 100) == {"M": 1, "N": 64}


def test_a_reference_that_casts_judges_in_that_precision(task):
    cast, sizes = "self.linear.to(torch.bfloat16)(x.bfloat16())", {"features": 32, "classes": 8}
    assert failure_of(task(cast, **sizes), "reference") is None
    assert "differs" in failure_of(task(cast, f"1.3 * {cast}", **sizes), "reference")


def test_a_reference_s_new_tensors_are_widened_with_no_change_of_torch_s_default(task):
    kernel = task("x @ torch.ones(x.shape[1], 2), torch.get_default_dtype()")
    (case,) = TaskCases(kernel).typical()
    y, default = kernel.reference(case, 64)(torch.ones(1, 4, dtype=torch.float64))
    assert (y.dtype, default) == (torch.float64, torch.float32)


def test_a_task_knows_its_results_shapes_at_its_own_sizes(task):
    kernel = task("self.linear(x), x.sum()")
    assert kernel.result_shapes(kernel.greatest) == [(8, 10**4), ()]


def test_a_failure_says_whether_it_shows_at_the_task_s_sizes_and_if_the_weights_differ(task):
    plain, sizes = "self.linear(x)", {"features": 32, "classes": 8}
    message = failure_of(task(plain, f"{plain} * (len(x) == 8)", **sizes), "sizes")
    assert ("only at other sizes" in message, "weights" in message) == (True, False)
    late = "self.linear = ", "torch.rand(999); self.linear = "
    message = failure_of(task(plain, plain, late, **sizes), "reference")
    assert "the two models' weights differ, in linear.weight" in message
    assert "it shows at the task's own sizes" in message


@pytest.mark.parametrize(
    ("own", "laws"),
    [
        ("nn.functional.dropout(self.linear(x).T, 0.2, self.training).T", []),
        ("self.linear(x)", ["dropout"]),
        ("nn.functional.dropout(1.01 * self.linear(x), 0.2, self.training)", ["reference"]),
    ],
)
def test_a_task_with_dropout_is_compared_in_eval_mode_and_must_vary_in_training(task, own, laws):
    forward = "nn.functional.dropout(self.linear(x), 0.2, self.training)"
    kernel = task(forward, own, features=32, classes=8)
    assert [law for law in ("dropout", "reference") if failure_of(kernel, law)] == laws


def test_a_task_that_cannot_be_made_small_gets_few_laws_unless_they_are_named(task, monkeypatch):
    monkeypatch.setattr("rotadj_harness._answers.trial.MOST", 8)
    trial = AnswerTrial(task("self.linear(x)", features=32, classes=8))

    def tried(law, *named):
        search = trial.attempt(Step(law, "", "float32"), 0, Scope(laws=named))
        return search.examples, "cannot be made small" in (search.skipped or "")

    assert [tried("values"), tried("memory")] == [(1, True), (0, True)]
    assert tried("memory", "memory") == (1, False)


def test_an_answer_may_rely_on_the_zeros_that_its_task_draws(tmp_path):
    text = textwrap.dedent(TASK).replace("*shape)", "*shape).tril()").replace("2**20", "64")
    (path := tmp_path / "task.py").write_text(text)
    for own, fails in ("x.tril().relu()", False), ("x.tril()", True):
        exec(text.replace("x.relu()", own), names := {})
        kernel = Task(path, names["Model"], "answer", {"features": 64})
        assert bool(failure_of(kernel, "values")) == fails


def test_an_answer_sees_its_task_s_globals(cli):
    edits = "batch_size, classes = 2**20, 10", "", "x.relu()", "x.relu().view(batch_size, -1)"
    edits += "class ModelNew(", "class Model("
    status, printed = cli("check", answer(*edits), *SMALL, "--quick", "--law=sizes")
    assert status == 0, printed


@pytest.mark.slow
def test_an_answer_whose_extension_does_not_compile(cli):
    path = answer("batch_size, classes =", f"{EXTENSION}batch_size, classes =")
    status, printed = cli("check", path, *SMALL)
    assert (status, '"absent" is undefined' in printed) == (1, True), printed


@pytest.mark.slow
def test_an_answer_that_was_not_tried_at_its_task_s_sizes_does_not_pass(cli):
    laws = "--law=reference", "--law=launch", "--quick", "--no-emulation"
    status, printed = cli("check", answer(), "--against=task.py", *laws)
    assert (status, "left out the task's own sizes, batch_size=1048576" in printed) == (2, True)
    assert "tried by value up to batch_size=256 features=512" in printed
    status, printed = cli("check", "answer.py", "--against=task.py", "--size=rows=3")
    assert (status, "has batch_size, classes, features" in printed) == (2, True)


@pytest.mark.slow
def test_a_kernelbench_answer_is_timed_beside_eager_and_compiled_torch(cli):
    assert cli("bench", answer(), *SMALL, "--budget=0.01", "--out=run")[0] == 0
    timed = [row.backend for row in read_bench(Path("run")) if row.median_s]
    assert timed[:2] == ["answer", "reference (eager)"]
    assert read_bench(Path("run"))[2].backend == "reference (torch.compile)"


@emulated
@pytest.mark.slow
@pytest.mark.parametrize("options", [["--quick"], pytest.param([], marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize(
    "name", ["softmax", "rms_norm", "scatter_add", "causal_attention", "segment_sums"]
)
def test_an_example_passes(cli, name, options):
    dtypes = ["--dtype=bfloat16"] * (name == "softmax")  # The others are in single precision.
    status, printed = cli("check", EXAMPLES / f"{name}.py", "--out=run", *dtypes, *options)
    assert (status, "Not checked" in printed) == (0, False), printed


def test_the_sizes_go_where_kernels_break(monkeypatch):
    monkeypatch.setattr(declaration, "DECLARED", [])
    declare = kernel(reference=abs, inputs={"x": Input("M N 3")}, sizes={"M": 4, "N": (2, 1030)})
    assert declare(abs) is abs
    tried = {tuple(case.sizes.values()) for case in Cases(declaration.DECLARED[0]).sizes()}
    assert tried >= {
        (4, n) for n in (2, 3, 37, 96, 127, 128, 129, 640, 768, 1023, 1024, 1025, 1030)
    }
    assert all(m == 4 and 2 <= n <= 1030 for m, n in tried)


@pytest.mark.parametrize("kind", values.KINDS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "int32"])
@pytest.mark.parametrize("bounds", [(0, 1), (0.1, 3), (2, None), (None, -1)])
def test_values_keep_to_their_bounds(kind, dtype, bounds):
    numbers = values.drawn("x", kind, (2000,), dtype, np.random.default_rng(0), bounds).numbers
    low, high = bounds
    assert low is None or numbers.astype(float).min() >= low
    assert high is None or numbers.max() < high


def test_bfloat16_is_rounded_as_torch_rounds_it(noise):
    numbers = np.concatenate([noise(999), [1 + 2**-8, 1 + 3 * 2**-8]]).astype("float32")
    value = Value.of("x", numbers, "bfloat16")
    expected = torch.from_numpy(numbers).bfloat16()
    assert torch.equal(value.typed(torch.from_numpy(value.stored)), expected)
    assert np.array_equal(Value.fetched("x", expected).numbers, value.numbers)


SEVERAL = """
    import time
    from rotadj_harness import kernel

    def declare(reference, axes="N", sizes=(1, 300), **options):
        options |= {"inputs": {"x": axes}, "sizes": {"N": sizes}, "arrays": "numpy"}
        return kernel(reference=reference, **options)
"""


def test_each_row_gives_its_own_reason_and_the_rest_goes_on(cli):
    kernels = """
    @declare(abs, "K")
    def misspelt(x): return x

    @declare(lambda x: x[[999]])
    def refused(x): return x

    @declare(lambda x: time.sleep(100))
    def unanswered(x): return x

    @declare(abs, sizes=2**19)
    def large(x): return x

    @declare(lambda x: x + 0 * (abs(x).max() - 50) ** 0.5)
    def seldom(x): return x + 0

    @declare(abs)
    def right(x): return abs(x)
    """
    options = "--quick", "--law=values", "--timeout=0.5", "--out=run"
    status, printed = cli("check", write("several.py", SEVERAL + kernels), *options)
    rows = {row.backend: f"{row.status} {row.detail}" for row in read_table(Path("run"), CheckRow)}
    expected = {
        "refused": "skip it cannot be judged: the reference of refused raised IndexError",
        "unanswered": "timeout the reference did not return within 0.5 s",
        "large": "skip --quick leaves out all its cases",
        "seldom": "pass too little was judged: only 3 of 12 cases",
        "right": "pass ",
        "misspelt": "skip ",
    }
    assert {name: row[: len(expected[name])] for name, row in rows.items()} == expected
    assert (status, "unknown size 'K'" in rows["misspelt"]) == (1, True)
    assert "Not checked for seldom, in values: too little" in printed


def test_a_fault_that_spoils_the_process_is_shrunk_in_new_ones(cli):
    kernels = """
    from rotadj.extend import KINDS

    @declare(abs, dtypes=("float32", "float64"))
    def sticky(x):
        if len(x) > 200 and x.dtype == "float32":
            KINDS["numpy"].adopt = None
            raise RuntimeError("an illegal address")
        return abs(x)
    """
    assert cli("check", write("mine.py", SEVERAL + kernels), "--law=sizes", "--out=run")[0] == 1
    single, double = read_table(Path("run"), CheckRow)
    assert (single.status, double.status) == ("crash", "pass")
    assert 200 < int(re.search(r"an illegal address, on N=(\d+)", single.detail)[1]) < 255


def test_each_failure_keeps_its_own_files(cli):
    kernels = """
    @declare(lambda x, op: x, options={"op": ("+", "*", "a", "A", 130 * "a", 131 * "a")})
    def wrong(x, op): return x + 1
    """
    path = write("mine.py", SEVERAL + kernels)
    assert cli("check", path, "--law=memory", "--quick", "--out=run")[0] == 1
    assert len({file.name.lower() for file in Path("run/failures").iterdir()}) == 2 * 6


def test_a_case_that_is_too_large_is_never_drawn(cli):
    kernels = """
    @declare(abs, sizes=2**39, dtypes=("float16",))
    def right(x): return abs(x)
    """
    status, printed = cli("check", write("mine.py", SEVERAL + kernels), "--law=rounding")
    assert (status, "left out N=549755813888" in printed) == (2, True), printed
