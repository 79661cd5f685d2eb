"""NumPy's FFT in the place of cuFFT's plans. CuPy's `fft` runs on top.

A load or store callback runs as a kernel, before or after NumPy's FFT.
"""

import json
import math
import re
import threading
from collections import defaultdict
from collections.abc import Sequence
from itertools import count
from typing import Any

import cupy
import numpy as np

from rotadj_emulator._adapters.stand_ins.host import provide, queue
from rotadj_emulator._device.memory import array_at
from rotadj_emulator._errors import NotEmulatedError

TYPES = {"C2C": 0x29, "R2C": 0x2A, "C2R": 0x2C, "Z2Z": 0x69, "D2Z": 0x6A, "Z2D": 0x6C}
FORWARD, INVERSE = -1, 1

_DTYPES = {"R": "float32", "D": "float64", "C": "complex64", "Z": "complex128"}
KINDS = "COMPLEX", "COMPLEX_DOUBLE", "REAL", "REAL_DOUBLE"
"""The element kinds, in the order of `cufftXtCallbackType`, whose four stores follow four loads."""
_ELEMENTS = {"C": "Complex", "Z": "DoubleComplex", "R": "Real", "D": "DoubleReal"}
_MARK = b"source:"
_HEADER = (
    "#include <cuComplex.h>\ntypedef cuComplex cufftComplex; typedef float cufftReal;"
    "typedef cuDoubleComplex cufftDoubleComplex; typedef double cufftDoubleReal;"
) + "".join(
    f"typedef cufft{name} (*cufftJITCallbackLoad{letter})(void*, unsigned long long, void*, void*);"
    f"typedef void (*cufftJITCallbackStore{letter})(void*, unsigned long long, cufft{name},"
    " void*, void*);"
    for letter, name in _ELEMENTS.items()
)
_KERNEL = """
extern "C" __global__ void cufft_callback(void* data, cufft{element}* own,
                                          void* info, size_t size) {{
    size_t n = blockIdx.x * size_t(blockDim.x) + threadIdx.x;
    if (n < size) {call};
}}"""
_CALLS = "own[n] = {}(data, n, info, nullptr)", "{}(data, n, own[n], info, nullptr)"
_THREADS = 256

_entered = threading.local()
"""Each thread's `plan`, which is the one whose `with` block the thread is in."""
_pending: dict[int, dict[bool, tuple[cupy.RawKernel, int]]] = defaultdict(dict)
"""By the handle of a plan to come, and by whether it stores: a callback's kernel and pointer."""


def _set_callback(handle: int, name: str, code: bytes, kind: int, info: int) -> None:
    if not code.startswith(_MARK):
        raise NotEmulatedError("a callback of cuFFT that is compiled already; give its source")
    (source, options), stores = json.loads(code.removeprefix(_MARK)), kind >= len(KINDS)
    element = list(_ELEMENTS.values())[kind % len(KINDS)]
    own = re.sub(r"#\s*include\s*<cufft\w*\.h>", "", source)
    text = f"{_HEADER}\n{own}" + _KERNEL.format(element=element, call=_CALLS[stores].format(name))
    _pending[handle][stores] = cupy.RawKernel(text, "cufft_callback", tuple(options)), info


def _dtypes(fft_type: int) -> list[np.dtype]:
    """The dtypes of a transform's input and output."""
    name = next(name for name, number in TYPES.items() if number == fft_type)
    return [np.dtype(_DTYPES[letter]) for letter in name.split("2")]


def _output(a: cupy.ndarray, fft_type: int, axis: int, size: int | None) -> tuple[tuple, np.dtype]:
    """The shape and dtype of a result, whose last transformed `axis` has this `size` if real."""
    shape, (source, target) = list(a.shape), _dtypes(fft_type)
    if source != target:
        shape[axis] = size
    return tuple(shape), target


def _check_output(a: cupy.ndarray, out: cupy.ndarray, *transform: Any) -> None:
    if (out.shape, out.dtype) != _output(a, *transform):
        raise ValueError("out does not have the transform's shape and dtype")
    if out.flags.c_contiguous != a.flags.c_contiguous:
        raise ValueError("out does not have the input's order")


class _Plan:
    """What the stand-ins for CuPy's `Plan1d` and `PlanNd` share."""

    gpus: list[int] | None = None
    last_axis: int = -1
    last_size: int | None
    """The output's length along the last transformed axis."""

    def __init__(self, shape: Sequence[int], fft_type: int, batch: int, callbacks: int) -> None:
        self.shape, self.fft_type, self.batch = tuple(shape), fft_type, batch
        self._source, self._target = _dtypes(fft_type)
        self._callbacks = _pending.pop(callbacks, {})
        self._is_interleaved = False
        """Whether the batch is the fastest axis in memory."""
        # A real plan holds scratch memory, often as much as its data, for as long as it lives.
        self.work_area = cupy.cuda.alloc(math.prod(shape) * batch * self._source.itemsize)

    @classmethod
    def _create(cls, *arguments: Any, **named: Any) -> "_Plan":
        """CuPy makes its plans this way from 14.3 on."""
        return cls(*arguments, **named)

    def __enter__(self) -> "_Plan":
        _entered.plan = self
        return self

    def __exit__(self, *_: object) -> None:
        _entered.plan = None

    def get_output_array(self, a: cupy.ndarray, order: str = "C") -> cupy.ndarray:
        return cupy.empty(*_output(a, self.fft_type, self.last_axis, self.last_size), order)

    def check_output_array(self, a: cupy.ndarray, out: cupy.ndarray) -> None:
        _check_output(a, out, self.fft_type, self.last_axis, self.last_size)

    def fft(self, a: cupy.ndarray, out: cupy.ndarray, direction: int) -> None:
        own = [cupy.empty_like(e) if n in self._callbacks else e for n, e in enumerate((a, out))]
        self._call_back(False, a, own[0])
        source, target = map(self._by_batch, own)
        queue("cuFFT", self._transform, source, direction, out=target)
        self._call_back(True, out, own[1])

    def _call_back(self, stores: bool, data: cupy.ndarray, own: cupy.ndarray) -> None:
        """Run a callback, if there is one, between the caller's data and the transform's own."""
        if stores in self._callbacks:
            (kernel, info), blocks = self._callbacks[stores], -(-own.size // _THREADS)
            kernel((blocks,), (_THREADS,), (data, own, info, own.size))

    def _by_batch(self, array: cupy.ndarray) -> np.ndarray:
        """A NumPy view of an array's memory, with the batch as its first axis."""
        cells, sides = array_at(array.data.ptr, [array.size], array.dtype), (*self.shape[:-1], -1)
        if self._is_interleaved:
            return np.moveaxis(cells.reshape(*sides, self.batch), -1, 0)
        return cells.reshape(self.batch, *sides)

    def _transform(self, values: np.ndarray, direction: int) -> np.ndarray:
        """Transform each item of a batch. Like cuFFT, this scales neither direction."""
        axes = range(1, values.ndim)
        if self._source.kind == "f":
            return np.fft.rfftn(values, axes=axes)
        if self._target.kind == "f":
            return np.fft.irfftn(values, self.shape, axes, "forward")
        if direction == FORWARD:
            return np.fft.fftn(values, axes=axes)
        return np.fft.ifftn(values, axes=axes, norm="forward")


class Plan1d(_Plan):
    def __init__(
        self, nx: int, fft_type: int, batch: int, *, devices: int | Sequence[int] | None = None,
        out: object = None, prealloc_plan: int = 0,
    ) -> None:  # fmt: skip
        super().__init__([nx], fft_type, batch, prealloc_plan)
        self.nx, self.last_size = nx, nx // 2 + 1 if self._source.kind == "f" else nx
        if devices is not None:
            if self._source != self._target:
                raise ValueError("Currently for multiple GPUs only C2C and Z2Z are supported.")
            self.gpus = list(range(devices) if isinstance(devices, int) else devices)
            self.work_area = [self.work_area] * len(self.gpus)


class PlanNd(_Plan):
    """A plan over several axes. It has only the two dense layouts that CuPy asks for."""

    def __init__(
        self, shape: Sequence[int], inembed: object, istride: int, idist: int, onembed: object,
        ostride: int, odist: int, fft_type: int, batch: int, order: str | None = None,
        last_axis: int = -1, last_size: int | None = None, *, prealloc_plan: int = 0,
    ) -> None:  # fmt: skip
        super().__init__(shape, fft_type, batch, prealloc_plan)
        self.order, self.last_axis, self._is_interleaved = order, last_axis, istride > 1
        self.last_size = last_size
        self._plan_key = shape, inembed, istride, idist, onembed, ostride, odist, fft_type, batch


def stand_in() -> None:
    # A callback's source and options are kept as they are, in place of being compiled.
    cupy.fft._callback._compile_with_cache_cuda = lambda source, options, *_, **__: (
        _MARK + json.dumps([source, options]).encode()
    )
    callbacks = (f"CB_{way}_{kind}" for way in ("LD", "ST") for kind in KINDS)
    constants = TYPES | {"FORWARD": FORWARD, "INVERSE": INVERSE} | dict(zip(callbacks, count()))
    contents = dict[str, object](
        {f"CUFFT_{name}": number for name, number in constants.items()},
        create=count(1).__next__,
        setAutoAllocation=lambda handle, allocates: None,
        setJITCallback=_set_callback,
        Plan1d=Plan1d,
        PlanNd=PlanNd,
        _get_output_shape_and_dtype=_output,
        _check_output_array=_check_output,
        get_current_plan=lambda: getattr(_entered, "plan", None),
        getVersion=lambda: 12000,
    )
    provide("cupy.cuda.cufft", "cuFFT", contents)
