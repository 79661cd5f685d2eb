"""Where the laws look at a kernel: the sizes at which kernels break, and each kind of value."""

from collections.abc import Iterator, Sequence
from itertools import cycle

from hypothesis import strategies as st

from rotadj_harness._kernels import values
from rotadj_harness._kernels.kernel import Kernel, KernelCase
from rotadj_harness._kernels.layouts import FAR, LAYOUTS, MOST_FAR_ROWS, STRIDED
from rotadj_harness._kernels.sizes import Sizes, at_least, at_most

FEW, SOME, MANY, MOST = 2**12, 2**15, 2**18, 2**21
"""Limits on the number of elements in a case's inputs."""

FEW_CHOICES = 16
"""A size with at most so many allowed values is tried at all of them."""

PRIMES = 3, 5, 7, 37, 101, 769, 3001, 12_007, 100_003


class Cases:
    """The lists of cases that the laws try on one kernel."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self._allowed = kernel, kernel.allowed
        self._plain = values.OWN if kernel.is_a_task else "signed"
        if kernel.is_a_task:
            self._small = self._middle = kernel.fitted(kernel.greatest, MANY)
        else:
            self._small = self._clipped(dict(zip(self._allowed, cycle(PRIMES[:3]))))
            odd = {name: size * 3 // 4 | 1 for name, size in kernel.greatest.items()}
            self._middle = kernel.fitted(self._clipped(odd), FEW)
        self._even = kernel.fitted(self._clipped(dict.fromkeys(self._allowed, 2**9)), SOME)

    def typical(self) -> list[KernelCase]:
        """A small case and a middling one."""
        return self._of(self._small, self._middle)

    def whole(self) -> list[KernelCase]:
        """The typical cases, and one with all sizes large at once.

        Those sizes are a task's own, or as near the greatest as is cheap.
        """
        kernel = self._kernel
        largest = kernel.greatest if kernel.is_a_task else kernel.fitted(kernel.greatest, MOST)
        return self._of(self._small, self._middle, largest)

    def sizes(self) -> list[KernelCase]:
        """Cases in which each size in turn takes its corner values, while the others stay small."""
        least = {name: values[0] for name, values in self._allowed.items()}
        varied = (
            self._small | {name: size} for name in self._allowed for size in self._corners(name)
        )
        return sorted(self._of(least, self._even, *varied), key=lambda case: case.size)

    def values(self) -> list[KernelCase]:
        """Cases for each kind of value: in the first input, in all, and with each size long."""
        ends = (self._small | {name: high} for name, high in self._kernel.greatest.items())
        long = [] if self._kernel.is_a_task else [self._kernel.fitted(each, SOME) for each in ends]
        bases = self._of(self._middle, *long)
        if bases and len(self._kernel.shapes(self._middle)) > 1:
            bases.insert(0, bases[0].but(only_the_first=True))
        return [base.but(values=kind) for base in bases for kind in values.KINDS]

    def strides(self) -> list[KernelCase]:
        return [case.but(layout=layout) for case in self.typical() for layout in STRIDED]

    def far(self) -> list[KernelCase]:
        """Cases in which each input in turn has rows so far apart that a 32-bit offset wraps."""
        return [
            case.but(layout=f"{FAR} in input {n}", allowed=None)
            for case in self._of(self._small)
            for n, shape in enumerate(self._kernel.shapes(case.sizes))
            if shape and 1 < shape[0] <= MOST_FAR_ROWS and 0 not in shape
        ]

    def statistics(self) -> list[KernelCase]:
        """A case with enough elements to judge the rounding errors together."""
        odd = {name: size * 3 // 4 | 1 for name, size in self._kernel.greatest.items()}
        sizes = (
            self._small if self._kernel.is_a_task else self._kernel.fitted(self._clipped(odd), SOME)
        )
        return [case.but(values="signed", allowed=None) for case in self._of(sizes)]

    def around(self, constants: Sequence[float]) -> list[KernelCase]:
        """Cases with these numbers as values, and with them and their neighbours as sizes."""
        fitting = [each for each in constants if 1e-6 <= abs(each) <= 1e6]
        floats = [each for each in fitting if isinstance(each, float) or each < 0]
        found = [
            case.but(values=f"{values.NEAR}{each!r}")
            for each in floats
            for case in self.typical()[-1:]
        ]
        for name, allowed in self._allowed.items() if not self._kernel.is_a_task else ():
            near = {each + step for each in fitting if isinstance(each, int) for step in (0, 1, -1)}
            new = sorted(size for size in near - set(self._corners(name)) if size in allowed)
            found += self._of(*(self._small | {name: size} for size in new))
        return found

    def packed(self) -> list[KernelCase]:
        """Cases for the law `alignment`. A vector path may need rows of whole vectors."""
        return self._of(self._small, self._small if self._kernel.is_a_task else self._even)

    def collisions(self) -> list[KernelCase]:
        """Cases for the law `races`. Sparse values make indices collide."""
        return [
            case.but(values=kind)
            for case in self.typical()[-1:]
            for kind in (self._plain, "sparse")
        ]

    def gradients(self) -> list[KernelCase]:
        sizes, kinds = self.sizes(), self.values()[: len(values.KINDS)]
        upstream = [case.but(layout=layout) for case in self.typical() for layout in LAYOUTS]
        return [*upstream, *kinds, *sizes[:-4:3], *sizes[-4:]]

    def drawn(self) -> st.SearchStrategy[KernelCase | None]:
        def case(sizes: Sizes, kind: str, seed: int) -> KernelCase | None:
            cases = self._of(self._kernel.fitted(sizes, SOME))
            return cases[0].but(values=kind, seed=seed) if cases else None

        sizes = st.fixed_dictionaries(
            {
                name: st.integers(0, len(own) - 1).map(own.__getitem__)
                for name, own in self._allowed.items()
            }
        )
        return st.builds(case, sizes, st.sampled_from(list(values.KINDS)), st.integers(0, 2**16))

    def _corners(self, name: str) -> Iterator[int]:
        """The values of a size where kernels break: its ends, primes, and near powers of two."""
        allowed = self._allowed[name]
        if self._kernel.is_a_task:  # A task names no range, so few other sizes are tried.
            own = self._small[name]
            yield from {1, max(own - 1, 1), own + 1, max(p for p in (1, *PRIMES) if p <= own)}
            return
        high = allowed[-1]
        powers = (2**n + step for n in range(high.bit_length() + 1) for step in (-1, 0, 1))
        wanted = {
            allowed[0],
            high,
            *PRIMES,
            *powers,
            *(allowed if len(allowed) <= FEW_CHOICES else ()),
        }
        yield from sorted({near(allowed, size) for size in wanted for near in (at_most, at_least)})

    def _clipped(self, sizes: Sizes) -> Sizes:
        return {name: at_most(values, sizes[name]) for name, values in self._allowed.items()}

    def _of(self, *choices: Sizes) -> list[KernelCase]:
        """A case for each distinct choice of sizes at which the kernel runs.

        A task's sizes do not shrink, since a failure at other sizes could be another fault.
        """
        kernel = self._kernel
        allowed = None if kernel.is_a_task else self._allowed
        distinct = {tuple(sizes.values()): sizes for sizes in choices}.values()
        return [
            KernelCase(sizes, values=self._plain, size=kernel.elements(sizes), allowed=allowed)
            for sizes in distinct
            if kernel.runs_at(sizes)
        ]
