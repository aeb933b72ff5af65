"""A user's iterator that dequeues is advanced on demand, and loses or repeats no element."""

import gc
import itertools
import threading
import time

import anyio
import anyio.lowlevel
import numpy as np
import pytest
from support.queues import drain_queue, make_int_queue
from support.scripts import run_script
from support.waiting import count_waiters, wait_until

import tfqueues as tfq
from tfqueues.async_ import wrap
from tfqueues.data import Dataset
from tfqueues.errors import FailedPreconditionError

COUNT = 60
THREADS = {"workers": 1, "processes": False}


def overwrite_batches(queue):
    for batch in queue.batches(2):
        result = batch.copy()
        batch[:] = -1
        yield result


SOURCES = {
    "batches": overwrite_batches,
    "map": lambda queue: map(int, queue),
    "islice": lambda queue: itertools.islice(queue, 40),
    "dequeue": lambda queue: (queue.dequeue() for _ in range(40)),
    "dequeue_many": lambda queue: (queue.dequeue_many(2) for _ in range(20)),
    "dequeue_batch": lambda queue: (queue.dequeue_batch(2) for _ in range(20)),
    "dataset": lambda queue: (x for x in Dataset.from_queue(queue).prefetch(2)),
    "stream": lambda queue: (x for x in tfq.Session(np.copy).stream(queue.batches(2))),
    "loader": lambda queue: (x for x in tfq.Loader(queue, int, 2, **THREADS)),
}
CONSUMERS = {
    "stream": lambda make_source: tfq.Session(np.copy).stream(make_source()),
    "loader": lambda make_source: iter(tfq.Loader(make_source(), batch_size=2, **THREADS)),
    "prefetch": lambda make_source: iter(Dataset.from_generator(make_source).batch(2).prefetch(2)),
    "map": lambda make_source: iter(Dataset.from_generator(make_source).map(np.copy, 2).batch(2)),
    "nested": lambda make_source: tfq.prefetch_to_device(
        tfq.Loader(Dataset.from_generator(make_source).prefetch(2), np.copy, 2, **THREADS),
        engine="numpy",
    ),
}


def read_three_results(iterator):
    return [int(value) for _ in range(3) for value in np.ravel(next(iterator))]


@pytest.mark.parametrize("is_shared", [False, True], ids=["local", "handle"])
@pytest.mark.parametrize("consumer", CONSUMERS)
@pytest.mark.parametrize("source", SOURCES)
def test_undelivered_elements_are_restored_in_order(source, consumer, is_shared):
    queue = make_int_queue(None, *range(COUNT))
    reader = tfq.share(queue) if is_shared else queue
    iterator = CONSUMERS[consumer](lambda: SOURCES[source](reader))
    received = read_three_results(iterator)
    iterator.close()
    del iterator
    wait_until(lambda: len(queue) == COUNT - len(received))
    remaining = drain_queue(queue)
    if is_shared and source in ("dataset", "stream", "loader"):
        remaining.sort()  # A handle does not know the order of concurrent calls.
    assert received + remaining == list(range(COUNT))


@pytest.mark.parametrize("consumer", CONSUMERS)
def test_queue_that_generator_enqueues_to_gets_no_duplicates(consumer):
    pool = make_int_queue(None, 0, 1, 2)

    def borrow_tokens():
        for _ in range(40):
            token = pool.dequeue()
            pool.enqueue(token)
            yield token

    iterator = CONSUMERS[consumer](borrow_tokens)
    read_three_results(iterator)
    iterator.close()
    assert sorted(drain_queue(pool)) == [0, 1, 2]


def retry_unchanged(queue):
    failed_tasks = set()
    for task, attempt in queue:
        if task % 3 or task in failed_tasks:
            yield task
        else:
            failed_tasks.add(task)
            queue.enqueue((int(task), attempt))


def retry_with_attempt_count(queue):
    for task, attempt in queue:
        if task % 3 or attempt:
            yield task
        else:
            queue.enqueue((task, attempt + 1))


def retry_first_row(queue):
    for tasks, attempts in queue.batches(3):
        queue.enqueue_many((tasks[:1], attempts[:1]))
        yield tasks[1:]


def enqueue_child_task(queue):
    for task, attempt in queue:
        queue.enqueue((task + 1000, attempt))
        yield task


@pytest.mark.parametrize("is_shared", [False, True], ids=["local", "handle"])
@pytest.mark.parametrize("consumer", CONSUMERS)
@pytest.mark.parametrize(
    "generate", [retry_unchanged, retry_with_attempt_count, retry_first_row, enqueue_child_task]
)
def test_work_queue_keeps_each_task_once(generate, consumer, is_shared):
    queue = tfq.FIFOQueue(None, ["int64", "int64"], [(), ()])
    queue.enqueue_many([np.arange(COUNT), np.zeros(COUNT, np.int64)])
    reader = tfq.share(queue) if is_shared else queue
    iterator = CONSUMERS[consumer](lambda: generate(reader))
    received = read_three_results(iterator)
    iterator.close()
    tasks = received + queue.dequeue_many(len(queue))[0].tolist()
    children = [task + 1000 for task in received] if generate is enqueue_child_task else []
    assert sorted(tasks) == [*range(COUNT), *children]


@pytest.mark.parametrize("consumer", CONSUMERS)
def test_token_that_callers_generator_still_holds_is_not_duplicated(consumer):
    pool = make_int_queue(None, 0, 1, 2)

    def borrow_tokens():
        while True:
            token = pool.dequeue()
            try:
                yield token
            finally:
                pool.enqueue(token)

    generator = borrow_tokens()
    iterator = CONSUMERS[consumer](lambda: generator)
    read_three_results(iterator)
    iterator.close()
    generator.close()
    assert sorted(drain_queue(pool)) == [0, 1, 2]


@pytest.mark.parametrize("consumer", CONSUMERS)
def test_token_that_another_thread_returns_is_not_duplicated(consumer):
    pool, threads = make_int_queue(None, 0, 1, 2), []

    def lend_tokens():
        for token in pool:
            threads.append(threading.Thread(target=pool.enqueue, args=[token]))
            threads[-1].start()
            yield token

    iterator = CONSUMERS[consumer](lend_tokens)
    received = read_three_results(iterator)
    iterator.close()
    for thread in threads:
        thread.join()
    assert (len(threads), sorted(drain_queue(pool))) == (len(received), [0, 1, 2])


@pytest.mark.parametrize("has_item_queue", [False, True])
def test_dequeue_in_finally_is_not_restored(has_item_queue):
    queue, acknowledgements = make_int_queue(None, 0, 1), make_int_queue(None, 7)

    def generate_items():
        try:
            yield from itertools.islice(queue, 2) if has_item_queue else range(2)
        finally:
            acknowledgements.dequeue()

    with iter(Dataset.from_generator(generate_items).prefetch(4)) as iterator:
        assert next(iterator) == 0
        wait_until(lambda: has_item_queue or not len(acknowledgements))
    assert (drain_queue(queue)[-1:], drain_queue(acknowledgements)) == ([1], [])


def test_generator_with_its_own_queue_and_other_branches_are_read_ahead():
    queue, read_counts = make_int_queue(None, *range(COUNT)), []

    def buffer_items():
        for item in make_int_queue(None, *range(COUNT)):
            read_counts.append(item + 1)
            yield item

    sources = (lambda: (x for x in queue), buffer_items)
    branches = tuple(Dataset.from_generator(source).prefetch(4) for source in sources)
    with iter(Dataset.zip(branches)) as iterator:
        assert next(iterator) == (0, 0)
        wait_until(lambda: read_counts[-1] >= 4)
        assert len(queue) == COUNT - 1


def test_iterator_with_a_state_is_read_on_demand():
    queue = make_int_queue(None, *range(COUNT))

    class StatefulReader(map):
        state_dict = load_state_dict = dict

    for consumer in CONSUMERS.values():
        expected_count, iterator = len(queue), consumer(lambda: StatefulReader(int, queue))
        expected_count -= len(read_three_results(iterator))
        iterator.close()
        assert len(queue) == expected_count


@pytest.mark.parametrize("deterministic", [False, True])
def test_interleaved_generators_lose_no_element(deterministic):
    queue = make_int_queue(None, *range(COUNT))
    inner = Dataset.from_generator(lambda: (x for x in queue))
    dataset = Dataset.range(3).interleave(
        lambda _: inner, 2, workers=2, deterministic=deterministic
    )
    with iter(dataset) as iterator:
        received = list(itertools.islice(iterator, 9))
    wait_until(lambda: len(queue) == COUNT - 9)
    assert sorted(received + drain_queue(queue)) == list(range(COUNT))


def test_generator_whose_buffered_items_were_restored_is_not_reused():
    queue = make_int_queue(None, *range(COUNT))
    generator = (x for x in queue)
    received = next(
        iter(tfq.Loader(generator, batch_size=2, shuffle=True, shuffle_buffer=8))
    ).tolist()
    assert sorted(received + drain_queue(queue)) == list(range(COUNT))
    with pytest.raises(FailedPreconditionError, match="Create a new generator"):
        tfq.prefetch_to_device(generator, engine="numpy")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:os.fork")
@pytest.mark.parametrize("task_count", [5, COUNT], ids=["source_is_blocked", "queue_is_full"])
@pytest.mark.parametrize("options", [{}, {"workers": 3}, {"processes": "fork"}], ids=str)
def test_stopped_feed_enqueues_every_item_that_its_generator_yielded(options, task_count):
    queue, target, yielded = make_int_queue(None, *range(task_count)), make_int_queue(2), []

    def split_batches():
        for batch in queue.batches(5):
            for row in batch:
                yielded.append(row)
                yield row

    generator = split_batches()
    with tfq.feed(target, generator, int, close=False, **options):
        received = target.dequeue_many(2).tolist()
        wait_until(lambda: len(yielded) > 4)
    queue.close()
    assert received + drain_queue(target) == yielded
    assert [*yielded, *generator, *queue] == list(range(task_count))


def test_generator_continues_inside_a_batch_after_its_stream_is_closed():
    queue = make_int_queue(None, *range(COUNT))
    queue.close()
    rows, session = (row for batch in queue.batches(4) for row in batch), tfq.Session(np.copy)
    with session.stream(rows) as results:
        received = [int(next(results)) for _ in range(6)]
    assert received + list(map(int, rows)) == list(range(COUNT))


def test_item_of_many_dequeues_is_restored_in_full():
    queue = make_int_queue(None, *range(15_000))
    sums = Dataset.from_generator(lambda: (sum(itertools.islice(queue, 5000)) for _ in range(3)))
    with iter(sums.batch(2, drop_remainder=True)) as iterator:
        assert len(list(iterator)) == 1
    assert drain_queue(queue) == list(range(10_000, 15_000))


async def iterate_async(queue):
    async for element in wrap(queue):
        yield element


async def dequeue_async(queue):
    while True:
        await anyio.lowlevel.checkpoint()
        yield await wrap(queue).dequeue_many(1)


@pytest.mark.anyio
@pytest.mark.parametrize("consumer", ["stream", "feed"])
@pytest.mark.parametrize("generate", [iterate_async, dequeue_async])
async def test_async_generator_loses_no_element(generate, consumer):
    queue, target = make_int_queue(None), wrap(make_int_queue(2))
    generator = generate(queue)
    if consumer == "stream":
        context = results = wrap(tfq.Session(np.copy)).stream(generator)
    else:
        context, results = target.feed(generator, np.sum, 2, close=False), aiter(target)

    async def fill_queue():
        await anyio.to_thread.run_sync(wait_until, lambda: count_waiters(queue))
        queue.enqueue_many(np.arange(COUNT))

    async with anyio.create_task_group() as tasks, context:
        tasks.start_soon(fill_queue)
        received = [int(np.sum(await anext(results))) for _ in range(3)]
    if consumer == "feed":
        await generator.aclose()
    assert received + drain_queue(target.sync) + drain_queue(queue) == list(range(COUNT))


class TokenBorrower:
    """Yields 30 items without a token, and then holds a token of `pool` until it is closed."""

    def __init__(self, pool):
        self.pool = pool

    def __iter__(self):
        yield from range(30)
        token = self.pool.dequeue()
        try:
            yield from itertools.count(30)
        finally:
            self.pool.enqueue(token)


@pytest.mark.parametrize("consumer", CONSUMERS)
def test_token_that_generator_returns_when_closed_is_not_duplicated(consumer):
    pool = make_int_queue(None, 0, 1, 2)
    iterator = CONSUMERS[consumer](lambda: TokenBorrower(pool))
    received_count = 0
    while received_count < 30:
        received_count += np.size(next(iterator))
    iterator.close()
    del iterator
    gc.collect()
    wait_until(lambda: len(pool) >= 3)
    assert sorted(drain_queue(pool)) == [0, 1, 2]


@pytest.mark.parametrize("consumer", CONSUMERS)
def test_complete_iteration_restores_nothing(consumer):
    queue = make_int_queue(None, *range(COUNT))
    queue.close()
    iterator = CONSUMERS[consumer](lambda: (x for x in queue if x < 10))
    assert [int(value) for item in iterator for value in np.ravel(item)] == list(range(10))
    iterator.close()
    assert len(queue) == 0


@pytest.mark.parametrize("source", ["generator", "fn", "dataset"])
def test_loader_does_not_buffer_many_leases_for_small_items(source):
    queue = tfq.FIFOQueue(None, "uint8", [(1024,)])
    queue.enqueue_many([np.zeros((500, 1024), np.uint8)])

    class SumIterable:
        def __iter__(self):
            return (row.sum() for row in queue)

    loader = {
        "generator": lambda: tfq.Loader(SumIterable(), batch_size=2, **THREADS),
        "fn": lambda: tfq.Loader(queue, np.sum, 2, workers=1),
        "dataset": lambda: tfq.Loader(
            Dataset.from_queue(queue).map(np.sum), batch_size=2, **THREADS
        ),
    }[source]()
    for _ in range(2):
        iterator = iter(loader)
        next(iterator)
        time.sleep(0.05)
        assert len(queue) > 400
        iterator.close()
    assert len(queue) == 496


@pytest.mark.parametrize("count", [1, 7, 30])
def test_choose_fastest_branch_restores_unused_trial_elements(count):
    queue = make_int_queue(None, *range(COUNT))
    branches = [lambda dataset: dataset.map(int), lambda dataset: dataset.prefetch(2)]
    with iter(Dataset.from_queue(queue).choose_fastest_branch(branches, 1, 1, 5)) as iterator:
        received = list(itertools.islice(iterator, count))
    assert received + drain_queue(queue) == list(range(COUNT))


def test_nested_async_stream_restores_undelivered_batches():
    queue = make_int_queue(None, *range(COUNT))

    async def receive_batch():
        async with (
            wrap(tfq.Session(np.copy)) as session,
            session.stream(queue.batches(2)) as inner,
            session.stream(inner) as outer,
        ):
            batch = await anext(outer)
            await anyio.to_thread.run_sync(wait_until, lambda: len(queue) <= COUNT - 6)
            return batch.tolist()

    assert anyio.run(receive_batch) + drain_queue(queue) == list(range(COUNT))


def test_child_process_restores_prefetched_elements_at_exit():
    result = run_script("""
        import multiprocessing, time
        import tfqueues as tfq
        from tfqueues.data import Dataset

        def receive_one():
            global iterator
            iterator = iter(Dataset.from_queue(handle).prefetch(4))
            next(iterator)
            while handle.size() > 7:
                time.sleep(0.001)

        queue = tfq.FIFOQueue(None, "int64", [()])
        queue.enqueue_many([list(range(10))])
        queue.close()
        handle = tfq.share(queue)
        process = multiprocessing.get_context("fork").Process(target=receive_one)
        process.start()
        process.join()
        assert list(queue) == list(range(1, 10))
    """)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("consumer", CONSUMERS)
@pytest.mark.parametrize(
    ("parents", "child_count", "depth_step"),
    [({0, 1, 2}, 1, 0), ({0}, 2, 0), ({0}, 1, 1), ({0}, 1, 0)],
    ids=["child_before_item", "several_children", "no_equal_component", "like_a_retry"],
)
def test_task_that_enqueues_children_is_not_dropped_as_a_retry(
    consumer, parents, child_count, depth_step
):
    queue = tfq.FIFOQueue(None, ["int64", "int64"], [(), ()])
    queue.enqueue_many([np.arange(COUNT), np.zeros(COUNT, np.int64)])

    def crawl_three_tasks():
        tasks = []
        for task, depth in itertools.islice(queue, 3):
            tasks.append(task)
            for _ in range(child_count if task % 3 in parents else 0):
                queue.enqueue((task + 1000, depth + depth_step))
        return np.array(tasks)

    iterator = CONSUMERS[consumer](lambda: (crawl_three_tasks() for _ in range(COUNT // 3)))
    received = read_three_results(iterator)
    iterator.close()
    tasks = received + queue.dequeue_many(len(queue))[0].tolist()
    assert sorted(task for task in tasks if task < 1000) == list(range(COUNT))
