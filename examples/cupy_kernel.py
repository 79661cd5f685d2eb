"""A bilinear kernel in CUDA C++: rotadj check examples/cupy_kernel.py"""

import cupy

import rotadj

SOURCE = r"""
extern "C" __global__ void turn(const float* source, float* out, const double* angles,
                                const double* centers, long long count, int height, int width,
                                bool transposed) {
    __shared__ float pose[4];
    const long long size = (long long)height * width;
    const long long pixel = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    for (long long n = blockIdx.y; n < count; n += gridDim.y) {
        __syncthreads();  // Every thread has finished with the last pose.
        if (threadIdx.x == 0) {
            sincosf(angles[n], &pose[1], &pose[0]);
            pose[2] = centers[2 * n];
            pose[3] = centers[2 * n + 1];
        }
        __syncthreads();  // The pose is ready.
        if (pixel >= size) continue;
        const float u = pixel / width - pose[2], v = pixel % width - pose[3];
        const float row = pose[2] + pose[0] * u + pose[1] * v;
        const float column = pose[3] - pose[1] * u + pose[0] * v;
        float total = 0;
        for (int k = 0; k < 4; ++k) {
            const float i = floorf(row) + k / 2, j = floorf(column) + k % 2;
            if (i < 0 || i >= height || j < 0 || j >= width) continue;
            const float weight = (1 - fabsf(row - i)) * (1 - fabsf(column - j));
            const long long tap = n * size + (long long)i * width + (int)j;
            if (transposed) atomicAdd(&out[tap], weight * source[n * size + pixel]);
            else total += weight * source[tap];
        }
        if (!transposed) out[n * size + pixel] = total;
    }
}
"""
turn = cupy.RawKernel(SOURCE, "turn")


def launch(source, out, geometry, transposed):
    count, height, width = source.shape
    grid = -(-height * width // 256), min(count, 65535)
    sizes = cupy.int64(count), cupy.int32(height), cupy.int32(width)
    turn(grid, (256,), (source, out, geometry.angle, geometry.center, *sizes, transposed))


@rotadj.register("my-cupy")
class MyCupy(rotadj.Backend):
    arrays, dtypes = "cupy", ("float32",)

    def forward(self, x, out, geometry):
        launch(x, out, geometry, False)

    def adjoint(self, y, out, geometry):
        out.fill(0)
        launch(y, out, geometry, True)
