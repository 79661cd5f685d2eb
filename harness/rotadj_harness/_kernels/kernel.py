"""A kernel with its reference, however it was declared, and one input to it."""

import math
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from rotadj.extend import SameKind
from rotadj_harness._kernels.arrays import Value
from rotadj_harness._kernels.values import MASKED

Function = Callable[..., object]
Sizes = dict[str, int]
Allowed = dict[str, Sequence[int]]
"""Each size's values, from the least to the greatest."""


UPSTREAM = "upstream gradient"
"""The start of the name of each input of a backward pass that the forward pass does not have."""


@dataclass(frozen=True)
class KernelCase:
    """One test case for a kernel: its sizes, its dtype, and the choices for each of its inputs."""

    sizes: Sizes
    dtype: str = "float32"
    values: str = "signed"
    """The kind of value in the inputs that `kinds` does not name."""
    kinds: Mapping[str, str] = field(default_factory=dict)
    layouts: Mapping[str, str] = field(default_factory=dict)
    offsets: Mapping[str, int] = field(default_factory=dict)
    """By name: the kind of value, the layout, and how many elements past alignment it starts."""
    other_sizes: Sizes | None = None
    """The sizes that differ in a second call beside this one, or None if there is no such call."""
    seed: int = 0
    size: int = 0
    """The number of elements in the inputs."""
    allowed: Allowed | None = None
    """The values that the sizes may shrink to, or None if they must not shrink."""
    edits: bool = False
    """Whether further calls are made with a few elements changed."""
    is_a_trial_launch: bool = False
    """Whether only some blocks run, on memory that is reserved, and no value is judged."""
    excuse: str = ""
    """If a death of the worker on this case is no failure, the start of the reason to skip it."""

    def but(self, **changes: Any) -> "KernelCase":
        return replace(self, **changes)

    def kind_of(self, name: str) -> str:
        return self.kinds.get(name, "signed" if name.startswith(UPSTREAM) else self.values)

    @property
    def masked(self) -> list[str]:
        """The inputs that hold -inf."""
        return [name for name, kind in self.kinds.items() if kind in MASKED]

    def random(self, *streams: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, *streams])

    def simpler(self) -> Iterator["KernelCase"]:
        """Cases with one choice fewer, so that only those remain that matter; then smaller ones."""
        if self.is_a_trial_launch:
            return
        if self.other_sizes is not None:
            yield self.but(other_sizes=None)
        for key in ("offsets", "layouts", "kinds"):
            for name in (chosen := getattr(self, key)):
                yield self.but(**{key: {n: each for n, each in chosen.items() if n != name}})
        for name, values in (self.allowed or {}).items():
            own, least = self.sizes[name], values[0]
            wanted = least, (own + least) // 2, own - (own - least) // 8 - 1
            for smaller in dict.fromkeys(at_most(values, each) for each in wanted):
                if smaller < own:
                    sizes = self.sizes | {name: smaller}
                    yield self.but(sizes=sizes, size=self.size * smaller // own)

    def keywords(self) -> dict[str, object]:
        plain = vars(KernelCase({}, "", "", seed=-1)) | {"sizes": None}
        own = vars(self.but(size=0, allowed=None, excuse=""))
        return {key: value for key, value in own.items() if value != plain[key]}

    def __str__(self) -> str:
        words = [described(self.sizes)]
        words += ["in a trial launch" if self.is_a_trial_launch else f"{self.values} values"]
        words += [f"{kind} values in {name}" for name, kind in self.kinds.items()]
        words += [f"{name} laid out as {layout}" for name, layout in self.layouts.items()]
        words += [f"{name} {n} past alignment" for name, n in self.offsets.items()]
        if self.other_sizes is not None:
            words.append(f"beside a call at {described(self.other_sizes) or 'the same sizes'}")
        return ", ".join(filter(None, words))


class Kernel(ABC):
    """A function under test with its reference and its inputs, from `@kernel` or KernelBench."""

    name: str
    """The `backend` column: the function's name, and its parameters."""
    family: str
    """The function's name and its options. Kernels of one family share a reference."""
    allowed: Allowed
    varied: Sequence[str]
    """The sizes that the laws vary. The others are only shrunk, to make a case cheap."""
    names: Sequence[str]
    """The inputs' names."""
    plain: str = "signed"
    """The kind of value that the inputs have unless a case chooses another."""
    arrays: str = "torch"
    devices: Sequence[str] = ()
    dtypes: Sequence[str] = ("float32",)
    gradients: Sequence[str] = ()
    accepts: Sequence[str] = ()
    deterministic: bool = False
    precision: str | float | None = None
    mutates: Sequence[str] = ()
    """The inputs that the kernel writes. It and its reference return them after their results."""
    returns: Sequence[str] = ()
    """The dtypes that a result may have, beside the reference's."""
    made: Container[str] = ()
    """The inputs whose values the user's function makes, and which must not be changed."""
    unbounded: Container[str] = ()
    """The inputs that nothing keeps from holding -inf."""
    how_to_allow = '; if that is by design, declare returns=("{}",)'
    """What to add to the complaint that a result has some dtype."""

    @abstractmethod
    def shapes(self, sizes: Sizes) -> list[tuple[int, ...]]:
        """The shapes of the inputs at these sizes."""

    @abstractmethod
    def runs_at(self, sizes: Sizes) -> bool: ...

    @abstractmethod
    def draw(self, case: KernelCase, number: int = 0) -> list[Value]:
        """Random inputs for a case. The same number gives the same inputs."""

    @abstractmethod
    def reserve(self, case: KernelCase, device: str) -> list[SameKind]:
        """Inputs on a device for a trial launch. The large ones are reserved, but never written."""

    @abstractmethod
    def function(self, case: KernelCase, device: str) -> Function: ...

    @abstractmethod
    def reference(self, case: KernelCase, bits: int, device: str = "cpu") -> Function:
        """The reference, for inputs that have been widened to so many bits. 0 means not at all."""

    def home(self, device: str) -> str:
        """The device of the kernel's inputs, given the available GPU or "cpu"."""
        takes_a_gpu = self.arrays == "cupy" or "cuda" in self.devices
        return device if takes_a_gpu and self.arrays != "numpy" else "cpu"

    def result_shapes(self, sizes: Sizes) -> list[tuple[int, ...]] | None:
        """The shapes of the reference's results, if they are known without computing it."""
        return None

    def known_cause(self, case: KernelCase) -> str | None:
        """A reason for the kernel to differ from its reference that shows without a call."""
        return None

    def may_refuse(self, case: KernelCase) -> bool:
        """Whether the reference may raise on a case, which then does not count."""
        return bool(case.masked)

    def timed_sizes(self, device: str) -> Sizes:
        """The greatest sizes whose inputs are few enough to time on a device."""
        return self.fitted(self.greatest, 2**22 if device == "cpu" else 2**24)

    @property
    def greatest(self) -> Sizes:
        return {name: values[-1] for name, values in self.allowed.items()}

    @property
    def least(self) -> Sizes:
        return {name: values[0] for name, values in self.allowed.items()}

    def elements(self, sizes: Sizes) -> int:
        return sum(map(math.prod, self.shapes(sizes)))

    def fitted(self, sizes: Sizes, elements: float) -> Sizes:
        """Keep halving the largest size that helps, until a case has at most so many elements."""
        while (now := self.elements(sizes)) > elements:
            halved = (e for e in self._halved(sizes) if self.runs_at(e))
            if not (smaller := next((e for e in halved if self.elements(e) < 0.99 * now), None)):
                break
            sizes = smaller
        return sizes

    def _halved(self, sizes: Sizes) -> Iterator[Sizes]:
        """Each size halved, the largest first: alone, and with those that may have to equal it."""
        for name in sorted(sizes, key=lambda name: -sizes[name]):
            for group in ([name], [each for each in sizes if sizes[each] == sizes[name]]):
                yield sizes | {n: at_most(self.allowed[n], (sizes[n] + 1) // 2) for n in group}


def at_most(values: Sequence[int], size: int) -> int:
    """The greatest value that is not over a size, or else the least."""
    return values[max(bisect_right(values, size) - 1, 0)]


def at_least(values: Sequence[int], size: int) -> int:
    return values[min(bisect_left(values, size), len(values) - 1)]


def described(sizes: Mapping[str, int]) -> str:
    return " ".join(f"{name}={size}" for name, size in sizes.items())
