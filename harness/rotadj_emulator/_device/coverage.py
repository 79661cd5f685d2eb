"""Which lines of their source the kernels have run, and what they compare values against."""

from itertools import chain, compress

import numpy as np

from rotadj_emulator._compiler.program import Program
from rotadj_emulator._device.hazards import is_the_authors, source_line
from rotadj_emulator._device.kernels import Kernel


class Coverage:
    """Line coverage. A line has run if any of its instructions has, in any specialisation."""

    def __init__(self) -> None:
        self._flags: dict[tuple[Kernel, int], tuple[Program, np.ndarray]] = {}

    def flags_of(self, kernel: Kernel) -> np.ndarray:
        """The array in which a kernel sets a flag for each of its marks that it passes."""
        program = kernel.program
        fresh = program, np.zeros(len(program.marks), np.uint8)
        if kernel.conventions.is_the_librarys:
            return fresh[1]
        return self._flags.setdefault((kernel, len(program.marks)), fresh)[1]

    def unrun_lines(self) -> list[str]:
        has_run: dict[str, bool] = {}
        for (kernel, _), (program, flags) in self._flags.items():
            ran = set(chain(*compress(program.marks, flags)))
            for line in sorted(filter(is_the_authors, set(chain(*program.marks)))):
                place = source_line(kernel, (line,))
                # A compiler puts a function's own end, or a copy of it, on a line with no code.
                if place and "(`" in place and not place.endswith(("(`}`)", "(`{`)")):
                    has_run[place] = has_run.get(place, False) or line in ran
        return [place for place in has_run if not has_run[place]]

    def reach(self) -> int:
        return sum(1 + int(np.count_nonzero(flags)) for _, flags in self._flags.values())

    def constants(self) -> list[float]:
        found = {number for program, _ in self._flags.values() for number in program.constants}
        return sorted(found, key=lambda number: (abs(number), number))
