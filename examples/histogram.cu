// A histogram that checks itself against the host's: rotadj emulate examples/histogram.cu
// With --nvcc -DFORGET_THE_BARRIER it still gets the right answer, and the sanitizer objects.
#include <cstdio>
#include <cstdlib>
#include <vector>

constexpr int BINS = 64, THREADS = 128;

__global__ void histogram(const unsigned char* values, int count, int* totals) {
    __shared__ int own[BINS];
    if (threadIdx.x < BINS) own[threadIdx.x] = 0;
#ifndef FORGET_THE_BARRIER
    __syncthreads();
#endif
    for (int n = blockIdx.x * THREADS + threadIdx.x; n < count; n += gridDim.x * THREADS)
        atomicAdd(&own[values[n] % BINS], 1);
    __syncthreads();
    if (threadIdx.x < BINS) atomicAdd(&totals[threadIdx.x], own[threadIdx.x]);
}

int main(int argc, char** argv) {
    int count = argc > 1 ? atoi(argv[1]) : 10000;
    std::vector<unsigned char> values(count);
    std::vector<int> expected(BINS), found(BINS);
    for (auto& value : values) expected[(value = rand()) % BINS]++;

    unsigned char* device_values;
    int* totals;
    cudaMalloc(&device_values, count);
    cudaMalloc(&totals, BINS * sizeof(int));
    cudaMemcpy(device_values, values.data(), count, cudaMemcpyHostToDevice);
    cudaMemset(totals, 0, BINS * sizeof(int));
    histogram<<<8, THREADS>>>(device_values, count, totals);
    cudaMemcpy(found.data(), totals, BINS * sizeof(int), cudaMemcpyDeviceToHost);
    cudaFree(device_values);
    cudaFree(totals);

    cudaError_t status = cudaGetLastError();
    printf("%d values, %s: %s\n", count, cudaGetErrorString(status), found == expected ? "right" : "wrong");
    return status != cudaSuccess || found != expected;
}
