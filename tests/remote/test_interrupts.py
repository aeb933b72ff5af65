"""Ctrl-C at any point of a remote call leaves no waiter and no held result in the owner process."""

import gc
import random
import signal
import warnings

import pytest
from support.queues import make_int_queue
from support.scripts import run_in_forked_process
from support.shards import combine_shards
from support.waiting import count_waiters, wait_until

import tfqueues as tfq

BLOCKED_CALLS = {
    "dequeue": (0, lambda handle: handle.dequeue()),
    "dequeue_many": (1, lambda handle: handle.dequeue_many(3)),
    "enqueue": (1, lambda handle: handle.enqueue(7)),
    "reserve": (1, lambda handle: handle.reserve().__enter__()),
}


@pytest.mark.parametrize("shard_count", [1, 2])
@pytest.mark.parametrize("name", BLOCKED_CALLS)
@run_in_forked_process
def test_ctrl_c_at_random_times_leaves_queue_unchanged(name, shard_count):
    def interrupt_once(*_):
        if is_armed and is_armed.pop():
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise KeyboardInterrupt

    (size, call_method), is_armed = BLOCKED_CALLS[name], []
    queues = [make_int_queue(1, *range(size)) for _ in range(shard_count)]
    handles = list(map(tfq.share, queues))
    handle, rng = combine_shards(handles) if shard_count > 1 else handles[0], random.Random(0)
    handle.size()
    gc.disable()  # Python would discard an exception in a finalizer.
    signal.signal(signal.SIGALRM, interrupt_once)
    interrupts = []  # A traceback keeps its frames, so no finalizer can do the cleanup.
    with warnings.catch_warnings(record=True, action="always") as caught_warnings:
        for _ in range(200):
            try:
                is_armed[:] = [True]
                # The timer repeats, since a signal just before a system call does not end it.
                signal.setitimer(signal.ITIMER_REAL, 1e-6 + rng.random() ** 2 / 4000, 0.0005)
                call_method(handle)
            except KeyboardInterrupt as interrupt:
                interrupts.append(interrupt)
        assert (len(interrupts), handle.size()) == (200, size * shard_count)
        wait_until(lambda: not any(map(count_waiters, queues)))
        interrupts.clear()
    assert not caught_warnings, caught_warnings[0]
