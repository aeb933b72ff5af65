"""`Coordinator` and `QueueRunner`."""

import sys
import threading

import pytest
from support.queues import make_int_queue
from support.waiting import count_waiters, wait_until

import tfqueues as tfq
from tfqueues.errors import CancelledError, OutOfRangeError, ProducerError


def make_enqueue_op(queue, values):
    items = iter(values)
    return lambda: queue.enqueue(next(items))


def start_thread(target):
    thread = threading.Thread(target=target, daemon=True)
    thread.start()
    return thread


class TestCoordinator:
    def test_only_first_request_records_exception(self):
        coord = tfq.Coordinator()
        assert not coord.wait_for_stop(0)
        coord.request_stop(KeyError("first"))
        coord.request_stop(OSError())
        assert coord.wait_for_stop()
        for _ in range(2):
            with pytest.raises(KeyError):
                coord.join()
        with pytest.raises(OSError, match="late"):
            coord.request_stop(OSError("late"))
        coord.clear_stop()
        assert (coord.should_stop(), coord.joined) == (False, False)
        coord.request_stop()
        coord.request_stop(OSError())
        coord.join()
        assert coord.joined

    @pytest.mark.parametrize(
        ("clean_stop_types", "error", "is_recorded"),
        [
            (None, OutOfRangeError, False),
            (None, KeyboardInterrupt, True),
            ((KeyError,), KeyError, False),
            ((KeyError,), OutOfRangeError, True),
        ],
    )
    def test_clean_stop_types_are_not_recorded(self, clean_stop_types, error, is_recorded):
        coord = tfq.Coordinator(clean_stop_types)
        with coord.stop_on_exception():
            raise error
        assert coord.should_stop()
        if is_recorded:
            with pytest.raises(error):
                coord.raise_requested_exception()
        else:
            coord.raise_requested_exception()

    def test_request_stop_accepts_exc_info(self):
        coord = tfq.Coordinator()
        try:
            raise KeyError
        except KeyError:
            coord.request_stop(sys.exc_info())
        with pytest.raises(KeyError):
            coord.join()

    def test_join_returns_when_threads_end_without_stop_request(self):
        coord = tfq.Coordinator()
        thread = start_thread(lambda: coord.wait_for_stop(0.1))
        coord.register_thread(thread)
        coord.join(stop_grace_period_secs=0)
        assert (thread.is_alive(), coord.should_stop()) == (False, False)

    def test_join_names_thread_that_outlives_grace_period(self):
        coord, release = tfq.Coordinator(), threading.Event()
        thread = start_thread(release.wait)
        coord.request_stop()
        with pytest.raises(RuntimeError, match="Thread-"):
            coord.join([thread], stop_grace_period_secs=0.01)
        coord.join([thread], 0, ignore_live_threads=True)
        release.set()


class TestQueueRunner:
    @pytest.mark.parametrize("has_coordinator", [False, True])
    def test_last_thread_closes_queue(self, has_coordinator):
        queue, upstream, coord = make_int_queue(2), make_int_queue(9, 100, 101), tfq.Coordinator()
        upstream.close()
        ops = [make_enqueue_op(queue, range(50)), lambda: queue.enqueue(upstream.dequeue())]
        threads = tfq.QueueRunner(queue, ops).create_threads(
            coord if has_coordinator else None, start=True
        )
        assert len(threads) == 2 + has_coordinator
        assert sorted(queue) == [*range(50), 100, 101]
        coord.join(threads)
        assert not coord.should_stop()

    def test_stop_request_cancels_all_waits_without_failure(self):
        queue, upstream, coord = make_int_queue(1, 0), make_int_queue(1), tfq.Coordinator()
        runner = tfq.QueueRunner(queue, [lambda: queue.enqueue(1), upstream.dequeue])
        runner.create_threads(coord, start=True)
        wait_until(lambda: count_waiters(queue) and count_waiters(upstream))
        assert runner.create_threads(coord) == []
        coord.request_stop()
        coord.join()
        assert list(queue) == [0]

    def test_failure_reaches_consumers_and_coordinator(self):
        queue, other_queue, coord = make_int_queue(5), make_int_queue(1, 0), tfq.Coordinator()
        tfq.QueueRunner(other_queue, [lambda: other_queue.enqueue(1)]).create_threads(
            coord, start=True
        )
        tfq.QueueRunner(queue, [make_enqueue_op(queue, map(int, "1x"))]).create_threads(
            coord, start=True
        )
        with pytest.raises(ValueError, match="'x'"):
            coord.join()
        for failed_queue, stored in (queue, 1), (other_queue, 0):
            assert failed_queue.dequeue() == stored
            with pytest.raises(ProducerError, match="'x'"):
                failed_queue.dequeue()

    def test_failure_is_raised_in_thread_without_coordinator(self, monkeypatch):
        raised = []
        monkeypatch.setattr(threading, "excepthook", lambda info: raised.append(info.exc_value))
        queue = make_int_queue(1, 0)
        runner = tfq.QueueRunner(queue, [lambda: queue.enqueue(1), lambda: int("x")])
        tfq.Coordinator().join(runner.create_threads(start=True))
        assert [type(error) for error in raised] == [ValueError]
        assert runner.exceptions_raised == raised
        with pytest.raises(ProducerError):
            list(queue)

    def test_external_close_makes_join_raise(self):
        queue, coord = make_int_queue(1, 0), tfq.Coordinator()
        tfq.QueueRunner(queue, [lambda: queue.enqueue(1)]).create_threads(coord, start=True)
        queue.close(True)
        with pytest.raises(CancelledError):
            coord.join()
        assert list(queue) == [0]

    def test_clean_stop_from_op_does_not_fail_queue(self):
        queue, coord = make_int_queue(1), tfq.Coordinator((KeyError,))
        tfq.QueueRunner(queue, [lambda: {}[0]]).create_threads(coord, start=True)
        coord.join()
        assert list(queue) == []

    def test_custom_close_op_and_exception_types_are_used(self):
        queue, close_calls = make_int_queue(1), []
        queue.close()
        runner = tfq.QueueRunner(
            queue,
            [lambda: queue.enqueue(1)],
            lambda: close_calls.append(1),
            None,
            (CancelledError,),
        )
        tfq.Coordinator().join(runner.create_threads(start=True))
        assert (close_calls, runner.exceptions_raised, runner.name) == ([1], [], "fifo_queue")

    def test_added_runners_start_once(self):
        queue = make_int_queue(5)
        tfq.add_queue_runner(tfq.QueueRunner(queue, [make_enqueue_op(queue, range(3))]), "test")
        assert len(tfq.start_queue_runners(collection="test")) == 1
        assert list(queue) == [0, 1, 2]
        assert tfq.start_queue_runners(collection="test") == []

    def test_invalid_arguments_raise(self):
        with pytest.raises(ValueError, match="enqueue op"):
            tfq.QueueRunner(make_int_queue(1), [])
        with pytest.raises(TypeError, match="callable"):
            tfq.QueueRunner(make_int_queue(1), [None])
        with pytest.raises(TypeError, match="OpError"):
            tfq.QueueRunner(make_int_queue(1), [print], queue_closed_exception_types=(KeyError,))
