"""Reading a result table, as written or as a spreadsheet has saved it again."""

import csv
import io
import math
import re
import unicodedata
from dataclasses import MISSING, Field, fields, replace
from itertools import product
from pathlib import Path
from typing import Any, get_args

from charset_normalizer import from_bytes

from rotadj_harness._core.terminal import UsageError
from rotadj_harness._results.rows import FORMAT_VERSION, STATUSES, BenchRow, CheckRow, TableRow
from rotadj_harness._results.writing import FORMULA

DELIMITERS = ",;\t|"
LOWER_CASE = ("device", "law", "op", "method", "dtype", "shape", "status", "output_shape", "mode")
MAY_BE_BLANK = ("detail", "machine", "method", "dtype", "device", "input", "sizes")
VERSION_1_WORDS = {
    "op": ("forward", "adjoint", "gradient"),
    "method": ("nearest", "bilinear", "bicubic", "fft"),
    "dtype": ("float32", "float64", "complex64", "complex128"),
}
"""The values that version 1 allows in these columns. Later versions allow any plain word."""
NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|[+-]?inf|nan", re.IGNORECASE)


def read_table(path: Path, kind: type[TableRow]) -> list[TableRow]:
    """Read and validate a table's rows. `path` is the file, or the folder that holds it."""
    path = path / kind.FILE if path.is_dir() else path
    names = ["format_version", *(field.name for field in fields(kind))]
    required = ["format_version", *(f.name for f in fields(kind) if f.default is MISSING)]
    header, records = _records(path, required)
    if twice := [name for name in names if header.count(name) > 1]:
        raise UsageError(f"{path} has the column {twice[0]} twice")
    rows = []
    for line, cells in records:
        try:
            if len(cells) < len(header) or any(cells[len(header) :]):
                raise ValueError(f"it has {len(cells)} cells, but the header has {len(header)}")
            rows.append(_row(kind, dict(zip(header, cells, strict=False))))
        except ValueError as error:
            raise UsageError(f"{path}, line {line}: {error}") from None
    if not rows:
        raise UsageError(f"{path} has a header but no rows")
    return rows


def read_bench(path: Path) -> list[BenchRow]:
    rows, seen = read_table(path, BenchRow), dict[object, BenchRow]()
    if twice := [row for row in rows if seen.setdefault(row.key, row) is not row]:
        raise UsageError(f"{path} has two rows for {twice[0].backend} on {twice[0].setting}")
    return rows


def read_results(path: Path) -> list[Any]:
    """A benchmark's rows or a check's, whichever the file holds. In a folder, bench.csv wins."""
    if path.is_dir():
        is_check = (path / CheckRow.FILE).exists() and not (path / BenchRow.FILE).exists()
    else:
        words = set(re.findall(r"\w+", _text(path)[:10_000].lower()))
        is_check = {"law", "examples"} <= words and "median_s" not in words
    return read_table(path, CheckRow) if is_check else read_bench(path)


def _text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UsageError(f"{path} is a workbook or an archive; save it as CSV")
    # No threshold is set on how odd the text may look, since a table is mostly figures.
    found = from_bytes(data, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=math.inf).best()
    if found is None or "\0" in (text := str(found)):
        raise UsageError(f"{path} is not text in a known encoding; save it as CSV in UTF-8")
    if not text.strip():
        raise UsageError(f"{path} is empty")
    return unicodedata.normalize("NFC", text)


def _records(path: Path, required: list[str]) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """Parse a table into its column names and its records, each with its line number.

    The header is the line with the most of the required names, under any delimiter.
    """
    lines = io.StringIO(_text(path), newline="").readlines()
    starts = product(enumerate(lines[:100]), DELIMITERS)
    guesses = [(list(map(_column_name, line.split(d))), n, d) for (n, line), d in starts]
    names, start, delimiter = max(guesses, key=lambda guess: len(set(guess[0]) & set(required)))
    if missing := [name for name in required if name not in names]:
        raise UsageError(f"{path} lacks the column{'s' * (len(missing) > 1)} {', '.join(missing)}")
    reader = csv.reader(lines[start:], delimiter=delimiter, strict=True, skipinitialspace=True)
    try:
        records = [(start + reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        line = start + reader.line_num
        raise UsageError(f"{path}, line {line}: broken quoting: {error}") from None
    titles = records[0][1]

    def is_a_row(cells: list[str]) -> bool:
        """One filled cell or none is a title, a note or a gap; a bare number is a cut row."""
        return sum(map(bool, cells)) > 1 or bool(NUMBER.fullmatch("".join(cells)))

    header = list(map(_column_name, titles))
    while not header[-1]:
        header.pop()
    return header, [(line, cells) for line, cells in records if cells != titles and is_a_row(cells)]


def _column_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip(" \t\r\n\xa0\ufeff\"'").lower())


def _row(kind: type[TableRow], cells: dict[str, str]) -> TableRow:
    version = _number("format_version", cells["format_version"])
    if version not in range(1, FORMAT_VERSION + 1):
        own = f"this rotadj reads 1 to {FORMAT_VERSION}; a newer file needs a newer rotadj"
        raise ValueError(f"format_version is {cells['format_version']}, and {own}")
    # A row of version 1 may have been pasted under a later header.
    given = [f for f in fields(kind) if f.name in cells and (cells[f.name] or f.default is MISSING)]
    values: dict[str, Any] = {field.name: _value(field, cells[field.name]) for field in given}
    if values.get("status", "pass") not in STATUSES:
        raise ValueError(f"status is {cells['status']!r}, not one of {', '.join(STATUSES)}")
    row: Any = kind(**values)
    return _checked(row, version) if kind is BenchRow else row


def _checked(row: BenchRow, version: float) -> Any:
    """Validate a benchmark's row, and return it, with no times if it should have none."""
    for name, choices in VERSION_1_WORDS.items():
        if (word := getattr(row, name)) not in choices and version == 1:
            raise ValueError(f"{name} is {word!r}, not one of {', '.join(choices)}")
        if not re.fullmatch(r"\w*" if name == "method" else r"\w+", word):
            raise ValueError(f"{name} is {word!r}, not a plain word")
    if not re.fullmatch(r"([1-9]\d*x[1-9]\d*)?", row.output_shape):
        raise ValueError(f"output_shape is {row.output_shape!r}, not sides such as 300x400")
    if not math.isfinite(row.angle):
        raise ValueError(f"angle is {row.angle}, not a finite number")
    if not re.fullmatch(r"[1-9]\d*(x[1-9]\d*)" + ("+" if row.method else "*"), row.shape):
        raise ValueError(f"shape is {row.shape!r}, not sizes such as 100x512x512")
    if not row.is_timed:
        return replace(row, ci_low_s=None, median_s=None, ci_high_s=None)
    for name in "ci_low_s", "median_s", "ci_high_s":
        if not 0 < (getattr(row, name) or 0) < math.inf:
            wanted = f"a positive time in a {row.status} row"
            raise ValueError(f"{name} must be {wanted}; was it rounded?")
    if (row.ci_low_s or 0) > (row.ci_high_s or 0):
        raise ValueError("ci_low_s is above ci_high_s")
    return row


def _value(field: Field[object], cell: str) -> str | float | None:
    name, types = field.name, get_args(field.type) or (field.type,)
    if not cell and not (type(None) in types or name in MAY_BE_BLANK):
        raise ValueError(f"{name} is blank")
    if str in types:
        text = cell[1:] if cell.startswith("'") and FORMULA.match(cell) else cell
        return text.lower() if name in LOWER_CASE else text
    if not cell:
        return None
    value = _number(name, cell)
    if int in types and not value.is_integer():
        raise ValueError(f"{name} is {cell!r}, not a whole number")
    return int(value) if int in types else value


def _number(name: str, cell: str) -> float:
    """Parse a number, taking a lone comma for a decimal comma.

    Grouped thousands could be misread, so they are refused.
    """
    if not NUMBER.fullmatch(cell):
        raise ValueError(f"{name} is {cell!r}, not a plain number")
    return float(cell.replace(",", "."))
