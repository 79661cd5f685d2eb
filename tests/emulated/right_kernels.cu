// Right kernels of many kinds. None may raise a hazard.

#include <cuda_fp16.h>

constexpr unsigned ALL = 0xFFFFFFFF;

__device__ float warp_sum(float v) {
    for (int step = 16; step; step /= 2) v += __shfl_xor_sync(ALL, v, step);
    return v;
}

struct Shape {
    __device__ virtual float area(float size) const = 0;
};
struct Square : Shape {
    __device__ float area(float size) const override { return size * size; }
};
struct Triangle : Shape {
    __device__ float area(float size) const override { return size * size / 2; }
};

__device__ __noinline__ int fibonacci(int n) {
    return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2);
}

extern "C" {

__constant__ float taps[3];
__device__ unsigned finished;

__global__ void tree_sum(const float* x, float* y, int n) {
    extern __shared__ float s[];
    const int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;
    s[t] = i < n ? x[i] : 0;
    for (int step = blockDim.x / 2; step >= 32; step /= 2) {
        __syncthreads();
        if (t < step) s[t] += s[t + step];
    }
    if (t >= 32) return;
    for (int step = 16; step; step /= 2) {
        __syncwarp();
        if (t < step) s[t] += s[t + step];
    }
    if (t == 0) atomicAdd(y, s[0]);
}

// The block that finishes last adds up the others' sums.
__global__ void fenced_sum(const float* x, float* y, int n) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    const float sum = warp_sum(i < n ? x[i] : 0);
    if (threadIdx.x) return;
    y[1 + blockIdx.x] = sum;
    __threadfence();
    if (atomicAdd(&finished, 1) < gridDim.x - 1) return;
    for (int k = 0; k < gridDim.x; ++k) y[0] += y[1 + k];
    finished = 0;
}

// The first load is plain, but the swap verifies it.
__global__ void swapped_sum(const float* x, float* y, int n) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    int old = *(int*)y, assumed;
    do {
        assumed = old;
        old = atomicCAS((int*)y, assumed, __float_as_int(__int_as_float(assumed) + x[i]));
    } while (old != assumed);
}

__global__ void padded_copy(const float* x, float* y, int n) {
    struct __align__(16) Point { float x, y, z; };
    __shared__ Point s[32];
    const int t = threadIdx.x;
    s[t].x = x[t], s[t].y = 1, s[t].z = 2;
    __syncthreads();
    ((Point*)y)[t] = s[31 - t];
}

__global__ void locked_sum(const float* x, float* y, int n) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    while (atomicCAS((int*)&y[1], 0, 1)) {}
    __threadfence();
    y[0] += x[i];
    __threadfence();
    atomicExch((int*)&y[1], 0);
}

__global__ void scan(const float* x, float* y, int n) {
    __shared__ float s[2][256];
    const int t = threadIdx.x;
    if (t >= n) return;
    int side = 0;
    s[0][t] = x[t];
    for (int step = 1; step < n; step *= 2, side ^= 1) {
        __syncthreads();
        s[side ^ 1][t] = s[side][t] + (t >= step ? s[side][t - step] : 0);
    }
    y[t] = s[side][t];
}

__global__ void bitonic_sort(const float* x, float* y, int n) {
    __shared__ float s[256];
    const int t = threadIdx.x;
    s[t] = t < n ? x[t] : 1e30f;
    __syncthreads();
    for (int run = 2; run <= 256; run *= 2) {
        for (int step = run / 2; step; step /= 2) {
            const int other = t ^ step;
            if (other > t && (s[t] > s[other]) == !(t & run)) {
                const float own = s[t];
                s[t] = s[other];
                s[other] = own;
            }
            __syncthreads();
        }
    }
    if (t < n) y[t] = s[t];
}

__global__ void transpose(const float* x, float* y, int n) {
    __shared__ float tile[8][9];
    const int top = blockIdx.y * 8, left = blockIdx.x * 8, a = threadIdx.y, b = threadIdx.x;
    if (top + a < n / 20 && left + b < 20) tile[a][b] = x[(top + a) * 20 + left + b];
    __syncthreads();
    if (left + a < 20 && top + b < n / 20) y[(left + a) * (n / 20) + top + b] = tile[b][a];
}

__global__ void histogram(const float* x, float* y, int n) {
    __shared__ int counts[8];
    if (threadIdx.x < 8) counts[threadIdx.x] = 0;
    __syncthreads();
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x)
        atomicAdd(&counts[int(x[i] * 8)], 1);
    __syncthreads();
    if (threadIdx.x < 8) atomicAdd(&y[threadIdx.x], counts[threadIdx.x]);
}

__global__ void stencil(const float* x, float* y, int n) {
    __shared__ float s[66];
    const int first = blockIdx.x * 64 - 1, t = threadIdx.x;
    for (int k = t; k < 66; k += 64) s[k] = first + k >= 0 && first + k < n ? x[first + k] : 0;
    __syncthreads();
    if (first + 1 + t < n)
        y[first + 1 + t] = taps[0] * s[t] + taps[1] * s[t + 1] + taps[2] * s[t + 2];
}

__global__ void softmax(const float* x, float* y, int n) {
    const int i = blockIdx.x * 20 + threadIdx.x;
    const float power = threadIdx.x < 20 ? __expf(x[i]) : 0, total = warp_sum(power);
    if (threadIdx.x < 20) y[i] = power / total;
}

__global__ void in_half_precision(const float4* x, float4* y, int n) {
    const int i = threadIdx.x;
    if (4 * i >= n) return;
    const float4 v = x[i];
    const __half2 low = __floats2half2_rn(v.x, v.y), high = __floats2half2_rn(v.z, v.w);
    const float2 a = __half22float2(low * low), b = __half22float2(high * high);
    y[i] = make_float4(a.x, a.y, b.x, b.y);
}

// Many threads store one value.
__global__ void any_large(const float* x, float* y, int n) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n && x[i] > 0.5f) y[0] = 1;
}

__global__ void mathematics(const float* x, float* y, int n) {
    const int i = threadIdx.x;
    if (i < n) y[i] = sinf(x[i] * 1048576) + pow(double(x[i]), 2.5) + erff(x[i]) + log1pf(x[i]);
}

__global__ void calls(const float* x, float* y, int n) {
    const int i = threadIdx.x;
    Square square;
    Triangle triangle;
    const Shape* shapes[] = {&square, &triangle};
    if (i < n) y[i] = shapes[i % 2]->area(x[i]) + fibonacci(i % 5);
}

}
