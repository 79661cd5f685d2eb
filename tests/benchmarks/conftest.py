"""The harness's own run, with pytest-benchmark recording the samples that it takes."""

import functools
import shlex

import pytest

from rotadj_harness._cli import parser
from rotadj_harness._commands.bench.command import BenchRun
from rotadj_harness._core.terminal import UsageError, say

RUN = pytest.StashKey[BenchRun]()


def pytest_addoption(parser):
    parser.addoption("--bench", default="", help="the options of `rotadj bench`, in one string")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    try:
        run = BenchRun(parser().parse_args(["bench", *shlex.split(config.getoption("bench"))]))
    except UsageError as error:
        pytest.exit(str(error), returncode=2)
    config.add_cleanup(run.close)
    if run.found.wrong:
        pytest.exit("a named backend cannot run", returncode=2)
    config.stash[RUN] = run
    config.option.benchmark_json = run.folder / "pytest-benchmark.json"
    config.option.benchmark_quiet = True  # Its own table has no intervals and no verdicts.


def pytest_generate_tests(metafunc):
    run = metafunc.config.stash[RUN]
    pairs = [
        pytest.param(workload, each, id=f"{workload.setting}: {each.title} on {each.label}")
        for workload, takers in run.workloads.items()
        for each in takers
    ]
    metafunc.parametrize(("workload", "contender"), pairs)


@pytest.fixture(scope="session")
def measure(request):
    """All contenders of a case are measured together, when the first of them is asked for."""
    run, plugins = request.config.stash[RUN], request.config.pluginmanager

    @functools.cache
    def announced(workload):
        with plugins.get_plugin("capturemanager").global_and_fixture_disabled():
            say(run.progress(workload))
        return run.measure(workload)

    return announced


def pytest_report_teststatus(report):
    """The cases are announced, and the table tells their outcome, so pytest's dots are left out."""
    return report.outcome if report.when == "call" or report.failed else "", "", ""


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_terminal_summary(terminalreporter, config):
    result = yield
    terminalreporter.write_line(config.stash[RUN].conclude())
    return result
