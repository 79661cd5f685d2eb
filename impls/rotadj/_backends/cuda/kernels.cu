// The CuPy backends' kernels. launch.py says how they are called.

#include "windows.cuh"

constexpr int MOST_THREADS = 256, POSE_SIZE = 5;

// A complex number is two real lanes, aligned so that they load as one word.
template <class Real, int lanes> struct alignas(sizeof(Real) * lanes) Pixel {
    Real lane[lanes];

    __device__ static Pixel of(Real real, Real imaginary) {
        Pixel pixel;
        pixel.lane[lanes - 1] = imaginary;
        pixel.lane[0] = real;
        return pixel;
    }
    __device__ void add(Real weight, Pixel other) {
        for (int k = 0; k < lanes; ++k) lane[k] += weight * other.lane[k];
    }
    __device__ void add_atomically(Real weight, Pixel other) {
        for (int k = 0; k < lanes; ++k) atomicAdd(&lane[k], weight * other.lane[k]);
    }
};

__device__ inline Rate rate_of(double value) {
    const double high = floor(value * FIXED_ONE + 0.5);
    return {Index(high), Index(floor((value * FIXED_ONE - high) * FIXED_ONE))};
}

__device__ inline Index fixed_of(double value) { return Index(floor(value * FIXED_ONE + 0.5)); }

// A template, so that it is compiled only when it is asked for.
template <class = void>
__global__ void prepare(const double* poses, Wide* wides, Fixed* fixeds, Index count,
                        Index pose_size, Index height, Index width) {
    const Index n = Index(blockIdx.x) * blockDim.x + threadIdx.x;
    if (n >= count) return;
    const double* pose = poses + n * pose_size;
    const double angle = pose[0], cy = pose[1], cx = pose[2], sy = pose[3], sx = pose[4];
    double c = cos(angle), s = sin(angle);
    if (fmin(fabs(c), fabs(s)) <= fmin(QUARTER_TURN_ROUNDING * fabs(angle), QUARTER_TURN_LIMIT)) {
        c = rint(c);
        s = rint(s);
    }
    // 1 - cos, without the cancellation that a tiny angle about a far centre would magnify.
    const double versine = c > 0 ? s * s / (1 + c) : 1 - c;
    double row = versine * cy - s * cx - (c * sy + s * sx);
    double column = versine * cx + s * cy - (c * sx - s * sy);
    const auto rate = [&](int k) { return pose_size > POSE_SIZE ? pose[POSE_SIZE + k] : 0; };
    const double spin = rate(0), dcy = rate(1), dcx = rate(2), dsy = rate(3), dsx = rate(4);
    const double row_speed =
        spin * (s * (cy + sy) - c * (cx + sx)) + versine * dcy - s * dcx - (c * dsy + s * dsx);
    const double column_speed =
        spin * (c * (cy + sy) + s * (cx + sx)) + versine * dcx + s * dcy - (c * dsx - s * dsy);

    const double out_of_sight = 2 * double(height + width) + 8;
    if (!(fabs(row) < out_of_sight && fabs(column) < out_of_sight)) {
        c = 1;
        s = 0;
        row = column = out_of_sight;
    }
    const bool permutes = c * s == 0 && row == floor(row) && column == floor(column);
    bool finite = true;
    for (int k = 0; k < POSE_SIZE; ++k) finite &= isfinite(pose[k]);
    wides[n] = {c, s, row, column, row_speed, column_speed, spin};
    fixeds[n] = {rate_of(c), rate_of(s), fixed_of(row), fixed_of(column),
                 fixed_of(s * column - c * row), fixed_of(-s * row - c * column),
                 !finite ? BROKEN : permutes ? PERMUTES : TURNS};
}

// The sides of an image.
struct Sides {
    Index height, width;

    __device__ bool hold(int i, int j) const {
        return unsigned(i) < unsigned(height) && unsigned(j) < unsigned(width);
    }
    __device__ Index size() const { return height * width; }
    __device__ Index offset(int i, int j) const { return i * width + j; }
};

// This thread's pixel, and the images that it works on.
struct Work {
    Index count, group;
    int row, column;

    __device__ Work(Index count, Index group, Index across)
        : count(count), group(group),
          row(blockIdx.x / unsigned(across) * blockDim.y + threadIdx.y),
          column((blockIdx.x % unsigned(across) * blockDim.z + threadIdx.z) * blockDim.x +
                 threadIdx.x) {}

    __device__ Index end(Index first) const { return first + group < count ? first + group : count; }
    // Groups of more than one image all have the first geometry.
    __device__ Index geometry(Index first) const { return group > 1 ? 0 : first; }
};

// Take the taps that lie outside off the window, and return what `fill` gives through them.
template <class Taps, class Value> __device__ Value cut(Taps& window, Sides sides, Value fill) {
    Value border = Value::of(0, 0);
    bool sees = false;
#pragma unroll
    for (int k = 0; k < Taps::side * Taps::side; ++k) {
        const int a = k / Taps::side, b = k % Taps::side;
        if (sides.hold(window.top + a, window.left + b)) {
            sees |= window.weight[a][b] != 0;
        } else if (window.weight[a][b] != 0) {
            border.add(window.weight[a][b], fill);
            window.weight[a][b] = 0;
        }
    }
    return sees ? border : fill;
}

template <class Real, int lanes, Op op, class Method>
__global__ void __launch_bounds__(MOST_THREADS, 1)
gather(const Pixel<Real, lanes>* __restrict__ source, Pixel<Real, lanes>* __restrict__ target,
       const Wide* wides, const Fixed* fixeds, Index count, Index height, Index width,
       Index other_height, Index other_width, Index stride, Index group, Index tiles_across,
       Real fill_real, Real fill_imaginary) {
    using Value = Pixel<Real, lanes>;
    constexpr bool derivative = op >= TANGENT, transposed = op == ADJOINT || op == TANGENT_ADJOINT;
    const Work work(count, group, tiles_across);
    const Sides own{height, width}, other{other_height, other_width};
    const int row = work.row, column = work.column;
    if (!own.hold(row, column)) return;
    const Index pixel = own.offset(row, column);
    const Value fill = Value::of(fill_real, fill_imaginary);

    for (Index first = blockIdx.y * group; first < count; first += gridDim.y * group) {
        const Wide& wide = wides[work.geometry(first)];
        const Fixed& fixed = fixeds[work.geometry(first)];
        const Index end = work.end(first);
        if (fixed.state == BROKEN) {
            for (Index n = first; n < end; ++n)
                target[n * own.size() + pixel] = Value::of(nanf(""), nanf(""));
        } else if ((op == FORWARD && Method::rounds) || (!derivative && fixed.state == PERMUTES)) {
            // A copy keeps every bit; arithmetic would flush denormals and rewrite NaNs.
            const Position<float> at = transposed
                                           ? readers_corner(fixed, row, column, 1)
                                           : locate<float, Method, false>(wide, fixed, row, column);
            const int i = at.row.whole, j = at.column.whole;
            for (Index n = first; n < end; ++n)
                target[n * own.size() + pixel] =
                    other.hold(i, j) ? source[n * stride + other.offset(i, j)] : fill;
        } else {
            auto window = [&] {
                if constexpr (transposed) {
                    return readers_of<Real, Method, derivative>(wide, fixed, row, column);
                } else {
                    return taps_of<Real, Method, derivative>(wide, fixed, row, column);
                }
            }();
            const Value border = cut(window, other, fill);
            for (Index n = first; n < end; ++n) {
                Value total = border;
#pragma unroll
                for (int k = 0; k < window.side * window.side; ++k) {
                    const int a = k / window.side, b = k % window.side;
                    const Real weight = window.weight[a][b];
                    const Index tap = n * stride + other.offset(window.top + a, window.left) + b;
                    if (weight != 0) total.add(weight, source[tap]);
                }
                target[n * own.size() + pixel] = total;
            }
        }
    }
}

// The adjoint by atomic adds, into a target that holds zeros.
template <class Real, int lanes, Op op, class Method>
__global__ void __launch_bounds__(MOST_THREADS, 1)
scatter(const Pixel<Real, lanes>* __restrict__ source, Pixel<Real, lanes>* target,
        const Wide* wides, const Fixed* fixeds, Index count, Index height, Index width,
        Index other_height, Index other_width, Index stride, Index group, Index tiles_across,
        Real, Real) {
    using Value = Pixel<Real, lanes>;
    constexpr bool derivative = op >= TANGENT;
    const Work work(count, group, tiles_across);
    const Sides own{height, width}, other{other_height, other_width};
    const int row = work.row, column = work.column;
    if (!own.hold(row, column)) return;
    const Index pixel = own.offset(row, column);

    for (Index first = blockIdx.y * group; first < count; first += gridDim.y * group) {
        const Fixed& fixed = fixeds[work.geometry(first)];
        const Index end = work.end(first);
        if (fixed.state == BROKEN) {
            for (Index n = first; n < end; ++n)
                for (Index cell = pixel; cell < other.size(); cell += own.size())
                    target[n * other.size() + cell] = Value::of(nanf(""), nanf(""));
            continue;
        }
        const bool moves = !derivative && fixed.state == PERMUTES;
        auto window =
            taps_of<Real, Method, derivative>(wides[work.geometry(first)], fixed, row, column);
        cut(window, other, Value::of(0, 0));
        for (Index n = first; n < end; ++n) {
            const Value value = source[n * stride + pixel];
#pragma unroll
            for (int k = 0; k < window.side * window.side; ++k) {
                const int a = k / window.side, b = k % window.side;
                if (window.weight[a][b] == 0) continue;
                Value& cell =
                    target[n * other.size() + other.offset(window.top + a, window.left) + b];
                if (moves) {
                    cell = value;
                } else {
                    cell.add_atomically(window.weight[a][b], value);
                }
            }
        }
    }
}

template <class Real, int lanes>
__global__ void add_at(Pixel<Real, lanes>* out, const Index* index,
                       const Pixel<Real, lanes>* values, Index size, Index count) {
    const Index k = Index(blockIdx.x) * blockDim.x + threadIdx.x;
    if (k < count && index[k] >= 0 && index[k] < size) out[index[k]].add_atomically(1, values[k]);
}
