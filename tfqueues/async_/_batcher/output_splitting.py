"""Splitting the output of a batch function into one result for each request."""

import copy
import enum
import gc
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any, ClassVar, Final, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np

from tfqueues._specs.conversion import as_host_array, is_tensor
from tfqueues._specs.tree import check_depth, copy_arrays, copy_leaf
from tfqueues._utils.dataclass_fields import build_dataclass, get_fields, is_dataclass_instance
from tfqueues.async_._kernels.requests import copy_rows
from tfqueues.errors import InvalidArgumentError

RowT = TypeVar("RowT")
RowT_co = TypeVar("RowT_co", covariant=True)


class _NumpyArray(Protocol[RowT_co]):
    """Matches a NumPy array, whose rows have the type of the array."""

    @property
    def __array_interface__(self) -> object: ...
    def __copy__(self) -> RowT_co: ...


class _TorchOrTensorFlowTensor(Protocol):
    def numpy(self) -> object: ...


class _JaxArray(Protocol):
    def block_until_ready(self) -> object: ...


class _Dataclass(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]


# The output of a batch function. mypy infers `RowT` only if one alternative matches, so the
# alternatives are disjoint, and none is `object`.
BatchOutput: TypeAlias = (
    list[RowT]
    | _NumpyArray[RowT]
    | _TorchOrTensorFlowTensor
    | _JaxArray
    | tuple[Any, ...]
    | Mapping[Any, Any]
    | _Dataclass
)
BatchFunction: TypeAlias = Callable[
    ...,
    BatchOutput[RowT]
    | Awaitable[BatchOutput[RowT]]
    | Iterator[BatchOutput[RowT]]
    | AsyncIterator[BatchOutput[RowT]],
]

_IMMUTABLE_TYPES = frozenset([int, float, bool, str, bytes, type(None)])
_LIST_ADVICE = "A list holds one row for each request. Return several outputs as a tuple or a dict"
# The number of objects after which the search for arrays in an opaque result ends.
_MAX_SEARCHED_OBJECTS = 10_000


class StreamSignal(enum.Enum):
    END_OF_STREAM = enum.auto()


END_OF_STREAM: Final = StreamSignal.END_OF_STREAM
"""The row with which a generator function ends the stream of one request."""


class AmbiguousOutputError(InvalidArgumentError):
    """A list could hold rows or outputs. A batch with another row count can tell which."""


class TrimRegions(NamedTuple):
    """The part of a per-token output that belongs to each request."""

    shape: tuple[int, ...]
    """The leading dimensions of such an output."""
    indices: list[Any]


class OutputSplitter:
    """Splits the output for one batch.

    An array or a list has one row for each request. A tuple, mapping or dataclass is a nested
    structure of such columns.

    Args:
        request_count: The number of requests, whose rows precede the padding rows.
        row_count: The number of rows in the batch.
        regions: The regions for `trim`, or None.
        ambiguous_sizes: The record of earlier batches. For the path of each list, it has the only
            size at which that list was ambiguous, or None once it is known to hold rows.
        can_retry: Whether an ambiguous batch can be computed again with another row count.

    Attributes:
        signals: The exception or `END_OF_STREAM` that any column has for a request, by index.
    """

    def __init__(
        self,
        request_count: int,
        row_count: int,
        regions: TrimRegions | None,
        ambiguous_sizes: dict[str, int | None],
        can_retry: bool,
    ) -> None:
        self._request_count, self._row_count, self._regions = request_count, row_count, regions
        self._ambiguous_sizes, self._can_retry = ambiguous_sizes, can_retry
        self.signals: dict[int, BaseException | StreamSignal] = {}

    def split_output(
        self, output: Any, trim: bool | Collection[Any], path: str = "result", depth: int = 0
    ) -> list[Any]:
        """Return one result for each request.

        `trim` has the keys of the fields to truncate to each request's length, or is True for all
        fields. `path` identifies `output` in error messages.
        """
        if type(output) is np.ndarray and trim is False:
            return self._split_column(output, path)
        if is_dataclass_instance(output):
            fields = get_fields(output)
            rows = self._split_fields(fields, trim, path, depth)
            return [build_dataclass(type(output), fields, row) for row in rows]
        if isinstance(output, Mapping):
            rows = self._split_fields(output, trim, path, depth)
            return [dict(zip(output, row, strict=True)) for row in rows]
        if isinstance(output, tuple):
            keys = getattr(output, "_fields", range(len(output)))
            rows = self._split_fields(dict(zip(keys, output, strict=True)), trim, path, depth)
            return list(map(output._make, rows)) if hasattr(output, "_make") else rows
        if not isinstance(trim, bool):
            raise InvalidArgumentError(f"trim names {list(trim)}, but fn's {path} has no fields.")
        if is_tensor(output):
            output = as_host_array(output)
        return self._trim_rows(output, path) if trim else self._split_column(output, path)

    def _split_column(self, output: Any, path: str) -> list[Any]:
        is_list = isinstance(output, list)
        if not (is_list or (isinstance(output, np.ndarray) and output.ndim)):
            raise InvalidArgumentError(
                f"fn's {path} must be an array or a list with a row for each request, "
                f"got a {type(output).__name__}."
            )
        if len(output) != self._row_count:
            raise InvalidArgumentError(
                f"fn's {path} has {len(output)} rows for {self._row_count} requests."
                + (f" {_LIST_ADVICE}." if is_list else "")
            )
        if is_list and self._ambiguous_sizes.get(path, 0) is not None:
            self._check_list_holds_rows(output, path)
        if self._request_count < self._row_count:
            output = output[: self._request_count]
        if not (is_list or output.dtype.hasobject):
            return copy_rows(output)
        rows = list(output)
        for index, row in enumerate(rows):
            if isinstance(row, BaseException | StreamSignal):
                self.signals.setdefault(index, row)
            elif type(row) not in _IMMUTABLE_TYPES:
                rows[index] = copy_arrays(row, _copy_to_host)
        return rows

    def _check_list_holds_rows(self, output: list[Any], path: str) -> None:
        """Raise if the items of `output` could be columns. Only a list of rows varies in size."""
        size = self._row_count
        is_column = [
            tuple(getattr(item, "shape", ())[:1]) == (size,)
            or (isinstance(item, list) and len(item) == size > 1)
            for item in output
        ]
        is_ambiguous = any(is_column) if self._can_retry else all(is_column)
        if is_ambiguous and self._ambiguous_sizes.setdefault(path, size) == size:
            raise AmbiguousOutputError(
                f"fn's {path} is ambiguous: a list of {size} items of length {size} could hold "
                f"rows or outputs. {_LIST_ADVICE}, and rows of one shape as an array."
            )
        self._ambiguous_sizes[path] = None

    def _split_fields(
        self, fields: Mapping[Any, Any], trim: bool | Collection[Any], path: str, depth: int
    ) -> list[tuple[Any, ...]]:
        """Return a tuple of field values for each request."""
        check_depth(depth)
        if not isinstance(trim, bool) and not set(trim) <= fields.keys():
            raise InvalidArgumentError(
                f"trim names {list(trim)}, but fn's {path} has the fields {list(fields)}."
            )
        columns = [
            [None] * self._request_count
            if value is None
            else self.split_output(
                value,
                trim if isinstance(trim, bool) else key in trim,
                f"{path}[{key!r}]",
                depth + 1,
            )
            for key, value in fields.items()
        ]
        return list(zip(*columns, strict=True)) if columns else [()] * self._request_count

    def _trim_rows(self, output: Any, path: str) -> list[Any]:
        assert self._regions is not None
        shape, indices = self._regions
        if getattr(output, "shape", ())[: len(shape)] != shape:
            raise InvalidArgumentError(
                f"fn's {path} can't be trimmed: expected an array of shape "
                f"[{', '.join(map(str, shape))}, ...]. "
                "Pass the keys of the fields to trim as trim=."
            )
        return [_copy_to_host(output[index]) for index in indices]


def _copy_to_host(leaf: Any) -> Any:
    """Copy an array or tensor, which may be a view of the batch or of a buffer that `fn` reuses."""
    if type(leaf) in _IMMUTABLE_TYPES:
        return leaf
    if isinstance(leaf, np.ndarray):
        leaf = leaf.copy()
        if leaf.dtype == object:
            for index in np.ndindex(leaf.shape):
                leaf[index] = copy_arrays(leaf[index], _copy_to_host)
        return leaf
    if hasattr(type(leaf), "__dlpack__"):
        return as_host_array(leaf).copy()
    if (copied := copy_leaf(leaf)) is not leaf or not _refers_to_array(leaf):
        return copied
    return copy.deepcopy(leaf)


def _refers_to_array(value: Any) -> bool:
    """Return whether an array or tensor is among the attributes of `value`, at any depth."""
    objects, seen_ids = [value], {id(value)}
    for item in itertools.islice(objects, _MAX_SEARCHED_OBJECTS):
        if isinstance(item, type | ModuleType | FunctionType | enum.Enum):
            continue
        if hasattr(type(item), "__dlpack__"):
            return True
        for referent in gc.get_referents(item):
            if id(referent) not in seen_ids:
                seen_ids.add(id(referent))
                objects.append(referent)
    return False
