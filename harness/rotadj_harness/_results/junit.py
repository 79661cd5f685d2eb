"""A check's rows as JUnit XML, which CI services show test by test."""

from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, tostring

from rotadj_harness._core.terminal import plain
from rotadj_harness._results.rows import CheckRow, grouped, label
from rotadj_harness._results.writing import write_atomically

TAGS = {"fail": "failure", "crash": "error", "timeout": "error", "skip": "skipped"}
COUNTS = {"failure": "failures", "error": "errors", "skipped": "skipped"}


def write_junit(path: Path, rows: Sequence[CheckRow]) -> None:
    root = Element("testsuites", name="rotadj check")
    for name, group in grouped(rows, lambda row: plain(label(row.backend, row.device))).items():
        tags = [TAGS.get(row.status) for row in group]
        counts = {attribute: str(tags.count(tag)) for tag, attribute in COUNTS.items()}
        suite = SubElement(root, "testsuite", counts, name=name, tests=str(len(group)))
        for row, tag in zip(group, tags, strict=True):
            title = "-".join(filter(None, (row.law, row.method, row.dtype)))
            case = SubElement(suite, "testcase", classname=name, name=title)
            if tag:
                SubElement(case, tag, message=plain(row.detail)).text = plain(row.detail)
    write_atomically(path, f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, "unicode")}\n')
