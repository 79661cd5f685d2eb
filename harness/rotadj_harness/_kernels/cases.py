"""Where the laws look at a kernel: at which sizes, and with which choices for each input."""

from collections.abc import Iterable, Sequence
from itertools import combinations, cycle, product
from typing import Any, TypeVar

import numpy as np

from rotadj_harness._kernels import values
from rotadj_harness._kernels.arrays import FAR, MOST_FAR_ROWS, OF_GRADIENTS, STRIDED, Value
from rotadj_harness._kernels.kernel import UPSTREAM, Kernel, KernelCase, Sizes, at_least, at_most

FEW, SOME, MANY, MOST = 2**12, 2**15, 2**18, 2**21
"""Limits on the number of elements in a case."""

FEW_CHOICES = 16
"""A size with at most so many allowed values is tried at all of them."""

PRIMES = 3, 5, 7, 37, 101, 769, 3001, 12_007, 100_003
WHOLE_VECTORS = 20, 100, 160, 640, 1000
"""Sizes that suit a vector path, and yet leave its last round partly filled."""

Factor = tuple[str, str]
"""A choice, by the field of `KernelCase` and the size or input that it is for."""
Factors = dict[Factor, Sequence[Any]]
"""The levels of each choice."""
Row = dict[Factor, Any]
Item = TypeVar("Item")


class Cases:
    """The lists of cases that the laws try on a declared kernel, in one dtype."""

    mixed_kinds: Sequence[str] = tuple(values.KINDS)
    """The kinds of value that one input may have beside any of them in another."""
    shrinks = True
    whose, remedy = "the greatest", ""
    """What a verdict calls the greatest sizes, and what it advises if it must leave them out."""

    def __init__(self, kernel: Kernel, dtype: str = "float32", seed: int = 0) -> None:
        self._kernel, self._allowed, self._dtype = kernel, kernel.allowed, dtype
        self._random = np.random.default_rng(seed)
        self._small, self._middle, self._even = self._bases()

    def _bases(self) -> tuple[Sizes, Sizes, Sizes]:
        """Small odd sizes, middling odd ones, and powers of two."""
        small = self._clipped(dict(zip(self._allowed, cycle(PRIMES[:3]))))
        even = self._clipped(dict.fromkeys(self._allowed, 2**9))
        return small, self._odd(FEW), self._kernel.fitted(even, SOME)

    def typical(self) -> list[KernelCase]:
        """A small case and a middling one."""
        return self.of(self._small, self._middle)

    def sizes(self) -> list[KernelCase]:
        """Cases in which each size in turn takes its corner values, while the others stay small."""
        least = {name: self._allowed[name][0] for name in self._kernel.varied}
        varied = (self._small | {name: size} for name in least for size in self._corners(name))
        cases = self.of(self._small | least, self._even, *varied)
        return sorted(cases, key=lambda case: case.size)

    def values(self) -> list[KernelCase]:
        """Cases for each kind of value: in the first input, in all, and with each size long."""
        bases, names = self.of(self._middle, *self._long()), self._kernel.names
        first = [base.but(kinds={names[0]: kind}) for base in bases[:1] for kind in values.KINDS]
        every = [base.but(values=kind) for base in bases for kind in values.KINDS]
        return first * (len(names) > 1) + every

    def masked(self, kind: str, names: Sequence[str]) -> list[KernelCase]:
        """Cases with one pattern of -inf: in each of these inputs, in each two, and in all."""
        groups = [*combinations(names, 1), *combinations(names, 2), *[names] * (len(names) > 2)]
        bases = self.of(self._middle, *self._long() * (kind == values.MASKED_BLOCKS))
        return [base.but(kinds=dict.fromkeys(group, kind)) for base in bases for group in groups]

    def strides(self) -> list[KernelCase]:
        """Cases with all inputs in one layout."""
        layouts = [dict.fromkeys(self._kernel.names, layout) for layout in STRIDED]
        return [case.but(layouts=each) for case in self.typical() for each in layouts]

    def far(self) -> list[KernelCase]:
        """Cases in which each input in turn has rows so far apart that a 32-bit offset wraps."""
        cases, kernel = self.of(self._small), self._kernel
        shapes = zip(kernel.names, kernel.shapes(self._small), strict=True) if cases else ()
        names = [name for name, s in shapes if s and 1 < s[0] <= MOST_FAR_ROWS and 0 not in s]
        return [cases[0].but(layouts={name: FAR}, allowed=None) for name in names]

    def statistics(self) -> list[KernelCase]:
        """A case with enough elements to judge the rounding errors together."""
        return [case.but(values="signed", allowed=None) for case in self.of(self._odd(SOME))]

    def around(self, constants: Sequence[float]) -> list[KernelCase]:
        """Cases with these numbers as values, and with them and their neighbours as sizes."""
        fitting = [each for each in constants if 1e-6 <= abs(each) <= 1e6]
        floats = [each for each in fitting if isinstance(each, float) or each < 0]
        found = self._middling(f"{values.NEAR}{each!r}" for each in floats)
        near = {each + step for each in fitting if isinstance(each, int) for step in (0, 1, -1)}
        for name in self._ranges():
            new = sorted(n for n in near - set(self._corners(name)) if n in self._allowed[name])
            found += self.of(*(self._small | {name: size} for size in new))
        return found

    def packed(self) -> list[KernelCase]:
        """Cases with all inputs off alignment. A vector path may need rows of whole vectors."""
        offsets = [dict.fromkeys(self._kernel.names, offset) for offset in (1, 2)]
        cases = self.of(self._small, self._even)
        return [case.but(offsets=each) for case in cases for each in offsets]

    def collisions(self) -> list[KernelCase]:
        """Cases for the law `races`. Sparse values make indices collide."""
        return self._middling([self._kernel.plain, "sparse"])

    def crowded(self) -> list[KernelCase]:
        """Cases in which many blocks may add to one result: with collisions, or a long axis."""
        return [*self.collisions(), *self.of(*self._long())]

    def resized(self) -> list[KernelCase]:
        """Cases whose other call has one size at the other end of its range."""
        cases = []
        for name, long in zip(self._ranges(), self._long(), strict=True):
            ends = self.of(long | {name: max(self._allowed[name][0], min(long[name], 1))}, long)
            for case, other in zip(ends, ends[::-1], strict=True) if len(ends) == 2 else ():
                cases.append(case.but(other_sizes={name: other.sizes[name]}))
        return cases

    def upstream(self, operands: Sequence[Value]) -> list[KernelCase]:
        """Cases with all upstream gradients in one layout."""
        names = [each.name for each in operands if each.name.startswith(UPSTREAM)]
        layouts = [dict.fromkeys(names, each) if each != "dense" else {} for each in OF_GRADIENTS]
        return [case.but(layouts=each) for case in self.typical() for each in layouts]

    def apart(self, field: str, operands: Sequence[Value]) -> list[KernelCase]:
        """Cases with every pair of layouts, or of offsets, at odd sizes and at even ones."""
        factors = {key: own for key, own in self._forms(operands).items() if key[0] == field}
        rows = covering(factors, self._random)
        cases = (case for s in (self._small, self._even) for r in rows for case in self._at(r, s))
        return [case for case in cases if getattr(case, field)]

    def combined(self, operands: Sequence[Value]) -> list[KernelCase]:
        """Cases with every pair of choices of sizes, layouts, offsets and kinds of value."""
        forms = self._forms(operands)
        rows = covering(forms | self._kinds(operands), self._random, covering(forms, self._random))
        return [case for row in rows for case in self._at(row, self._small, 2 * FEW)]

    def drawn(self, operands: Sequence[Value]) -> list[KernelCase]:
        """A case with every choice made at random, or none if the kernel lacks those sizes."""
        factors = self._forms(operands) | self._kinds(operands)
        for name in self._ranges():
            is_a_corner = self._random.random() < 0.5
            factors["sizes", name] = self._corners(name) if is_a_corner else self._allowed[name]
        row = {key: own[int(self._random.integers(len(own)))] for key, own in factors.items()}
        return self._at(row, self._small, SOME)

    def of(self, *choices: Sizes) -> list[KernelCase]:
        """A plain case for each distinct choice of sizes at which the kernel runs."""
        kernel, allowed = self._kernel, self._allowed if self.shrinks else None
        distinct = {tuple(sizes.values()): sizes for sizes in choices}.values()
        plain = KernelCase({}, self._dtype, kernel.plain, allowed=allowed)
        return [plain.but(sizes=e, size=kernel.elements(e)) for e in distinct if kernel.runs_at(e)]

    def _middling(self, kinds: Iterable[str]) -> list[KernelCase]:
        return [case.but(values=kind) for kind in kinds for case in self.typical()[-1:]]

    def _forms(self, operands: Sequence[Value]) -> Factors:
        """The choices for which a kernel may be compiled apart: sizes, layouts and offsets."""
        factors: Factors = {}
        for name in self._ranges():
            levels = (each[name] for each in (self._small, self._middle, self._even))
            factors["sizes", name] = sorted({self._allowed[name][0], *levels})
        for each in operands:
            factors["offsets", each.name] = sorted({0, 1, 2, 8 // each.stored.itemsize})
            if each.name.startswith(UPSTREAM):
                factors["layouts", each.name] = OF_GRADIENTS
            elif "strides" in self._kernel.accepts:
                factors["layouts", each.name] = "dense", *STRIDED
        return factors

    def _kinds(self, operands: Sequence[Value]) -> Factors:
        free = (each for each in operands if each.name not in self._kernel.made)
        kinds = values.KINDS_OF_INDICES, self.mixed_kinds
        return {("kinds", each.name): kinds[each.is_float] for each in free}

    def _at(self, row: Row, sizes: Sizes, most: float = np.inf) -> list[KernelCase]:
        """The case with one level of each factor, and with `sizes` where it has none."""
        plain = {"sizes": None, "kinds": self._kernel.plain, "layouts": "dense", "offsets": 0}
        chosen = [(field, name, e) for (field, name), e in row.items() if e != plain[field]]
        fields = {field: {name: e for f, name, e in chosen if f == field} for field in plain}
        own = fields.pop("sizes")
        cases = self.of(self._kernel.fitted(sizes | own, most) if own else sizes)
        return [case.but(**fields) for case in cases]

    def _ranges(self) -> list[str]:
        """The sizes that the kernel must take anywhere in their range."""
        return list(self._allowed)

    def _long(self) -> list[Sizes]:
        ends = (self._small | {name: self._allowed[name][-1]} for name in self._ranges())
        return [self._kernel.fitted(each, SOME) for each in ends]

    def _odd(self, most: int) -> Sizes:
        odd = {name: size * 3 // 4 | 1 for name, size in self._kernel.greatest.items()}
        return self._kernel.fitted(self._clipped(odd), most)

    def _corners(self, name: str) -> list[int]:
        """The values of a size where kernels break.

        They are its ends, primes, the powers of two with their neighbours, and multiples of 32
        between those.
        """
        allowed = self._allowed[name]
        high, wanted = allowed[-1], {allowed[0], *PRIMES, *WHOLE_VECTORS}
        for n in range(high.bit_length() + 1):
            wanted |= {2**n - 1, 2**n, 2**n + 1, 96 << n, (high - 1) // 32 * 32}
        wanted |= {high, *(allowed if len(allowed) <= FEW_CHOICES else ())}
        return sorted({near(allowed, size) for size in wanted for near in (at_most, at_least)})

    def _clipped(self, sizes: Sizes) -> Sizes:
        return {name: at_most(values, sizes[name]) for name, values in self._allowed.items()}


def covering(factors: Factors, random: np.random.Generator, bases: Sequence = ({},)) -> list[Row]:
    """Rows that give each factor one of its levels, and any two factors each pair of theirs.

    Each row extends one of the `bases`, which must be a covering of their own factors. That keeps
    down the combinations of those, for each of which a kernel may be compiled anew.
    """

    def shuffled(items: Iterable[Item]) -> list[Item]:
        listed = list(items)
        return [listed[n] for n in random.permutation(len(listed))]

    def pairs(row: Row) -> Iterable[frozenset]:
        return map(frozenset, combinations(row.items(), width))

    width = min(len(factors), 2)
    groups = combinations(([(f, level) for level in own] for f, own in factors.items()), width)
    wanted = (frozenset(pair) for group in groups for pair in product(*group))
    missing, rows = dict.fromkeys(shuffled(wanted)), []
    while missing:
        start = dict(next(iter(missing)))
        fitting = (base | start for base in shuffled(bases) if base | start == start | base)
        row = max(fitting, key=lambda each: sum(pair in missing for pair in pairs(each)))
        for factor in shuffled(each for each in factors if each not in row):
            choices = shuffled((factor, level) for level in factors[factor])
            gains = [sum(frozenset([c, item]) in missing for item in row.items()) for c in choices]
            row[factor] = choices[np.argmax(gains)][1]
        for pair in pairs(row):
            missing.pop(pair, None)
        rows.append({factor: row[factor] for factor in factors})
    return rows
