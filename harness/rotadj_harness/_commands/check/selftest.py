"""Running the planted faults and the honest kernels through `check`'s own code."""

import argparse
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from importlib.util import find_spec
from pathlib import Path

from rotadj import get_num_threads
from rotadj_harness._commands.check.client import CheckClient
from rotadj_harness._commands.check.worker import Check
from rotadj_harness._core.terminal import exit_status, install_hint, say, table
from rotadj_harness._core.workers import Link, Worker, WorkerError
from rotadj_harness._results.rows import FAILURES, CheckRow
from rotadj_harness._rotation.problems import COMPILE_SECONDS
from rotadj_harness._targets.finding import Finder
from rotadj_harness._targets.loading import import_file
from rotadj_harness._targets.target import Target, preparation_for

TIMEOUT = 5.0
RIVALS = "gradcheck", "dot_test", "allclose"
HERE = Path(__file__).parents[2] / "_rotation" / "planted"
OTHERS = Path(__file__).parents[2] / "_kernels" / "planted"


def selftest(options: argparse.Namespace) -> int:
    pool = ThreadPoolExecutor(min(get_num_threads(), 8))
    with tempfile.TemporaryDirectory() as name, pool:
        folder, seed = Path(name), options.seed
        homes, finder = [HERE, OTHERS] if find_spec("torch") else [HERE], Finder(folder, TIMEOUT)
        faults = finder.find([str(home / "faults.py") for home in homes]).targets
        honest = finder.find([str(home / "honest.py") for home in homes]).targets
        say(f"Trying {len(faults)} planted faults and {len(honest)} right kernels with seed {seed}")
        if OTHERS not in homes:
            say(f"Only rotations are tried, since the rest need torch; {install_hint('torch')}")
        caught = pool.map(lambda target: first_failure(target, folder, seed), faults)
        alarms = pool.map(lambda target: first_failure(target, folder, seed), honest)
        with Worker(folder / "rivals.log", TIMEOUT, preparation_for("torch", False)) as worker:
            rivals = [[_objects(worker, rival, target) for rival in RIVALS] for target in faults]
        found, raised = list(caught), list(alarms)

    marks = {True: "caught", False: "-", None: "not run"}
    laws = (f"{row.law} ({row.status})" if row else "MISSED" for row in found)
    lines = zip(faults, laws, rivals, strict=True)
    rows = [(target.name, law, *(marks[each] for each in others)) for target, law, others in lines]
    totals = [sum(map(bool, column)) for column in (found, *zip(*rivals, strict=True))]
    rows.append((f"caught, of {len(faults)}", *map(str, totals)))
    print(table(("fault", "first law to fail", "gradcheck", "dot test", "allclose"), rows) + "\n")
    pairs = zip(honest, (row and f"FALSE ALARM: {row.detail}" for row in raised), strict=True)
    verdicts = [(target.name, alarm or target.reason or "pass") for target, alarm in pairs]
    print(table(("right kernel", "verdict"), verdicts))
    return exit_status(not all(found) or any(raised), not faults)


def first_failure(target: Target, folder: Path, seed: int) -> CheckRow | None:
    timeout = TIMEOUT if target.name == "hang" else 60.0
    with closing(CheckClient(Check(target, folder, seed, timeout)).rows()) as rows:
        return next((row for row in rows if row.status in FAILURES), None)


def _objects(worker: Worker, rival: str, target: Target) -> bool | None:
    """Whether one of the usual checkers catches a fault. One that dies with the kernel does."""
    with suppress(WorkerError):
        return worker.call(_ask, rival, target)
    return True


def _ask(link: Link, rival: str, target: Target) -> bool | None:
    """Run a checker from the file rivals.py, which lies beside the fault's."""
    assert target.subject.file
    loaded, rivals = target.settle().load(), import_file(target.subject.file.with_name("rivals.py"))
    with link.watch(0 if target.name == "hang" else COMPILE_SECONDS):
        return getattr(rivals, rival, lambda _: None)(loaded)
