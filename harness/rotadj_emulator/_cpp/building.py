"""From source files to a library whose calls of CUDA go to the virtual GPU."""

import ctypes
import hashlib
import os
import re
import shlex
import shutil
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from rotadj_emulator._cache import Build, digest, stored
from rotadj_emulator._cpp import device_link, host_accesses, toolchain
from rotadj_emulator._driver import elf, exports
from rotadj_emulator._driver.exports import PER_THREAD_SUFFIX
from rotadj_emulator._ptx.body import Line

WRAPPED = "__wrap_"
"""The prefix that the linker gives CUDA's functions, so that no other copy of CUDA answers them."""

_CUDAS = re.compile(rf"(?:(?:__)?cuda|cu|rotadj|{toolchain.MACHINE_CODE})[A-Z]\w*")
_LIBRARY = re.compile(rf"-l(?:cuda|cudart|cudadevrt|nvToolsExt|{toolchain.MACHINE_CODE})\w*")
"""The flag for one of NVIDIA's libraries, in whose place the virtual GPU stands."""
_VARIANT = re.compile(r"(?:_v2)?(_pt[sd][sz])?$")
"""The endings of a function's variants. The driver serves only the per-thread one apart."""
_HOST_FLAGS = "-fPIC", "-g1", *host_accesses.FLAGS
_MARKED_FILE = re.compile(r'\n# 1 "([^<"][^"]*)"')
_NVCCS_TEMPORARY = re.compile(r'[^\s"=]*tmpxft_\w+-\d+_')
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


def read_by(command: Sequence[str], temporary: Sequence[Path] = ()) -> tuple[str, object]:
    """Preprocess as a `compile_command` would. The names of `temporary` folders do not count.

    The result is a hash of the tools' commands and of the text that they compile, and when each
    file last changed, which tells of an edit that has since been undone. No list of files would do
    for the hash, since a new header can shadow an old one, or answer `__has_include`.
    """
    if command[0] == str(toolchain.nvcc()):
        # nvcc preprocesses once for the host and once for the device, each with its own macros.
        plan = _NVCCS_TEMPORARY.sub("", toolchain.run([*command, "--dryrun", "-o", "made.o"]))
        steps = re.findall(r"^#\$ (?!\w+=)(.*)", plan, re.M)
        calls = [words[: words.index("-o")] for words in map(shlex.split, steps) if "-o" in words]
        # A file of plain C++ goes straight to the host's compiler.
        passes = [words for words in calls if "-E" in words] or calls
    else:
        steps, passes = list(command), [list(command)]
    texts = [toolchain.run([*each, "-E", "-w", "-fno-working-directory"]) for each in passes]
    # A relative name means another file in another place, and hazards quote files by name.
    files = [os.path.abspath(name) for text in texts for name in _MARKED_FILE.findall(text)]
    whole = "\0".join([*steps, *texts, *files])
    for folder in temporary:
        whole = whole.replace(str(folder), "")
    statuses = map(os.stat, filter(os.path.exists, files))
    return hashlib.sha256(whole.encode()).hexdigest(), [(s.st_ino, s.st_ctime_ns) for s in statuses]


def compiled(command: Sequence[str], build: Build, temporary: Sequence[Path] = ()) -> Path:
    """The object that `build` makes with a `compile_command`, cached by what the compiler reads."""
    before = read_by(command, temporary)
    key = toolchain.identity(), before[0]
    return stored(key, ".o", build, lambda: read_by(command, temporary) == before)


def link(
    objects: Sequence[Path], flags: Sequence[str], assembly: Callable[[set], str] = lambda _: ""
) -> Path:
    """Link objects into a shared library, with their calls of CUDA wrapped.

    `assembly` gets the symbols that the objects need, and may define `WRAPPED` forms of some. Only
    the linker knows which libraries the flags name, so it runs each time. Equal results share a
    file.
    """
    needed, flags = elf.needed_by(objects), [e for e in flags if not _LIBRARY.fullmatch(e)]
    with tempfile.TemporaryDirectory(prefix="rotadj-") as scratch:
        extra, made = Path(scratch, "extra.s"), Path(scratch, "made.so")
        text = assembly(needed) + device_link.assembly(objects, Path(scratch))
        wrapped = {*filter(_CUDAS.fullmatch, needed), *re.findall(rf"^{WRAPPED}(\w+):", text, re.M)}
        wrapped -= set(re.findall(r"^(\w+):", text, re.M))
        wrapped |= {device_link.REGISTER, *needed & host_accesses.COPIERS}
        extra.write_text(f'.file "{extra.name}"\n{text}\n.section .note.GNU-stack,""\n')
        command = [toolchain.host_compiler(), "-shared", "-Wl,-Bsymbolic-functions"]
        command += [f"-Wl,--wrap={name}" for name in sorted(wrapped)]
        toolchain.run([*command, *objects, extra, *flags, "-o", made])
        return stored(digest(made), ".so", partial(shutil.move, made))


def bind(library: Path) -> None:
    """Give the process each function of CUDA that a library needs. A missing one will refuse."""
    names = {name.removeprefix(WRAPPED) for name in elf.needed_by([library])}
    if new := set(filter(_CUDAS.fullmatch, names)) - _bound:
        served = {n: _VARIANT.sub(lambda v: PER_THREAD_SUFFIX * bool(v[1]), n) for n in new}
        addresses = {WRAPPED + name: exports.address(served[name]) for name in new}
        elf.load_library(f"librotadj-{len(_bound)}.so", addresses, ctypes.RTLD_GLOBAL)
        _bound.update(new)


def prepare(library: Path, relocate: Callable[[Line], Line] = lambda at: at) -> None:
    """Do what must be done before a user's library is loaded. `relocate` names its lines."""
    bind(library)
    host_accesses.watch(library, relocate)
