"""Installs the virtual GPU in a child of a process that has it, as Python starts."""

import importlib.util
import os
import sys


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [each for each in sys.path if os.path.abspath(each) != here]
    # Another environment's Python may lack the virtual GPU, and then runs as it would have.
    if importlib.util.find_spec("rotadj_emulator"):
        from rotadj_emulator._hosting import inherit

        inherit()
    # This module has hidden the one that the environment may have of its own.
    own = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own)


_start()
