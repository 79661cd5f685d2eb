"""From LLVM's text to code that is loaded: the runtime's parts, and the handlers of each form."""

import hashlib
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np

from rotadj_emulator._cache import cached
from rotadj_emulator._compiler import opcodes
from rotadj_emulator._compiler.forms import Form, Key
from rotadj_emulator._compiler.frames import runtime_symbol
from rotadj_emulator._compiler.lowering import lower
from rotadj_emulator._compiler.program import Program, Variant
from rotadj_emulator._compiler.translation import translate
from rotadj_emulator._ptx.module import Function, Module
from rotadj_emulator._runtime import entries, requests

_ATTRIBUTES = 'attributes #0 = { nounwind "min-legal-vector-width"="512" }'

_handlers: dict[str, int] = {}
"""The address of each handler that has been loaded."""
_engines: list[llvm.ExecutionEngine] = []


def load(*object_codes: bytes) -> llvm.ExecutionEngine:
    """Load object code, for as long as the process lives."""
    _engines.append(engine := llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_target()))
    for each in object_codes:
        engine.add_object_file(llvm.ObjectFileRef.from_data(each))
    engine.finalize_object()
    return engine


def program_of(kernel: Function, module: Module, variant: Variant) -> Program:
    """Translate a kernel, or fetch it from the cache."""
    source = hashlib.sha256(f"{variant}{kernel.name}{module.text}".encode()).hexdigest()
    return cached(f"{_fingerprint()} {source}", lambda: translate(kernel, module, variant, _form))


def table_of(program: Program) -> np.ndarray:
    """A program's table with the addresses of its handlers, which are loaded if need be."""
    if missing := {each: form for each, form in program.forms.items() if each not in _handlers}:
        for part in set().union(*(form.parts for form in missing.values())):
            runtime(part)
        engine = load(*{form.object_code: None for form in missing.values()})
        _handlers.update({symbol: engine.get_function_address(symbol) for symbol in missing})
    table = np.frombuffer(program.table, np.uint64).copy()
    for symbol, places in program.handlers.items():
        table[places] = _handlers[symbol]
    return table


@cache
def _form(key: Key) -> Form:
    name = f"{_fingerprint()} {key}"

    def build() -> Form:
        symbol = "_".join([key[0], hashlib.sha256(name.encode()).hexdigest()[:16]])
        text, form = opcodes.handlers_of(key, symbol.replace(":", "").lstrip("$"))
        form.object_code = assemble(text)
        return form

    return cached(name, build)


@cache
def runtime(part: str) -> llvm.ExecutionEngine:
    """Load a part of the runtime, and let the handlers link to it."""
    if part != entries.CORE:
        runtime(entries.CORE)
    engine = load(cached(f"{_fingerprint()} {part}", lambda: _build_runtime(part)))
    for function in entries.PARTS[part]:
        symbol = runtime_symbol(function.__name__)
        llvm.add_symbol(symbol, engine.get_function_address(symbol))
    return engine


def _build_runtime(part: str) -> bytes:
    assembly = (f'module asm "{line}"' for line in requests.ASSEMBLY if part == entries.CORE)
    text = lower(entries.PARTS[part], runtime_symbol, entries.PARTS[entries.CORE])
    return assemble("\n".join([*assembly, text]))


def assemble(text: str) -> bytes:
    """Optimise an LLVM module, and return its object code."""
    module, target = llvm.parse_assembly(f"{text}\n{_ATTRIBUTES}"), _target()
    module.triple, module.data_layout = target.triple, str(target.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    builder = llvm.create_pass_builder(target, options)
    builder.getModulePassManager().run(module, builder)
    return target.emit_object(module)


def _new_target() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    return llvm.Target.from_default_triple().create_target_machine(
        *host(), opt=2, codemodel="jitdefault", jit=True
    )


_target = cache(_new_target)


@cache
def host() -> tuple[str, str]:
    """The name and the features of the processor that code is made for."""
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


@cache
def _fingerprint() -> str:
    """A hash of all that shapes the native code, apart from the PTX."""
    home = Path(__file__).parents[1]
    files = [
        file for part in ("_compiler", "_ptx", "_runtime") for file in (home / part).rglob("*.py")
    ]
    texts = [file.read_bytes() for file in sorted([*files, home / "_cards.py", home / "_llvm.py"])]
    return hashlib.sha256(repr((texts, host(), llvm.llvm_version_info)).encode()).hexdigest()
