"""Triton's own PTX on the virtual GPU."""

import runpy

import pytest
import torch
import triton
import triton.language as tl


@triton.jit
def matmul(a, b, c, size, transposed: tl.constexpr, block: tl.constexpr):
    rows, columns = (tl.program_id(0) * block + tl.arange(0, block))[:, None], tl.arange(0, block)
    own = tl.program_id(1) * block + columns[None, :]
    total = tl.zeros((block, block), c.dtype.element_ty)
    for start in range(0, size, block):
        across, down = start + columns[None, :], start + columns[:, None]
        left = tl.load(a + rows * size + across, (rows < size) & (across < size), other=0.0)
        place = own * size + down if transposed else down * size + own
        total = tl.dot(
            left,
            tl.load(b + place, (down < size) & (own < size), other=0.0),
            total,
            out_dtype=total.dtype,
        )
    tl.store(c + rows * size + own, total, (rows < size) & (own < size))


@pytest.mark.parametrize(
    ("dtype", "size", "transposed"),
    [
        (torch.float16, 80, False),
        (torch.bfloat16, 37, True),
        (torch.float32, 48, False),
        (torch.int8, 48, False),
        (torch.float8_e4m3fn, 48, True),
        (torch.float8_e5m2, 37, False),
    ],
)
def test_tensor_cores_multiply_whole_numbers_exactly(dtype, size, transposed):
    a, b = torch.randint(-8, 9, (2, size, size), generator=torch.Generator().manual_seed(0))
    c = torch.empty(
        size, size, device="cuda", dtype=torch.float32 if dtype.is_floating_point else torch.int32
    )
    grid = (triton.cdiv(size, 32),) * 2
    kernel = matmul[grid](a.to("cuda", dtype), b.to("cuda", dtype), c, size, transposed, 32)
    assert "mma.sync" in kernel.asm["ptx"]
    assert ("cp.async" in kernel.asm["ptx"]) == (size % 16 == 0)
    assert torch.equal(c.cpu(), (a @ (b.T if transposed else b)).to(c.dtype))


@triton.jit
def convert(x, y, block: tl.constexpr):
    index = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(y + index, tl.load(x + index).to(y.dtype.element_ty))


@pytest.mark.parametrize("wide", [torch.float32, torch.float16])
@pytest.mark.parametrize("narrow", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_float8_rounds_as_in_torch_and_saturates(wide, narrow):
    def converted(x, dtype):
        convert[(len(x) // 256,)](
            x.cuda(), y := torch.empty(len(x), dtype=dtype, device="cuda"), 256
        )
        return y.cpu().float()

    every, largest = torch.arange(256).byte().view(narrow), torch.finfo(narrow).max
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(converted(every, wide), every.float(), **exactly)
    halves = torch.arange(0, 2**16, 8).short().view(torch.float16).to(wide)
    expected = halves.float().clamp(-largest, largest).to(narrow).float()
    torch.testing.assert_close(converted(halves, narrow), expected, **exactly)


def test_tf32_drops_the_last_bits():
    a, c = torch.full((32, 32), 1 + 2.0**-12, device="cuda"), torch.empty(32, 32, device="cuda")
    matmul[1, 1](a, a, c, 32, False, 32)
    assert (c == 32).all()


@triton.jit
def add_up(x, total, size, scale, masks: tl.constexpr, block: tl.constexpr):
    index = tl.program_id(0) * block + tl.arange(0, block)
    values = tl.load(x + index, index < size, other=0) if masks else tl.load(x + index)
    tl.atomic_add(total, scale * tl.sum(values))


def test_autotune_runs_each_configuration_and_keeps_any(seen):
    configs = [triton.Config({"block": block}) for block in (64, 128)]
    tuned, chosen = triton.autotune(configs, ["size"], reset_to_zero=["total"])(add_up), set()
    for size in range(201, 208):
        x, total, before = torch.ones(size).cuda(), torch.zeros(1).cuda(), seen.launches
        tuned[lambda meta: (triton.cdiv(meta["size"], meta["block"]),)](x, total, size, 0.5, True)
        assert (total.item(), seen.launches - before) == (size / 2, 3)
        chosen.add(tuned.best_config.kwargs["block"])
    assert chosen == {64, 128}


def test_a_load_without_a_mask_is_held_to_its_view(seen):
    add_up[(1,)](torch.ones(99).cuda()[:50], torch.zeros(1).cuda(), 50, 1.0, False, 64)
    (hazard,) = seen.take()
    assert hazard.kind == "out of bounds"
    assert "test_triton.py line" in hazard.place
    assert "tl.load(x + index)" in hazard.place


def test_a_cpu_tensor_is_refused():
    with pytest.raises(ValueError, match=r"cpu tensor.*devices=\("):
        add_up[(1,)](torch.ones(9), torch.zeros(1).cuda(), 9, 1.0, True, 64)


@triton.jit
def normalise_in_place(x, size, block: tl.constexpr):
    index = tl.arange(0, block)
    row = tl.load(x + index, index < size, other=0)
    tl.store(x + index, row * tl.rsqrt(tl.sum(row * row)), index < size)


@pytest.mark.parametrize("size", [2, 43, 113])
def test_the_compiler_s_own_races_are_no_hazard(size):
    for seed in range(20):
        x = torch.randn(size, generator=torch.Generator().manual_seed(seed))
        normalise_in_place[(1,)](y := x.cuda(), size, triton.next_power_of_2(size))
        torch.testing.assert_close(y.cpu(), x / x.norm())


@triton.jit
def reverse(x, scratch, waits: tl.constexpr):
    index = tl.arange(0, 128)
    tl.store(scratch + index, tl.load(x + index))
    if waits:
        tl.debug_barrier()
    tl.store(x + index, tl.load(scratch + 127 - index))


@pytest.mark.parametrize("waits", [True, False])
def test_a_missing_barrier_between_a_store_and_a_load(seen, waits):
    reverse[(1,)](torch.arange(128.0).cuda(), torch.zeros(128).cuda(), waits)
    assert [hazard.kind for hazard in seen.take()] == ["race"] * (not waits)


@triton.jit
def choose(out, first, second, low, high):
    is_first = tl.program_id(0) == 0
    value = tl.load(first) if is_first else tl.load(second)
    tl.store(out + tl.program_id(0), value + tl.where(is_first, low, high))


def test_a_choice_between_arguments():
    out = torch.zeros(2).cuda()
    choose[(2,)](out, torch.tensor([50.0]).cuda(), torch.tensor([70.0]).cuda(), 5.0, 7.0)
    assert out.tolist() == [55, 77]


@triton.jit
def add_one(total, at):
    tl.atomic_add(total + at, 1.0)


@pytest.mark.parametrize(
    ("view", "at", "expected"),
    [(slice(3), 2, [0, 0, 4, 0]), (slice(1, 4), 0, [0, 4, 0, 0]), (slice(3), 3, None)],
)
def test_a_narrow_atomic_at_an_odd_end(seen, view, at, expected):
    """Its compare-and-swap takes the whole word, of which the array has only half."""
    whole = torch.zeros(4, dtype=torch.bfloat16, device="cuda")
    add_one[(4,)](whole[view], at)
    assert whole.tolist() == (expected or [0] * 4)
    assert {hazard.kind for hazard in seen.take()} == (set() if expected else {"out of bounds"})


@triton.jit
def take_ticket(counter, out, count: tl.constexpr):
    ticket = tl.load(counter)
    tl.store(counter, ticket + 1)
    tl.store(out + tl.arange(0, count), ticket)


@pytest.mark.parametrize("warps", [1, 2])
def test_only_one_warp_is_sure_to_load_before_it_stores(warps):
    counter, out = torch.zeros(1).int().cuda(), torch.empty(32 * warps).int().cuda()
    take_ticket[(1,)](counter, out, 32 * warps, num_warps=warps)
    assert (counter.item(), out.tolist()) == (1, [0] * 32 + [1] * 32 * (warps - 1))


@triton.jit
def rescale_rows(x, out, size, block: tl.constexpr):
    for start in range(0, size, block):
        index = start + tl.arange(0, block)
        row = tl.load(x + index, index < size, other=1.0)
        tl.store(out + index, tl.log(row / tl.max(row, 0)), index < size)


@pytest.mark.parametrize("size", [8, 24])
def test_in_place_in_a_loop(size):
    x = torch.arange(1.0, size + 1)
    rescale_rows[(1,)](y := x.cuda(), y, size, 8)
    rows = x.view(-1, 8)
    torch.testing.assert_close(y.cpu(), (rows / rows[:, -1:]).log().ravel())


def test_a_hazard_in_a_copy_of_a_file_names_the_copy(seen, tmp_path):
    text = "import triton, triton.language as tl\n@triton.jit\ndef k(x):\n    tl.store(x + 1, 0)\n"
    for file in (tmp_path / "first.py", tmp_path / "copy.py"):
        file.write_text(text)
        runpy.run_path(str(file))["k"][(1,)](torch.zeros(1).cuda())
        assert [each.file for each in seen.take()] == [str(file)]


@pytest.mark.slow
def test_the_machine_code_can_be_read():
    compiled = add_up[(1,)](torch.ones(64).cuda(), torch.zeros(1).cuda(), 64, 1.0, False, 64)
    assert "LDG" in compiled.asm["sass"]


def test_triton_s_cache_key_follows_its_installed_files(tmp_path, monkeypatch):
    key = triton.runtime.cache.triton_key.__wrapped__
    monkeypatch.setattr(triton, "__file__", str(tmp_path / "__init__.py"))
    keys = []
    for size, name in enumerate(["language/core.py", "_C/libtriton.so"] * 2):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("x" * size)
        keys += [key(), key()]
    assert keys[::2] == keys[1::2]
    assert len(set(keys)) == 4
