"""The way in for Numba's device arrays: as views in CuPy or torch, on the array's own stream."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING

from rotadj._arrays.handover import cupy_stream
from rotadj._arrays.kinds import CUPY, TORCH, Kind, is_numba_array
from rotadj._backends.registry import BackendUnavailableError
from rotadj._model.types import SameKind
from rotadj._plan.arguments import Request
from rotadj._plan.plans import compute
from rotadj._workarounds import import_numba_cuda

if TYPE_CHECKING:
    from numba.cuda.cudadrv.devicearray import DeviceNDArray
    from numba.cuda.cudadrv.driver import Stream


def apply(request: Request, x: "DeviceNDArray", *arguments: SameKind) -> "DeviceNDArray":
    """Do a call on a Numba device array. The arguments are `compute`'s."""
    out = arguments[-1]
    if not (out is None or is_numba_array(out)):
        raise TypeError(f"out must be a Numba device array like the input, not {type(out)}")
    result = on_views(partial(compute, request), x, *arguments)
    return result if out is None else out


def on_views(
    function: Callable[..., SameKind], x: "DeviceNDArray", *arguments: SameKind
) -> "DeviceNDArray":
    """Call a function on views of Numba's arrays, and give its result back as one of those."""
    kind = TORCH if (reason := CUPY.why_unavailable()) else CUPY
    if reason and TORCH.why_unavailable(("cuda",)):
        raise BackendUnavailableError(f"a Numba device array needs CuPy or torch: {reason}")
    images, *views = (_view(kind, each, x.stream) for each in (x, *arguments))
    device = kind.device(images)
    with kind.using(device), _on_stream(kind, x.stream):
        result = function(images, *views)
    cuda = import_numba_cuda()
    with cuda.gpus[int(device.partition(":")[2])]:
        return cuda.as_cuda_array(result, sync=False).bind(x.stream)


def _view(kind: Kind, value: SameKind, stream: "Stream") -> SameKind:
    if not is_numba_array(value):
        return value
    if value.stream and value.stream is not stream:
        value.stream.synchronize()
    # The library would wait for a stream that the interface names, although the work goes there.
    interface = value.__cuda_array_interface__ | {"stream": None}
    holder = SimpleNamespace(__cuda_array_interface__=interface, owner=value)
    return kind.xp.asarray(holder)


def _on_stream(kind: Kind, stream: "Stream") -> AbstractContextManager[object]:
    cuda = kind.xp.cuda
    if kind is CUPY:
        return cupy_stream(cuda.Stream.from_external(stream) if stream else cuda.Stream.null)
    return cuda.stream(cuda.ExternalStream(int(stream)) if stream else cuda.default_stream())
