"""What a card does with a tensor map's box at the edges, with reductions, and with a discard."""

import numpy as np
import pytest
from whole_kernel import HAZARDS, MEMORY, run

from rotadj_emulator._device.memory import bytes_at
from rotadj_emulator._driver.tensor_maps import encoded
from rotadj_emulator._errors import KernelFault, Status

FLOAT32 = 7
START = """.shared .align 1024 .b32 tile[256]; .shared .b64 done; mov.u32 %r1, tile;
    mad.lo.u32 %r1, t, 4, %r1; st.shared.b32 [%r1], -1; setp.eq.u32 p, t, 0;
    @p mbarrier.init.shared.b64 [done], 1; fence.proxy.async; bar.sync 0;"""
LOAD = """@p mbarrier.arrive.expect_tx.shared.b64 _, [done], SIZE;
    @p cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes BOX;
    W: mbarrier.try_wait.parity.shared.b64 q, [done], 0; @!q bra W;
    ld.shared.b32 %r2, [%r1]; mad.wide.u32 at, t, 4, y; st.global.b32 [at], %r2;"""
STORE = """@p cp.async.bulk.tensor.2d.global.shared::cta.bulk_group BOX;
    cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"""


@pytest.fixture
def tensor():
    address = MEMORY.allocate(1024, "managed", 0)
    cells = bytes_at(address, 1024).view("u4").reshape(8, 32)
    cells.flat = range(256)
    yield cells
    MEMORY.free(address)


def copied(tensor, body, corner, box=(4, 1), columns=32, swizzle=0, fills_nan=0):
    """The tile after a load, and the kinds of the hazards."""
    shape = (columns, 8), [128], box, (1, 1)
    map = np.frombuffer(encoded(FLOAT32, tensor.ctypes.data, *shape, swizzle, fills_nan), "u1")
    place = "[x, {{{}, {}}}]".format(*corner)
    body = body.replace("BOX", f"[tile], {place}, [done]" if body is LOAD else f"{place}, [tile]")
    body = body.replace("SIZE", str(4 * box[0] * box[1]))
    _, tile, hazards = run(f"{START}\n{body}", map, np.zeros(256, "u4"), block=256)
    return tile.tolist(), [each.kind for each in hazards]


def test_a_narrow_row_has_the_pitch_of_its_swizzle(tensor):
    tile, kinds = copied(tensor, LOAD, (0, 0), (16, 8), swizzle=3)
    assert ([4 * tile.index(first) for first in tensor[:, 0]], kinds) == (
        [*range(0, 1024, 144)],
        [],
    )


def test_the_fill_of_nan(tensor):
    tile, kinds = copied(tensor, LOAD, (20, 0), columns=21, fills_nan=1)
    assert (tile[:4], kinds) == ([20, *[0x7FF77FF7] * 3], [])


@pytest.mark.parametrize(
    ("body", "corner", "kind"),
    [
        *((LOAD, (column, 0), "misaligned") for column in (-1, 1, 33)),
        *((STORE, corner, "out of bounds") for corner in ((-4, 0), (0, -3))),
    ],
    ids=lambda each: "load" if each is LOAD else "store" if each is STORE else str(each),
)
def test_an_illegal_corner(tensor, body, corner, kind):
    with pytest.raises(KernelFault) as fault:
        copied(tensor, body, corner)
    assert (fault.value.status, [e.kind for e in HAZARDS]) == (Status.ILLEGAL_INSTRUCTION, [kind])


@pytest.mark.parametrize(("columns", "kinds"), [(24, []), (21, ["out of bounds"])])
def test_a_store_writes_whole_chunks(tensor, columns, kinds):
    assert copied(tensor, STORE, (0, 0), (32, 1), columns)[1] == kinds
    assert np.flatnonzero(tensor == 2**32 - 1).tolist() == [*range(24)]


def test_a_discarded_line_loses_its_values():
    _, y, hazards = run("discard.global.L2 [y], 128;", *np.zeros((2, 64), "f4"), block=1)
    assert (np.isnan(y).tolist(), hazards) == ([True] * 32 + [False] * 32, [])


STAGE = """.shared .align 128 .b32 tile[32]; mov.u32 %r1, tile; mad.lo.u32 %r1, t, 4, %r1;
    mad.wide.u32 at, t, 4, x; ld.global.b32 %r2, [at]; st.shared.b32 [%r1], %r2;
    fence.proxy.async; bar.sync 0; setp.eq.u32 p, t, 0;"""
DRAIN = "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"
REDUCED = {
    "add": np.add,
    "min": np.fmin,
    "max": np.fmax,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "inc": lambda old, new: np.where(old >= new, 0, old + 1),
    "dec": lambda old, new: np.where((old == 0) | (old > new), new, old - 1),
}
IN_A_MAP = {"u32": 2, "s32": 3, "u64": 4, "s64": 5, "f16": 6, "f32": 7, "f64": 8}


@pytest.mark.parametrize("has_a_map", [False, True])
@pytest.mark.parametrize(
    "form",
    [
        *("add.u64", "add.f16", "add.f32", "add.f64", "min.s32", "min.u32", "min.f16"),
        *("max.s64", "max.f16", "and.u32", "or.u64", "xor.u32", "inc.u32", "dec.u32"),
    ],
)
def test_a_reduction_combines_each_element(tensor, form, has_a_map):
    name, type = form.split(".")
    dtype = np.dtype(f"{type[0].replace('s', 'i')}{int(type[1:]) // 8}")
    old, new = np.random.default_rng(0).integers(-4, 5, (2, 128 // dtype.itemsize)).astype(dtype)
    if dtype.kind == "f":
        old[0] = new[1] = np.nan
        old[2] = new[2] = np.finfo(dtype).smallest_subnormal
    target = tensor[0].view(dtype)
    target[:] = old
    shape = [old.size], [], [old.size], [1]
    map = np.frombuffer(encoded(IN_A_MAP[type], target.ctypes.data, *shape, 0, 0), "u1")
    copy = f".global.shared::cta.bulk_group.{form} [y], [tile], 128;"
    if has_a_map:
        copy = f".tensor.1d.global.shared::cta.{name}.bulk_group [y, {{0}}], [tile];"
    body = f"{STAGE} @p cp.reduce.async.bulk{copy} {DRAIN}"
    _, y, hazards = run(body, new, map if has_a_map else old)
    np.testing.assert_array_equal(target if has_a_map else y, REDUCED[name](old, new))
    assert not hazards
