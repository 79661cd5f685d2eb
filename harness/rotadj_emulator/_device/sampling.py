"""Trial launches, which run only a few blocks of a grid that is too large to run in full."""

import math
import time
from dataclasses import dataclass, field
from itertools import product

from rotadj_emulator._device.kernels import Configuration, Kernel
from rotadj_emulator._ptx.body import Body
from rotadj_emulator._ptx.flow import independent_of_data

SPREAD = 7
"""How many blocks are run, beside those at the grid's corners."""


@dataclass
class Sample:
    """What has become of the trial launches in one `sampling_blocks` block."""

    seconds: float
    """How long each launch may take."""
    unfinished: list[str] = field(default_factory=list)
    """Why each launch that could not finish has stopped. Its size has then not been tried."""
    _deadline: float = 0.0
    _trusted: dict[Kernel, set[int]] = field(default_factory=dict)

    def begin(self, configuration: Configuration) -> list[range]:
        """Start the clock of a launch, and choose its clusters."""
        self._deadline = time.monotonic() + self.seconds
        x, y, z = (a // b for a, b in zip(configuration.grid, configuration.cluster, strict=True))
        corners = {i + x * (j + y * k) for i, j, k in product((0, x - 1), (0, y - 1), (0, z - 1))}
        # Steps of the golden ratio fall in with no side of the grid.
        others = {int(n * (math.sqrt(5) - 1) / 2 % 1 * x * y * z) for n in range(1, SPREAD + 1)}
        return [range(each, each + 1) for each in sorted(corners | others, reverse=True)]

    def is_late(self) -> bool:
        return time.monotonic() > self._deadline

    def trusts(self, kernel: Kernel, position: int) -> bool:
        """Whether an access would go to the same place if its kernel's arrays held real data."""
        if kernel not in self._trusted:
            body = Body(kernel.function, kernel.library.module)
            self._trusted[kernel] = independent_of_data(body)
        return position in self._trusted[kernel]
