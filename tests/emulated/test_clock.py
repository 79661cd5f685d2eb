"""The order of the operations round a timed call. No time is looked at."""

import cupy
import pytest

from rotadj.extend import KINDS
from rotadj_harness._timing.clocks import CudaClock


@pytest.fixture(params=["cupy", "torch"])
def clock(request):
    return CudaClock(KINDS[request.param], "cuda:0", flush_bytes=256)


def test_work_on_a_stream_of_its_own_lies_between_the_events(clock, gpu, operations, monkeypatch):
    x, own, marks = cupy.ones(9), cupy.cuda.Stream(non_blocking=True), []
    record = gpu.streams.record
    monkeypatch.setattr(gpu.streams, "record", lambda *a: record(*a) or marks.append(a[0].clock))

    def call():
        with own:
            cupy.negative(x, out=x)

    *_, flush, work = operations(lambda: clock.time(call))
    start, stop = (mark.get(work.stream, 0) for mark in marks)
    assert flush.precedes(work)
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
