"""Naming the lines of `load_inline`'s strings as their author knows them."""

import difflib
import linecache
import os
import re
import traceback
from bisect import bisect_right
from pathlib import Path

from rotadj_emulator._device.callers import is_the_users
from rotadj_emulator._ptx.module import Line, with_source

_FILE = re.compile(r'(\.file\s+(\d+)\s+")([^"]*)')


class SourceMap:
    """Where the text of a file that torch has generated comes from.

    That is a Python file among the callers, if one holds most of the text. Otherwise the text
    goes by the name of its argument, and is counted from the first line that the user gave.
    """

    def __init__(self, generated: Path, argument: str, implicit: str) -> None:
        self.generated, text = generated.name, generated.read_text(errors="replace")
        lines, implicit_lines = text.splitlines(), implicit.count("\n") * text.startswith(implicit)
        self._text = "\n".join(lines[implicit_lines:])
        self.file, self._starts, self._shifts = argument, [0], [-implicit_lines]
        own = [line.strip() for line in lines[implicit_lines:]]
        best = sum(map(len, own)) / 2
        callers = dict.fromkeys(frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
        for file in (os.path.abspath(e) for e in callers if is_the_users(e) and e[0] != "<"):
            theirs = [line.strip() for line in linecache.getlines(file)]
            runs = difflib.SequenceMatcher(None, own, theirs, False).get_matching_blocks()[:-1]
            runs = [run for run in runs if any(own[run.a : run.a + run.size])]
            if (score := sum(len("".join(own[run.a : run.a + run.size])) for run in runs)) > best:
                self.file, best = file, score
                self._starts = [run.a + implicit_lines + 1 for run in runs]
                self._shifts = [run.b - run.a - implicit_lines for run in runs]
        if self.file == argument:
            linecache.cache[argument] = 0, None, self._text.splitlines(True), argument

    def _line(self, number: int) -> int:
        return max(number + self._shifts[max(bisect_right(self._starts, number) - 1, 0)], 1)

    def relocate(self, place: Line) -> Line:
        """The author's file and line for a place, if that lies in the generated file."""
        file, number = place
        return Line(self.file, self._line(number)) if Path(file).name == self.generated else place

    def rewrite(self, ptx: str) -> str:
        """Put the author's file and lines into PTX that was compiled from the generated file."""
        files = {number: name for _, number, name in _FILE.findall(ptx)}
        for number in (n for n, name in files.items() if Path(name).name == self.generated):
            ptx = _FILE.sub(lambda f, n=number: f[1] + self.file if f[2] == n else f[0], ptx)  # type: ignore[misc]
            place = rf"((?:\.loc|inlined_at)\s+{number}\s+)([1-9]\d*)"
            ptx = re.sub(place, lambda found: f"{found[1]}{self._line(int(found[2]))}", ptx)
        return ptx if Path(self.file).is_absolute() else with_source(ptx, self.file, self._text)
