"""Races between streams, and between a stream and the host. "here" marks the two operations."""

import inspect

import cupy
import cupyx
import numpy as np
import pytest
import torch

SET_COLUMN = cupy.RawKernel(
    'extern "C" __global__ void set_column(float* x, int j) { x[2 * threadIdx.x + j] = j; }',
    "set_column",
)


def side():
    return cupy.cuda.Stream(non_blocking=True)


def an_event_between_two_streams(right):
    x, first, second = cupy.zeros(9), side(), side()
    cupy.cuda.Device().synchronize()
    with first:
        early = first.record()
        x += 1  # here
    second.wait_event(first.record() if right else early)
    with second:
        return x * 2  # here


def a_stream_that_does_not_block(right):
    x = cupy.zeros(9)  # here
    with cupy.cuda.Stream(non_blocking=not right):
        x += 1  # here


def a_destroyed_stream(right):
    with side() as stream:
        x = cupy.arange(9)  # here
        if right:
            stream.synchronize()
    del stream
    return x.get()  # here


def columns_of_one_array(right):
    x = cupy.empty((32, 2), "float32")
    for column in (0, int(right)):
        with side():
            SET_COLUMN((1,), (32,), (x, np.int32(column)))  # here
    return x


def memory_that_cupy_s_pool_hands_out_again(right):
    cupy.get_default_memory_pool().free_all_blocks()
    x, stream = cupy.ones(9), side()
    cupy.cuda.Device().synchronize()
    with stream:
        y = x + 1  # here
    if right:
        cupy.cuda.Stream.null.wait_event(stream.record())
    del x
    return y, cupy.zeros(9)  # here


def a_transform_by_a_stand_in(right):
    x = cupy.ones(8, "complex64")  # here
    with cupy.cuda.Stream(non_blocking=not right):
        return cupy.fft.fft(x)  # here


def the_host_reads_a_copy_s_target(right):
    x, host = cupy.arange(9.0), cupyx.zeros_pinned(9)
    x.get(out=host, blocking=right)  # here
    return host.sum()  # here


def the_host_writes_a_copy_s_source(right):
    x, host = cupy.empty(5000), cupyx.zeros_pinned((2, 5000))
    x.set(host[0], cupy.cuda.Stream.null)  # here
    host[int(right)] = host[0] + 1  # here


def the_host_reads_managed_memory(right):
    x = cupy.ndarray(9, "float32", cupy.cuda.malloc_managed(36))
    host = np.ctypeslib.as_array((np.ctypeslib.ctypes.c_float * 9).from_address(x.data.ptr))
    x.fill(1)  # here
    if right:
        cupy.cuda.Device().synchronize()
    return x, host[3]  # here


def torch_s_own_operations(right):
    x, stream = torch.ones(4, 4, device="cuda"), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        x[:, 0] += 1  # here
    return x, x[:, int(right)].sum()  # here


def memory_that_torch_hands_out_again(right):
    x, stream = torch.ones(99).cuda(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        y = x + 1  # here
    x.record_stream(stream if right else torch.cuda.current_stream())
    del x
    return y, torch.zeros(100, device="cuda")  # here


def a_tensor_that_has_not_arrived(right):
    host = torch.ones(9, device="cuda").to("cpu", non_blocking=not right)  # here
    return host.sum()  # here


def a_pinned_tensor_that_has_not_left(right):
    host, x = torch.ones(9).pin_memory(), torch.empty(9, device="cuda")
    x.copy_(host, non_blocking=not right)  # here
    host.zero_()  # here


def a_backward_pass_after_a_side_stream(right):
    x, stream = torch.ones(9).cuda().requires_grad_(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        loss = x.exp().sum()  # here
    return loss.backward() if right else loss.item()  # here


PROGRAMS = [each for each in globals().values() if inspect.isfunction(each) and each is not side]


@pytest.mark.parametrize("program", PROGRAMS)
def test_both_operations_are_named_with_their_lines(seen, program):
    for right in (True, False):
        cupy.cuda.Device().synchronize()
        assert seen.take() == []
        program(right)
    cupy.cuda.Device().synchronize()
    lines, first = inspect.getsourcelines(program)
    marked = [n for n, line in enumerate(lines, first) if line.rstrip().endswith("here")]
    hazard, *_ = seen.take()
    assert (hazard.kind, hazard.file, hazard.line) == ("race", __file__, marked[-1])
    assert f"queued at test_streams.py line {marked[0]} " in hazard.story


def test_misused_events_and_captures():
    events = [cupy.cuda.Event(disable_timing=True) for _ in range(2)]
    for event in events:
        event.record()
    with pytest.raises(RuntimeError, match="InvalidResourceHandle"):
        cupy.cuda.get_elapsed_time(*events)

    x, other = cupy.zeros(4), side()
    with side() as stream:
        for joins in (False, True):
            stream.begin_capture()
            other.wait_event(stream.record())
            with other:
                x.fill(1)
            if joins:
                stream.wait_event(other.record())
                stream.end_capture()
            else:
                with pytest.raises(RuntimeError, match="Unjoined"):
                    stream.end_capture()
        stream.begin_capture()
        with pytest.raises(RuntimeError, match="CapturedEvent"):
            stream.record().synchronize()
        with pytest.raises(RuntimeError, match="Invalidated"):
            stream.end_capture()


def test_the_null_stream_cannot_join_a_capture():
    with side() as stream:
        stream.begin_capture()
        with pytest.raises(RuntimeError, match="CaptureImplicit"):
            cupy.cuda.Stream.null.wait_event(stream.record())
        with pytest.raises(RuntimeError, match="Invalidated"):
            stream.end_capture()
    assert (cupy.ones(2) + 1).tolist() == [2, 2]


def test_a_thread_s_own_stream_can_capture():
    x = cupy.zeros(4)
    with cupy.cuda.Stream.ptds as stream:
        stream.begin_capture()
        x.fill(1)
        stream.end_capture().launch()
    assert x.tolist() == [1] * 4
