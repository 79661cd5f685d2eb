"""The way in for Numba's device arrays: as views in CuPy or torch, on the array's own stream."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

from rotadj._arguments import Options
from rotadj._arrays import CUPY, TORCH, Kind, is_numba_array
from rotadj._handover import cupy_stream
from rotadj._registry import BackendUnavailableError
from rotadj._workarounds import import_numba_cuda


def apply(
    compute: Callable[..., Any],
    op: str,
    x: Any,
    angle: Any,
    center: Any,
    out: Any,
    options: Options,
) -> Any:
    if not (out is None or is_numba_array(out)):
        raise TypeError(
            f"out must be a Numba device array like the input, not {type(out).__name__}"
        )
    kind = TORCH if (reason := CUPY.why_unavailable()) else CUPY
    if reason and TORCH.why_unavailable(("cuda",)):
        raise BackendUnavailableError(f"a Numba device array needs CuPy or torch: {reason}")
    images, *others = (_view(kind, each, x.stream) for each in (x, angle, center, out))
    device = kind.device(images)
    with kind.using(device), _on_stream(kind, x.stream):
        result = compute(op, images, *others, options)
    if out is not None:
        return out
    cuda = import_numba_cuda()
    with cuda.gpus[int(device.partition(":")[2])]:
        return cuda.as_cuda_array(result, sync=False).bind(x.stream)


def _view(kind: Kind, value: Any, stream: Any) -> Any:
    if not is_numba_array(value):
        return value
    if value.stream and value.stream is not stream:
        value.stream.synchronize()
    # The library would wait for a stream that the interface names, although the work goes there.
    interface = value.__cuda_array_interface__ | {"stream": None}
    holder = SimpleNamespace(__cuda_array_interface__=interface, owner=value)
    return kind.xp.asarray(holder)


def _on_stream(kind: Kind, stream: Any) -> AbstractContextManager[Any]:
    cuda = kind.xp.cuda
    if kind is CUPY:
        return cupy_stream(cuda.Stream.from_external(stream) if stream else cuda.Stream.null)
    return cuda.stream(cuda.ExternalStream(int(stream)) if stream else cuda.default_stream())
