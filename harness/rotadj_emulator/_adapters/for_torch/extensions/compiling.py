"""Compiling and linking an extension, with the flags that torch would give."""

import ctypes
import inspect
import os
import re
import shlex
import sysconfig
import tempfile
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from torch.utils import cpp_extension

from rotadj_emulator._adapters.for_torch.backend import LIBRARIES, LINKED, VERSION
from rotadj_emulator._adapters.for_torch.extensions import headers
from rotadj_emulator._cache import digest, stored
from rotadj_emulator._cpp import building, toolchain
from rotadj_emulator._device.gpu import gpu
from rotadj_emulator._driver import elf
from rotadj_emulator._errors import CompileError

_BRIDGE = Path(__file__).with_name("bridge.cpp")
# The bridge replaces inline functions, so none may be inlined. The last flag of a kind counts.
_UNOPTIMISED = "-O0", "-fno-lto"
_STANDARD = "-std=c++20" if "-std=c++20" in inspect.getsource(cpp_extension) else "-std=c++17"
"""The flag for the C++ standard that this version of torch compiles extensions with."""
_FOLDERS = headers.INCLUDE, headers.FRONT_END, sysconfig.get_path("include")
# A CPU build lacks the header that the second macro does without.
_COMMON = ["-DTORCH_API_INCLUDE_EXTENSION_H", "-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE"]
_COMMON += [word for folder in _FOLDERS for word in ("-isystem", str(folder))]

_TYPED_POINTER = re.compile(r"_ZNK2at10TensorBase\d+(?:const_|mutable_)?data_ptrI\w+")
_OF_TORCH = re.compile(r"_ZNK?(?:2at|3c10|5torch)\w+")
_OF_ITS_CUDA_CODE = re.compile(r"_ZNK?(?:2at|3c10|5torch)(?:4cuda|6native|\d+CUDA)\w+")
_FUNCTION = ".text\n.globl {0}\n.type {0},@function\n{0}:\n.cfi_startproc\n{1}\n.cfi_endproc\n"
_PRELUDE = """push %rdi
.cfi_adjust_cfa_offset 8
call rotadj_lend@PLT
pop %rdi
.cfi_adjust_cfa_offset -8
jmp __real_{}@PLT"""
_REFUSAL = 'lea 1f(%rip), %rdi\njmp rotadj_refuse@PLT\n1: .asciz "{}"'


class Recipe(NamedTuple):
    """All that is needed to build one extension."""

    name: str
    sources: Sequence[Path]
    host_flags: Sequence[str]
    cuda_flags: Sequence[str]
    link_flags: Sequence[str]
    say: Callable[[str], object]
    """A function that gets the compiler's messages."""
    is_portable: bool = False
    """Whether the sources are alone in a temporary folder, so that only their text counts."""


def build(recipe: Recipe, may_shorten: bool = True) -> Path:
    """Build an extension. If it `may_shorten`, the short forms of torch's headers are tried."""
    may_shorten &= os.environ.get("ROTADJ_FULL_TORCH_HEADERS") != "1"
    is_over = threading.Event()
    jobs = [partial(_object, recipe, source, may_shorten, is_over) for source in recipe.sources]
    with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS") or os.cpu_count() or 1)) as pool:
        try:
            objects = list(pool.map(lambda job: job(), [*jobs, _bridge]))
        finally:
            is_over.set()
    flags = [f for f in recipe.link_flags if not re.fullmatch(r"-l(c10|torch)_cuda", f)]
    library = building.link(objects, [*flags, f"-Wl,-rpath,{LIBRARIES}", *LINKED], _assembly)
    if may_shorten and _undefined(elf.needed_by([library])):
        return build(recipe, may_shorten=False)  # A header that was left out may have it.
    return library


def _assembly(needed: set[str]) -> str:
    """What C++ cannot say: each `data_ptr<T>` lends memory, and torch's own CUDA code refuses."""
    typed = sorted(filter(_TYPED_POINTER.fullmatch, needed))
    functions = {building.WRAPPED + name: _PRELUDE.format(name) for name in typed}
    lacking = filter(_OF_ITS_CUDA_CODE.fullmatch, _undefined(needed))
    functions |= {name: _REFUSAL.format(name) for name in lacking}
    return "".join(_FUNCTION.format(*each) for each in functions.items())


def _undefined(needed: Iterable[str]) -> list[str]:
    """The symbols of torch's among these that the libraries of its CPU build would not define."""
    plain, bindings = (ctypes.CDLL(str(LIBRARIES / f"libtorch_{n}.so")) for n in ("cpu", "python"))
    # In the CUDA build, a look-up in the bindings goes on into torch's own CUDA code.
    homes = {name: plain if _OF_ITS_CUDA_CODE.fullmatch(name) else bindings for name in needed}
    return sorted(n for n in filter(_OF_TORCH.fullmatch, homes) if not hasattr(homes[n], n))


def _bridge() -> Path:
    flags = [_STANDARD, *_COMMON, "-fno-sanitize=all", "-g0", "-w"]
    command = building.compile_command(_BRIDGE, flags, by_nvcc=False)
    key = [toolchain.identity(), *VERSION], command, digest(_BRIDGE)
    return stored(key, ".o", partial(toolchain.make, command))


def _object(recipe: Recipe, source: Path, may_shorten: bool, is_over: threading.Event) -> Path:
    """Compile one source, through the cache: with the short headers if it can, or else the full."""
    by_nvcc = source.suffix in (".cu", ".cuh")
    if by_nvcc:
        own = cpp_extension.COMMON_NVCC_FLAGS + toolchain.for_card(recipe.cuda_flags, gpu.card)
        own = [flag for flag in own if not re.fullmatch(r"-O\w?", flag)]
        own += [_STANDARD] * (not any(re.match("--?std", flag) for flag in own))
        own += ["-Xcompiler", ",".join(_UNOPTIMISED)]
    else:
        own = [_STANDARD, *recipe.host_flags, *_UNOPTIMISED]
    joined = " ".join(map(shlex.quote, own)).replace("-I ", "-I").replace("-isystem ", "-I")
    folders = [Path(word[2:]) for word in shlex.split(joined) if word.startswith("-I")]
    text = headers.text_of(source, folders)
    # A file that never uses the module's name is the same under any name.
    named = [f"-DTORCH_EXTENSION_NAME={recipe.name}"] * ("TORCH_EXTENSION_NAME" in text)
    flags = [*named, *_COMMON, *own]
    is_open = not any(re.match(r"--?(?:pre-)?include$|-imacros|@|--?opt\w*-file", f) for f in own)
    defined = "".join(f"\n#define {f[2:].replace('=', ' ')}" for f in own if f[:2] == "-D")

    def attempt(command: list[str], target: Path) -> None:
        """Compile with the short headers. An empty file records that they do not serve."""
        try:
            toolchain.make(command, target, recipe.say)
        except CompileError:
            if is_over.wait(0.1):  # After Ctrl-C, or another file's error, nothing is learnt.
                raise InterruptedError from None
            target.write_bytes(b"")

    temporary = [source.parent] * recipe.is_portable
    with tempfile.TemporaryDirectory(prefix="rotadj-") as scratch, suppress(CompileError):
        short = Path(scratch)
        shortening = [f"-I{short}", "-DAT_PER_OPERATOR_HEADERS"]
        macros = partial(_macros, shortening, text)
        if may_shorten and is_open and headers.shorten(text + defined, short, macros):
            command = building.compile_command(source, [*shortening, *flags], by_nvcc)
            made = building.compiled(command, partial(attempt, command), [short, *temporary])
            if made.stat().st_size:
                return made
    command = building.compile_command(source, flags, by_nvcc)
    return building.compiled(command, partial(toolchain.make, command, say=recipe.say), temporary)


def _macros(shortening: list[str], text: str, opening: str, is_short: bool) -> set[str]:
    """The macros that some of torch's headers define: its own, or the short ones for `text`."""

    def build(target: Path) -> None:
        (probe := target.with_name("macros.cpp")).write_text(opening)
        used = [*shortening * is_short, _STANDARD, *_COMMON, "-E", "-dM"]
        toolchain.make(building.compile_command(probe, used, False), target)

    short_ones = is_short and (text, digest(Path(headers.__file__)))
    key = [toolchain.identity(), *VERSION], opening, short_ones
    return set(stored(key, ".txt", build).read_text(errors="replace").splitlines())
