"""`bucket_by_length`, which batches elements of similar length with the backlog of a `Batcher`."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from tfqueues._specs.collation import make_batch_limits
from tfqueues.errors import OutOfRangeError
from tfqueues.resources.batching._kernels.backlog import Backlog
from tfqueues.resources.batching._kernels.formats import FormatTable, RequestToken
from tfqueues.resources.batching._options import BatchOptions, FormatFactory

_DISPLAY_NAME = "bucket_by_length"


def bucket_by_length(
    elements: Iterable[Any],
    buckets: Sequence[int],
    batch_size: int,
    *,
    max_tokens: int | None = None,
    pad: bool | Sequence[int] = True,
    padding_values: Any = None,
    pad_to_multiple: int | None = None,
    return_lengths: bool = False,
) -> Iterator[Any]:
    """Group elements of similar length into padded batches.

    The length of an element is the size of the first padded axis of its first padded component.

    Args:
        elements: The elements. All have the nested structure and dtypes of the first.
        buckets: The increasing, inclusive upper bounds of the length ranges. Longer elements form
            one more bucket.
        batch_size: Maximum number of elements in a batch.
        max_tokens: Maximum of a batch's row count times its padded length, or None for no limit.
        pad: The axes whose sizes may vary. True means axis 0, and False means none.
        padding_values: The padding value, or a value for each component. None pads with zeros.
        pad_to_multiple: If given, padded sizes are rounded up to a multiple of this number.
        return_lengths: Whether to yield `(batch, lengths)`, with the sizes before padding.

    Returns:
        An iterator of batches, each from one bucket. Partial batches are yielded when `elements`
        ends or raises.

    Raises:
        InvalidArgumentError: `buckets` is not increasing, or a limit is less than 1. The iterator
            raises it if an element has no padded component, does not match the first element, or
            exceeds `max_tokens`.
    """
    limits = make_batch_limits(batch_size, "batch_size", max_tokens, buckets)
    options = BatchOptions(**vars(limits), measures_first_component=True)
    factory = FormatFactory(_DISPLAY_NAME, options, pad, padding_values, pad_to_multiple, True)
    return _iter_batches(factory.make_table(), limits.size, iter(elements), return_lengths)


def _iter_batches(
    formats: FormatTable, batch_size: int, elements: Iterator[Any], return_lengths: bool
) -> Iterator[Any]:
    backlog = Backlog(_DISPLAY_NAME, formats, batch_size, math.inf)
    try:
        for index, element in enumerate(elements):
            if index == 0:
                formats.declare_format(element)
            backlog.submit(RequestToken(), element, None, 0, None)
            while backlog.is_due():
                yield from _gather_batches(backlog.take(0)[0], return_lengths)
    except Exception:
        # The elements before a failure are not lost.
        yield from _drain_backlog(backlog, return_lengths)
        raise
    else:
        yield from _drain_backlog(backlog, return_lengths)
    finally:
        # Pending tokens and their lanes form a reference cycle, which would otherwise last until
        # the next garbage collection.
        for token in backlog.list_queued():
            backlog.withdraw(token)


def _drain_backlog(backlog: Backlog, return_lengths: bool) -> Iterator[Any]:
    """Close `backlog`, and yield the batches of its remaining elements."""
    backlog.close()
    with suppress(OutOfRangeError):
        while True:
            yield from _gather_batches(backlog.take(0)[0], return_lengths)


def _gather_batches(tokens: list[RequestToken], return_lengths: bool) -> Iterator[Any]:
    """Yield the batch of `tokens`, or smaller batches if it cannot be allocated."""
    if not tokens:
        return
    try:
        batch = tokens[0].format.gather_batch(tokens)
    except MemoryError:
        if len(tokens) == 1:
            raise
    else:
        yield (batch, tokens[0].format.gather_lengths(tokens)) if return_lengths else batch
        return
    yield from _gather_batches(tokens[: len(tokens) // 2], return_lengths)
    yield from _gather_batches(tokens[len(tokens) // 2 :], return_lengths)
