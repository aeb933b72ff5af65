"""Decodes an image directory in forked processes, each of which writes whole batches.

A batch lies in shared memory and costs the consumer one message, so that no thread competes with
the training step for the GIL.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tfqueues._transport.exceptions import PicklableException
from tfqueues.data._images.block_decoder import BlockDecoder
from tfqueues.data._pipeline.blocks import ColumnarBlock
from tfqueues.data._pipeline.context import Context, IterationCancelled, WorkerLost
from tfqueues.data._pipeline.parallel import ParallelCursor
from tfqueues.data._pipeline.stage import Cursor, ReadResult, StageReader
from tfqueues.runners._batches.segments import allocate_array
from tfqueues.runners._batches.workers import BatchWorkers

if TYPE_CHECKING:
    from tfqueues.data._images.stage import DecodeImages

# Each worker has two requests in flight. A larger batch is concatenated from several results.
_MAX_REQUEST_BYTES = 1 << 27
_MAX_UNBATCHED_REQUEST_LENGTH = 16

# The position of the first image, and the file index and the label of each image.
_Request = tuple[int, list[dict[str, int]]]


@dataclass(frozen=True)
class _DecodeTask:
    """The `BatchTask` of the workers."""

    decoder: BlockDecoder
    image_shape: tuple[int, ...]
    returns_batches: bool

    def start_worker(self, worker_id: int, worker_count: int) -> None:
        """The workers inherit all that they need."""

    def start_epoch(self, argument: Any) -> Callable[[_Request], Any]:
        return self._decode_request

    def _decode_request(self, request: _Request) -> Any:
        start, elements = request
        images = allocate_array((len(elements), *self.image_shape), np.uint8)
        result = self.decoder.decode_block(
            start, iter(elements), math.inf, lambda position: images[position - start]
        )
        if isinstance(result, tuple):
            return tuple(
                PicklableException(part) if isinstance(part, Exception) else part for part in result
            )
        if not self.returns_batches:
            return result
        labels = np.array([element["label"] for element in elements], np.int64)
        return ColumnarBlock({"image": images, "label": labels}, len(elements))


class ForkedWorkersCursor(Cursor):
    """Its state is that of a `ParallelCursor`, in which the requested images are not yet read."""

    state_attributes = ParallelCursor.state_attributes
    state_keys = ParallelCursor.state_keys

    def __init__(
        self, stage: "DecodeImages", context: Context, decoder: BlockDecoder, worker_count: int
    ) -> None:
        self.input = StageReader(stage.input, context)
        self.restored_results: list[ReadResult] = []
        self._cancellation_token = context.cancellation_token
        self._task = _DecodeTask(decoder, (*stage.size, 3), stage.batch_size is not None)
        self._request_length = min(
            stage.batch_size or _MAX_UNBATCHED_REQUEST_LENGTH,
            max(1, _MAX_REQUEST_BYTES // math.prod(self._task.image_shape)),
        )
        self._workers = BatchWorkers(self._task, worker_count, "fork", stage.name)
        if meter := context.shared.meters.get(stage):
            meter.worker_count, meter.in_processes = worker_count, True
            self._workers.metrics.calls = meter.feed_metrics.calls
        self._results: Iterator[ReadResult] | None = None
        # The elements of each request whose result has not been returned.
        self._requested_blocks: deque[list[Any]] = deque()

    def read(self, limit: int) -> ReadResult:
        if self.restored_results:
            return self.restored_results.pop(0)
        try:
            if self._results is None:
                requests = _iter_requests(self.input, self._request_length, self._requested_blocks)
                self._results = self._workers.start_epoch(requests)
            if self._cancellation_token.is_stopped:  # `close` may have preceded the start.
                self.close()
            result = next(self._results, None)
        except Exception as error:  # The error belongs to no element.
            if self._cancellation_token.is_stopped:
                raise IterationCancelled from None
            raise WorkerLost from error
        if result is None:
            return []
        self._requested_blocks.popleft()
        if not self._task.returns_batches:  # One image must not retain the memory of the others.
            for part in result if isinstance(result, tuple) else [result]:
                for element in () if isinstance(part, Exception) else part:
                    element["image"] = element["image"].copy()
        return result

    def state_dict(self) -> dict[str, Any]:
        elements = [element for block in self._requested_blocks for element in block]
        state = super().state_dict()
        state["input"]["position"] -= len(elements)
        state["input"]["pending"][:0] = [elements] if elements else []
        return state

    def close(self) -> None:
        self._workers.close()
        super().close()


def _iter_requests(
    reader: StageReader, request_length: int, requested_blocks: deque[list[Any]]
) -> Iterator[_Request]:
    """Yield requests that end at multiples of `request_length`, and record their elements."""
    while True:
        start = reader.position
        stop = start - start % request_length + request_length
        elements: list[Any] = []
        while reader.position < stop and (block := reader.read(stop - reader.position)):
            elements += block
        if not elements:
            return
        requested_blocks.append(elements)
        yield start, elements
