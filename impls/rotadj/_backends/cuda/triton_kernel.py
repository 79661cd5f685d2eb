# mypy: disable-error-code="no-untyped-def"
"""The Triton kernel. Every operator gathers, so there are no atomics.

A program makes a tile of the target, square by square, in a group of images with one pose. Its
tensors have a row for each plane, which is an image or one part of a complex one, and a column for
each pixel. So a weight is made once for all planes. Triton reads annotations as types of its own,
which is why most parameters have none.

A position is a 64-bit integer with 55 bits of fraction, and wraps round every 512 pixels. It is
exactly linear in the output's row and column, so forward and adjoint agree on every tie and kink.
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
    """A number as a position."""
    whole = tl.floor(value)
    return (whole.to(tl.int64) << BITS) + ((value - whole) * (1.0 * ONE)).to(tl.int64)


@triton.jit
def _settled(at, real: tl.constexpr, KINKS: tl.constexpr):
    """A position in as many bits as `real` can use, on a kink if it is within SNAP of one."""
    if KINKS:
        at += SNAP
        fraction = at & (ONE - 1)
        # Dropping bits must not put on a kink what is off it.
        least: tl.constexpr = 2**32 if real == tl.float32 else 0
        kept = tl.where(fraction <= 2 * SNAP, 0, tl.maximum(fraction - SNAP, least))
        at += kept - fraction
    if real == tl.float32:
        at = (at >> 32).to(tl.int32)
    return at


@triton.jit
def _piecewise(distance, STEP: tl.constexpr, PIECES: tl.constexpr):
    """A function from its polynomial pieces, as in `methods.Method`. It is 0 past the last."""
    value = tl.zeros_like(distance)
    for k in tl.static_range(len(PIECES) - 1, -1, -1):
        u = distance - k * STEP
        piece = tl.full(u.shape, PIECES[k][len(PIECES[k]) - 1], u.dtype)
        for n in tl.static_range(len(PIECES[k]) - 2, -1, -1):
            piece = tl.fma(piece, u, tl.full(u.shape, PIECES[k][n], u.dtype))
        value = tl.where(distance < (k + 1) * STEP, piece, value)
    return value


@triton.jit
def _weight(offset, PIECES: tl.constexpr):
    if len(PIECES[1]) == 1:  # The hat needs no choice of a piece.
        weight = tl.maximum(1 - tl.abs(offset), 0)
    else:
        weight = _piecewise(tl.abs(offset), PIECES[0], PIECES[1])
    return weight


@triton.jit
def _slope(offset, PIECES: tl.constexpr, KINKS: tl.constexpr):
    """The weight's derivative. On a kink it is the mean of the two one-sided ones."""
    distance = tl.abs(offset)
    slope = _piecewise(distance, PIECES[0], PIECES[2])
    if KINKS:
        slope = tl.where(distance == 0, 0, tl.where(distance == 1, -0.5, slope))
    return tl.where(offset < 0, -slope, slope)


@triton.jit
def _entry(
    down, across, i, j, motion, PIECES: tl.constexpr, DERIVATIVE: tl.constexpr, KINKS: tl.constexpr
):
    """The matrix entry for output (i, j), which reads so far down and across from an input."""
    row_weight, column_weight = _weight(down, PIECES), _weight(across, PIECES)
    if DERIVATIVE:
        row_speed, column_speed, cos, sin = motion
        y, x = i.to(down.dtype), j.to(down.dtype)
        by_row = _slope(down, PIECES, KINKS) * tl.fma(cos, x, tl.fma(-sin, y, row_speed))
        by_column = _slope(across, PIECES, KINKS) * tl.fma(-sin, x, tl.fma(-cos, y, column_speed))
        entry = tl.fma(by_row, column_weight, by_column * row_weight)
    else:
        entry = row_weight * column_weight
    return entry


@triton.jit
def _holds(size, index):
    return index.to(tl.uint32) < size.to(tl.uint32)


@triton.jit
def _add_tap(total, sees, window, a, b, FORM: tl.constexpr, PIECES: tl.constexpr):
    """Add row `a` and column `b` of each pixel's window. A tap of weight zero is not read."""
    ADJOINT: tl.constexpr = FORM[0]
    corner, steps, sides, top, left, i, j, row, column, cos, sin, motion, fill = window
    real: tl.constexpr = total.dtype
    unit: tl.constexpr = 2.0**-23 if real == tl.float32 else 2.0**-55
    if ADJOINT:
        i, j = top + a, left + b
        row, column = row + (cos * a + sin * b), column + (cos * b - sin * a)
    if FORM[2]:  # The method rounds, so an output reads one input.
        weight = tl.where((row | column) >> BITS == 0, 1, 0).to(real)
    else:
        if ADJOINT:
            down = _settled(row, real, FORM[3]).to(real) * unit
            across = _settled(column, real, FORM[3]).to(real) * unit
        else:
            down, across = row.to(real) * unit - a, column.to(real) * unit - b
        weight = _entry(down, across, i, j, motion, PIECES, FORM[1], FORM[3])
    is_read = (weight != 0) & _holds(sides[0], top + a) & _holds(sides[1], left + b)
    other = tl.zeros_like(total) if ADJOINT else tl.where(weight != 0, fill, 0)
    value = tl.load(corner + (steps[0] * a + steps[1] * b), is_read, other)
    return tl.fma(tl.broadcast_to(weight, total.shape), value, total), sees | is_read


@triton.jit
def _sum(total, window, FORM: tl.constexpr, PIECES: tl.constexpr, SIDE: tl.constexpr):
    """The weighted sum over each pixel's window, and whether that read the image at all."""
    sees = tl.zeros(window[3].shape, tl.int1)
    if SIDE <= 3:
        for k in tl.static_range(SIDE * SIDE):
            total, sees = _add_tap(total, sees, window, k // SIDE, k % SIDE, FORM, PIECES)
    else:
        for a in range(SIDE):
            for b in tl.static_range(SIDE):
                total, sees = _add_tap(total, sees, window, a, b, FORM, PIECES)
    return total, sees


def _unspecialised(function):
    """Compile once for all sizes, strides and addresses."""
    parameters = inspect.signature(function).parameters
    return triton.jit(function, do_not_specialize=[name for name in parameters if name.islower()])


# fmt: off
@_unspecialised
def gather(
    source, source_step, source_row_step, source_column_step, source_height, source_width,
    target, target_step, target_row_step, target_column_step, height, width,
    images, fill_real: tl.float64, fill_imaginary: tl.float64,
    angle: tl.float64, cy: tl.float64, cx: tl.float64, sy: tl.float64, sx: tl.float64,
    spin: tl.float64, dcy: tl.float64, dcx: tl.float64, dsy: tl.float64, dsx: tl.float64,
    rounding: tl.float64, angles: tl.int64, centers: tl.int64, shifts: tl.int64, rates: tl.int64,
    pose_step, singles,
    ADJOINT: tl.constexpr, DERIVATIVE: tl.constexpr, ROUNDS: tl.constexpr, KINKS: tl.constexpr,
    MOVES: tl.constexpr, PIECES: tl.constexpr, FIRST_TAP: tl.constexpr, SIDE: tl.constexpr,
    GROUP: tl.constexpr, LANES: tl.constexpr,
):
    # fmt: on
    """The images' steps are in real numbers. The pose comes as the fields of `launch.Poses`."""
    real: tl.constexpr = target.dtype.element_ty
    first = (tl.program_id(2).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * GROUP
    if first >= images:  # The grid's last layer may have programs to spare.
        return

    if (angles | centers | shifts | rates) != 0:
        skip = first * pose_step  # Only a table has a step, and that has every part.
        angle = _number(angle, angles + skip, 0, singles & 1)
        cy = _number(cy, centers + skip, 0, singles & 2)
        cx = _number(cx, centers + skip, 1, singles & 2)
        sy = _number(sy, shifts + skip, 0, singles & 4)
        sx = _number(sx, shifts + skip, 1, singles & 4)
        if DERIVATIVE:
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

    plane = tl.arange(0, GROUP * LANES)[:, None]
    # A plane past the last image reads that one again, which spares every load a test.
    image = first + tl.minimum(plane // LANES, tl.minimum(images - 1 - first, GROUP).to(tl.int32))
    source += image * source_step + plane % LANES
    target += image * target_step + plane % LANES
    is_stored = first + plane // LANES < images
    fill = tl.where(plane % LANES == 0, fill_real.to(real), fill_imaginary.to(real))
    sides = source_height, source_width
    if not in_sight:  # Every tap misses an image with no rows.
        is_finite = 0 * angle + 0 * cy + 0 * cx + 0 * sy + 0 * sx == 0
        nan = tl.full((), NAN, tl.int32).to(tl.float32, bitcast=True).to(real)
        fill, sides = tl.where(is_finite, fill, nan), (source_height * 0, source_width)
        c, s, row, column = tl.zeros_like(c), tl.zeros_like(c), tl.zeros_like(c), tl.zeros_like(c)
    copies = (ROUNDS and not ADJOINT) | (MOVES & permutes) | ~in_sight

    # The windows' corners follow the map, or for an adjoint its inverse, from a whole anchor.
    across = tl.cdiv(width, TILE).to(tl.uint32)
    tile = tl.program_id(0).to(tl.uint32)
    tile_top, tile_left = (tile // across * TILE).to(tl.int32), (tile % across * TILE).to(tl.int32)
    cos, sin = (c * (1.0 * ONE)).to(tl.int64), (s * (1.0 * ONE)).to(tl.int64)
    # Half of the last bit that float32 keeps makes dropping the others a rounding.
    half: tl.constexpr = 2**31 if real == tl.float32 and not KINKS else 0
    bias: tl.constexpr = ONE // 2 + SNAP if ROUNDS else half
    row_start, column_start = _fixed(row) + bias, _fixed(column) + bias
    if ADJOINT:
        lead = tl.where(copies, 0.5, 1 - SIDE / 2)
        row, column = s * column - c * row + lead, -s * row - c * column + lead
        s, slant, row_base, column_base = -s, -sin, _fixed(row), _fixed(column)
    else:
        slant, row_base, column_base = sin, row_start, column_start
    anchor_row = (row + c * tile_top + s * tile_left).to(tl.int32)
    anchor_column = (column - s * tile_top + c * tile_left).to(tl.int32)
    row_base -= anchor_row.to(tl.int64) << BITS
    column_base -= anchor_column.to(tl.int64) << BITS

    # A warp covers 8 x 4 pixels, which read few cache lines at any angle.
    pixel = tl.arange(0, SQUARE * SQUARE)[None, :]
    y, x = pixel // 8 % SQUARE, pixel % 8 + pixel // (8 * SQUARE) * 8
    steps = source_row_step.to(tl.int64), source_column_step.to(tl.int64)
    bits: tl.constexpr = 23 if real == tl.float32 else BITS
    for square_top in range(tile_top, tl.minimum(tile_top + TILE, height), SQUARE):
        for square_left in range(tile_left, tl.minimum(tile_left + TILE, width), SQUARE):
            i, j = square_top + y, square_left + x
            at_row = _settled(row_base + cos * i + slant * j, real, KINKS and not ADJOINT)
            at_column = _settled(column_base - slant * i + cos * j, real, KINKS and not ADJOINT)
            top = anchor_row + (at_row >> bits).to(tl.int32)
            left = anchor_column + (at_column >> bits).to(tl.int32)
            total = tl.zeros((GROUP * LANES, SQUARE * SQUARE), real)
            if copies:  # A copy keeps every bit, where arithmetic would rewrite zeros and NaNs.
                is_inside = _holds(sides[0], top) & _holds(sides[1], left)
                total = tl.load(source + (steps[0] * top + steps[1] * left), is_inside, fill)
            elif ADJOINT or not ROUNDS:
                if ADJOINT:  # Where the window's first output reads, counted from this input.
                    down = row_start + cos * top + sin * left - (i.to(tl.int64) << BITS)
                    along = column_start - sin * top + cos * left - (j.to(tl.int64) << BITS)
                else:
                    top, left = top + FIRST_TAP, left + FIRST_TAP
                    down = (at_row & (2**bits - 1)) - FIRST_TAP * 2**bits
                    along = (at_column & (2**bits - 1)) - FIRST_TAP * 2**bits
                corner = source + (steps[0] * top + steps[1] * left)
                window = corner, steps, sides, top, left, i, j, down, along, cos, sin, motion, fill
                total, sees = _sum(total, window, (ADJOINT, DERIVATIVE, ROUNDS, KINKS), PIECES, SIDE)
                if not ADJOINT:  # An output that sees only the fill is exactly the fill.
                    total = tl.where(sees, total, fill)
            place = i.to(tl.int64) * target_row_step + j.to(tl.int64) * target_column_step
            tl.store(target + place, total, is_stored & (i < height) & (j < width))
