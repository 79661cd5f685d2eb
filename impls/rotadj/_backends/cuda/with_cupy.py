"""The `cupy` and `cupy-atomic` backends: CUDA C++, compiled by NVRTC when first needed."""

from collections.abc import Callable
from functools import cache
from pathlib import Path

from rotadj._arrays.kinds import CUPY
from rotadj._backends.cuda.launch import Argument, Atomic, Cuda, Kernel, Triple
from rotadj._model import methods

HERE = Path(__file__).parent
INCLUDE = '#include "windows.cuh"'
OPTIONS = ("--std=c++17",)
CONSTANTS = ("SNAP", "QUARTER_TURN_ROUNDING", "QUARTER_TURN_LIMIT")


class Cupy(Cuda):
    arrays = "cupy"

    def launch(self, kernel: Kernel, grid: Triple, block: Triple, *arguments: Argument) -> None:
        _function(kernel, CUPY.device(arguments[0]))(grid, block, arguments)


class CupyAtomic(Atomic, Cupy):
    pass


@cache
def source() -> str:
    """As one text, so that CuPy's cache on disk notices an edit to the header too."""

    def read(name: str) -> str:
        """The directive lets a compiler or a sanitizer name the file and its own lines."""
        return f'#line 1 "{(HERE / name).as_posix()}"\n{(HERE / name).read_text()}'

    constants = "".join(f"constexpr double {n} = {getattr(methods, n)!r};\n" for n in CONSTANTS)
    return constants + read("windows.cuh") + read("kernels.cu").replace(INCLUDE, "")


def expression(kernel: Kernel) -> str:
    """The kernel's name in C++."""
    if not kernel.dtype:
        return f"{kernel.name}<void>"
    parameters = ["float" if kernel.real == "float32" else "double", str(kernel.lanes)]
    if kernel.method:
        parameters += [kernel.operation.name, kernel.method.title()]
    return f"{kernel.name}<{', '.join(parameters)}>"


@cache
def _function(kernel: Kernel, device: str) -> Callable[..., None]:
    """`device` is the current one, which the function is loaded on."""
    name = expression(kernel)
    module = CUPY.xp.RawModule(code=source(), options=OPTIONS, name_expressions=[name])
    return module.get_function(name)
