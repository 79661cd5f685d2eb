"""Call each kind of kernel of the named backends, for a sanitizer to watch.

Every array is an allocation of its own and of its exact size, since a pool would hide an overrun,
and would hand out memory that looks initialised.
"""

import argparse
import os
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import rotadj
from rotadj.extend import KINDS, get_backend, implements

SIDES = 100, 107  # Some tiles lie wholly inside the image, and some hang over its edges.
KERNELS = [
    ("float32", "bilinear"),
    ("complex64", "bilinear"),
    ("float32", "nearest"),
    ("float32", "spline3"),
    ("complex128", "bicubic"),
]


def calls(dtype: str, method: str, quick: bool) -> Iterator[Callable[..., object]]:
    """The calls to watch, each as a function of the backend's name."""
    real, imaginary = np.random.default_rng(0).normal(size=(2, 5, *SIDES))
    stack = (real + 1j * imaginary if dtype.startswith("complex") else real).astype(dtype)
    for function in (rotadj.rotate, rotadj.rotate_adjoint):
        yield partial(function, stack[0], 0.6, method=method)
        yield partial(function, stack, -2.3, method=method, shift=(0.5, -20))
        if not quick:
            yield partial(function, stack[:2], [np.pi / 2, 4.0], method=method)
    if (dtype, method) == KERNELS[0] and not quick:
        yield partial(rotadj.project, stack[0], [0.3, 2.0])
        yield partial(rotadj.project_adjoint, stack[0, :2], [0.3, 2.0], input_shape=SIDES)
        yield partial(rotadj.rotate_dangle, stack[0], 0.6)


def atomics(name: str) -> None:
    backend = get_backend(name)
    kind = KINDS[backend.arrays]
    if implements(backend, "scatter_add"):
        arrays = np.zeros(3, "complex64"), np.arange(99) % 3, np.full(99, 1j, "complex64")
        out, index, values = (kind.adopt(array, "cuda:0") for array in arrays)
        backend.scatter_add(out, index, values)
        np.testing.assert_array_equal(kind.to_numpy(out), [33j] * 3)


def main(names: list[str], quick: bool) -> None:
    os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    if any(get_backend(name).arrays == "cupy" for name in names):
        KINDS["cupy"].xp.cuda.set_allocator(None)
    for name in names:
        for dtype, method in KERNELS[: 1 if quick else None]:
            for call in calls(dtype, method, quick):
                expected = np.asarray(call(backend="reference"))
                bound = 1e-5 * abs(expected).max()
                np.testing.assert_allclose(np.asarray(call(backend=name)), expected, 0, bound)
            print(f"{name}: {method} in {dtype} is right", flush=True)
        atomics(name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backends", nargs="+")
    parser.add_argument("--quick", action="store_true", help="only the float32 bilinear rotations")
    options = parser.parse_args()
    main(options.backends, options.quick)
