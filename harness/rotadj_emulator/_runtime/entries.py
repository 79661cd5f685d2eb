"""The runtime's functions that a kernel or a launch calls."""

from collections.abc import Callable

from rotadj_emulator._runtime import counters, races, sanitizer, scheduler

FUNCTIONS: tuple[Callable[..., int], ...] = (
    scheduler.run_grid,
    scheduler.wait,
    scheduler.shuffle,
    scheduler.keep_step,
    scheduler.finish,
    scheduler.request,
    scheduler.multiply,
    scheduler.push_frame,
    sanitizer.access,
    races.fence,
    counters.count_block,
    counters.count_access,
)
"""Each takes the machine's address and then other 64-bit words, and returns one."""
