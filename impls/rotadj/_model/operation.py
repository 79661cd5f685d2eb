"""The four linear operators that a backend implements."""

from enum import StrEnum


class Operation(StrEnum):
    """`A` is the rotation, and `T` is its derivative along a change of angle, centre and shift.

    Each value is the name of the `Backend` method that does it.
    """

    FORWARD = "forward"
    """`A x`."""
    ADJOINT = "adjoint"
    """`A^T y`."""
    TANGENT = "tangent"
    """`T x`."""
    TANGENT_ADJOINT = "tangent_adjoint"
    """`T^T y`."""

    @property
    def is_adjoint(self) -> bool:
        """Whether it maps from the output's frame back to the input's."""
        return self in (Operation.ADJOINT, Operation.TANGENT_ADJOINT)

    @property
    def is_derivative(self) -> bool:
        """Whether it needs a direction."""
        return self in (Operation.TANGENT, Operation.TANGENT_ADJOINT)

    @property
    def transposed(self) -> "Operation":
        if self.is_derivative:
            return Operation.TANGENT if self.is_adjoint else Operation.TANGENT_ADJOINT
        return Operation.FORWARD if self.is_adjoint else Operation.ADJOINT

    @property
    def derivative(self) -> "Operation":
        if self.is_derivative:
            raise NotImplementedError(NO_SECOND_DERIVATIVE)
        return Operation.TANGENT_ADJOINT if self.is_adjoint else Operation.TANGENT


NO_SECOND_DERIVATIVE = "rotadj has no second derivative by the angle, the centre or the shift"
