"""Wrong kernels that a loose bound would pass, and right ones that a tight one would fail."""

from contextlib import nullcontext
from itertools import combinations, product

import numpy as np
import pytest
import torch

from rotadj_harness import Input, kernel
from rotadj_harness._answers.models import redraw
from rotadj_harness._core.comparisons import Violation, require_all
from rotadj_harness._core.trial import Scope, Step
from rotadj_harness._kernels import declaration
from rotadj_harness._kernels.cases import Cases, covering
from rotadj_harness._kernels.kernel import KernelCase
from rotadj_harness._kernels.planted.families import softmax_backward, softmax_with
from rotadj_harness._kernels.trial import KernelTrial

ROWS = {"inputs": {"x": "M N"}, "sizes": {"M": (1, 16), "N": (1, 64)}}
SQUARE = {"inputs": {"x": "N N"}, "sizes": {"N": (2, 40)}}
HALF = {"dtypes": ("bfloat16",)}
COLUMNS = {"inputs": {"x": "1024 N"}, "sizes": {"N": (1, 32)}, **HALF}
LARGE = {"inputs": {"x": "N"}, "sizes": {"N": 20_000}}
LABELS = {"inputs": {"x": Input("9", dtype="int64", low=17 * 10**17, high=18 * 10**17)}}
IN_EIGHTHS = {"inputs": {"x": Input("M N", dtype=torch.float8_e4m3fn)}, "sizes": ROWS["sizes"]}


def causal(fill, gain=1.0):
    return lambda x: (gain * x).masked_fill(torch.ones_like(x, dtype=bool).triu(1), fill)


def lowest(x):
    return causal(torch.finfo(x.dtype).min)(x)


def argmax(x):
    return x.argmax(-1)


def on_ties(choose):
    def first_or_chosen(x):
        is_top = x == x.amax(-1, keepdim=True)
        return torch.where(is_top.sum(-1) > 1, choose(is_top), x.argmax(-1))

    return first_or_chosen


def any_of(is_top):
    return (is_top * (1 + torch.arange(is_top.shape[1]) * 37 % 64)).argmax(-1)


def steps(x):
    return (x >= 0).to(x.dtype)


def quantised(x, multiplies=False):
    scale = x.abs().amax(-1, keepdim=True) / 32767 + 1e-12
    return (x * (1 / scale) if multiplies else x / scale).round()


def cut(x, bits):
    return (x.view(torch.int32) & -(2**bits)).view(torch.float32)


def truncated(x):
    return cut(x.float() * 1.3, 16).to(x.dtype)


def in_a_tree(x, levels=4):
    for _ in range(levels):
        x = x[0::2] + x[1::2]
    return x.float().sum(0).to(x.dtype)


def by_blocks(floor):
    def round_trip(x):
        scale = x.abs().amax(-1, keepdim=True).clamp(min=floor)
        return x / scale * scale

    return round_trip


def cached_if_large(x, kept={}):  # noqa: B006
    key = len(x) > 10_000 and x[::512].numpy().tobytes()
    return kept.setdefault(key, 2 * x).clone() if key else 2 * x


def to_e4m3(x):
    return x.clamp(-448, 448).to(torch.float8_e4m3fn)


def adding(x, total):
    total += x.sum(0)


def spoiling(x, total):
    total += x.mul_(2).sum(0) / 2


def wrapping_rows(x):
    offsets = (torch.arange(len(x)) * x.stride(0)).int()
    return 2 * x * (offsets >= 0)[:, None]


def hiding(mark):
    return lambda x, mask: x.masked_fill(mask == mark, -1e4)


def top_two(x):
    return x.sort(dim=-1, descending=True, stable=True).indices[:, :2]


def top_two_by_value(x):
    return (x[:, None] == x.topk(2).values[..., None]).int().argmax(-1)


def row_max(x):
    return x.amax(-1)


def any_top(x):
    return x.gather(1, on_ties(any_of)(x)[:, None])[:, 0]


def greedy_max(x):
    return row_max(x).detach() + ((x - x.detach()) * (x == row_max(x)[:, None])).sum(-1)


def greedy_maximum(a, b):
    return a.maximum(b).detach() + (a - a.detach()) * (a >= b) + (b - b.detach()) * (b >= a)


def logsumexp(x):
    return x.logsumexp(-1)


def unguarded(x):
    return (x - row_max(x)[:, None]).exp().sum(-1).log() + row_max(x)


def in_half(x):
    return (x * x).float().sum(-1)


def in_single(x):
    return x.to(torch.promote_types(x.dtype, torch.float32)).square().sum(-1)


def faulty_if(condition):
    return lambda a, b: a + b + condition(a, b)


def strided_second(a, b):
    return a.is_contiguous() and b.stride(1) > 1


def offset_second(a, b):
    return a.data_ptr() % 16 == 0 and b.data_ptr() % 8 == 4


def rare_pair(a, b):
    return a.max() < -100 and b.min() > 200


def whole_rounds(x):
    width = x.shape[1]
    return x[:, : width // 512 * 512 if width % 32 == 0 and width > 512 else None].sum(-1)


def faulty_at_the_end(x):
    y = -x
    y[1200:, 1799:] = 0
    return y


def as_if_dense(x):
    return x.as_strided(x.shape, (x.shape[1], 1))


def in_a_workspace(x, kept={}):  # noqa: B006
    return kept.setdefault(x.shape, torch.empty(x.shape)).copy_(x)


def squaring(keep=torch.clone, reuses=False):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.kept = keep(x)
            return x * x

        @staticmethod
        def backward(ctx, dy):
            return (dy.contiguous() if reuses else dy.clone()).mul_(2 * ctx.kept)

    return Square.apply


BACKWARD = {"gradients": ("x",)}
PAIRS = ROWS | {"sizes": {"M": (1, 16), "N": (2, 64)}}
LONG = ROWS | {"sizes": {"M": 1, "N": (1, 4096)}}
GREAT = ROWS | {"sizes": {"M": (1, 1201), "N": (1, 1800)}}
TWO = ROWS | {"inputs": {"a": "M N", "b": "M N"}, "accepts": ("strides",)}
BOTH = {"inputs": {"a": "4", "b": "4"}, "gradients": ("a", "b")}
BIASED = ROWS | {"inputs": {"x": "M N", "b": Input("N", dtype="bfloat16")}}
MASKED = ROWS | {"inputs": {"x": "M N", "m": Input("N", make=lambda rng, M, N: np.arange(N) % 2.0)}}
IN_PLACE = {"inputs": {"x": "M N", "total": "N"}, "sizes": ROWS["sizes"], "mutates": ("total",)}
STRIDED = {**ROWS, "accepts": ("strides",)}
WRONG = {
    # The kernel, its reference, its declaration, the law that it fails, and words of the message.
    "zeros beside a fill": (causal(-1e9, 0), causal(-1e9), SQUARE, "reference", "but holds 0;"),
    "a gain beside a fill": (causal(-1e9, 1.2), causal(-1e9), SQUARE | HALF, "reference", ""),
    "no mask": (torch.clone, causal(-torch.inf), SQUARE, "reference", ""),
    "a finite mask": (causal(-1e30), causal(-torch.inf), SQUARE, "reference", ""),
    "a gain beside infinity": (causal(-torch.inf, 1.001), causal(-torch.inf), SQUARE, "sizes", ""),
    "-1 on ties": (on_ties(lambda top: -1), argmax, ROWS, "values", ""),
    "0 on ties": (on_ties(lambda top: 0), argmax, ROWS, "values", ""),
    "the length on ties": (on_ties(lambda top: top.shape[1]), argmax, ROWS, "values", ""),
    "5 at a step": (lambda x: torch.where(x == 0, 5, steps(x)), steps, ROWS, "values", ""),
    "the wrong side of an exact zero": (lambda x: (x > 0).float(), steps, ROWS, "values", ""),
    "a mask of zeros ignored": (lambda x, m: x + 0, hiding(0), MASKED, "reference", ""),
    "a mask of ones ignored": (lambda x, m: x + 0, hiding(1), MASKED, "reference", ""),
    "one index twice": (top_two_by_value, top_two, PAIRS, "values", "repeats an index"),
    "all ties get the gradient": (
        greedy_max,
        row_max,
        {"inputs": {"x": "4 2"}} | BACKWARD,
        "gradient",
        "breaks a tie",
    ),
    "both get the gradient": (greedy_maximum, torch.maximum, BOTH, "gradient", "its sum with"),
    "NaN after -inf": (unguarded, logsumexp, ROWS, "values", "declare Input(low=)"),
    "a gain beside bfloat16": (lambda x, b: 1.01 * x + b, torch.add, BIASED, "reference", ""),
    "products in half": (in_half, in_single, ROWS | {"dtypes": ("float16",)}, "reference", ""),
    "a layout of one input": (faulty_if(strided_second), torch.add, TWO, "strides", "b laid out"),
    "an offset of one input": (faulty_if(offset_second), torch.add, TWO, "alignment", "b 1 past"),
    "a pair of choices": (faulty_if(rare_pair), torch.add, TWO, "combinations", "values in a"),
    "a part round": (whole_rounds, lambda x: x.sum(-1), LONG, "sizes", ""),
    "only at the greatest": (faulty_at_the_end, torch.neg, GREAT, "reference", "at (1200, 1799)"),
    "a saved input's strides": (
        squaring(as_if_dense),
        torch.square,
        STRIDED | BACKWARD,
        "gradient",
        "x laid out",
    ),
    "a shared workspace": (
        squaring(in_a_workspace),
        torch.square,
        ROWS | BACKWARD,
        "gradient",
        "share state",
    ),
    "the upstream written": (
        squaring(reuses=True),
        torch.square,
        ROWS | BACKWARD,
        "gradient",
        "changes its upstream",
    ),
    "through a double": (lambda x: x.double().long(), torch.clone, LABELS, "reference", ""),
    "a wider dtype": (lambda x: x.double(), torch.clone, ROWS, "reference", 'returns=("float64",)'),
    "a block of zeros": (by_blocks(0), torch.clone, ROWS, "values", "but holds nan"),
    "truncation": (truncated, lambda x: x * 1.3, ROWS | HALF, "rounding", "towards zero"),
    "partial sums": (in_a_tree, lambda x: x.sum(0), COLUMNS, "rounding", "partial results"),
    "a cache": (cached_if_large, lambda x: 2 * x, LARGE, "reference", "from a cache"),
    "half inside": (lambda x: x.half().float(), torch.clone, ROWS, "reference", "too low a prec"),
    "a wrapping offset": (wrapping_rows, lambda x: 2 * x, STRIDED, "strides", "wraps in 32 bits"),
    "no update": (lambda x, total: None, adding, IN_PLACE, "reference", "input total differs"),
    "another input written": (spoiling, adding, IN_PLACE, "reference", "changes its input x"),
    "a gain on float8": (lambda x: 1.01 * x.float(), lambda x: x.float(), IN_EIGHTHS, "values", ""),
    "truncation into float8": (lambda x: to_e4m3(cut(x, 20)), to_e4m3, ROWS, "rounding", "biased"),
}
RIGHT = {
    "the lowest number as a fill": (lowest, lowest, SQUARE | HALF),
    "an infinite fill": (causal(-torch.inf), causal(-torch.inf), SQUARE),
    "any of the ties": (on_ties(any_of), argmax, ROWS),
    "either side of a step": (lambda x: (x / 3 * 3 > 1).float(), lambda x: steps(x - 1), ROWS),
    "top two, the last first": (lambda x: x.shape[1] - 1 - top_two(x.flip(-1)), top_two, PAIRS),
    "one of the ties gets the gradient": (any_top, row_max, ROWS | BACKWARD),
    "either side of a kink": (lambda x: torch.where(x >= 0, x, 0), torch.relu, ROWS | BACKWARD),
    "no -inf above a low": (unguarded, logsumexp, ROWS | {"inputs": {"x": Input("M N", low=-1e4)}}),
    "a quantiser": (lambda x: quantised(x, True).short(), lambda x: quantised(x).short(), ROWS),
    "a quantiser to floats": (lambda x: quantised(x, True), quantised, ROWS),
    "a declared dtype": (lambda x: x.double(), torch.clone, ROWS | {"returns": ("float64",)}),
    "a floor for the scale": (by_blocks(1e-30), torch.clone, ROWS),
    "sums rounded once": (lambda x: in_a_tree(x, 1), lambda x: x.sum(0), COLUMNS),
    "declared truncation": (truncated, lambda x: x * 1.3, ROWS | HALF | {"precision": "bfloat16"}),
    "in place": (adding, adding, IN_PLACE | {"gradients": ("x", "total")}),
    "into float8": (lambda x: to_e4m3(x / 3 * 3), to_e4m3, ROWS),
}


@pytest.fixture
def declare(monkeypatch):
    monkeypatch.setattr(declaration, "DECLARED", [])

    def declared(function, reference, options):
        kernel(reference=reference, **options)(function)
        return declaration.DECLARED

    return declared


def seeds(count):
    return [0, *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(1, count))]


def complaint(trial, law, seed):
    outcome = trial.attempt(Step(law, "", trial.kernel.dtypes[0]), seed, Scope())
    return outcome.problem and trial.failure(law, outcome.case, outcome.problem).detail


@pytest.mark.parametrize("seed", seeds(5))
@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_kernel_fails(declare, name, seed):
    *given, law, words = WRONG[name]
    message = complaint(KernelTrial(declare(*given)[0]), law, seed)
    assert message
    assert words in message


@pytest.mark.parametrize("seed", seeds(20))
@pytest.mark.parametrize("name", RIGHT)
def test_a_right_kernel_passes(declare, name, seed):
    trial = KernelTrial(declare(*RIGHT[name])[0])
    for step in trial.steps(Scope(laws=["values", "rounding", "gradient"])):
        outcome = trial.attempt(step, seed, Scope(quick=not seed))
        assert outcome.problem is None, (step, outcome.case)
        assert outcome.examples > outcome.discarded or step.law != "values"


@pytest.mark.parametrize(
    ("function", "reference"),
    [
        (lambda x: x.var(-1, correction=0), lambda x: x.var(-1)),
        (lambda x: x[:, :-1].abs().sum(-1), lambda x: x.abs().sum(-1)),
    ],
)
def test_a_slightly_wrong_formula_is_not_blamed_on_precision(declare, function, reference):
    (declared,) = declare(function, reference, ROWS | {"sizes": {"M": (1, 4), "N": (900, 999)}})
    message = complaint(KernelTrial(declared), "reference", 0)
    assert ("differs" in message, "precision" in message) == (True, False)


def test_sizes_keep_to_their_steps_choices_and_expressions(declare):
    def ends(rng, B, D):
        return np.sort(rng.integers(0, D, B + 1)).astype("int32")

    options = {
        "inputs": {"x": "B 2*D+1", "ends": Input("B+1", make=ends)},
        "sizes": {"B": range(2, 65, 2), "D": {48, 32, 80}},
        "options": {"mean": (False, True)},
        "parameters": {"block": (8,)},
    }
    first, second = declare(lambda **given: given, lambda **given: given, options)
    assert (second.name, second.family) == ("<lambda>(mean=True, block=8)", "<lambda>(mean=True)")
    assert first.function(None, "cpu")() == {"mean": False, "block": 8}
    assert second.reference(None, 64)() == {"mean": True}
    cases = [*Cases(first).sizes(), *Cases(first).resized(), *Cases(first).values()]
    cases += [smaller for case in cases for smaller in case.simpler()]
    assert {case.sizes["D"] for case in cases} == {32, 48, 80}
    assert {2, 30, 32, 34, 64} <= {case.sizes["B"] for case in cases} <= set(range(2, 65, 2))
    x, made = first.draw(cases[0].but(sizes={"B": 6, "D": 32}))
    assert (x.numbers.shape, made.numbers.shape, made.dtype) == ((6, 65), (7,), "int32")
    assert (np.diff(made.numbers) >= 0).all()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"inputs": {"x": "M N/2"}}, "no expression"),
        ({"inputs": {"x": "M 2*K"}}, "unknown size 'K'"),
        ({"sizes": {"M": set(), "N": 1}}, "size 'M'"),
        ({"mutates": ("y",)}, "mutates has 'y'"),
        ({"options": {"a": (1,)}, "parameters": {"a": (1,)}}, "in both"),
        (IN_EIGHTHS | {"arrays": "numpy"}, 'needs arrays="torch"'),
    ],
)
def test_a_wrong_declaration_raises(change, words):
    with pytest.raises(ValueError, match=words):
        kernel(reference=abs, **ROWS | change)


def test_two_models_get_the_same_new_weights_whatever_they_call_them():
    def built():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)).eval()

    task, x = built(), torch.randn(3, 4)
    answer = torch.nn.Sequential(torch.nn.Identity(), *built()).eval()
    redraw(answer, built())
    redraw(task, task)
    assert torch.equal(answer(x), task(x))
    for name in ("weight", "bias", "running_mean", "running_var"):
        assert not torch.equal(getattr(task[1], name), getattr(built()[1], name))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("function", "gradients"),
    [
        (lambda x, gain: (x.double() * gain).square().mean().to(x.dtype), ("x", "gain")),
        (lambda x, gain: (x.double() * gain).argmax(), ()),
        (lambda x, gain: x.max() > gain, ()),
    ],
    ids=["loss", "index", "truth"],
)
def test_a_result_and_an_input_with_no_axes(declare, function, gradients, dtype):
    options = {"inputs": {"x": "N", "gain": ""}, "sizes": {"N": (2, 40)}, "dtypes": (dtype,)}
    trial = KernelTrial(declare(function, function, options | {"gradients": gradients})[-1])
    for step in trial.steps(Scope()):
        assert trial.attempt(step, 0, Scope(quick=True)).problem is None, step
    wrong = declare(lambda x, gain: function(-2 * x, gain), function, options)[-1]
    assert "differs from the reference" in complaint(KernelTrial(wrong), "values", 0)


def test_a_steady_nan_is_no_race(declare):
    trial = KernelTrial(declare(lambda x: x * np.nan, lambda x: x, ROWS)[0])
    laws = "reference", "races", "replay", "threads", "alignment"
    assert [law for law in laws if complaint(trial, law, 0)] == ["reference"]


def test_a_failure_shows_a_short_input_that_the_user_made(declare):
    options = {"inputs": {"ends": Input("N", make=lambda rng, N: np.arange(N))}, "sizes": {"N": 3}}
    trial = KernelTrial(declare(lambda ends: ends + 1, lambda ends: ends, options)[0])
    assert "ends=[0, 1, 2]" in complaint(trial, "reference", 0)


@pytest.mark.parametrize("seed", range(3))
def test_few_rows_cover_every_pair(seed):
    random, forms = np.random.default_rng(seed), {name: range(4) for name in "abcd"}
    factors, bases = forms | {"x": range(12), "y": range(12)}, covering(forms, random)
    rows = covering(factors, random, bases)
    for one, other in combinations(factors, 2):
        found = {(row[one], row[other]) for row in rows}
        assert found == set(product(factors[one], factors[other]))
    assert all({name: row[name] for name in forms} in bases for row in rows)
    assert (len(bases) <= 24, len(rows) <= 160) == (True, True)


def test_cases_are_drawn_while_they_reach_new_lines_of_the_launcher(declare):
    def drawn(branches):
        tests = "".join(
            f"    if len(x) % {branches} == {n}:\n        pass\n" for n in range(branches)
        )
        exec(compile(f"def f(x):\n{tests}    return -x", "launcher.py", "exec"), names := {})
        options = {"inputs": {"x": "N"}, "sizes": {"N": (1, 999)}}
        trial = KernelTrial(declare(names["f"], torch.neg, options)[-1])
        return trial.attempt(Step("combinations", "", "float32"), 0, Scope()).examples

    assert drawn(30) > drawn(1) + 10


def test_the_bound_allows_for_a_tensor_core_s_truncation(declare):
    def truncating(a, b):
        total = torch.zeros(len(a), dtype=torch.float64)
        for terms in (a.double() * b).split(8, -1):  # As an A100 sums.
            unit = 2 ** (total.abs().maximum(terms.abs().amax(-1)).log2().floor() - 24)[:, None]
            total = ((torch.cat([terms, total[:, None]], -1) / unit).trunc() * unit).sum(-1)
            total = (
                total.where(total.float().abs() <= total.abs(), total * (1 - 2**-24))
                .float()
                .double()
            )
        return total.float()

    options = {"inputs": {"a": "4 8192", "b": "8192"}, "dtypes": ("float16",)}
    (declared,) = declare(truncating, lambda a, b: (a.double() @ b.double()).float(), options)
    for kind in ("signed", "positive"):
        require_all(KernelTrial(declared).claims("values", KernelCase({}, "float16", kind)))


def test_a_gradient_that_cancels_to_zero_may_keep_the_rounding_of_its_terms(declare):
    """Under one upstream value for all, softmax has no gradient, if its rows sum to just 1."""

    def softmax(x):
        return softmax_with(x, lambda y, dy: softmax_backward(y * (1 + 2**-22), dy))

    trial = KernelTrial(declare(softmax, lambda x: x.softmax(-1), ROWS | {"gradients": ("x",)})[0])
    layouts = {"upstream gradient of the output": "expanded"}
    for seed in range(8):
        case = KernelCase({"M": 3, "N": 5}, kinds={"x": "large"}, layouts=layouts, seed=seed)
        assert require_all(trial.claims("gradient", case)).excess <= 1


def test_a_wrong_element_among_nearly_equal_ones_is_not_put_down_to_precision(declare):
    (wrong,) = declare(lambda x: x.roll(1, -1), torch.clone, ROWS)
    trial, case = KernelTrial(wrong), KernelCase({"M": 2, "N": 50}, values="offset")
    with pytest.raises(Violation) as failure:
        require_all(trial.claims("values", case))
    assert "precision" not in trial.failure("values", case, failure.value).detail


@pytest.mark.parametrize(("off", "is_right"), [(2**-23, True), (-(2**-23), True), (2**-17, False)])
def test_the_largest_of_a_softmax_may_keep_the_rounding_of_what_was_saved(declare, off, is_right):
    """Its terms cancel, no other element is like it, and torch's is exact where it saturates."""

    def softmax(x):
        return softmax_with(x, lambda y, dy: softmax_backward(y * (1 + off), dy))

    trial = KernelTrial(declare(softmax, lambda x: x.softmax(-1), ROWS | {"gradients": ("x",)})[0])
    kinds = {"x": "spread", "upstream gradient of the output": "far negative"}
    for seed in *range(4), 19, 92:  # In the last two, a row saturates.
        case = KernelCase({"M": 9, "N": 128}, kinds=kinds, seed=seed)
        with nullcontext() if is_right else pytest.raises(Violation):
            assert require_all(trial.claims("gradient", case)).excess <= 1
