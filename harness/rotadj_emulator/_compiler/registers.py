"""PTX's special registers, such as `%tid.x`."""

import re
from collections.abc import Callable
from functools import partial

from rotadj_emulator._cards import THREADS_PER_MULTIPROCESSOR
from rotadj_emulator._compiler.frames import Frame
from rotadj_emulator._llvm import Value
from rotadj_emulator._runtime.rows import WARP

CLOCKS = "%clock", "%clock64", "%globaltimer"


def special(frame: Frame, name: str) -> Value | None:
    """The value of a special register, if one has this name."""
    machine, block, axis = frame.machine_field, frame.block_field, name[-1]
    one, dynamic = frame.code.constant("i32", 1), partial(machine, "dynamic_shared")

    def clock() -> Value:
        frame.in_machine("ticks").store(ticks := machine("ticks") + 32)
        return ticks

    readers: dict[str, Callable[[], Value]] = {
        "%tid.x": lambda: frame.load(frame.in_warp(axis), 32),
        "%ntid.x": lambda: machine(f"block_dim_{axis}"),
        "%ctaid.x": lambda: block(axis),
        "%nctaid.x": lambda: machine(f"grid_{axis}"),
        "%clusterid.x": lambda: block(axis) / machine(f"cluster_{axis}"),
        "%nclusterid.x": lambda: machine(f"grid_{axis}") / machine(f"cluster_{axis}"),
        "%cluster_ctaid.x": lambda: block(axis) % machine(f"cluster_{axis}"),
        "%cluster_nctaid.x": lambda: machine(f"cluster_{axis}"),
        "%cluster_ctarank": lambda: block("rank"),
        "%cluster_nctarank": lambda: machine("cluster_size"),
        "%is_explicit_cluster": lambda: machine("cluster_size") > 1,
        "%envreg1": lambda: machine("workspace") >> 32,
        "%envreg2": lambda: machine("workspace") & 2**32 - 1,
        "WARP_SZ": lambda: frame.code.word(WARP),
        "%laneid": lambda: frame.lane_numbers,
        "%warpid": lambda: frame.warp_field("first") / WARP,
        "%nwarpid": lambda: frame.code.word(THREADS_PER_MULTIPROCESSOR // WARP),
        "%smid": lambda: block("number") % machine("multiprocessors"),
        "%nsmid": lambda: machine("multiprocessors"),
        "%lanemask_eq": lambda: one << frame.lane_numbers,
        "%lanemask_lt": lambda: (one << frame.lane_numbers) - 1,
        "%lanemask_le": lambda: 2 * (one << frame.lane_numbers) - 1,
        "%lanemask_ge": lambda: -(one << frame.lane_numbers),
        "%lanemask_gt": lambda: -2 * (one << frame.lane_numbers),
        "%dynamic_smem_size": dynamic,
        # A block's shared memory is handed out in units of 128 bytes.
        "%total_smem_size": lambda: machine("static_shared") + dynamic() + 127 & -128,
        "%gridid": lambda: machine("grid_id"),
        **dict.fromkeys(CLOCKS, clock),
    }
    reader = readers.get(re.sub(r"\.[yz]$", ".x", name))
    return reader() if reader else None
