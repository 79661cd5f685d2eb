// The CuPy backends' kernels. launch.py says how they are called, and which headers come first.

constexpr int MOST_THREADS = 256;

// With four blocks on a multiprocessor, a thread has 64 registers. On a card that is faster than
// having more, even for a kernel that then spills. Only the widest kernels keep all of theirs.
template <class Real, int lanes, class Method>
constexpr int blocks_for = sizeof(Real) * Method::radius <= 8 ? 4 : sizeof(Real) * lanes <= 8 ? 2 : 1;

template <bool, class Yes, class No> struct Choice { using Type = Yes; };
template <class Yes, class No> struct Choice<false, Yes, No> { using Type = No; };

template <class Method, bool derivative> __device__ bool only_moves(const Wide& wide) {
    return Method::interpolates && !derivative && wide.state == PERMUTES;
}

// Take the taps that lie outside off the window, and return what `fill` gives through them.
template <class Taps, class Value> __device__ Value cut(Taps& window, const Images& images, Value fill) {
    Value border = Value::of(0, 0);
    constexpr int last = Taps::side - 1;
    const bool is_inside =
        images.hold(window.top, window.left) && images.hold(window.top + last, window.left + last);
    if (CONTINUES || is_inside) return border;
    bool sees = false;
#pragma unroll
    for (int k = 0; k < Taps::side * Taps::side; ++k) {
        const int a = k / Taps::side, b = k % Taps::side;
        if (images.hold(window.top + a, window.left + b)) {
            sees |= window.weight[a][b] != 0;
        } else if (window.weight[a][b] != 0) {
            border.add(window.weight[a][b], fill);
            window.weight[a][b] = 0;
        }
    }
    return sees ? border : fill;
}

// One pixel of an adjoint, with each weight made when it is needed, so in few registers.
template <class Value, class Real, class Method, bool derivative, bool unrolled = false>
__device__ Value sum_of_readers(const char* source, const Images& from, const Wide& wide,
                                const Fixed& fixed, int row, int column) {
    constexpr int side = Method::readers;
    const Position<float> corner = readers_corner(fixed, row, column, side);
    const int top = corner.row.whole, left = corner.column.whole;
    const Position<Real> start = locate<Real, Method, derivative>(wide, fixed, top, left);
    const float cos = wide.cos, sin = wide.sin;
    const Band rows = Band::of(start.row.whole - row + start.row.fraction, cos, sin, Method::radius),
               columns = Band::of(start.column.whole - column + start.column.fraction, -sin, cos, Method::radius);
    Value total = Value::of(0, 0);
#pragma unroll 1
    for (int i = top; i < top + side; ++i) {
        int first = 0, last = side - 1;
        if constexpr (Method::radius > 1 && !unrolled) {  // Over half of a wide window has no weight.
            if (!from.hold(i, 0)) continue;
            first = max(first, -left), last = min(last, int(from.width) - 1 - left);
            rows.narrow(i - top, first, last);
            columns.narrow(i - top, first, last);
        }
#pragma unroll unrolled ? side : 1
        for (int k = first; k <= last; ++k) {
            const int j = left + k;
            const Position<Real> at = locate<Real, Method, derivative>(wide, fixed, i, j);
            const Real weight = entry<Method, derivative>(wide, i, j, at, row, column);
            if (weight != 0 && from.hold(i, j)) total.add(weight, Value::at(source + from.offset(i, j)));
        }
    }
    return total;
}

// One pixel of the target in each image of a group, with no tap read that has no weight.
template <class Real, int lanes, Op op, class Method, bool mends = false>
__device__ void gather_pixel(const char* source, char* target, const Call& call, Group group,
                             const Wide& wide, const Fixed& fixed, int row, int column) {
    using Value = Pixel<Real, lanes>;
    constexpr bool derivative = op >= TANGENT, transposed = op == ADJOINT || op == TANGENT_ADJOINT;
    constexpr bool is_lean = mends || derivative || Method::readers > 6, unrolled = !is_lean;
    const Images &from = call.source, &to = call.target;
    const Value fill = Value::of(call.fill_real, call.fill_imaginary);
    source += group.first * from.step;
    target += group.first * to.step + to.offset(row, column);

    if (wide.state == BROKEN) {
#pragma unroll 1
        for (int n = 0; n < group.count; ++n) Value::of(nanf(""), nanf("")).put(target + n * to.step);
    } else if ((op == FORWARD && Method::rounds) || only_moves<Method, derivative>(wide)) {
        // A copy keeps every bit; arithmetic would flush denormals and rewrite NaNs.
        const Position<float> at = transposed ? readers_corner(fixed, row, column, 1)
                                              : locate<float, Method, false>(wide, fixed, row, column);
        const bool is_inside = CONTINUES || from.hold(at.row.whole, at.column.whole);
        source += from.offset_shown(at.row.whole, at.column.whole);
#pragma unroll 1
        for (int n = 0; n < group.count; ++n, source += from.step, target += to.step)
            (is_inside ? Value::at(source) : fill).put(target);
    } else if (transposed && (is_lean || group.count == 1)) {
#pragma unroll 1
        for (int n = 0; n < group.count; ++n, source += from.step, target += to.step)
            sum_of_readers<Value, Real, Method, derivative, unrolled>(source, from, wide, fixed, row, column)
                .put(target);
    } else if constexpr (!(transposed && is_lean)) {
        auto window = [&] {
            if constexpr (transposed) {
                return readers_of<Real, Method, derivative>(wide, fixed, row, column);
            } else {
                return taps_of<Real, Method, derivative>(wide, fixed, row, column);
            }
        }();
        const Value border = cut(window, from, fill);
        const auto offset = [&](int a, int b) {
            return CONTINUES ? from.offset_shown(window.top + a, window.left + b) : from.offset(a, b);
        };
        if (!CONTINUES) source += from.offset(window.top, window.left);
#pragma unroll 1
        for (int n = 0; n < group.count; ++n, source += from.step, target += to.step) {
            Value total = border;
#pragma unroll
            for (int k = 0; k < window.side * window.side; ++k) {
                const int a = k / window.side, b = k % window.side;
                const Real weight = window.weight[a][b];
                if (weight != 0) total.add(weight, Value::at(source + offset(a, b)));
            }
            total.put(target);
        }
    }
}

// One pixel of the source in each image of a group, added to a target that holds zeros.
template <class Real, int lanes, Op op, class Method>
__device__ void scatter_pixel(const char* source, char* target, const Call& call, Group group,
                              const Wide& wide, const Fixed& fixed, int row, int column) {
    using Value = Pixel<Real, lanes>;
    constexpr bool derivative = op >= TANGENT;
    const Images &from = call.source, &to = call.target;
    source += group.first * from.step + from.offset(row, column);
    target += group.first * to.step;

    if (wide.state == BROKEN) {
        for (int n = 0; n < group.count; ++n)
            for (int i = row; i < to.height; i += from.height)
                for (int j = column; j < to.width; j += from.width)
                    Value::of(nanf(""), nanf("")).put(target + n * to.step + to.offset(i, j));
        return;
    }
    const bool moves = only_moves<Method, derivative>(wide);
    auto window = taps_of<Real, Method, derivative>(wide, fixed, row, column);
    cut(window, to, Value::of(0, 0));
    target += to.offset(window.top, window.left);
#pragma unroll 1
    for (int n = 0; n < group.count; ++n, source += from.step, target += to.step) {
        const Value value = Value::at(source);
#pragma unroll
        for (int k = 0; k < window.side * window.side; ++k) {
            const int a = k / window.side, b = k % window.side;
            if (window.weight[a][b] == 0) continue;
            Value& cell = *reinterpret_cast<Value*>(target + to.offset(a, b));
            if (moves) {
                cell = value;
            } else {
                cell.add_atomically(window.weight[a][b], value);
            }
        }
    }
}

// A thread takes one pixel of each of its block's tiles, which are the target's for a gather and
// the source's for a scatter.
template <class Real, int lanes, Op op, class Method, bool scatters>
__global__ void __launch_bounds__(MOST_THREADS, blocks_for<Real, lanes, Method>)
by_pixel(const char* __restrict__ source, char* __restrict__ target, const Call call) {
    __shared__ Wide wide;
    __shared__ Fixed fixed;
    const Group group = Group::of_this_block(call);
    if (threadIdx.x + threadIdx.y + threadIdx.z == 0) {
        wide = map_of<op >= TANGENT>(call, group.pose(call));
        fixed = Fixed::of(wide);
    }
    __syncthreads();
    const Images& own = scatters ? call.source : call.target;
#pragma unroll 1
    for (unsigned tile = blockIdx.x, across = call.tiles_across;; tile += gridDim.x) {
        const int row = tile / across * blockDim.y + threadIdx.y;
        const int column = (tile % across * blockDim.z + threadIdx.z) * blockDim.x + threadIdx.x;
        if (!own.hold(row, 0)) return;
        if (!own.hold(0, column)) continue;
        if constexpr (scatters) {
            scatter_pixel<Real, lanes, op, Method>(source, target, call, group, wide, fixed, row, column);
        } else {
            gather_pixel<Real, lanes, op, Method>(source, target, call, group, wide, fixed, row, column);
        }
    }
}

// Make this thread's pixels that `make_tile` has not made, or has not made finite.
template <int lanes, Op op, int warps>
__device__ void mend_tile(const char* source, char* target, const Call& call, const Wide& wide,
                          const Tile& tile) {
    constexpr int pixels = TILE / warps;
    const Group group = Group::of_this_block(call);
    const Fixed fixed = Fixed::of(wide);
#pragma unroll 1
    for (int n = 0; n < group.count * pixels; ++n) {
        const Group one{group.first + n / pixels, 1};
        const int row = tile.top + threadIdx.x / TILE + n % pixels * warps;
        const int column = tile.left + threadIdx.x % TILE;
        const char* made = target + one.first * call.target.step + call.target.offset(row, column);
        if (!call.target.hold(row, column)) continue;
        if (tile.turns && is_finite(Pixel<float, lanes>::at(made))) continue;
        gather_pixel<float, lanes, op, Bilinear, true>(source, target, call, one, wide, fixed, row,
                                                       column);
    }
}

// A multiprocessor holds 32 warps of 64 registers, unless complex pixels need more of those.
template <int lanes, int warps, bool reuses>
constexpr int resident_warps = lanes == 1 || warps == 16 ? 32 : reuses ? warps : 24;

template <int lanes, Op op, int warps, bool reuses, int patches>
__global__ void __launch_bounds__(32 * warps, resident_warps<lanes, warps, reuses> / warps)
by_tile(const char* __restrict__ source, char* target, const Call call) {
    using Value = Pixel<float, lanes>;
    constexpr int pitch = PITCH<patches>;
    using Window = typename Choice<op == ADJOINT, Readers<Value, pitch>, Taps<Value, pitch>>::Type;
    __shared__ Value patch[PATCH * pitch];
    __shared__ Wide wide;
    __shared__ Tile shared_tile;

    if (threadIdx.x == 0) {
        const Group group = Group::of_this_block(call);
        const Wide own = wide = map_of<false>(call, group.pose(call));
        Tile tile{};
        tile.set<op == ADJOINT>(call, group, own);
        shared_tile = tile;
    }
    __syncthreads();
    const Tile tile = shared_tile;
    if (tile.images < 1) return;  // The grid's last layer may have blocks to spare.
    if (!tile.turns ||
        make_tile<Value, Window, warps, reuses, patches>(source, target, call, tile, patch))
        mend_tile<lanes, op, warps>(source, target, call, wide, shared_tile);
}

template <class Real, int lanes>
__global__ void add_at(Pixel<Real, lanes>* out, const Index* index,
                       const Pixel<Real, lanes>* values, Index size, Index count) {
    const Index k = Index(blockIdx.x) * blockDim.x + threadIdx.x;
    if (k < count && index[k] >= 0 && index[k] < size) out[index[k]].add_atomically(1, values[k]);
}
