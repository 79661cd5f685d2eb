"""Loading an extension that was built for the virtual GPU, and answering its `bridge.cpp`.

A module from a `setup.py` needs a library that does not exist, whose name says what it was built
for. So the loader's error tells whoever imports it elsewhere. Here that is the cue to load it.
"""

import re
from collections.abc import Callable
from functools import partial
from importlib.machinery import ExtensionFileLoader
from pathlib import Path
from typing import Any

import torch

from rotadj_emulator._cpp import building, host_accesses
from rotadj_emulator._device.gpu import gpu
from rotadj_emulator._driver import elf
from rotadj_emulator._driver.exports import Text, export
from rotadj_emulator._errors import NotEmulatedError
from rotadj_emulator._patching import Original, wrap

ABSENT_LIBRARY = (
    "{name} was built for rotadj's virtual GPU. Import it after torch, under `rotadj emulate` or"
    " `pytest --virtual-gpu`, or delete the build and make it again for a card [{build}]"
)
_IN_AN_ERROR = re.compile(r"[\w.]+ was built for rotadj's virtual GPU\..*?\[\w+\]")


def adapt() -> None:
    """Prepare each file from a `setup.py` before it is loaded, as a module or for its operators."""
    wrap(ExtensionFileLoader, "create_module", partial(_load, lambda spec: spec.origin))
    resolve = torch._utils_internal.resolve_library_path
    wrap(type(torch.ops), "load_library", partial(_load, resolve))


def _load(path_of: Callable[[Any], str], load: Original, loader: object, subject: object) -> object:
    try:
        return load(loader, subject)
    except (ImportError, OSError) as error:
        if not (absent := _IN_AN_ERROR.search(f"{error} {error.__cause__}")):
            raise
    building.prepare(Path(path_of(subject)))
    elf.load_library(absent[0], {})
    return load(loader, subject)


@export("rotadjLend")
def lend(start: int, size: int) -> None:
    """Note a view whose address C++ has asked for. A pointer into it may reach no further."""
    if allocation := gpu.memory.allocations.at(start):
        allocation.lent.add((start, start + size))
    host_accesses.forget_reports()


@export("rotadjRefuse")
def refuse(name: Text) -> None:
    raise NotEmulatedError(f"{name.decode()}, of torch's own CUDA code")
