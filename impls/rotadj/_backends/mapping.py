"""A batch of rotations as affine maps, in array operations of any kind."""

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
        """The maps of a table of poses.

        No shift is longer than `far`, which by default is well out of sight.
        """
        xp, (height, width), (rows, columns) = kind_of(poses).xp, input_sides, output_sides
        values = [poses[:, column, None, None] for column in range(poses.shape[1])]
        angle, cy, cx, sy, sx = values[:POSE_SIZE]
        cos, sin = xp.cos(angle), xp.sin(angle)
        rounding = xp.clip(QUARTER_TURN_ROUNDING * abs(angle), 0, QUARTER_TURN_LIMIT)
        quarter = (abs(sin) <= rounding) | (abs(cos) <= rounding)
        cos, sin = xp.where(quarter, xp.round(cos), cos), xp.where(quarter, xp.round(sin), sin)
        shrink = xp.where(cos > 0, -sin * sin / (1 + abs(cos)), cos - 1)

        # With no turn, the output's middle would read this far from the input's.
        up, left = (rows - height) / 2 - sy, (columns - width) / 2 - sx
        down, across = (height - 1) / 2 - cy, (width - 1) / 2 - cx
        row = (shrink * down + sin * across) + (cos * up + sin * left)
        column = (shrink * across - sin * down) + (cos * left - sin * up)
        far = far or 4.0 * (max(height, rows) + max(width, columns)) + 64
        shifts = xp.clip(row, -far, far), xp.clip(column, -far, far)
        arms, rates = (down + up, across + left), values[POSE_SIZE:]
        return cls(input_sides, output_sides, cos, sin, shrink, *arms, *shifts, rates)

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
        (height, width), (rows, columns) = self.input_sides, self.output_sides
        row, column = self.position(-(rows - 1) / 2, -(columns - 1) / 2)
        whole = ((row + (height - 1) / 2) % 1 == 0) & ((column + (width - 1) / 2) % 1 == 0)
        return whole & (self.cos * self.sin == 0)
