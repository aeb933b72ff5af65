"""Conversion of the positions in the `Loader` states of version 0.1.

That version stored an epoch over an iterable as the state of a queue of computed items and its
feed, or as the state of a stream over that queue.
"""

import itertools
from dataclasses import replace
from operator import itemgetter
from typing import Any

import numpy as np

from tfqueues._specs.collation import Collation
from tfqueues._specs.queue_options import QueueOrder, make_queue_options
from tfqueues._specs.state_dict import State, read_state_contents
from tfqueues._specs.tree import get_leaves
from tfqueues.data._loader.builder import BatchBuilder, BatchRequest, BatchResult
from tfqueues.data._loader.collation import DISPLAY_NAME, convert_to_tensors, is_torch_tensor
from tfqueues.data._loader.metrics import EpochMetrics
from tfqueues.data._loader.sampling import make_index_position
from tfqueues.data._loader.suppliers import make_single_reader_state
from tfqueues.data._loader.workers import LoaderWorkers
from tfqueues.resources import QueueBase
from tfqueues.resources.queues._base import get_declaration
from tfqueues.resources.queues._kernels.packing import make_state_loader
from tfqueues.runners._checkpoint import FED_QUEUE_KIND, STREAM_KIND
from tfqueues.runners._source import SourceCursor


class _StoredItemQueue(QueueBase):
    _is_observed = False


def read_released_position(
    contents: State, delivered_count: int, is_map_style: bool
) -> State | None:
    """Return the position in `contents`, or None at the start of an epoch."""
    order, iterable = contents["order"], contents["iterable"]
    if not is_map_style:
        return {"released": iterable} if iterable else None
    if not delivered_count and order is None:
        return None
    position = make_index_position(delivered_count) | {"order": order}
    if order is not None and contents["keyed"]:
        keys = np.array([key for _, key in order], np.int64)
        position |= {"order": [index for index, _ in order], "keys": keys}
    return position


def convert_released_position(
    state: State, cursor: SourceCursor, builder: BatchBuilder, workers: LoaderWorkers
) -> State:
    """Return the position for a queue's or a stream's state. This reads one item of `cursor`."""
    example = _compute_first_item(cursor, builder, workers)
    has_tensors = any(map(is_torch_tensor, get_leaves(example)))
    ready = []
    if state["kind"] == STREAM_KIND:
        with read_state_contents(state, STREAM_KIND, {"parts": None}, DISPLAY_NAME) as contents:
            ready = [{"batch": batch, "item_count": 1} for batch in contents["ahead"]]
            state = contents["source"]["state"]
    # The stored columns have no structure, so that comes from the first item, as it did then.
    axes = builder.collator.padding.axes
    spec, padding = Collation(DISPLAY_NAME, axes, None, None).infer_padded_spec(example)
    options = make_queue_options(DISPLAY_NAME, QueueOrder.ARRIVAL, None, None)
    queue = _StoredItemQueue(spec, padding, options, DISPLAY_NAME, None)
    declaration = {"elements": get_declaration(queue._store)["elements"]}
    with read_state_contents(state, FED_QUEUE_KIND, declaration, DISPLAY_NAME) as contents:
        make_state_loader(queue._store, contents["queue"])(False)
        queue.close()
        items = list(map(convert_to_tensors, queue) if has_tensors else queue)
        buffer = {
            "indices": list(range(-len(items), 0)),
            "items": items,
            "computed": [True] * len(items),
            "random": contents["queue"]["random"],
        }
        reader_state = {"source": contents["sources"][0], "buffer": buffer}
    return make_single_reader_state(reader_state) | {"ready": ready}


def _compute_first_item(cursor: SourceCursor, builder: BatchBuilder, workers: LoaderWorkers) -> Any:
    request = BatchRequest([0], 0, list(itertools.islice(cursor.iterator, 1)))
    builder = replace(builder, collate_fn=itemgetter(0), skips_errors=False)
    results = workers.start_epoch(builder, iter([request]), EpochMetrics(relays=False))
    try:
        result: BatchResult = next(results)
    finally:
        results.close()
    if result.failure is not None:
        raise result.failure.error
    return result.batch
