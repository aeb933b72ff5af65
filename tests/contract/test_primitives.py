"""`Event`, `Semaphore` and `sleep`: blocking, awaited and cancelled."""

import sys
import time

import pytest
from anyio.from_thread import start_blocking_portal
from support.callers import Interrupted, LoopCaller, ThreadCaller
from support.waiting import wait_until

from tfqueues._kernels.waiting.primitives import Event, Semaphore, sleep
from tfqueues.errors import CancelledError, DeadlineExceededError


@pytest.fixture(params=["threads", "asyncio", "trio"])
def local_caller(request):
    if request.param == "threads":
        yield ThreadCaller()
        return
    with start_blocking_portal(request.param) as portal:
        yield LoopCaller(portal)


def start_waiters(caller, primitive, method_name, count):
    calls = []
    for _ in range(count):
        calls.append(caller.start(primitive, method_name))
        wait_until(lambda: primitive.consumers.count == len(calls))
    return calls


def test_set_releases_every_waiter_until_clear(local_caller):
    event = Event()
    calls = start_waiters(local_caller, event, "wait", 3)
    event.set()
    assert [call.result() for call in calls] == [None] * 3
    assert event.is_set()
    event.clear()
    with pytest.raises(DeadlineExceededError, match="for set"):
        local_caller.call(event, "wait", 0.01)


def test_auto_reset_event_releases_one_waiter_for_each_set(local_caller):
    event = Event(auto_reset=True)
    first, second = start_waiters(local_caller, event, "wait", 2)
    event.set()
    first.result()
    assert not event.is_set()
    assert not second.done()
    event.set()
    second.result()
    event.set()
    event.set()
    event.wait(0)
    with pytest.raises(DeadlineExceededError):
        event.wait(0)


def test_semaphore_serves_waiters_in_order_and_skips_cancelled_ones(local_caller):
    semaphore = Semaphore(1)
    with semaphore:
        cancelled, first, second = start_waiters(local_caller, semaphore, "acquire", 3)
        cancelled.cancel()
        with pytest.raises(Interrupted):
            cancelled.result()
    first.result()
    assert not second.done()
    semaphore.release()
    second.result()
    assert semaphore.value == 0


@pytest.mark.parametrize("method_name", ["wait", "acquire"])
def test_close_fails_current_and_later_waits(local_caller, method_name):
    primitive = Event() if method_name == "wait" else Semaphore(0)
    calls = start_waiters(local_caller, primitive, method_name, 2)
    primitive.close()
    for call in [*calls, local_caller.start(primitive, method_name)]:
        with pytest.raises(CancelledError, match="is closed"):
            call.result()


def test_sleep_lasts_its_duration():
    started_at = time.monotonic()
    sleep(0.02)
    assert time.monotonic() - started_at >= 0.02


def test_stopping_the_thread_ends_sleep():
    call = ThreadCaller().start(sleep, "__call__", sys.float_info.max)
    call.cancel()
    with pytest.raises(Interrupted):
        call.result()
