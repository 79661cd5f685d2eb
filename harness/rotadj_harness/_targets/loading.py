"""Importing a user's file, as `python FILE` would."""

import ast
import hashlib
import importlib.util
import re
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType

from rotadj_harness._core.terminal import UsageError, one_line

IMPORT_SECONDS = 30.0  # What loading a backend may take on top of the time limit.


def import_file(path: Path) -> ModuleType:
    for module in list(sys.modules.values()):
        if type(module) is ModuleType and vars(module).get("__file__") == str(path):
            return module
    is_taken = not path.stem.isidentifier() or path.stem in sys.modules
    namesake = None if is_taken else importlib.util.find_spec(path.stem)
    # A file that is called triton.py must not take the place of the package that it imports.
    shadows = is_taken or (namesake is not None and namesake.origin != str(path))
    name = f"_rotadj_file_{len(sys.modules)}" if shadows else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    if not (path.is_file() and spec and spec.loader):
        raise UsageError(f"{path}: no such Python file")
    sys.path.insert(len(sys.path) if shadows and namesake else 0, str(path.parent))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # Python would take a second save of one length, within a second, for the first.
    writes_none, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        if any(re.search("Compil|^NumbaError$", kind.__name__) for kind in type(error).__mro__):
            raise  # A kernel has failed to compile, and the file is not wrong.
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        raise UsageError(f"{path}{lines[-1] if lines else ''}: {one_line(error)}") from error
    finally:
        sys.dont_write_bytecode = writes_none
    return module


def opening_imports(path: Path) -> set[str]:
    """The modules that a file imports before it does anything, such as setting the environment."""
    names = set[str]()
    with suppress(OSError, SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        for node in ast.parse(path.read_bytes()).body:
            match node:
                case ast.Import(aliases):
                    own = [alias.name for alias in aliases]
                case ast.ImportFrom(module, aliases):
                    own = [f"{module}.{alias.name}" for alias in aliases]
                case ast.Expr(ast.Constant()):
                    continue
                case _:
                    break
            for parts in (name.split(".") for name in own):
                if (path.parent / f"{parts[0]}.py").exists() or (path.parent / parts[0]).is_dir():
                    return names  # The user's own module may do anything.
                names |= {parts[0], ".".join(parts[:2])}
    return names


@contextmanager
def noting_sources(paths: Sequence[Path], hashes: dict[str, str]) -> Iterator[None]:
    """Put in `hashes` the SHA-256 of the files that a block loads.

    Those are `paths`, and the modules and other files that are read from the first one's folder.
    """
    path, opened, known = paths[0], list[object](), set(sys.modules)
    sys.addaudithook(lambda event, about: opened.append(about[0]) if event == "open" else None)
    yield
    modules = [getattr(sys.modules[name], "__file__", None) for name in set(sys.modules) - known]
    read = [Path(each).absolute() for each in opened + modules if isinstance(each, str | Path)]
    for file in [*paths, *(e for e in read if e.is_relative_to(path.parent) and e.is_file())]:
        folders = () if file in paths else file.relative_to(path.parent).parts[:-1]
        if not any(name in ("__pycache__", "site-packages") or name[0] == "." for name in folders):
            hashes[str(file)] = hashlib.sha256(file.read_bytes()).hexdigest()
