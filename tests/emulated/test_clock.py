"""The order of the operations round a timed call. No time is looked at."""

import cupy
import pytest

from rotadj.extend import KINDS
from rotadj_emulator._device.streams import Event
from rotadj_harness._results.rows import STORAGES
from rotadj_harness._rotation.bench.peers import copy_of
from rotadj_harness._rotation.bench.runners import lanes
from rotadj_harness._rotation.bench.workloads import Workload
from rotadj_harness._timing.clocks import CudaClock


@pytest.fixture(params=["cupy", "torch"])
def clock(request):
    return CudaClock(KINDS[request.param], "cuda:0", flush_bytes=256)


def test_work_on_a_stream_of_its_own_lies_between_the_events(clock, operations, monkeypatch):
    x, own, events = cupy.ones(9), cupy.cuda.Stream(non_blocking=True), []
    monkeypatch.setattr(Event, "milliseconds_until", lambda *pair: events.extend(pair) or 1.0)

    def call():
        with own:
            cupy.negative(x, out=x)

    *_, flush, work = operations(lambda: clock.time(call))
    start, stop = (event.clock.get(work.stream, 0) for event in events)
    assert flush.is_known_to(work.clock)
    assert start < work.clock[work.stream] <= stop


@pytest.mark.parametrize("synchronises", [False, True])
def test_the_kernel_s_own_time_is_given_only_if_the_host_was_hidden(clock, gpu, synchronises):
    order, stream = [], gpu.streams.null[0]

    def renew():
        order.append("renew")
        gpu.streams.submit(stream, "long work")
        stream.stay_busy()

    def call():
        order.append("call")
        if synchronises:
            cupy.cuda.Device().synchronize()

    found = clock.time_kernels(renew, call, lambda _: order.append("look"))
    assert (order, found is None) == (["renew", "call", "look"], synchronises)


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("count", [1, 3])
def test_the_benchmark_s_copy_is_the_driver_s_own(noise, seen, operations, count, storage):
    workload = Workload("forward", "bilinear", "complex64", (count, 5, 6), 0.6, 1, storage=storage)
    values, order = noise(count, 5, 6, dtype="complex64"), STORAGES[storage]
    x = cupy.moveaxis(cupy.asarray(values.transpose(order).copy()), (0, 1, 2), order)
    runner, launches = copy_of(x, workload), seen.launches
    assert (len(operations(runner.call)), seen.launches) == (1, launches)
    assert runner.read(None).images.get().tolist() == lanes(values).tolist()
