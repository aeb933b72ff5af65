"""Feature declarations: the dtype, shape and default value of each parsed feature."""

import enum
import math
from typing import Any

import numpy as np

from tfqueues._specs.conversion import Array, to_array
from tfqueues._specs.dtypes import BYTES, DType, as_dtype, get_dtype_family, get_dtype_name
from tfqueues._specs.shapes import as_shape, exceeds_size_limit, format_shape
from tfqueues._specs.sparse import SparseTensor
from tfqueues.errors import InvalidArgumentError
from tfqueues.records._kernels.example import FeatureTable, make_ragged_indices


class FeatureKind(enum.IntEnum):
    """The field numbers of the `kind` oneof of a Feature message, which select its list type."""

    BYTES = 1
    FLOAT = 2
    INT64 = 3

    @property
    def dtype(self) -> DType:
        return _DTYPE_BY_KIND[self]

    def convert(self, value: Any, error_prefix: str) -> Array:
        """Convert `value` as a queue of this dtype would. The result may share its memory."""
        try:
            return to_array(value, self.dtype, get_dtype_family(self.dtype), None)
        except (TypeError, ValueError) as error:
            error_type = TypeError if isinstance(error, TypeError) else InvalidArgumentError
            raise error_type(f"{error_prefix}: {error}.") from None


_DTYPE_BY_KIND: dict[FeatureKind, DType] = {
    FeatureKind.BYTES: BYTES,
    FeatureKind.FLOAT: np.dtype(np.float32),
    FeatureKind.INT64: np.dtype(np.int64),
}
_KIND_BY_DTYPE = {dtype: kind for kind, dtype in _DTYPE_BY_KIND.items()}


class Feature:
    """Base class of the feature declarations.

    Serialized datasets and snapshot fingerprints store the attribute names of its subclasses.
    """

    def __init__(self, dtype: Any) -> None:
        self.dtype = as_dtype(dtype)
        if self.dtype not in _KIND_BY_DTYPE:
            raise InvalidArgumentError(
                "A feature's dtype must be 'string', float32 or int64, got "
                f"{get_dtype_name(self.dtype)}."
            )
        self._kind = _KIND_BY_DTYPE[self.dtype]

    def _decode_rows(self, table: FeatureTable, column: int) -> Any:
        """Return this feature's batch, from `column` of a table of Examples."""
        raise NotImplementedError

    def _decode_steps(self, steps: FeatureTable, lengths: Array) -> Any:
        """Return this feature's batch, from the `steps` of feature lists with these `lengths`."""
        raise NotImplementedError


class VarLenFeature(Feature):
    """Declares a feature with any number of values, which is parsed into a `SparseTensor`.

    Args:
        dtype: "string" (or `bytes`), float32 or int64.

    Raises:
        InvalidArgumentError: If `dtype` is any other dtype.
    """

    allow_missing = True

    def __repr__(self) -> str:
        return f"VarLenFeature({get_dtype_name(self.dtype)!r})"

    def _decode_rows(self, table: FeatureTable, column: int) -> SparseTensor:
        values, counts = table.decode_variable_length(column, self._kind, False)
        shape = np.array([len(counts), counts.max(initial=0)], np.int64)
        return SparseTensor(make_ragged_indices(counts), values, shape)

    def _decode_steps(self, steps: FeatureTable, lengths: Array) -> SparseTensor:
        step_indices, values, (_, max_step_size) = self._decode_rows(steps, 0)
        indices = np.column_stack(
            [make_ragged_indices(lengths)[step_indices[:, 0]], step_indices[:, 1]]
        )
        shape = np.array([len(lengths), lengths.max(initial=0), max_step_size], np.int64)
        return SparseTensor(indices, values, shape)


class _ShapedFeature(Feature):
    def __init__(
        self, shape: Any, dtype: Any, default_value: Any, has_scalar_default: bool
    ) -> None:
        super().__init__(dtype)
        declared_shape = as_shape([shape] if isinstance(shape, int | np.integer) else shape)
        if None in declared_shape or exceeds_size_limit(declared_shape, 8):
            raise InvalidArgumentError(
                "A feature's shape must be known and under 1 TiB, got "
                f"{format_shape(declared_shape)}. "
                "For lengths that vary, use VarLenFeature or FixedLenSequenceFeature."
            )
        self.shape = tuple(size or 0 for size in declared_shape)
        self.default_value = default_value
        self._size = math.prod(self.shape)
        self._default: Array | None = None
        if default_value is not None:
            self._default = self._kind.convert(default_value, "default_value").flatten()
            size = 1 if has_scalar_default else self._size
            if self._default.size != size:
                raise InvalidArgumentError(
                    f"default_value has {self._default.size} values, and must have {size}."
                )

    def _format_repr(self, extra_arguments: str = "") -> str:
        default = "" if self._default is None else f", default_value={self._default.tolist()}"
        dtype = get_dtype_name(self.dtype)
        return f"{type(self).__name__}({list(self.shape)}, {dtype!r}{extra_arguments}{default})"


class FixedLenFeature(_ShapedFeature):
    """Declares a feature with a fixed shape, which is parsed into a dense array.

    Args:
        shape: The shape of the feature in one Example. Every dimension must be known.
        dtype: "string" (or `bytes`), float32 or int64.
        default_value: The value for an Example that lacks the feature, with as many items as
            `shape`. If None, the feature is required.

    Raises:
        InvalidArgumentError: If `shape` or `dtype` is unsupported, or `default_value` has another
            size.
        TypeError: If `default_value` cannot be converted to `dtype`.
    """

    def __init__(self, shape: Any, dtype: Any, default_value: Any = None) -> None:
        super().__init__(shape, dtype, default_value, has_scalar_default=False)

    def __repr__(self) -> str:
        return self._format_repr()

    def _decode_rows(self, table: FeatureTable, column: int) -> Array:
        values = table.decode_fixed_length(column, self._kind, self._size, self._default)
        return values.reshape((table.row_count, *self.shape)) if self.shape else values


class FixedLenSequenceFeature(_ShapedFeature):
    """Declares a sequence of fixed-shape steps, which is padded to the longest in its batch.

    Args:
        shape: The shape of one step. Every dimension must be known and positive.
        dtype: "string" (or `bytes`), float32 or int64.
        allow_missing: Whether a missing feature is parsed as an empty sequence, instead of raising.
        default_value: The scalar padding value. If None, it is zero or the empty string.

    Raises:
        InvalidArgumentError: If `shape` or `dtype` is unsupported, or `default_value` is not one
            value.
        TypeError: If `default_value` cannot be converted to `dtype`.
    """

    def __init__(
        self, shape: Any, dtype: Any, allow_missing: bool = False, default_value: Any = None
    ) -> None:
        super().__init__(shape, dtype, default_value, has_scalar_default=True)
        if not self._size:
            raise InvalidArgumentError(
                f"A step must have at least one value, got shape={self.shape}."
            )
        self.allow_missing = bool(allow_missing)

    def __repr__(self) -> str:
        return self._format_repr(f", allow_missing={self.allow_missing}")

    def _decode_rows(self, table: FeatureTable, column: int) -> Array:
        values, counts = table.decode_variable_length(
            column, self._kind, not self.allow_missing, self._size
        )
        return self._pad_rows(values, counts // self._size)

    def _decode_steps(self, steps: FeatureTable, lengths: Array) -> Array:
        return self._pad_rows(steps.decode_fixed_length(0, self._kind, self._size, None), lengths)

    def _pad_rows(self, values: Array, lengths: Array) -> Array:
        shape = (len(lengths), int(lengths.max(initial=0)), *self.shape)
        if math.prod(shape) == values.size:
            return values.reshape(shape)
        batch = np.empty(shape, values.dtype)
        zero = b"" if self._kind is FeatureKind.BYTES else 0
        batch.fill(zero if self._default is None else self._default[0])
        batch[np.arange(shape[1]) < lengths[:, None]] = values.reshape(-1, *self.shape)
        return batch
