"""From LLVM's text to code that is loaded: the runtime's functions, and each form's handlers."""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np

from rotadj_emulator._cache import Built, cached
from rotadj_emulator._compiler import opcodes
from rotadj_emulator._compiler.forms import Form, Key
from rotadj_emulator._compiler.lowering import lower
from rotadj_emulator._compiler.program import Program, Variant
from rotadj_emulator._compiler.statements import Unit
from rotadj_emulator._compiler.translation import translate
from rotadj_emulator._ptx.module import Function, Module
from rotadj_emulator._runtime import cells, requests, scheduler
from rotadj_emulator._runtime.pointers import CORE, symbol_of

_ATTRIBUTES = 'attributes #0 = { nounwind "min-legal-vector-width"="512" }'


@cache
def engine() -> llvm.ExecutionEngine:
    """What holds all code that is loaded, for as long as the process lives. The core is first."""

    def build() -> bytes:
        assembly = (f'module asm "{line}"' for line in requests.ASSEMBLY)
        return assemble(*assembly, lower([scheduler.run_grid, cells.merge_cells, *CORE]))

    jit = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_target())
    jit.add_object_file(llvm.ObjectFileRef.from_data(_cached("core", build)))
    return jit


def load(*object_codes: bytes) -> None:
    for each in object_codes:
        engine().add_object_file(llvm.ObjectFileRef.from_data(each))


def program_of(kernel: Function, module: Module, variant: Variant) -> Program:
    """Translate a kernel, or fetch it from the cache."""
    source = hashlib.sha256(f"{variant}{kernel.name}{module.text}".encode()).hexdigest()
    return _cached(source, lambda: translate(Unit(kernel, module, variant, _form)))


def table_of(program: Program) -> np.ndarray:
    """A program's table with the addresses of its handlers, which are loaded if need be."""
    address_of = engine().get_function_address
    forms = [form for symbol, (form, _) in program.handlers.items() if not address_of(symbol)]
    calls = {each: None for form in forms for each in form.calls if not address_of(symbol_of(each))}
    load(*map(_compiled, calls), *{form.object_code: None for form in forms})
    table = np.frombuffer(program.table, np.uint64).copy()
    for symbol, (_, places) in program.handlers.items():
        table[places] = address_of(symbol)
    return table


@cache
def _form(key: Key) -> Form:
    def build() -> Form:
        symbol = "_".join([key[0], hashlib.sha256(repr(key).encode()).hexdigest()[:16]])
        text, form = opcodes.handlers_of(key, symbol.replace(":", "").lstrip("$"))
        form.object_code = assemble(text)
        return form

    return _cached(key, build)


def _compiled(function: Callable[..., object]) -> bytes:
    return _cached(symbol_of(function), lambda: assemble(lower([function])))


def _cached(key: object, build: Callable[[], Built]) -> Built:
    return cached(f"{_fingerprint()} {key}", build)


def assemble(*texts: str) -> bytes:
    """Optimise an LLVM module, and return its object code."""
    module, target = llvm.parse_assembly("\n".join([*texts, _ATTRIBUTES])), _target()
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
    target = llvm.Target.from_default_triple()
    return target.create_target_machine(*host(), opt=2, codemodel="jitdefault", jit=True)


_target = cache(_new_target)


@cache
def host() -> tuple[str, str]:
    """The name and the features of the processor that code is made for."""
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


@cache
def _fingerprint() -> str:
    """A hash of all that shapes the native code, apart from the PTX."""
    home = Path(__file__).parents[1]
    parts = "_cards.py", "_llvm.py", "_compiler/**/*.py", "_ptx/*.py", "_runtime/*.py"
    texts = [file.read_bytes() for part in parts for file in sorted(home.glob(part))]
    return hashlib.sha256(repr((texts, host(), llvm.llvm_version_info)).encode()).hexdigest()
