"""The three kinds of array, behind the few operations in which they differ."""

import importlib
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, cached_property, lru_cache, partial
from types import ModuleType

import numpy as np

from rotadj._arrays.files import is_borrowed, may_map_one_file
from rotadj._model.types import Array, Device, DType, SameKind, Shape
from rotadj._workarounds import is_zero_tensor

INSTALL = "install it with the extra {}, as in pip install '.[{}]'"
NEEDS_TORCH = INSTALL.format("torch", "torch")
NEEDS_CUDA = INSTALL.format("cuda12 or cuda13", "cuda13")


def device_type(device: Device) -> str:
    return device.partition(":")[0]


@cache
def _name_of(dtype: object) -> str:
    return dtype.name if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")


class Kind:
    """The operations in which array libraries differ. This base class serves NumPy.

    Dtypes are names, and devices are such as "cpu" and "cuda:0". As `rotadj.extend.ArrayKind`, it
    offers `name`, `xp`, `why_unavailable`, `home`, `dtype`, `device`, `full`, `adopt`, `to_numpy`,
    `using` and `wait`. The others may change.
    """

    name = "numpy"
    fft_module = "scipy.fft"

    @cached_property
    def xp(self) -> ModuleType:
        """The library's namespace, for the functions that all kinds spell alike."""
        return importlib.import_module(self.name)

    @cached_property
    def fft(self) -> ModuleType:
        return importlib.import_module(self.fft_module)

    def why_unavailable(self, devices: Sequence[str] = ()) -> str | None:
        """Why the library cannot run here, or on any of these types of device."""
        return None

    def fused(self, function: Callable[..., SameKind]) -> Callable[..., SameKind]:
        """An elementwise function whose first argument is `xp`, as one kernel if that can be."""
        return partial(function, self.xp)

    def dtype(self, array: SameKind) -> DType:
        return _name_of(array.dtype)

    def device(self, array: SameKind) -> Device:
        return "cpu"

    def key(self, array: SameKind) -> Hashable:
        """A cache key: arrays with equal keys have equal `Spec`s. This is on every call's path."""
        try:
            return array.__class__, array.shape, array.strides, array.dtype, array.flags.num
        except AttributeError:  # It is no array, which the checks will say.
            return None

    def home(self, device: Device, devices: Sequence[str] = ()) -> Device:
        """Where a backend of this kind, limited to `devices`, works on data from `device`."""
        return "cpu"

    def empty(self, shape: Sequence[int], dtype: DType, device: Device) -> SameKind:
        return self.xp.empty(shape, dtype)

    def allocator(self, shape: Shape, dtype: DType, device: Device) -> Callable[[], Array]:
        """A function that allocates an empty array, with the arguments resolved beforehand."""
        return partial(np.empty, shape, np.dtype(dtype))

    def full(self, shape: Sequence[int], value: object, dtype: DType, device: Device) -> SameKind:
        """A new array that holds a number, or an array that broadcasts to it."""
        array = self.empty(shape, dtype, device)
        array[...] = value
        return array

    def arange(self, count: int, device: Device) -> SameKind:
        return self.xp.arange(count, dtype="float64")

    def cast(self, array: SameKind, dtype: DType) -> SameKind:
        return array.astype(dtype, copy=False)

    def dense(self, array: SameKind, dtype: DType) -> SameKind:
        """`array` as plain, C-contiguous `dtype`; a copy only if it must be."""
        if self.is_plain(array) and self.is_dense(array) and self.dtype(array) == dtype:
            return array
        return self.copy(array, dtype)

    def copy(self, array: SameKind, dtype: DType) -> SameKind:
        return self.full(array.shape, array, dtype, self.device(array))

    def is_plain(self, array: SameKind) -> bool:
        """Whether the bytes in memory are the values, as a kernel would read them."""
        return array.dtype.isnative and array.flags.aligned

    def is_dense(self, array: SameKind) -> bool:
        return array.flags.c_contiguous

    def strides(self, array: SameKind) -> Shape:
        """The array's strides, in bytes."""
        return array.strides

    def address(self, array: SameKind) -> int:
        return array.ctypes.data

    def overlap(self, a: SameKind, b: SameKind) -> bool:
        """Whether two arrays may share memory. It is false only if they do not."""
        if np.may_share_memory(a, b):
            return True
        return is_borrowed(b) and is_borrowed(a) and may_map_one_file(a, b)

    def store(self, target: SameKind, values: SameKind, add: bool = False) -> None:
        target[...] = target + values if add else values

    def to_numpy(self, array: SameKind) -> np.ndarray:
        return array

    def adopt(self, array: SameKind, device: Device) -> SameKind:
        """An array of any kind as one of this kind on `device`: a view if it is there already."""
        return kind_of(array).to_numpy(array)

    def stream(self, device: Device) -> SameKind:
        """The current CUDA stream, as the library's own object."""
        raise NotImplementedError

    def wait(self, device: Device) -> None:
        """Wait until the work on the current stream is done."""
        if device_type(device) == "cuda":
            self.stream(device).synchronize()

    def using(self, device: Device) -> AbstractContextManager[object]:
        """A context in which `device` is the current one."""
        return nullcontext()

    def is_current(self, device: Device) -> bool:
        """Whether `using(device)` is sure to change nothing. Asking is much cheaper than using."""
        return False


class _DeviceKind(Kind):
    """What torch and CuPy share: arrays whose overlap is judged from their addresses."""

    def overlap(self, a: SameKind, b: SameKind) -> bool:
        if 0 in a.shape or 0 in b.shape:
            return False
        (a_start, a_stop), (b_start, b_stop) = self._extent(a), self._extent(b)
        return a_start < b_stop and b_start < a_stop

    def _extent(self, array: SameKind) -> tuple[int, int]:
        if self.is_dense(array):
            return (start := self.address(array)), start + array.nbytes
        steps = zip(array.shape, self.strides(array), strict=True)
        reaches = [(size - 1) * stride for size, stride in steps]
        start = self.address(array) + sum(reach for reach in reaches if reach < 0)
        return start, start + sum(map(abs, reaches)) + array.itemsize


class _Torch(_DeviceKind):
    name = "torch"
    fft_module = "torch.fft"

    def why_unavailable(self, devices: Sequence[str] = ()) -> str | None:
        try:
            torch = self.xp
        except ImportError:
            return f"torch is missing; {NEEDS_TORCH}"
        if devices and not any(getattr(torch, device).is_available() for device in devices):
            return f"torch finds no {' or '.join(devices)} device"
        return None

    def device(self, array: SameKind) -> Device:
        return str(array.device)

    def overlap(self, a: SameKind, b: SameKind) -> bool:
        if super().overlap(a, b):
            return True
        if not all(self.device(each) == "cpu" and self.is_plain(each) for each in (a, b)):
            return False
        # Only memory that torch has allocated itself can be resized.
        if a.untyped_storage().resizable() or b.untyped_storage().resizable():
            return False
        return may_map_one_file(self.as_bits(a), self.as_bits(b))

    def as_bits(self, array: SameKind) -> np.ndarray:
        """A view of a CPU tensor for NumPy, which sees the bits of bfloat16 as integers."""
        is_unknown = array.dtype is self.xp.bfloat16
        return self.to_numpy(array.detach().view(self.xp.int16) if is_unknown else array)

    def is_strided(self, array: SameKind) -> bool:
        return array.layout == self.xp.strided and not array.is_nested

    def key(self, array: SameKind) -> Hashable:
        if not self.is_strided(array):
            return None
        return array.shape, array.stride(), array.dtype, array.device, self.is_plain(array)

    def allocator(self, shape: Shape, dtype: DType, device: Device) -> Callable[[], Array]:
        return partial(self.xp.empty, shape, dtype=getattr(self.xp, dtype), device=device)

    def home(self, device: Device, devices: Sequence[str] = ()) -> Device:
        if not devices or device_type(device) in devices:
            return device
        present = next(kind for kind in devices if getattr(self.xp, kind).is_available())
        return str(self.xp.empty(0, device=present).device)

    def empty(self, shape: Sequence[int], dtype: DType, device: Device) -> SameKind:
        return self.xp.empty(tuple(shape), dtype=getattr(self.xp, dtype), device=device)

    def arange(self, count: int, device: Device) -> SameKind:
        return self.xp.arange(count, dtype=self.xp.float64, device=device)

    def cast(self, array: SameKind, dtype: DType) -> SameKind:
        return array.to(getattr(self.xp, dtype))

    def is_plain(self, array: SameKind) -> bool:
        return not (array.is_conj() or array.is_neg() or is_zero_tensor(array))

    def is_dense(self, array: SameKind) -> bool:
        return array.is_contiguous()

    def strides(self, array: SameKind) -> Shape:
        return tuple(stride * array.itemsize for stride in array.stride())

    def address(self, array: SameKind) -> int:
        return array.data_ptr()

    def to_numpy(self, array: SameKind) -> np.ndarray:
        return array.numpy(force=True)

    def adopt(self, array: SameKind, device: Device) -> SameKind:
        kind = kind_of(array)
        if kind is CUPY and device == "cpu":  # This torch may have been built without CUDA.
            array, kind = kind.to_numpy(array), NUMPY
        if kind is not self:
            # An axis of size 1 can have any stride, and must not force a copy.
            if kind.is_dense(array):
                array = array.reshape(-1).reshape(array.shape)
            # torch has neither negative strides nor read-only memory.
            frozen = kind is NUMPY and not array.flags.writeable
            if frozen or any(step < 0 or step % array.itemsize for step in array.strides):
                array = kind.copy(array, kind.dtype(array))
            array = self.xp.as_tensor(array, device=kind.device(array))
        return array.to(device, non_blocking=array.device.type == "cpu")

    def stream(self, device: Device) -> SameKind:
        return self.xp.cuda.current_stream(device)

    def using(self, device: Device) -> AbstractContextManager[object]:
        return self.xp.cuda.device(device) if device_type(device) == "cuda" else nullcontext()

    def is_current(self, device: Device) -> bool:
        return device.startswith("cuda") and device == f"cuda:{self.xp.cuda.current_device()}"


class _Cupy(_DeviceKind):
    name = "cupy"
    fft_module = "cupy.fft"

    def why_unavailable(self, devices: Sequence[str] = ()) -> str | None:
        try:
            cuda = self.xp.cuda
        except ImportError:
            return f"CuPy is missing; {NEEDS_CUDA}"
        try:
            present = cuda.runtime.getDeviceCount() > 0
        except RuntimeError:
            present = False
        return None if present else "CuPy finds no CUDA GPU; it needs one, and NVIDIA's driver"

    @cache  # noqa: B019 - There is one instance.
    def fused(self, function: Callable[..., SameKind]) -> Callable[..., SameKind]:
        def on_arrays(*terms: SameKind) -> SameKind:
            # CuPy would work out `number - 1` in float16, so each number is made an array.
            zero = 0 * (terms[0] != terms[0]).astype("float64")
            return function(self.xp, *(e if e.dtype == bool else e - zero for e in terms))

        return self.xp.fuse(kernel_name=function.__name__)(on_arrays)

    def device(self, array: SameKind) -> Device:
        return f"cuda:{array.device.id}"

    def key(self, array: SameKind) -> Hashable:
        return array.shape, array.strides, array.dtype, array.device.id

    def allocator(self, shape: Shape, dtype: DType, device: Device) -> Callable[[], Array]:
        if self._device_count == 1:
            return partial(self.xp.ndarray, shape, np.dtype(dtype))
        return partial(self.empty, shape, dtype, device)

    def home(self, device: Device, devices: Sequence[str] = ()) -> Device:
        return device if device_type(device) == "cuda" else f"cuda:{self.xp.cuda.Device().id}"

    def is_current(self, device: Device) -> bool:
        return self._device_count == 1 or device == f"cuda:{self.xp.cuda.runtime.getDevice()}"

    @cached_property
    def _device_count(self) -> int:
        return self.xp.cuda.runtime.getDeviceCount()

    def empty(self, shape: Sequence[int], dtype: DType, device: Device) -> SameKind:
        if self.is_current(device):
            return self.xp.empty(shape, dtype)
        with self.using(device):
            return self.xp.empty(shape, dtype)

    def full(self, shape: Sequence[int], value: object, dtype: DType, device: Device) -> SameKind:
        with self.using(device):
            return super().full(shape, value, dtype, device)

    def cast(self, array: SameKind, dtype: DType) -> SameKind:
        if self.dtype(array) == dtype:
            return array
        with self.using(self.device(array)):
            return array.astype(dtype)

    def is_plain(self, array: SameKind) -> bool:
        return True

    def address(self, array: SameKind) -> int:
        return array.data.ptr

    def to_numpy(self, array: SameKind) -> np.ndarray:
        with self.using(self.device(array)):
            return array.get()

    def adopt(self, array: SameKind, device: Device) -> SameKind:
        kind = kind_of(array)
        if kind is TORCH and not array.is_cuda:
            array = kind.to_numpy(array)
        elif kind is TORCH:
            with self.using(kind.device(array := array.detach())):
                plain = array if kind.is_plain(array) else kind.copy(array, kind.dtype(array))
                array = self.xp.asarray(plain)
        with self.using(device):
            return self.xp.asarray(array)

    def stream(self, device: Device) -> SameKind:
        with self.using(device):
            return self.xp.cuda.get_current_stream()

    @contextmanager
    def using(self, device: Device) -> Iterator[None]:
        """A context in which `device` is the current one.

        Leaving CuPy's own `Device` would make a context on the device that it goes back to.
        """
        cuda, index = self.xp.cuda, int(device.partition(":")[2])
        # The runtime is asked first, since it starts the driver.
        is_current, before = cuda.runtime.getDevice() == index, cuda.driver.ctxGetCurrent()
        cuda.runtime.setDevice(index)
        try:
            yield
        finally:
            if not is_current:  # CuPy counts on a context that it has used staying in place.
                cuda.driver.ctxSetCurrent(before)


NUMPY, TORCH, CUPY = Kind(), _Torch(), _Cupy()
KINDS = {kind.name: kind for kind in (NUMPY, TORCH, CUPY)}
"""The kinds of array, by the names that `Backend.arrays` takes."""


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance`, for a class from a package that is not worth importing for it."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


is_jax_array = partial(is_instance, module="jax", name="Array")  # Or a value that JAX is tracing.
is_jax_tracer = partial(is_instance, module="jax.core", name="Tracer")
is_dask_array = partial(is_instance, module="dask.array", name="Array")
is_numba_array = partial(is_instance, module="numba.cuda.cudadrv.devicearray", name="DeviceNDArray")
"""Whether a value is a Numba device array. One in managed or mapped memory counts as NumPy's."""


def is_labelled(value: object) -> bool:
    return is_instance(value, "xarray", "DataArray") or is_instance(value, "xarray", "Variable")


def lazy_data(value: SameKind) -> SameKind:
    """The Dask array that an xarray holds, which NumPy would compute. Any other value stays."""
    is_lazy = is_labelled(value) and value.chunks and is_dask_array(value.data)
    return value.data if is_lazy else value


def kind_of(array: object) -> Kind:
    """The kind of an array. Whatever is neither torch's nor CuPy's is left to NumPy."""
    return _kind_of_class(array.__class__)  # type: ignore[arg-type]


@lru_cache(64)
def _kind_of_class(kind: type) -> Kind:
    for module, name, found in (("torch", "Tensor", TORCH), ("cupy", "ndarray", CUPY)):
        if issubclass(kind, getattr(sys.modules.get(module), name, ())):
            return found
    return NUMPY
