"""The server's access to the compiled state of queues and of their calls."""

import cython
from cython.cimports.tfqueues._kernels.storage.column import Column
from cython.cimports.tfqueues.resources.queues._kernels.enqueue import EnqueueManyCall
from cython.cimports.tfqueues.resources.queues._kernels.lease import Lease
from cython.cimports.tfqueues.resources.queues._kernels.queue import (
    DequeueCall,
    QueueCore,
    dequeue_one,
)
from cython.cimports.tfqueues.resources.queues._kernels.store import QueueStore

from tfqueues._kernels.waiting.resource import DeferredTimeout
from tfqueues._specs.padding import Padding
from tfqueues._utils.arguments import as_seconds

_dequeue_method = cython.declare(object, cython.cast(object, QueueCore).dequeue)


@cython.cfunc
def _make_lease(queue: QueueCore) -> Lease:
    lease: Lease = Lease(queue._store, False)
    lease.is_sent = True
    return lease


def dequeue(queue: QueueCore, timeout: object = None) -> object:
    """As `QueueCore.dequeue` for `start_leased_dequeue`."""
    if timeout is not None:
        as_seconds(timeout, "timeout")
    return dequeue_one(queue._store, DeferredTimeout(timeout), _make_lease(queue))


def start_leased_dequeue(
    method: object, timeout_index: cython.Py_ssize_t, queue: QueueCore, args: tuple, kwargs: dict
) -> object:
    """Call a dequeue method of `QueueCore`. Return the value and its `Lease`, or a call that will.

    `timeout_index` is the index of `timeout` among the arguments after `self`.
    """
    if method is _dequeue_method:
        return dequeue(queue, *args, **kwargs)
    arguments: list = list(args)
    if len(args) > timeout_index:
        arguments[timeout_index] = DeferredTimeout(args[timeout_index])
    else:
        kwargs["timeout"] = DeferredTimeout(kwargs.get("timeout"))
    call: DequeueCall = method(queue, *arguments, **kwargs)
    call.lease = _make_lease(queue)
    return call


def list_serials(lease: Lease) -> list:
    """Return the serial number of each element, which determines its position when restored."""
    serials: list = []
    for index in range(lease.records.size):
        serials.append(lease.records.get_record(index).serial)
    return serials


def count_enqueued(call: object) -> int:
    """Return the number of rows that a waiting call has stored."""
    return (
        cython.cast(EnqueueManyCall, call).enqueued_count
        if isinstance(call, EnqueueManyCall)
        else 0
    )


def get_padding(store: QueueStore) -> object:
    fill_values: list = []
    column: Column = None
    for column in store.layout.columns:
        fill_values.append(column.fill_value)
    return Padding(tuple(fill_values), column.pad_multiple)


def count_available(store: QueueStore) -> tuple:
    """Return the number of elements that can be dequeued, and whether the queue is closed."""
    with cython.critical_section(store.lock):
        count: cython.Py_ssize_t = store.count_available()
        is_closed: cython.bint = store.closed
    return max(count, 0), is_closed
