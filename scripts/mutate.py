"""Measure `rotadj check` by mutation: change one token of a right kernel, and see if it fails.

Only the lines between `# BEGIN` and `# END` are changed. A survivor either computes the same, or
shows a gap in the laws. Each is printed, to be judged by reading.
"""

import argparse
import contextlib
import io
import random
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from rotadj_harness._cli import main

SWAPS = {
    "<": "<=",
    "<=": "<",
    ">": ">=",
    ">=": ">",
    "==": "!=",
    "&&": "||",
    "&": "|",
    "+": "-",
    "-": "+",
    "*": "+",
    "/": "*",
    "//": "%",
    "%": "//",
    "+=": "=",
    "-=": "+=",
    "max": "min",
    "min": "max",
    "maximum": "minimum",
    "minimum": "maximum",
    "sum": "max",
}
TOKEN = re.compile(r"(?<= )(?:[<>=+-]=|&&|//|[-+*/%<>&])(?= )|(?<![\w.])\d+\.?\d*(?:e-?\d+)?|\w+")


def mutants(source: str) -> Iterator[tuple[str, str]]:
    """Each one-token mutant of a source, as its changed line and its whole text."""
    for found in TOKEN.finditer(source, source.index("# BEGIN"), source.index("# END")):
        old, start = found[0], source.rfind("\n", 0, found.start()) + 1
        if re.search(r"#|^\s*//", source[start : found.start()]):
            continue
        if old[0].isdigit():
            new = str(int(old) + 1) if old.isdecimal() else repr(float(old) * 2 or 1.0)
        elif not (new := SWAPS.get(old, "")):
            continue
        text = source[: found.start()] + new + source[found.end() :]
        yield f"`{old}` to `{new}` in: {text[start:].partition(chr(10))[0].strip()}", text


def is_caught(text: str, name: str) -> bool | None:
    """Whether `rotadj check` fails a mutant, or None if that does not even load."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        (file := Path(folder, name)).write_text(text)
        status = main(["check", str(file), "--fail-fast", "--timeout=5", f"--out={folder}"])
    return None if status == 2 else status == 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--each", type=int, default=18, help="the most mutants of one file")
    options, verdicts = parser.parse_args(), list[bool | None]()
    for path in options.files:
        if is_caught(path.read_text(), path.name) is not False:
            raise SystemExit(f"{path} does not pass as it is")
        every = list(mutants(path.read_text()))
        for change, text in random.Random(0).sample(every, min(options.each, len(every))):
            verdicts.append(is_caught(text, path.name))
            if verdicts[-1] is False:
                print(f"{path.name} survives {change}", flush=True)
    print(f"{verdicts.count(True)} caught, {verdicts.count(False)} survived, of {len(verdicts)}")
