"""`scipy.ndimage.rotate`, and the adjoint that SciPy lacks, on any array that rotadj takes.

from rotadj.ndimage import rotate
"""

import math
import operator
import sys
import warnings
from collections.abc import Hashable, Sequence
from itertools import product
from typing import cast

import numpy as np

from rotadj._api import as_array, front_end
from rotadj._arrays import rounding
from rotadj._arrays.kinds import is_dask_array, is_instance, is_jax_array, is_jax_tracer, kind_of
from rotadj._model.job import job_of
from rotadj._model.methods import CROPPED, SNAP
from rotadj._model.operation import Operation
from rotadj._model.types import INTEGERS, ArrayLike, DType, Pair, SameKind, Shape
from rotadj._plan import arguments, fills, layout
from rotadj._plan.arguments import NO_SHIFT, Pose, Request
from rotadj._plan.fills import Fill
from rotadj._plan.plans import MOST_PLANS, Plan, plan_for

__all__ = ["rotate", "rotate_adjoint"]

_HEADROOM = 64
"""A bound on the factor by which a spline's coefficients may overshoot its fill."""

_MODES = {
    "constant": CROPPED,
    "grid-constant": "constant",
    "nearest": "edge",
    "mirror": "reflect",
    "reflect": "symmetric",
    "grid-mirror": "symmetric",
    "grid-wrap": "wrap",
    "wrap": "reflect",  # That shows every other tile.
}
"""The mode in rotadj for each of SciPy's."""

_NUMBERS = {int, float, np.float64, np.float32, np.int64}
_PLAIN = {type(None), type, str, bool, *_NUMBERS}
"""The types of option that may be in a key: fixed, and equal only if they mean the same."""

_known: dict[Hashable, tuple[Plan, Fill]] = {}
"""The plan and the fill of earlier calls on NumPy's arrays, whose checks are then skipped."""


def rotate(
    input: ArrayLike,
    angle: ArrayLike,
    axes: tuple[int, int] = (1, 0),
    reshape: bool = True,
    output: object = None,
    order: int = 3,
    mode: str = "constant",
    cval: complex = 0.0,
    prefilter: bool = True,
) -> SameKind:
    """Turn an array by `angle` degrees in the plane of `axes`, as `scipy.ndimage.rotate` does.

    Args:
        input: The array. The result is of the same kind. A tensor keeps its gradients.
        axes: The two axes of the plane, in either order.
        reshape: Whether the result grows to hold the whole input.
        output: The result's dtype, or an array to write it into. By default, the input's dtype.
        order: The order of the spline, from 0 to 5.
        mode: How the input goes on beyond its border, by SciPy's names.
        cval: The value beyond the border, in the modes "constant" and "grid-constant".
        prefilter: Whether the spline goes through the pixels. Without it, orders over 1 blur.
    """
    if type(input) is not np.ndarray and _is_compiled(input):
        from rotadj._frontends import compiled

        angle = angle if reshape or mode == "wrap" else compiled.as_tensor(angle)
        options = tuple(axes), reshape, compiled.graphable(output), order, mode, cval, prefilter
        return compiled.in_one_node(__name__, "rotate", input, angle, *options)
    key = _key(input, angle, axes, reshape, output, order, mode, cval, prefilter)
    if known := _known.get(key):
        return _repeated(*known, input, angle, output)
    x = as_array(_unmasked(input), "input", output if _is_array(output) else None)
    turn = _radians(angle)
    request = _request(Operation.FORWARD, x.shape, axes, order, mode, prefilter)
    if reshape:
        pose = Pose(_value(turn, "reshape=True"), "middle")
        request = layout.expanded(request._replace(output_shape="expand"), x.shape, pose)
    shape = layout.layout_of(request, tuple(x.shape), Pose(0.0, "middle"), None).result
    out, dtype = _output(_unmasked(output), x, shape)
    fill = fills.as_numbers(_unmasked(cval)) if mode in ("constant", "grid-constant") else 0
    working, fill = _working(dtype, fill, order)
    request = request._replace(dtype=working)
    if mode == "wrap":
        result = _wrapped(request, x, turn, shape)
    elif working == dtype:
        result = _apply(request, x, turn, fill, out)
        if out is not None or output is None or not _is_complex(x.dtype):  # The rest may warn.
            _remember(key, request, x, out, fill)
        return result if out is None else output
    else:
        result = _apply(request, x, turn, fill)
    if out is None:
        return result if working == dtype else _converted(result, dtype)
    rounding.store(out, result)
    return output


def rotate_adjoint(
    input: ArrayLike,
    angle: ArrayLike,
    input_shape: Shape,
    axes: tuple[int, int] = (1, 0),
    order: int = 3,
    mode: str = "constant",
    prefilter: bool = True,
) -> SameKind:
    """Apply the transpose of `rotate` at `cval=0`, to an array with the shape of its result.

    `input_shape` is that of `rotate`'s input. The two shapes show whether it reshaped.
    """
    if _is_compiled(input):
        from rotadj._frontends import compiled

        angle = angle if mode == "wrap" else compiled.as_tensor(angle)
        options = tuple(input_shape), tuple(axes), order, mode, prefilter
        return compiled.in_one_node(__name__, "rotate_adjoint", input, angle, *options)
    sizes = input_shape if type(input_shape) is tuple else [input_shape]
    settings = order, mode, prefilter, Operation.ADJOINT.value, *sizes
    key = _key(input, angle, axes, False, None, *settings)
    if known := _known.get(key):
        return _repeated(*known, input, angle, None)
    y, turn = as_array(_unmasked(input), "input"), _radians(angle)
    input_shape = arguments.as_integers(input_shape, "input_shape")
    request = _request(Operation.ADJOINT, input_shape, axes, order, mode, prefilter)
    request = request._replace(input_shape=input_shape)
    if mode == "wrap":
        return _wrapped(request, y, turn, y.shape)
    result = _apply(request, y, turn)
    _remember(key, request, y, None, 0)
    return result


def _key(x: SameKind, angle: SameKind, axes: Sequence[int], *options: SameKind) -> Hashable:
    """The key of a call in `_known`, or None if the call must go the long way.

    It holds all that the call's checks and plan depend on. `reshape` and `output` come first.
    """
    reshape, output = options[:2]
    is_plain = type(x) is np.ndarray and type(axes) in (tuple, list) and type(angle) in _NUMBERS
    given = type(output) is np.ndarray and kind_of(output).key(output)
    if not (is_plain and math.isfinite(angle)) or (given and kind_of(x).overlap(x, output)):
        return None
    wanted = None if given else output.str if isinstance(output, np.dtype) else output
    values = wanted, reshape, *axes, *options[2:]
    if not _PLAIN.issuperset(types := tuple(map(type, values))):
        return None
    try:
        sides = reshape and layout.holding_sides(_radians(angle), *[x.shape[n] for n in axes])
    except (IndexError, TypeError):  # The checks will name the fault.
        return None
    return x.shape, x.strides, x.dtype, x.flags.num, given, sides, values, types


def _remember(key: Hashable, request: Request, x: SameKind, out: SameKind, fill: Fill) -> None:
    """Keep a call's plan and fill under its key, if it has one."""
    if len(_known) >= MOST_PLANS:
        _known.clear()
    if key:
        plan = plan_for(request, x, (0.0, "middle", None), out)
        _known[key] = plan, fills.fitted(fill, plan.call.dtype)


def _repeated(plan: Plan, fill: Fill, x: SameKind, angle: SameKind, output: object) -> SameKind:
    """Do a call again with its known plan, and no checks."""
    out = output if type(output) is np.ndarray else plan.allocate()
    pose = _radians(angle), "middle", None
    plan.step(job_of((x, out, plan.table(pose, None), fill, False)))
    return out


def _is_compiled(x: object) -> bool:
    """Whether Dynamo is tracing. It cannot follow the checks, which use NumPy."""
    return is_instance(x, "torch", "Tensor") and sys.modules["torch"].compiler.is_dynamo_compiling()


def _apply(
    request: Request, x: SameKind, turn: SameKind, fill: object = 0, out: SameKind = None
) -> SameKind:
    return front_end(x)(request, x, turn, "middle", NO_SHIFT, fill, out)


def _unmasked(value: SameKind) -> SameKind:
    """A masked array's data, if its mask hides nothing, as SciPy takes it. Other values stay."""
    is_clear = is_instance(value, "numpy.ma", "MaskedArray") and not value.mask.any()
    return value.data if is_clear else value


def _radians(degrees: SameKind) -> SameKind:
    if type(degrees) in _NUMBERS:
        return math.radians(float(degrees) % 360)
    if np.ndim(degrees):
        raise ValueError("angle must be one number; rotadj.rotate takes an array of them")
    if is_instance(degrees, "torch", "Tensor"):
        return degrees.double() % 360 * (math.pi / 180)
    if is_jax_tracer(degrees):
        return degrees.astype(float) % 360 * (math.pi / 180)
    if getattr(degrees, "unit", None) or getattr(degrees, "units", None):
        raise TypeError("angle carries a unit, which would be lost; pass plain degrees")
    return math.radians(float(degrees) % 360)


def _value(turn: SameKind, needer: str) -> float:
    """The angle as a number, for an option whose shapes depend on it."""
    if is_jax_tracer(turn):
        from rotadj._frontends import jax_arrays

        turn = jax_arrays.value_of(turn, needer)
    elif not isinstance(turn, float):
        from rotadj._frontends import recording

        turn = recording.value_of(turn, needer)
    return float(arguments.checked_pose(turn, "middle", None).angle)


def _working(dtype: DType, fill: Fill, order: int) -> tuple[DType, Fill]:
    """The dtype to rotate into, and its fill. SciPy blends `cval` in float64, and converts last."""
    if isinstance(fill, np.ndarray):
        return dtype, fill
    if fills.holds(dtype, fill if dtype in INTEGERS or order == 0 else _HEADROOM * fill):
        return dtype, fill
    if dtype in INTEGERS and order == 0 and not fill.imag:  # Labels must not pass through a float.
        return dtype, rounding.converted(np.array([float(fill.real)]), dtype).item()
    return "complex128" if _is_complex(dtype) else "float64", fill


def _converted(result: SameKind, dtype: DType) -> SameKind:
    if is_jax_array(result) or is_dask_array(result):  # Their front ends round in a turn by 0.
        return _apply(Request(Operation.FORWARD, "nearest", dtype=dtype), result, 0.0)
    with np.errstate(over="ignore"):
        return rounding.converted(result, dtype)


def _request(
    operation: Operation, shape: Shape, axes: Sequence[int], order: int, mode: str, prefilter: bool
) -> Request:
    """Check SciPy's options, with its own errors and words, and make them a `Request`."""
    if len(shape) < 2:
        raise ValueError("input array should be at least 2D")
    if len(axes := list(axes)) != 2:
        raise ValueError("axes should contain exactly two values")
    if not all(float(axis).is_integer() for axis in axes):
        raise ValueError("axes should contain only integer values")
    plane = sorted(int(axis) + len(shape) * (axis < 0) for axis in axes)
    if not 0 <= plane[0] < plane[1] < len(shape):
        raise ValueError("invalid rotation plane specified")
    if not 0 <= order <= 5:
        raise RuntimeError("spline order not supported")
    if mode not in _MODES:
        raise RuntimeError("boundary mode not supported")
    smooth = f"{'spline' if prefilter else '_basis'}{operator.index(order)}"
    method = {0: "nearest", 1: "bilinear"}.get(order, smooth)
    return Request(operation, method, (plane[0], plane[1]), mode=_MODES[mode])


def _output(output: SameKind, x: SameKind, shape: Shape) -> tuple[SameKind, DType]:
    """The array that `output` gives, or None, and the result's dtype, by SciPy's rules."""
    is_array = _is_array(output)
    if is_array and tuple(output.shape) != shape:
        raise RuntimeError("output shape not correct")
    own = arguments.as_dtype(x.dtype) if output is None or _is_complex(x.dtype) else ""
    try:
        dtype = own if output is None else arguments.as_dtype(output.dtype if is_array else output)
    except TypeError:
        raise RuntimeError("output must have numeric dtype") from None
    if _is_complex(own) and not _is_complex(dtype):
        if is_array or isinstance(output, str):
            raise RuntimeError("output must have complex dtype")
        warnings.warn("promoting specified output dtype to complex", stacklevel=3)
        dtype = np.promote_types(dtype, np.complex64).name
    return output if is_array else None, dtype


def _is_array(output: object) -> bool:
    return hasattr(output, "shape") and not isinstance(output, type | np.dtype)


def _is_complex(dtype: object) -> bool:
    return "complex" in str(dtype)


def _wrapped(request: Request, x: SameKind, turn: SameKind, shape: Shape) -> SameKind:
    """Do a call in SciPy's mode "wrap".

    That lays the last pixel on the first. Along each axis, `reflect` shows the even tiles as they
    are, so each output is chosen from at most four rotations.
    """
    (rows, columns), angle = cast(Shape, request.axes), _value(turn, "mode 'wrap'")
    inputs = request.input_shape or x.shape
    periods = int(inputs[rows]) - 1, int(inputs[columns]) - 1
    cos, sin = math.cos(angle), math.sin(angle)
    index = tuple(slice(None) if n in (rows, columns) else None for n in range(len(shape)))
    offsets = [np.arange(int(shape[n])) - (int(shape[n]) - 1) / 2 for n in (rows, columns)]
    if is_dask_array(x):  # A mask is as large as an image.
        offsets = [sys.modules["dask.array"].from_array(each, 2048) for each in offsets]

    def choices(steps: Pair, period: int) -> list[tuple[int, SameKind]]:
        """The offsets along one axis, each with the outputs that need it."""
        reach = sum(abs(a) * (len(b) - 1) / 2 for a, b in zip(steps, offsets, strict=True))
        if period < 1 or reach <= period / 2 + SNAP:
            return [(0, np.True_)]
        down, across = (a / period * b for a, b in zip(steps, offsets, strict=True))
        tiles = np.ceil(abs(down[:, None] + across) - (0.5 + SNAP / period))
        is_odd = (tiles.astype(np.int32) & 1).astype(bool)[index]
        return [(0, ~is_odd), (period, is_odd)]

    result, ways = None, product(choices((cos, sin), periods[0]), choices((-sin, cos), periods[1]))
    for (down, in_rows), (across, in_columns) in ways:
        center, mask = (periods[0] / 2 - down, periods[1] / 2 - across), in_rows & in_columns
        source = _where(mask, x, 0) if request.operation.is_adjoint and mask.ndim else x
        term = front_end(x)(request, source, turn, center, (down, across), 0, None)
        if result is None:
            result = term
        else:
            result = result + term if request.operation.is_adjoint else _where(mask, term, result)
    return result


def _where(mask: SameKind, chosen: SameKind, other: SameKind) -> SameKind:
    if type(chosen) is np.ndarray:
        return np.where(mask, chosen, other)
    if is_jax_array(chosen):
        return sys.modules["jax.numpy"].where(mask, chosen, other)
    if is_dask_array(chosen):
        like, chunks = chosen._meta, zip(mask.shape, chosen.chunks, strict=True)
        mask = mask.rechunk(tuple(own if size > 1 else -1 for size, own in chunks))
        return np.where(mask.map_blocks(_beside, like=like, meta=like.astype(bool)), chosen, other)
    return kind_of(chosen).xp.where(_beside(mask, chosen), chosen, other)


def _beside(mask: np.ndarray, like: SameKind) -> SameKind:
    """The mask as an array of the same kind as `like`, on its device."""
    return kind_of(like).adopt(mask, kind_of(like).device(like))
