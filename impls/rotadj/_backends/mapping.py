"""A batch of rotations as affine maps, in array operations of any kind."""

from types import ModuleType
from typing import NamedTuple

from rotadj._arrays.kinds import kind_of
from rotadj._model.job import POSE_SIZE, Job
from rotadj._model.methods import QUARTER_TURN_LIMIT, QUARTER_TURN_ROUNDING, SNAP
from rotadj._model.operation import Operation
from rotadj._model.types import Array, Sides

FARTHEST = 1e300
"""The `far` that a `Mapping` of a continued image takes, since that is never out of sight."""


class Mapping(NamedTuple):
    """A batch of rotations as affine maps.

    The output `down` rows and `across` columns from the output's middle reads the input at

        shift_row    + cos * down + sin * across
        shift_column - sin * down + cos * across

    from the input's middle. Each array is `(B, 1, 1)`.
    """

    input_sides: Sides
    output_sides: Sides
    cos: Array
    sin: Array
    shrink: Array
    """`cos - 1`, without the cancellation that a tiny angle about a far centre would magnify."""
    arm_row: Array
    """The rows from where the centre lands to the output's middle."""
    arm_column: Array
    shift_row: Array
    shift_column: Array
    rates: list[Array]
    """The direction's five columns, or none."""

    @classmethod
    def of_job(cls, operation: Operation, job: Job, far: float | None = None) -> "Mapping":
        source, target = ((array.shape[1], array.shape[2]) for array in (job.source, job.target))
        inputs, outputs = (target, source) if operation.is_adjoint else (source, target)
        return cls.of(job.poses, inputs, outputs, far)

    @classmethod
    def of(
        cls, poses: Array, input_sides: Sides, output_sides: Sides, far: float | None = None
    ) -> "Mapping":
        """The maps of a table of poses. No shift passes `far`, which by default is out of sight."""
        (height, width), (rows, columns) = input_sides, output_sides
        values = [poses[:, column, None, None] for column in range(poses.shape[1])]
        far = far or 4.0 * (max(height, rows) + max(width, columns)) + 64
        numbers = map(float, (far, height, width, rows, columns))
        terms = kind_of(poses).fused(_terms)(*values[:POSE_SIZE], *numbers)
        return cls._make((input_sides, output_sides, *terms, values[POSE_SIZE:]))

    def position(self, down: Array | float, across: Array | float) -> tuple[Array, Array]:
        return (
            (self.shift_row + self.cos * down) + self.sin * across,
            (self.shift_column - self.sin * down) + self.cos * across,
        )

    def velocity(self, down: Array | float, across: Array | float) -> tuple[Array, Array]:
        """The derivative of `position` along the direction."""
        (spin, dcy, dcx, dsy, dsx), cos, sin = self.rates, self.cos, self.sin
        down, across = down + self.arm_row, across + self.arm_column
        row_drift = self.shrink * dcy + sin * dcx + (cos * dsy + sin * dsx)
        column_drift = self.shrink * dcx - sin * dcy + (cos * dsx - sin * dsy)
        return (
            spin * (cos * across - sin * down) - row_drift,
            -spin * (cos * down + sin * across) - column_drift,
        )

    def spans(self) -> tuple[Array, Array]:
        """Where each row of outputs starts and stops reading between the outer pixels."""
        kind, (rows, columns) = kind_of(self.cos), self.output_sides
        xp, down = kind.xp, kind.arange(rows, kind.device(self.cos))[:, None] - (rows - 1) / 2
        lows, highs, firsts = [], [], self.position(down, -(columns - 1) / 2)
        for first, slope, side in zip(firsts, (self.sin, self.cos), self.input_sides, strict=True):
            # A row along the border has no finite ends, but huge ones select the same pixels.
            slope = xp.where(abs(slope) < 1e-30, 1e-30, slope)
            half = xp.sign(slope) * ((side - 1) / 2 + SNAP)
            lows.append((-half - first) / slope)
            highs.append((half - first) / slope)
        start, stop = xp.ceil(xp.maximum(*lows)), xp.floor(xp.minimum(*highs)) + 1
        return xp.clip(start, 0, columns), xp.clip(stop, 0, columns)

    def permutes(self) -> Array:
        """Whether every position is a pixel."""
        terms = self.cos, self.sin, self.shift_row, self.shift_column
        sides = *self.input_sides, *self.output_sides
        return kind_of(self.cos).fused(_permutes)(*terms, *((side - 1) / 2 for side in sides))


def _terms(xp: ModuleType, *pose_and_numbers: Array) -> tuple[Array, ...]:
    """The arrays of a `Mapping`."""
    angle, cy, cx, sy, sx, far, height, width, rows, columns = pose_and_numbers
    cos, sin = xp.cos(angle), xp.sin(angle)
    rounding = xp.clip(QUARTER_TURN_ROUNDING * xp.abs(angle), 0, QUARTER_TURN_LIMIT)
    quarter = (xp.abs(sin) <= rounding) | (xp.abs(cos) <= rounding)
    cos, sin = xp.where(quarter, xp.round(cos), cos), xp.where(quarter, xp.round(sin), sin)
    shrink = xp.where(cos > 0, -sin * sin / (1 + xp.abs(cos)), cos - 1)

    # With no turn, the output's middle would read this far from the input's.
    up, left = (rows - height) / 2 - sy, (columns - width) / 2 - sx
    down, across = (height - 1) / 2 - cy, (width - 1) / 2 - cx
    row = (shrink * down + sin * across) + (cos * up + sin * left)
    column = (shrink * across - sin * down) + (cos * left - sin * up)
    shifts = xp.clip(row, -far, far), xp.clip(column, -far, far)
    return cos, sin, shrink, down + up, across + left, *shifts


def _permutes(_: ModuleType, *terms_and_middles: Array) -> Array:
    cos, sin, row, column, input_row, input_column, down, across = terms_and_middles
    row, column = row - cos * down - sin * across, column + sin * down - cos * across
    return ((row + input_row) % 1 == 0) & ((column + input_column) % 1 == 0) & (cos * sin == 0)
