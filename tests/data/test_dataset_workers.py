"""Datasets with worker threads, with worker processes, and under `async for`."""

import gc
import os
import threading
import time

import anyio
import numpy as np
import pytest
from support.callers import run_concurrently
from support.datasets import check_resumes, collect_outcomes
from support.queues import make_int_queue
from support.scripts import run_script
from support.waiting import TIMEOUT_SECONDS, count_waiters, list_worker_threads, wait_until

import tfqueues as tfq
from tfqueues.data import Dataset, ThreadPool
from tfqueues.errors import CancelledError, ProducerError

make_range = Dataset.range


@pytest.fixture(autouse=True)
def check_workers_exit():
    yield
    wait_until(lambda: not list_worker_threads())


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


@pytest.mark.parametrize(
    "options", [{"workers": 1}, {"workers": 5}, {"workers": 2, "processes": True}]
)
def test_worker_count_does_not_change_output(options, frequent_switches):
    def augment(x, rng):
        return np.full(2000, x + rng.random())

    def make_dataset(**options):
        return make_range(300).shuffle(8, seed=3).map(augment, seed=4, **options).repeat(2).batch(7)

    assert all(map(np.array_equal, list(make_dataset(**options)), make_dataset()))


@pytest.mark.parametrize(
    "make_dataset",
    [
        lambda fn: make_range(3).map(fn, workers=3),
        lambda fn: make_range(3).interleave(
            lambda x: Dataset.from_tensors(x).map(fn), 3, workers=3
        ),
    ],
)
def test_workers_run_concurrently(make_dataset):
    barrier = threading.Barrier(3, timeout=TIMEOUT_SECONDS)
    assert list(make_dataset(lambda x: (barrier.wait(), x)[1])) == [0, 1, 2]


@pytest.mark.parametrize(
    "make_dataset",
    [
        lambda fn: make_range(3).map(fn, workers=2, deterministic=False),
        lambda fn: make_range(3).parallel_interleave(
            lambda x: make_range(x, x + 1).map(fn), 2, sloppy=True
        ),
    ],
)
def test_unordered_stage_does_not_wait_for_slow_element(make_dataset):
    release = threading.Event()
    iterator = iter(make_dataset(lambda x: x or (release.wait(TIMEOUT_SECONDS), x)[1]))
    assert [next(iterator), next(iterator)] == [1, 2]
    release.set()
    assert list(iterator) == [0]


def test_prefetch_is_bounded_by_buffer_size():
    computed = []
    iterator = iter(
        make_range(100).map(lambda x: computed.append(x) or time.sleep(0.003)).prefetch(5)
    )
    next(iterator)
    wait_until(lambda: len(computed) >= 6)
    iterator.state_dict()
    assert len(computed) == 6


@pytest.mark.parametrize("processes", [False, True])
def test_element_does_not_wait_for_later_elements(processes):
    requests = make_int_queue(None)
    data = Dataset.from_generator(lambda: requests).map(abs, 2, processes=processes).prefetch(50)
    with iter(data) as iterator:
        for burst_size in 300, 1, 2:
            requests.enqueue_many(np.arange(burst_size))
            assert [next(iterator) for _ in range(burst_size)] == list(range(burst_size))


@pytest.mark.parametrize(
    "make_dataset",
    [
        lambda: make_range(9).repeat().map(abs, 3).prefetch(2).map(abs, 2),
        lambda: make_range(9).interleave(
            lambda _: make_range(9).repeat().prefetch(2), 3, workers=2
        ),
        lambda: Dataset.from_queue(make_int_queue(5, 1)).map(abs, 2).ignore_errors().prefetch(2),
        lambda: Dataset.counter().filter(lambda x: x == 0).prefetch(2),
        lambda: make_range(1).concatenate(make_range(1).sleep(1e9)).prefetch(2),
    ],
)
def test_dropping_iterator_stops_workers(make_dataset):
    for _ in make_dataset():
        assert list_worker_threads()
        break
    assert not list_worker_threads()


@pytest.mark.parametrize(
    "dataset",
    [
        make_range(10**6).map(lambda x: 1 / (int(x) - 5), workers=2),
        make_range(10**6).map(lambda x: 1 / (int(x) - 5)).batch(2).prefetch(2),
        make_range(9).interleave(lambda x: make_range(10**6) if x < 2 else 1 / 0, 4, workers=2),
    ],
)
def test_error_in_loop_stops_workers_without_garbage_collection(dataset):
    gc.disable()
    try:
        with pytest.raises(ZeroDivisionError):
            for _ in dataset:
                pass
        wait_until(lambda: not list_worker_threads())
    finally:
        gc.enable()


def test_unraised_error_does_not_keep_iterator_alive():
    def read_first_element():
        iterator = iter(
            make_range(9).interleave(lambda x: make_range(10**6) if x < 2 else 1 / 0, 4, workers=2)
        )
        assert (next(iterator), bool(list_worker_threads())) == (0, True)

    read_first_element()
    gc.collect()
    wait_until(lambda: not list_worker_threads())


def test_empty_queue_does_not_block_other_interleave_inputs():
    queues = [make_int_queue(1, n) for n in range(3)]
    with iter(
        make_range(3).interleave(lambda n: Dataset.from_queue(queues[n]), 3, workers=1)
    ) as iterator:
        assert [next(iterator) for _ in queues] == [0, 1, 2]


def test_read_ahead_is_bounded_by_result_bytes():
    large_array, computed = np.empty(1 << 22, np.uint8), []
    with iter(
        make_range(10**6).map(lambda x: (computed.append(x), large_array)[1], workers=2)
    ) as iterator:
        for _ in range(2000):
            next(iterator)
        iterator.read(1)
        assert len(computed) < 2020


def test_take_stops_upstream_workers():
    iterator = iter(Dataset.counter().map(abs, 2).take(3))
    assert list(iterator) == [0, 1, 2]
    assert not list_worker_threads()


def test_close_wakes_consumer_on_another_thread():
    source = make_int_queue(1)
    iterator = iter(Dataset.from_queue(source).prefetch(1).batch(2))

    def consume():
        with pytest.raises(CancelledError):
            next(iterator)

    run_concurrently(consume, lambda: (wait_until(lambda: count_waiters(source)), iterator.close()))


def test_stopping_feed_cancels_dataset_wait():
    source = make_int_queue(1)
    with tfq.feed(make_int_queue(1), Dataset.from_queue(source).prefetch(1).ignore_errors()):
        wait_until(lambda: count_waiters(source))
    assert not count_waiters(source)


def test_threads_can_share_iterator(frequent_switches):
    iterator = iter(make_range(3000).map(int, 2).shuffle(9))
    parts = run_concurrently(*[lambda: list(iterator)] * 3)
    assert sorted(np.concatenate(parts)) == list(range(3000))


def test_interpreter_exits_with_open_iterator():
    result = run_script("""
        import tfqueues as tfq
        data = tfq.data.Dataset.counter().map(abs, 2, processes=True).map(abs, 2).prefetch(3)
        iterator = iter(data.ignore_errors())
        print(next(iterator))
    """)
    assert (result.returncode, result.stdout, result.stderr) == (0, "0\n", "")


def test_thread_pool_limits_calls_across_datasets():
    active_calls, concurrency_samples = [], []

    def record_concurrency(x):
        active_calls.append(x)
        concurrency_samples.append(len(active_calls))
        time.sleep(0.002)
        active_calls.pop()
        return x

    data = (
        make_range(20)
        .map(record_concurrency, 4)
        .map(record_concurrency, 4)
        .with_thread_pool(ThreadPool(2))
    )
    assert list(Dataset.zip(data, data)) == [(x, x) for x in range(20)]
    assert max(concurrency_samples) == 2


@pytest.mark.parametrize("workers", [0, 3])
def test_library_threads_are_limited_only_during_map_function(workers):
    threadpoolctl = pytest.importorskip("threadpoolctl")

    def get_thread_counts(_=None):
        return {library["num_threads"] for library in threadpoolctl.threadpool_info()}

    initial_counts = get_thread_counts()
    assert (
        list(make_range(6).map(get_thread_counts, workers).max_intra_op_parallelism(1)) == [{1}] * 6
    )
    assert get_thread_counts() == initial_counts


def test_worker_processes_are_reused_across_epochs_and_exit_with_iteration():
    iterator = iter(make_range(4).map(lambda _: os.getpid(), 2, processes=True).repeat(5))
    pids = set(iterator)
    assert os.getpid() not in pids
    assert len(pids) <= 2
    assert not any(map(is_running, pids))


def test_dropping_iterator_terminates_worker_processes():
    pid = next(iter(Dataset.counter().map(lambda _: os.getpid(), 1, processes=True)))
    assert not is_running(pid)


def test_error_in_worker_process_keeps_type_and_position():
    class OddNumberError(Exception):
        def __init__(self, number, reason):
            super().__init__(f"{number} is {reason}")

    def require_even(x):
        if x % 2:
            raise OddNumberError(x, "odd")
        return int(x)

    first, (error_type, message, notes), last = collect_outcomes(
        iter(make_range(3).map(require_even, 1, processes=True))
    )
    assert (first, error_type, message, last) == ((int, 0), OddNumberError, "1 is odd", (int, 2))
    assert notes[0] == "in dataset stage 'map(require_even)', element 1"


def test_ignore_errors_does_not_hide_worker_process_death():
    data = make_range(9).map(lambda x: os._exit(3), 1, processes=True).prefetch(2).ignore_errors()
    with pytest.raises(ProducerError, match="status 3"):
        list(data)


def test_ignore_errors_does_not_hide_worker_startup_failure():
    lock = threading.Lock()
    with pytest.raises(TypeError, match="pickle"):
        list(make_range(9).map(lambda x: lock.locked(), 1, processes=True).ignore_errors())


def test_state_of_process_workers_resumes_without_workers():
    def make_dataset(**options):
        return make_range(40).shuffle(5).map(lambda x, rng: x + rng.random(), **options).batch(4)

    assert len(check_resumes(lambda: make_dataset(workers=2, processes=True), make_dataset)) == 10


@pytest.mark.anyio
async def test_async_iteration_yields_elements_and_errors():
    assert [x async for x in make_range(5).map(abs, 2)] == list(range(5))
    with pytest.raises(ZeroDivisionError):
        [x async for x in make_range(5).map(lambda x: 1 / int(x))]
    async with tfq.async_.wrap(tfq.Session(np.sum)) as session:
        assert [x async for x in session.stream(make_range(4).batch(2))] == [1, 5]


@pytest.mark.anyio
async def test_cancelled_anext_loses_no_element_and_does_not_advance_state():
    release = threading.Event()
    data = make_range(3).map(lambda x: (release.wait(TIMEOUT_SECONDS), x)[1])
    iterator, resumed = aiter(data), aiter(data)
    with anyio.move_on_after(0.01) as scope:
        await anext(iterator)
    assert scope.cancelled_caught
    release.set()
    await resumed.load_state_dict(await iterator.state_dict())
    assert [x async for x in iterator] == [x async for x in resumed] == [0, 1, 2]


@pytest.mark.anyio
async def test_aclose_cancels_pending_read():
    source = make_int_queue(1)
    iterator = aiter(Dataset.from_queue(source).prefetch(1).ignore_errors())
    with anyio.move_on_after(0.01):
        await anext(iterator)
    await iterator.aclose()
    assert not count_waiters(source)
    with pytest.raises(CancelledError):
        await anext(iterator)
