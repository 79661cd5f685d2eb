"""`torch.utils.cpp_extension.load` and `load_inline`, built for the virtual GPU."""

import importlib.util
import inspect
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable
from contextlib import nullcontext
from functools import reduce
from itertools import count
from pathlib import Path
from types import ModuleType

import torch
from torch.utils import cpp_extension

from rotadj_emulator import _findings
from rotadj_emulator._adapters.for_torch import placement
from rotadj_emulator._adapters.for_torch.extensions import bridge, compiling
from rotadj_emulator._adapters.for_torch.extensions.lines import Origin
from rotadj_emulator._cpp import building, host_accesses, toolchain
from rotadj_emulator._device import threads
from rotadj_emulator._driver import runtime
from rotadj_emulator._driver.exports import Exports
from rotadj_emulator._errors import CompileError, NotEmulatedError

FULL_HEADERS = "ROTADJ_FULL_TORCH_HEADERS"
"""The environment variable that, set to 1, keeps torch's headers from being shortened."""

_GENERATED = {
    # The files that `load_inline` writes: the argument, and the lines that it may put first.
    "main.cpp": ("cpp_sources", "#include <torch/extension.h>\n"),
    "cuda.cu": (
        "cuda_sources",
        "#include <torch/types.h>\n#include <cuda.h>\n#include <cuda_runtime.h>\n",
    ),
}
_TEMPORARY = "rotadj-extension-"
_MISSING = re.compile(r"undefined symbol: (_ZNK?(?:2at|3c10|5torch)\w+)")

_loaded: dict[Path, ModuleType | str] = {}
_names: set[str] = set()


def adapt(exports: Exports) -> None:
    plain = cpp_extension._jit_compile

    def jit_compile(*args: object, **kwargs: object) -> ModuleType | str:
        given = inspect.signature(plain).bind(*args, **kwargs).arguments
        is_unusual = given.get("with_sycl") or given.get("is_standalone")
        has_cuda = given["with_cuda"] or any(map(cpp_extension._is_cuda_file, given["sources"]))
        if not has_cuda and (is_unusual or not toolchain.find_nvcc()):
            return plain(*args, **kwargs)
        try:
            if is_unusual:
                raise NotEmulatedError("an extension that is a program; use `rotadj emulate`")
            with _findings.setting("on_compile", nullcontext)(given["name"]):
                return _load(exports, **given)
        finally:
            if Path(given["build_directory"]).name.startswith(_TEMPORARY):
                shutil.rmtree(given["build_directory"], ignore_errors=True)

    cpp_extension._jit_compile = jit_compile
    if toolchain.find_nvcc():
        # Two processes would share torch's own folder if their extensions shared a name.
        cpp_extension._get_build_directory = lambda *_, **__: tempfile.mkdtemp(prefix=_TEMPORARY)
        # Precompiled headers would write most of a gigabyte into torch's installation.
        cpp_extension._check_and_build_extension_h_precompiler_headers = lambda *_, **__: None


def _load(
    exports: Exports, name: str, sources: Iterable[str], build_directory: str, verbose: bool,
    is_python_module: bool, **extra: Iterable[str] | None,
) -> ModuleType | str:  # fmt: skip
    files, folder = [Path(each).absolute() for each in sources], Path(build_directory).absolute()
    generated = [each for each in files if each.parent == folder and each.name in _GENERATED]
    includes = [f"-I{os.path.abspath(each)}" for each in extra["extra_include_paths"] or ()]
    recipe = compiling.Recipe(
        name,
        files,
        host_flags=[*includes, *compiling.words_of(extra["extra_cflags"])],
        cuda_flags=[*includes, *compiling.words_of(extra["extra_cuda_cflags"])],
        link_flags=compiling.words_of(extra["extra_ldflags"]),
        is_portable=generated == files and folder.name.startswith(_TEMPORARY),
        may_shorten=os.environ.get(FULL_HEADERS) != "1",
        card=placement.ledger.gpu.card,
        say=sys.stderr.write if verbose else len,
    )
    return _built_and_opened(exports, recipe, list(map(_origin, generated)), is_python_module)


def _built_and_opened(
    exports: Exports, recipe: compiling.Recipe, origins: list[Origin], is_module: bool
) -> ModuleType | str:
    """Build and load an extension. If short headers leave a symbol undefined, try the full ones."""
    try:
        if (library := compiling.build(recipe)) not in _loaded:
            _loaded[library] = _open(exports, recipe.name, library, origins, is_module)
        return _loaded[library]
    except CompileError as error:
        raise CompileError(f"Error building extension '{recipe.name}':\n{error}") from None
    except (ImportError, OSError) as error:
        if not (missing := _MISSING.search(f"{error} {error.__cause__}")):
            raise
        symbol = toolchain.run(["c++filt", missing[1]]).strip()
        if re.match(r"[^(]*::(?:cuda|native)::", symbol):
            raise NotEmulatedError(f"{symbol}, of torch's own CUDA code") from None
        if not recipe.may_shorten:
            raise
    # The symbol's definition may be in a header that was left out.
    return _built_and_opened(exports, recipe._replace(may_shorten=False), origins, is_module)


def _origin(file: Path) -> Origin:
    argument, implicit = _GENERATED[file.name]
    is_implicit = file.read_text(errors="replace").startswith(implicit)
    return Origin(file, argument, implicit.count("\n") * is_implicit)


def _open(
    exports: Exports, name: str, library: Path, origins: list[Origin], is_module: bool
) -> ModuleType | str:
    """Load a built extension, and return its module, or its path if it only registers operators."""
    threads.catch_up()
    placement.ledger.divert = bridge.divert
    building.bind(library, exports)
    relocate = lambda place: reduce(lambda at, each: each.relocate(at), origins, place)  # noqa: E731
    host_accesses.watch(placement.ledger.gpu, library, relocate)
    before = bridge.kernels_now()
    result: ModuleType | str
    with runtime.rewriting(lambda ptx: reduce(lambda text, each: each.rewrite(text), origins, ptx)):
        if is_module:
            # pybind11 would answer a name that it has seen with the earlier module.
            names = (f"v{n}.{name}" if n else name for n in count())
            _names.add(name := next(each for each in names if each not in _names))
            spec = importlib.util.spec_from_file_location(name, library)
            assert spec and spec.loader
            result = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(result)
        else:
            torch.ops.load_library(result := str(library))
    bridge.registered |= bridge.kernels_now() - before
    return result
