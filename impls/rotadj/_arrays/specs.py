"""An array's description, without its values or its address."""

import math
from typing import NamedTuple

from rotadj._arrays.kinds import Kind, kind_of
from rotadj._model.types import Array, DType, Shape, size_of


class Spec(NamedTuple):
    """All that a plan may depend on of an array."""

    kind: Kind
    dtype: DType
    shape: Shape
    strides: Shape
    """The strides, in bytes."""
    is_plain: bool = True
    """Whether the bytes in memory are the values, as a kernel would read them."""

    @classmethod
    def of(cls, array: Array) -> "Spec":
        kind, shape = kind_of(array), tuple(array.shape)
        return cls(kind, kind.dtype(array), shape, kind.strides(array), kind.is_plain(array))

    def dense(self, shape: Shape, dtype: DType) -> "Spec":
        """The spec of a new C-contiguous array of the same kind."""
        strides = (size_of(dtype) * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return Spec(self.kind, dtype, shape, tuple(strides))

    def viewed(self, shape: Shape, strides: Shape) -> "Spec":
        return self._replace(shape=shape, strides=strides)

    @property
    def is_dense(self) -> bool:
        """Whether the array is C-contiguous. An axis of size 1 may have any stride."""
        wanted = self.dense(self.shape, self.dtype).strides
        steps = zip(self.shape, self.strides, wanted, strict=True)
        return all(size == 1 or stride == dense for size, stride, dense in steps)

    @property
    def overlaps_itself(self) -> bool:
        """Whether two elements may share memory, as those of a broadcast array do."""
        extent = size_of(self.dtype)
        for stride, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if size > 1 and stride < extent:
                return 0 not in self.shape
            extent += stride * (size - 1)
        return False
