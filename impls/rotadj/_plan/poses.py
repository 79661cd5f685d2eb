"""Turning a call's angle, centre, shift and direction into one table, with a row for each pose."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from rotadj._arrays.kinds import NUMPY, kind_of
from rotadj._model.job import ANGLE, CENTER, COLUMNS, POSE_SIZE, RATES, SHIFT, BarePose
from rotadj._model.methods import TAPPED
from rotadj._model.types import DTYPES, Array, SameKind
from rotadj._plan.arguments import NAMED_CENTERS, Placement, Pose, on_quarter_turns, on_the_host
from rotadj._plan.call import Call

_FIRST_ANGLE = 0, ANGLE


class Tabulator:
    """Makes each call's table of poses, of the backend's kind and on the backend's device."""

    def __init__(self, call: Call, pose: Pose, direction: Array | None) -> None:
        layout, self._kind, self._device = call.layout, call.kind, call.device
        # What does not depend on a value is written once. By default only the angle changes.
        self._row = np.zeros((1, POSE_SIZE * (2 if call.operation.is_derivative else 1)))
        self._row[0, SHIFT] = layout.offset(pose.center)
        self._row[0, SHIFT.start] *= not call.projects  # The rays start whole rows from the image.
        self._row[0, RATES][:1] = direction is None
        if isinstance(pose.center, str):
            self._row[0, CENTER] = [NAMED_CENTERS[pose.center](n) for n in layout.input_sides]
        self._offset = self._row[0, SHIFT].tolist()
        self._count = math.prod(layout.poses)
        self._shape = (*layout.poses, self._row.size) if len(layout.poses) > 1 else None
        is_on_the_host = all(kind_of(each) is NUMPY for each in (*pose, direction))
        only_turns = isinstance(pose.center, str) and pose.shift is direction is None
        self.table: Callable[[Placement, Array | None], Array | BarePose]
        if self._can_be_bare(call, (*pose, direction)):
            self._numbers = [*self._row[0].tolist(), *[0.0] * POSE_SIZE][: 2 * POSE_SIZE]
            is_one_number = type(pose.angle) is float and only_turns
            self.table = self._bare_angle if is_one_number else self._bare
        elif not is_on_the_host:
            self.table = self._read_back if self._device == "cpu" else self._on_the_device
        elif self._kind is not NUMPY and not self._stays_on_the_host(call):
            self.table = self._uploaded
        else:
            is_one = direction is None and self._count == 1
            self.table = self._of_one_pose if is_one else self._on_the_host

    def _stays_on_the_host(self, call: Call) -> bool:
        """Whether a GPU's stages take NumPy's table, on which a step is no launch."""
        has_taps = call.method != "fft" and not call.projects
        return call.built_in.takes_bare_poses and has_taps and self._count == 1

    def _can_be_bare(self, call: Call, values: Sequence[object]) -> bool:
        def fits(value: Array) -> bool:
            kind = kind_of(value)
            if kind is NUMPY:
                return True
            is_there = kind.device(value) == self._device and kind.dtype(value) in DTYPES
            return is_there and kind.is_dense(value) and kind.is_plain(value)

        takes_it = call.built_in.takes_bare_poses
        has_mode = call.mode == "constant" or call.built_in.has_modes
        is_one_launch = call.method in TAPPED and has_mode and not call.projects
        return takes_it and is_one_launch and self._count == 1 and all(map(fits, values))

    def _bare_angle(self, pose: Placement, direction: Array | None) -> BarePose:
        return BarePose((float(pose[0]), *self._numbers[1:]), {})

    def _bare(self, pose: Placement, direction: Array | None) -> BarePose:
        numbers, parts = self._numbers.copy(), {}
        for n, value in enumerate((*pose, direction)):
            if type(value) is float:
                numbers[ANGLE] = value
            elif isinstance(value, tuple | np.ndarray):
                for column, number in zip(COLUMNS[n], np.ravel(value).tolist(), strict=True):
                    numbers[column] += number
            elif not (value is None or isinstance(value, str)):
                parts[n] = value
        return BarePose(tuple(numbers), parts)

    def _of_one_pose(self, pose: SameKind, direction: Array | None) -> np.ndarray:
        """The table for one pose, the commonest call. `_on_the_host` takes three times as long."""
        (angle, center, shift), table = pose, self._row.copy()
        table[_FIRST_ANGLE] = angle if type(angle) is float else angle.item()
        if type(center) is not str:
            table[0, CENTER] = center
        if shift is not None:
            down, across = shift if type(shift) is tuple else shift.ravel().tolist()
            table[0, SHIFT] = self._offset[0] + down, self._offset[1] + across
        return table

    def _on_the_host(self, pose: Placement, direction: Array | None) -> np.ndarray:
        angle, center, shift = pose
        table = self._row.repeat(self._count, 0)
        cells = table.reshape(self._shape) if self._shape else table
        cells[..., ANGLE] = angle
        if not isinstance(center, str):
            cells[..., CENTER] = center
        if shift is not None:
            cells[..., SHIFT] += shift
        if direction is not None:
            cells[..., RATES] = direction
        return table

    def _uploaded(self, pose: Placement, direction: Array | None) -> Array:
        return self._kind.adopt(self._on_the_host(pose, direction), self._device)

    def _read_back(self, pose: Placement, direction: Array | None) -> Array:
        """The table for a CPU backend, from a pose that may be on a GPU.

        Its values come to the host anyway, so they can be checked.
        """
        angle, *others = (
            value if kind_of(value) is NUMPY else on_the_host(value, name)
            for name, value in zip(Pose._fields, pose, strict=True)
        )
        angle = angle if isinstance(angle, float) else on_quarter_turns(angle)
        rates = None if direction is None else kind_of(direction).to_numpy(direction)
        return self._uploaded(Pose(angle, *others), rates)

    def _on_the_device(self, pose: Placement, direction: Array | None) -> Array:
        """The table, built on the GPU.

        Numbers are written by kernels, since an upload could not be captured in a graph.
        """
        kind, row = self._kind, self._row[0].tolist()
        table = kind.full((self._count, len(row)), 0, "float64", self._device)
        cells = table.reshape(self._shape) if self._shape else table
        for columns, value in zip((ANGLE, CENTER, SHIFT, RATES), (*pose, direction), strict=True):
            if isinstance(value, float | tuple):
                row[columns] = np.add(row[columns], value).tolist()
            elif not (value is None or isinstance(value, str)):
                own = kind.adopt(value, self._device)
                cells[..., columns] = on_quarter_turns(own) if columns is ANGLE else own
        for column, number in enumerate(row):
            if number:
                table[:, column] += number
        return table
