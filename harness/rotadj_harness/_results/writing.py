"""Writing results so that none is ever lost, half written, or taken for a formula."""

import csv
import io
import os
import re
import time
import zlib
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import astuple, fields
from itertools import count
from pathlib import Path
from typing import Generic

from rotadj_harness._core.terminal import UsageError, plain
from rotadj_harness._results.rows import FORMAT_VERSION, TableRow

RUNS = Path("results", "runs")
FORMULA = re.compile(r"'*\s*[=+\-@]")
"""Text that a spreadsheet would evaluate. It is written after an apostrophe, and read without."""


def run_folder(chosen: Path | None) -> Path:
    """Create the folder for a run's files: `chosen`, or a new one that is named for the time."""
    stamp, numbers = time.strftime("%Y%m%d-%H%M%S"), count(2)
    folder = chosen or RUNS / stamp
    while True:
        try:
            folder.mkdir(parents=True, exist_ok=bool(chosen))
            return folder
        except OSError as error:
            if chosen or not os.path.lexists(folder):
                cause = f"cannot make the folder {chosen or RUNS}: {error.strerror}"
                raise UsageError(cause) from error
            folder = RUNS / f"{stamp}-{next(numbers)}"


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with partial.open("w", encoding="utf-8", newline="") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error
    finally:
        partial.unlink(missing_ok=True)


def as_csv(*rows: Iterable[object]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_defused, row) for row in rows)
    return text.getvalue()


def _defused(cell: object) -> object:
    """A cell as it is written, so that no spreadsheet takes it for a formula."""
    if not isinstance(cell, str):
        return None if cell != cell else cell  # A NaN is left blank.
    return f"'{plain(cell)}" if FORMULA.match(plain(cell)) else plain(cell)


class Table(AbstractContextManager["Table[TableRow]"], Generic[TableRow]):
    """A new CSV table in `folder`. The file is whole after each `add`, and removed if empty."""

    def __init__(self, folder: Path, kind: type[TableRow]) -> None:
        self.path: Path = folder / kind.FILE
        self.rows: list[TableRow] = []
        self._text: str = as_csv(["format_version", *(field.name for field in fields(kind))])
        try:
            with self.path.open("x", encoding="utf-8") as file:
                file.write(self._text)
        except FileExistsError:
            raise UsageError(f"{self.path} exists already; choose another --out") from None
        except OSError as error:
            raise UsageError(f"cannot write {self.path}: {error.strerror}") from error

    def add(self, *rows: TableRow) -> None:
        self.rows += rows
        self._text += as_csv(*((FORMAT_VERSION, *astuple(row)) for row in rows))
        write_atomically(self.path, self._text)

    def __exit__(self, *_: object) -> None:
        if not self.rows:
            self.path.unlink(missing_ok=True)


def file_name(*parts: str) -> str:
    """Join parts into a safe file name, which no other parts give.

    A backend's name can hold any character, and some file systems ignore case. A name that is
    not plain therefore ends with a hash.
    """
    whole = "-".join(filter(None, parts))
    if re.fullmatch(r"[a-z0-9_-]{0,120}", whole):
        return whole
    safe = re.sub(r"[^\w-]+", "_", whole, flags=re.ASCII)[:120]
    return f"{safe}-{zlib.crc32(whole.encode(errors='replace')):08x}"
