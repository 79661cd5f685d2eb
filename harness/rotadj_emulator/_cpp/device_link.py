"""Linking the device code of objects that were compiled with `-rdc`, as `nvcc -dlink` would.

Such an object does not register its own code. It hands a callback to a function that the device
link must define, which calls it with the one module that all the objects share.
"""

import re
from collections.abc import Sequence
from pathlib import Path

from rotadj_emulator._driver import elf
from rotadj_emulator._errors import NotEmulatedError

REGISTER = "rotadjRegisterLinked"
"""The function of the driver that the linked code calls."""

_HOOK = "__cudaRegisterLinkedBinary"
_PTX = re.compile(rb"\.version \d+\.\d+\s+\.target[^\0]*")
# The host looks up a static kernel or variable by a name that nvcc has already made unique.
_STATIC = re.compile(rb"^(?=\.(?:entry|global|const)\b[^\n=]*\s__nv_static_)", re.M)

_ASSEMBLY = """
.text
{labels}
    lea .Lwrapper(%rip), %rsi
    jmp {register}@PLT
.data
.balign 8
.Lwrapper: .quad 0, .Lfatbin
.Lfatbin: .long 0xBA55ED50
    .short 1, 16
    .quad {size}
    .incbin "{file}"
"""


def assembly(objects: Sequence[Path], folder: Path) -> str:
    """The host's code that registers the objects' PTX as one module. Empty if none needs it."""
    hooks = {path: [n for n in elf.needed_by([path]) if n.startswith(_HOOK)] for path in objects}
    units = [_PTX.search(path.read_bytes()) for path, names in hooks.items() if names]
    if not units:
        return ""
    if not all(units):
        raise NotEmulatedError("an object file whose kernels are machine code or compressed")
    text = b"\n".join(_STATIC.sub(b".visible ", unit[0]) for unit in units if unit)
    (file := folder / "linked.ptx").write_bytes(text)
    labels = (f".globl {n}\n.hidden {n}\n{n}:" for names in hooks.values() for n in names)
    return _ASSEMBLY.format(labels="\n".join(labels), register=REGISTER, size=len(text), file=file)
