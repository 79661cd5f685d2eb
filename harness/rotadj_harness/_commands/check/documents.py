"""A check's verdict for a program to read: as one JSON document, or as JUnit XML."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, tostring

from rotadj_harness._core.terminal import complaints, plain
from rotadj_harness._core.tracing import FINDING
from rotadj_harness._core.trial import CAUSE, Step
from rotadj_harness._results.rows import FAILURES, FORMAT_VERSION, CheckRow, grouped, label
from rotadj_harness._results.writing import write_atomically

TAGS = {"fail": "failure", "crash": "error", "timeout": "error", "skip": "skipped"}
COUNTS = {"failure": "failures", "error": "errors", "skipped": "skipped"}
_PLACE = re.compile(r"(CUDA source|\S+) line (\d+)(?: \(`(.*?)`\))?")


def as_json(status: int, rows: Sequence[CheckRow], folder: Path | None, gaps: list[str]) -> str:
    failures = [_failure(row, folder or Path()) for row in rows if row.status in FAILURES]
    whole: dict[str, object] = {"format_version": FORMAT_VERSION, "exit_status": status}
    whole |= {"folder": folder and str(folder.absolute()), "rows": list(map(asdict, rows))}
    whole |= {"failures": failures, "not_checked": gaps, "errors": complaints}
    # JSON has no NaN and no infinity.
    return json.dumps(json.loads(json.dumps(whole), parse_constant=lambda _: None), indent=2)


def _failure(row: CheckRow, folder: Path) -> dict[str, object]:
    message, *trace = row.detail.split("\n")
    causes = re.findall(f"{CAUSE}([^;]*)", message)
    causes += [line.removeprefix(FINDING) for line in trace if line.startswith(FINDING)]
    # The lines of a cause come before those that the value has only passed.
    places = dict.fromkeys(_PLACE.findall("\n".join([message, *causes, *trace])))
    files = re.findall(r"(?:failures|logs)/\S+\.\w+", message.rpartition("; see ")[2])
    files += [files[-1].removesuffix(".py") + ".png"] if message.endswith(" and .png") else []
    return {
        **{key: getattr(row, key) for key in ("backend", "device", *Step._fields, "status")},
        "message": message,
        "cause": "; ".join(causes) or message.partition(", on ")[0],
        "trace": trace,
        "lines": [{"file": f, "line": int(n), "text": text} for f, n, text in places],
        "files": [str((folder / each).absolute()) for each in files],
    }


def write_junit(path: Path, rows: Sequence[CheckRow]) -> None:
    """Write the rows in the form that CI services show test by test."""
    root = Element("testsuites", name="rotadj check")
    for name, group in grouped(rows, lambda row: plain(label(row))).items():
        tags = [TAGS.get(row.status) for row in group]
        counts = {attribute: str(tags.count(tag)) for tag, attribute in COUNTS.items()}
        suite = SubElement(root, "testsuite", counts, name=name, tests=str(len(group)))
        for row, tag in zip(group, tags, strict=True):
            title = "-".join(filter(None, (row.law, row.method, row.dtype)))
            case = SubElement(suite, "testcase", classname=name, name=title)
            if tag:
                SubElement(case, tag, message=plain(row.detail)).text = plain(row.detail)
    write_atomically(path, f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, "unicode")}\n')
