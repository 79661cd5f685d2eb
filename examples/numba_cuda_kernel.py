"""A bilinear kernel in Numba CUDA: rotadj check examples/numba_cuda_kernel.py"""

import math

import numpy as np

import rotadj
from rotadj.extend import import_numba_cuda

cuda = import_numba_cuda()  # This is numba.cuda, with a fault that NumPy 2.5 shows mended.


@cuda.jit
def turn(source, out, angles, centers, transposed):
    pose = cuda.shared.array(2, np.float64)
    count, height, width = source.shape
    i, j = divmod(cuda.grid(1), width)
    for n in range(cuda.blockIdx.y, count, cuda.gridDim.y):
        cuda.syncthreads()  # Every thread has finished with the last pose.
        if cuda.threadIdx.x == 0:
            pose[0], pose[1] = math.cos(angles[n]), math.sin(angles[n])
        cuda.syncthreads()  # The pose is ready.
        if i >= height:
            continue
        cy, cx = centers[n, 0], centers[n, 1]
        row = cy + pose[0] * (i - cy) + pose[1] * (j - cx)
        column = cx - pose[1] * (i - cy) + pose[0] * (j - cx)
        top, left, total = int(math.floor(row)), int(math.floor(column)), 0.0  # noqa: RUF046
        for r in range(max(top, 0), min(top + 2, height)):
            for c in range(max(left, 0), min(left + 2, width)):
                weight = (1 - abs(row - r)) * (1 - abs(column - c))
                if transposed:
                    cuda.atomic.add(out, (n, r, c), weight * source[n, i, j])
                else:
                    total += weight * source[n, r, c]
        if not transposed:
            out[n, i, j] = total


def launch(source, out, geometry, transposed):
    """Numba copies NumPy's arrays to the GPU and back."""
    count, height, width = source.shape
    grid = -(-height * width // 256), min(count, 65535)
    turn[grid, 256](source, out, geometry.angle, geometry.center, transposed)


@rotadj.register("my-numba-cuda")
class MyNumbaCuda(rotadj.Backend):
    dtypes = ("float32",)

    def forward(self, x, out, geometry):
        launch(x, out, geometry, False)

    def adjoint(self, y, out, geometry):
        out[...] = 0
        launch(y, out, geometry, True)
