"""The `rotadj` command. Each subcommand imports its code when it runs, to keep start-up short."""

import argparse
import importlib
import math
import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from signal import SIGTERM, signal
from threading import current_thread, main_thread
from typing import Any, TypeVar

import rotadj
from rotadj.extend import METHOD_NAMES
from rotadj_emulator import AUTOTUNE, CARD_NAMES
from rotadj_harness._core.terminal import INTERRUPTED, TERMINATED, WRONG_CALL, UsageError, complain
from rotadj_harness._kernels.arrays import FLOATS
from rotadj_harness._results.rows import BENCH_MODES, BENCH_OPS, STORAGES

Value = TypeVar("Value")

COMMANDS = {
    # With each, the module that has a function of its name, and its summary.
    "doctor": ("_commands.doctor", "Show versions, devices, and which backends can run."),
    "check": ("_commands.check.command", "Try the laws on backends, each in a process of its own."),
    "bench": ("_commands.bench.command", "Check and time backends beside their peers."),
    "profile": ("_commands.profile.command", "Count what GPU kernels execute, on the virtual GPU."),
    "emulate": ("_commands.emulate", "Run a script or a .cu program on the virtual GPU."),
    "compare": ("_results.compare", "Judge a run against an older one, or lay one out by backend."),
    "report": ("_results.page", "Write report.html for the tables in a folder."),
    "selftest": ("_commands.check.selftest", "Try the laws on planted faults and right kernels."),
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    options = parser().parse_args(_with_nvcc_joined(arguments))
    try:
        if sys.stdout is None:
            raise UsageError("the standard output is closed")
        with ExitStack() as stack:
            if options.command != "emulate" and current_thread() is main_thread():
                stack.callback(signal, SIGTERM, signal(SIGTERM, _interrupt))
            module = importlib.import_module(f"rotadj_harness.{COMMANDS[options.command][0]}")
            status = getattr(module, options.command)(options)
            sys.stdout.flush()
            return status
    except UsageError as error:
        complain(error)
        return WRONG_CALL
    except KeyboardInterrupt as interruption:
        complain("interrupted; the rows that were finished are saved")
        return TERMINATED if interruption.args else INTERRUPTED
    except OSError as error:
        # A broken pipe only means that the reader, such as `head`, has had enough.
        if not isinstance(error, BrokenPipeError):
            complain(f"cannot go on: {error}")
        with suppress(OSError):  # Or Python would fail to flush it once more as it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return WRONG_CALL


def _with_nvcc_joined(arguments: Sequence[str]) -> list[str]:
    """Rewrite `--nvcc -O2` as `--nvcc=-O2`, or argparse would take the flag for one of ours."""
    joined, words = list[str](), iter(arguments)
    for word in words:
        value = next(words, None) if word == "--nvcc" else None
        joined.append(word if value is None else f"{word}={value}")
        if word.endswith((".py", ".cu", ".cpp")) or word == "-m":  # The rest is the script's.
            joined += words
    return joined


def _interrupt(number: int, _: object) -> None:
    """Make SIGTERM act like Ctrl-C, so that the command cleans up."""
    raise KeyboardInterrupt(number)


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="rotadj", description="Check and time kernels.")
    top.add_argument("--version", action="version", version=f"rotadj {rotadj.__version__}")
    commands = top.add_subparsers(dest="command", required=True)

    for name, (_, summary) in COMMANDS.items():
        own = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        # Without this, argparse takes -35deg and -1e-3 for options.
        own._negative_number_matcher = re.compile(r"-\.?\d")
    adders: list[Callable[..., object]] = [each.add_argument for each in commands.choices.values()]
    _, check, bench, profile, emulate, compare, report, selftest = adders

    for add, seconds in ((check, 30.0), (bench, 30.0), (profile, 600.0)):
        add("backends", nargs="*", metavar="BACKEND|FILE.py", help="default: all")
        limit = f"for one call ({seconds:g})"
        add("--timeout", type=_positive, default=seconds, metavar="SECONDS", help=limit)
        add("--out", type=Path, metavar="DIR", help="default: results/runs/<time>")
    for add in (check, selftest):
        add("--seed", type=_seed, default=0, metavar="N", help="the same seed repeats a run (0)")
    where, depth = (commands.choices["check"].add_mutually_exclusive_group() for _ in range(2))
    where.add_argument("--no-emulation", action="store_true", help="do not use the virtual GPU")
    where.add_argument("--sanitize", action="store_true", help="use it even beside a real one")
    depth.add_argument("--quick", action="store_true", help="try only a few small cases")
    depth.add_argument("--huge", action="store_true", help="also pass 2^31 elements")
    check("--watch", action="store_true", help="check again at each save of a file")
    for add in (check, profile, emulate):
        add("--card", choices=CARD_NAMES, help=f"the virtual GPU's ({CARD_NAMES[0]})")
    check("--fail-fast", action="store_true", help="stop at the first failure")
    check("--json", action="store_true", help="print one JSON document, and the rest on stderr")
    check("--junit", type=Path, metavar="FILE", help="also write the rows as JUnit XML")

    many: dict[str, object] = {"action": "append", "default": []}
    for add in (check, bench, profile):
        add("--shape", type=_shape, metavar="[Bx]HxW", **many)
        add("--against", type=Path, metavar="REFERENCE.py", help="the KernelBench task of FILE.py")
        add("--size", type=_size, metavar="NAME=N", help="fix one of a kernel's sizes", **many)
        add("--dtype", choices=(*FLOATS, *["uint8"] * (add is bench)), **many)
        add("--method", choices=METHOD_NAMES, **many)
    check("--law", help="default: all", **many)
    sides = "the result's sides, for forward and adjoint; default: the input's"
    bench("--output-shape", type=_output_shape, metavar="HxW|expand", help=sides, **many)
    borders = "the border, for forward; ndimage is SciPy's call in its default mode"
    bench("--mode", choices=BENCH_MODES, help=borders, **many)
    pictures = ".npy, or a picture such as PNG or TIFF"
    bench("--input", type=Path, metavar="FILE", help=pictures, **many)
    bench("--threads", type=_threads, metavar="N", help="default: every core", **many)
    layouts = "one angle for the batch, one for each image, or one image at many angles"
    for add in (bench, profile):
        add("--op", choices=BENCH_OPS, **many)
        add("--angle", type=_angle, help="radians, or degrees as in 35deg (the default)", **many)
        add("--layout", choices=("shared", "per-image", "fan"), help=layouts, **many)
        add("--storage", choices=tuple(STORAGES), help="the order of the axes in memory", **many)
    bench("--sweep", choices=("size", "angle", "threads"), help="a range of that option", **many)
    bench("--device", choices=("cpu", "cuda"), help="default: both", **many)
    bench("--budget", type=_positive, default=2.0, metavar="SECONDS", help="sampling per case (2)")
    bench("--no-peers", action="store_true", help="time only the backends and the copy")

    emulate("script", metavar="SCRIPT.py|PROGRAM.cu")
    emulate("arguments", nargs=argparse.REMAINDER, metavar="ARG")
    emulate("-m", dest="module", action="store_true", help="run a module, as python -m does")
    emulate("--nvcc", metavar="FLAGS", help="more flags and sources for a program", **many)
    emulate("--trace", action="store_true", help="show each operation with its stream")
    emulate("--first-nan", action="store_true", help="name the line that makes a NaN or infinity")
    emulate("--no-sanitizer", action="store_true", help="look only for bad addresses and barriers")
    emulate("--autotune", choices=AUTOTUNE, help="try all configurations (default), or one")
    emulate("--seed", type=int, metavar="N", help="what chooses the orders of blocks (0)")
    emulate("--without", choices=("torch",), help="leave a library as it is", **many)

    compare("first", type=Path, metavar="OLD.csv")
    compare("second", type=Path, nargs="?", metavar="NEW.csv")
    compare("--format", choices=("text", "csv", "markdown"), default="text")
    compare("--threshold", type=_positive, default=0.2, help="the least change that counts (0.2)")
    compare("--strict", action="store_true", help="also fail on a row that is lost or in doubt")
    compare("--pair", type=_pair, metavar="OLD=NEW", help="judge one backend by another", **many)
    report("folder", type=Path, metavar="DIR")
    return top


def _checked(convert: Callable[[str], Value], fits: Callable[[Value], object], wanted: str) -> Any:
    """An argparse type that converts a word, and refuses it unless it `fits`."""

    def parse(text: str) -> Value:
        with suppress(ValueError):
            if fits(value := convert(text)):
                return value
        raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")

    return parse


_positive = _checked(float, lambda value: 0 < value < math.inf, "a positive number")
_seed = _checked(int, lambda value: 0 <= value < 2**53, "a whole number from 0")
_threads = _checked(int, lambda value: 1 <= value <= 1024, "a whole number from 1 to 1024")
_shape = _checked(
    lambda text: tuple(map(int, re.split("[xX]", text))),
    lambda sizes: len(sizes) >= 2 and min(sizes) > 0,
    "a shape such as 256x256 or 100x512x512",
)
_is_a_frame = re.compile(r"expand|[1-9]\d*x[1-9]\d*").fullmatch
_output_shape = _checked(str.lower, _is_a_frame, "HxW or expand")
_size = _checked(
    lambda text: (text.partition("=")[0], int(text.partition("=")[2])),
    lambda size: bool(size[0]) and size[1] > 0,
    "a size such as N=1024",
)
_pair = _checked(
    lambda text: tuple(text.lower().split("=")),
    lambda names: len(names) == 2 and all(names),
    "two backends' names, as in old=new",
)
_angle = _checked(
    lambda text: math.radians(float(text[:-3])) if text.endswith("deg") else float(text),
    math.isfinite,
    "an angle such as 0.6 or 35deg",
)
