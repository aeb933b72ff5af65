"""The state of a queue: its records, their container, its limits and its counters.

The caller of a `cfunc` method holds the lock, unless the docstring says otherwise.
"""

import cython
import cython.cimports.numpy as cnp
from cython.cimports.cpython.object import PyObject
from cython.cimports.cpython.ref import Py_CLEAR, Py_INCREF
from cython.cimports.tfqueues._kernels.capi import prefetch
from cython.cimports.tfqueues._kernels.storage.column import Column
from cython.cimports.tfqueues._kernels.storage.containers import (
    PriorityHeap,
    RingBuffer,
    ShuffleBuffer,
)
from cython.cimports.tfqueues._kernels.storage.layout import Layout
from cython.cimports.tfqueues._kernels.storage.memory import MemoryBlock, is_plain_copy
from cython.cimports.tfqueues._kernels.storage.structs import Cell, Record
from cython.cimports.tfqueues._kernels.waiting.metrics import Meter
from cython.cimports.tfqueues._kernels.waiting.resource import Resource
from cython.cimports.tfqueues._kernels.waiting.sleeper import get_time
from cython.cimports.tfqueues._kernels.waiting.wait_queue import RESPONSIVE, Waiter, WaiterGroup

from tfqueues._specs.element import ElementSpec
from tfqueues._specs.padding import Padding
from tfqueues._specs.queue_options import QueueOptions, QueueOrder
from tfqueues._utils.arguments import UNBOUNDED
from tfqueues.errors import ResourceExhaustedError
from tfqueues.resources.queues._priority import find_priority_index

cnp.import_array()

NO_LIMIT = cython.declare(cython.Py_ssize_t, UNBOUNDED)
MAX_SLAB_BYTES = cython.declare(cython.Py_ssize_t, 1 << 30)
# Unless `needs_exact_timestamps` is set, a long queue reads the clock once per this many elements.
# The interval is prime, so that the sampled elements cover all positions in a batch.
TIMESTAMP_INTERVAL = cython.declare(cython.const[cython.uint], 31)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _is_sampled(serial: cython.longlong) -> cython.bint:
    return cython.cast(cython.uint, serial) % TIMESTAMP_INTERVAL == 0 or serial < TIMESTAMP_INTERVAL


@cython.cfunc
@cython.exceptval(-1, check=False)
def check_memory_limit(
    display_name: str, nbytes: cython.Py_ssize_t, limit: cython.Py_ssize_t
) -> cython.int:
    """Raise `ResourceExhaustedError` if an element of `nbytes` exceeds `limit`."""
    if nbytes > limit:
        raise ResourceExhaustedError(
            f"{display_name}: an element of {nbytes} bytes can never fit, "
            f"because memory_limit is {limit}."
        )
    return 0


@cython.cfunc
@cython.exceptval(check=False)
def _merge_by_serial(
    ring: RingBuffer, restored: cython.pointer[cython.pointer[Record]], count: cython.Py_ssize_t
) -> cython.void:
    """Move `restored`, the first `count` records of `ring`, behind older restored records."""
    stored_index: cython.Py_ssize_t = count
    for index in range(count):
        while (
            stored_index < ring.size
            and 0 <= ring.get_record(stored_index).serial < restored[index].serial
        ):
            ring.get_slot(index + stored_index - count)[0] = ring.get_record(stored_index)
            stored_index += 1
        ring.get_slot(index + stored_index - count)[0] = restored[index]


@cython.final
@cython.cclass
class ReceivedBlock:
    """The base of arrays that were received for one call, so that a queue may adopt `block`."""

    block = cython.declare(MemoryBlock, visibility="readonly")
    # The only column that may adopt rows, since a message can refer to one array twice.
    column: Column

    def __cinit__(self, block: MemoryBlock) -> None:
        self.block = block


@cython.cfunc
@cython.exceptval(check=False)
def _adopt_received_row(
    column: Column, cell: cython.pointer[Cell], is_fifo: cython.bint
) -> cython.void:
    """If the source of `cell` is in a `ReceivedBlock`, make that block its slab."""
    base: cython.pointer[PyObject] = cell.source
    while base != cython.NULL and cnp.PyArray_CheckExact(cython.cast(object, base)):
        base = cnp.PyArray_BASE(cython.cast(cnp.ndarray, base))
    if base == cython.NULL or type(cython.cast(object, base)) is not ReceivedBlock:
        return
    received: ReceivedBlock = cython.cast(ReceivedBlock, base)
    source: cnp.ndarray = cython.cast(cnp.ndarray, cell.source)
    # In any other order, each remaining row could keep a whole block allocated.
    is_compact: cython.bint = is_fifo or received.block.size < 2 * column.min_bytes
    is_unshared: cython.bint = received.column is None or received.column is column
    if is_compact and is_unshared and is_plain_copy(source, column.dtype):
        received.column = column
        Py_INCREF(received.block)
        cell.owner = cython.cast(cython.pointer[PyObject], received.block)
        cell.row = cnp.PyArray_BYTES(source)
        Py_CLEAR(cell.source)


@cython.cclass
class QueueStore(Resource):
    """The state that all queue objects with the same `shared_name` refer to."""

    def __init__(self, spec: ElementSpec, padding: Padding, queue_options: QueueOptions) -> None:
        Resource.__init__(self, spec.display_name)
        self.spec = spec
        self.layout = Layout(spec, padding, self.lock)
        self.capacity = queue_options.capacity or UNBOUNDED
        self.memory_limit = queue_options.memory_limit or UNBOUNDED
        self.has_memory_limit = queue_options.memory_limit is not None
        column: Column
        for column in self.layout.columns:
            column.max_bytes = min(self.memory_limit, column.max_bytes)
        self.min_after_dequeue = queue_options.min_after_dequeue
        self.is_fifo = queue_options.order is QueueOrder.ARRIVAL
        if queue_options.order is QueueOrder.RANDOM:
            self.container = ShuffleBuffer(
                queue_options.make_generator_seed(),
                self.min_after_dequeue + 1 if queue_options.deterministic else 0,
            )
        elif queue_options.order is QueueOrder.PRIORITY:
            self.container = PriorityHeap(self.layout.columns[find_priority_index(spec.structure)])
        else:
            self.container = RingBuffer()
        self.drops_oldest = queue_options.drops_oldest
        self.dropped_records = RingBuffer()
        self.slab_rows = 1
        self.batch_sizes, self.latencies = Meter(), Meter()

    def get_counts(self) -> dict:
        """Return a consistent snapshot of the counters. Called outside the lock."""
        with cython.critical_section(self.lock):
            size: cython.Py_ssize_t = self.container.size
            nbytes: cython.Py_ssize_t = self.nbytes
            reserved: cython.Py_ssize_t = self.reserved
            producers: cython.Py_ssize_t = self.producers.count
            consumers: cython.Py_ssize_t = self.consumers.count
            dequeued: cython.longlong = self.dequeued
            dropped: cython.longlong = self.dropped
            dequeued_bytes: cython.longlong = self.dequeued_bytes
            requested_total: cython.longlong = self.requested_total
        return {
            "size": size,
            "nbytes": nbytes,
            "reserved": reserved,
            "producers_waiting": producers,
            "consumers_waiting": consumers,
            "enqueued": dequeued + dropped + size,
            "dequeued": dequeued,
            "dropped": dropped,
            "dequeued_bytes": dequeued_bytes,
            "asked": requested_total,
            "batch_sizes": self.batch_sizes.get_histogram(),
            "latency": self.latencies.get_histogram(),
        }

    @cython.cfunc
    @cython.exceptval(check=False)
    def count_available(self) -> cython.Py_ssize_t:
        """Return the number of elements that may be dequeued. The result may be negative."""
        return self.container.size if self.closed else self.container.size - self.min_after_dequeue

    @cython.cfunc
    @cython.exceptval(check=False)
    def count_admissible(self) -> cython.Py_ssize_t:
        """Return the number of elements that `capacity` allows to be enqueued."""
        if self.producers.are_limits_suspended():
            return NO_LIMIT
        return (
            NO_LIMIT
            if self.drops_oldest and self.reserved < self.capacity
            else self.count_free_slots()
        )

    @cython.cfunc
    @cython.exceptval(check=False)
    def count_free_bytes(self) -> cython.Py_ssize_t:
        """Return the number of bytes that `memory_limit` allows to be enqueued."""
        is_unlimited: cython.bint = (
            self.drops_oldest and not self.reserved
        ) or self.producers.are_limits_suspended()
        return NO_LIMIT if is_unlimited else self.memory_limit - self.nbytes

    @cython.cfunc
    @cython.exceptval(check=False)
    def count_free_slots(self) -> cython.Py_ssize_t:
        """Return the free capacity, extended so that the first waiting batch can be filled."""
        limit: cython.Py_ssize_t = self.capacity
        first_consumer: Waiter = (
            self.consumers.get_first_waiter(RESPONSIVE) if self.consumers.count else None
        )
        if first_consumer is not None:
            limit = max(limit, first_consumer.requested_size + self.min_after_dequeue)
            # The first consumer's loop may never respond, and only a waiter that is ready would
            # detect that. So extend the capacity for the head of every responsive group.
            group: WaiterGroup = (
                self.consumers.waiter_groups
                if first_consumer.is_woken and first_consumer.waiter_group.loop is not None
                else None
            )
            while group is not None:
                if group.loop_status == RESPONSIVE:
                    limit = max(limit, group.head.requested_size + self.min_after_dequeue)
                group = group.next
        return limit - self.container.size - self.reserved

    @cython.cfunc
    @cython.exceptval(check=False)
    def can_admit(self, nbytes: cython.Py_ssize_t) -> cython.bint:
        """Return whether an element of `nbytes` can be stored, if necessary by dropping others."""
        return self.has_space(nbytes) or (
            self.drops_oldest
            and self.reserved < self.capacity
            and self.reserved_bytes + nbytes <= self.memory_limit
        )

    @cython.cfunc
    @cython.exceptval(check=False)
    def has_space(self, nbytes: cython.Py_ssize_t) -> cython.bint:
        """Return whether an element of `nbytes` can be stored without dropping others."""
        return (
            self.nbytes + nbytes <= self.memory_limit
            and (self.container.size + self.reserved < self.capacity or self.count_free_slots() > 0)
        ) or self.producers.are_limits_suspended()

    @cython.cfunc
    @cython.exceptval(-1)
    def allocate_slots(self, count: cython.Py_ssize_t) -> cython.int:
        """Allocate the container slots for `count` calls of `drop_until_fits` and `append`."""
        self.container.reserve_capacity(count)
        if self.drops_oldest:
            excess: cython.Py_ssize_t = max(self.container.size + self.reserved - self.capacity, 0)
            self.dropped_records.reserve_capacity(
                count + (self.container.size if self.has_memory_limit else excess)
            )
        return 0

    @cython.cfunc
    @cython.exceptval(check=False)
    def drop_until_fits(self, nbytes: cython.Py_ssize_t) -> cython.void:
        """With `drops_oldest`, drop elements until `nbytes` fit. `allocate_slots` comes first."""
        self.dropped_for_memory = self.drops_oldest and self.nbytes + nbytes > self.memory_limit
        while self.drops_oldest and self.container.size and not self.has_space(nbytes):
            record: cython.pointer[Record] = self.container.pop()
            self.dropped_records.push(record)
            self.nbytes -= record.nbytes
            self.dropped += 1

    @cython.cfunc
    @cython.exceptval(-1)
    def send_wakeups(self) -> cython.int:
        """Also free the dropped records, up to the first that a producer is still filling.

        Called outside the lock.
        """
        while self.dropped_records.size:
            with cython.critical_section(self.lock):
                if self.dropped_records.size == 0 or self.dropped_records.get_record(0).is_filling:
                    break
                record: cython.pointer[Record] = self.dropped_records.pop()
                if self.dropped_records.allocated > 4 * self.container.allocated:
                    self.dropped_records.trim()
            self.layout.recycle(cython.address(record), 1)
        return Resource.send_wakeups(self)

    @cython.cfunc
    @cython.exceptval(check=False)
    def is_memory_exhausted(self) -> cython.bint:
        """Return whether `memory_limit` blocks every producer until an element is dequeued."""
        if self.producers.count == 0 or self.reserved or self.producers.are_limits_suspended():
            return self.dropped_for_memory
        first_producer: Waiter = self.producers.get_first_waiter(RESPONSIVE)
        return (
            first_producer is not None
            and self.nbytes + first_producer.requested_size > self.memory_limit
        )

    @cython.cfunc
    @cython.exceptval(-1)
    def check_element_size(self, nbytes: cython.Py_ssize_t) -> cython.int:
        """Raise if an element of `nbytes` exceeds `memory_limit`. Called outside the lock."""
        return check_memory_limit(self.display_name, nbytes, self.memory_limit)

    @cython.cfunc
    @cython.exceptval(-1)
    def claim_rows(
        self, record: cython.pointer[Record], extra_preceding_count: cython.Py_ssize_t
    ) -> cython.int:
        preceding_count: cython.Py_ssize_t = (
            self.container.size + self.reserved + extra_preceding_count
        )
        column: Column
        for column in self.layout.slab_columns:
            if column.get_cell(record).owner == cython.NULL:
                _adopt_received_row(column, column.get_cell(record), self.is_fifo)
        return self.layout.claim_rows(record, self.slab_rows, preceding_count)

    @cython.cfunc
    @cython.exceptval(-1)
    def push(self, record: cython.pointer[Record]) -> cython.int:
        """Store a record that was admitted. If the layout has slabs, the caller then fills it."""
        if (
            self.drops_oldest
            or self.container.size + self.container.in_flight == self.container.allocated
        ):
            self.allocate_slots(1)
        if self.layout.has_slabs:
            self.claim_rows(record, 0)
            record.is_filling = True
        if self.drops_oldest:
            self.drop_until_fits(record.nbytes)
        self.nbytes += record.nbytes
        self.append(record)
        return 0

    @cython.cfunc
    @cython.exceptval(-1)
    def publish(self, record: cython.pointer[Record]) -> cython.int:
        """Store the record of an open reservation."""
        self.container.reserve_capacity(1)
        self.append(record)
        self.reserved -= 1
        return 0

    @cython.cfunc
    @cython.exceptval(check=False)
    def append(self, record: cython.pointer[Record]) -> cython.void:
        if (
            self.needs_exact_timestamps
            or self.container.size < TIMESTAMP_INTERVAL
            or _is_sampled(self.enqueued)
        ):
            self.last_timestamp = get_time()
        record.timestamp = self.last_timestamp
        record.serial = self.enqueued
        self.enqueued += 1
        self.container.push(record)

    @cython.cfunc
    @cython.exceptval(check=False)
    def end_partial_enqueue(self) -> cython.void:
        """End the exclusive access of `partial_enqueue`. If it has rows left, it is aborted."""
        if self.partial_enqueue is not None:
            self.partial_enqueue.leave_wait_queue()
            self.partial_enqueue = None

    @cython.cfunc
    @cython.exceptval(check=False)
    def take(
        self, records: cython.pointer[cython.pointer[Record]], count: cython.Py_ssize_t
    ) -> cython.void:
        """Pop `count` records. The caller later subtracts `count` from `container.in_flight`."""
        # Prefetching all records before reading any overlaps their cache misses.
        prefetch_bytes: cython.Py_ssize_t = min(self.layout.record_size, 256) + 63
        for index in range(count):
            records[index] = self.container.pop()
            for offset in range(0, prefetch_bytes, 64):
                prefetch(cython.cast(cython.p_char, records[index]) + offset, 0)
        nbytes: cython.Py_ssize_t = 0
        now: cython.double = 0
        for index in range(count):
            record: cython.pointer[Record] = records[index]
            nbytes += record.nbytes
            if _is_sampled(record.serial):
                now = now or get_time()
                self.latencies.add(
                    now - record.timestamp,
                    1 if record.serial < TIMESTAMP_INTERVAL else TIMESTAMP_INTERVAL,
                )
        self.nbytes -= nbytes
        self.dequeued_bytes += nbytes
        self.dequeued += count
        self.container.in_flight += count
        self.dropped_for_memory = False

    @cython.cfunc
    @cython.exceptval(-1)
    def restore(
        self, records: cython.pointer[cython.pointer[Record]], count: cython.Py_ssize_t
    ) -> cython.int:
        """Return dequeued records to the head, ignoring the limits."""
        self.container.reserve_capacity(count)
        for index in range(count - 1, -1, -1):
            self.container.unpop(records[index])
            self.nbytes += records[index].nbytes
            self.dequeued_bytes -= records[index].nbytes
        self.dequeued -= count
        if self.is_fifo:
            _merge_by_serial(cython.cast(RingBuffer, self.container), records, count)
        return 0

    @cython.cfunc
    @cython.exceptval(check=False)
    def set_expected_batch_size(self, count: cython.Py_ssize_t) -> cython.void:
        """Size new slabs so that a batch of `count` elements needs no copy."""
        if self.is_fifo and self.layout.has_slabs:
            max_bytes: cython.Py_ssize_t = min(MAX_SLAB_BYTES, self.memory_limit)
            self.slab_rows = count if count <= max_bytes // self.layout.slab_bytes else 1

    @cython.cfunc
    @cython.exceptval(check=False)
    def release_unused_memory(self) -> cython.void:
        """Trim the container, and free the pools once closed and empty. Called outside the lock."""
        with cython.critical_section(self.lock):
            self.container.trim()
            is_empty: cython.bint = self.container.size == 0
            is_finished: cython.bint = self.closed and is_empty
        column: Column
        if is_finished:
            self.layout.retire()
        elif is_empty and self.layout.has_slabs:
            for column in self.layout.slab_columns:
                column.release_unused_slab()

    @cython.cfunc
    @cython.exceptval(check=False)
    def on_close(self, failure: object) -> cython.void:
        """Cancel the blocked producers, including a partially stored `enqueue_many`."""
        Resource.on_close(self, failure)
        if not self.closed:
            if self.partial_enqueue is not None:
                self.wake(self.partial_enqueue)
            self.end_partial_enqueue()
            self.cancelled = True

    @cython.cfunc
    @cython.exceptval(-1)
    def after_close(self) -> cython.int:
        self.release_unused_memory()
        return 0

    @property
    def order_name(self) -> str:
        return {
            RingBuffer: "first in, first out",
            PriorityHeap: "priority",
            ShuffleBuffer: "random",
        }[type(self.container)]

    def set_limits_suspended(self, is_suspended: cython.bint) -> None:
        """Set whether the feeds' pending items may exceed the limits. Called outside the lock."""
        with cython.critical_section(self.lock):
            self.producers.is_draining_feeds = is_suspended
            self.notify()
        self.send_wakeups()
