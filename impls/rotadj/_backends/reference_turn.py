"""One pose as the reference backend's affine map."""

import math
from typing import NamedTuple

import numpy as np

from rotadj._model.job import ANGLE, CENTER, POSE_SIZE, RATES, SHIFT, Job
from rotadj._model.methods import QUARTER_TURN_LIMIT, QUARTER_TURN_ROUNDING
from rotadj._model.operation import Operation
from rotadj._model.types import Shape


class Turn(NamedTuple):
    """One pose as an affine map: output `p` reads the input at `matrix @ p + shift`.

    The rates are their derivatives.
    """

    input_sides: Shape
    output_sides: Shape
    is_derivative: bool
    matrix: np.ndarray
    shift: np.ndarray
    matrix_rate: np.ndarray
    shift_rate: np.ndarray

    @classmethod
    def of(cls, operation: Operation, job: Job) -> "Turn":
        pose, sides = job.poses[0], (job.source.shape[1:], job.target.shape[1:])
        angle, rates = pose[ANGLE], pose[RATES] if operation.is_derivative else np.zeros(POSE_SIZE)
        cos, sin, versine = math.cos(angle), math.sin(angle), 2 * math.sin(angle / 2) ** 2
        if min(abs(cos), abs(sin)) <= min(QUARTER_TURN_ROUNDING * abs(angle), QUARTER_TURN_LIMIT):
            cos, sin, versine = round(cos), round(sin), 1 - round(cos)
        matrix = np.array([[cos, sin], [-sin, cos]], float)
        pull = np.array([[versine, -sin], [sin, versine]], float)
        shift = np.nan_to_num(pull @ pose[CENTER] - matrix @ pose[SHIFT], nan=np.inf)
        rate = rates[ANGLE] * np.array([[-sin, cos], [-cos, -sin]], float)
        drift = pull @ rates[CENTER] - matrix @ rates[SHIFT] - rate @ (pose[CENTER] + pose[SHIFT])
        inputs, outputs = sides[::-1] if operation.is_adjoint else sides
        shift = np.clip(shift, -(2.0**40), 2.0**40)
        return cls(inputs, outputs, operation.is_derivative, matrix, shift, rate, drift)

    @property
    def permutes(self) -> bool:
        return not (self.matrix % 1).any() and not (self.shift % 1).any()
