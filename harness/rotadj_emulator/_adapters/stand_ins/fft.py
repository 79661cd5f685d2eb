"""NumPy's FFT in the place of cuFFT, whose kernels are machine code. CuPy's `fft` runs on top."""

import sys
from types import ModuleType
from typing import Any, ClassVar

import cupy
import numpy as np

from rotadj_emulator._adapters.stand_ins.host import Host, array_at
from rotadj_emulator._errors import refusing

TYPES = {"C2C": 0x29, "R2C": 0x2A, "C2R": 0x2C, "Z2Z": 0x69, "D2Z": 0x6A, "Z2D": 0x6C}
FORWARD, INVERSE = -1, 1

_DTYPES = {"R": "float32", "D": "float64", "C": "complex64", "Z": "complex128"}


class Plan1d:
    host: ClassVar[Host]
    gpus = None

    def __init__(self, nx: int, fft_type: int, batch: int, **_: Any) -> None:
        self.nx, self.fft_type, self.batch = nx, fft_type, batch
        name = next(name for name, number in TYPES.items() if number == fft_type)
        self._source, self._target = (np.dtype(_DTYPES[letter]) for letter in name.split("2"))
        # A real plan holds scratch memory, often as much as its data, for as long as it lives.
        self.work_area = cupy.cuda.alloc(nx * batch * self._source.itemsize)

    def get_output_array(self, a: Any) -> Any:
        length = self.nx // 2 + 1 if self._source.kind == "f" else self.nx
        return cupy.empty((*a.shape[:-1], length), self._target)

    def check_output_array(self, a: Any, out: Any) -> None:
        if (out.shape, out.dtype) != (self.get_output_array(a).shape, self._target):
            raise ValueError("out does not have the transform's shape and dtype")

    def fft(self, a: Any, out: Any, direction: int) -> None:
        source, target = (
            array_at(e.data.ptr, (self.batch, e.size // self.batch), e.dtype) for e in (a, out)
        )

        def work() -> None:
            target[...] = self._transform(source, direction)

        self.host.queue("cuFFT", work, [source], [target])

    def _transform(self, lines: np.ndarray, direction: int) -> np.ndarray:
        """cuFFT scales neither direction."""
        if self._source.kind == "f":
            return np.fft.rfft(lines)
        if self._target.kind == "f":
            return np.fft.irfft(lines, self.nx, norm="forward")
        return np.fft.fft(lines) if direction == FORWARD else np.fft.ifft(lines, norm="forward")


def stand_in(host: Host) -> None:
    Plan1d.host, module = host, ModuleType("cupy.cuda.cufft")
    vars(module).update(
        {f"CUFFT_{name}": number for name, number in TYPES.items()},
        CUFFT_FORWARD=FORWARD,
        CUFFT_INVERSE=INVERSE,
        Plan1d=Plan1d,
        PlanNd=type("PlanNd", (), {"__init__": refusing("a cuFFT plan for several axes")}),
        get_current_plan=lambda: None,
        getVersion=lambda: 12000,
    )
    cupy.cuda.cufft = sys.modules[module.__name__] = module
    cupy.fft._fft._nd_plan_is_possible = lambda *_: False  # CuPy then takes one axis at a time.
