"""From a wrong value to its line: the lines under a failure that say where the value came from.

The virtual GPU's trace shows which elements the kernel has used. A difference from the reference's
is named only if a change of those elements moves the one value and not the other.
"""

import time
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

import rotadj_emulator
from rotadj_harness._core.comparisons import Comparison, NoAnswer, inner
from rotadj_harness._core.guards import Arrays, Caller
from rotadj_harness._core.regions import pattern, sliced, some, support
from rotadj_harness._core.terminal import joined, one_line

if TYPE_CHECKING:
    from rotadj_emulator.tracing import Origin, Trace

FINDING = "cause: "
MOST_ELEMENTS, MOST_PLACED = 2**20, 2**13
"""The most elements in a traced case, and in a result that is sorted by blocks."""
MOST_LINES, SECONDS = 10, 1.5
"""How many lines of a value's way are quoted, and how long the reference is probed for."""


class Rerun(NamedTuple):
    """The means to repeat a failing call. Each function gives the result that the claim is of."""

    caller: Caller
    inputs: Arrays
    kernel: Callable[[Arrays], np.ndarray]
    reference: Callable[[Arrays], np.ndarray]
    number: int = 0
    """Which of the call's results that is."""
    fixed: Container[str] = ()
    """The inputs that must keep their values."""


@np.errstate(all="ignore")
def told(claim: Comparison, size: int, rerun: Callable[[], Rerun] | None) -> list[str]:
    """The lines that tell of a result which differs from the reference's, in a case of a size."""
    got, expected = np.asarray(claim.got), np.asarray(claim.expected)
    wrong = claim.excess().reshape(got.shape) > 1
    at = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
    first = f"the first wrong element{f', {list(at)},' * bool(at)} should be {expected[at]:.7g}"
    first += f", but holds {got[at]:.7g}"
    alike = np.argwhere(np.isclose(expected, got[at], 1e-6, 0))
    if len(alike) == 1 and got[at].real % 1 and got.size < 2**12:  # Or chance might explain it.
        first += f", which is the reference's value at {alike[0].tolist()}"
    gain = inner(expected, got).real / (inner(expected, expected).real or 1)
    is_scaled = claim._replace(expected=gain * expected).worst().excess <= 1 < got.size - 1
    factor = f"the result is {gain:.6g} times the reference's" * bool(gain and is_scaled)
    lines = [joined(first, pattern(wrong), factor)]
    if not rotadj_emulator.installed_card():
        return lines
    if not rerun:
        return [*lines, "it is not traced again; name this law alone to see that"]
    if size > MOST_ELEMENTS:
        return [*lines, f"it is not traced, since the case has over {MOST_ELEMENTS:,} elements"]
    try:
        lines += _Story(claim, rerun(), wrong, at).lines()
    except Exception as error:  # The verdict stands, whatever becomes of its explanation.
        lines.append(f"it is traced no further, after {one_line(error.__cause__ or error)}")
    return lines


class _Story:
    """One wrong element, and the further calls that explain it."""

    def __init__(self, claim: Comparison, rerun: Rerun, wrong: np.ndarray, at: tuple) -> None:
        self._rerun, self._wrong, self._at = rerun, wrong, at
        self._got, right, self._bound = (np.broadcast_to(e, wrong.shape)[at] for e in claim[1:])
        self._is_imaginary = abs(np.imag(self._got - right)) > abs(np.real(self._got - right))
        self._deadline = np.inf

    def _spy(self, call: Callable[[], Sequence[Any]], arrays: Sequence[Any]) -> Sequence[Any]:
        from rotadj_emulator.tracing import tracing

        with tracing() as self._trace:
            results = call()
        self._inputs = dict(zip(self._rerun.inputs, map(_addresses, arrays), strict=True))
        self._result = _addresses(results[self._rerun.number])
        return results

    def lines(self) -> Iterator[str]:
        from rotadj_emulator.tracing import LIMIT

        with self._rerun.caller.under(spy=self._spy):
            again = self._rerun.kernel(self._rerun.inputs)
        trace: Trace = self._trace
        if not trace.has_launches or self._result.shape != again.shape:
            return
        size = again.real.itemsize
        address = self._result[self._at] + size * self._is_imaginary
        if _differs(again[self._at], self._got, self._bound):
            yield "it is not traced, since the same call alone gives another value"
        elif not trace.is_whole:
            yield f"it is not traced, since the call runs past {LIMIT}"
        elif (origin := trace.origin(address, size)) and origin.has_kernel:
            (who, place), self._got = origin.store, again[self._at]
            yield f"it is stored{f' at {place}' * bool(place)}, by {who}{self._blocks()}"
            yield from self._followed(origin)
        else:
            stores = " and ".join(trace.places(self._result, writes=True)[:2])
            left = f"; it is left from {', at '.join(filter(None, origin.store))}" if origin else ""
            others = f"; others are stored at {stores}" * bool(stores)
            idle = " or ".join(trace.idle(writes=True)[:2])
            idle = f"; no thread runs the store at {idle}" * bool(idle)
            yield f"{FINDING}no kernel stores it{left}{others}{idle}"

    def _blocks(self) -> str:
        """Which blocks store the wrong elements, if that is simple to say."""
        blocks: dict[tuple[int, ...], bool] = {}
        for address, is_wrong in zip(self._result.flat, self._wrong.flat, strict=True):
            origin = self._wrong.size <= MOST_PLACED and self._trace.origin(address, 1)
            if not (origin and origin.block):
                return ""
            blocks[origin.block[::-1]] = blocks.get(origin.block[::-1], False) or is_wrong
        words = some("block", np.array([blocks[each] for each in sorted(blocks)]))
        return f"; the wrong ones come from {words}" if words else ""

    def _followed(self, origin: "Origin") -> Iterator[str]:
        is_finite = np.isfinite(self._got)
        if not is_finite and (maker := origin.maker(from_finite=True)):
            yield f"{FINDING}it first ceases to be finite {maker}"
            return
        if not is_finite and (maker := origin.maker(from_finite=False)):
            yield f"{FINDING}it becomes NaN {maker}"
        if not origin.is_whole:
            yield "it is not followed back, since it comes from too many values"
            return
        self._exact = self._rerun.reference(self._rerun.inputs)
        used = {name: origin.uses(addresses) for name, addresses in self._inputs.items()}
        for name, numbers in self._rerun.inputs.items():
            if np.iscomplexobj(numbers):
                used[name] |= origin.uses(self._inputs[name] + numbers.real.itemsize)
        self._deadline, needed, findings, route = time.monotonic() + SECONDS, {}, [], []
        try:
            for name in (each for each in used if is_finite and each not in self._rerun.fixed):
                moves = partial(self._moves_reference, name, self._bound / 2**20)
                needed[name] = support(moves, np.ones_like(used[name]))
                if finding := self._difference(origin, name, used[name], needed[name]):
                    findings.append(finding[0])
                    route += origin.route(self._inputs[name][finding[1]])
        except TimeoutError:
            yield f"not all its inputs are compared with the reference's, within {SECONDS} s"
        if is_finite and not findings:
            findings = [f"the default of a masked lane enters it, at {e}" for e in origin.fills()]
        yield from (FINDING + each for each in findings)
        if not findings and (parts := [sliced(n, mask) for n, mask in used.items() if mask.any()]):
            is_alike = all(n in needed and (needed[n] == used[n]).all() for n in used)
            yield f"it comes from {' and '.join(parts)}{', as in the reference' * is_alike}"
        places = [*route, *origin.lines(of_integers=not findings)]
        known = " ".join([*findings, origin.store[1] or ""])
        places = [each for each in dict.fromkeys(places) if each not in known]
        count = MOST_LINES - 4 * bool(findings)
        yield from (f"by way of {each}" for each in origin.in_order(places[:count]))
        if rest := origin.in_order(places[count:]):
            yield f"and of {', '.join(each.partition(' (`')[0] for each in rest)}"

    def _difference(self, origin: "Origin", name: str, used: np.ndarray, needed: np.ndarray) -> Any:
        """How the kernel's use of an input differs from the reference's, and the part to follow.

        This also clears the elements in `used` that neither value depends on.
        """
        missing, extra, addresses = needed & ~used, used & ~needed, self._inputs[name]
        lacks = self._moves_reference(name, self._bound, missing)
        lacks = lacks and not self._moves_kernel(name, self._bound, missing)
        # The reference may use an element to little effect, or to none, as in x - mean(x).
        push = 2**10 if needed.any() else np.nan
        strays = self._moves_kernel(name, self._bound, extra)
        if not strays:  # The trace may name too much, as behind a product of torch's.
            used &= needed
            extra &= needed
        strays = strays and not self._moves_reference(name, self._bound, extra, push)
        if not (lacks or strays):
            return None
        with suppress(TimeoutError):  # Leave out what the kernel only multiplies by zero.
            extra = support(partial(self._moves_kernel, name, 0), extra) if strays else extra
        part, used = extra if strays else used, used & needed | extra
        words = f"the reference uses {sliced(name, needed)}; the kernel uses"
        words += f"{' only' * bool(used.any() and not extra.any())} {sliced(name, used)}"
        if loads := " and ".join(origin.loads(addresses[part])[:2]):
            words += f", read at {loads}"
        elif loads := " and ".join(self._trace.places(addresses, writes=False)[:2]):
            words += f", though it reads that array at {loads}"
        elif loads := " or ".join(self._trace.idle(writes=False)[:2]):
            words += f", and no thread runs the load at {loads}"
        if used.any() and not strays and origin.overlooks(addresses[missing]):
            words += "; the rest is read too, but is lost on the way"
        return words, part

    def _changed(self, name: str, mask: np.ndarray, push: float = 1) -> Iterator[Arrays]:
        """The inputs with some elements of one raised, and then lowered."""
        if time.monotonic() > self._deadline:
            raise TimeoutError
        numbers = self._rerun.inputs[name]
        if numbers.dtype.kind not in "fc":  # Its own extremes are valid indices.
            others = [numbers.max(), numbers.min()]
        else:
            size = abs(numbers).max(initial=0, where=np.isfinite(numbers)) or 1
            step = push * size * np.random.default_rng(0).uniform(2, 4, numbers.shape)
            others = [numbers + step, numbers - step]
        for other in others if mask.any() else ():
            yield {**self._rerun.inputs, name: np.where(mask, other, numbers).astype(numbers.dtype)}

    def _moves_reference(self, name: str, bound: float, mask: np.ndarray, push: float = 1) -> bool:
        exact, at = self._exact, self._at
        results = map(self._rerun.reference, self._changed(name, mask, push))
        with suppress(NoAnswer):
            return any(e.shape != exact.shape or _differs(e[at], exact[at], bound) for e in results)
        return True

    def _moves_kernel(self, name: str, bound: float, mask: np.ndarray) -> bool:
        results = map(self._rerun.kernel, self._changed(name, mask))
        return any(_differs(each[self._at], self._got, bound) for each in results)


def _differs(one: Any, other: Any, bound: float) -> bool:
    return not np.isclose(complex(one), complex(other), 0, bound, equal_nan=True)


def _addresses(array: Any) -> np.ndarray:
    """The address of each element of an array of any library. A plain number has none."""
    from rotadj_emulator.tracing import Layout

    if hasattr(array, "data_ptr"):
        strides = [each * array.itemsize for each in array.stride()]
        return Layout(array.data_ptr(), array.itemsize, array.shape, strides).addresses()
    if not (found := getattr(array, "__cuda_array_interface__", None)):
        found = getattr(array, "__array_interface__", None)
    if not found:
        return np.zeros(0, int)
    return Layout(found["data"][0], array.dtype.itemsize, array.shape, array.strides).addresses()
