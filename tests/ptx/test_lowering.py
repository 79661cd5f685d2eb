"""The runtime's compiler does what Python does, or refuses."""

import ctypes
import itertools
import math

import numpy as np
import pytest

from rotadj_emulator._compiler import native
from rotadj_emulator._compiler.lowering import lower
from rotadj_emulator._runtime.lanes import lanes_in, select
from rotadj_emulator._runtime.pointers import symbol_of
from rotadj_emulator._runtime.rows import LANES, ROW32, ROW64

NUMBERS = {
    int: [-9, -8, -3, -1, 0, 1, 2, 7, 8, 70],
    float: [-2.5, -0.0, 0.0, 1.5, math.inf, math.nan],
}
TYPES = {int: ctypes.c_int64, float: ctypes.c_double}


def compiled(function):
    *parameters, result = (TYPES[each] for each in function.__annotations__.values())
    native.load(native.assemble(lower([function])))
    address = native.engine().get_function_address(symbol_of(function))
    return ctypes.CFUNCTYPE(result, *parameters)(address)


def a_choice_of_floats(n: int) -> float:
    return 1.5 if n else 2.5


def any_step(start: int, stop: int, step: int) -> int:
    total, n = 0, 99
    for n in range(start, stop, step or 1):
        total = total % 1000 * 3 + n
    return total * 100 + n


def division(a: int, b: int) -> int:
    return b and a // b * 1000 + a % b


def division_by_constants(a: int) -> int:
    return a // 8 * 10**6 + a % 8 * 10**4 + a // 3 * 100 + a % -3


def constant_tuples(n: int) -> int:
    total = (3, 5, 7)[n % 3]
    for each in (1, 2, 8):
        if each > n:
            break
        total = 10 * total + each
    return total


def a_named_expression(a: int, b: int) -> int:
    return 10 * rest if (rest := a - b) > 0 else rest


def generators(a: int, b: int) -> int:
    has_bit, are_below = any(a >> n & 1 for n in range(b)), all(n < a for n in range(b))
    return 4 * sum(n * a for n in range(b)) + 2 * has_bit + are_below


def long_shifts(a: int, b: int) -> int:
    return (a >> abs(b)) + (a << abs(b) & 0xFFFF)


def comparisons(a: float, b: float) -> int:
    return (a != b) + 2 * (a == b) + 4 * (not a) + 8 * (a < b) + 16 * (-3 < a <= b)


def extremes(a: float, b: float) -> float:
    return min(a, b, 1.0) + 4 * max(a, b)


def short_circuits(a: float, b: float) -> float:
    return (a and b) or 3.0


def mixed(a: int, b: float) -> float:
    return a * b + a


@pytest.mark.parametrize(
    "function",
    [
        *(a_choice_of_floats, any_step, division, division_by_constants, long_shifts),
        *(comparisons, extremes, short_circuits, mixed, constant_tuples, a_named_expression),
        generators,
    ],
)
def test_it_agrees_with_python(function):
    native_function, kinds = compiled(function), list(function.__annotations__.values())[:-1]
    cases = list(itertools.product(*map(NUMBERS.get, kinds)))
    got, want = ([each(*case) for case in cases] for each in (native_function, function))
    np.testing.assert_array_equal(got, want)


def rows(address: int, mask: int) -> int:
    row = ROW32.load(address) - LANES
    ROW32.blend(address, select(row < 0, -1, row % 4), mask)
    total = min(ROW64.cast(row))
    for lane in lanes_in(row == 0):
        total += 1000 * lane
    return total


def test_rows_are_lanes_side_by_side():
    x, mask = np.arange(32, dtype="i4")[::-1] - 1, 0x0FFFFF00
    row, place = x - np.arange(32), x.copy()
    assert compiled(rows)(place.ctypes.data, mask) == row.min() + 1000 * 15
    want = np.where(mask >> np.arange(32) & 1, np.where(row < 0, -1, row % 4), x)
    assert place.tolist() == want.tolist()


def two_types(n: int) -> float:
    return 1 if n else 2.5


def true_division(n: int) -> float:
    return n / 2


def remainder_of_a_float(x: float) -> float:
    return x % 2.0


def a_float_for_an_integer(x: float) -> int:
    return x


def the_truth_of_a_row(n: int) -> int:
    return 1 if ROW32.cast(n) else 0


def rows_of_two_widths(n: int) -> int:
    return min(ROW32.cast(n) + ROW64.cast(n))


def a_variable_for_a_constant(n: int) -> int:
    for n in (1, 2):
        lane = n
    return lane


def a_hidden_variable(n: int) -> int:
    return sum(n for n in range(3)) + n


def a_filter(n: int) -> int:
    return sum(each for each in range(3) if each != n)


def a_list(n: int) -> int:
    return sum([n, n])


@pytest.mark.parametrize(
    "function",
    [
        *(two_types, true_division, remainder_of_a_float, a_float_for_an_integer),
        *(the_truth_of_a_row, rows_of_two_widths, a_variable_for_a_constant, a_list),
        *(a_hidden_variable, a_filter),
    ],
)
def test_it_refuses_what_it_cannot_do_alike(function):
    with pytest.raises(SyntaxError, match="the runtime cannot use"):
        lower([function])
