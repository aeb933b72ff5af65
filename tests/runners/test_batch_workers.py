"""The pool of batch workers: order, shared memory, failures and cleanup."""

import ctypes
import gc
import itertools
import mmap
import multiprocessing
import os
import signal
import threading
import time
from dataclasses import dataclass

import numpy as np
import psutil
import pytest
from support.scripts import run_script
from support.waiting import wait_until

from tfqueues.errors import CancelledError, FailedPreconditionError
from tfqueues.runners._batches import segments
from tfqueues.runners._batches.segments import allocate_array
from tfqueues.runners._batches.task import WorkerExhausted
from tfqueues.runners._batches.workers import BatchWorkers

LARGE_SHAPE = (100, 100)


@dataclass
class FunctionTask:
    fetch: object

    def start_worker(self, worker_id, worker_count):
        os.environ["TEST_WORKER_ID"] = str(worker_id)

    def start_epoch(self, argument):
        return self.fetch


def start_epoch(fetch, requests, worker_count=2, **options):
    return BatchWorkers(FunctionTask(fetch), worker_count).start_epoch(iter(requests), **options)


def make_large_batch(value):
    array = allocate_array(LARGE_SHAPE, np.int64)
    array[...] = value
    return array


def count_mappings():
    with open("/proc/self/maps") as mappings:
        return sum("memfd:tfqueues" in line for line in mappings)


@pytest.fixture(autouse=True)
def check_for_leaks():
    def list_resources():
        return psutil.Process().children(), psutil.Process().num_fds(), count_mappings()

    children, descriptor_count, mapping_count = list_resources()
    yield
    if list_resources() != (children, descriptor_count, mapping_count):
        gc.collect()
    assert set(list_resources()[0]) <= set(children)
    assert list_resources()[1] <= descriptor_count
    assert list_resources()[2] <= mapping_count


@pytest.mark.parametrize("first_worker_id", [0, 2])
def test_requests_are_assigned_round_robin(first_worker_id):
    batches = start_epoch(
        lambda request: (request, int(os.environ["TEST_WORKER_ID"])),
        range(2000),
        worker_count=3,
        first_worker_id=first_worker_id,
    )
    assert list(batches) == [(index, (index + first_worker_id) % 3) for index in range(2000)]


def test_exhausted_workers_are_skipped():
    counter = itertools.count()

    def fetch(_):
        worker_id, index = int(os.environ["TEST_WORKER_ID"]), next(counter)
        if index == [1, 300, 3][worker_id]:
            raise WorkerExhausted
        return index, worker_id

    expected = [(0, 0), *((i, 1) for i in range(300)), *((i, 2) for i in range(3))]
    assert list(start_epoch(fetch, itertools.repeat(None), 3)) == sorted(expected)


def test_read_ahead_is_exact_without_groups():
    requests = itertools.count()
    batches = start_epoch(int, requests, prefetch=3, groups_requests=False)
    assert list(itertools.islice(batches, 200)) == list(range(200))
    assert next(requests) == 200 + 2 * 3


@pytest.mark.parametrize("size", [3, 3000, 100_000])
@pytest.mark.parametrize("dtype", ["f4", ">i4", "M8[s]", "U3", "O", [("a", "i2"), ("b", "f8")]])
def test_arrays_round_trip_in_both_directions(size, dtype):
    array = np.arange(2 * size).astype(dtype).reshape(2, size)
    read_only = array.copy()
    read_only.flags.writeable = False
    requests = [array, array.T, array[:, ::2], read_only, array[:0], array[0, 0, ...]]
    for actual, expected in zip(start_epoch(lambda x: x, requests, 1), requests, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
        assert actual.flags.writeable


def test_large_requests_and_responses_do_not_deadlock():
    requests = [bytes([index]) * 15_000 for index in range(250)]
    assert list(start_epoch(lambda data: data, requests, 1, prefetch=250)) == requests


def test_request_is_copied_when_it_is_read():
    def overwrite_buffer():
        buffer = np.empty(LARGE_SHAPE)
        for value in range(100):
            buffer[...] = value
            yield buffer

    assert list(start_epoch(np.max, overwrite_buffer())) == list(range(100))


def test_segments_are_recycled_without_a_copy():
    addresses = set()
    for index, batch in enumerate(start_epoch(make_large_batch, range(200), groups_requests=False)):
        assert (batch == index).all()
        assert not batch.flags.owndata
        addresses.add(batch.ctypes.data)
    assert len(addresses) < 30


@pytest.mark.parametrize("max_viewed_segments", [20, 1000])
def test_kept_batches_stay_intact_and_hold_no_descriptor(monkeypatch, max_viewed_segments):
    monkeypatch.setattr(segments, "MAX_VIEWED_SEGMENTS", max_viewed_segments)
    descriptor_count, mapping_count = psutil.Process().num_fds(), count_mappings()
    rows = [batch[3] for batch in start_epoch(make_large_batch, range(300))]
    assert [set(row) for row in rows] == [{index} for index in range(300)]
    assert psutil.Process().num_fds() <= descriptor_count
    assert count_mappings() <= mapping_count + max_viewed_segments


def test_worker_cannot_write_to_a_delivered_batch():
    earlier_batches = []

    def fetch(value):
        for batch in earlier_batches:
            batch[...] = -1
        earlier_batches.append(make_large_batch(value))
        return earlier_batches[-1]

    assert [batch.max() for batch in list(start_epoch(fetch, range(10), 1))] == list(range(10))


def test_batch_stays_intact_in_a_forked_child():
    context = multiprocessing.get_context("fork")
    is_epoch_done = context.Event()
    batches = start_epoch(make_large_batch, range(7, 50), 1)
    holder = [next(batches)]
    child = context.Process(target=lambda: is_epoch_done.wait(20) and os._exit(holder[0].max()))
    child.start()
    holder.clear()
    assert sum(1 for _ in batches) == 42
    is_epoch_done.set()
    child.join()
    assert child.exitcode == 7
    child.close()


def test_exception_replaces_only_its_batch():
    def fetch(request):
        if request == 1:
            raise KeyError("missing")
        if request == 2:
            raise StopIteration
        return threading.Lock() if request == 3 else request

    batches = start_epoch(fetch, range(5))
    assert next(batches) == 0
    with pytest.raises(KeyError, match=r"(?s)in Loader worker process 1.*in fetch"):
        next(batches)
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        next(batches)
    with pytest.raises(TypeError, match="while pickling a batch"):
        next(batches)
    assert list(batches) == [4]


def test_exception_of_the_requests_follows_the_earlier_batches():
    batches = start_epoch(int, (1 // (2 - index) for index in range(5)))
    assert [next(batches), next(batches)] == [0, 1]
    with pytest.raises(ZeroDivisionError):
        next(batches)


def test_dead_worker_raises_after_its_earlier_batches():
    def fetch(request):
        return os.kill(os.getpid(), signal.SIGKILL) if request == 1 else request

    batches = start_epoch(fetch, range(9), 1, prefetch=1)
    assert next(batches) == 0
    with pytest.raises(ChildProcessError, match="was killed by SIGKILL"):
        next(batches)
    with pytest.raises(CancelledError, match="lost its worker"):
        next(batches)


def test_timeout_loses_no_batch():
    may_finish = multiprocessing.get_context("fork").Event()
    batches = start_epoch(lambda request: may_finish.wait(20) and request, [5], timeout=0.01)
    with pytest.raises(TimeoutError, match=r"timed out after 0\.01 seconds"):
        next(batches)
    may_finish.set()
    wait_until(lambda: batches.prepare_next_batch(str) or batches._pending[0].results)
    assert list(batches) == ["5"]


def test_unordered_epoch_does_not_wait_for_slow_batch():
    may_finish = multiprocessing.get_context("fork").Event()
    batches = start_epoch(
        lambda request: request or may_finish.wait(20) * 0, range(20), in_order=False
    )
    first_batches = list(itertools.islice(batches, 10))
    may_finish.set()
    assert 0 not in first_batches
    assert sorted([*first_batches, *batches]) == list(range(20))


def test_kept_workers_discard_the_results_of_an_abandoned_epoch():
    pool = BatchWorkers(FunctionTask(make_large_batch), 2, keeps_workers=True)
    abandoned = pool.start_epoch(iter(range(100, 200)))
    next(abandoned)
    process_ids = pool.process_ids
    assert [batch.max() for batch in pool.start_epoch(iter(range(9)))] == list(range(9))
    assert pool.process_ids == process_ids
    with pytest.raises(FailedPreconditionError, match="replaced by a newer one"):
        next(abandoned)


def test_added_worker_receives_requests():
    batches = start_epoch(lambda _: os.getpid(), range(30), 1)
    batches.add_worker()
    assert len(set(batches)) == 2


def test_close_from_another_thread_interrupts_next():
    pool = BatchWorkers(FunctionTask(time.sleep), 1)
    batches = pool.start_epoch(iter([60]))
    closer = threading.Timer(0.01, pool.close)
    closer.start()
    with pytest.raises(CancelledError, match="closed during an epoch"):
        next(batches)
    closer.join()


def test_workers_end_with_a_killed_parent():
    completed = run_script("""
        import os, signal, time
        from tfqueues.runners._batches.workers import BatchWorkers

        class Task:
            def start_worker(self, worker_id, worker_count): pass
            def start_epoch(self, argument): return time.sleep

        pool = BatchWorkers(Task(), 2)
        batches = pool.start_epoch(iter([0, 0, 100, 100]))
        print(next(batches), next(batches), flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    """)
    # The workers inherit the output pipe, so `run_script` returns only when they have ended.
    assert (completed.returncode, completed.stdout) == (-signal.SIGKILL, "None None\n")


def test_abandoned_epoch_lets_worker_finish_its_batch(monkeypatch):
    monkeypatch.setattr("tfqueues.runners._batches.workers.EXIT_TIMEOUT_SECONDS", 0)
    started, finished = (ctypes.c_bool.from_buffer(mmap.mmap(-1, 1)) for _ in "ab")

    def fetch(request):
        started.value = True
        time.sleep(0.1)
        finished.value = True

    batches = start_epoch(fetch, [0], 1)
    wait_until(lambda: started.value)
    del batches
    assert finished.value


@pytest.mark.parametrize("action", ["del pool", "pool.close()", "pass"])
def test_kept_worker_finishes_its_finalizers(action):
    completed = run_script(f"""
        import multiprocessing.util, time
        from tfqueues.runners._batches import workers

        def finalize():
            time.sleep(0.05)
            print("finalized", flush=True)

        class Task:
            def start_worker(self, worker_id, worker_count):
                multiprocessing.util.Finalize(None, finalize, exitpriority=0)
            def start_epoch(self, argument): return abs

        workers.EXIT_TIMEOUT_SECONDS = 0
        pool = workers.BatchWorkers(Task(), 1, keeps_workers=True)
        assert list(pool.start_epoch(iter([-1]))) == [1]
        {action}
    """)
    assert (completed.returncode, completed.stdout) == (0, "finalized\n")
