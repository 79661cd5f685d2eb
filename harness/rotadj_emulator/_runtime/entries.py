"""The runtime's functions that a kernel or a launch calls."""

from collections.abc import Callable

from rotadj_emulator._runtime import (
    barriers,
    copies,
    counters,
    matrices,
    mbarriers,
    ordering,
    sanitizer,
    scheduler,
    spinning,
    tensor_maps,
    threads,
)

CORE = "core"

PARTS: dict[str, tuple[Callable[..., int], ...]] = {
    CORE: (
        scheduler.run_grid,
        threads.wait,
        threads.shuffle,
        threads.keep_step,
        threads.finish,
        threads.request,
        threads.complain,
        threads.push_frame,
        sanitizer.access,
    ),
    "counters": (counters.count_block, counters.count_access, counters.count_bulk),
    "ordering": (
        spinning.fence_in_a_loop,
        spinning.hesitate,
        ordering.cover,
        ordering.commit,
        ordering.wait_for_groups,
        barriers.arrive,
        barriers.arrive_in_cluster,
        barriers.wait_for_cluster,
    ),
    "copies": (
        mbarriers.initialise_mbarrier,
        mbarriers.arrive_at_mbarrier,
        mbarriers.arrive_after_copies,
        mbarriers.test_mbarrier,
        copies.copy_async,
        copies.copy_bulk,
        copies.store_async,
        tensor_maps.copy_tensor,
    ),
    "matrices": (matrices.multiply, matrices.move_fragment),
}
"""The runtime's entry points, in parts that are compiled separately.

Each function takes the machine's address and then other 64-bit words, and returns one. A part is
compiled when a kernel first needs it, so that a plain kernel waits only for the core.
"""

PART_OF = {function.__name__: part for part, functions in PARTS.items() for function in functions}
