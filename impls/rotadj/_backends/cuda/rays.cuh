// Projection and its transpose. The sinogram's row stands for all rows, by a row step of 0.

// One pixel of a forward, with each weight made when it is needed.
template <class Value, class Real, class Method, bool derivative>
__device__ Value sum_of_taps(const char* source, const Images& from, const Wide& wide,
                             const Fixed& fixed, int i, int j) {
    const auto window = taps_of<Real, Method, derivative>(wide, fixed, i, j);
    Value total = Value::of(0, 0);
#pragma unroll
    for (int k = 0; k < window.side * window.side; ++k) {
        const int row = window.top + k / window.side, column = window.left + k % window.side;
        const Real weight = window.weight[k / window.side][k % window.side];
        if (weight != 0 && from.hold(row, column))
            total.add(weight, Value::at(source + from.offset(row, column)));
    }
    return total;
}

// A block makes a warp's width of detectors. Its warps share each ray, and add up in a fixed order.
template <class Real, int lanes, Op op, class Method>
__global__ void __launch_bounds__(MOST_THREADS, blocks_for<Real, lanes, Method>)
project(const char* __restrict__ source, char* __restrict__ target, const Call call) {
    using Value = Pixel<Real, lanes>;
    __shared__ Wide wide;
    __shared__ Value parts[RAY_PARTS][TILE];
    const Index view = Index(blockIdx.z) * gridDim.y + blockIdx.y;
    const int column = blockIdx.x * TILE + threadIdx.x;
    if (view >= call.images) return;
    if (threadIdx.x + threadIdx.y == 0) wide = map_of<op == TANGENT>(call, view);
    __syncthreads();

    const Fixed fixed = Fixed::of(wide);
    Value total = wide.state == BROKEN ? Value::of(nanf(""), nanf("")) : Value::of(0, 0);
    source += view * call.source.step;
#pragma unroll 1
    for (int row = threadIdx.y; call.target.hold(row, column); row += RAY_PARTS)
        total.add(1, sum_of_taps<Value, Real, Method, op == TANGENT>(source, call.source, wide, fixed,
                                                                     row, column));
    parts[threadIdx.y][threadIdx.x] = total;
    __syncthreads();
    if (threadIdx.y > 0 || !call.target.hold(0, column)) return;
    for (int k = 1; k < RAY_PARTS; ++k) total.add(1, parts[k][threadIdx.x]);
    total.put(target + view * call.target.step + call.target.offset(0, column));
}

// A thread sums one pixel over its image's group of views. The first threads make their maps.
template <class Real, int lanes, Op op, class Method>
__global__ void __launch_bounds__(MOST_THREADS, blocks_for<Real, lanes, Method>)
back_project(const char* __restrict__ source, char* __restrict__ target, const Call call) {
    using Value = Pixel<Real, lanes>;
    constexpr bool derivative = op == TANGENT_ADJOINT;
    __shared__ Wide maps[VIEWS_AT_ONCE];
    const Index image = Index(blockIdx.z) * gridDim.y + blockIdx.y;
    const unsigned across = call.tiles_across, thread = threadIdx.y * TILE + threadIdx.x;
    const int row = blockIdx.x / across * RAY_PARTS + threadIdx.y;
    const int column = blockIdx.x % across * TILE + threadIdx.x;
    if (image >= call.images) return;

    Value total = Value::of(0, 0);
    const Index end = (image + 1) * call.group;
    for (Index first = image * call.group; first < end; first += VIEWS_AT_ONCE) {
        const int count = min(Index(VIEWS_AT_ONCE), end - first);
        if (thread < count) maps[thread] = map_of<derivative>(call, first + thread);
        __syncthreads();
#pragma unroll 1
        for (int k = 0; k < count && call.target.hold(row, column); ++k) {
            const char* view = source + (first + k) * call.source.step;
            total.add(maps[k].state == BROKEN ? nanf("") : 1,
                      sum_of_readers<Value, Real, Method, derivative>(
                          view, call.source, maps[k], Fixed::of(maps[k]), row, column));
        }
        __syncthreads();
    }
    if (call.target.hold(row, column))
        total.put(target + image * call.target.step + call.target.offset(row, column));
}
