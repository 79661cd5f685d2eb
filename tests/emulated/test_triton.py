"""Triton's own PTX on the virtual GPU."""

import pytest
import torch
import triton
import triton.language as tl


@triton.jit
def matmul(a, b, c, size, transposed: tl.constexpr, block: tl.constexpr):
    rows, columns = (tl.program_id(0) * block + tl.arange(0, block))[:, None], tl.arange(0, block)
    own = tl.program_id(1) * block + columns[None, :]
    total = tl.zeros((block, block), tl.float32)
    for start in range(0, size, block):
        across, down = start + columns[None, :], start + columns[:, None]
        left = tl.load(a + rows * size + across, (rows < size) & (across < size), other=0)
        place = own * size + down if transposed else down * size + own
        total = tl.dot(left, tl.load(b + place, (down < size) & (own < size), other=0), total)
    tl.store(c + rows * size + own, total, (rows < size) & (own < size))


@pytest.mark.parametrize(
    ("dtype", "size", "transposed"),
    [(torch.float16, 80, False), (torch.bfloat16, 37, True), (torch.float32, 48, False)],
)
def test_tensor_cores_multiply_whole_numbers_exactly(dtype, size, transposed):
    a, b = torch.randint(-8, 9, (2, size, size), generator=torch.Generator().manual_seed(0))
    c = torch.empty(size, size, device="cuda")
    grid = (triton.cdiv(size, 32),) * 2
    kernel = matmul[grid](a.to("cuda", dtype), b.to("cuda", dtype), c, size, transposed, 32)
    assert "mma.sync" in kernel.asm["ptx"]
    assert ("cp.async" in kernel.asm["ptx"]) == (size % 16 == 0)
    assert torch.equal(c.cpu(), (a @ (b.T if transposed else b)).float())


def test_tf32_drops_the_last_bits():
    a, c = torch.full((32, 32), 1 + 2.0**-12, device="cuda"), torch.empty(32, 32, device="cuda")
    matmul[1, 1](a, a, c, 32, False, 32)
    assert (c == 32).all()


@triton.jit
def add_up(x, total, size, scale, masks: tl.constexpr, block: tl.constexpr):
    index = tl.program_id(0) * block + tl.arange(0, block)
    values = tl.load(x + index, index < size, other=0) if masks else tl.load(x + index)
    tl.atomic_add(total, scale * tl.sum(values))


def test_autotune_runs_each_configuration_and_keeps_any(gpu):
    configs = [triton.Config({"block": block}) for block in (64, 128)]
    tuned, chosen = triton.autotune(configs, ["size"], reset_to_zero=["total"])(add_up), set()
    for size in range(201, 208):
        x, total, before = torch.ones(size).cuda(), torch.zeros(1).cuda(), gpu.launches
        tuned[lambda meta: (triton.cdiv(meta["size"], meta["block"]),)](x, total, size, 0.5, True)
        assert (total.item(), gpu.launches - before) == (size / 2, 3)
        chosen.add(tuned.best_config.kwargs["block"])
    assert chosen == {64, 128}


def test_a_load_without_a_mask_is_held_to_its_view(gpu):
    add_up[(1,)](torch.ones(99).cuda()[:50], torch.zeros(1).cuda(), 50, 1.0, False, 64)
    (hazard,) = gpu.take_findings()
    assert hazard.kind == "out of bounds"
    assert "test_triton.py line" in hazard.place
    assert "tl.load(x + index)" in hazard.place


def test_a_cpu_tensor_is_refused():
    with pytest.raises(ValueError, match="cpu tensor"):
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
def test_a_missing_barrier_between_a_store_and_a_load(gpu, waits):
    reverse[(1,)](torch.arange(128.0).cuda(), torch.zeros(128).cuda(), waits)
    assert [hazard.kind for hazard in gpu.take_findings()] == ["race"] * (not waits)
