"""`CancellableExecutor` and `Prefetcher`."""

import itertools
import threading

import pytest
from support.queues import make_int_queue
from support.waiting import TIMEOUT_SECONDS, count_waiters, list_worker_threads, wait_until

from tfqueues._concurrency.executor import CancellableExecutor
from tfqueues._concurrency.threads import join_threads_blocking
from tfqueues.errors import CancelledError
from tfqueues.runners._prefetch import Prefetcher


def wait_for_result(future):
    future.join(TIMEOUT_SECONDS)
    return future.take_result()


def test_shutdown_cancels_waits_and_still_runs_queued_calls():
    executor, queue, calls = CancellableExecutor(is_serial=True), make_int_queue(1), []
    blocked = executor.submit(queue.dequeue)
    skipped, queued = executor.submit(calls.append, 1), executor.submit(calls.append, 2)
    skipped.cancel()
    wait_until(lambda: count_waiters(queue))
    executor.shutdown()
    for future in blocked, skipped:
        with pytest.raises(CancelledError):
            wait_for_result(future)
    wait_for_result(queued)
    assert calls == [2]
    assert not join_threads_blocking(executor.threads, TIMEOUT_SECONDS)
    with pytest.raises(CancelledError, match="shut down"):
        executor.submit(int)


def test_thread_is_reused_after_stopped_call_and_ends_when_executor_is_dropped():
    executor, queue = CancellableExecutor(), make_int_queue(1)
    blocked = executor.submit(queue.dequeue)
    blocked.stop()
    blocked.join(TIMEOUT_SECONDS)
    [thread] = executor.threads
    assert wait_for_result(executor.submit(threading.current_thread)) is thread
    del executor
    assert not join_threads_blocking([thread], TIMEOUT_SECONDS)


def test_prefetcher_yields_items_and_then_raises_original_exception():
    error = KeyError("source")

    def generate():
        yield from [None, (1, 2), [3]]
        raise error

    with Prefetcher(generate(), 2, name="test").start() as prefetcher:
        assert list(itertools.islice(prefetcher, 3)) == [None, (1, 2), [3]]
        with pytest.raises(KeyError) as exception_info:
            next(prefetcher)
    assert exception_info.value is error
    assert (error.__context__, getattr(error, "__notes__", [])) == (None, [])


@pytest.mark.parametrize(("is_strict", "expected_read_count"), [(True, 3), (False, 4)])
def test_prefetcher_bounds_read_ahead(is_strict, expected_read_count):
    source = make_int_queue(None, *range(10))
    with Prefetcher(iter(source), 2, name="test", is_strict=is_strict).start() as prefetcher:
        assert next(prefetcher) == 0
        wait_until(lambda: len(source) <= 10 - expected_read_count)
    assert len(source) == 10 - expected_read_count
    assert (list(prefetcher), list_worker_threads()) == ([], [])
