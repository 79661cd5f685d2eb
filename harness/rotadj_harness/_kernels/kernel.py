"""A kernel with its reference, however it was declared, and one input to it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rotadj_harness._kernels.arrays import Value
from rotadj_harness._kernels.sizes import Allowed, Sizes, at_most, described

Function = Callable[..., object]


@dataclass(frozen=True)
class KernelCase:
    """One test case for a kernel: the sizes, dtype, kind of values and layout of its inputs."""

    sizes: Sizes
    dtype: str = "float32"
    values: str = "signed"
    only_the_first: bool = False
    """Whether `values` applies only to the first input. The others are then "signed"."""
    layout: str = "dense"
    """The memory layout of the inputs, or of the upstream gradients in the law `gradient`."""
    seed: int = 0
    size: int = 0
    """The number of elements in the inputs."""
    allowed: Allowed | None = None
    """The values that the sizes may shrink to, or None if they must not shrink."""
    edits: bool = False
    """Whether the law `reference` makes further calls with a few elements changed."""

    def but(self, **changes: Any) -> "KernelCase":
        return replace(self, **changes)

    def values_of(self, position: int) -> str:
        return "signed" if self.only_the_first and position else self.values

    def random(self, stream: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, stream])

    def simpler(self) -> Iterator["KernelCase"]:
        for name, values in (self.allowed or {}).items():
            own, least = self.sizes[name], values[0]
            wanted = least, (own + least) // 2, own - (own - least) // 8 - 1
            for smaller in dict.fromkeys(at_most(values, each) for each in wanted):
                if smaller < own:
                    yield self.but(
                        sizes=self.sizes | {name: smaller}, size=self.size * smaller // own
                    )

    def keywords(self) -> dict[str, object]:
        return {key: value for key, value in vars(self).items() if key not in ("size", "allowed")}

    def __str__(self) -> str:
        values = f"{self.values} values" + " in the first input" * self.only_the_first
        return ", ".join(
            filter(None, (described(self.sizes), values, self.layout * (self.layout != "dense")))
        )


class Kernel(ABC):
    """A function under test with its reference and its inputs, from `@kernel` or KernelBench."""

    name: str
    """The `backend` column: the function's name, and its parameters."""
    family: str
    """The function's name and its options. Kernels of one family share a reference."""
    allowed: Allowed
    arrays: str = "torch"
    devices: Sequence[str] = ()
    dtypes: Sequence[str] = ("float32",)
    gradients: Sequence[str] = ()
    accepts: Sequence[str] = ()
    precision: str | float | None = None
    mutates: Sequence[str] = ()
    """The inputs that the kernel writes. It and its reference return them after their results."""
    returns: Sequence[str] = ()
    """The dtypes that a result may have, beside the reference's."""
    made: Container[str] = ()
    """The inputs whose values the user's function makes, and which must not be changed."""
    is_a_task: bool = False
    """Whether this is a KernelBench task.

    A task was written for its greatest sizes and its own values, and may refuse any others.
    """

    @abstractmethod
    def shapes(self, sizes: Sizes) -> list[tuple[int, ...]]:
        """The shapes of the inputs at these sizes."""

    @abstractmethod
    def draw(self, case: KernelCase, number: int = 0) -> list[Value]:
        """Random inputs for a case. The same number gives the same inputs."""

    @abstractmethod
    def function(self, case: KernelCase, device: str) -> Function: ...

    @abstractmethod
    def reference(self, case: KernelCase, bits: int, device: str = "cpu") -> Function:
        """The reference, for inputs that have been widened to so many bits. 0 means not at all."""

    def home(self, device: str) -> str:
        """The device of the kernel's inputs, given the available GPU or "cpu"."""
        takes_a_gpu = self.arrays == "cupy" or "cuda" in self.devices or self.is_a_task
        return device if takes_a_gpu and self.arrays != "numpy" else "cpu"

    def runs_at(self, sizes: Sizes) -> bool:
        return True

    @property
    def greatest(self) -> Sizes:
        return {name: values[-1] for name, values in self.allowed.items()}

    def elements(self, sizes: Sizes) -> int:
        return sum(map(math.prod, self.shapes(sizes)))

    def fitted(self, sizes: Sizes, elements: float) -> Sizes:
        """Keep halving the largest size until the inputs have at most so many elements."""
        free = list(sizes)
        while free and self.elements(sizes) > elements:
            name = max(free, key=sizes.__getitem__)
            smaller = sizes | {name: at_most(self.allowed[name], (sizes[name] + 1) // 2)}
            if smaller != sizes and self.runs_at(smaller):
                sizes = smaller
            else:
                free.remove(name)
        return sizes
