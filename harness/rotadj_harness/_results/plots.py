"""The report's figures. A contender keeps its colour and marker in all of them."""

import math
from collections.abc import Callable, Sequence
from typing import TypedDict

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from rotadj_harness._core.terminal import plain
from rotadj_harness._results.rows import COPY, BenchRow, Setting, grouped, label
from rotadj_harness._results.text import by_case

OURS = ("#0b62d6", "#0f9d8a", "#7b4fd0", "#2b9fd8", "#3d8b2f", "#283a86", "#c23f9c")
PEERS = ("#d9480f", "#b08900", "#8c564b", "#d6336c", "#7a7a2a", "#e8890c")
MARKERS = "osD^vP*"
ERROR_FLOOR = 1e-17  # Where an exact result is drawn on a logarithmic axis.
RATE = "million pixels per second"


class _Style(TypedDict, total=False):
    """How Matplotlib draws one contender."""

    color: str
    marker: str
    zorder: float


class Plots:
    """The report's figures for benchmark rows, all of which must have a time."""

    def __init__(self, rows: Sequence[BenchRow]) -> None:
        self._rows = rows
        self._styles: dict[str, _Style] = {}
        for is_peer, group in grouped(rows, lambda row: row.is_yardstick).items():
            colours = PEERS if is_peer else OURS
            for n, name in enumerate(grouped([row for row in group if row.backend != COPY], _name)):
                self._styles[name] = {
                    "color": colours[n % len(colours)],
                    "marker": MARKERS[n % len(MARKERS)],
                    "zorder": 3 + 1 / (n + 1),
                }
        self._styles |= {
            _name(row): {"color": "#333333", "marker": "|"} for row in rows if row.backend == COPY
        }

    def speed(self) -> Figure:
        """Plot a line for each case, with each contender's speed and its 95% interval."""
        cases = by_case(self._rows)
        others = {case._replace(op="", method="", dtype="", shape="") for case in cases}
        figure = Figure((10, 1.6 + 0.3 * len(cases)), layout="constrained")
        axes = figure.subplots()
        for line, group in enumerate(cases.values()):
            for row in group:
                limits = [_rate(row, seconds) for seconds in (row.ci_high_s, row.ci_low_s)]
                style = self._styles[_name(row)]
                axes.plot(limits, [line] * 2, color=style["color"], linewidth=1, alpha=0.6)
                axes.plot(_rate(row), line, markersize=12 if row.backend == COPY else 6, **style)
        names = [case.describe() if len(others) > 1 else case.headline for case in cases]
        axes.set_yticks(range(len(cases)), list(map(_literal, names)), fontsize=9)
        axes.set(
            xscale="log",
            xlabel=f"{RATE} (right is faster; the copy is the limit)",
            ylim=(len(cases) - 0.5, -0.5),
        )
        return self._finished(figure, self._rows)

    def accuracy(self) -> Figure | None:
        """Plot error against speed, for the largest case of each op, method and dtype."""
        rows = [row for row in self._rows if row.backend != COPY and row.error is not None]

        def draw(axes: Axes, group: list[BenchRow]) -> str:
            case = max(by_case(group).values(), key=lambda case: _pixels(case[0]))
            for row in case:
                axes.plot(_rate(row), max(row.error or 0, ERROR_FLOOR), **self._styles[_name(row)])
            errors = [max(row.error or 0, ERROR_FLOOR) for row in rows]
            axes.set(
                xlabel=RATE, ylabel="error over max|x|", ylim=(min(errors) / 3, max(errors) * 3)
            )
            return f" {case[0].shape}"

        return self._panels(rows, draw)

    def scaling(self) -> Figure | None:
        """Plot speed against size, for the cases that were timed at several sizes."""

        def same_but_size(row: BenchRow) -> tuple[str, Setting]:
            return _name(row), row.setting.rounded()._replace(shape="")

        def draw(axes: Axes, group: list[BenchRow]) -> str:
            for line in grouped(sorted(group, key=_pixels), same_but_size).values():
                axes.plot(
                    list(map(_pixels, line)), list(map(_rate, line)), **self._styles[_name(line[0])]
                )
            axes.set(xlabel="pixels", ylabel=RATE)
            return ""

        lines = grouped(self._rows, same_but_size).values()
        return self._panels([row for line in lines if len(line) > 1 for row in line], draw)

    def _panels(
        self, rows: list[BenchRow], draw: Callable[[Axes, list[BenchRow]], str]
    ) -> Figure | None:
        """A figure with a panel for each op, method and dtype. `draw` returns a title suffix."""
        kinds = grouped(rows, lambda row: f"{row.op} {row.method} {row.dtype}")
        if not kinds:
            return None
        across = min(len(kinds), 3)
        down = math.ceil(len(kinds) / across)
        figure = Figure((max(3.4 * across, 7), 0.7 + 2.7 * down), layout="constrained")
        for n, (kind, group) in enumerate(kinds.items(), start=1):
            axes = figure.add_subplot(down, across, n, xscale="log", yscale="log")
            axes.set_title(_literal(kind + draw(axes, group)), fontsize=9)
        return self._finished(figure, rows)

    def _finished(self, figure: Figure, rows: Sequence[BenchRow]) -> Figure:
        for axes in figure.axes:
            axes.grid(color="#e6e6e6")
            axes.spines[["top", "right"]].set_visible(False)
            for axis in (axes.xaxis, axes.yaxis):
                if axis.get_scale() == "log":
                    low, high = axis.get_view_interval()
                    axis.set_major_locator(
                        LogLocator(subs=(1, 2, 5) if high < 30 * low else (1,), numticks=7)
                    )
                    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
                    axis.set_minor_formatter(NullFormatter())
        names = list(grouped(rows, _name))
        handles = [Line2D([], [], linestyle="", **self._styles[name]) for name in names]
        figure.legend(
            handles, list(map(_literal, names)), loc="outside upper center", ncols=5, frameon=False
        )
        return figure


def _name(row: BenchRow) -> str:
    return label(row.backend, row.device)


def _pixels(row: BenchRow) -> int:
    return math.prod(map(int, row.shape.split("x")))


def _rate(row: BenchRow, seconds: float | None = None) -> float:
    return _pixels(row) / (seconds or row.median_s or math.nan) / 1e6


def _literal(text: str) -> str:
    """Escape a label, since Matplotlib reads text between dollar signs as mathematics."""
    return plain(text)[:80].replace("$", r"\$")
