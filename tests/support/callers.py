"""Callers that invoke a resource's methods from a thread, from a task or through a handle."""

from concurrent.futures import Future
from functools import partial

import anyio

import tfqueues as tfq
from support.waiting import TIMEOUT_SECONDS, count_waiters, wait_until
from tfqueues._concurrency.threads import WorkerThread
from tfqueues.errors import CancelledError

LOOPS = {
    "asyncio": ("asyncio", None),
    "uvloop": ("asyncio", {"use_uvloop": True}),
    "trio": ("trio", None),
}


class Interrupted(Exception):
    """The caller cancelled the call. `__cause__` is the exception that the interface raised."""


class PendingCall:
    def __init__(self):
        self.future = Future()
        self.done = self.future.done

    def result(self):
        return self.future.result(TIMEOUT_SECONDS)


class Caller:
    def start(self, resource, method, *args, **kwargs):
        """Start a call, and return a `PendingCall` that has `result`, `done` and `cancel`."""
        raise NotImplementedError

    def call(self, resource, method, *args, **kwargs):
        return self.start(resource, method, *args, **kwargs).result()

    def block(self, resource, method, *args, **kwargs):
        """Start a call, and return its `PendingCall` once it is in the wait queue."""
        initial_waiter_count = count_waiters(resource)
        pending = self.start(resource, method, *args, **kwargs)
        wait_until(lambda: count_waiters(resource) > initial_waiter_count or pending.done())
        assert not pending.done(), pending.result()
        return pending


class ThreadCaller(Caller):
    def start(self, resource, method, *args, **kwargs):
        pending = PendingCall()

        def run():
            try:
                pending.future.set_result(getattr(resource, method)(*args, **kwargs))
            except BaseException as error:
                if isinstance(error, CancelledError) and "worker was stopped" in str(error):
                    error = make_interrupted_error(error)
                pending.future.set_exception(error)

        thread = WorkerThread(run, lambda: None, method)
        pending.cancel = thread.stop
        thread.start()
        return pending


class LoopCaller(Caller):
    def __init__(self, portal):
        self.portal = portal

    def start(self, resource, method, *args, **kwargs):
        pending = PendingCall()
        is_batcher = isinstance(resource, tfq.async_.Batcher)
        awaitable = resource if is_batcher else getattr(tfq.async_.wrap(resource), method)
        call = partial(awaitable, *args, **kwargs)

        async def run(task_status):
            with anyio.CancelScope() as scope:
                task_status.started(scope)
                try:
                    pending.future.set_result(await call())
                except Exception as error:
                    pending.future.set_exception(error)
                except anyio.get_cancelled_exc_class() as error:
                    pending.future.set_exception(make_interrupted_error(error))
                    raise

        _, scope = self.portal.start_task(run)
        pending.cancel = partial(self.portal.call, scope.cancel)
        return pending


class HandleCaller(Caller):
    """Makes the calls of `caller` on the handle that `get_handle` returns for each resource."""

    def __init__(self, caller, get_handle):
        self.caller, self.get_handle = caller, get_handle

    def start(self, resource, method, *args, **kwargs):
        return self.caller.start(self.get_handle(resource), method, *args, **kwargs)


def make_interrupted_error(error):
    interrupted = Interrupted()
    interrupted.__cause__ = error
    return interrupted


def run_concurrently(*functions):
    """Run each function on its own thread, and return the results."""
    pending_calls = [ThreadCaller().start(function, "__call__") for function in functions]
    return [pending.future.result(3 * TIMEOUT_SECONDS) for pending in pending_calls]
