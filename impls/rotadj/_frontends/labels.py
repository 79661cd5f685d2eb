"""xarray's named dimensions: a pose follows its names, or is refused."""

import sys

from rotadj._arrays.kinds import is_instance, is_labelled
from rotadj._model.types import SameKind, Shape
from rotadj._plan.arguments import as_integers
from rotadj._plan.layout import image_axes

Names = tuple[object, ...]

_OWN_AXES = {"angle": 0, "center": 1, "shift": 1, "fill": 0}
"""How many of each argument's last dimensions are not the batch."""


def by_name(
    x: SameKind,
    axes: Shape | None,
    *values: SameKind,
    input_shape: Shape | None = None,
    has_rows: bool = True,
) -> tuple[SameKind, ...]:
    """The angle, centre, shift and fill, each with its named dimensions where `x` has them.

    Names that `x` lacks become new axes in front. If `x` has no names, they go by position.
    """
    if "xarray" not in sys.modules or not (names := names_in(*values)):
        return values
    if not is_labelled(x):
        require_agreement(names)
        return values
    if has_rows:
        shape = x.shape if input_shape is None else as_integers(input_shape, "input_shape")
        axes = image_axes(axes, shape, "x" if input_shape is None else "input_shape")
    batch, given = batch_names(x, axes, has_rows), dict(zip(_OWN_AXES, values, strict=False))
    order = [*dict.fromkeys(n for own in names.values() for n in own if n not in x.dims), *batch]
    for name, own in names.items():
        value = given[name]
        if not {*own} <= {*order} or {*value.dims[len(own) :]} & {*order, *x.dims}:
            raise ValueError(
                f"{name} has dimensions {value.dims}, but the images' batch is {batch}; it cannot"
                " vary along an image's own axes, and the row and column of a pair come last"
            )
        _require_same_labels(name, value, x)
        missing = [each for each in order if each not in own]
        variable = getattr(value, "variable", value)
        given[name] = variable.set_dims([*missing, *value.dims]).transpose(*order, ...)
    return tuple(given.values())


def names_in(*values: SameKind) -> dict[str, Names]:
    """The batch dimensions of those of angle, centre, shift and fill that name any."""
    return {
        name: value.dims[: value.ndim - own]
        for (name, own), value in zip(_OWN_AXES.items(), values, strict=False)
        if is_labelled(value) and value.ndim > own and _has_names(value)
    }


def batch_names(x: SameKind, axes: SameKind, has_rows: bool) -> Names:
    """The dimensions of an xarray's batch. `axes` count from the end. A sinogram has no rows."""
    dims = list(x.dims)
    if not has_rows:
        dims.insert(len(dims) + axes[0] + 1, None)
    return tuple(name for axis, name in enumerate(dims, -len(dims)) if axis not in axes)


def require_agreement(names: dict[str, Names]) -> None:
    """Refuse arrays that go by position, if that would pair dimensions of different names."""
    longest = max(names.values(), key=len, default=())
    if any(own != longest[len(longest) - len(own) :] for own in names.values()):
        listed = ", ".join(f"{name} has {own}" for name, own in names.items())
        raise ValueError(f"dimensions go by position here, but their names differ: {listed}")


def _has_names(value: SameKind) -> bool:
    """Whether the dimensions are other than those that xarray makes up for an array with none."""
    return value.dims != tuple(f"dim_{axis}" for axis in range(value.ndim))


def _require_same_labels(name: str, value: SameKind, x: SameKind) -> None:
    if all(is_instance(each, "xarray", "DataArray") for each in (value, x)):
        try:
            sys.modules["xarray"].align(x, value, join="exact", copy=False)
        except ValueError as error:
            raise ValueError(f"{name} does not have the images' coordinates: {error}") from None
