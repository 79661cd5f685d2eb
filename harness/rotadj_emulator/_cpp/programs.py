"""A `.cu` program. It is built as a library, and its `main` runs in a fork of this process."""

import ctypes
import faulthandler
import os
import re
import signal
import sys
import time
import traceback
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NoReturn

from rotadj_emulator import _children, _findings
from rotadj_emulator._cpp import building, toolchain
from rotadj_emulator._device.gpu import gpu
from rotadj_emulator._driver import elf
from rotadj_emulator._errors import CompileError

SOURCES = ".cu", ".cpp", ".cc", ".cxx", ".c"
POLL_SECONDS = 0.01

_FOR_THE_LINKER = re.compile(r"-[lL].+|[^-].*\.(?:o|a|so)")
_PR_SET_PDEATHSIG = 1


def run(source: Path, arguments: Sequence[str], flags: Sequence[str]) -> int:
    """Build and run a program, and return its exit status, or minus the signal that ended it."""
    building.prepare(library := _build(source, flags))
    _children.open_inbox()
    sys.stdout.flush()
    # A program may call `exit`, abort or crash, and its findings must still be told.
    if not (child := os.fork()):
        _be_the_program(library, [str(source.with_suffix("")), *arguments])
    try:
        while not (outcome := os.waitpid(child, os.WNOHANG))[0]:
            time.sleep(POLL_SECONDS)
            _findings.collect()
    except BaseException:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        raise
    _findings.collect()
    return os.waitstatus_to_exitcode(outcome[1])


def _build(source: Path, given: Sequence[str]) -> Path:
    sources, flags, for_linker, words = [source], list[str](), list[str](), iter(given)
    for word in words:
        if word in ("-l", "-L"):
            for_linker.append(word + next(words, ""))
        elif word == "-Xlinker":
            for_linker.append(f"-Wl,{next(words, '')}")
        elif word.endswith(SOURCES) and not word.startswith("-"):
            sources.append(Path(word))
        else:
            (for_linker if _FOR_THE_LINKER.fullmatch(word) else flags).append(word)
    for_linker += ["-fopenmp"] * any("-fopenmp" in flag for flag in flags)
    flags, objects = toolchain.for_card(flags, gpu.card), []
    for file in dict.fromkeys(each.absolute() for each in sources):
        command = building.compile_command(file, flags, by_nvcc=True)
        build = partial(toolchain.make, command, say=sys.stderr.write)
        objects.append(building.compiled(command, build))
    library = building.link(objects, [*for_linker, "-pthread"])
    if "main" not in elf.functions_in(library):
        raise CompileError(f"{source} has no function `main`")
    return library


def _be_the_program(library: Path, words: Sequence[str]) -> NoReturn:
    """Call the library's `main` in the forked child, and exit with its status."""
    libc = ctypes.CDLL(None)
    try:
        libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        faulthandler.disable()
        for number in (signal.SIGINT, signal.SIGPIPE):
            signal.signal(number, signal.SIG_DFL)
        vector = (ctypes.c_char_p * (len(words) + 1))(*map(os.fsencode, words))
        main = ctypes.CDLL(str(library)).main
        libc.exit(main(len(words), vector, ctypes.c_void_p.in_dll(libc, "environ")))
    except OSError as error:  # A function is declared and never defined.
        print(str(error).removeprefix(f"{library}: "), file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
