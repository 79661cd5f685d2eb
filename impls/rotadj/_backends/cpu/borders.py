"""The modes, as staged code. A kernel gets its mode as a *rule*, which is a place in `RULES`."""

from typing import NamedTuple

from rotadj._backends.cpu.control import loop
from rotadj._backends.cpu.memory import Buffer
from rotadj._backends.cpu.vectors import FLOAT64, INT32, INT64, Value, larger, smaller, where
from rotadj._model.methods import CROPPED, MODES

RULES = ("constant", CROPPED, *MODES[1:])
FILLS, CROPS, EDGE, REFLECT, SYMMETRIC, WRAP = range(len(RULES))
"""The number of each rule. Those after `CROPS` continue an image by its own pixels."""


def period_of(size: Value, rule: Value) -> Value:
    """After how many pixels an axis repeats, under a rule that mirrors or wraps."""
    return where(rule == WRAP, size, larger(2 * size - where(rule == REFLECT, 2, 0), 1))


def shown(places: Value, size: Value, rule: Value) -> Value:
    """The image's row that each of these rows of the continued image shows.

    It works in float64, since vectors of integers have no division.
    """
    at, last, period = (each.to(FLOAT64) for each in (places, size - 1, period_of(size, rule)))
    rest = at - ((at + 0.5) * (period.like(1) / period)).floor() * period
    rest = where(rest <= last, rest, where(rule == SYMMETRIC, period - 1, period) - rest)
    return where(rule == EDGE, smaller(larger(at, 0), last), rest).to(places.element)


class Columns(NamedTuple):
    """A table of the image's columns that a stretch of the continued image shows."""

    table: Buffer
    first: Value
    rule: Value

    def tabulate(self, count: Value, width: Value) -> None:
        with loop(0, count, self.table.width) as step:
            places = (self.first + step).to(INT32).counted(self.table.width)
            self.table.store([step], shown(places, width, self.rule))

    def at(self, column: Value) -> Value:
        return self.table[column - self.first].to(INT64)
