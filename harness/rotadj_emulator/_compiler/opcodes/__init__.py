"""The opcode table. Each entry is a function under `@opcode`, after the PTX manual's definition."""

import pkgutil
from importlib import import_module

from rotadj_emulator._compiler.forms import Form, Key
from rotadj_emulator._compiler.step import Step
from rotadj_emulator._llvm import NoVectorError

for _module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")  # Each adds its opcodes.


def handlers_of(key: Key, name: str) -> tuple[str, Form]:
    """The LLVM text of a form's handlers, and the `Form`, which has no object code yet."""
    try:
        (step := Step(name, key)).translate()
    except NoVectorError:
        with (step := Step(name, key)).each_lane(enters=False):
            step.translate()
    return step.finish(), step.form
