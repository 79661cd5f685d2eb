"""`rotadj emulate`: any Python script or CUDA C++ program on the virtual GPU."""

import argparse
import atexit
import os
import runpy
import shlex
import signal
import sys
import threading
import traceback
from pathlib import Path

import rotadj_emulator
from rotadj_emulator import CompileError, Hazard, InternalError, NotEmulatedError
from rotadj_harness._core.terminal import (
    FAILED,
    INTERRUPTED,
    OK,
    WRONG_CALL,
    UsageError,
    complain,
    counted,
)

PROGRAMS = ".cu", ".cpp"
PLUGIN = "rotadj_emulator.plugin"
"""The virtual GPU's pytest plugin. Its entry point works only where the package is installed."""


def emulate(options: argparse.Namespace) -> int:
    is_a_program = not options.module and options.script.endswith(PROGRAMS)
    if not (options.module or Path(options.script).is_file()):
        raise UsageError(f"{options.script}: no such {'' if is_a_program else 'Python '}file")
    if options.nvcc and not is_a_program:
        raise UsageError("--nvcc goes with a .cu program; an extension has its own flags")
    try:
        flags = [word for each in options.nvcc for word in shlex.split(each)]
    except ValueError as error:
        raise UsageError(f"--nvcc: {error}") from error
    given = {name: getattr(options, name) or None for name in ("without", "trace", "first_nan")}
    given |= {"sanitize": False if options.no_sanitizer else None, "autotune": options.autotune}
    try:
        rotadj_emulator.install(options.card, seed=options.seed, **given)
    except (NotEmulatedError, ValueError) as error:
        raise UsageError(str(error)) from error
    plugins = os.environ.get("PYTEST_PLUGINS", "").split(",")
    os.environ["PYTEST_PLUGINS"] = ",".join(dict.fromkeys(filter(None, [*plugins, PLUGIN])))
    # What is left here are the findings that nobody, such as a test, has watched for.
    with rotadj_emulator.watching(show=True) as seen:
        if is_a_program:
            failure = _run_program(options.script, options.arguments, flags)
        else:
            failure = _run(options.script, options.arguments, options.module)
        refusal = rotadj_emulator.refusal_behind(failure)
        if refusal and str(refusal) not in map(str, seen.refusals):
            complain(refusal)
        if isinstance(failure, Exception) and not (is_a_program and refusal):
            _explain(failure, is_refused=bool(refusal or seen.refusals))
        elif isinstance(failure, KeyboardInterrupt):
            complain("interrupted")
            return INTERRUPTED
        # As Python does before it ends, wait for the threads and call the functions of `atexit`.
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        findings = seen.take()
    if left_out := failure and rotadj_emulator.why_left_out():
        complain(left_out)
    if hazards := {each.key for each in findings if isinstance(each, Hazard)}:
        complain(f"{counted(len(hazards), 'hazard')} seen")
    if hazards or any(isinstance(each, InternalError) for each in (failure, *findings)):
        return FAILED
    return WRONG_CALL if findings or refusal or left_out else FAILED if failure else OK


def _run_program(source: str, arguments: list[str], flags: list[str]) -> BaseException | None:
    """Build and run a CUDA C++ program, and return what made it fail, if anything."""
    try:
        status = rotadj_emulator.run_program(source, arguments, flags)
    except CompileError as error:
        print(error, file=sys.stderr)
        return SystemExit(FAILED)
    except (NotEmulatedError, KeyboardInterrupt) as error:
        return error
    if status == -signal.SIGINT:
        return KeyboardInterrupt()
    if status < 0:
        complain(f"the program was ended by a signal: {signal.strsignal(-status)}")
    return SystemExit(status) if status else None


def _run(script: str, arguments: list[str], is_module: bool) -> BaseException | None:
    """Run a script or a module as Python would, and return what made it fail, if anything."""
    sys.argv[:] = [script, *arguments]
    sys.path.insert(0, str(Path.cwd() if is_module else Path(script).resolve().parent))
    try:
        if is_module:
            runpy.run_module(script, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(str(Path(script).absolute()), run_name="__main__")
    except SystemExit as stop:
        if not isinstance(stop.code, int | None):
            print(stop.code, file=sys.stderr)
        return stop if stop.code else None
    except (Exception, KeyboardInterrupt) as error:
        return error
    return None


def _explain(error: Exception, is_refused: bool) -> None:
    """Print a script's traceback, or after a refusal to emulate only where the script stopped.

    The refusal has been named already, and the library's traceback would only bury it.
    """
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals["__name__"] in (__name__, "runpy"):
        frames = frames.tb_next
    if frames and is_refused:
        place = f"{Path(frames.tb_frame.f_code.co_filename).name} line {frames.tb_lineno}"
        complain(f"the script stopped at {place}, with {type(error).__name__}")
    else:
        traceback.print_exception(type(error), error, frames)
