"""From LLVM's text to code that is loaded."""

import hashlib
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm

from rotadj_emulator._compiler.cache import cached, is_cached
from rotadj_emulator._compiler.frames import runtime_symbol
from rotadj_emulator._compiler.lowering import lower
from rotadj_emulator._compiler.program import ENTRY, Program, Variant
from rotadj_emulator._compiler.translation import translate
from rotadj_emulator._ptx.module import Function, Module
from rotadj_emulator._runtime import entries, fibers
from rotadj_emulator._runtime.state import STACK_RESERVE


class Loaded:
    """Object code that is loaded into memory, for as long as this object lives."""

    def __init__(self, object_code: bytes) -> None:
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target(0))
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(object_code))
        self._engine.finalize_object()

    def address(self, symbol: str = ENTRY) -> int:
        return self._engine.get_function_address(symbol)


def program_of(kernel: Function, module: Module, variant: Variant, optimised: bool) -> Program:
    """Compile a kernel, or fetch it from the cache, and load the parts of the runtime it calls.

    Code that is not `optimised` is made much sooner, and most launches are too small to tell.
    """
    source = hashlib.sha256(f"{variant}{kernel.name}{module.text}".encode()).hexdigest()
    quick_key, best_key = (f"{_fingerprint()} {source} {tier}" for tier in ("quick", "best"))
    optimised = optimised or is_cached(best_key)

    def build() -> Program:
        text, program = translate(kernel, module, variant)
        # Without optimisation, each line may take a word of the thread's stack.
        program.is_optimised = optimised or 8 * text.count("\n") > STACK_RESERVE
        program.object_code = _assemble(text, program.is_optimised)
        return program

    program = cached(best_key if optimised else quick_key, build)
    for part in program.parts:
        runtime(part)
    return program


@cache
def runtime(part: str) -> Loaded:
    """Load a part of the runtime, and let the kernels link to it."""
    loaded = Loaded(cached(f"{_fingerprint()} {part}", lambda: _build_runtime(part)))
    for function in entries.PARTS[part]:
        symbol = runtime_symbol(function.__name__)
        llvm.add_symbol(symbol, loaded.address(symbol))
    return loaded


def _build_runtime(part: str) -> bytes:
    assembly = (f'module asm "{line}"' for line in fibers.ASSEMBLY if part == entries.CORE)
    target = _target(2)
    module = _parse("\n".join([*assembly, lower(entries.PARTS[part], runtime_symbol)]), target)
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = False
    builder = llvm.create_pass_builder(target, options)
    builder.getModulePassManager().run(module, builder)
    return target.emit_object(module)


def _assemble(text: str, optimised: bool) -> bytes:
    module = _parse(text, target := _target(int(optimised)))
    if optimised:  # PTX is optimised already, so only what the translation added has to be tidied.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options()))
    return target.emit_object(module)


def _parse(text: str, target: llvm.TargetMachine) -> llvm.ModuleRef:
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = target.triple, str(target.target_data)
    module.verify()
    return module


def _target(level: int) -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    return llvm.Target.from_default_triple().create_target_machine(
        *_host(), opt=level, codemodel="jitdefault", jit=True
    )


@cache
def _host() -> tuple[str, str]:
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


@cache
def _fingerprint() -> str:
    """A hash of all that shapes the native code, apart from the PTX."""
    home = Path(__file__).parents[1]
    files = [
        file for part in ("_compiler", "_ptx", "_runtime") for file in (home / part).rglob("*.py")
    ]
    texts = [file.read_bytes() for file in sorted([*files, home / "_cards.py"])]
    return hashlib.sha256(repr((texts, _host(), llvm.llvm_version_info)).encode()).hexdigest()
