"""Text for people: messages, tables and the exit status."""

import re
import sys
from collections.abc import Sequence

OK, FAILED, WRONG_CALL, INTERRUPTED, TERMINATED = 0, 1, 2, 130, 143
LONGEST_CAUSE = 300

complaints: list[str] = []
"""What `complain` has said."""


class UsageError(Exception):
    """The user's command line or file is wrong. The message is shown with no traceback."""


def exit_status(failed: bool, wrong: bool) -> int:
    return FAILED if failed else WRONG_CALL if wrong else OK


def plain(text: object) -> str:
    """The text on one line, and with no control characters, which a terminal would obey."""
    if str(text).isprintable():
        return str(text)
    line = re.sub(r"\x1b\[[0-9;]*m", "", str(text))
    line = re.sub(r"[\t\r\n]+", " ", line)
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)


def one_line(error: BaseException) -> str:
    """An exception's cause in brief. A compiler's message can run to many kilobytes."""
    # Triton wraps its error once for each function that leads to it.
    while type(error.__cause__) is type(error) and type(error).__name__ == "CompilationError":
        error = error.__cause__
    lines = [plain(line).strip() for line in str(error).splitlines()]
    lines = [line for line in lines if line and not line.startswith("Failed in ")]
    return f"{type(error).__name__}: {_telling(lines)}".removesuffix(": ")[:LONGEST_CAUSE]


def _telling(lines: list[str]) -> str:
    """The compiler's own complaint, with the source line that it puts a caret under."""
    carets = [n for n, line in enumerate(lines) if n and set(line) == {"^"}]
    complaint = next((line for line in lines if "error:" in line), lines[0] if lines else "")
    if not carets:
        return complaint
    if re.fullmatch(r"at \d+:\d+:", complaint):  # Triton gives the place first.
        complaint = " ".join(lines[carets[0] + 1 :])
    # NVRTC names a temporary file, and Numba names the user's.
    complaint = re.sub(r"^\S+\.cu\((\d+)\)", r"line \1", complaint)
    places = re.findall(r'File "[^"]*?([^"/]*)", (line \d+)', " ".join(lines[: carets[0]]))
    where = "".join(f"{file} {line} " for file, line in places[-1:])
    return f"{complaint[: LONGEST_CAUSE // 2]}, at {where}`{lines[carets[0] - 1]}`"


def joined(*remarks: str) -> str:
    """The remarks that are not empty, as one row's detail."""
    return "; ".join(filter(None, remarks))


def listed(*parts: str) -> str:
    return ", ".join(filter(None, parts))


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def install_hint(extra: str) -> str:
    return f"install it with the extra {extra}, as in pip install '.[{extra}]'"


def say(text: str = "") -> None:
    print(plain(text), flush=True)


def complain(text: object) -> None:
    complaints.append(plain(text))
    print(f"rotadj: {plain(text)}", file=sys.stderr, flush=True)


def table(header: Sequence[str], rows: Sequence[Sequence[object]], markdown: bool = False) -> str:
    cells = [[plain(cell) for cell in row] for row in (header, *rows)]
    if markdown:
        cells = [[re.sub(r"([\\|<\[`*&])", r"\\\1", cell) for cell in row] for row in cells]
        cells.insert(1, ["---"] * len(header))
        return "\n".join(f"| {' | '.join(row)} |" for row in cells)
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{seconds * scale:.{3 if seconds * scale < 999.5 else 4}g} {unit}"


def number(value: float | None, style: str) -> str:
    return "" if value is None else format(value, style)
