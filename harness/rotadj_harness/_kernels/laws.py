"""The laws that hold for any kernel. Each has its claims, its cases and its reason to skip."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

import rotadj_emulator
from rotadj_emulator import profiling
from rotadj_harness._core import laws
from rotadj_harness._core.comparisons import Claims, NoAnswer
from rotadj_harness._core.guards import Caller, sanitized
from rotadj_harness._core.search import spread
from rotadj_harness._core.trial import Law, Skipped, unless_on_a_gpu
from rotadj_harness._kernels import values
from rotadj_harness._kernels.backward import Backward
from rotadj_harness._kernels.cases import MOST
from rotadj_harness._kernels.greatest import LAUNCH, launches, trial_launch, up_to_the_greatest
from rotadj_harness._kernels.kernel import KernelCase
from rotadj_harness._kernels.problems import Forward
from rotadj_harness._kernels.rounding import has_a_narrow_result, rounding
from rotadj_harness._kernels.run import NOT_QUICK, LawRun, hunt, with_infinities
from rotadj_harness._kernels.screening import is_small, judged

EDITS, MOST_EDITED, MOST_EXTRA_CASES, POISONED_BLOCKS = 4, 3, 24, 4
EQUAL_CALLS, REPEATS, THREADS, ROUNDS = 40, 10, 3, 3


@dataclass(frozen=True)
class KernelLaw(Law):
    """A law whose statement takes a problem, and whose cases take a `LawRun`."""

    problem: type[Forward] = Forward
    tries_each_configuration: bool = True
    """Whether each case runs in every configuration of an autotuned kernel, or in just one."""
    tunes: bool = False
    """Whether each case also runs in the call that tunes, which runs a kernel many times."""
    has_one_draw: bool = True
    """Whether a case stands for one set of inputs, which a failure may then show."""


def _reference(f: Forward) -> Claims:
    """The result is the reference's, and on a large case it follows a change of a few elements."""
    with f.caller.under(buffers={}):
        x = f.draw(0)
        outputs = f.outputs(x) if is_small(f, x) else f.unjudged(x)
        yield judged(f, x, outputs)[0]
        free = [n for n, each in enumerate(x) if each.name not in f.kernel.made]
        free.sort(key=lambda n: -x[n].numbers.size)
        free = [n for n in free if x[n].numbers.size > 256 and f.case.edits]
        for n in free[: MOST_EDITED if f.case.size <= MOST else 1]:
            numbers = x[n].numbers.copy()
            places = f.case.random(n).integers(numbers.size, size=(2, EDITS))
            places = places[:, numbers.flat[places[0]] != 0]  # A zero may be part of a structure.
            numbers.flat[places[0]] = numbers.flat[places[1]]
            edited = [*x[:n], x[n]._replace(numbers=numbers), *x[n + 1 :]]
            with sanitized(sanitize=False), suppress(NoAnswer):
                pairs = zip(f.unjudged(edited), outputs, strict=False)
                if all(np.array_equal(a.numbers, b.numbers, equal_nan=True) for a, b in pairs):
                    what = f"{EDITS} changes to {x[n].name} leave the result as it was"
                    claim = judged(f, edited, outputs)[0]
                    yield claim._replace(what=f"{what}, as if it came from a cache")


def _memory(f: Forward) -> Claims:
    """Every element of an output is written, even if its memory comes from a pool."""
    x, full, device = f.draw(0), f.caller.kind.full, f.caller.device
    sizes = [each.values.size for each in f.expected(x)] * POISONED_BLOCKS
    blocks = [full([size], np.nan, f.case.dtype, device) for size in sizes]
    blocks.clear()  # A library's pool hands out next the blocks that it was given back last.
    yield f.against_reference(x, f(x))


def _alignment(f: Forward) -> Claims:
    """The result does not depend on where each input starts."""
    x = f.draw(0)
    size, aligned = f.size(x), f.flat(x, f.but(offsets={}).unjudged(x))
    yield f.alike(f"{f.name} changes with alignment", f(x), aligned, size)


def _history(f: Forward) -> Claims:
    """No result depends on an earlier call: each input changes alone, and then one element does."""
    first, other = list(f.draw(0)), f.draw(1)
    changes = [("", f, x := first)]
    for n, value in enumerate(other):
        changes.append((value.name, f, x := [*x[:n], value, *x[n + 1 :]]))
    edited, place = x[0].numbers.copy(), slice(x[0].numbers.size // 2, x[0].numbers.size // 2 + 1)
    edited.flat[place] = first[0].numbers.flat[place]
    changes.append(("one element", f, [x[0]._replace(numbers=edited), *x[1:]]))
    is_free = f.case.values != values.OWN and x[0].name not in f.kernel.made
    return laws.history(changes if is_free else changes[:-1])


def _resizing(f: Forward) -> Claims:
    """The result is right after a call at other sizes, whose autotuned choice is kept."""
    if f.case.other_sizes is not None:
        other = f.but(sizes=f.case.sizes | f.case.other_sizes)
        other.outputs(other.draw(1))
    return _reference(f)


def _devices(f: Forward) -> Claims:
    """The result is right for inputs on a GPU that is not the current one."""
    other = f"cuda:{int(f.caller.device in ('cuda', 'cuda:0'))}"
    caller = Caller(f.caller.kind, other, f.caller.watch)
    for claim in _reference(Forward(f.kernel, caller, f.case)):
        yield claim._replace(what=f"{claim.what} on {other}, which is not the current device")


def _values(run: LawRun) -> Iterator[KernelCase]:
    yield from run.first(run.cases.values(), len(values.KINDS))
    yield from with_infinities(run)


def _narrow(run: LawRun) -> Iterable[KernelCase]:
    cases = run.cases.statistics()
    if not all(has_a_narrow_result(run.problem(case)) for case in cases if run.fits(case)):
        raise Skipped("no result is narrower than float32")
    return run.some(cases)


def _strides(run: LawRun) -> Iterator[KernelCase]:
    cases = run.cases.strides()
    if "strides" in run.kernel.accepts:
        yield from run.first(cases, len(cases))
        yield from () if run.scope.quick else run.cases.apart("layouts", run.operands)
    # No strides are promised, but a kernel that takes padded rows should take far ones.
    elif not run.scope.huge or not all(
        run.holds(case) for case in cases if "padded rows" in case.layouts.values()
    ):
        raise Skipped("the kernel takes only dense inputs")
    yield from run.cases.far()[: 1 if run.scope.quick else None]


def _offsets(run: LawRun) -> Iterator[KernelCase]:
    yield from run.some(run.cases.packed())
    yield from () if run.scope.quick else run.cases.apart("offsets", run.operands)


def _combinations(run: LawRun) -> Iterator[KernelCase]:
    if run.scope.quick:
        raise Skipped(NOT_QUICK)
    yield from run.cases.combined(run.operands)
    yield from hunt(run)


def _resized(run: LawRun) -> Iterable[KernelCase]:
    if not (cases := run.cases.resized()):
        raise Skipped("it has only one set of sizes")
    return run.some(cases, 1)


def _two_gpus(run: LawRun) -> Iterable[KernelCase]:
    cuda = run.trial.caller.kind.xp.cuda
    if (cuda.device_count() if run.kernel.arrays == "torch" else cuda.runtime.getDeviceCount()) < 2:
        raise Skipped("there is only one GPU")
    return run.typical()


def _gradients(run: LawRun) -> Iterator[KernelCase]:
    """Cases for the backward pass, which gets all that the forward pass does."""
    cases, count = run.cases, len(values.KINDS)
    in_graphs = [case.but(other_sizes={}) for case in cases.typical()]
    yield from run.first([*in_graphs[-1:], *cases.upstream(run.operands)], count - 1)
    if not run.scope.quick:
        sizes = cases.sizes()
        yield from (*cases.resized(), *cases.values()[:count], *sizes[:-4:3], *sizes[-4:])
        yield from cases.strides() if "strides" in run.kernel.accepts else ()
        yield from cases.packed()
        yield from with_infinities(run)
        yield from _combinations(run)
        yield from up_to_the_greatest(run)


def _constants(run: LawRun) -> Iterator[KernelCase]:
    if not rotadj_emulator.installed_card():
        raise Skipped("only the virtual GPU shows what a kernel compares with")
    yield from run.some(run.cases.typical()[-1:])
    extra = run.cases.around(profiling.compared_constants())
    yield from run.some(extra) if run.scope.quick else spread(extra, MOST_EXTRA_CASES)


def _unless_any_device(trial: Any) -> str | None:
    if "any_device" not in trial.kernel.accepts:
        return "the kernel takes only the current device"
    return unless_on_a_gpu(trial)


def unless(attribute: str, reason: str) -> Callable[[Any], str | None]:
    """The reason to skip a kernel that lacks an attribute."""
    return lambda trial: None if getattr(trial.kernel, attribute) else reason


def _if_coarse(trial: Any) -> str | None:
    return "the kernel declares its precision" if trial.kernel.precision else None


_replay = partial(laws.staleness, calls=EQUAL_CALLS)
_races = partial(laws.repeatability, repeats=REPEATS)
_same_bits = partial(laws.determinism, repeats=REPEATS)
_unless_declared = unless("deterministic", "it is not declared deterministic")
_unless_listed = unless("gradients", "it lists no gradients")
_judged = partial(KernelLaw, _reference)
once = partial(KernelLaw, tries_each_configuration=False)
_in_a_series = partial(once, has_one_draw=False)

LAWS = {
    "reference": _judged(lambda run: chain(run.typical(), up_to_the_greatest(run)), tunes=True),
    "sizes": _judged(lambda run: run.some(run.cases.sizes())),
    "values": _judged(_values),
    "rounding": KernelLaw(rounding, _narrow, _if_coarse, has_one_draw=False),
    "strides": _judged(_strides),
    "memory": KernelLaw(_memory, LawRun.typical),
    "alignment": KernelLaw(_alignment, _offsets),
    "combinations": _judged(_combinations),
    "history": _in_a_series(_history, LawRun.typical),
    "resizing": KernelLaw(_resizing, _resized),
    "replay": _in_a_series(_replay, lambda run: run.first(run.cases.typical(), 1)),
    "threads": _in_a_series(lambda f: laws.threads([f] * THREADS, ROUNDS), LawRun.typical),
    "streams": once(laws.streams, LawRun.typical, unless_on_a_gpu),
    "devices": once(_devices, _two_gpus, _unless_any_device),
    "races": once(_races, lambda run: run.some(run.cases.collisions())),
    "deterministic": KernelLaw(_same_bits, lambda r: r.some(r.cases.crowded()), _unless_declared),
    "gradient": _judged(_gradients, _unless_listed, problem=Backward),
    "branches": _judged(_constants),
    # This comes last, since a table that the kernel keeps from it holds no true values.
    LAUNCH: KernelLaw(trial_launch, launches),
}
