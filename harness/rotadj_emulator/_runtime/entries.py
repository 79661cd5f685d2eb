"""The runtime's functions that a kernel or a launch calls."""

from collections.abc import Callable

from rotadj_emulator._runtime import (
    barriers,
    cells,
    copies,
    counters,
    filter,
    matrices,
    mbarriers,
    ordering,
    recording,
    requests,
    sanitizer,
    scheduler,
    spinning,
    stamps,
    threads,
)

CORE = "core"

PARTS: dict[str, tuple[Callable[..., object], ...]] = {
    CORE: (
        scheduler.run_grid,
        cells.merge_cells,
        requests.ask,
        requests.report,
        stamps.enter_lane,
        stamps.keep_step,
        sanitizer.access,
        filter.load_lanes,
        filter.store_lanes,
        filter.clear_lanes,
        spinning.rest,
        spinning.end_lap,
        spinning.yield_before_store,
        barriers.meet,
        barriers.permute,
        barriers.wait_at_barrier,
        threads.finish,
        threads.push_frame,
        threads.spill,
        threads.unspill,
        threads.pass_on,
    ),
    "counters": (counters.count_block, counters.count_access, counters.count_bulk),
    "recording": (recording.record_entry,),
    "ordering": (
        spinning.fence_in_a_loop,
        spinning.set_registers,
        spinning.wait_for_the_launch_before,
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
        copies.copy_tensor,
    ),
    "matrices": (matrices.multiply,),
}
"""The runtime's entry points, in parts that are compiled separately.

Each function takes 64-bit words and returns one, which is 0 for None. A handler passes the
machine's address first. A part is compiled when a kernel first needs it, so that a plain kernel
waits only for the core. The other parts call the core's entries, and have their own copies of any
other function.
"""

PART_OF = {function.__name__: part for part, functions in PARTS.items() for function in functions}
