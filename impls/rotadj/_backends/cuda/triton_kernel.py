# mypy: disable-error-code="no-untyped-def"
"""The Triton kernel. Every operator gathers, so there are no atomics.

A program makes a tile of the target, square by square, in a group of images with one pose. With a
small window it keeps the weights, and loops over the images. With a large one it takes them all at
once. So a tensor holds the square once for each plane, which is an image or one part of a complex
one. It is flat, so that a thread has the same pixel in every plane, and makes each weight once.

A position is a 64-bit integer with 55 bits of fraction, and wraps round every 512 pixels. It is
exactly linear in the output's row and column, so forward and adjoint agree on every tie and kink.

Triton reads annotations as types of its own, which is why most parameters have none.
"""

import inspect

import triton
import triton.language as tl

from rotadj._backends.cuda import launch
from rotadj._model import methods

TILE, SQUARE = tl.constexpr(launch.TILE), tl.constexpr(16)
BITS, ONE = tl.constexpr(55), tl.constexpr(2**55)
SNAP = tl.constexpr(round(methods.SNAP * 2**55))
QUARTER_TURN_LIMIT = tl.constexpr(methods.QUARTER_TURN_LIMIT)
NAN = tl.constexpr(0x7FC00000)


@triton.jit
def _number(constant, address, item: tl.constexpr, is_single):
    """One number of a pose: a constant, plus what its part holds in memory."""
    if address != 0:
        if is_single != 0:
            constant += tl.load(address.to(tl.pointer_type(tl.float32)) + item).to(tl.float64)
        else:
            constant += tl.load(address.to(tl.pointer_type(tl.float64)) + item)
    return constant


@triton.jit
def _turn(angle, rounding):
    """The cosine, the sine and 1 - cosine, which are exact at a quarter turn."""
    c, s = tl.cos(angle), tl.sin(angle)
    limit = tl.minimum(rounding * tl.abs(angle), QUARTER_TURN_LIMIT)
    if tl.minimum(tl.abs(c), tl.abs(s)) <= limit:
        c, s = tl.floor(c + 0.5), tl.floor(s + 0.5)
    # The plain difference would cancel, which a tiny angle about a far centre magnifies.
    return c, s, tl.where(c > 0, s * s / (1 + c), 1 - c)


@triton.jit
def _fixed(value):
    """A number as a position in fixed point."""
    whole = tl.floor(value)
    return (whole.to(tl.int64) << BITS) + ((value - whole) * (1.0 * ONE)).to(tl.int64)


@triton.jit
def _settled(at, real: tl.constexpr, kinks: tl.constexpr):
    """A position in as many bits as `real` can use, on a kink if it is within SNAP of one."""
    if kinks:
        at += SNAP
        fraction = at & (ONE - 1)
        # Dropping bits must not put on a kink what is off it.
        least: tl.constexpr = 2**32 if real == tl.float32 else 0
        kept = tl.where(fraction <= 2 * SNAP, 0, tl.maximum(fraction - SNAP, least))
        at += kept - fraction
    if real == tl.float32:
        at = (at >> 32).to(tl.int32)
    return at


@triton.constexpr_function
def _coefficient(form, order, piece, power):
    return (form.method.slopes if order else form.method.pieces)[piece][power]


@triton.jit
def _piecewise(distance, FORM: tl.constexpr, ORDER: tl.constexpr):
    """The method's weight, or for order 1 its slope. Both are 0 past the last piece."""
    value, step = tl.zeros_like(distance), tl.full(distance.shape, FORM.method.step, distance.dtype)
    for k in tl.static_range(FORM.pieces - 1, -1, -1):
        u = distance - k * step
        piece = tl.full(u.shape, _coefficient(FORM, ORDER, k, FORM.degree - ORDER), u.dtype)
        for n in tl.static_range(FORM.degree - ORDER - 1, -1, -1):
            piece = tl.fma(piece, u, tl.full(u.shape, _coefficient(FORM, ORDER, k, n), u.dtype))
        value = tl.where(distance < (k + 1) * step, piece, value)
    return value


@triton.jit
def _unit(like):
    """The pixels in one unit of a settled position."""
    return tl.full(like.shape, 2.0**-23 if like.dtype == tl.float32 else 2.0**-55, like.dtype)


@triton.jit
def _weight(offset, FORM: tl.constexpr):
    if FORM.degree == 1:  # The hat needs no choice of a piece.
        one = tl.full(offset.shape, 1, offset.dtype)
        weight = tl.maximum(tl.fma(tl.abs(offset), -_unit(offset), one), 0)
    else:
        weight = _piecewise(tl.abs(offset) * _unit(offset), FORM, 0)
    return weight


@triton.jit
def _slope(offset, FORM: tl.constexpr):
    """The weight's derivative. On a kink it is the mean of the two one-sided ones."""
    distance = tl.abs(offset) * _unit(offset)
    slope = _piecewise(distance, FORM, 1)
    if FORM.kinks:
        slope = tl.where(distance == 0, 0, tl.where(distance == 1, -0.5, slope))
    return tl.where(offset < 0, -slope, slope)


@triton.jit
def _entry(down, across, i, j, motion, FORM: tl.constexpr):
    """The matrix entry for output (i, j), which reads so many units from an input."""
    row_weight, column_weight = _weight(down, FORM), _weight(across, FORM)
    if FORM.derivative:
        row_speed, column_speed, cos, sin = motion
        y, x = i.to(down.dtype), j.to(down.dtype)
        by_row = _slope(down, FORM) * tl.fma(cos, x, tl.fma(-sin, y, row_speed))
        by_column = _slope(across, FORM) * tl.fma(-sin, x, tl.fma(-cos, y, column_speed))
        entry = tl.fma(by_row, column_weight, by_column * row_weight)
    else:
        entry = row_weight * column_weight
    return entry


@triton.jit
def _holds(size, index):
    return index.to(tl.uint32) < size.to(tl.uint32)


@triton.jit
def _add_tap(total, sees, source, window, a, b, FORM: tl.constexpr):
    """Add row `a` and column `b` of each pixel's window. A tap of weight zero is not read."""
    steps, sides, corner, i, j, row, column, cos, sin, motion, fill = window
    top, left = corner
    real: tl.constexpr = total.dtype
    pixel: tl.constexpr = 2.0**23 if real == tl.float32 else 2.0**55
    if FORM.adjoint:
        i, j = top + a, left + b
        row, column = row + (cos * a + sin * b), column + (cos * b - sin * a)
    if FORM.rounds:  # An output reads one input.
        weight = tl.where((row | column) >> BITS == 0, 1, 0).to(real)
    else:
        if FORM.adjoint:
            down = _settled(row, real, FORM.kinks).to(real)
            across = _settled(column, real, FORM.kinks).to(real)
        else:
            down, across = row.to(real) - a * pixel, column.to(real) - b * pixel
        weight = _entry(down, across, i, j, motion, FORM)
    is_read = (weight != 0) & _holds(sides[0], top + a) & _holds(sides[1], left + b)
    other = tl.where(weight != 0, fill, 0) if FORM.fills else 0
    value = tl.load(source + (steps[0] * (top + a) + steps[1] * (left + b)), is_read, other)
    return tl.fma(weight, value, total), sees | is_read


@triton.jit
def _sum(source, window, FORM: tl.constexpr):
    """The weighted sum over each pixel's window."""
    side: tl.constexpr = FORM.side
    fill = window[-1]
    total, sees = tl.zeros_like(fill), tl.zeros(fill.shape, tl.int1)
    if FORM.unrolled == 2:
        for k in tl.static_range(side * side):
            total, sees = _add_tap(total, sees, source, window, k // side, k % side, FORM)
    elif FORM.unrolled == 1:
        for a in range(side):
            for b in tl.static_range(side):
                total, sees = _add_tap(total, sees, source, window, a, b, FORM)
    else:
        for a in range(side):
            for b in range(side):
                total, sees = _add_tap(total, sees, source, window, a, b, FORM)
    if FORM.fills:  # An output that sees only the fill is exactly the fill.
        total = tl.where(sees, total, fill)
    return total


def _unspecialised(function):
    """Compile once for all sizes, strides and addresses."""
    parameters = inspect.signature(function).parameters
    return triton.jit(function, do_not_specialize=[name for name in parameters if name.islower()])


# fmt: off
@_unspecialised
def gather(
    source, source_step, source_row_step, source_column_step, source_height, source_width,
    target, target_step, target_row_step, target_column_step, height, width,
    images, group, fill_real: tl.float64, fill_imaginary: tl.float64,
    angle: tl.float64, cy: tl.float64, cx: tl.float64, sy: tl.float64, sx: tl.float64,
    spin: tl.float64, dcy: tl.float64, dcx: tl.float64, dsy: tl.float64, dsx: tl.float64,
    rounding: tl.float64, angles: tl.int64, centers: tl.int64, shifts: tl.int64, rates: tl.int64,
    pose_step, singles, FORM: tl.constexpr,
):
    # fmt: on
    """The kernel of every operator: a program makes one tile of the target in a group of images.

    The images' steps are in real numbers. The pose comes as the fields of `launch.Poses`.
    """
    real: tl.constexpr = target.dtype.element_ty
    first = (tl.program_id(2).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * group
    if first >= images:  # The grid's last layer may have programs to spare.
        return

    if (angles | centers | shifts | rates) != 0:
        skip = first * pose_step  # Only a table has a step, and that has every part.
        angle = _number(angle, angles + skip, 0, singles & 1)
        cy = _number(cy, centers + skip, 0, singles & 2)
        cx = _number(cx, centers + skip, 1, singles & 2)
        sy = _number(sy, shifts + skip, 0, singles & 4)
        sx = _number(sx, shifts + skip, 1, singles & 4)
        if FORM.derivative:
            spin = _number(spin, rates + skip, 0, singles & 8)
            dcy = _number(dcy, rates + skip, 1, singles & 8)
            dcx = _number(dcx, rates + skip, 2, singles & 8)
            dsy = _number(dsy, rates + skip, 3, singles & 8)
            dsx = _number(dsx, rates + skip, 4, singles & 8)

    # Output (i, j) reads at (row + c i + s j, column - s i + c j).
    c, s, versine = _turn(angle, rounding)
    row = versine * cy - s * cx - (c * sy + s * sx)
    column = versine * cx + s * cy - (c * sx - s * sy)
    motion = (
        spin * (s * (cy + sy) - c * (cx + sx)) + versine * dcy - s * dcx - (c * dsy + s * dsx),
        spin * (c * (cy + sy) + s * (cx + sx)) + versine * dcx + s * dcy - (c * dsx - s * dsy),
        c * spin,
        s * spin,
    )
    motion = motion[0].to(real), motion[1].to(real), motion[2].to(real), motion[3].to(real)
    far = (source_height.to(tl.int64) + source_width + height + width).to(tl.float64) * 2 + 8
    in_sight = (tl.abs(row) < far) & (tl.abs(column) < far)
    permutes = (c * s == 0) & (row == tl.floor(row)) & (column == tl.floor(column))

    element = tl.arange(0, FORM.planes * SQUARE * SQUARE)
    plane, pixel = element // (SQUARE * SQUARE), element % (SQUARE * SQUARE)
    # A plane past the last image reads that one again, which spares every load a test.
    last = tl.minimum(images - first, group).to(tl.int32) - 1
    image = first + tl.minimum(plane // FORM.lanes, last)
    source += image * source_step + plane % FORM.lanes
    target += image * target_step + plane % FORM.lanes
    is_stored = plane // FORM.lanes <= last
    fill = tl.where(plane % FORM.lanes == 0, fill_real.to(real), fill_imaginary.to(real))
    sides = source_height, source_width
    if not in_sight:  # Every tap misses an image with no rows.
        is_finite = 0 * angle + 0 * cy + 0 * cx + 0 * sy + 0 * sx == 0
        nan = tl.full((), NAN, tl.int32).to(tl.float32, bitcast=True).to(real)
        fill, sides = tl.where(is_finite, fill, nan), (source_height * 0, source_width)
        c, s, row, column = tl.zeros_like(c), tl.zeros_like(c), tl.zeros_like(c), tl.zeros_like(c)
    copies = (permutes & FORM.moves) | ~in_sight

    # The windows' corners follow the map, or for an adjoint its inverse, from a whole anchor.
    across = tl.cdiv(width, TILE).to(tl.uint32)
    tile = tl.program_id(0).to(tl.uint32)
    tile_top, tile_left = (tile // across * TILE).to(tl.int32), (tile % across * TILE).to(tl.int32)
    cos, sin = (c * (1.0 * ONE)).to(tl.int64), (s * (1.0 * ONE)).to(tl.int64)
    # Half of the last bit that float32 keeps makes dropping the others a rounding.
    half: tl.constexpr = 2**31 if real == tl.float32 and not FORM.kinks else 0
    bias: tl.constexpr = ONE // 2 + SNAP if FORM.rounds else half
    row_start, column_start = _fixed(row) + bias, _fixed(column) + bias
    if FORM.adjoint:
        lead = tl.where(copies, 0.5, 1 - FORM.side / 2)
        row, column = s * column - c * row + lead, -s * row - c * column + lead
        s, slant, row_base, column_base = -s, -sin, _fixed(row), _fixed(column)
    else:
        slant, row_base, column_base = sin, row_start, column_start
    anchor_row = (row + c * tile_top + s * tile_left).to(tl.int32)
    anchor_column = (column - s * tile_top + c * tile_left).to(tl.int32)
    row_base -= anchor_row.to(tl.int64) << BITS
    column_base -= anchor_column.to(tl.int64) << BITS

    # A warp covers 8 x 4 pixels, which read few cache lines at any angle.
    y, x = pixel // 8 % SQUARE, pixel % 8 + pixel // (8 * SQUARE) * 8
    steps = source_row_step.to(tl.int64), source_column_step.to(tl.int64)
    snaps: tl.constexpr = FORM.kinks and not FORM.adjoint
    bits: tl.constexpr = 23 if real == tl.float32 else BITS
    for square_top in range(tile_top, tl.minimum(tile_top + TILE, height), SQUARE):
        for square_left in range(tile_left, tl.minimum(tile_left + TILE, width), SQUARE):
            i, j = square_top + y, square_left + x
            at_row = _settled(row_base + cos * i + slant * j, real, snaps)
            at_column = _settled(column_base - slant * i + cos * j, real, snaps)
            top = anchor_row + (at_row >> bits).to(tl.int32)
            left = anchor_column + (at_column >> bits).to(tl.int32)
            if FORM.adjoint:  # Where the window's first output reads, counted from this input.
                down = row_start + cos * top + sin * left - (i.to(tl.int64) << BITS)
                along = column_start - sin * top + cos * left - (j.to(tl.int64) << BITS)
            else:
                down = (at_row & (2**bits - 1)) - FORM.first_tap * 2**bits
                along = (at_column & (2**bits - 1)) - FORM.first_tap * 2**bits
            corner = top + FORM.first_tap, left + FORM.first_tap
            window = steps, sides, corner, i, j, down, along, cos, sin, motion, fill
            place = i.to(tl.int64) * target_row_step + j.to(tl.int64) * target_column_step
            own_source, own_target = source, target + place
            # The compiler moves the weights out of this loop.
            for _ in range(last + 1 if FORM.loops else 1):
                # A copy keeps every bit, where arithmetic would rewrite zeros and NaNs.
                if (FORM.rounds and not FORM.adjoint) or copies:
                    is_inside = _holds(sides[0], top) & _holds(sides[1], left)
                    offset = steps[0] * top + steps[1] * left
                    total = tl.load(own_source + offset, is_inside, fill)
                else:
                    total = _sum(own_source, window, FORM)
                tl.store(own_target, total, is_stored & (i < height) & (j < width))
                own_source, own_target = own_source + source_step, own_target + target_step
