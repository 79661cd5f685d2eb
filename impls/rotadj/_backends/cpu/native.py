"""Compiling staged code to machine code and loading it, with Numba's LLVM and the cache on disk.

Numba's own compiler is not used. It would take several times as long over the same code.
"""

import os
import sys
import threading
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path

import llvmlite
from llvmlite import binding, ir

from rotadj._backends import disk

ENTRY, LINK_PREFIX = "entry", "rotadj."
"""The name of the function that a module is entered by, and the prefix of its linked symbols."""
CHECKS_BOUNDS = os.environ.get("NUMBA_BOUNDSCHECK", "") not in ("", "0")

_PACKAGE = Path(__file__).parents[2]
SOURCES = Path(__file__).parent, _PACKAGE / "_model", _PACKAGE / "_threads.py"
"""The files whose text shapes the compiled code, and so is part of the cache's key."""

_compiling = threading.RLock()

if hasattr(os, "register_at_fork"):  # A child must not inherit a compiler that is half way through.
    os.register_at_fork(before=_compiling.acquire, after_in_parent=_compiling.release)
    os.register_at_fork(after_in_child=_compiling.release)


def _processor() -> tuple[str, str]:
    """The processor's name and features. As in Numba, the environment can name another."""
    name, features = os.environ.get("NUMBA_CPU_NAME"), os.environ.get("NUMBA_CPU_FEATURES")
    if features is None:
        try:
            features = "" if name else binding.get_host_cpu_features().flatten()
        except RuntimeError:  # On some systems LLVM cannot tell.
            features = ""
    return name or binding.get_host_cpu_name(), features


PROCESSOR, FEATURES = _processor()


def load(label: str, write: Callable[[ir.Module], None], links: Mapping[str, int]) -> int:
    """Compile and load the function `ENTRY` that `write` defines, and return its address.

    `label` must tell this code from all other that `SOURCES` can write. `links` has the addresses
    of the symbols that it uses, by their names after `LINK_PREFIX`.
    """
    with _compiling:
        key = disk.key_of(label, _surroundings())
        code = disk.kept("cpu", key, lambda: _compile(write))
        for name, address in links.items():
            binding.add_symbol(LINK_PREFIX + name, address)
        engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _machine())
        engine.add_object_file(binding.ObjectFileRef.from_data(code))
        engine.finalize_object()
        entry = engine.get_function_address(ENTRY)
        engine.detach()  # The code is never unloaded, since a helper thread may be running it.
        return entry


def _compile(write: Callable[[ir.Module], None]) -> bytes:
    machine, written = _machine(), ir.Module()
    written.triple, written.data_layout = machine.triple, str(machine.target_data)
    write(written)
    module = binding.parse_assembly(str(written))
    module.verify()
    # The loops are vectors already, and as long as they should be. More passes only take time.
    options = binding.create_pipeline_tuning_options(speed_level=1)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)


def _machine() -> binding.TargetMachine:
    """A new LLVM target machine. None is reused, because an engine takes its own away."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.initialize_native_asmparser()
    target = binding.Target.from_triple(binding.get_process_triple())
    model = "static" if target.name.startswith("x86") else "default"
    return target.create_target_machine(PROCESSOR, FEATURES, opt=3, reloc=model, jit=True)


@cache
def _surroundings() -> str:
    """A key for all that shapes the code, apart from its label."""
    compiler = llvmlite.__version__, binding.llvm_version_info, CHECKS_BOUNDS
    host = binding.get_process_triple(), PROCESSOR, FEATURES, sys.version
    return disk.key_of(disk.digest_of(SOURCES), compiler, host)
