"""Read-ahead restores undelivered elements to their queue, and is bounded by bytes."""

import gc
import itertools
import os
import pickle
import signal
import sys
import threading
import time
import warnings
import weakref

import anyio
import numpy as np
import pytest
from support.queues import drain_queue, make_int_queue
from support.scripts import run_script
from support.waiting import TIMEOUT_SECONDS, count_waiters, wait_until

import tfqueues as tfq
from tfqueues._kernels.waiting.metrics import Meter
from tfqueues.async_ import wrap
from tfqueues.data import Dataset
from tfqueues.errors import FailedPreconditionError, ProducerError
from tfqueues.sessions._batch_source import StagedBatchSource
from tfqueues.sessions._placement import make_placement
from tfqueues.sessions._stream import Stream

COUNT = 200
from_queue = Dataset.from_queue


def make_queue(count=COUNT):
    return make_int_queue(None, *range(count))


def flatten_results(results):
    return [int(value) for result in results for value in np.ravel(result)]


def open_stream(batches):
    return tfq.Session(np.copy).stream(batches)


def wait_for_read_ahead(queue):
    """Wait until `queue` has the same size in consecutive polls."""
    sizes = [None, len(queue)]
    while sizes[-1] != sizes[-2]:
        time.sleep(0.005)
        sizes.append(len(queue))


def interleave_queue(queue, **options):
    return Dataset.range(2).interleave(lambda _: from_queue(queue), 2, **options)


ORDERED_CONSUMERS = {
    "batch": lambda queue: from_queue(queue).batch(4),
    "prefetch": lambda queue: from_queue(queue).prefetch(8),
    "batch_prefetch": lambda queue: from_queue(queue).batch(4).prefetch(2),
    "map_threads": lambda queue: from_queue(queue).map(int, workers=2).batch(4),
    "map_batch_prefetch": lambda queue: from_queue(queue).map(int).batch(4).prefetch(3),
    "batch_unbatch": lambda queue: from_queue(queue).batch(8).map(abs, 2).unbatch().prefetch(3),
    "window": lambda queue: from_queue(queue).sliding_window_batch(3, 3).prefetch(2),
    "zip": lambda queue: Dataset.zip(from_queue(queue), from_queue(queue)).prefetch(4),
    "flat_map": lambda queue: from_queue(queue).flat_map(Dataset.from_tensors).prefetch(4),
    "inner_queue": lambda queue: interleave_queue(queue).map(int, workers=2),
    "take_repeat": lambda queue: from_queue(queue).prefetch(8).take(2).repeat().prefetch(3),
    "from_generator": lambda queue: Dataset.from_generator(queue.batches, args=[3]).prefetch(2),
    "loader": lambda queue: tfq.Loader(queue, batch_size=4),
    "loader_fn": lambda queue: tfq.Loader(queue, abs, 4, workers=2),
    "loader_threads": lambda queue: tfq.Loader(queue, abs, 4, workers=2, processes=False),
    "loader_engine": lambda queue: tfq.Loader(queue, batch_size=4, engine="numpy"),
    "loader_dataset": lambda queue: tfq.Loader(from_queue(queue).prefetch(4), batch_size=3),
    "stream": lambda queue: open_stream(queue.batches(4)),
    "stream_loader": lambda queue: open_stream(tfq.Loader(queue, batch_size=4)),
    "stream_dataset": lambda queue: open_stream(from_queue(queue).batch(4).prefetch(2)),
    "stream_stream": lambda queue: open_stream(
        tfq.prefetch_to_device(queue.batches(4), engine="numpy")
    ),
}
REORDERING_CONSUMERS = {
    "shuffle": lambda queue: from_queue(queue).shuffle(16, seed=0).batch(3).prefetch(2),
    "unordered_map": lambda queue: from_queue(queue).map(int, 3, deterministic=False),
    "interleave_workers": lambda queue: interleave_queue(queue, workers=2).batch(3),
    "interleave_unordered": lambda queue: interleave_queue(queue, workers=2, deterministic=False),
    "buckets": lambda queue: (
        from_queue(queue).bucket_by_sequence_length(lambda n: n % 3, [1], [2, 3]).prefetch(2)
    ),
    "windows": lambda queue: (
        from_queue(queue).group_by_window(lambda n: n % 3, lambda _, w: w.batch(2), 2).prefetch(2)
    ),
    "loader_shuffle": lambda queue: tfq.Loader(queue, None, 4, shuffle=True, shuffle_buffer=16),
}
CONSUMERS = ORDERED_CONSUMERS | REORDERING_CONSUMERS


@pytest.mark.parametrize("is_shared", [False, True], ids=["local", "handle"])
@pytest.mark.parametrize("name", CONSUMERS)
def test_dropped_iterator_restores_undelivered_elements_in_order(name, is_shared):
    queue = make_queue()
    iterator = iter(CONSUMERS[name](tfq.share(queue) if is_shared else queue))
    received = flatten_results(itertools.islice(iterator, 3))
    wait_for_read_ahead(queue)
    del iterator
    remaining = drain_queue(queue)
    assert sorted(received + remaining) == list(range(COUNT))
    assert remaining == sorted(remaining)
    if name in ORDERED_CONSUMERS:
        assert received == list(range(len(received)))


@pytest.mark.parametrize("name", CONSUMERS)
def test_complete_iteration_leaves_the_queue_empty(name):
    queue = make_queue(36)
    queue.close()
    assert sorted(flatten_results(CONSUMERS[name](queue))) == list(range(36))
    assert len(queue) == 0


def test_process_workers_restore_undelivered_elements():
    queue = make_queue()
    with iter(from_queue(queue).map(int, workers=1, processes=True)) as iterator:
        assert [next(iterator), next(iterator)] == [0, 1]
    with tfq.Loader(queue, int, 4, processes=True) as loader:
        assert next(iter(loader)).tolist() == [2, 3, 4, 5]
    assert drain_queue(queue) == list(range(6, COUNT))


def test_end_of_take_restores_elements_while_iterator_is_alive():
    queue = make_queue()
    iterator = iter(from_queue(queue).prefetch(16).take(5).batch(2))
    assert flatten_results(iterator) == [0, 1, 2, 3, 4]
    assert drain_queue(queue) == list(range(5, COUNT))


@pytest.mark.parametrize(
    "make_consumer",
    [
        lambda queue: from_queue(queue).batch(4, drop_remainder=True).prefetch(2),
        lambda queue: Dataset.zip(from_queue(queue), Dataset.range(8)).map(lambda n, _: n),
        lambda queue: tfq.Loader(queue, batch_size=4, drop_last=True),
    ],
)
def test_unused_remainder_stays_in_the_queue(make_consumer):
    queue = make_queue(10)
    queue.close()
    assert flatten_results(make_consumer(queue)) == list(range(8))
    assert list(queue) == [8, 9]


@pytest.mark.parametrize("wrap_dataset", [iter, open_stream, tfq.Loader])
def test_filtered_elements_are_consumed_up_to_the_last_output(wrap_dataset):
    queue = make_queue(20)
    queue.close()
    dataset = from_queue(queue).filter(lambda n: n % 5 == 2).prefetch(2)
    assert flatten_results(itertools.islice(wrap_dataset(dataset), 1)) == [2]
    assert len(queue) == 17
    assert flatten_results(wrap_dataset(dataset)) == [7, 12, 17]
    assert len(queue) == 0


def fail_at_six(number):
    if number == 6:
        raise ValueError("number=6")
    return number


def test_failed_element_is_consumed_and_others_are_restored():
    queue = make_queue()
    with (
        pytest.raises(ValueError, match="number=6"),
        iter(from_queue(queue).map(fail_at_six, 2).batch(4).prefetch(2)) as iterator,
    ):
        list(iterator)
    assert drain_queue(queue) == [4, 5, *range(7, COUNT)]

    queue, batches = make_queue(), []
    with pytest.raises(ProducerError):
        batches.extend(tfq.Loader(queue, fail_at_six, 4, workers=2))
    assert flatten_results(batches) == list(range(4))
    assert drain_queue(queue) == [4, 5, *range(7, COUNT)]


def negate_in_place(array):
    return np.negative(array, out=array)


@pytest.mark.parametrize("is_shared", [False, True], ids=["local", "handle"])
@pytest.mark.parametrize(
    "make_consumer",
    [
        lambda queue: from_queue(queue).map(negate_in_place, 2).padded_batch(2).prefetch(2),
        lambda queue: tfq.Loader(from_queue(queue).prefetch(2), negate_in_place, 2, pad=True),
        lambda queue: tfq.Loader(queue.batches(2), negate_in_place, pad=[1]),
    ],
)
def test_restored_elements_are_not_mutated_or_padded(make_consumer, is_shared):
    elements = [list(range(1, 2 + index % 4)) for index in range(20)]
    queue = tfq.PaddingFIFOQueue(None, "int64", [(None,)])
    for element in elements:
        queue.enqueue(np.array(element))
    iterator = iter(make_consumer(tfq.share(queue) if is_shared else queue))
    next(iterator)
    wait_for_read_ahead(queue)
    iterator.close()
    assert [element.tolist() for element in drain_queue(queue)] == elements[2:]


def test_close_restores_incomplete_batch():
    queue = make_queue(6)
    with iter(from_queue(queue).batch(4).prefetch(2)) as iterator:
        next(iterator)
        wait_until(lambda: count_waiters(queue) == 1)
    assert drain_queue(queue) == [4, 5]


def test_stream_over_external_iterator_preserves_handle_order():
    queue = make_queue()
    with (
        iter(from_queue(tfq.share(queue)).prefetch(2)) as iterator,
        open_stream(iterator) as results,
    ):
        assert next(results) == 0
        wait_until(lambda: len(queue) == COUNT - 5)
    assert drain_queue(queue) == list(range(1, COUNT))


def test_closing_loader_restores_elements_of_open_iteration():
    queue = make_queue()
    with tfq.Loader(queue, abs, 4, workers=1) as loader:
        iterator = iter(loader)
        next(iterator)
        wait_until(lambda: len(queue) <= COUNT - 8)
    with pytest.raises(ProducerError):
        next(iterator)
    assert drain_queue(queue) == list(range(4, COUNT))


@pytest.mark.parametrize(
    "make_consumer",
    [
        lambda queue: tfq.Loader(queue, abs, 4, seed=0, workers=2),
        lambda queue: tfq.Loader(queue, None, 4, seed=0, shuffle=True, shuffle_buffer=8),
        lambda queue: open_stream(tfq.Loader(queue, batch_size=4, seed=0)),
    ],
)
def test_resumed_consumer_restores_elements_of_its_state(make_consumer):
    count = COUNT  # More than a Loader buffers, so that it does not wait in the queue.
    consumer = make_consumer(make_queue(count))
    iterator = iter(consumer)
    received = flatten_results(itertools.islice(iterator, 2))
    state = consumer.state_dict()
    iterator.close()

    queue = make_queue(count)
    consumer = make_consumer(queue)
    consumer.load_state_dict(state)
    iterator = iter(consumer)
    received += flatten_results(itertools.islice(iterator, 1))
    iterator.close()
    assert drain_queue(queue) == sorted(set(range(count)) - set(received))
    assert len(set(received)) == 12


@pytest.mark.parametrize(
    "make_consumer",
    [
        lambda queue: aiter(from_queue(queue).batch(4).prefetch(2)),
        lambda queue: wrap(tfq.Session(np.copy)).stream(wrap(tfq.share(queue)).batches(4)),
        lambda queue: wrap(tfq.Session(np.copy)).stream(tfq.Loader(queue, batch_size=4)),
    ],
)
def test_async_iterator_restores_undelivered_elements(make_consumer):
    queue = make_queue()

    async def consume():
        iterator = make_consumer(queue)
        assert (await anext(iterator)).tolist() == [0, 1, 2, 3]
        await iterator.aclose()

    anyio.run(consume)
    assert drain_queue(queue) == list(range(4, COUNT))


def stage_on_thread(batches):
    """Return a stream with a staging thread, which a local queue gets only on an accelerator."""
    batch_source = StagedBatchSource(batches, make_placement(None, "numpy"))
    return Stream(batch_source, 2, lambda transfer: transfer.finish(), Meter("wait", "A stream"))


def test_staging_thread_keeps_each_element_once_across_a_state():
    queue = make_queue()
    with stage_on_thread(queue.batches(4)) as batches:
        assert next(batches).tolist() == [0, 1, 2, 3]
        wait_until(lambda: len(queue) == COUNT - 12)
        state = batches.state_dict()
    assert drain_queue(queue) == list(range(4, COUNT))

    queue = make_queue(30)
    with stage_on_thread(queue.batches(4)) as batches:
        batches.load_state_dict(state)
        assert next(batches).tolist() == [4, 5, 6, 7]
    assert drain_queue(queue) == list(range(8, COUNT))


def test_async_stream_restores_batch_of_cancelled_wait():
    queue, has_run, may_return = make_queue(), threading.Event(), threading.Event()

    def run_step(batch):
        negate_in_place(batch)
        has_run.set()
        may_return.wait(TIMEOUT_SECONDS)

    async def consume():
        async with wrap(tfq.Session(run_step)).stream(queue.batches(4)) as results:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(results.__anext__)
                await anyio.to_thread.run_sync(has_run.wait, TIMEOUT_SECONDS)
                tasks.cancel_scope.cancel()
            may_return.set()

    anyio.run(consume)
    assert drain_queue(queue) == list(range(COUNT))


def test_exit_restores_elements_to_queue_in_another_process():
    queue = make_queue()
    handle = tfq.share(queue)
    code = f"""
        import pickle, numpy as np, tfqueues as tfq
        results = tfq.Session(np.copy).stream(pickle.loads({pickle.dumps(handle)!r}).batches(4))
        next(results)
    """
    assert run_script(code).stderr == ""
    assert drain_queue(queue) == list(range(4, COUNT))


def test_ray_handle_restores_undelivered_elements(cluster):
    from support.ray_cluster import get_node_options

    queue = tfq.remote.on_ray(
        tfq.FIFOQueue, None, "int64", [()], ray_options=get_node_options("far")
    )
    queue.enqueue_many(np.arange(40))
    with open_stream(queue.batches(4)) as results:
        next(results)
        wait_until(lambda: len(queue) <= 32)
    assert queue.dequeue_many(36, timeout=TIMEOUT_SECONDS).tolist() == list(range(4, 40))


class LiveArrays:
    """Creates arrays of 1 MiB from `first_large_index` on, and counts how many exist at once."""

    def __init__(self, first_large_index):
        self._first_large_index = first_large_index
        self._arrays = weakref.WeakValueDictionary()
        self.peak_count = 0

    def make_array(self, index):
        if index < self._first_large_index:
            return np.zeros(1, np.uint8)
        array = self._arrays[int(index)] = np.zeros(1 << 20, np.uint8)
        self.peak_count = max(self.peak_count, len(self._arrays))
        return array


@pytest.mark.parametrize("first_large_index", [0, 2000])
@pytest.mark.parametrize("workers", [None, 2])
def test_read_ahead_is_bounded_by_input_bytes(workers, first_large_index):
    arrays = LiveArrays(first_large_index)
    inputs = Dataset.range(first_large_index + 400).map(arrays.make_array)
    sizes = flatten_results(inputs.map(len, workers=workers).batch(1024))
    assert sizes == [1] * first_large_index + [1 << 20] * 400
    assert arrays.peak_count <= 40


@pytest.mark.parametrize(
    "make_consumer",
    [
        lambda queue: from_queue(queue).map(len).prefetch(tfq.data.AUTOTUNE).batch(24),
        lambda queue: from_queue(queue).map(len, workers=1).batch(24),
    ],
)
def test_read_ahead_is_bounded_by_the_bytes_of_queue_elements(make_consumer):
    queue = tfq.FIFOQueue(None, "uint8", [(4 << 20,)])
    queue.enqueue_many(np.zeros((40, 4 << 20), np.uint8))
    with iter(make_consumer(queue)) as iterator:
        next(iterator)
        wait_for_read_ahead(queue)
        assert len(queue) >= 40 - 24 - 8


def generate_reused(buffer):
    for index in range(40):
        buffer[...] = index
        yield {"value": buffer}


def read_slowly(item):
    time.sleep(0.0005)
    return int(item["value"][0])


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_generator_may_reuse_one_buffer(library):
    buffer = pytest.importorskip(library).zeros(3)
    dataset = Dataset.from_generator(generate_reused, args=[buffer]).prefetch(8).map(read_slowly)
    assert list(dataset) == list(range(40))
    assert flatten_results(tfq.Loader(generate_reused(buffer), read_slowly, workers=4)) == list(
        range(40)
    )


def test_generator_may_reuse_one_buffer_with_worker_processes():
    items = generate_reused(np.zeros(3))
    with tfq.Loader(items, lambda item: item["value"][0], processes=True) as loader:
        assert flatten_results(loader) == list(range(40))


@pytest.mark.parametrize(
    "make_iterator",
    [
        lambda queue: iter(from_queue(queue).prefetch(4)),
        lambda queue: iter(tfq.Loader(queue)),
        lambda queue: open_stream(tfq.share(queue).batches(1)),
    ],
)
def test_inherited_iterator_raises_and_its_finalizer_does_nothing(make_iterator):
    queue = make_queue()
    iterator = make_iterator(queue)
    assert flatten_results([next(iterator)]) == [0]
    with warnings.catch_warnings(action="ignore"):
        child_pid = os.fork()
    if not child_pid:
        exit_code = 1
        try:
            signal.alarm(TIMEOUT_SECONDS)
            sys.unraisablehook = lambda _: os._exit(2)
            for name in "__next__", "close", "state_dict", "__enter__":
                if hasattr(iterator, name):
                    with pytest.raises(FailedPreconditionError, match="fork"):
                        getattr(iterator, name)()
            del iterator
            gc.collect()
            exit_code = 0
        finally:
            os._exit(exit_code)
    assert os.waitpid(child_pid, 0)[1] == 0
    iterator.close()
    assert drain_queue(queue) == list(range(1, COUNT))


@pytest.mark.parametrize(
    "transform",
    [
        lambda dataset: dataset.batch(16).prefetch(2),
        lambda dataset: dataset.map(lambda *leaves: leaves).batch(16).prefetch(2),
        lambda dataset: dataset.batch(16).prefetch(2).unbatch().batch(5),
        lambda dataset: dataset.batch(16).unbatch().shuffle(9).batch(5),
        lambda dataset: dataset.shuffle(20).batch(16).prefetch(2),
    ],
)
def test_elements_of_a_block_are_restored_in_order(transform):
    queue = tfq.FIFOQueue.like((0, np.zeros(1024)), None)
    queue.enqueue_many((np.arange(100), np.arange(100.0)[:, None].repeat(1024, 1)))
    with iter(transform(Dataset.from_queue(queue))) as iterator:
        received = next(iterator)[0].tolist()
    wait_until(lambda: len(queue) == 100 - len(received))
    indices, rows = queue.dequeue_many(len(queue))
    assert indices.tolist() == [index for index in range(100) if index not in received]
    assert (rows == indices[:, None]).all()


@pytest.mark.parametrize("example", [0, [0, 0.5], [0, np.zeros(2)], {"x": (True, np.zeros(2))}])
def test_batch_of_stored_elements_equals_their_collation(example):
    queue = tfq.FIFOQueue.like(example, None)
    for _ in range(20):
        queue.enqueue(example)
    [expected] = Dataset.from_list(list(itertools.islice(queue, 10))).batch(10)
    assert repr(next(iter(Dataset.from_queue(queue).batch(10)))) == repr(expected)


@pytest.mark.parametrize("batch_size", [4, 16])
@pytest.mark.parametrize("failing_element", [0, 3, 16])
@pytest.mark.parametrize(
    "make_dataset",
    [
        Dataset.from_queue,
        lambda queue: Dataset.from_queue(queue).shuffle(5),
        lambda queue: Dataset.from_queue(queue).filter(lambda _: True),
        lambda queue: Dataset.from_generator(lambda: (x for x in queue)),
    ],
    ids=["queue", "shuffle", "filter", "generator"],
)
def test_error_consumes_no_other_element_of_its_block(make_dataset, failing_element, batch_size):
    queue, received = make_int_queue(None, *range(60)), []
    queue.close()
    dataset = make_dataset(queue).map(lambda x: x + 0 // int(x - failing_element))
    with iter(dataset.batch(batch_size)) as iterator, pytest.raises(ZeroDivisionError):
        received.extend(itertools.chain.from_iterable(iterator))
    elements = [*received, *queue]
    if make_dataset is Dataset.from_queue or failing_element not in elements:
        elements.append(failing_element)
    assert sorted(elements) == list(range(60))
