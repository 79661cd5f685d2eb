// Slow kernels that each double a vector, or with -DMENDED their mended twins.
// The line that a finding should name is marked "here".

#ifdef MENDED
#define EITHER(planted, mended) mended
#else
#define EITHER(planted, mended) planted
#endif

#define INDEX (blockIdx.x * blockDim.x + threadIdx.x)

extern "C" {

__global__ void strided(const float* x, float* y, int n) {
    const int i = EITHER(INDEX * 8 % n + INDEX * 8 / n, INDEX);
    const float v = x[i];  // here
    y[INDEX] = 2 * x[INDEX] + 0 * v;
}

__global__ void conflict(const float* x, float* y, int n) {
    __shared__ float tile[32][EITHER(32, 33)];
    const int row = threadIdx.x / 32, column = threadIdx.x % 32;
    tile[column][row] = x[INDEX];  // here
    __syncthreads();
    y[INDEX] = 2 * tile[column][row];  // here
}

__global__ void __launch_bounds__(256, EITHER(8, 1)) spills(const float* x, float* y, int n) {
    float own[40], total = 0;
#pragma unroll
    for (int k = 0; k < 40; ++k) own[k] = x[INDEX] * k;  // here
#pragma unroll 1
    for (int turn = 0; turn < n / 2048; ++turn)  // here
#pragma unroll
        for (int k = 0; k < 40; ++k) own[k] = own[k] * own[(k + 1) % 40] * 1e-3f;  // here
#pragma unroll
    for (int k = 0; k < 40; ++k) total += own[k];  // here
    y[INDEX] = 2 * x[INDEX] + 0 * total;
}

__global__ void local_array(const float* x, float* y, int n) {
    float own[16];
    for (int k = 0; k < 16; ++k) own[k] = x[INDEX] * k;  // here
    y[INDEX] = own[EITHER(n / 4096, 2)];  // here
}

__global__ void occupancy(const float* x, float* y, int n) {
    __shared__ float cells[EITHER(12000, 64)];
    cells[threadIdx.x] = x[INDEX];  // here
    __syncthreads();
    y[INDEX ^ 1] = 2 * cells[threadIdx.x ^ 1];  // here
}

__global__ void divergence(const float* x, float* y, int n) {
    float v = x[INDEX];
    if (EITHER(threadIdx.x, blockIdx.x) % 2) {  // here
        for (int k = 0; k < 60; ++k) v = v * v * 1e-3f + 0.5f;
    } else {
        for (int k = 0; k < 60; ++k) v = __sinf(v) + 0.25f;
    }
    y[INDEX] = 2 * x[INDEX] + 0 * v;
}

__global__ void few_blocks(const float* x, float* y, int n) {
    for (int i = INDEX; i < n; i += gridDim.x * blockDim.x)  // here
        y[i] = 2 * x[i];  // here
}

}
