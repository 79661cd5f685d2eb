"""`pytest --virtual-gpu`. pytest loads this in every run, so it does nothing until it is asked."""

from collections import Counter
from collections.abc import Generator
from contextlib import ExitStack
from typing import TYPE_CHECKING, TypeVar

import pytest

from rotadj_emulator import _findings
from rotadj_emulator._cards import CARD_NAMES
from rotadj_emulator._errors import CANNOT_EMULATE, InternalError, NotEmulatedError, refusal_behind
from rotadj_emulator._findings import Finding, identity, watching
from rotadj_emulator._hosting import install, installed_card, why_left_out

if TYPE_CHECKING:
    from _pytest.terminal import TerminalReporter  # Public only from pytest 8.4.

OPTION = "--virtual-gpu"
Report = TypeVar("Report", bound=pytest.TestReport | pytest.CollectReport)


def pytest_addoption(parser: pytest.Parser) -> None:
    summary = f"run on rotadj's virtual GPU; {OPTION}=CARD chooses one of {', '.join(CARD_NAMES)}"
    # An optional value would swallow the path in `pytest --virtual-gpu tests`.
    add = parser.getgroup("rotadj").addoption
    add(OPTION, dest="virtual_gpu", action="store_const", const=True, help=summary)
    for card in CARD_NAMES:
        add(f"{OPTION}={card}", dest="virtual_gpu", action="store_const", const=card, help=card)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Install the virtual GPU before any conftest imports a GPU library or looks for a GPU."""
    if choice := early_config.known_args_namespace.virtual_gpu:
        try:
            install(None if choice is True else choice)
        except (NotEmulatedError, ValueError) as error:
            raise pytest.UsageError(f"{OPTION}: {error}") from error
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
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        return self._judged((yield), call.excinfo and call.excinfo.value, item)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        raised = getattr(getattr(report, "call", None), "excinfo", None)
        return self._judged(report, raised and raised.value, collector)

    def _judged(
        self, report: Report, error: BaseException | None, node: pytest.Item | pytest.Collector
    ) -> Report:
        """Turn a report into a failure after a fault, or into a skip after a refusal."""
        findings = self._seen.take()
        refusals = [each for each in findings if isinstance(each, NotEmulatedError)]
        refusals += filter(None, [refusal_behind(error)])
        if faults := _faults(findings + [error] * isinstance(error, InternalError)):  # type: ignore[list-item]
            before = [report.longreprtext] * report.failed
            report.outcome, report.longrepr = "failed", "\n".join([*faults, *before])
        elif refusals:
            # pytest accepts a skip with no line number, although its annotation does not say so.
            reason = str(node.path), None, str(refusals[0])
            vars(report).update(outcome="skipped", longrepr=reason)
        else:
            return report
        vars(report).pop("wasxfail", None)
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport | pytest.CollectReport) -> None:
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
        if lines := [*lines, *filter(None, [why_left_out()])]:
            terminalreporter.section("virtual GPU")
            terminalreporter.write_line("\n".join(lines))


def _faults(findings: list[Finding]) -> list[str]:
    """The messages of the hazards and internal errors among some findings, without repeats."""
    distinct = {identity(each): each for each in reversed(findings)}
    return [str(each) for each in distinct.values() if not isinstance(each, NotEmulatedError)][::-1]
