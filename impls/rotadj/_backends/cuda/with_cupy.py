"""The `cupy` and `cupy-atomic` backends: CUDA C++, compiled by NVRTC when first needed."""

import struct
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from rotadj._arrays.kinds import CUPY, kind_of
from rotadj._backends.cuda import launch
from rotadj._backends.cuda.launch import Atomic, Call, Cuda, Kernel, Launcher, Triple
from rotadj._model.methods import BASES, QUARTER_TURN_LIMIT, SNAP
from rotadj._model.types import SameKind
from rotadj._workarounds import torch_raw_stream

HERE = Path(__file__).parent
FILES = "geometry.cuh", "windows.cuh", "tiles.cuh", "kernels.cu", "rays.cuh"
OPTIONS = ("--std=c++17",)
CONSTANTS = {"SNAP": SNAP, "QUARTER_TURN_LIMIT": QUARTER_TURN_LIMIT}
CONSTANTS |= {n: getattr(launch, n) for n in ("TILE", "PATCH", "RAY_PARTS", "VIEWS_AT_ONCE")}

_CALL = struct.Struct("15q13d7q")
"""The layout of geometry.cuh's `Call`, which a kernel takes by value."""
_BY_VALUE = np.dtype(f"V{_CALL.size}")


class Cupy(Cuda):
    arrays = "cupy"
    most_tiles, continues_forwards = 8, True

    def launcher(self, kernel: Kernel) -> Launcher:
        return partial(_add_at if kernel.name == "add_at" else _rotate, kernel)


class CupyAtomic(Atomic, Cupy):
    pass


def _rotate(
    kernel: Kernel, grid: Triple, block: Triple, source: SameKind, target: SameKind, call: Call
) -> None:
    poses = call.poses
    # These are all fields in their order. Unpacking them by name would take twice as long.
    numbers = call[0] + call[1] + call[2:-1] + poses[0] + poses[1:2] + poses[2] + poses[3:]
    by_value = np.frombuffer(_CALL.pack(*numbers), _BY_VALUE)
    if kind_of(target) is CUPY:
        _function(kernel, target.device.id)(grid, block, (source, target, by_value))
        return
    index, arguments = target.get_device(), (source.data_ptr(), target.data_ptr(), by_value)
    stream = SimpleNamespace(ptr=torch_raw_stream(index))
    with nullcontext() if CUPY.is_current(device := f"cuda:{index}") else CUPY.using(device):
        _function(kernel, index)(grid, block, arguments, stream=stream)


def _add_at(kernel: Kernel, grid: Triple, block: Triple, *arguments: SameKind) -> None:
    _function(kernel, arguments[0].device.id)(grid, block, arguments)


@cache
def source(continues: bool = False) -> str:
    """All kernels' C++ as one text, so that CuPy's cache on disk notices an edit to a header too.

    The directives let a compiler or a sanitizer name each file and its own lines.
    """
    values = CONSTANTS | {"CONTINUES": int(continues)}
    constants = (f"constexpr auto {name} = {value!r};\n" for name, value in values.items())
    files = (f'#line 1 "{(HERE / name).as_posix()}"\n{(HERE / name).read_text()}' for name in FILES)
    geometry, windows, *others = files
    return "".join([*constants, geometry, windows, *_basis_functions(), *others])


def _basis_functions() -> Iterator[str]:
    """The C++ of each B-spline's weight and slope."""
    for name, method in BASES.items():
        for function, pieces in (("weight", method.pieces), ("slope", method.slopes)):
            choices = ""
            for k, piece in enumerate(pieces):
                value = f"Real({piece[-1]!r})"
                for coefficient in piece[-2::-1]:
                    value = f"fma({value}, d - Real({k * method.step}), Real({coefficient!r}))"
                choices += f"d < Real({(k + 1) * method.step}) ? {value} : "
            yield "template <> template <class Real> __device__ Real "
            yield f"{_class_of(name)}::{function}(Real d) {{ return {choices}0; }}\n"


def _class_of(method: str) -> str:
    return f"Basis<{method[-1]}>" if method in BASES else method.title()


def expression(kernel: Kernel) -> str:
    """The kernel's name in C++."""
    pixel = f"{'float' if kernel.real == 'float32' else 'double'}, {kernel.lanes}"
    if kernel.name == "add_at":
        return f"add_at<{pixel}>"
    if kernel.name == "tiled":
        form = f"{kernel.warps}, {str(kernel.reuses).lower()}, {kernel.patches}"
        return f"by_tile<{kernel.lanes}, {kernel.operation.name}, {form}>"
    operator = f"{pixel}, {kernel.operation.name}, {_class_of(kernel.method)}"
    if kernel.name == "rays":
        return f"{'back_project' if kernel.operation.is_adjoint else 'project'}<{operator}>"
    return f"by_pixel<{operator}, {str(kernel.name == 'scatter').lower()}>"


@cache
def _function(kernel: Kernel, device: int) -> Callable[..., None]:
    """Compile a kernel and load it on `device`, which must be the current one."""
    name, code = expression(kernel), source(kernel.continues)
    return CUPY.xp.RawModule(code=code, options=OPTIONS, name_expressions=[name]).get_function(name)
