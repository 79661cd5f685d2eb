"""The graph that turns images tile by tile.

Forward, pieces are cut from the input's tiles, pasted into a window, and rotated into one tile of
the output. The adjoint is the same graph backwards, with the pieces added into the input's tiles.
"""

import math
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise, product
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef

from rotadj._arrays.kinds import kind_of
from rotadj._backends.continuation import shown
from rotadj._frontends.lazy.work import Chunks, Work, cut, in_chunks, on_block, widened, within
from rotadj._model.job import ANGLE, CENTER, POSE_SIZE, SHIFT
from rotadj._model.methods import CROPPED
from rotadj._model.prefilters import reach_of
from rotadj._model.types import Array, SameKind, Shape, size_of
from rotadj._plan.layout import padded


class Piece(NamedTuple):
    """A part of an input tile, and its place in a window."""

    tile: tuple[int, int]
    in_tile: tuple[slice, slice]
    """The piece's rows and columns in its tile. A step of -1 mirrors it."""
    in_window: tuple[slice, slice]


class Footprint(NamedTuple):
    """A window on the continued input, which holds all that a tile of the output reads."""

    corner: Shape
    sides: Shape
    mode: str
    """How the window goes on where it ends at the image's border."""
    pieces: list[Piece]
    """The pieces to paste in. The rest is out of reach, and may hold anything finite."""


class _Run(NamedTuple):
    """Neighbouring rows of a window that show neighbouring rows of one tile."""

    tile: int
    in_tile: slice
    in_window: slice


class Tiling:
    """The tiles of an input that is continued in some mode, and read `reach` pixels around."""

    def __init__(self, chunks: tuple[Shape, ...], mode: str, reach: int) -> None:
        self._bounds = [np.cumsum((0, *each)) for each in chunks]
        self._mode, self._reach = mode, reach

    def under(self, pose: np.ndarray, corner: Shape, sides: Shape) -> Footprint:
        """An output tile's footprint. The pose's shift is between the frames' corners."""
        angle, center, shift = pose[ANGLE], pose[CENTER], pose[SHIFT]
        turn = np.array([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])
        halves = (np.array(sides) - 1) / 2
        middle = center + turn @ (corner + halves - shift - center)
        extents = abs(turn) @ halves + self._reach
        starts, lasts = map(math.floor, middle - extents), map(math.ceil, middle + extents)
        wanted = [range(start, last + 1) for start, last in zip(starts, lasts, strict=True)]
        spans = list(map(self._span, wanted, self._bounds))

        (cos, sin), (row, column), (tall, wide) = turn[0].tolist(), middle.tolist(), halves.tolist()

        def is_read(runs: tuple[_Run, ...]) -> bool:
            """Whether a piece, widened by the reach, meets the slanted tile."""
            (top, bottom), (left, right) = map(self._ends, runs, spans, wanted)
            down, across = (top + bottom) / 2 - row, (left + right) / 2 - column
            high, long = (bottom - top) / 2 + self._reach, (right - left) / 2 + self._reach
            is_level = abs(cos * down - sin * across) <= tall + abs(cos) * high + abs(sin) * long
            is_abreast = abs(sin * down + cos * across) <= wide + abs(sin) * high + abs(cos) * long
            return is_level and is_abreast

        pairs = filter(is_read, product(*map(self._runs, spans, self._bounds)))
        pieces = [Piece(*zip(*runs, strict=True)) for runs in pairs]
        mode = self._mode if spans != wanted or self._mode == CROPPED else "constant"
        return Footprint(tuple(s.start for s in spans), tuple(map(len, spans)), mode, pieces)

    def _span(self, wanted: range, bounds: np.ndarray) -> range:
        """The rows of the window. It stops at the border if the mode can go on from there."""
        side = int(bounds[-1])
        if self._mode in ("constant", CROPPED, "edge"):
            return range(min(max(wanted.start, 0), side - 1), max(min(wanted.stop, side), 1))
        return wanted if len(wanted) < side else range(side)

    def _ends(self, run: _Run, span: range, wanted: range) -> tuple[int, int]:
        """The first and the last row of the continued image that may show a run's pixels."""
        first, last = span[run.in_window.start], span[run.in_window.stop - 1]
        if self._mode in ("constant", CROPPED) or span == wanted:
            return first, last
        if self._mode != "edge":  # The window is the whole image, which repeats.
            return wanted[0], wanted[-1]
        first = min(first, wanted[0]) if first == span[0] else first
        return first, max(last, wanted[-1]) if last == span[-1] else last

    def _runs(self, span: range, bounds: np.ndarray) -> Iterator[_Run]:
        places = np.arange(span.start, span.stop)
        if span.start < 0 or span.stop > bounds[-1]:
            places = shown(places, int(bounds[-1]), self._mode)
        tiles, steps = np.searchsorted(bounds, places, "right") - 1, np.diff(places)
        is_break = (np.diff(tiles) != 0) | (abs(steps) != 1)
        is_break[1:] |= steps[1:] == -steps[:-1]  # A mirror turns the rows round.
        for start, stop in pairwise([0, *(np.flatnonzero(is_break) + 1).tolist(), len(span)]):
            first, last = (places[[start, stop - 1]] - bounds[tiles[start]]).tolist()
            step = 1 if first <= last else -1
            in_tile = slice(first, last + step if last + step >= 0 else None, step)
            yield _Run(int(tiles[start]), in_tile, slice(start, stop))


LARGEST_TILE = 2**24
"""The most bytes in a tile that one task turns. It holds five times as many."""

GROUP_BYTES, FEWEST_GROUPS = 2**21, 4
"""Small tiles are turned in groups of so many bytes, if that leaves so many along each axis."""

SMALLEST_CUT = 2**20
"""The fewest bytes in a block for which cutting out a piece is worth a task of its own."""

Place = tuple[slice, slice]
Part = tuple[Hashable, Place]
"""The key of a task, and a place in its result."""


class _Step(NamedTuple):
    """The work on one tile of the rotation's output, in one block of the batch."""

    block: Shape
    tile: Shape
    sides: Shape
    footprint: Footprint
    arguments: tuple[SameKind, ...]
    """Angle, centre, shift and fill, between the window and the tile."""


def rotated(work: Work, images: da.Array) -> da.Array:
    """The lazy rotation or adjoint of images, tile by tile."""
    call, is_adjoint = work.call, work.call.operation.is_adjoint
    images, dtype = (widened(images), work.partial_dtype) if is_adjoint else (images, call.dtype)
    reach = reach_of(call.method, call.working_dtype) + 1
    final = _tiles(work, images, work.sides, size_of(dtype), reach)
    depth = math.prod(images.chunksize[:-2])
    tiles = _worked(final, size_of(dtype), depth)
    if is_adjoint:  # A long strip of the output would have a huge window.
        squares = _tiles(work, images, images.shape[-2:], images.itemsize, reach)
        images = images.rechunk((*images.chunks[:-2], *_worked(squares, images.itemsize, depth)))
    largest = max(_bytes(each, size_of(dtype)) for each in (final, tiles))
    sizes = _bytes(images.chunks[-2:], images.itemsize), largest
    # Images share a window only if they share their pose.
    varies = padded(call.layout.poses, images.ndim - 2)
    own = zip(varies, work.batch_chunks(images, *sizes), strict=True)
    batch = tuple(cut(count, 1) if count > 1 else chunks for count, chunks in own)
    images = in_chunks(images, batch)

    inputs, outputs = (tiles, images.chunks[-2:]) if is_adjoint else (images.chunks[-2:], tiles)
    steps = _steps(work, batch, Tiling(inputs, call.mode, reach), outputs)
    chunks, meta = (*work.kept(batch), *tiles), images._meta.astype(dtype)
    name = "rotate-" + tokenize(images, work.request, work.pose, work.fill, work.summed, chunks)
    graph = _Graph(work, images, name)
    if is_adjoint:
        graph.add_adjoint(steps, chunks, meta)
    else:
        graph.add_forward(steps)
    wanted = *chunks[:-2], *final
    if math.prod(map(len, tiles)) < math.prod(map(len, final)):
        name, chunks = graph.add_parts(chunks, wanted), wanted
    layers = HighLevelGraph.from_collections(name, graph.tasks, [images])
    return da.Array(layers, name, chunks, meta=meta).rechunk(wanted, method="tasks")


def _worked(tiles: Chunks, itemsize: int, depth: int) -> Chunks:
    """The tiles that tasks turn, in blocks of `depth` images: small ones joined, large ones cut."""
    if (most := math.isqrt(GROUP_BYTES // (depth * _bytes(tiles, itemsize)))) > 1:
        counts = (max(min(most, len(sides) // FEWEST_GROUPS), 1) for sides in tiles)
        return tuple(
            tuple(sum(sides[k : k + count]) for k in range(0, len(sides), count))
            for sides, count in zip(tiles, counts, strict=True)
        )
    parts = math.ceil(math.sqrt(_bytes(tiles, itemsize) / LARGEST_TILE))
    return tuple(
        tuple(size for side in sides for size in cut(side, math.ceil(max(sides) / parts)))
        for sides in tiles
    )


def _bytes(tiles: Chunks, itemsize: int) -> int:
    return math.prod(map(max, tiles)) * itemsize


def _tiles(work: Work, images: da.Array, sides: Shape, itemsize: int, reach: int) -> Chunks:
    """Tiles for a frame: the source's own if they suit, or else squares of their size."""
    height, width = images.chunksize[-2:]
    most = max(work.limit, height * width * images.itemsize) // itemsize
    is_square = max(height, width) <= 2 * min(height, width) and min(height, width) >= reach
    if sides == images.shape[-2:] and is_square and height * width <= most:
        return images.chunks[-2:]
    pixels = min(height * width, most) if images.numblocks[-2:] != (1, 1) else most
    breadth = max(min(images.shape[-2:]), min(work.sides))
    return square_tiles(sides, max(pixels, reach**2), breadth)


def square_tiles(sides: Shape, pixels: int, breadth: int) -> Chunks:
    """Tiles of about so many pixels. They are square, or longer where no image is as broad."""
    side = max(math.isqrt(pixels), pixels // breadth, 1)
    return cut(sides[0], side), cut(sides[1], side)


def _steps(work: Work, batch: Chunks, tiling: Tiling, outputs: Chunks) -> Iterator[_Step]:
    shape, (center, shift) = work.call.layout.batch, work.between_corners()
    poses = np.empty((*padded(work.call.layout.poses, len(shape)), POSE_SIZE))
    poses[..., ANGLE], poses[..., CENTER], poses[..., SHIFT] = work.pose.angle, center, shift
    poses, known = np.broadcast_to(poses, (*shape, POSE_SIZE)), {}
    for block, start, sizes in _grid(batch):
        pose, fill = poses[start], work.fill
        if isinstance(fill, np.ndarray):
            own = zip(start, sizes, strict=True)
            fill = np.broadcast_to(fill, shape)[tuple(slice(at, at + size) for at, size in own)]
        for tile, corner, sides in _grid(outputs):
            if (key := (pose.tobytes(), tile)) not in known:
                known[key] = tiling.under(pose, corner, sides)
            window = known[key]
            frames = (window.corner, corner), (window.sides, sides)
            moved = within(pose[CENTER], pose[SHIFT], *frames)
            yield _Step(block, tile, sides, window, (float(pose[ANGLE]), *moved, fill))


def _grid(chunks: Chunks) -> Iterator[tuple[Shape, Shape, Shape]]:
    """Each block's index, first element and shape."""
    starts = [list(accumulate(each, initial=0))[:-1] for each in chunks]
    indices = product(*(range(len(each)) for each in chunks))
    return zip(indices, product(*starts), product(*chunks), strict=True)


class _Graph:
    """The tasks that make the array `name` from `images`."""

    def __init__(self, work: Work, images: da.Array, name: str) -> None:
        self.tasks: dict[Hashable, Task] = {}
        self._work, self._images, self._name = work, images, name
        self._is_cut = math.prod(images.chunksize) * images.itemsize >= SMALLEST_CUT

    def add_forward(self, steps: Iterator[_Step]) -> None:
        images = self._images
        for step in steps:
            block = self._source_block(step)
            batch = [chunks[n] for n, chunks in zip(block, images.chunks, strict=False)]
            pieces = step.footprint.pieces
            parts = [self._piece((images.name, *block, *p.tile), p.in_tile) for p in pieces]
            shape, places = (*batch, *step.footprint.sides), [p.in_window for p in pieces]
            paste, *keys = _pasting(images._meta, shape, places, parts, adds=False)
            self._add((self._name, *step.block, *step.tile), self._turn(step, paste), *keys)

    def add_adjoint(self, steps: Iterator[_Step], chunks: Chunks, meta: Array) -> None:
        terms: dict[Shape, list[tuple[Place, Part]]] = defaultdict(list)
        for step in filter(lambda step: step.footprint.pieces, steps):
            window = f"window-{self._name}", *step.block, *step.tile
            source = self._images.name, *self._source_block(step), *step.tile
            self._add(window, self._turn(step), source)
            for tile, in_tile, in_window in step.footprint.pieces:
                terms[*step.block, *tile].append((in_tile, self._piece(window, in_window)))
        for index, _, shape in _grid(chunks):
            places = [place for place, _ in terms[index]]
            parts = [part for _, part in terms[index]]
            self._add((self._name, *index), *_pasting(meta, shape, places, parts, adds=True))

    def add_parts(self, joined: Chunks, chunks: Chunks) -> str:
        """Cut joined tiles apart again, and name the result. `rechunk`'s tasks take longer."""
        name, bounds = f"{self._name}-parts", [list(accumulate(n, initial=0)) for n in joined[-2:]]
        for index, starts, shape in _grid(chunks):
            tile = [bisect(own, at) - 1 for own, at in zip(bounds, starts[-2:], strict=True)]
            top, left = (starts[k] - bounds[k][tile[k]] for k in (-2, -1))
            place = slice(top, top + shape[-2]), slice(left, left + shape[-1])
            self._add((name, *index), partial(_cut_out, place), (self._name, *index[:-2], *tile))
        return name

    def _add(self, key: Hashable, function: Callable[..., Array], *inputs: Hashable) -> None:
        self.tasks[key] = Task(key, function, *map(TaskRef, inputs))

    def _source_block(self, step: _Step) -> list[int]:
        """Along an axis that is broadcast, the source has only one block."""
        counts = self._images.numblocks
        return [min(n, count - 1) for n, count in zip(step.block, counts, strict=False)]

    def _turn(self, step: _Step, paste: object = None) -> partial[Array]:
        """The task that turns a pasted window into a tile, or else a tile back into its window."""
        request = self._work.request._replace(mode=step.footprint.mode)
        sides = step.sides if paste else step.footprint.sides
        turn = partial(on_block, request, self._work.summed, sides)
        return partial(_turned, turn, step.arguments, paste)

    def _piece(self, block: tuple[object, ...], place: Place) -> Part:
        """Cut a piece. As a task of its own, that spares another worker the whole block."""
        if not self._is_cut:
            return block, place
        key = f"piece-{self._name}", len(self.tasks)
        self._add(key, partial(_cut_out, place), block)
        return key, (slice(None), slice(None))


def _turned(turn: partial[Array], arguments: SameKind, paste: SameKind, *blocks: Array) -> Array:
    """Turn a block, or the window that blocks are pasted into. Nested tasks would cost more."""
    return turn(paste(*blocks) if paste else blocks[0], *arguments)


def _cut_out(place: Place, block: Array) -> Array:
    return block[..., place[0], place[1]].copy()  # A view would keep the whole block in memory.


def _pasting(
    like: Array, shape: Shape, places: Sequence[Place], parts: Sequence[Part], adds: bool
) -> tuple[Any, ...]:
    """The task that pastes or adds parts into their places in zeros."""
    moves = [(place, own) for place, (_, own) in zip(places, parts, strict=True)]
    return partial(_pasted, like, shape, moves, adds), *(key for key, _ in parts)


def _pasted(
    like: Array, shape: Shape, moves: Sequence[tuple[Place, Place]], adds: bool, *blocks: Array
) -> Array:
    whole = kind_of(like).xp.zeros(shape, like.dtype)
    for ((rows, columns), own), block in zip(moves, blocks, strict=True):
        part = block[..., own[0], own[1]]
        if adds:
            whole[..., rows, columns] += part
        else:
            whole[..., rows, columns] = part
    return whole
