"""The compiled methods of a queue, and the calls and iterators that dequeue.

Each method is one compiled call. A dequeue that fails at any point leaves all elements in the
queue.
"""

import time

import cython
from cython.cimports.cpython.mem import PyMem_Free, PyMem_Malloc
from cython.cimports.libc.math import INFINITY
from cython.cimports.tfqueues._kernels.storage.column import Column
from cython.cimports.tfqueues._kernels.storage.gather import (
    BATCH,
    BATCH_AND_LENGTHS,
    ELEMENT,
    ResultForm,
    assemble_result,
    assemble_result_copy,
    assemble_scattered_result,
    find_shape_mismatch,
)
from cython.cimports.tfqueues._kernels.storage.structs import Record
from cython.cimports.tfqueues._kernels.waiting.resource import (
    Call,
    check_process,
    check_store,
    to_count,
    to_timeout_seconds,
)
from cython.cimports.tfqueues._kernels.waiting.sleeper import get_time
from cython.cimports.tfqueues.resources.queues._kernels.enqueue import (
    CloseCall,
    EnqueueCall,
    EnqueueManyCall,
    try_enqueue,
)
from cython.cimports.tfqueues.resources.queues._kernels.lease import Lease
from cython.cimports.tfqueues.resources.queues._kernels.recording import get_recorder, has_reads
from cython.cimports.tfqueues.resources.queues._kernels.store import QueueStore

from tfqueues._utils.arguments import as_seconds
from tfqueues.errors import (
    InvalidArgumentError,
    OutOfRangeError,
    ProducerError,
    ResourceExhaustedError,
)

# A producer always finishes a copy that it has started, so polling is sufficient.
COPY_POLL_INTERVAL_SECONDS = 20e-6


@cython.cclass
class DequeueCall(Call):
    """Waits for `requested_size` elements, and removes none until it can finish."""

    def __dealloc__(self) -> None:
        PyMem_Free(self.records)

    @cython.cfunc
    @cython.exceptval(check=False)
    def exceeds_memory_limit(self) -> cython.bint:
        """Return whether `memory_limit` can never hold the elements that the call needs."""
        element_bytes: cython.Py_ssize_t = self.store.layout.min_bytes
        return (
            self.store.has_memory_limit
            and element_bytes > 0
            and self.min_size + self.store.min_after_dequeue
            > self.store.memory_limit // element_bytes
        )

    @cython.cfunc
    @cython.exceptval(check=False)
    def get_ready_time(self) -> cython.double:
        store: QueueStore = self.store
        available: cython.Py_ssize_t = store.count_available()
        if store.closed or available >= self.requested_size or self.requested_size == 0:
            return 0
        if store.has_memory_limit and (self.exceeds_memory_limit() or store.is_memory_exhausted()):
            return 0
        if available < self.min_size:
            return INFINITY
        if self.is_expired or self.max_wait == 0:
            return 0
        if self.expected_ready_time < INFINITY:
            return self.expected_ready_time  # The oldest timestamp can only have increased.
        if store.is_fifo:
            return store.container.get_record(0).timestamp + self.max_wait
        return store.container.find_oldest_timestamp(get_time() - self.max_wait) + self.max_wait

    @cython.cfunc
    @cython.exceptval(check=False)
    def is_order_independent(self) -> cython.bint:
        if self.requested_size == 0:
            return True
        if self.store.closed:
            return self.store.container.size < self.min_size_when_closed
        return self.exceeds_memory_limit()

    @cython.cfunc
    @cython.exceptval(check=False)
    def may_barge(self) -> cython.bint:
        # Memory exhaustion is not final while earlier consumers may still free memory.
        return self.store.closed or self.store.count_available() >= self.min_size

    @cython.cfunc
    @cython.exceptval(-1)
    def commit(self) -> cython.int:
        store: QueueStore = self.store
        count: cython.Py_ssize_t = min(store.count_available(), self.requested_size)
        if self.requested_size == 0 or count < (
            self.min_size_when_closed if store.closed else self.min_size
        ):
            self.is_memory_limited = not store.closed
            self.remaining_count = store.container.size
            return True
        self.records = cython.cast(
            cython.pointer[cython.pointer[Record]],
            PyMem_Malloc(count * cython.sizeof(cython.p_void)),
        )
        if self.records == cython.NULL:
            raise MemoryError
        store.take(self.records, count)
        self.count = count
        if self.min_size < self.requested_size:
            store.set_expected_batch_size(count)
        if store.layout.has_unknown_rank:
            self.reject_unequal_shapes()
        return True

    @cython.cfunc
    @cython.exceptval(-1)
    def reject_unequal_shapes(self) -> cython.int:
        """Restore the records if a component with an undeclared shape cannot be stacked."""
        column: Column
        for column in self.store.layout.columns:
            index: cython.Py_ssize_t = 0
            if column.rank < 0:
                index = find_shape_mismatch(column, self.records, self.count)
            if index:
                self.mismatched_component = column.component
                self.first_array = cython.cast(object, column.get_cell(self.records[0]).owner)
                self.other_array = cython.cast(object, column.get_cell(self.records[index]).owner)
                self.store.container.in_flight -= self.count
                self.store.restore(self.records, self.count)
                self.count = 0
                break
        return 0

    @cython.cfunc
    def describe_wait_condition(self) -> str:
        min_after_dequeue: cython.Py_ssize_t = self.store.min_after_dequeue
        required_text = "an element" if self.min_size == 1 else f"{self.min_size} elements"
        suffix = f" beyond min_after_dequeue={min_after_dequeue}" if min_after_dequeue else ""
        return f"for {required_text}{suffix} ({self.store.container.size} stored)"

    @cython.ccall
    @cython.exceptval(-1)
    def abandon(self, error: object) -> cython.int:
        count: cython.Py_ssize_t = self.count
        self.count = 0
        _restore_records(self.store, self.records, count)
        return Call.abandon(self, error)

    @cython.ccall
    def result(self) -> object:
        store: QueueStore = self.store
        count: cython.Py_ssize_t = self.count
        if count or self.requested_size == 0:
            self.count = 0
            result = _deliver_records(
                store, self.records, count, self.requested_size, self.form, self.lease
            )
            if self.recorder is None:
                return result
            self.recorder.add_lease(store, self.lease)
            return result[0]
        if self.mismatched_component is not None:
            raise InvalidArgumentError(
                self.mismatched_component.format_error(
                    f"a batch needs equal shapes, got {list(self.first_array.shape)} and "
                    f"{list(self.other_array.shape)}; nothing was removed"
                )
            )
        if self.is_memory_limited:
            raise ResourceExhaustedError(
                f"{store.display_name}: memory_limit={store.memory_limit} cannot hold the "
                f"{self.min_size + store.min_after_dequeue} elements that this call needs "
                f"({self.remaining_count} stored)."
            )
        remainder_text = (
            f"; {self.remaining_count} of the {self.requested_size} requested elements remain"
        )
        if store.failure is not None:
            raise ProducerError(
                f"{store.display_name}: a producer failed with {store.failure!r}"
                f"{remainder_text if self.remaining_count else ''}."
            ) from store.failure
        detail = remainder_text if self.remaining_count else " and empty"
        raise OutOfRangeError(f"{store.display_name} is closed{detail}.")


@cython.cfunc
def make_dequeue_call(
    store: QueueStore, form: ResultForm, count: cython.Py_ssize_t, allows_partial_batch: cython.bint
) -> DequeueCall:
    call: DequeueCall = DequeueCall.__new__(DequeueCall)
    call.resource = call.store = store
    call.wait_queue = store.consumers
    call.form = form
    call.requested_size = call.min_size = count
    call.min_size_when_closed = 1 if allows_partial_batch else count
    return call


@cython.cfunc
def dequeue_one(store: QueueStore, timeout: object, lease: Lease | None) -> object:
    """Dequeue one element, and create a `DequeueCall` only if a wait is needed."""
    record: cython.pointer[Record] = cython.NULL
    with cython.critical_section(store.lock):
        store.slab_rows = 1
        if store.count_available() > 0 and store.consumers.try_barge():
            store.take(cython.address(record), 1)
            store.notify()
    if record == cython.NULL:
        call: DequeueCall = make_dequeue_call(store, ELEMENT, 1, False)
        call.lease = lease
        return call.run(timeout)
    return _deliver_records(store, cython.address(record), 1, 1, ELEMENT, lease)


@cython.cfunc
def _deliver_records(
    store: QueueStore,
    records: cython.pointer[cython.pointer[Record]],
    count: cython.Py_ssize_t,
    requested_count: cython.Py_ssize_t,
    form: ResultForm,
    lease: Lease | None,
) -> object:
    """Build the caller's result from popped records, or restore them if that fails."""
    is_built: cython.bint = False
    try:
        if store.first_to_wake is not None:
            store.send_wakeups()
        if store.layout.has_slabs:
            _wait_for_copies(store, records, count)
        if store.shared_serial_limit:
            _unshare_records(store, records, count)
        if lease is not None and lease.copy:
            result = assemble_result_copy(
                store.layout.tree, store.layout.columns, records, count, form
            )
        elif lease is not None and lease.is_sent and store.layout.has_slabs:
            result = assemble_scattered_result(
                store.layout.tree, store.layout.columns, records, count, form
            )
        else:
            result = assemble_result(store.layout.tree, store.layout.columns, records, count, form)
        if lease is not None:
            result = result, lease
            lease.adopt(records, count)
        is_built = True
    finally:
        if not is_built:
            _restore_records(store, records, count)
    with cython.critical_section(store.lock):
        store.container.in_flight -= count
        if count and form != ELEMENT:
            store.batch_sizes.add(count, 1)
            store.requested_total += requested_count
    if lease is None:
        store.layout.recycle(records, count)
    else:
        lease.limit_memory()
    store.release_unused_memory()
    return result


@cython.cfunc
@cython.exceptval(-1)
def _wait_for_copies(
    store: QueueStore, records: cython.pointer[cython.pointer[Record]], count: cython.Py_ssize_t
) -> cython.int:
    index: cython.Py_ssize_t = 0
    while True:
        with cython.critical_section(store.lock):
            while index < count and not records[index].is_filling:
                index += 1
        if index == count:
            return 0
        time.sleep(COPY_POLL_INTERVAL_SECONDS)


@cython.cfunc
@cython.exceptval(-1)
def _restore_records(
    store: QueueStore, records: cython.pointer[cython.pointer[Record]], count: cython.Py_ssize_t
) -> cython.int:
    with cython.critical_section(store.lock):
        store.container.in_flight -= count
        store.restore(records, count)
        store.notify()
    return store.send_wakeups()


@cython.cfunc
@cython.exceptval(-1)
def _unshare_records(
    store: QueueStore, records: cython.pointer[cython.pointer[Record]], count: cython.Py_ssize_t
) -> cython.int:
    """Copy the arrays that a saved state shares, because the consumer may modify its result."""
    for index in range(count):
        if records[index].serial < store.shared_serial_limit:
            store.layout.unshare(records[index])
    return 0


@cython.cclass
class QueueCore:
    """The compiled base class of `QueueBase`."""

    def __init__(self, store: QueueStore) -> None:
        if store is None or self._store is not None:
            raise TypeError("A queue can be initialized only once.")
        self._store = store

    # The interpreter calls a built-in method about 20 ns faster than a Cython function. The
    # embedded signature is for `inspect.signature`.
    @cython.binding(False)
    @cython.embedsignature(True)
    def enqueue(self, vals: object, timeout: object = None) -> object:
        """Store a copy of one element, waiting for capacity if necessary.

        If the call raises, nothing was stored. Components of dtype `object` are stored by
        reference.

        Args:
            vals: The element: one value, a list or tuple of components, a dict if the queue has
                `names`, or a structure like the example of `like`.
            timeout: Seconds to wait. None waits indefinitely, and 0 does not wait.

        Raises:
            TypeError: A component cannot be converted to its dtype.
            InvalidArgumentError: The structure, a shape or a value does not match the declaration.
            ResourceExhaustedError: An element is larger than `memory_limit`.
            CancelledError: The queue is closed.
            DeadlineExceededError: `timeout` expired.
        """
        if timeout is not None:
            to_timeout_seconds(timeout)
        if has_reads():
            _record_enqueue(self, vals, False)
        call: EnqueueCall = try_enqueue(_get_store(self), vals)
        return None if call is None else call.run(timeout)

    def enqueue_many(self, vals: object, timeout: object = None) -> object:
        """Store each row of a batch, with no other producer's elements between them.

        All rows are validated first. If the wait is interrupted, the rows that were stored remain,
        and `error.enqueued` counts them.

        Args:
            vals: The batch, which has the structure of an element. Each component has an additional
                leading axis of the same length.
            timeout: Seconds to wait. None waits indefinitely, and 0 does not wait.

        Raises:
            TypeError: A component cannot be converted to its dtype.
            InvalidArgumentError: The structure, a shape or a value does not match the declaration.
            ResourceExhaustedError: An element is larger than `memory_limit`.
            CancelledError: The queue is closed.
            DeadlineExceededError: `timeout` expired.
            AbortedError: The call was awaited, and its event loop stopped running after some rows
                were stored.
        """
        if has_reads():
            _record_enqueue(self, vals, True)
        return EnqueueManyCall(_get_store(self), vals).run(timeout)

    def dequeue(self, timeout: object = None) -> object:
        """Remove and return one element, waiting for one if necessary.

        Args:
            timeout: Seconds to wait. None waits indefinitely, and 0 does not wait.

        Returns:
            The element: one value for a single unnamed component, a list for several, a dict if the
            queue has `names`, or a structure like the example of `like`.

        Raises:
            OutOfRangeError: The queue is closed and empty.
            ProducerError: As `OutOfRangeError`, if the queue was closed by `fail`.
            DeadlineExceededError: `timeout` expired.
            ResourceExhaustedError: `memory_limit` cannot hold the required elements.
        """
        if timeout is not None:
            to_timeout_seconds(timeout)
        if has_reads() and (recorder := _find_recorder(self)) is not None:
            return _run_recorded(
                recorder, make_dequeue_call(_get_store(self), ELEMENT, 1, False), timeout
            )
        return dequeue_one(_get_store(self), timeout, None)

    def dequeue_many(
        self, n: object, timeout: object = None, *, return_lengths: object = False
    ) -> object:
        """Remove exactly `n` elements as a batch. If the call raises, nothing was removed.

        Args:
            n: The number of elements. It may exceed `capacity`.
            timeout: Seconds to wait. None waits indefinitely, and 0 does not wait.
            return_lengths: Whether to also return each element's sizes before padding.

        Returns:
            The batch, which has the structure of an element and a new leading axis in each
            component. With `return_lengths`, the pair `(batch, lengths)`, where `lengths` has the
            same structure. Its entry for a component has the shape `[batch_size]` for one unknown
            dimension or `[batch_size, k]` for `k`, and is None if there are none.

        Raises:
            OutOfRangeError: The queue is closed and has fewer than `n` elements.
            ProducerError: As `OutOfRangeError`, if the queue was closed by `fail`.
            DeadlineExceededError: `timeout` expired.
            ResourceExhaustedError: `memory_limit` cannot hold the required elements.
            InvalidArgumentError: `n` is negative, or undeclared shapes differ within the batch.
        """
        count: cython.Py_ssize_t = to_count(n, "n", 0)
        call: DequeueCall = _prepare_dequeue(
            _get_store(self), _get_batch_form(return_lengths), count, False
        )
        return _run_dequeue(self, call, timeout)

    def dequeue_up_to(
        self, n: object, timeout: object = None, *, return_lengths: object = False
    ) -> object:
        """Remove `n` elements as a batch, or the remaining ones if the queue is closed.

        Args:
            n: The number of elements to wait for while the queue is open.
            timeout: Seconds to wait. None waits indefinitely, and 0 does not wait.
            return_lengths: Whether to also return each element's sizes before padding.

        Returns:
            The batch, or `(batch, lengths)`, as for `dequeue_many`.

        Raises:
            OutOfRangeError: The queue is closed and empty.
            ProducerError: As `OutOfRangeError`, if the queue was closed by `fail`.
            DeadlineExceededError: `timeout` expired.
            ResourceExhaustedError: `memory_limit` cannot hold the required elements.
            InvalidArgumentError: `n` is negative, or undeclared shapes differ within the batch.
        """
        count: cython.Py_ssize_t = to_count(n, "n", 0)
        call: DequeueCall = _prepare_dequeue(
            _get_store(self), _get_batch_form(return_lengths), count, True
        )
        return _run_dequeue(self, call, timeout)

    def dequeue_batch(
        self,
        max_size: object,
        max_wait: object = 0.0,
        min_size: object = 1,
        timeout: object = None,
        *,
        return_lengths: object = False,
    ) -> object:
        """Remove `max_size` elements, or fewer once the oldest has waited `max_wait` seconds.

        Args:
            max_size: The maximum number of elements.
            max_wait: Seconds after the enqueue of the oldest element at which a smaller batch is
                returned.
            min_size: The minimum number of elements while the queue is open.
            timeout: Seconds to wait, or None for no limit. When it expires, the call returns the
                available elements if there are at least `min_size`.
            return_lengths: Whether to also return each element's sizes before padding.

        Returns:
            The batch, or `(batch, lengths)`, as for `dequeue_many`.

        Raises:
            OutOfRangeError: The queue is closed and empty.
            ProducerError: As `OutOfRangeError`, if the queue was closed by `fail`.
            DeadlineExceededError: `timeout` expired.
            ResourceExhaustedError: `memory_limit` cannot hold the required elements.
            InvalidArgumentError: An argument is out of range, or undeclared shapes differ within
                the batch.
        """
        store: QueueStore = _get_store(self)
        max_count: cython.Py_ssize_t = to_count(max_size, "max_size", 0)
        call: DequeueCall = make_dequeue_call(
            store, _get_batch_form(return_lengths), max_count, True
        )
        call.min_size = to_count(min_size, "min_size", 1)
        if call.min_size > max_count > 0:
            raise InvalidArgumentError(f"min_size={min_size} is more than max_size={max_size}.")
        is_valid_float: cython.bint = type(max_wait) is float and max_wait >= 0
        call.max_wait = max_wait if is_valid_float else as_seconds(max_wait, "max_wait")
        with cython.critical_section(store.lock):
            store.needs_exact_timestamps |= call.max_wait > 0
            if call.min_size == max_count:
                store.set_expected_batch_size(max_count)
        return _run_dequeue(self, call, timeout)

    def batches(
        self,
        n: object,
        drop_remainder: object = False,
        timeout: object = None,
        *,
        return_lengths: object = False,
    ) -> object:
        """Return an iterator over batches of `n` elements that ends when the data ends.

        The iterator holds no elements, and raises the errors of `dequeue_many` other than
        `OutOfRangeError`.

        Args:
            n: The number of elements in each batch.
            drop_remainder: Whether to leave a smaller final batch in the queue.
            timeout: Seconds to wait for each batch, or None for no limit.
            return_lengths: Whether to also return each element's sizes before padding.

        Returns:
            An iterator that yields what `dequeue_many` returns.

        Raises:
            InvalidArgumentError: `n` is less than 1, or `timeout` is negative.
        """
        store: QueueStore = _get_store(self)
        reader: QueueReader = _make_reader(
            self, _get_batch_form(return_lengths), to_count(n, "n", 1), timeout
        )
        reader.allows_partial_batch = not drop_remainder
        with cython.critical_section(store.lock):
            store.set_expected_batch_size(reader.count)
        return reader

    def __iter__(self) -> object:
        return _make_reader(self, ELEMENT, 1, None)

    def close(self, cancel_pending_enqueues: object = False, timeout: object = None) -> object:
        """Mark the end of the data. The stored elements can still be dequeued.

        Later enqueues raise `CancelledError`. Closing a closed queue has no effect.

        Args:
            cancel_pending_enqueues: If true, close immediately, and make blocked enqueues and open
                reservations raise `CancelledError`. If false, wait for them to finish.
            timeout: Seconds to wait. None waits indefinitely, and 0 does not wait.

        Raises:
            DeadlineExceededError: `timeout` expired. The queue is still open.
            CancelledError: Another call closed the queue immediately while this one waited.
        """
        to_timeout_seconds(timeout)
        if not cancel_pending_enqueues:
            return CloseCall(_get_store(self)).run(timeout)
        _get_store(self).close_immediately(None)

    def size(self) -> int:
        """Return the number of stored elements."""
        return _get_store(self).container.size

    def __len__(self) -> int:
        return _get_store(self).container.size

    def __bool__(self) -> bool:
        return True


@cython.final
@cython.cclass
class QueueReader:
    """An iterator over a queue. It holds no elements, so threads can share or discard it."""

    store = cython.declare(QueueStore, visibility="readonly")
    form: ResultForm
    count: cython.Py_ssize_t
    allows_partial_batch: cython.bint
    is_private: cython.bint
    timeout = cython.declare(object, visibility="readonly")

    def __cinit__(self, store: QueueStore) -> None:
        self.store = store

    def __iter__(self) -> object:
        check_process(self.store)
        return self

    def __next__(self) -> object:
        try:
            return _read_recorded(self, self.timeout)
        except OutOfRangeError:
            raise StopIteration from None

    def read(self, timeout: object) -> object:
        """Return the next value within `timeout`, or raise `OutOfRangeError` at the end."""
        return _read_recorded(self, timeout)

    def read_leased(self, timeout: object, copy: cython.bint = False) -> object:
        """As `read`, but return the value and a `Lease` that can return it to the queue.

        Without `copy`, the value may share memory with the leased records.
        """
        return _read_next(self, timeout, Lease(self.store, copy))


@cython.cfunc
def _is_private(queue: QueueCore) -> cython.bint:
    return not getattr(type(queue), "_is_observed", True)


@cython.cfunc
def _find_recorder(queue: QueueCore) -> object:
    recorder = get_recorder()
    return None if recorder is None or _is_private(queue) else recorder


@cython.cfunc
@cython.exceptval(-1)
def _record_enqueue(queue: QueueCore, values: object, is_batch: cython.bint) -> cython.int:
    store: QueueStore = _get_store(queue)
    if (recorder := _find_recorder(queue)) is not None and not store.closed:
        recorder.record_enqueue(store, store.spec, values, is_batch)
    return 0


@cython.cfunc
@cython.inline
def _run_dequeue(queue: QueueCore, call: DequeueCall, timeout: object) -> object:
    if has_reads() and (recorder := _find_recorder(queue)) is not None:
        return _run_recorded(recorder, call, timeout)
    return call.run(timeout)


@cython.cfunc
def _run_recorded(recorder: object, call: DequeueCall, timeout: object) -> object:
    if recorder.accepts_queue(call.store):
        call.lease, call.recorder = Lease(call.store, True), recorder
    return call.run(timeout)


@cython.cfunc
def _make_reader(
    queue: QueueCore, form: ResultForm, count: cython.Py_ssize_t, timeout: object
) -> QueueReader:
    to_timeout_seconds(timeout)
    reader: QueueReader = QueueReader(_get_store(queue))
    reader.is_private = _is_private(queue)
    reader.form, reader.count, reader.timeout = form, count, timeout
    return reader


@cython.cfunc
@cython.inline
def _read_recorded(reader: QueueReader, timeout: object) -> object:
    if has_reads() and not reader.is_private and (recorder := get_recorder()) is not None:
        check_process(reader.store)
        call: DequeueCall = _prepare_dequeue(
            reader.store, reader.form, reader.count, reader.allows_partial_batch
        )
        return _run_recorded(recorder, call, timeout)
    return _read_next(reader, timeout, None)


@cython.cfunc
@cython.inline
def _read_next(reader: QueueReader, timeout: object, lease: Lease | None) -> object:
    check_process(reader.store)
    if reader.form == ELEMENT:
        return dequeue_one(reader.store, timeout, lease)
    call: DequeueCall = _prepare_dequeue(
        reader.store, reader.form, reader.count, reader.allows_partial_batch
    )
    call.lease = lease
    return call.run(timeout)


@cython.cfunc
def _prepare_dequeue(
    store: QueueStore, form: ResultForm, count: cython.Py_ssize_t, allows_partial_batch: cython.bint
) -> DequeueCall:
    if count:
        with cython.critical_section(store.lock):
            store.set_expected_batch_size(count)
    return make_dequeue_call(store, form, count, allows_partial_batch)


@cython.cfunc
@cython.inline
def _get_store(queue: QueueCore) -> QueueStore:
    check_store(queue._store, "queue")
    return queue._store


@cython.cfunc
@cython.inline
def _get_batch_form(return_lengths: object) -> ResultForm:
    return BATCH_AND_LENGTHS if return_lengths else BATCH
