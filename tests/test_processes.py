"""Threads, forks, caches and imports."""

import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import rotadj
from rotadj._threads import limited_to


@pytest.mark.slow
def test_no_call_leaves_its_bounds(python):
    printed = python(Path(__file__).with_name("fuzz_public_calls.py"), NUMBA_BOUNDSCHECK="1")
    assert "nothing tripped" in printed


def test_many_callers_and_any_thread_count_get_the_same_bits(noise):
    y, angles = noise(5, 300, 400, dtype="float32"), noise(5)

    def call(_):
        return rotadj.rotate_adjoint(y, angles, input_shape=(300, 400)).tobytes()

    with limited_to(1):
        alone = call(0)
    with limited_to(3), ThreadPoolExecutor(6) as pool:
        assert set(pool.map(call, range(24))) == {alone}


@pytest.mark.skipif(sys.platform != "linux", reason="it reads each thread's time from /proc")
def test_helpers_work_then_sleep_then_wake(python):
    printed = python("""
        import os, time
        import numpy as np, rotadj

        def running_times():
            files = [f"/proc/self/task/{helper}/schedstat" for helper in helpers]
            return np.array([int(open(file).read().split()[0]) for file in files])

        def once_asleep():
            for _ in range(300):
                before = running_times()
                time.sleep(0.1)
                if (running_times() == before).all():
                    return before
            raise AssertionError("a helper never sleeps")

        x = np.ones((1024, 1024), np.float32)
        rotadj.rotate(x[:9, :9], 0.5)
        others = os.listdir("/proc/self/task")
        rotadj.set_num_threads(3)
        rotadj.rotate(x, 0.5)
        helpers = set(os.listdir("/proc/self/task")).difference(others)
        before = once_asleep()
        rotadj.rotate(x, 0.5)
        print(once_asleep() > before)
    """)
    assert printed.strip() == "[ True  True]"


def test_helpers_take_on_the_caller_s_floating_point_mode():
    x = np.full((1024, 1024), 1e-40, np.float32)
    with limited_to(3):
        plain = rotadj.rotate(x, 0.5)
        if not torch.set_flush_denormal(True):
            pytest.skip("this CPU cannot flush denormals")
        try:
            flushed = [rotadj.rotate(x, 0.5) for _ in range(5)]
        finally:
            torch.set_flush_denormal(False)
        assert (plain.any(), np.any(flushed)) == (True, False)
        np.testing.assert_array_equal(rotadj.rotate(x, 0.5), plain)


def test_the_stack_that_a_call_needs(python):
    printed = python("""
        import threading
        import numpy as np, rotadj

        def work():
            x = np.ones((4, 600, 600), complex)
            for function in rotadj.rotate, rotadj.rotate_adjoint:
                print(round(function(x, 0.5, method="bicubic")[:, 200:400, 200:400].real.mean()))

        rotadj.set_num_threads(3)
        threading.stack_size(2**16)
        work()
        assert threading.stack_size(2**20) == 2**16
        threading.Thread(target=work).start()
    """)
    assert printed.split() == ["1"] * 4


def test_no_helper_keeps_an_array_after_the_call():
    with limited_to(4):
        for _ in range(50):
            x = np.ones((300, 300), np.float32)
            watched = weakref.ref(x), weakref.ref(rotadj.rotate(x, 0.3))
            del x
            assert [array() for array in watched] == [None, None]


@pytest.mark.parametrize("bad", [0, -1, 1.5, True, "2"])
def test_a_bad_thread_count(bad):
    with pytest.raises((TypeError, ValueError), match="number of threads"):
        rotadj.set_num_threads(bad)


def test_forks_spawns_loaders_and_exit(python):
    printed = python("""
        import atexit, multiprocessing, os
        import numpy as np
        import rotadj

        X = np.random.default_rng(0).random((600, 600), np.float32)

        def work(_=None):
            rotadj.set_num_threads(2)
            return float(rotadj.rotate(X, 0.5).sum())

        if __name__ == "__main__":
            import torch

            if hasattr(os, "sched_setaffinity"):
                os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
                assert rotadj.get_num_threads() == 1
            torch.set_num_threads(1)
            right = work()
            assert torch.get_num_threads() == 1
            for way in ("fork", "spawn"):
                with multiprocessing.get_context(way).Pool(1) as pool:
                    assert pool.map(work, range(2)) == [right] * 2
            loader = torch.utils.data.DataLoader(range(3), num_workers=1, collate_fn=work)
            assert list(loader) == [right] * 3
            atexit.register(lambda: print("at exit", work() == right))
    """)
    assert "at exit True" in printed


def test_importing_is_light(python):
    printed = python("""
        import sys, rotadj
        rotadj.rotate([[1.0]], 1.0)
        heavy = {"torch", "cupy", "numba", "pandas", "hypothesis", "rotadj_harness"}
        print(heavy & set(sys.modules))
    """)
    assert printed.strip() == "set()"
