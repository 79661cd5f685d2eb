"""A bilinear kernel in Triton: rotadj check examples/triton_kernel.py"""

import triton
import triton.language as tl

import rotadj

BLOCK = 512


@triton.jit
def turn(
    source, out, angles, centers, height, width, transposed: tl.constexpr, block: tl.constexpr
):
    size = tl.cast(height, tl.int64) * width
    n = tl.program_id(0) // tl.cdiv(size, block)
    pixel = tl.program_id(0) % tl.cdiv(size, block) * block + tl.arange(0, block)
    live = pixel < size
    angle = tl.load(angles + n).to(tl.float32)
    cy, cx = tl.load(centers + 2 * n).to(tl.float32), tl.load(centers + 2 * n + 1).to(tl.float32)
    u, v = pixel // width - cy, pixel % width - cx
    row = cy + tl.cos(angle) * u + tl.sin(angle) * v
    column = cx - tl.sin(angle) * u + tl.cos(angle) * v
    source, out = source + n * size, out + n * size
    total = tl.load(source + pixel, live) if transposed else tl.zeros_like(row)
    for k in tl.static_range(4):
        i, j = tl.floor(row) + k // 2, tl.floor(column) + k % 2
        inside = live & (i >= 0) & (i < height) & (j >= 0) & (j < width)
        weight = (1 - tl.abs(row - i)) * (1 - tl.abs(column - j))
        tap = i.to(tl.int64) * width + j.to(tl.int64)
        if transposed:
            tl.atomic_add(out + tap, weight * total, inside)
        else:
            total += weight * tl.load(source + tap, inside, other=0)
    if not transposed:
        tl.store(out + pixel, total, live)


def launch(source, out, geometry, transposed):
    count, height, width = source.shape
    grid = (count * triton.cdiv(height * width, BLOCK),)
    turn[grid](source, out, geometry.angle, geometry.center, height, width, transposed, BLOCK)


@rotadj.register("my-triton")
class MyTriton(rotadj.Backend):
    arrays, devices, dtypes = "torch", ("cuda",), ("float32",)

    def forward(self, x, out, geometry):
        launch(x, out, geometry, False)

    def adjoint(self, y, out, geometry):
        out.zero_()
        launch(y, out, geometry, True)
