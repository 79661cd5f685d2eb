"""The report's figures. A contender keeps its colour and marker in all of them."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import cycle
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullFormatter

from rotadj_harness._core.terminal import plain
from rotadj_harness._results.rows import COPY, BenchRow, Setting, grouped, label
from rotadj_harness._results.text import by_case

OURS = ("#0b62d6", "#0f9d8a", "#7b4fd0", "#2b9fd8", "#3d8b2f", "#283a86", "#c23f9c")
PEERS = ("#d9480f", "#b08900", "#8c564b", "#d6336c", "#7a7a2a", "#e8890c")
MARKERS, COPY_STYLE = "osD^vP*", {"color": "#333333", "marker": "|"}
ERROR_FLOOR = 1e-17  # Where an exact result is drawn on a logarithmic axis.
RATE = "million pixels per second"


class Plots:
    """The report's figures for benchmark rows, all of which must have a time."""

    def __init__(self, rows: Sequence[BenchRow]) -> None:
        self._rows, copies = rows, {label(row) for row in rows if row.backend == COPY}
        self._styles: dict[str, Any] = dict.fromkeys(copies, COPY_STYLE)
        others = (row for row in rows if row.backend != COPY)
        for is_peer, group in grouped(others, lambda row: row.is_yardstick).items():
            looks = zip(grouped(group, label), cycle(PEERS if is_peer else OURS), cycle(MARKERS))
            for n, (name, colour, marker) in enumerate(looks, start=1):
                self._styles[name] = {"color": colour, "marker": marker, "zorder": 3 + 1 / n}

    def speed(self) -> Figure:
        """Plot a line for each case, with each contender's speed and its 95% interval."""
        cases = by_case(self._rows)
        others = {case._replace(op="", method="", dtype="", shape="") for case in cases}
        figure = Figure((10, 1.6 + 0.3 * len(cases)), layout="constrained")
        axes = figure.subplots()
        for line, group in enumerate(cases.values()):
            for row in group:
                limits = [_rate(row, seconds) for seconds in (row.ci_high_s, row.ci_low_s)]
                style = self._styles[label(row)]
                axes.plot(limits, [line] * 2, color=style["color"], linewidth=1, alpha=0.6)
                axes.plot(_rate(row), line, markersize=12 if row.backend == COPY else 6, **style)
        names = [str(case) if len(others) > 1 else case.headline for case in cases]
        axes.set_yticks(range(len(cases)), list(map(_literal, names)), fontsize=9)
        axes.set_ylim(len(cases) - 0.5, -0.5)
        axes.set(xscale="log", xlabel=f"{RATE} (right is faster; the copy is the limit)")
        return self._finished(figure, self._rows)

    def accuracy(self) -> Figure | None:
        """Plot error against speed, for the largest case of each op, method and dtype."""
        rows = [row for row in self._rows if row.backend != COPY and row.error is not None]
        errors = {row: max(row.error or 0, ERROR_FLOOR) for row in rows}
        figure, panels = _panels(rows)
        for axes, kind, group in panels:
            case = max(by_case(group).values(), key=lambda case: case[0].setting.elements)
            for row in case:
                axes.plot(_rate(row), errors[row], **self._styles[label(row)])
            limits = min(errors.values()) / 3, max(errors.values()) * 3
            axes.set(xlabel=RATE, ylabel="error over max|x|", ylim=limits)
            axes.set_title(_literal(f"{kind} {case[0].shape}"), fontsize=9)
        return self._finished(figure, rows) if rows else None

    def scaling(self) -> Figure | None:
        """Plot speed against size, for the cases that were timed at several sizes."""

        def same_but_size(row: BenchRow) -> tuple[str, Setting]:
            return label(row), row.setting.rounded()._replace(shape="")

        lines = grouped(self._rows, same_but_size).values()
        figure, panels = _panels(rows := [row for line in lines if len(line) > 1 for row in line])
        for axes, kind, group in panels:
            for (name, _), line in grouped(group, same_but_size).items():
                points = sorted((row.setting.elements, _rate(row)) for row in line)
                axes.plot(*zip(*points, strict=True), **self._styles[name])
            axes.set(xlabel="pixels", ylabel=RATE)
            axes.set_title(_literal(kind), fontsize=9)
        return self._finished(figure, rows) if rows else None

    def _finished(self, figure: Figure, rows: Sequence[BenchRow]) -> Figure:
        for axes in figure.axes:
            axes.grid(color="#e6e6e6")
            axes.spines[["top", "right"]].set_visible(False)
            for axis in (axes.xaxis, axes.yaxis):
                if axis.get_scale() == "log":
                    low, high = axis.get_view_interval()
                    steps = (1, 2, 5) if high < 30 * low else (1,)
                    axis.set_major_locator(LogLocator(subs=steps, numticks=7))
                    axis.set_major_formatter(lambda value, _: f"{value:g}")
                    axis.set_minor_formatter(NullFormatter())
        names = list(grouped(rows, label))
        handles = [Line2D([], [], linestyle="", **self._styles[name]) for name in names]
        legend = list(map(_literal, names))
        figure.legend(handles, legend, loc="outside upper center", ncols=5, frameon=False)
        return figure


def _panels(rows: list[BenchRow]) -> tuple[Figure, list[tuple[Axes, str, list[BenchRow]]]]:
    """A figure with a panel for each op, method and dtype, and each panel's name and rows."""
    kinds = grouped(rows, lambda row: f"{row.op} {row.method} {row.dtype}")
    across, down = min(len(kinds), 3), math.ceil(len(kinds) / 3)
    figure = Figure((max(3.4 * across, 7), 0.7 + 2.7 * down), layout="constrained")
    add = partial(figure.add_subplot, down, across, xscale="log", yscale="log")
    return figure, [(add(n), *each) for n, each in enumerate(kinds.items(), start=1)]


def _rate(row: BenchRow, seconds: float | None = None) -> float:
    return row.setting.elements / (seconds or row.median_s or math.nan) / 1e6


def _literal(text: str) -> str:
    """Escape a label, since Matplotlib reads text between dollar signs as mathematics."""
    return plain(text)[:80].replace("$", r"\$")
