"""`SparseTensor`, the sparse array type of parsed records and datasets."""

from typing import Any, NamedTuple

import numpy as np

from tfqueues._specs.conversion import Array


class SparseTensor(NamedTuple):
    """A sparse array in coordinate format, with the same fields as TensorFlow's."""

    indices: Array
    """The coordinates of the stored values, as int64 of shape `[value_count, rank]`."""
    values: Array
    """The stored values, of shape `[value_count]`."""
    dense_shape: Array
    """The shape of the equivalent dense array, as int64 of shape `[rank]`."""

    def to_dense(self, default_value: Any = None) -> Array:
        """Convert to a dense array.

        Args:
            default_value: The value of the entries that `indices` omits. None selects zero, or
                `b""` for strings.

        Returns:
            A new array of shape `dense_shape`, with the dtype of `values`.

        Raises:
            IndexError: A coordinate is outside `dense_shape`.
        """
        dense = np.empty(self.dense_shape, self.values.dtype)
        zero = b"" if dense.dtype.hasobject else 0
        dense.fill(zero if default_value is None else default_value)
        dense[tuple(self.indices.T)] = self.values
        return dense
