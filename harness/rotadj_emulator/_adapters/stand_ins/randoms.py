"""NumPy's generators in the place of cuRAND. A seed repeats a run, but not a GPU's numbers."""

from collections.abc import Callable, Sequence
from functools import partial, partialmethod
from typing import Any

import cupy
import numpy as np
from numpy.typing import ArrayLike

from rotadj_emulator._adapters.stand_ins.host import as_numpy, computed, provide, queue
from rotadj_emulator._device.memory import array_at

METHODS = {"DEFAULT": 100, "XORWOW": 101, "MRG32K3A": 121, "MTGP32": 141, "MT19937": 142}
METHODS["PHILOX4_32_10"] = 161
DISTRIBUTIONS = """random uniform integers beta chisquare dirichlet exponential f geometric
    hypergeometric logseries standard_exponential poisson power standard_normal gamma
    standard_gamma binomial"""
"""The methods of NumPy's `Generator` that CuPy's has too."""


class BitGenerator:
    """The stand-in for each of CuPy's bit generators, and for a generator handle of cuRAND's."""

    def __init__(self, seed: int | Sequence[int] | None = None, *, size: int = -1) -> None:
        self._numbers = np.random.default_rng(seed)

    def random_raw(self, size: Any = None, output: bool = True) -> cupy.ndarray | None:
        raw = self._numbers.integers(-(2**31), 2**31, size or (), np.int32)
        return cupy.asarray(raw) if output else None


class Generator:
    def __init__(self, bit_generator: BitGenerator) -> None:
        self.bit_generator = bit_generator

    def _draw(self, name: str, *args: Any, out: Any = None, **options: Any) -> cupy.ndarray:
        """Draw with the method of NumPy's `Generator` that has the same name."""
        if name == "uniform":  # Only this one takes a dtype in CuPy and none in NumPy.
            dtype, args = args[3] if args[3:] else options.pop("dtype", float), args[:3]
        method, count = getattr(self.bit_generator._numbers, name), len(args)
        into = {} if out is None else {"out": np.empty_like(as_numpy(out))}

        def by_numpy(*values: object) -> ArrayLike:
            named = dict(zip(options, values[count:], strict=True))
            return method(*values[:count], **named, **into)

        drawn = computed(f"cuRAND's {name}", by_numpy, *args, *options.values())
        result = cupy.asarray(drawn, dtype if name == "uniform" else None)
        if out is not None:
            out[...] = result
        return result if out is None else out


def _generate(draw: Callable, dtype: str, state: Any, start: int, count: int, *by: float) -> None:
    cells = array_at(start, [count], dtype)
    queue("cuRAND", lambda: draw(state._numbers, cells, *by), out=cells)


def stand_in() -> None:
    draws: dict[str, Callable[..., np.ndarray]] = {
        # cuRAND's uniform numbers include 1 and leave out 0.
        "Uniform": lambda numbers, cells: 1 - numbers.random(cells.size, cells.dtype),
        "Normal": lambda numbers, cells, mean, spread: numbers.normal(mean, spread, cells.size),
        "LogNormal": lambda numbers, cells, *shape: numbers.lognormal(*shape, cells.size),
    }
    contents: dict[str, object] = {f"CURAND_RNG_PSEUDO_{n}": value for n, value in METHODS.items()}
    for name, draw in draws.items():
        contents[f"generate{name}"] = partial(_generate, draw, "f4")
        contents[f"generate{name}Double"] = partial(_generate, draw, "f8")
    contents.update(
        createGenerator=lambda method: BitGenerator(0),
        destroyGenerator=lambda state: None,
        setPseudoRandomGeneratorSeed=lambda state, seed: state.__init__(int(seed)),
        setGeneratorOffset=lambda state, count: state._numbers.bit_generator.advance(count),
        generate=partial(_generate, lambda draw, e: draw.integers(0, 2**32, e.size, "u4"), "u4"),
    )
    provide("cupy_backends.cuda.libs.curand", "cuRAND", contents)
    for name in DISTRIBUTIONS.split():
        setattr(Generator, name, partialmethod(Generator._draw, name))
    provide("cupy.random._generator_api", "cuRAND", {"Generator": Generator})
    kinds = {n: type(n, (BitGenerator,), {}) for n in ("XORWOW", "MRG32k3a", "Philox4x3210")}
    for module in (cupy.random, cupy.random._bit_generator):
        vars(module).update(kinds, BitGenerator=BitGenerator)
