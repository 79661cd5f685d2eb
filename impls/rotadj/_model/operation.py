"""The four linear operators that a backend implements."""

from enum import StrEnum
from functools import cached_property


class Operation(StrEnum):
    """Which operator to apply: the rotation `A`, its derivative `T`, or the transpose of either.

    `T` is taken along a change of the pose. Each value names the `Backend` method that does it.
    """

    FORWARD = "forward"
    """The rotation, `A x`."""
    ADJOINT = "adjoint"
    """The rotation's transpose, `A^T y`."""
    TANGENT = "tangent"
    """The derivative by the pose, `T x`."""
    TANGENT_ADJOINT = "tangent_adjoint"
    """The derivative's transpose, `T^T y`."""

    @cached_property
    def is_adjoint(self) -> bool:
        """Whether the operator maps from the output's frame back to the input's."""
        return self in (Operation.ADJOINT, Operation.TANGENT_ADJOINT)

    @cached_property
    def is_derivative(self) -> bool:
        """Whether the operator is `T` or `T^T`, and so needs a direction."""
        return self in (Operation.TANGENT, Operation.TANGENT_ADJOINT)

    @cached_property
    def transposed(self) -> "Operation":
        if self.is_derivative:
            return Operation.TANGENT if self.is_adjoint else Operation.TANGENT_ADJOINT
        return Operation.FORWARD if self.is_adjoint else Operation.ADJOINT

    @cached_property
    def derivative(self) -> "Operation":
        if self.is_derivative:
            raise NotImplementedError(NO_SECOND_DERIVATIVE)
        return Operation.TANGENT_ADJOINT if self.is_adjoint else Operation.TANGENT


NO_SECOND_DERIVATIVE = "rotadj has no second derivative by the angle, the centre or the shift"
