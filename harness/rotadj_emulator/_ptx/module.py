"""A PTX module: its variables and its functions. A function's body is read only when needed."""

import json
import linecache
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rotadj_emulator._ptx.declarations import NAME, Variable, declared

SOURCE_NOTE = "//source "
"""The start of a comment that holds the text of a source file which is not on disk."""

_NOISE = re.compile(r'("[^"\n]*")|//[^\n]*|/\*.*?\*/', re.S)
_FILE = re.compile(r'\.file\s+(\d+)\s+"([^"]*)"[^\n]*')
_PREAMBLE = re.compile(r"\.(?:target|address_size)\s[^\n]*|\.section\s[^{]*\{[^}]*\}")
_STATEMENT = re.compile(r"\s*([^;{=]+(?:=[^;]*)?)([;{])")
_SIGNATURE = re.compile(rf"\.(entry|func)\s*(?:\(([^)]*)\))?\s*({NAME})\s*(?:\(([^)]*)\))?")
_LINKAGE = re.compile(r"\.(visible|weak|extern|common)\b")


class Line(NamedTuple):
    """A line of a source file."""

    file: str
    number: int
    """The line's number, which is 0 for code that the compiler merged from several lines."""


@dataclass(frozen=True, eq=False)
class Function:
    """A kernel or a device function, with its body still as text."""

    name: str
    is_kernel: bool
    results: list[Variable]
    parameters: list[Variable]
    directives: str
    """What stands between the parameters and the body, such as `.maxntid 256, 1, 1`."""
    body: str
    files: dict[int, str]

    def dimensions(self, directive: str) -> tuple[int, int, int] | tuple[()]:
        """The three sizes that a directive gives, or none if it is absent."""
        if not (found := re.search(rf"\.{directive}\s+([\d,\s]+)", self.directives)):
            return ()
        x, y, z, *_ = *map(int, found[1].split(",")), 1, 1
        return x, y, z


class Module:
    """The functions and variables of a PTX text. Several modules in one text are linked by name."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.functions: dict[str, Function] = {}
        self.variables: dict[str, Variable] = {}
        notes = re.findall(rf"^{SOURCE_NOTE}(.*)", text, re.M)
        self.sources: dict[str, str] = dict(map(json.loads, notes))
        bare = _NOISE.sub(lambda found: found[1] or "", text)
        for number, unit in enumerate(re.split(r"\.version\s+[\d.]+", bare)[1:]):
            self._read(_with_private_names(unit, number) if number else unit)

    @property
    def constants(self) -> list[Variable]:
        """The variables in constant memory."""
        return [each for each in self.variables.values() if each.space == "const"]

    def source(self, file: str) -> list[str]:
        """The lines of a source file, or none if it cannot be found."""
        return self.sources[file].splitlines() if file in self.sources else linecache.getlines(file)

    def quoted(self, line: Line | None) -> str | None:
        """A line's file and number, with its text."""
        if not line:
            return None
        text = "".join(self.source(line.file)[line.number - 1 : line.number]).strip()
        return f"{Path(line.file).name} line {line.number}" + f" (`{text}`)" * bool(text)

    def declaration_of(self, name: str) -> Line | None:
        """The first line of the sources that names a variable. PTX does not say where it is."""
        files = dict.fromkeys([*self.sources, *(file for _, file in _FILE.findall(self.text))])
        lines = ((file, *each) for file in files for each in enumerate(self.source(file), 1))
        word = re.compile(rf"\b{re.escape(name)}\b")
        return next((Line(file, number) for file, number, text in lines if word.search(text)), None)

    def _read(self, unit: str) -> None:
        files = {int(number): name for number, name in _FILE.findall(unit)}
        for head, body in _statements(unit):
            if signature := _SIGNATURE.search(head):
                kind, results, name, parameters = signature.groups("")
                if body is not None:
                    lists = _parameters(results), _parameters(parameters)
                    directives = head[signature.end() :]
                    function = Function(name, kind == "entry", *lists, directives, body, files)
                    self.functions.setdefault(name, function)
            elif ".shared" in head or not head.startswith((".extern", ".pragma")):
                for variable in declared(head):
                    self.variables.setdefault(variable.name, variable)


def with_source(ptx: str, file: str, source: str) -> str:
    """Attach a source file's text, so that a hazard can quote its line."""
    return f"{ptx}\n{SOURCE_NOTE}{json.dumps([file, source])}\n"


def _statements(unit: str) -> Iterator[tuple[str, str | None]]:
    """Each top-level statement, with its body if it is a function's definition."""
    text, position = _PREAMBLE.sub("", _FILE.sub("", unit)), 0
    while found := _STATEMENT.match(text, position):
        position, body, depth = found.end(), None, 1
        for brace in re.compile("[{}]").finditer(text, position) if found[2] == "{" else ():
            depth += 1 if brace[0] == "{" else -1
            if not depth:
                position, body = brace.end(), text[position : brace.start()]
                break
        yield found[1], body


def _parameters(text: str) -> list[Variable]:
    return [variable for part in text.split(",") if part.strip() for variable in declared(part)]


def _with_private_names(unit: str, number: int) -> str:
    """Rename what a unit does not export, since another unit may use the same names."""
    private = set()
    for head, _ in _statements(unit):
        if not (_LINKAGE.search(head) or head.startswith(".pragma")):
            signature = _SIGNATURE.search(head)
            private.add(signature[3] if signature else declared(head)[0].name)
    return re.sub(NAME, lambda name: name[0] + f"${number}" * (name[0] in private), unit)
