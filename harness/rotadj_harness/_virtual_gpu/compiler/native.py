"""From LLVM's text to code that is loaded, with a cache on disk."""

import contextlib
import hashlib
import os
import pickle
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from rotadj_harness._virtual_gpu.compiler.frames import runtime_symbol
from rotadj_harness._virtual_gpu.compiler.program import ENTRY, Program
from rotadj_harness._virtual_gpu.compiler.translation import translate
from rotadj_harness._virtual_gpu.ptx.module import Function, Module
from rotadj_harness._virtual_gpu.runtime import entries


class Loaded:
    """Object code in memory, for as long as this lives."""

    def __init__(self, object_code: bytes) -> None:
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target())
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(object_code))
        self._engine.finalize_object()

    def address(self, symbol: str = ENTRY) -> int:
        return self._engine.get_function_address(symbol)


def program_of(kernel: Function, module: Module, counts: bool = False) -> Program:
    key = hashlib.sha256(f"{_fingerprint()}{counts}{kernel.name}{module.text}".encode()).hexdigest()
    path = cache_folder() / "kernels" / key[:32]
    with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):
        return pickle.loads(path.read_bytes())
    text, program = translate(kernel, module, counts)
    program.object_code = assemble(text)
    with contextlib.suppress(OSError):  # The cache only saves time.
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        partial.write_bytes(pickle.dumps(program))
        partial.replace(path)
    return program


def assemble(text: str) -> bytes:
    target, module = _target(), llvm.parse_assembly(text)
    module.triple, module.data_layout = target.triple, str(target.target_data)
    module.verify()
    # PTX is optimised already, so only what the translation added has to be tidied.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options()))
    return target.emit_object(module)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "rotadj"


@cache
def runtime_addresses() -> dict[str, int]:
    """Load the runtime, and let the kernels link to it."""
    addresses = {name: function.address for name, function in entries.compiled().items()}
    for name, address in addresses.items():
        llvm.add_symbol(runtime_symbol(name), address)
    return addresses


def _target() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    return llvm.Target.from_default_triple().create_target_machine(
        *_host(), opt=1, codemodel="jitdefault", jit=True
    )


@cache
def _host() -> tuple[str, str]:
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


@cache
def _fingerprint() -> str:
    """All that shapes the native code, apart from the PTX."""
    home = Path(__file__).parents[1]
    sources = [*home.glob("compiler/**/*.py"), *home.glob("ptx/*.py")]
    others = home / "runtime" / "state.py", home / "card.py"
    texts = [file.read_text() for file in sorted([*sources, *others])]
    return hashlib.sha256(repr((texts, _host(), llvm.llvm_version_info)).encode()).hexdigest()
