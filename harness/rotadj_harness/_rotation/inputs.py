"""Where the laws look: at corners that every run visits, and then at drawn cases."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import cycle, islice
from typing import NamedTuple

from rotadj_harness._core.search import spread
from rotadj_harness._core.trial import Scope, Step
from rotadj_harness._rotation import oracle
from rotadj_harness._rotation.cases import ANGLES, PI, QUARTER_TURNS, TAPPED, Case, centers, middle
from rotadj_harness._rotation.problems import GuardedBackend

Sides = tuple[int, int]

SMALL_SIDES = [(1, 1), (1, 2), (2, 1), (2, 2), (1, 7), (6, 1), (3, 3), (3, 4), (5, 4), (4, 7)]
SMALL_SIDES += [(8, 8), (7, 9), (9, 16), (17, 15), (16, 16)]
TILE_SIDES = [(31, 33), (32, 32), (33, 6), (1, 130), (63, 65), (64, 64), (65, 31), (5, 127)]
TILE_SIDES += [(129, 3), (18, 128), (2, 257), (256, 4), (3, 513), (1025, 2)]
BLOB_SIDES = ((120, 120), (117, 124), (125, 119))
LONGEST_FFT_SIDE = 70  # The reference's dense transforms grow with the cube of the side.
QUICK_CASES, QUICK_PIXELS, WHOLE_PIXELS = 2, 2**14, 2**21


class Inputs(NamedTuple):
    """The cases that a law tries."""

    corners: Sequence[Case]
    """The fixed cases that every run visits, in order of size."""
    others: str = ""
    """The name of a strategy for further cases."""
    examples: int = 2
    """How many cases are drawn from `others`."""
    shifted: Sequence[Case] = ()
    """More corners, for a backend that accepts "shift"."""
    huge: Sequence[Case] = ()
    """More corners, for a run with --huge. Only a law that has some takes a large --shape."""
    resized: int = 4
    """How many of the corners are given each --shape. With 0, the law ignores that option."""
    blobs: "Inputs | None" = None
    """For a law that compares `fft` with the reference, the cases of an outside backend's `fft`.

    Its padding is its own affair, so it gets smooth images only.
    """
    any_slack: bool = False
    """Whether a case counts even if the working precision cannot place a sample within a pixel."""

    def cases(self, subject: GuardedBackend, step: Step, seed: int, scope: Scope) -> Iterator[Case]:
        """The cases of one step: the corners that suit its backend, and then drawn ones."""
        own, backend = self._for(step.method, subject.built_in)._within(scope), subject.backend
        takes_shifts, method = "shift" in backend.accepts, step.method or "bilinear"
        corners = enumerate([*own.corners, *(own.shifted if takes_shifts else ())])
        cases = [case.but(seed=(seed + n) % 2**16) for n, case in corners]
        if own.others:
            from rotadj_harness._rotation.strategies import drawn

            cases += drawn(own.others, own.examples, seed)
        for case in cases:
            case = case.but(method=method, dtype=step.dtype, precision=backend.precision)
            if not takes_shifts:
                case = case.but(shifts=(), output_sides=None)
            if self._suits(case):
                yield case

    def _for(self, method: str, is_built_in: bool) -> "Inputs":
        if method == "fft" and self.blobs and not is_built_in:
            return self.blobs
        # One fft serves all built-in backends, and their splines have the other methods' tiles.
        if method not in TAPPED and len(self.corners) > 30 and is_built_in:
            return self._replace(corners=self.corners[::3])
        return self

    def _within(self, scope: Scope) -> "Inputs":
        """Narrow or widen the cases as --shape, --quick and --huge ask."""
        if scope.shapes and self.resized:
            shapes = [s for s in scope.shapes if (math.prod(s) > WHOLE_PIXELS) == bool(self.huge)]
            movable = [case for case in self.corners if case.data != "blob"]
            some = spread(movable, 1 if scope.quick else self.resized)
            stacks = [(math.prod(shape[:-2]), shape[-2], shape[-1]) for shape in shapes]
            return Inputs([case.resized(stack) for stack in stacks for case in some])
        if scope.quick:
            small = [case for case in self.corners if case.size <= QUICK_PIXELS]
            return Inputs(spread(small, QUICK_CASES), shifted=self.shifted[:1])
        return self._replace(corners=[*self.corners, *(self.huge if scope.huge else ())])

    def _suits(self, case: Case) -> bool:
        """Whether the law can judge a case, and at a bearable cost."""
        longest = max(case.sides + case.output_shape[1:])
        if case.method == "fft" and case.data != "blob" and longest > LONGEST_FFT_SIDE:
            return not self.blobs and longest < 300
        return self.any_slack or bool(oracle.slack(case).max() < 0.25)


def poses(sides: Sides, count: int, start: int = 0) -> tuple[tuple[float, float, float], ...]:
    pairs = zip(cycle(ANGLES), cycle(centers(*sides)))
    return tuple((angle, *center) for angle, center in islice(pairs, start, start + count))


def _single(sides: Sides, angle: float, data: str = "noise", count: int = 1) -> Case:
    return Case((count, *sides), ((angle, *middle(*sides)),), data)


def _wide() -> Iterator[Case]:
    for n, sides in enumerate(SMALL_SIDES + TILE_SIDES):
        # The first angle keeps a thin image in view; the others go round all the corners.
        thin = max(sides) > 4 * min(sides)
        first = (0.9 / max(sides) + PI * (n % 2)) if thin else ANGLES[n % 7]
        yield Case((2, *sides), ((first, *middle(*sides)), *poses(sides, 1, 5 * n + 7)))
    for n, angle in enumerate(ANGLES):  # Alone, since a shortcut may need the whole batch to agree.
        sides = ((6, 6), (5, 8), (7, 7), (6, 5))[n % 4]
        center = centers(*sides)[n % 3 if n % 2 else n % 11]
        yield Case((1 + n % 2, *sides), ((angle, *center),), "impulses" if n % 5 == 4 else "noise")
    for sides in ((6, 6), (5, 8)):
        yield Case((9, *sides), tuple((PI / 2 * (n % 4), *centers(*sides)[n]) for n in range(9)))
    yield Case((3, 7, 6), tuple((0.6, *center) for center in centers(7, 6)[:3]))
    yield Case((3, 6, 7), tuple((angle, *middle(6, 7)) for angle in (0.6, 2.2, 0.6)))
    yield Case((3, 9, 8), ((0.01, -150.0, 90.0), (2.0, 500.0, -70.0), (-0.003, 4.0, 900.0)))
    yield Case((11, 2, 3), poses((2, 3), 1))
    yield Case((263, 3, 2), poses((3, 2), 5))
    yield _single((12, 11), -0.9, "smooth")
    yield Case((1, 259, 270), ((0.5, 120.3, 141.6),))
    yield _single((272, 256), -2.1, "smooth")


def _framed(shape: tuple[int, int, int], sides: Sides, angles: tuple, *shifts: tuple) -> Case:
    """A case whose output has other sides than its input.

    The two frames share their middle, as they do in `rotate`, and the `shifts` come on top.
    """
    down, across = (sides[0] - shape[1]) / 2, (sides[1] - shape[2]) / 2
    moved = tuple((down + row, across + column) for row, column in shifts or [(0, 0)])
    turns = tuple((angle, *middle(*shape[1:])) for angle in angles)
    return Case(shape, turns, shifts=moved, output_sides=sides)


def _on_grid() -> Iterator[Case]:
    """Cases of quarter turns in which every position falls on a pixel."""
    for n, sides in enumerate(((1, 1), (2, 2), (3, 3), (1, 4), (3, 5), (8, 8), (7, 10), (65, 131))):
        height, width = sides
        choices = [(float(height // 2), float(width // 2)), (height // 3 - 0.5, width // 2 - 0.5)]
        choices += [middle(*sides)] * ((height - width) % 2 == 0)
        yield Case((9, *sides), tuple((a, *c) for a, c in zip(QUARTER_TURNS, cycle(choices))))
        yield Case((2, *sides), ((QUARTER_TURNS[(n + 1) % 4], *choices[-1]),))
    yield Case((2, 4, 3), ((0.0, 0.3, 17.1), (PI, 1.5, 1.0)))


def _blobs() -> Iterator[Case]:
    for n, angle in enumerate((0.6, 0.0, PI / 2, -2.6, PI / 4, 1e-4, 1.9, -20.3, -1.2)):
        sides = BLOB_SIDES[n % 3]
        row, column = middle(*sides)
        yield Case((1 + n % 2, *sides), ((angle, row + n % 3 * 0.8, column - n % 4 * 0.5),), "blob")


_by_size = partial(sorted, key=lambda case: case.size)

SHIFTED = [
    _framed((2, 5, 7), (8, 4), (0.6, -2.6), (0.3, -1.2), (-2.0, 0.5)),  # --quick takes only this.
    _framed((3, 4, 3), (4, 3), (0.0,), (0.25, -0.5)),
    _framed((1, 1, 1), (4, 5), (2.2,)),
    _framed((2, 6, 7), (1, 1), (PI / 2, 0.008), (0.5, 1.0)),
    _framed((9, 30, 47), (55, 54), (0.7,)),
    _framed((1, 70, 9), (5, 140), (1.5,), (-1.3, 20.0)),
    _framed((1, 3, 270), (131, 6), (-1.6,), (60.2, 0.0)),
    _framed((2, 6, 5), (7, 7), (0.6, 0.6), (500.0, -2.0), (0.0, 0.0)),
]
SHIFTED_ON_GRID = [_framed((4, 4, 6), (8, 2), QUARTER_TURNS[:4], (1, 0), (0, -2))]
SHIFTED_ON_GRID += [_framed((1, 66, 131), (131, 66), (PI / 2,))]

_NARROW = [
    _single((1, 1), 0.6),
    Case((2, 4, 4), ((0.0, 1.5, 1.5), (PI / 2, 1.5, 1.5))),
    Case((3, 3, 4), poses((3, 4), 3)),
    _single((9, 12), 2.2, count=3),
    Case((5, 34, 33), poses((34, 33), 2, 3)),
]
_CROWDED = [  # Threads that split these by rows, or by columns, add to the same pixels at once.
    _single((9, 12), 2.2, count=3),
    _single((48, 48), 0.7),
    _single((24, 400), 0.1, count=2),
    Case((1, 2, 12_000), ((PI, 0.75, 5999.75),)),
    Case((1, 12_000, 2), ((PI, 5999.75, 0.75),)),
]
_FAR_REACHING = [  # In these, the rounding of a float32 position, or angle, shows.
    Case((2, 4, 5), ((1000.6, 1.7, 2.2), (1e-5, 1e5, -2e5))),
    Case((2, 6, 6), ((PI / 2, 2.5, 2.0), (PI / 6, 3.0, 3.0))),
    Case((4, 4, 5), poses((4, 5), 4, 23)),
    _single((4096, 3), 5e-4),
    _single((4, 4095), PI - 7e-4),
    Case((1, 150, 210), ((-2.3, 70.1, 99.9),)),
]
_LONG = [
    _single((2, 66_000), PI, "smooth"),
    _single((66_000, 2), 0.0, "smooth"),
    Case((65_600, 1, 2), ((0.3, 0.0, 0.5), (-0.4, 0.2, 0.1), (3.0, 0.1, 0.6))),
    _single((1030, 1025), 0.4),
]
_HALF_ON_GRID = Case((2, 4, 5), ((PI / 2, 1.5, 2.0), (PI, 1.25, 2.0)))  # On one axis, or on none.

WIDE = Inputs(_by_size(_wide()), "any", examples=8, shifted=SHIFTED)
MEDIUM = Inputs([*WIDE.corners[:-2:3], _single((67, 140), 0.5)], "any", 4, shifted=SHIFTED[:5])
NARROW = Inputs(_NARROW, "any", shifted=SHIFTED[:1])
CLEAR = NARROW._replace(others="clear")
FEW = NARROW._replace(corners=_NARROW[1:4:2], examples=1)
CONTENDED = NARROW._replace(corners=[*_NARROW, _single((300, 450), 0.7)])
CROWDED, LONG = Inputs(_CROWDED), Inputs(_LONG, resized=1)
ON_GRID = Inputs(_by_size(_on_grid()), "on grid", shifted=SHIFTED_ON_GRID)
ON_KINKS = Inputs(_by_size([*_on_grid(), _HALF_ON_GRID]), "on grid", shifted=SHIFTED_ON_GRID[:1])
FAR_REACHING = Inputs(_FAR_REACHING, "any", shifted=SHIFTED[4:])
SHIFTED_BLOB = _framed((1, 120, 120), (131, 116), (0.6,), (1.3, -2.0)).but(data="blob")
BLOBS = Inputs(_by_size(_blobs()), shifted=[SHIFTED_BLOB])
TWO_BLOBS = BLOBS._replace(corners=BLOBS.corners[:2])
# The sides are primes, so that each kind of tile has a part left over.
_image = partial(_single, angle=0.3, data="periodic")
_stack = partial(_single, (509, 521), -2.6, "periodic")
_HUGE = [_image((47_111, 46_997)), _stack(count=8389)]
LARGE = Inputs([_image((4157, 4231)), _stack(count=67)], huge=_HUGE, resized=1)
# A kernel may take its vector path only if the rows are whole vectors.
_PACKED = [_single((3, 3), 0.6), _single((4, 8), 2.2, count=2), _single((32, 64), -0.6)]
PACKED = Inputs(_PACKED, shifted=SHIFTED[:1])
SHARED = Inputs([_single((9, 12), 0.6, count=2), _single((200, 300), 2.2)])
REPEATED = Inputs([*FEW.corners, _single((260, 270), 0.6)], shifted=SHIFTED[:1])
# A small window, far from the middle of a long image and partly over its border.
_WINDOW = _framed((1, 11, 330), (6, 5), (0.031,), (-0.3, 148.2))
_OFF_TIES = [Case((2, 3, 4), ((0.61, 0.3, 4.2), (-2.6, 1.1, 1.7)))]
OFF_TIES = Inputs(_OFF_TIES, shifted=[_WINDOW, Case((2, 9, 37), ((2.21, 3.3, 17.9),))], resized=0)
# For `atomics`, a shape is (rounds, cells, additions).
_SUMS = [(1, 1, 1), (1, 3, 65), (1, 40, 130), *((3, cells, 2**14) for cells in (1, 5, 70_000))]
_SUMS += [(2, cells, 2**18) for cells in (1, 4)]
ADDITIONS = Inputs([Case(shape, ((0.0, 0.0, 0.0),)) for shape in _SUMS], resized=0)
