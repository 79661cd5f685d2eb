"""How much of a picture survives a full turn in sixteen steps."""

import math
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec

import numpy as np

from rotadj.extend import KINDS, METHOD_NAMES
from rotadj_harness._results.rows import BARE_FFTS, COPY, QualityRow
from rotadj_harness._rotation.bench.peers import PEERS, Prepare
from rotadj_harness._rotation.bench.pictures import default_image
from rotadj_harness._rotation.bench.runners import through_rotadj
from rotadj_harness._rotation.bench.workloads import Workload

TURNS, RADIUS = 16, 200


def quality_rows(with_peers: bool) -> Iterator[QualityRow]:
    """The PSNR after a full turn, for each of our methods and of the peers'.

    The built-in backends agree to rounding, so one of them stands for all.
    """
    for method in METHOD_NAMES:
        yield _row("numba-cpu", method, "numpy", partial(through_rotadj, "numba-cpu"))
    for name, peer in PEERS.items() if with_peers else ():
        rotates = name not in (COPY, BARE_FFTS) and "forward" in peer.ops
        if rotates and "cpu" in peer.devices and find_spec(peer.package):
            yield from (_row(name, method, peer.arrays, peer.prepare) for method in peer.methods)


def _row(name: str, method: str, arrays: str, prepare: Prepare) -> QualityRow:
    label, picture = default_image()
    workload = Workload("forward", method, "float32", picture.shape, 2 * math.pi / TURNS, 1)
    x = KINDS[arrays].adopt(picture.astype("float32"), "cpu")
    runner = prepare(x, workload)
    for _ in range(TURNS):
        x[...] = runner.read(runner.call()).images[..., 0]
    down, across = (np.arange(side) - (side - 1) / 2 for side in picture.shape[1:])
    miss = (np.asarray(x) - picture)[0][np.hypot(down[:, None], across) < RADIUS]
    return QualityRow(name, method, label, round(-10 * math.log10(np.mean(miss**2)), 2))
