"""`torch.utils.cpp_extension`: `load`, `load_inline` and `setup.py`, built for the virtual GPU."""

import importlib.util
import inspect
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterable
from contextlib import nullcontext
from contextvars import copy_context
from functools import reduce
from itertools import count
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from setuptools import Extension
from torch.utils import cpp_extension

from rotadj_emulator import _findings
from rotadj_emulator._adapters.for_torch.backend import INCLUDE
from rotadj_emulator._adapters.for_torch.extensions import compiling
from rotadj_emulator._adapters.for_torch.extensions.compiling import Recipe
from rotadj_emulator._adapters.for_torch.extensions.headers import including
from rotadj_emulator._adapters.for_torch.extensions.lines import SourceMap
from rotadj_emulator._adapters.for_torch.loading import ABSENT_LIBRARY
from rotadj_emulator._cpp import building, toolchain
from rotadj_emulator._driver import runtime
from rotadj_emulator._errors import CompileError, NotEmulatedError
from rotadj_emulator._patching import Original, wrap

_GENERATED = {
    # The files that `load_inline` writes: the argument, and the headers that it may include first.
    "main.cpp": ("cpp_sources", including(["torch/extension.h"])),
    "cuda.cu": ("cuda_sources", including(["torch/types.h", "cuda.h", "cuda_runtime.h"])),
}
_TEMPORARY = "rotadj-extension-"

_loaded: dict[Path, ModuleType | str] = {}
_names: set[str] = set()


def adapt() -> None:
    wrap(cpp_extension, "_jit_compile", _jit_compile)
    if nvcc := toolchain.find_nvcc():
        wrap(cpp_extension.BuildExtension, "build_extensions", _build_extensions)
        cpp_extension.CUDA_HOME = str(nvcc.parents[1])
        # Two processes would share torch's own folder if their extensions shared a name.
        cpp_extension._get_build_directory = lambda *_, **__: tempfile.mkdtemp(prefix=_TEMPORARY)
        # Precompiled headers would write most of a gigabyte into torch's installation.
        cpp_extension._check_and_build_extension_h_precompiler_headers = lambda *_, **__: None


def _jit_compile(plain: Original, *args: object, **kwargs: object) -> ModuleType | str:
    given = inspect.signature(plain).bind(*args, **kwargs).arguments
    is_unusual = given.get("with_sycl") or given.get("is_standalone")
    has_cuda = given["with_cuda"] or any(map(cpp_extension._is_cuda_file, given["sources"]))
    if not has_cuda and (is_unusual or not toolchain.find_nvcc()):
        return plain(*args, **kwargs)
    try:
        if is_unusual:
            raise NotEmulatedError("an extension that is a program; use `rotadj emulate`")
        with _findings.setting("on_compile", nullcontext)(given["name"]):
            return _load(**given)
    finally:
        if Path(given["build_directory"]).name.startswith(_TEMPORARY):
            shutil.rmtree(given["build_directory"], ignore_errors=True)


def _load(
    name: str, sources: Iterable[str], build_directory: str, verbose: bool, is_python_module: bool,
    **extra: Iterable[str] | None,
) -> ModuleType | str:  # fmt: skip
    files, folder = [Path(each).absolute() for each in sources], Path(build_directory).absolute()
    generated = [each for each in files if each.parent == folder and each.name in _GENERATED]
    includes = [f"-I{os.path.abspath(each)}" for each in extra["extra_include_paths"] or ()]
    kinds = "extra_cflags", "extra_cuda_cflags", "extra_ldflags"
    # torch joins flags for a shell, so one may hold several words, or none.
    host, cuda, links = ([w for f in extra[kind] or () for w in shlex.split(f)] for kind in kinds)
    is_portable = generated == files and folder.name.startswith(_TEMPORARY)
    say = sys.stderr.write if verbose else len
    recipe = Recipe(name, files, includes + host, includes + cuda, links, say, is_portable)
    try:
        library = compiling.build(recipe)
    except CompileError as error:
        raise CompileError(f"Error building extension '{name}':\n{error}") from None
    if library not in _loaded:
        maps = [SourceMap(each, *_GENERATED[each.name]) for each in generated]
        building.prepare(library, lambda place: reduce(lambda at, e: e.relocate(at), maps, place))
        context = copy_context()
        context.run(runtime.rewrite.set, lambda ptx: reduce(lambda t, e: e.rewrite(t), maps, ptx))
        _loaded[library] = context.run(_open, name, library, is_python_module)
    return _loaded[library]


def _open(name: str, library: Path, is_module: bool) -> ModuleType | str:
    """Load a built extension, and return its module, or its path if it only registers operators."""
    if not is_module:
        torch.ops.load_library(str(library))
        return str(library)
    # pybind11 would answer a name that it has seen with the earlier module.
    names = (f"v{n}.{name}" if n else name for n in count())
    _names.add(name := next(each for each in names if each not in _names))
    spec = importlib.util.spec_from_file_location(name, library)
    assert spec and spec.loader
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def _build_extensions(plain: Original, command: Any) -> None:
    every = command.extensions
    for extension in (own := [each for each in every if "torch_cuda" in each.libraries]):
        _build(extension, Path(command.get_ext_fullpath(extension.name)))
    command.extensions = [each for each in every if each not in own]
    if command.extensions:
        plain(command)
    command.extensions = every


def _build(extension: Extension, target: Path) -> None:
    """Build the `CUDAExtension` of a `setup.py`."""
    given = extension.extra_compile_args
    by_tool = given if isinstance(given, dict) else {"cxx": given, "nvcc": given}
    # The folders of torch and of CUDA are given already, as the system's.
    ours = INCLUDE.parent.resolve(), toolchain.cuda_include().parent.resolve()
    folders = [Path(each).resolve() for each in extension.include_dirs]
    common = [f"-I{each}" for each in folders if not any(map(each.is_relative_to, ours))]
    common += [f"-D{k}" if v is None else f"-D{k}={v}" for k, v in extension.define_macros]
    common += [f"-U{name}" for name in extension.undef_macros]
    links = [*map(str, extension.extra_objects), *(f"-L{each}" for each in extension.library_dirs)]
    links += [f"-Wl,-rpath,{each}" for each in extension.runtime_library_dirs]
    links += [f"-l{each}" for each in extension.libraries if each != "torch"]
    host, cuda = ([*common, *by_tool.get(tool, ())] for tool in ("cxx", "nvcc"))
    name, files = extension.name.rpartition(".")[2], [Path(e).absolute() for e in extension.sources]
    with tempfile.TemporaryDirectory(prefix="rotadj-") as scratch:
        links = [*_marker(extension.name, Path(scratch)), *links, *extension.extra_link_args]
        library = compiling.build(Recipe(name, files, host, cuda, links, sys.stderr.write))
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)  # A process may have the old one loaded.
    shutil.copy(library, target)


def _marker(name: str, folder: Path) -> list[str]:
    """The linker's flags that make a module need `ABSENT_LIBRARY`."""
    soname, library = ABSENT_LIBRARY.format(name=name, build=os.urandom(4).hex()), folder / "no.so"
    command = [toolchain.host_compiler(), "-shared", "-xc", os.devnull]
    toolchain.make([*command, "-Xlinker", f"-soname={soname}"], library)
    return ["-Wl,--push-state,--no-as-needed", str(library), "-Wl,--pop-state"]
