"""`rotadj emulate`: any Python script on the virtual GPU."""

import argparse
import runpy
import sys
import traceback
from pathlib import Path

from rotadj_harness._core.terminal import FAILED, OK, WRONG_CALL, UsageError, complain
from rotadj_harness._virtual_gpu import hosting
from rotadj_harness._virtual_gpu.errors import NotEmulatedError
from rotadj_harness._virtual_gpu.hazards import Hazard


def emulate(options: argparse.Namespace) -> int:
    if not (options.module or Path(options.script).is_file()):
        raise UsageError(f"{options.script}: no such Python file")
    findings = _Findings()
    try:
        gpu = hosting.install([name for name in hosting.LIBRARIES if name not in options.without])
    except NotEmulatedError as error:
        raise UsageError(str(error)) from error
    gpu.listener = findings.show
    gpu.options = gpu.options._replace(sanitizes=not options.no_sanitizer)
    if options.trace:
        gpu.streams.listener = complain
    failure = _run(options.script, options.arguments, options.module)
    if failure and (refusal := _refusal_behind(failure)):
        gpu.report(refusal)
    if isinstance(failure, Exception):
        _explain(failure, is_refused=any(isinstance(f, NotEmulatedError) for f in gpu.findings))
    if failure and gpu.suspicion:
        gpu.report(gpu.suspicion)
    # What is left are the findings that nobody, such as a test, has taken to judge them itself.
    hazards = {findings.key(each) for each in gpu.findings if isinstance(each, Hazard)}
    if hazards:
        complain(f"{len(hazards)} hazard{'s' * (len(hazards) > 1)} seen")
        return FAILED
    return WRONG_CALL if gpu.findings else FAILED if failure else OK


class _Findings:
    """A kernel in a loop repeats its hazards, so each is shown the first time only."""

    def __init__(self) -> None:
        self._shown: set[object] = set()

    @staticmethod
    def key(finding: Hazard | NotEmulatedError) -> object:
        return finding[:3] if isinstance(finding, Hazard) else str(finding)

    def show(self, finding: Hazard | NotEmulatedError) -> None:
        if self.key(finding) not in self._shown:
            self._shown.add(self.key(finding))
            sys.stdout.flush()
            complain(finding)


def _run(script: str, arguments: list[str], is_module: bool) -> BaseException | None:
    """Run it as Python would, and return what made it fail."""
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
    except Exception as error:
        return error
    return None


def _explain(error: Exception, is_refused: bool) -> None:
    """A refusal has been named already, and the library's traceback would only bury it."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals["__name__"] in (__name__, "runpy"):
        frames = frames.tb_next
    if frames and is_refused:
        place = f"{Path(frames.tb_frame.f_code.co_filename).name} line {frames.tb_lineno}"
        complain(f"the script stopped at {place}, with {type(error).__name__}")
    else:
        traceback.print_exception(type(error), error, frames)


def _refusal_behind(error: BaseException | None) -> NotEmulatedError | None:
    if error is None or isinstance(error, NotEmulatedError):
        return error
    return _refusal_behind(error.__cause__ or error.__context__)
