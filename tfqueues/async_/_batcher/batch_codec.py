"""The conversion of requests to the arguments of `fn`, and of its output to their results."""

import bisect
import inspect
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from tfqueues._utils.callables import get_unbound_parameters
from tfqueues.async_._batcher.output_splitting import OutputSplitter, TrimRegions
from tfqueues.errors import InvalidArgumentError
from tfqueues.resources.batching._options import BatchOptions

# Larger rows are copied by the worker, to keep that work off the event loop.
_MAX_SHARED_ROW_BYTES = 2048


class BatchCodec:
    """Gathers batches and splits outputs for one `fn`.

    Attributes:
        retries: Whether `fn` may run more than once for a request.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        options: BatchOptions,
        trim: bool | Collection[Any],
        retries: bool,
    ) -> None:
        self._options, self._trim, self.retries = options, trim, retries
        self._parameter_names = get_unbound_parameters(fn)
        self._ambiguous_sizes: dict[str, int | None] = {}

    def add_padding_rows(self, requests: list[Any], min_row_count: int = 1) -> list[Any]:
        """Return the request of each row. A padding row repeats the last one, so it is valid."""
        row_count, batch_sizes = max(len(requests), min_row_count), self._options.batch_sizes
        if batch_sizes:
            row_count = batch_sizes[bisect.bisect_left(batch_sizes, row_count)]
        padding_count = row_count - len(requests)
        return requests + requests[-1:] * padding_count if padding_count else requests

    def can_retry_with_two_rows(self, rows: list[Any]) -> bool:
        """Return whether a padding row can resolve the ambiguous output for `rows`."""
        return self.retries and len(rows) == 1 < rows[0].format.get_max_rows(rows[0].size)

    def gather_arguments(self, rows: list[Any]) -> tuple[Any, dict[str, Any]]:
        """Return the batch and the keyword arguments for `fn`."""
        request_format, kwargs = rows[0].format, {}
        if "lengths" in self._parameter_names:
            kwargs["lengths"] = request_format.gather_lengths(rows)
        if "cumulative_lengths" in self._parameter_names:
            kwargs["cumulative_lengths"] = _get_cumulative_lengths(rows)
        if "key" in self._parameter_names:
            kwargs["key"] = rows[0].key
        return request_format.gather_batch(rows), kwargs

    def can_share_output(self, output: Any, row_count: int) -> bool:
        """Return whether `output` can be a `SharedOutput`, instead of being split."""
        return (
            type(output) is np.ndarray
            and not self._trim
            and output.dtype.kind in "biufc"
            and output.shape[:1] == (row_count,)
            and output.nbytes <= _MAX_SHARED_ROW_BYTES * row_count
        )

    def split_output(self, output: Any, rows: list[Any], request_count: int) -> list[Any]:
        """Return a result, an exception or `END_OF_STREAM` for the first `request_count` rows."""
        if inspect.iscoroutine(output):
            output.close()
            raise TypeError("fn returned a coroutine. Pass an `async def` function as fn instead.")
        regions = self._get_trim_regions(rows, request_count) if self._trim else None
        splitter = OutputSplitter(
            request_count, len(rows), regions, self._ambiguous_sizes, self.retries
        )
        results = splitter.split_output(output, self._trim)
        for index, signal in splitter.signals.items():
            results[index] = signal
        return results

    def _get_trim_regions(self, rows: list[Any], request_count: int) -> TrimRegions:
        options, request_format = self._options, rows[0].format
        if not request_format.has_length:
            raise InvalidArgumentError("trim requires requests with a component to pad.")
        if options.concatenates:
            offsets = _get_cumulative_lengths(rows).tolist()
            return TrimRegions(
                (offsets[-1],), list(map(slice, offsets, offsets[1:]))[:request_count]
            )
        width = request_format.get_padded_length(
            max(row.size if options.pads_to_bucket else row.length for row in rows)
        )
        indices = [
            (index, slice(width - row.length, None) if options.pads_left else slice(row.length))
            for index, row in enumerate(rows[:request_count])
        ]
        return TrimRegions((len(rows), width), indices)


def _get_cumulative_lengths(rows: list[Any]) -> Any:
    return np.cumsum([0, *(row.length for row in rows)], dtype=np.int32)


class RetryPlan:
    """The parts of a batch that remain to be computed.

    A part that fails is halved, which isolates one failing request among n in 2 log2(n) calls.
    After more failures than that takes, parts are split into single requests. So a batch never
    costs more than n + 2 log2(n) + 3 calls.
    """

    def __init__(self, requests: list[Any]) -> None:
        self._parts = [requests]
        self._remaining_halvings = len(requests).bit_length()

    def pop_part(self) -> list[Any]:
        """Return the unfinished requests of the next part, or an empty list at the end."""
        while self._parts:
            if part := [request for request in self._parts.pop() if not request.is_finished]:
                return part
        return []

    def split_part(self, part: list[Any]) -> None:
        size = (len(part) + 1) // 2 if self._remaining_halvings > 0 else 1
        self._remaining_halvings -= 1
        self._parts += reversed([part[start : start + size] for start in range(0, len(part), size)])
