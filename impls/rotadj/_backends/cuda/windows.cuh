// Where a pixel reads and with what weights. Every operator is a weighted sum over a window.

// An interpolation method is its support and its weights, at a distance below the radius.
struct Bilinear {
    static constexpr int radius = 1, readers = 3;
    static constexpr bool rounds = false, kinked = true, interpolates = true;
    template <class Real> __device__ static Real weight(Real d) { return 1 - d; }
    template <class Real> __device__ static Real slope(Real) { return -1; }
};

struct Nearest : Bilinear {
    static constexpr int readers = 2;
    static constexpr bool rounds = true;
};

struct Bicubic {
    static constexpr int radius = 2, readers = 6;
    static constexpr bool rounds = false, kinked = false, interpolates = true;
    template <class Real> __device__ static Real weight(Real d) {
        const Real u = d - 1;
        return d < 1 ? 1 + d * d * (Real(1.5) * d - Real(2.5)) : Real(-0.5) * u * (u - 1) * (u - 1);
    }
    template <class Real> __device__ static Real slope(Real d) {
        const Real u = d - 1;
        return d < 1 ? d * (Real(4.5) * d - 5) : Real(-0.5) * (u - 1) * (3 * u - 1);
    }
};

// A B-spline. The code that loads this file gives it the polynomial pieces of methods.py.
template <int order> struct Basis {
    static constexpr int radius = order / 2 + 1, readers = radius == 2 ? 6 : 9;
    static constexpr bool rounds = false, kinked = false, interpolates = false;
    template <class Real> __device__ static Real weight(Real d);
    template <class Real> __device__ static Real slope(Real d);
};

template <class Real> struct Place {
    int whole;
    Real fraction;
};

template <class Real> struct Position {
    Place<Real> row, column;
};

template <class Real> __device__ Place<Real> split(Index at) {
    return {int(at >> 32), Real(unsigned(at)) * Real(1 / FIXED_ONE)};
}

template <class Real, class Method, bool derivative> __device__ Place<Real> settle(double at) {
    if (Method::rounds) return {int(floor(at + (0.5 + SNAP))), 0};
    if (!(derivative && Method::kinked)) return {int(floor(at)), Real(at - floor(at))};
    const double whole = floor(at + SNAP), fraction = at - whole;
    // Rounding to float must not put on a kink what is off it.
    constexpr double least = sizeof(Real) == 4 ? 0x1p-23 : 0;
    return {int(whole), fraction <= SNAP ? 0 : Real(fmin(fmax(fraction, least), 1 - least))};
}

// Where output (i, j) reads. It has the same bits in every kernel, so that forward and adjoint
// agree on each tie and kink.
template <class Real, class Method, bool derivative>
__device__ Position<Real> locate(const Wide& wide, const Fixed& fixed, int i, int j) {
    if constexpr (sizeof(Real) == 8 || Method::rounds || (derivative && Method::kinked)) {
        const double down = i, across = j;
        const double row = fma(wide.sin, across, fma(wide.cos, down, wide.row));
        const double column = fma(wide.cos, across, fma(-wide.sin, down, wide.column));
        return {settle<Real, Method, derivative>(row), settle<Real, Method, derivative>(column)};
    } else {
        return {split<Real>(fixed.row + fixed.cos.times(i) + fixed.sin.times(j)),
                split<Real>(fixed.column - fixed.sin.times(i) + fixed.cos.times(j))};
    }
}

// The first of the `side` rows, and columns, round where the inverse rotation sends a pixel.
__device__ inline Position<float> readers_corner(const Fixed& fixed, int i, int j, int side) {
    const Index lead = (side - 2) * (Index(1) << 31);
    return {split<float>(fixed.back_row + fixed.cos.times(i) - fixed.sin.times(j) - lead),
            split<float>(fixed.back_column + fixed.sin.times(i) + fixed.cos.times(j) - lead)};
}

// The columns of one row of readers that lie within a radius of a pixel, along one axis of the input.
struct Band {
    float middle, drift, half;

    // The offset is `corner` at the first reader, and grows by `down` a row and `across` a column.
    __device__ static Band of(float corner, float down, float across, int radius) {
        // The margin covers rounding, and the floor on a slope.
        const float inverse = 1 / (fabsf(across) < 0x1p-10f ? 0x1p-10f : across);
        return {-corner * inverse, -down * inverse, (radius + 0x1p-5f) * fabsf(inverse)};
    }
    __device__ void narrow(int row, int& first, int& last) const {
        first = max(first, __float2int_ru(fmaf(drift, row, middle) - half));
        last = min(last, __float2int_rd(fmaf(drift, row, middle) + half));
    }
};

template <class Method, class Real> __device__ Real weight_at(Real offset) {
    return fabs(offset) < Method::radius ? Method::weight(fabs(offset)) : Real(0);
}

// The weight's slope. On a kink it is the mean of the two one-sided slopes.
template <class Method, class Real> __device__ Real slope_at(Real offset) {
    const Real distance = fabs(offset);
    if (distance == 0 || distance > Method::radius) return 0;
    const Real slope = Method::slope(distance) * Real(distance == Method::radius ? 0.5f : 1.0f);
    return offset < 0 ? -slope : slope;
}

// The weight along one axis between a place and a pixel, and its slope.
template <class Real> struct Tap {
    Real weight, slope;

    template <class Method> __device__ static Tap of(Place<Real> at, int pixel) {
        const Real offset = Real(at.whole - pixel) + at.fraction;
        return {weight_at<Method>(offset), slope_at<Method>(offset)};
    }
};

// The matrix entry of output (i, j) that has these taps along the two axes.
template <bool derivative, class Real>
__device__ Real product(const Wide& wide, int i, int j, Tap<Real> down, Tap<Real> across) {
    if constexpr (!derivative) {
        return down.weight * across.weight;
    } else {
        const Real cos = Real(wide.cos) * Real(wide.spin), sin = Real(wide.sin) * Real(wide.spin);
        const Real row_speed = Real(wide.row_speed) - sin * Real(i) + cos * Real(j);
        const Real column_speed = Real(wide.column_speed) - cos * Real(i) - sin * Real(j);
        return down.slope * row_speed * across.weight + across.slope * column_speed * down.weight;
    }
}

// The matrix entry between output (i, j), which reads at `at`, and the input (row, column).
template <class Method, bool derivative, class Real>
__device__ Real entry(const Wide& wide, int i, int j, Position<Real> at, int row, int column) {
    return product<derivative>(wide, i, j, Tap<Real>::template of<Method>(at.row, row),
                               Tap<Real>::template of<Method>(at.column, column));
}

template <class Real, int length> struct Window {
    static constexpr int side = length;
    int top, left;
    Real weight[side][side];
};

// The inputs that output (i, j) reads: a row of the matrix.
template <class Real, class Method, bool derivative>
__device__ auto taps_of(const Wide& wide, const Fixed& fixed, int i, int j) {
    constexpr int back = Method::radius - (derivative && Method::kinked ? 0 : 1);
    const Position<Real> at = locate<Real, Method, derivative>(wide, fixed, i, j);
    Window<Real, Method::rounds ? 1 : back + Method::radius + 1> window;
    window.top = at.row.whole - back;
    window.left = at.column.whole - back;
    // The compiler would not see that the entries share their taps, if a weight has branches.
    Tap<Real> down[window.side], across[window.side];
#pragma unroll
    for (int k = 0; k < window.side; ++k) {
        down[k] = Tap<Real>::template of<Method>(at.row, window.top + k);
        across[k] = Tap<Real>::template of<Method>(at.column, window.left + k);
    }
#pragma unroll
    for (int k = 0; k < window.side * window.side; ++k) {
        const int a = k / window.side, b = k % window.side;
        window.weight[a][b] = product<derivative>(wide, i, j, down[a], across[b]);
    }
    return window;
}

// The outputs that read input (row, column): a column of the matrix.
template <class Real, class Method, bool derivative>
__device__ auto readers_of(const Wide& wide, const Fixed& fixed, int row, int column) {
    const Position<float> corner = readers_corner(fixed, row, column, Method::readers);
    Window<Real, Method::readers> window;
    window.top = corner.row.whole;
    window.left = corner.column.whole;
#pragma unroll
    for (int k = 0; k < window.side * window.side; ++k) {
        const int a = k / window.side, b = k % window.side, i = window.top + a, j = window.left + b;
        const Position<Real> at = locate<Real, Method, derivative>(wide, fixed, i, j);
        window.weight[a][b] = entry<Method, derivative>(wide, i, j, at, row, column);
    }
    return window;
}
