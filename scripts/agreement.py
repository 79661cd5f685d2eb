"""Run the virtual GPU's right and wrong test programs on a card too, into `agreement.csv`.

The card runs the right ones plainly, for their values, and all of them under each tool of
compute-sanitizer. In a rehearsal the virtual GPU stands in for the card, and no tool runs.
"""

import argparse
import contextlib
import json
import os
import runpy
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

import rotadj_emulator
from rotadj_harness._commands import compute_sanitizer as sanitizer

PROGRAMS = Path(__file__).parents[1] / "tests" / "emulated" / "programs.py"
PATIENCE_SECONDS = 60  # A process that finishes no program in this time hangs.
VIRTUAL, PLAIN = "virtual", "plain"


class Outcome(NamedTuple):
    """What one run has shown of one program."""

    values: list[float] | None = None
    hazards: tuple[str, ...] = ()
    error: str = ""


def programs() -> dict[str, Any]:
    return runpy.run_path(str(PROGRAMS))["PROGRAMS"]


def work(names: list[str], results: Path, is_virtual: bool) -> None:
    """Run programs and add each outcome to `results`, up to an error, which spoils later calls."""
    if is_virtual:
        rotadj_emulator.install()
    import cupy

    cupy.cuda.set_allocator(None)  # A pool would hide overruns from the tools.
    known = programs()
    for name in names:
        values, error = None, ""
        with rotadj_emulator.watching() if is_virtual else contextlib.nullcontext() as seen:
            try:
                values = known[name].run()
                cupy.cuda.Device().synchronize()
            except Exception as failure:
                error = str(failure).partition("\n")[0] or type(failure).__name__
        kinds = sorted({hazard.kind for hazard in seen.hazards}) if seen else []
        with results.open("a") as file:
            print(
                json.dumps([None if values is None else values.tolist(), kinds, error]), file=file
            )
        if error:
            os._exit(0)


def outcomes(
    names: list[str], before: list[str], stem: Path, flags: list[str]
) -> dict[str, Outcome]:
    """Run the programs in as few processes as their errors allow, with `before` at their head."""
    results = stem.with_suffix(".jsonl")
    results.write_text("")
    while (done := len(results.read_text().splitlines())) < len(names):
        command = [*before, sys.executable, __file__, str(results), *flags, "--run", *names[done:]]
        with stem.with_suffix(".log").open("a") as log:
            ending = _ending(psutil.Popen(command, stdout=log, stderr=log), results)
        lines = results.read_text().splitlines()
        if len(lines) < len(names) and not (lines[done:] and json.loads(lines[-1])[-1]):
            results.write_text("\n".join([*lines, json.dumps(Outcome(error=ending)), ""]))
    found = (Outcome(*json.loads(line)) for line in results.read_text().splitlines())
    return dict(zip(names, found, strict=True))


def _ending(process: psutil.Popen, results: Path) -> str:
    began = time.time()
    while process.poll() is None:
        if time.time() - max(began, results.stat().st_mtime) > PATIENCE_SECONDS:
            for each in [*process.children(recursive=True), process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
            process.wait()
            return "it hangs"
        time.sleep(0.05)
    return f"its process ended with {process.returncode}"


def row_of(name: str, program: Any, runs: dict[str, dict[str, Outcome]], logs: Path) -> dict:
    """A program's row of the table. A tool's cell has its hazards, or else the program's error."""
    virtual, plain = runs[VIRTUAL][name], runs[PLAIN].get(name)
    row = {"program": name, "planted": program.hazard or "none"}
    row["virtual_gpu"] = " and ".join(virtual.hazards) or virtual.error or "none"
    reported, have_all_run = set[str](), True
    for tool in sanitizer.TOOLS:
        log = logs / f"{tool}.log"
        output = log.read_text(errors="replace") if tool in runs else ""
        if not sanitizer.has_run(output):
            row[tool], have_all_run = "", False
            continue
        reported |= (kinds := sanitizer.hazards_in(output, program.kernels))
        row[tool] = " and ".join(sorted(kinds)) or runs[tool][name].error or "none"
    # A run that stopped with nothing reported, or a refusal, says nothing of the hazards.
    is_whole = not any(run[name].error for run in runs.values() if name in run)
    is_judged = have_all_run and not virtual.error and (is_whole or reported)
    row["hazards"] = _verdict(set(virtual.hazards), reported) if is_judged else ""
    row["values"] = ""  # Those of a wrong program are not defined.
    if plain:
        found, own = plain.values, virtual.values
        agree = found is not None and own is not None and np.allclose(found, own, 4e-6, 2e-6)
        row["values"] = "agree" if agree else plain.error or "differ"
    return row


def _verdict(virtual: set[str], card: set[str]) -> str:
    if virtual == card:
        return "agree"
    return (
        "only the virtual GPU"
        if card < virtual
        else "only the card"
        if virtual < card
        else "differ"
    )


def main(folder: Path, is_rehearsal: bool) -> int:
    """Write the table, and fail if a right program's values differ. A tool may miss a hazard."""
    import pandas as pd

    known, logs = programs(), folder / "agreement"
    logs.mkdir(parents=True, exist_ok=True)
    if is_rehearsal:  # The tests run the others.
        known = dict({program.hazard: (name, program) for name, program in known.items()}.values())
    right = [name for name, program in known.items() if not program.hazard]
    card = ["--virtual"] * is_rehearsal
    plans: dict[str, tuple[list[str], list[str], list[str]]]
    plans = {VIRTUAL: (list(known), [], ["--virtual"]), PLAIN: (right, [], card)}
    if reason := "this is a rehearsal" if is_rehearsal else sanitizer.why_unavailable():
        print(f"compute-sanitizer: skipped, since {reason}")
    else:
        plans |= {tool: (list(known), sanitizer.command(tool), card) for tool in sanitizer.TOOLS}
    with ThreadPoolExecutor(len(plans)) as pool:
        found = pool.map(lambda run: outcomes(*plans[run][:2], logs / run, plans[run][2]), plans)
        runs = dict(zip(plans, found, strict=True))
    table = pd.DataFrame(row_of(name, program, runs, logs) for name, program in known.items())
    table.insert(0, "device", "emulated" if is_rehearsal else "cuda")
    table.to_csv(folder / "agreement.csv", index=False)
    print(table.to_string(index=False))
    return int(not set(table["values"]) <= {"agree", ""})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="the folder, or with --run the file of results")
    parser.add_argument("--rehearsal", action="store_true")
    parser.add_argument("--virtual", action="store_true", help="with --run, on the virtual GPU")
    parser.add_argument("--run", nargs="+", metavar="PROGRAM", help="only run these, here")
    options = parser.parse_args()
    if options.run:
        work(options.run, options.path, options.virtual)
    else:
        sys.exit(main(options.path, options.rehearsal))
