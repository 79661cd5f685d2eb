"""`pytest --virtual-gpu`. pytest loads this in every run, so it does nothing until it is asked."""

from collections import Counter
from collections.abc import Generator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from rotadj_emulator import _findings
from rotadj_emulator._cards import CARD_NAMES
from rotadj_emulator._errors import CANNOT_EMULATE, InternalError, NotEmulatedError, refusal_behind
from rotadj_emulator._findings import Finding, identity, watching
from rotadj_emulator._hosting import AUTOTUNE, install, installed_card, why_left_out

if TYPE_CHECKING:
    from _pytest.terminal import TerminalReporter  # Public only from pytest 8.4.

OPTION = "--virtual-gpu"
Report = pytest.TestReport | pytest.CollectReport
Wrapper = Generator[None, Report, Report]


def pytest_addoption(parser: pytest.Parser) -> None:
    summary = f"run on rotadj's virtual GPU; {OPTION}=CARD chooses one of {', '.join(CARD_NAMES)}"
    # An optional value would swallow the path in `pytest --virtual-gpu tests`.
    add = parser.getgroup("rotadj").addoption
    add(OPTION, dest="virtual_gpu", action="store_const", const=True, help=summary)
    for card in CARD_NAMES:
        add(f"{OPTION}={card}", dest="virtual_gpu", action="store_const", const=card, help=card)
    tuning = "whether an autotuner tries all of its configurations (the default), or one"
    add(f"{OPTION}-autotune", choices=AUTOTUNE, help=tuning)
    add(f"{OPTION}-seed", type=int, metavar="N", help="what chooses the orders of blocks (0)")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Install the virtual GPU before any conftest imports a GPU library or looks for a GPU."""
    options = early_config.known_args_namespace
    given = {"autotune": options.virtual_gpu_autotune, "seed": options.virtual_gpu_seed}
    if (choice := options.virtual_gpu) or installed_card():
        try:
            install(None if choice is True else choice, **given)
        except (NotEmulatedError, ValueError) as error:
            raise pytest.UsageError(f"{OPTION}: {error}") from error
    for name, value in given.items():
        if value is not None and not installed_card():
            raise pytest.UsageError(f"{OPTION}-{name} needs {OPTION}")
    if installed_card():
        early_config.pluginmanager.register(judge := _Judge(), "rotadj's judge")
        early_config.add_cleanup(judge.close)


class _Judge:
    """The plugin that charges each finding to the test, or the collection of a file, under way."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._seen = self._stack.enter_context(watching())
        self._strays: list[Finding] = []
        self._refused: Counter[str] = Counter()
        self._before, self._launches = (0, 0), 0
        self._without_a_launch: list[str] = []

    def close(self) -> None:
        """Stop watching, and pass what is left to `rotadj emulate` or the controller of xdist."""
        late = self._seen.take()
        self._stack.close()
        for finding in late:
            _findings.report(finding)
        for what in self._refused if _findings.watchers else ():
            _findings.report(NotEmulatedError(what))

    def pytest_report_header(self) -> str:
        return f"virtual GPU: {installed_card()}"

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo) -> Wrapper:
        report = self._judged((yield), call.excinfo and call.excinfo.value, item.path)
        # The counts travel on the report, which is all that the controller of xdist sees.
        before, self._before = self._before, (self._seen.launches, self._seen.operations)
        launches, operations = (new - old for new, old in zip(self._before, before, strict=True))
        vars(report).update(virtual_launches=launches, virtual_operations=operations)
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Wrapper:
        report = yield
        raised = getattr(getattr(report, "call", None), "excinfo", None)
        return self._judged(report, raised and raised.value, collector.path)

    def _judged(self, report: Report, error: BaseException | None, path: Path) -> Report:
        """Turn a report into a failure after a fault, or into a skip after a refusal."""
        findings = self._seen.take()
        refusals = [each for each in findings if isinstance(each, NotEmulatedError)]
        refusals += filter(None, [refusal_behind(error)])
        if faults := _faults(findings + [error] * isinstance(error, InternalError)):  # type: ignore[list-item]
            before = [report.longreprtext] * report.failed
            report.outcome, report.longrepr = "failed", "\n".join([*faults, *before])
        elif refusals:
            # pytest accepts a skip with no line number, although its annotation does not say so.
            reason = str(path), None, str(refusals[0])
            vars(report).update(outcome="skipped", longrepr=reason)
        else:
            return report
        vars(report).pop("wasxfail", None)
        return report

    def pytest_runtest_logreport(self, report: Report) -> None:
        self._launches += (launches := getattr(report, "virtual_launches", 0))
        is_idle = vars(report).get("virtual_operations") and not launches
        if is_idle and report.passed and report.when == "call":
            self._without_a_launch.append(report.nodeid)
        if report.skipped and isinstance(report.longrepr, tuple | list):
            _, is_refused, what = report.longrepr[2].partition(f"{CANNOT_EMULATE} ")
            self._refused.update([what] * bool(is_refused))

    pytest_collectreport = pytest_runtest_logreport

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if not hasattr(session.config, "workerinput"):
            self._strays = self._seen.take()
            if _faults(self._strays) and session.exitstatus == pytest.ExitCode.OK:
                session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: "TerminalReporter") -> None:
        lines = [f"outside any test: {fault}" for fault in _faults(self._strays)]
        if count := self._refused.total():
            lines.append(f"{count} skipped for what the virtual GPU {CANNOT_EMULATE}:")
            lines += [f"{n:5} {what}" for what, n in self._refused.most_common()]
        idle = self._without_a_launch
        launches = f"{self._launches} launch{'es' * (self._launches != 1)}"
        tests = f"{len(idle)} passed test{'s' * (len(idle) != 1)}"
        lines.append(f"{launches}; {tests} used the GPU and launched no kernel")
        lines += [f"      {name}" for name in idle if terminalreporter.verbosity > 0]
        terminalreporter.section("virtual GPU")
        terminalreporter.write_line("\n".join([*lines, *filter(None, [why_left_out()])]))


def _faults(findings: list[Finding]) -> list[str]:
    """The messages of the hazards and internal errors among some findings, without repeats."""
    distinct = {identity(each): each for each in reversed(findings)}
    return [str(each) for each in distinct.values() if not isinstance(each, NotEmulatedError)][::-1]
