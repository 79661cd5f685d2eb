"""Dask arrays. Every backend has the same graphs, so most tests use one that compiles nothing."""

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
from random_calls import MODES, drawn, error_of

from rotadj import (
    Rotation,
    ndimage,
    project,
    project_adjoint,
    rotate,
    rotate_adjoint,
    rotate_dangle,
)
from rotadj._frontends.lazy import tiles
from rotadj_harness._rotation.definition import Definition

MIB = 2**20


@pytest.fixture(autouse=True)
def in_this_thread():
    with dask.config.set({"scheduler": "synchronous", "array.chunk-size": "128MiB"}):
        yield


def never_computed(shape, chunks, dtype="float32"):
    def explode(block):
        raise AssertionError("computed")

    zeros = da.zeros(shape, chunks=chunks, dtype=dtype)
    return zeros.map_blocks(explode, meta=zeros._meta)


def chunk_bytes(array):
    return np.prod(array.chunksize) * array.itemsize


@pytest.mark.parametrize(
    ("shape", "chunks", "axes", "angles"),
    [
        ((7, 10, 12), (2, -1, -1), (-2, -1), ()),
        ((7, 10, 12), (3, 4, 5), (-2, -1), (7,)),
        ((10, 12), (5, 6), (0, 1), (4,)),
        ((10, 3, 12), (10, 2, 12), (2, 0), (5, 1)),
        ((3, 1, 10, 12), (2, 1, 10, 12), (2, 3), (1, 4)),
    ],
)
def test_lazy_results_equal_eager_ones(noise, shape, chunks, axes, angles):
    x, options = (
        noise(*shape, dtype="float32"),
        {"angle": noise(*angles), "axes": axes, "center": (4, 5.5), "backend": "reference"},
    )
    y = rotate(x, **options)
    pairs = [
        (rotate(da.from_array(x, chunks), **options), y),
        (rotate_dangle(da.from_array(x, chunks), **options), rotate_dangle(x, **options)),
        [rotate_adjoint(v, input_shape=shape, **options) for v in (da.from_array(y, 5), y)],
        [rotate_adjoint(v, **options) for v in (da.from_array(x, chunks), x)],
    ]
    for lazy, eager in pairs:
        assert isinstance(lazy, da.Array)
        assert (lazy.shape, lazy.dtype) == (eager.shape, eager.dtype)
        np.testing.assert_allclose(lazy.compute(), eager, atol=1e-5, strict=True)


def test_nothing_is_computed_and_blocks_stay_small():
    stack = never_computed((10**4, 2048, 2048), (40, -1, -1), "uint16")
    assert rotate(stack, da.zeros(10**4)).dtype == "float32"
    assert np.prod(rotate(stack[0], np.zeros(5000)).chunksize) <= 2**26
    with pytest.raises(ValueError, match="method must be"):
        rotate(stack, 1.0, method="best")
    with pytest.raises(TypeError, match="out cannot"):
        rotate(stack, 1.0, out=stack)
    with pytest.raises(TypeError, match="masked"):
        rotate(da.ma.masked_less(da.zeros((3, 3)), 0), 1.0)


@pytest.mark.parametrize(
    "seeds",
    [
        range(25),
        pytest.param(range(25, 60), marks=pytest.mark.slow),
        pytest.param(range(60, 1000), marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_random_tilings_agree_with_the_oracle(seeds):
    for seed in seeds:
        random, call = np.random.default_rng(seed), drawn(seed, longest=90)

        def tiled(x, random=random):
            return da.from_array(x, [int(random.integers(n // 4 + 1, n + 2)) for n in x.shape])

        with dask.config.set({"array.chunk-size": int(random.choice([3000, MIB]))}):
            assert error_of(*call, seed, tiled, "reference") < 1, (seed, call)


@pytest.mark.parametrize("mode", ["constant", "wrap"])
def test_scipys_modes_tile_by_tile(noise, monkeypatch, mode):
    monkeypatch.setattr("rotadj._frontends.lazy.tiles.SMALLEST_CUT", 0)
    monkeypatch.setattr("rotadj._frontends.lazy.tiles.LARGEST_TILE", 1000)
    x, options = noise(24, 30), {"order": 1, "mode": mode}
    y = ndimage.rotate(x, 25, cval=np.nan, reshape=False, **options)
    lazy = ndimage.rotate(da.from_array(x, 15), 25, cval=np.nan, reshape=False, **options)
    assert lazy.chunks == ((15, 9), (15, 15))
    np.testing.assert_allclose(lazy, y, atol=1e-12)
    back = [ndimage.rotate_adjoint(v, 25, x.shape, **options) for v in (da.from_array(x, 15), x)]
    np.testing.assert_allclose(*back, atol=1e-12)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("function", [rotate, rotate_adjoint])
def test_a_tile_reads_only_the_tiles_under_it(function, mode):
    read, side, crop = set(), 40, np.s_[45:55, 5:15]

    def noted(block, block_id=None):
        read.add(block_id)
        return block

    x = da.ones((6 * side, 6 * side), chunks=side).map_blocks(noted, meta=np.ones((0, 0)))
    function(x, 0.7, mode=mode, backend="reference")[crop].compute()

    # The other direction takes the crop's tile, widened by a few pixels, to what it may read.
    def touched(margin):
        tile = np.zeros(x.shape)
        tile[side - margin : 2 * side + margin, : side + margin] = 1
        other = rotate if function is rotate_adjoint else rotate_adjoint
        reached = other(tile, 0.7, mode=mode, backend="reference") != 0
        return set(map(tuple, (np.argwhere(reached) // side).tolist()))

    assert touched(0) <= read
    assert len(read) <= len(touched(4)) + 2 < 14


@pytest.mark.parametrize("chunks", [6000, pytest.param((600, -1), marks=pytest.mark.slow)])
def test_a_huge_image_keeps_small_chunks(chunks):
    x = never_computed((60_000, 60_000), chunks)
    for result in (rotate(x, 0.6), rotate_adjoint(x, 0.6, mode="reflect")):
        assert result.chunksize == (6000, 6000)
    line = rotate(x, 0.6, output_shape=(1, 60_000))
    assert line.chunksize == (1, 6000)
    assert chunk_bytes(rotate_adjoint(x[:9, :9], 0.6, input_shape=x.shape)) <= 128 * MIB
    assert chunk_bytes(project_adjoint(x[0], 0.6, input_shape=x.shape)) <= 128 * MIB


def test_joining_a_huge_image_is_announced():
    x = never_computed((16_000, 16_000), 8000)
    for options, words in (({"method": "fft"}, "'fft'"), ({"shift": da.ones(2)}, "is lazy")):
        with pytest.warns(da.PerformanceWarning, match=f"whole images of 0.95 GiB.*{words}"):
            assert rotate(x, 0.6, **options).numblocks == (1, 1)


def test_projections_aim_at_dasks_chunk_size():
    volume, angles = (2048, 2048, 2048), np.linspace(0, np.pi, 1800)[:, None]
    sinograms = project(never_computed(volume, (16, -1, -1)), angles)
    views = never_computed(sinograms.shape, (1, -1, -1))
    for result in (sinograms, project_adjoint(views, angles, input_shape=volume)):
        assert 64 * MIB <= chunk_bytes(result) <= 128 * MIB
        assert result.npartitions <= 256


@pytest.mark.parametrize("limit", [400, 3000])
@pytest.mark.parametrize("dtype", ["float64", "float16"])
def test_a_volume_is_projected_in_any_chunks(noise, limit, dtype):
    x, angles = noise(3, 16, 14, dtype=dtype), noise(5, 1)
    options = {"center": "fft", "shift": (0.3, 1.2), "backend": "reference"}
    y = project(x, angles, detectors=9, **options)
    back = project_adjoint(y, angles, input_shape=x.shape, **options)
    with dask.config.set({"array.chunk-size": limit}):
        lazy = project(
            da.from_array(x, (2, 9, 8)), da.from_array(angles, 2), detectors=9, **options
        )
        lazy_back = project_adjoint(
            da.from_array(y, (1, 3, 5)), angles, input_shape=x.shape, **options
        )
    for got, right in ((lazy, y), (lazy_back, back)):
        # Half precision is rounded once, and double precision has the accuracy of the manual.
        bound = np.spacing(abs(right).max()) if dtype == "float16" else 1e-11
        np.testing.assert_allclose(got.compute(), right, rtol=0, atol=bound, strict=True)


def test_an_xarray_stays_lazy(noise):
    frames = xr.DataArray(never_computed((3, 8, 8), 4), dims=["time", "y", "x"])
    angles = xr.DataArray(never_computed(3, 1), dims=["time"])
    results = (
        rotate(frames, angles),
        rotate_adjoint(frames.variable, 0.3),
        Rotation(frames.shape, 0.3)(frames),
        project(frames, 0.3),
        project_adjoint(frames[:, 0], 0.3, input_shape=frames.shape),
        ndimage.rotate(frames, 30, (1, 2)),
    )
    assert all(isinstance(result, da.Array) for result in results)
    x, out = noise(6, 8), np.empty((6, 8))
    lazy, right = xr.DataArray(x).chunk(4), rotate(x, 0.3)
    np.testing.assert_allclose(rotate(lazy, 0.3), right, atol=1e-13)
    np.testing.assert_array_equal(rotate(lazy, 0.3, out=out), right)


def pattern(rows, columns):
    """Values that differ from pixel to pixel, for any part of a huge image."""
    return ((rows[:, None] * 0.37) % 1).astype("float32") + ((columns * 0.61) % 1).astype("float32")


class Pattern:
    """The whole image, for the oracle, which reads only a few of its pixels."""

    def __getitem__(self, index):
        return pattern(*(each.ravel() for each in index))


@pytest.mark.parametrize(
    ("side", "tile"),
    [
        pytest.param(1500, 600, marks=pytest.mark.slow),
        pytest.param(20_000, 2000, marks=pytest.mark.exhaustive),
    ],
)
def test_workers_of_500_mb_turn_an_image(side, tile):
    from distributed import Client, LocalCluster

    line, oracle = da.arange(side, chunks=tile), Definition((side, side), (side, side), 0.6)
    x = da.blockwise(pattern, "ij", line, "i", line, "j", dtype="float32", align_arrays=False)
    forward, back = rotate(x, 0.6), rotate_adjoint(x, 0.6)
    # Across the tiles' corners, on the image's border, and far from its middle.
    corners = [(tile - 8, side // tile // 2 * tile - 8), (0, side // 2), (side - 16, side * 3 // 5)]
    windows = [np.s_[row : row + 16, column : column + 16] for row, column in corners]
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with (
        LocalCluster(n_workers=2, memory_limit="500MB", **options) as cluster,
        Client(cluster) as client,
    ):
        workers = set(client.nthreads())
        sums = [client.compute(each.sum(dtype=float)).result() for each in (forward, back)]
        dots = [client.compute((each * x).sum(dtype=float)).result() for each in (forward, back)]
        got = client.gather([client.compute([forward[w], back[w]]) for w in windows])
        assert set(client.nthreads()) == workers  # None was killed for its memory.

    # The pattern's mean is about 1, and the two frames overlap in an octagon.
    overlap = 2 / (1 + np.cos(0.6) + np.sin(0.6))
    assert sums == pytest.approx([0.99 * overlap * side**2] * 2, rel=2e-3)
    assert dots[0] == pytest.approx(dots[1], rel=1e-8)
    for corner, window, (turned, spread) in zip(corners, windows, got, strict=True):
        right = oracle.window(corner, (16, 16)).rotate(Pattern())
        np.testing.assert_allclose(turned, right, rtol=0, atol=4e-6)
        inverse = oracle._replace(angle=-0.6).window(corner, (16, 16))
        top, left = (inverse.positions().min(1) - 3).astype(int).clip(0, side - 32)
        readers = pattern(np.arange(top, top + 32), np.arange(left, left + 32))
        right = oracle.window((top, left), (32, 32)).rotate_adjoint(readers)[window]
        np.testing.assert_allclose(spread, right, rtol=0, atol=4e-6)
        assert turned.any() and spread.any()


@pytest.mark.parametrize("function", [rotate, rotate_adjoint])
def test_a_piece_keeps_no_whole_tile_in_memory(noise, monkeypatch, function):
    monkeypatch.setattr(tiles, "SMALLEST_CUT", 0)
    graph = dict(function(da.from_array(noise(60, 70), 20), 0.6).dask)
    pieces = dask.get(graph, [key for key in graph if key[0].startswith("piece")])
    assert pieces and all(piece.flags.owndata for piece in pieces)


@pytest.mark.parametrize("function", [rotate, rotate_adjoint])
def test_small_tiles_are_turned_in_groups(noise, monkeypatch, function):
    x, calls, turned = noise(60, 70), [], tiles.on_block
    monkeypatch.setattr(tiles, "on_block", lambda *a, **k: calls.append(1) or turned(*a, **k))
    lazy = function(da.from_array(x, 5), 0.6, mode="reflect")
    assert lazy.chunksize == (5, 5)
    np.testing.assert_allclose(lazy, function(x, 0.6, mode="reflect"), atol=1e-12)
    assert len(calls) == 4 * 5
