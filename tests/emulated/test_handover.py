"""Devices, streams and memory, where the caller's library is not the backend's."""

import warnings

import cupy
import numpy as np
import pytest
import torch
from numba import cuda

from rotadj import rotate, rotate_adjoint
from rotadj._arrays.kinds import CUPY, TORCH

TRITON = pytest.param("triton", marks=pytest.mark.slow)
each_backend = pytest.mark.parametrize(
    "name", ["cupy", "cupy-atomic", "numba-cuda", "torch", TRITON]
)
each_kind = pytest.mark.parametrize("kind", [CUPY, TORCH], ids=lambda kind: kind.name)
IMAGES = np.arange(2 * 5 * 6, dtype="float32").reshape(2, 5, 6)


def assert_close(got, expected):
    np.testing.assert_allclose(np.array(got.tolist()), expected, atol=1e-4)


def side_stream(kind):
    """A context in which a new stream is current."""
    if kind is CUPY:
        return cupy.cuda.Stream(non_blocking=True)
    return torch.cuda.stream(torch.cuda.Stream())


def handle_of(kind, device="cuda:0"):
    return kind.stream(device).__cuda_stream__()[1]


@each_backend
@each_kind
def test_the_caller_s_streams_and_device_are_as_they_were(name, kind):
    x, stream = kind.adopt(IMAGES, "cuda:0"), cupy.cuda.Stream()
    kind.wait("cuda:0")
    stream.use()
    try:
        with side_stream(TORCH):
            before = handle_of(TORCH)
            with cupy.cuda.Device(1):
                rotate(x, 0.3, backend=name)
                assert cupy.cuda.runtime.getDevice() == 1
            assert (handle_of(CUPY), handle_of(TORCH)) == (stream.ptr, before)
    finally:
        cupy.cuda.Stream.null.use()


@each_backend
@each_kind
@pytest.mark.parametrize("method", ["bilinear", pytest.param("fft", marks=pytest.mark.slow)])
def test_all_work_goes_to_the_caller_s_stream(operations, name, kind, method):
    with side_stream(kind):
        x = kind.adopt(IMAGES, "cuda:0")[:, ::2]
        queued = operations(lambda: rotate_adjoint(x, [0.3, 0.4], method=method, backend=name))
        assert {each.stream.handle for each in queued} == {handle_of(kind)}


CALLS = {
    "integers": lambda x, kind, **k: rotate(kind.cast(x, "int16"), 0.3, method="nearest", **k),
    "float32 angles": lambda x, kind, **k: rotate(x, x[:, 0, 1], **k),
    "in place": lambda x, kind, **k: rotate(x, 0.3, out=x, **k),
    "a pair of scalars": lambda x, kind, **k: rotate(x, 0.3, center=(x[0, 0, 1], x[0, 0, 2]), **k),
    "a sum": lambda x, kind, **k: rotate_adjoint(x, [0.3, 1], input_shape=(5, 6), **k),
    "fft": lambda x, kind, **k: rotate(x, 0.3, method="fft", **k),
}


@each_backend
@each_kind
@pytest.mark.parametrize(
    "call",
    [
        pytest.param(call, id=name, marks=[pytest.mark.slow] * (name == "fft"))
        for name, call in CALLS.items()
    ],
)
def test_everything_happens_on_the_array_s_device(operations, name, kind, call):
    x, results = kind.adopt(IMAGES, "cuda:1"), []
    queued = operations(lambda: results.append(call(x, kind, backend=name)))
    assert {each.stream.device for each in queued} == {1}
    assert kind.device(results[0]) == "cuda:1"
    assert_close(results[0], call(torch.tensor(IMAGES), TORCH))


@each_backend
@pytest.mark.parametrize(
    ("images", "angles"), [(TORCH, CUPY), (CUPY, TORCH)], ids=["torch", "cupy"]
)
def test_an_angle_from_the_other_library_is_waited_for(gpu, operations, name, images, angles):
    with side_stream(images), side_stream(angles):
        x, angle = images.adopt(IMAGES, "cuda:0"), angles.full((), 0.5, "float32", "cuda:0")
        gpu.stream(handle_of(angles)).stay_busy()
        (*_, write) = operations(lambda: angle.__iadd__(0.1))
        others = operations(lambda: rotate(x, angle, backend=name))
        assert write.stream.handle == handle_of(angles)
        assert others[-1].stream.handle == handle_of(images)
        assert all(write.is_known_to(each.clock) for each in others)
        # The angle's memory may be used again only once it has been read.
        (*_, reuse) = operations(lambda: angle * 2)
        assert others[-1].is_known_to(reuse.clock)


@each_kind
@pytest.mark.parametrize("name", [None, "reference", "torch"])
def test_a_nan_from_a_gpu_is_refused_on_the_cpu(kind, name):
    with pytest.raises(ValueError, match="angle must be finite"):
        rotate(IMAGES, kind.full((), np.nan, "float64", "cuda:0"), backend=name)
    with pytest.raises(ValueError, match="center must be finite"):
        rotate(IMAGES, 0.3, center=kind.full((2,), np.inf, "float64", "cuda:0"), backend=name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cupy", "numba-cuda"])
def test_scratch_memory_comes_from_the_caller_s_allocator(name):
    x, pool = torch.ones(420, 420, device="cuda"), cupy.get_default_memory_pool()
    pool.free_all_blocks()
    in_pool, in_torch = pool.total_bytes(), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    rotate(x, 0.3, method="fft", backend=name)
    assert pool.total_bytes() == in_pool
    assert torch.cuda.max_memory_allocated() - in_torch > 4 * x.nbytes
    assert torch.cuda.memory_allocated() - in_torch < x.nbytes


@pytest.mark.parametrize("name", [None, "numba-cuda", "torch", "numba-cpu"])
def test_a_numba_array_comes_back_as_one_on_its_stream(operations, name):
    stream, results = cuda.stream(), []
    x, angle = cuda.to_device(IMAGES, stream), cuda.to_device(np.array([0.3, 1]), stream)
    queued = operations(lambda: results.append(rotate(x, angle, backend=name)))
    assert {each.stream.handle for each in queued} == {int(stream)}
    assert (type(results[0]), results[0].stream) == (type(x), stream)
    assert_close(results[0].copy_to_host(), rotate(IMAGES, [0.3, 1]))
    assert rotate_adjoint(x, 0.3, out=results[0], backend=name) is results[0]
    assert_close(results[0].copy_to_host(), rotate_adjoint(IMAGES, 0.3))


def test_a_numba_array_as_the_angle_or_as_the_wrong_out():
    angle = cuda.to_device(np.array([0.3, 1]))
    for x in (
        IMAGES,
        cupy.asarray(IMAGES),
        torch.tensor(IMAGES, device="cuda", requires_grad=True),
    ):
        assert_close(rotate(x, angle), rotate(IMAGES, [0.3, 1]))
    with pytest.raises(TypeError, match="out must be a Numba device array"):
        rotate(cuda.to_device(IMAGES), 0.3, out=IMAGES.copy())


def test_a_warning_that_is_due_once_shows_once():
    x = cupy.asarray(IMAGES)
    rotate(x, 0.3, backend="numba-cuda")
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default")
        for _ in range(3):
            warnings.warn("once", stacklevel=1)
            rotate(x, 0.3, backend="numba-cuda")
    assert [str(each.message) for each in shown] == ["once"]


@pytest.mark.parametrize("name", ["cupy", "numba-cuda"])
def test_a_call_can_be_captured_in_a_graph(name):
    x, angle = cupy.asarray(IMAGES), cupy.array(0.3)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        center = cupy.array([2.0, 2.5])
        out = rotate(x, angle, center=center, backend=name)
        stream.begin_capture()
        rotate(x, angle, center=center, out=out, backend=name)
        graph = stream.end_capture()
        angle.fill(1.0)
        graph.launch()
        assert_close(out, rotate(IMAGES, 1.0))
