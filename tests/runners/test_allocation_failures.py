"""A `MemoryError` in a feed, a writer's buffer or a Batcher's reply leaves no caller blocked."""

import itertools

import pytest
from support.allocation_faults import call_with_failures, check_allocation_failures
from support.queues import make_int_queue
from support.scripts import run_in_forked_process

import tfqueues as tfq
from tfqueues.async_._kernels.requests import Request, ResponseDispatcher
from tfqueues.errors import ProducerError
from tfqueues.remote._kernels.write_buffer import WriteBuffer, WriterCore
from tfqueues.resources.queues._kernels.packing import Packer
from tfqueues.runners._kernels.sequencer import Sequencer
from tfqueues.runners._kernels.worker_timer import FeedMetrics


@pytest.mark.parametrize("failure_count", [1, 5])
@pytest.mark.parametrize("max_worker_count", [1, 2])
@run_in_forked_process
def test_feed_delivers_prefix_and_then_ends_or_fails(max_worker_count, failure_count):
    expected = [1000, 1001, 1002]
    for index in itertools.count():
        queue, source, received = make_int_queue(8), iter(expected), []
        sequencer = Sequencer(
            queue._store,
            FeedMetrics(""),
            worker_count=1,
            max_worker_count=max_worker_count,
            ordered=True,
            many=False,
            closes_queue=True,
        )
        arguments = sequencer.workers[0].run_loop, source
        outcome = call_with_failures(
            lambda pair: pair[0](pair[1], None), arguments, index, failure_count
        )
        if outcome.error is not None and sequencer.read_count == 0:
            continue  # The call of `run_loop` itself failed.
        assert (queue.is_closed(), sequencer.running_count) == (True, 0), index
        try:
            received.extend(queue)
        except ProducerError:
            assert received == expected[: len(received)]
        else:
            assert received == expected
        if not outcome.was_injected:
            break


def test_writer_accepts_element_completely_or_not_at_all():
    spec = tfq.FIFOQueue.like({"pair": (0, "text"), "vector": [0.5, 1.5]}, 1)._spec
    element = {"pair": (1000, "word"), "vector": [2.5, 3.5]}

    def create_writer():
        packers = Packer(spec, None, None), Packer(spec, None, None)
        return WriterCore(WriteBuffer("writer", *packers, 8, 1 << 20)), packers[0]

    assert check_allocation_failures(
        create_writer,
        lambda pair: pair[0].enqueue(element),
        lambda pair: (pair[0]._store.accepted, pair[1].count),
    )


@run_in_forked_process
def test_batcher_wakes_every_request_after_failed_answer():
    backlog, loop = tfq.async_.Batcher(len, 1)._store, object()
    for index in itertools.count():
        scheduled, woken = [], []
        dispatcher = ResponseDispatcher(
            lambda *call, scheduled=scheduled: not scheduled.append(call)
        )
        requests = [Request(backlog, loop, None) for _ in range(3)]
        for request_index, request in enumerate(requests):
            request.wake = lambda request_index=request_index, woken=woken: woken.append(
                request_index
            )
        arguments = dispatcher, requests
        outcome = call_with_failures(
            lambda pair: pair[0].complete_requests(pair[1], "abc", None), arguments, index, 1
        )
        if outcome.error is not None:
            dispatcher.complete_requests(requests, None, outcome.error)
        for _, callback, argument in scheduled:
            callback(argument)
        assert woken == [0, 1, 2]
        if not outcome.was_injected:
            break
