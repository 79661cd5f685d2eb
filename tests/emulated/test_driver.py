"""Launch limits, streams, events, pinned memory and graphs, through the real libraries."""

import copy

import cupy
import numpy as np
import pytest
import torch
from numba import cuda

pytestmark = pytest.mark.filterwarnings("ignore:.*Grid size")

IDLE = 'extern "C" __global__ void idle() {}'
TOO_LARGE = [
    ((1, 65536, 1), (1, 1, 1), 0),
    ((1, 1, 65536), (1, 1, 1), 0),
    ((1, 1, 1), (33, 32, 1), 0),
    ((1, 1, 1), (1, 1, 65), 0),
    ((1, 1, 1), (1, 1, 1), 48 * 1024 + 1),
]


@cuda.jit
def increment(x):
    if cuda.grid(1) < len(x):
        x[cuda.grid(1)] += 1


@pytest.mark.parametrize(("grid", "block", "shared"), TOO_LARGE)
def test_a_launch_past_a_limit_gets_the_library_s_error(grid, block, shared):
    with pytest.raises(cupy.cuda.driver.CUDADriverError, match="INVALID_VALUE"):
        cupy.RawKernel(IDLE, "idle")(grid, block, (), shared_mem=shared)
    with pytest.raises(Exception, match="CUDA_ERROR_INVALID_VALUE"):
        increment[grid, block, 0, shared](cupy.zeros(0))


def test_a_launch_at_the_limits(operations):
    idle = cupy.RawKernel(IDLE, "idle")
    idle.max_dynamic_shared_size_bytes = 227 * 1024
    assert operations(lambda: idle((1, 65535), (1,), ()))[0].name == "idle"
    assert operations(lambda: idle((1,), (1024,), (), shared_mem=227 * 1024))[0].name == "idle"


def test_printf_and_assert(seen, capsys):
    source = r"""extern "C" __global__ void talk(int n) {
        printf("%d: %5.2f %s %lld\n", threadIdx.x, 0.5 * n, "of", -1ll << 40);
        assert(n > 0);
    }"""
    talk = cupy.RawKernel(source, "talk")
    talk((1,), (2,), (np.int32(3),))
    assert capsys.readouterr().out == f"0:  1.50 of {-(2**40)}\n1:  1.50 of {-(2**40)}\n"
    with pytest.raises(cupy.cuda.driver.CUDADriverError, match="ASSERT"):
        talk((1,), (1,), (np.int32(0),))
    assert "fails to assert `n > 0`" in str(*seen.take())


@pytest.mark.parametrize(
    ("non_blocking", "waits", "ordered"),
    [(True, False, False), (True, True, True), (False, False, True)],
)
def test_what_orders_two_streams(seen, operations, non_blocking, waits, ordered):
    x, side = cupy.zeros(4), cupy.cuda.Stream(non_blocking=non_blocking)

    def work():
        x.fill(1)
        if waits:
            side.wait_event(cupy.cuda.Stream.null.record())
        with side:
            cupy.negative(x)

    first, second = operations(work)
    assert (first.stream.handle, second.stream.handle) == (0, side.ptr)
    assert (first.is_known_to(second.clock), second.is_known_to(first.clock)) == (ordered, False)
    assert [hazard.kind for hazard in seen.take()] == ["race"] * (not ordered)


def test_long_work_is_unfinished_until_it_is_waited_for():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        before = stream.record_event()
        torch.cuda._sleep(2**30)
        after = stream.record_event()
    assert (before.query(), after.query(), stream.query()) == (True, False, False)
    after.synchronize()
    assert stream.query()


def test_pinned_memory_and_events_in_numba():
    host, stream, events = cuda.pinned_array(50), cuda.stream(), (cuda.event(), cuda.event())
    host[:] = np.arange(50)
    events[0].record(stream)
    x = cuda.to_device(host, stream)
    increment[1, 64, stream](x)
    x.copy_to_host(host, stream)
    events[1].record(stream)
    stream.synchronize()
    assert host.tolist() == list(range(1, 51))
    assert cuda.event_elapsed_time(*events) > 0


def test_a_graph_runs_when_it_is_launched():
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.zeros(5)
        stream.begin_capture()
        x += (x + 2) - x
        graph = stream.end_capture()
        assert not x.any()
        graph.launch()
        graph.launch()
        assert x.tolist() == [4] * 5

        stream.begin_capture()
        with pytest.raises(RuntimeError, match=r"[cC]apture"):
            stream.synchronize()
        with pytest.raises(RuntimeError, match="Invalidated"):
            stream.end_capture()


def test_a_tensor_reports_its_device_and_lends_its_memory():
    x = torch.arange(4.0, device="cuda:1") * 2
    assert (str(x.device), x.is_cuda, x[1:].is_cuda, x.cpu().is_cuda) == (
        "cuda:1",
        True,
        True,
        False,
    )
    with cuda.gpus[1]:
        increment[1, 32](cuda.as_cuda_array(x))
    assert x.tolist() == [1, 3, 5, 7]
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(4)
    with pytest.raises(TypeError, match=r"cpu\(\)"):
        x.numpy()


def test_common_ways_to_a_cuda_tensor():
    with torch.device("cuda"):
        x = torch.rand(3, generator=torch.Generator("cuda").manual_seed(0))
    assert (x.is_cuda, copy.deepcopy(x).is_cuda, torch.ones(1).is_cuda) == (True, True, False)
    cupy.from_dlpack(x)[:] = 3
    assert x.tolist() == [3] * 3


def test_an_empty_tensor_is_uninitialised_until_torch_writes_it(seen):
    x = torch.empty(8, device="cuda")
    x[:4] = 0
    increment[1, 32](cuda.as_cuda_array(x[:4]))
    assert seen.take() == []
    increment[1, 32](cuda.as_cuda_array(x))
    assert [hazard.kind for hazard in seen.take()] == ["uninitialised"]


def test_a_kernel_reports_its_constant_memory():
    source = '__constant__ int c[9]; extern "C" __global__ void k(int* y) { *y = c[*y]; }'
    assert cupy.RawKernel(source, "k").const_size_bytes == 36
