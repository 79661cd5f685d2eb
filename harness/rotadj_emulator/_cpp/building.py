"""From source files to a library whose calls of CUDA go to the virtual GPU."""

import ctypes
import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from rotadj_emulator._cpp import host_accesses, toolchain
from rotadj_emulator._cpp.store import digest, stored
from rotadj_emulator._driver import elf
from rotadj_emulator._driver.exports import Exports

WRAPPED = "__wrap_"
"""The prefix that the linker gives CUDA's functions, so that no other copy of CUDA answers them."""

_CUDAS = re.compile(
    r"(?:(?:__)?cuda|cu|cublas|cudnn|curand|cusparse|cusolver|cufft|nvrtc|rotadj)[A-Z]\w*"
)
_VARIANT = re.compile(r"(?:_v2)?(?:_pt[sd][sz])?$")
_HOST_FLAGS = "-fPIC", "-g1", *host_accesses.FLAGS
_bound: set[str] = set()


def compile_command(source: Path, flags: Sequence[str], by_nvcc: bool) -> list[str]:
    """All of the command that compiles a file, but for the output."""
    spare = ["-idirafter", str(toolchain.SPARE_HEADERS)]
    if by_nvcc:
        host = ",".join((*_HOST_FLAGS, *spare))
        own = [str(toolchain.nvcc()), "-ccbin", toolchain.host_compiler(), "-Xcompiler", host]
    else:
        cuda = toolchain.cuda_include()
        own = [toolchain.host_compiler(), *_HOST_FLAGS, *spare]
        own += ["-isystem", str(cuda), "-isystem", str(cuda / "cccl")]
    return [*own, *flags, "-c", str(source)]


def compile_to(
    target: Path,
    command: Sequence[str],
    folder: Path | None = None,
    say: Callable[[str], object] = len,
) -> list[Path]:
    """Run a `compile_command`, and return the files that it read outside the system's folders."""
    rule = target.with_suffix(".d")
    say(toolchain.run([*command, "-MMD", "-MF", rule, "-o", target], folder))
    words = re.findall(r"(?:\\.|[^\s\\])+", rule.read_text().partition(":")[2].replace("\\\n", " "))
    files = {Path(folder or "", re.sub(r"\\(.)", r"\1", word)).resolve() for word in words}
    toolkit, scratch = toolchain.cuda_include().resolve(), target.parent.resolve()
    return [file for file in files if not {toolkit, scratch} & set(file.parents)]


def link(
    objects: Sequence[Path],
    flags: Sequence[str],
    assembly: Callable[[set[str]], str] = lambda _: "",
) -> Path:
    """Link objects into a cached shared library, with their calls of CUDA wrapped.

    `assembly` gets the symbols that the objects need, and may define `WRAPPED` forms of some.
    """
    flags = toolchain.without_nvidias_libraries(flags)

    def build(target: Path) -> Iterable[Path]:
        needed = elf.needed_by(objects)
        text = assembly(needed)
        wrapped = {*filter(_CUDAS.fullmatch, needed), *re.findall(rf"^{WRAPPED}(\w+):", text, re.M)}
        wraps = [
            f"-Wl,--wrap={name}" for name in sorted(wrapped | (needed & host_accesses.COPIERS))
        ]
        (extra := target.with_suffix(".s")).write_text(f'{text}\n.section .note.GNU-stack,""\n')
        command = [toolchain.host_compiler(), "-shared", "-Wl,-Bsymbolic-functions", *wraps]
        toolchain.run([*command, *objects, extra, *flags, "-o", target])
        return _libraries_in(flags)

    key = toolchain.identity(), digest(Path(__file__)), list(map(digest, objects)), flags
    return stored((*key, os.getcwd() if _libraries_in(flags) else None), ".so", build)


def _libraries_in(flags: Sequence[str]) -> list[Path]:
    """The user's own files that a link may read."""
    folders = [flag[2:] for flag in flags if flag.startswith("-L")]
    archives = [Path(f, f"lib{flag[2:]}.a") for flag in flags if flag[:2] == "-l" for f in folders]
    return [path.absolute() for path in (*map(Path, flags), *archives) if os.path.isfile(path)]


def bind(library: Path, exports: Exports) -> None:
    """Give the process each function of CUDA that a library needs. A missing one will refuse."""
    names = {name.removeprefix(WRAPPED) for name in elf.needed_by([library])}
    if new := set(filter(_CUDAS.fullmatch, names)) - _bound:
        addresses = {WRAPPED + name: exports.address(_VARIANT.sub("", name)) for name in new}
        elf.load_library(f"librotadj-{len(_bound)}.so", addresses, ctypes.RTLD_GLOBAL)
        _bound.update(new)
