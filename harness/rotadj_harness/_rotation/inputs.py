"""Where the laws look: corners that every run visits, and Hypothesis strategies for the rest."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle, islice
from typing import NamedTuple

import hypothesis
import numpy as np
from hypothesis import strategies as st

from rotadj.extend import SNAP
from rotadj_harness._core.search import spread
from rotadj_harness._core.trial import Scope, Step
from rotadj_harness._rotation import oracle
from rotadj_harness._rotation.cases import TAPPED, Case, Pose
from rotadj_harness._rotation.problems import GuardedBackend

Shift = tuple[float, float]

PI = math.pi
QUARTER_TURNS = (0.0, PI / 2, PI, -PI / 2, 3 * PI / 2, 2 * PI, -PI, 5 * PI / 2, -7 * PI / 2)
ANGLES = (
    *(0.6, -0.6, 2.2, -2.6, 4.0, 5.5, -4.4),  # Every quadrant, from both sides.
    *(0.0, PI / 2, PI, -PI / 2, 3 * PI / 2, 2 * PI),
    *(1e-12, -1e-7, 2e-5, -4e-4, 0.008),
    *(PI / 2 + 1e-7, PI / 2 - 6e-4, PI + 5e-3, math.nextafter(PI, 4), -PI / 2 - 3e-5),
    *(PI / 4, -3 * PI / 4, PI / 6, PI / 3, math.atan2(3, 4)),  # Rich in exact ties.
    *(7.1, -20.3, 400.6, 200 * PI),
)
SMALL_SIDES = (
    *((1, 1), (1, 2), (2, 1), (2, 2), (1, 7), (6, 1), (3, 3), (3, 4), (5, 4), (4, 7)),
    *((8, 8), (7, 9), (9, 16), (17, 15), (16, 16)),
)
TILE_SIDES = (
    *((31, 33), (32, 32), (33, 6), (1, 130), (63, 65), (64, 64), (65, 31), (5, 127)),
    *((129, 3), (18, 128), (2, 257), (256, 4), (3, 513), (1025, 2)),
)
BLOB_SIDES = ((120, 120), (117, 124), (125, 119))
LONGEST_SIDE = 72
LONGEST_FFT_SIDE = 70  # The reference's dense transforms grow with the cube of the side.
QUICK_CASES, QUICK_PIXELS, WHOLE_PIXELS = 2, 2**14, 2**21


class Inputs(NamedTuple):
    """The cases that a law tries."""

    corners: Sequence[Case]
    """The fixed cases that every run visits, in order of size."""
    others: Callable[[int], st.SearchStrategy[Case]] | None = None
    """Makes a Hypothesis strategy for further cases, given the longest side."""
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
        takes_shifts = "shift" in backend.accepts

        def fitted(case: Case) -> list[Case]:
            method = step.method or "bilinear"
            case = case.but(method=method, dtype=step.dtype, precision=backend.precision)
            case = case if takes_shifts else case.but(shifts=(), output_sides=None)
            return [case] * self._suits(case)

        for n, case in enumerate([*own.corners, *(own.shifted if takes_shifts else ())]):
            yield from fitted(case.but(seed=(seed + n) % 2**16))
        for case in _drawn(own.others(LONGEST_SIDE), own.examples, seed) if own.others else ():
            yield from fitted(case)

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


def _drawn(strategy: st.SearchStrategy[Case], count: int, seed: int) -> list[Case]:
    """Cases that Hypothesis draws. The search shrinks them itself, as it does the corners."""
    settings = hypothesis.settings(
        max_examples=count + 1,  # The first example is always the simplest one.
        phases=[hypothesis.Phase.generate],
        database=None,
        deadline=None,
        derandomize=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    found: list[Case] = []
    hypothesis.seed(seed)(settings(hypothesis.given(strategy)(lambda case: found.append(case))))()
    return found


def middle(height: int, width: int) -> tuple[float, float]:
    return (height - 1) / 2, (width - 1) / 2


def centers(height: int, width: int) -> list[tuple[float, float]]:
    """Centres to try for an image: on and between pixels, at its corners, and outside it.

    Their count shares no factor with that of `ANGLES`, so cycling through both mixes them.
    """
    return [
        middle(height, width),
        (0.37 * height, 0.58 * width - 0.3),
        (float(height // 2), float(width // 2)),
        (height // 2 - 0.5, float(width // 3)),
        middle(height, width),
        (-1.7, 0.4 * width),
        (height // 3 + 0.5, width // 2 + 0.5),
        (0.0, 0.0),
        (0.8 * height, width + 1.25),
        (height - 1.0, width - 1.0),
        (0.45 * height + 0.1, 0.5 * width),
    ]


def poses(sides: tuple[int, int], count: int, start: int = 0) -> tuple[Pose, ...]:
    pairs = zip(cycle(ANGLES), cycle(centers(*sides)))
    return tuple((angle, *center) for angle, center in islice(pairs, start, start + count))


def _single(sides: tuple[int, int], angle: float, data: str = "noise", count: int = 1) -> Case:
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


def _narrow() -> Iterator[Case]:
    yield _single((1, 1), 0.6)
    yield Case((3, 3, 4), poses((3, 4), 3))
    yield Case((2, 4, 4), ((0.0, 1.5, 1.5), (PI / 2, 1.5, 1.5)))
    yield _single((9, 12), 2.2, count=3)
    yield Case((5, 34, 33), poses((34, 33), 2, 3))


def _framed(
    shape: tuple[int, int, int], sides: tuple[int, int], angles: Sequence[float], *shifts: Shift
) -> Case:
    """A case whose output has other sides than its input.

    The two frames share their middle, as they do in `rotate`, and the `shifts` come on top.
    """
    down, across = (sides[0] - shape[1]) / 2, (sides[1] - shape[2]) / 2
    moved = tuple((down + row, across + column) for row, column in shifts or [(0, 0)])
    turns = tuple((angle, *middle(*shape[1:])) for angle in angles)
    return Case(shape, turns, shifts=moved, output_sides=sides)


def _shifted() -> Iterator[Case]:
    """Cases with shifts and output sides. A quick run takes only the first, which has both."""
    yield _framed((2, 5, 7), (8, 4), (0.6, -2.6), (0.3, -1.2), (-2.0, 0.5))
    yield _framed((3, 4, 3), (4, 3), (0.0,), (0.25, -0.5))
    yield _framed((1, 1, 1), (4, 5), (2.2,))
    yield _framed((2, 6, 7), (1, 1), (PI / 2, 0.008), (0.5, 1.0))
    yield _framed((9, 30, 47), (55, 54), (0.7,))
    yield _framed((1, 70, 9), (5, 140), (1.5,), (-1.3, 20.0))
    yield _framed((1, 3, 270), (131, 6), (-1.6,), (60.2, 0.0))
    yield _framed((2, 6, 5), (7, 7), (0.6, 0.6), (500.0, -2.0), (0.0, 0.0))


def _on_grid() -> Iterator[Case]:
    """Cases of quarter turns in which every position falls on a pixel."""
    for n, sides in enumerate(((1, 1), (2, 2), (3, 3), (1, 4), (3, 5), (8, 8), (7, 10), (65, 131))):
        height, width = sides
        choices = [(float(height // 2), float(width // 2)), (height // 3 - 0.5, width // 2 - 0.5)]
        choices += [middle(*sides)] * ((height - width) % 2 == 0)
        yield Case((9, *sides), tuple((a, *c) for a, c in zip(QUARTER_TURNS, cycle(choices))))
        yield Case((2, *sides), ((QUARTER_TURNS[(n + 1) % 4], *choices[-1]),))
    yield Case((2, 4, 3), ((0.0, 0.3, 17.1), (PI, 1.5, 1.0)))


def _on_kinks() -> Iterator[Case]:
    yield from _on_grid()
    yield Case((2, 4, 5), ((PI / 2, 1.5, 2.0), (PI, 1.25, 2.0)))  # On one axis only, or on none.


def _far_reaching() -> Iterator[Case]:
    """Cases in which the rounding of a float32 position, or angle, shows."""
    yield Case((2, 4, 5), ((1000.6, 1.7, 2.2), (1e-5, 1e5, -2e5)))
    yield Case((4, 4, 5), poses((4, 5), 4, 23))
    yield Case((2, 6, 6), ((PI / 2, 2.5, 2.0), (PI / 6, 3.0, 3.0)))
    yield _single((4096, 3), 5e-4)
    yield _single((4, 4095), PI - 7e-4)
    yield Case((1, 150, 210), ((-2.3, 70.1, 99.9),))


def _blobs() -> Iterator[Case]:
    for n, angle in enumerate((0.6, 0.0, PI / 2, -2.6, PI / 4, 1e-4, 1.9, -20.3, -1.2)):
        sides = BLOB_SIDES[n % 3]
        row, column = middle(*sides)
        yield Case((1 + n % 2, *sides), ((angle, row + n % 3 * 0.8, column - n % 4 * 0.5),), "blob")


@st.composite
def cases(draw: st.DrawFn, longest: int) -> Case:
    side = st.integers(1, min(12, longest)) | st.integers(1, longest)
    height, width, count = draw(side), draw(side), draw(st.integers(1, 3))
    angle = st.floats(-7, 7) | st.sampled_from(ANGLES) | st.floats(-100, 100)
    anywhere = st.tuples(st.floats(-2, height + 1), st.floats(-2, width + 1))
    center = st.sampled_from(centers(height, width)) | anywhere
    drawn = tuple((draw(angle), *draw(center)) for _ in range(draw(st.sampled_from([count, 1]))))
    data = draw(st.sampled_from(["noise", "impulses", "smooth"]))
    case = Case((count, height, width), drawn, data, draw(st.integers(0, 2**16)))
    if not draw(st.booleans()):
        return case
    sides = draw(st.none() | st.tuples(side, side))
    offsets = np.subtract(sides or case.sides, case.sides) / 2
    steps = st.floats(-8, 8) | st.integers(-8, 8).map(lambda n: n / 2)
    shifts = tuple(tuple(offset + draw(steps) for offset in offsets.tolist()) for _ in drawn)
    return case.but(shifts=shifts, output_sides=sides)


@st.composite
def grid_cases(draw: st.DrawFn, longest: int) -> Case:
    height, width = draw(st.integers(1, longest)), draw(st.integers(1, longest))
    half = draw(st.sampled_from([0.0, 0.5]))
    row, column = draw(st.integers(-1, height)), draw(st.integers(-1, width))
    pose = draw(st.sampled_from(QUARTER_TURNS)), row + half, column + half
    case = Case((1, height, width), (pose,), seed=draw(st.integers(0, 2**16)))
    if not draw(st.booleans()):
        return case
    shift, side = st.integers(-9, 9).map(float), st.integers(1, longest)
    return case.but(shifts=((draw(shift), draw(shift)),), output_sides=(draw(side), draw(side)))


def has_clear_taps(case: Case) -> bool:
    """Whether each position is exact or off the pixels, so that rounding decides no tap."""
    for pose, shift in zip(np.array(case.poses), case.all_shifts, strict=True):
        at, turns = oracle.positions(pose, shift, case), pose[0] / (PI / 2)
        exact = turns.is_integer() and not np.fmod([*pose[1:], *shift], 0.25).any()
        if not exact and abs(at - np.rint(at)).min() <= SNAP:
            return False
    return True


def _by_size(corners: Iterator[Case]) -> list[Case]:
    return sorted(corners, key=lambda case: case.size)


SHIFTED = list(_shifted())
SHIFTED_ON_GRID = [
    _framed((4, 4, 6), (8, 2), QUARTER_TURNS[:4], (1, 0), (0, -2)),
    _framed((1, 66, 131), (131, 66), (PI / 2,)),
]

WIDE = Inputs(_by_size(_wide()), cases, examples=8, shifted=SHIFTED)
MEDIUM = Inputs(
    [*WIDE.corners[:-2:3], _single((67, 140), 0.5)], cases, examples=4, shifted=SHIFTED[:5]
)
NARROW = Inputs(_by_size(_narrow()), cases, shifted=SHIFTED[:1])
CLEAR = NARROW._replace(others=lambda longest: cases(longest).filter(has_clear_taps))
FEW = Inputs(NARROW.corners[1:4:2], cases, examples=1, shifted=SHIFTED[:1])
CONTENDED = NARROW._replace(corners=[*NARROW.corners, _single((300, 450), 0.7)])
CROWDED = Inputs(
    # Threads that split these by rows, or by columns, add to the same pixels at the same time.
    [
        _single((9, 12), 2.2, count=3),
        _single((48, 48), 0.7),
        _single((24, 400), 0.1, count=2),
        Case((1, 2, 12_000), ((PI, 0.75, 5999.75),)),
        Case((1, 12_000, 2), ((PI, 5999.75, 0.75),)),
    ]
)
ON_GRID = Inputs(_by_size(_on_grid()), grid_cases, shifted=SHIFTED_ON_GRID)
ON_KINKS = Inputs(_by_size(_on_kinks()), grid_cases, shifted=SHIFTED_ON_GRID[:1])
FAR_REACHING = Inputs(_by_size(_far_reaching()), cases, shifted=SHIFTED[4:])
SHIFTED_BLOB = _framed((1, 120, 120), (131, 116), (0.6,), (1.3, -2.0)).but(data="blob")
BLOBS = Inputs(_by_size(_blobs()), shifted=[SHIFTED_BLOB])
TWO_BLOBS = BLOBS._replace(corners=BLOBS.corners[:2])
LONG = Inputs(
    [
        _single((2, 66_000), PI, "smooth"),
        _single((66_000, 2), 0.0, "smooth"),
        Case((65_600, 1, 2), ((0.3, 0.0, 0.5), (-0.4, 0.2, 0.1), (3.0, 0.1, 0.6))),
        _single((1030, 1025), 0.4),
    ],
    resized=1,
)
LARGE = Inputs(
    # The sides are primes, so that each kind of tile has a part left over.
    [_single((4157, 4231), 0.3, "periodic"), _single((509, 521), -2.6, "periodic", count=67)],
    huge=[
        _single((47_111, 46_997), 0.3, "periodic"),
        _single((509, 521), -2.6, "periodic", count=8389),
    ],
    resized=1,
)
PACKED = Inputs(
    # A kernel may take its vector path only if the rows are whole vectors.
    [_single((3, 3), 0.6), _single((4, 8), 2.2, count=2), _single((32, 64), -0.6)],
    shifted=SHIFTED[:1],
)
SHARED = Inputs([_single((9, 12), 0.6, count=2), _single((200, 300), 2.2)])
REPEATED = Inputs([*FEW.corners, _single((260, 270), 0.6)], shifted=SHIFTED[:1])
OFF_TIES = Inputs(
    [Case((2, 3, 4), ((0.61, 0.3, 4.2), (-2.6, 1.1, 1.7)))],
    shifted=[
        # A small window, far from the middle of a long image and partly over its border.
        _framed((1, 11, 330), (6, 5), (0.031,), (-0.3, 148.2)),
        Case((2, 9, 37), ((2.21, 3.3, 17.9),)),
    ],
    resized=0,
)
ADDITIONS = Inputs(
    # For `atomics`, a shape is (rounds, cells, additions).
    [Case(shape, ((0.0, 0.0, 0.0),)) for shape in ((1, 1, 1), (1, 3, 65), (1, 40, 130))]
    + [Case((3, cells, 256 * 64), ((0.0, 0.0, 0.0),)) for cells in (1, 5, 70_000)]
    + [Case((2, cells, 2**18), ((0.0, 0.0, 0.0),)) for cells in (1, 4)],
    resized=0,
)
