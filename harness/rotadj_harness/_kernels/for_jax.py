"""JAX functions for `check_operator` and `check_gradient`, which call them with NumPy arrays."""

import sys
from typing import TYPE_CHECKING

import numpy as np

from rotadj.extend import SameKind
from rotadj_harness._kernels.arrays import Value
from rotadj_harness._kernels.report import UserFunction

if TYPE_CHECKING:
    import jax


def is_jax_array(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("jax"), "Array", ()))


def require_dtype(dtype: str) -> None:
    """Raise if JAX lacks a dtype. It would narrow the values, and a right function would fail."""
    import jax

    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise TypeError(f"JAX has no {dtype} unless jax_enable_x64 is set")


def fetched(name: str, array: "jax.Array") -> Value:
    numbers = np.array(array)
    if numbers.dtype.name == "bfloat16":
        return Value(name, numbers.astype("float32"), "bfloat16")
    return Value(name, numbers, numbers.dtype.name)


class JaxFunction(UserFunction):
    """A user's JAX function. It gets a copy of the guarded input, as a JAX array never changes."""

    def _called(self, value: Value, array: SameKind) -> Value:
        import jax.numpy as jnp

        require_dtype(value.dtype)
        return fetched(self.name, self._function(jnp.array(value.numbers, value.dtype)))


class JaxGradient(JaxFunction):
    """A user's JAX gradient, conjugated to match the checks' convention for complex inputs."""

    def _called(self, value: Value, array: SameKind) -> Value:
        result = super()._called(value, array)
        return result._replace(numbers=np.asarray(result.numbers.conj()))
