"""`Sequencer` and `Worker`: a feed's workers share one source and enqueue results in order.

A worker repeats these steps: `run` until it may read, read the source, `finish_source_read`,
compute, `submit` (or `end_feed`), and `deliver`. A result that is ready before its predecessors is
copied into the reorder buffer, so that its worker can continue. The worker that delivers the
preceding result also delivers the buffered one.
"""

from contextlib import suppress
from types import CoroutineType

import cython
from cython.cimports.libc.math import INFINITY
from cython.cimports.libc.stdint import INT64_MAX, int64_t
from cython.cimports.tfqueues._kernels.waiting.resource import Call, Resource
from cython.cimports.tfqueues._kernels.waiting.sleeper import get_time
from cython.cimports.tfqueues._kernels.waiting.wait_queue import WaitQueue
from cython.cimports.tfqueues.resources.queues._kernels.enqueue import (
    CloseCall,
    EnqueueCall,
    EnqueueManyCall,
    ProducerCall,
    make_enqueue_call,
    try_enqueue,
)
from cython.cimports.tfqueues.resources.queues._kernels.packing import (
    EnqueuePackedCall,
    PackedElements,
)
from cython.cimports.tfqueues.resources.queues._kernels.store import QueueStore
from cython.cimports.tfqueues.runners._kernels.worker_timer import FeedMetrics, WorkerTimer

from tfqueues.errors import CancelledError

# How many items each worker may read ahead of a slow item.
REORDER_SLOTS_PER_WORKER = 4


def add_item_note(error: BaseException, index: int, display_name: str) -> None:
    with suppress(Exception):  # A frozen exception rejects notes.
        error.add_note(f"while feeding item {index} of the source to {display_name}")


@cython.final
@cython.cclass
class Sequencer(Resource):
    """The state that the workers of a feed share. An index counts the reads of the source."""

    store: QueueStore
    many: cython.bint
    closes_queue: cython.bint
    # Whether results must be put back in order. The results of a single worker are in order anyway.
    reorders: cython.bint
    workers = cython.declare(tuple, visibility="readonly")
    is_source_busy: cython.bint  # A worker is reading the source.
    read_count = cython.declare(int64_t, visibility="readonly")
    next_index: int64_t  # Index of the next result to deliver, if `reorders` is true.
    reorder_buffer: list  # The enqueue calls of later results, at their index modulo the length.
    reorder_window: cython.Py_ssize_t  # How many slots of `reorder_buffer` may be used.
    # The result at `next_index` has been submitted, and is being copied or waits for capacity.
    is_delivering: cython.bint
    reorder_wait_queues: list  # One wait queue for each pending `ReorderWait`.
    # No result from this index on is delivered, because of `error` or the end of the source.
    end_index: int64_t
    error = cython.declare(object, visibility="readonly")
    error_index = cython.declare(int64_t, visibility="readonly")  # Where `error` was raised.
    # Other code closed the queue, so `error` is not a failure of this feed.
    is_rejected = cython.declare(cython.bint, visibility="readonly")
    # Every result before `end_index` has been delivered.
    is_finished = cython.declare(cython.bint, visibility="readonly")
    is_stopped: cython.bint
    # Number of workers and relay threads that have not exited.
    running_count = cython.declare(cython.Py_ssize_t, visibility="readonly")
    # When the last of them exited, or 0.
    ended_at = cython.declare(cython.double, visibility="readonly")
    is_paused: cython.bint
    # A checkpoint can overfill a queue. After each pause, the workers wait until that queue is
    # within its limits, or else repeated checkpoints would keep adding elements.
    pause_count: int64_t
    overfilled_store: QueueStore
    # Whether an error gets a note with its item's index, counted from `first_index`.
    annotates_errors = cython.declare(cython.bint, visibility="public")
    first_index = cython.declare(int64_t, visibility="public")
    feed_metrics = cython.declare(FeedMetrics, visibility="readonly")
    # If set, it is called with `(index, None)` when a result has been enqueued, and with
    # `(index, row_count)` when an error has interrupted the enqueue.
    on_enqueued = cython.declare(object, visibility="public")

    def __init__(
        self,
        store: QueueStore,
        feed_metrics: FeedMetrics,
        *,
        worker_count: int,
        max_worker_count: int,
        ordered: object,
        many: object,
        closes_queue: object,
    ) -> None:
        Resource.__init__(self, f"The feed of {store.display_name}")
        # The workers' waits for each other would dominate a trace.
        self.producer_waits.is_traced = self.consumer_waits.is_traced = False
        self.store = store
        self.many = many
        self.closes_queue = closes_queue
        self.feed_metrics = feed_metrics
        self.reorders = ordered and max_worker_count > 1
        self.reorder_buffer = [None] * (REORDER_SLOTS_PER_WORKER * max_worker_count)
        self.reorder_window = REORDER_SLOTS_PER_WORKER * worker_count
        self.reorder_wait_queues = []
        self.end_index = INT64_MAX
        self.running_count = worker_count
        self.annotates_errors = True
        self.workers = tuple(map(Worker, (self,) * worker_count))

    @cython.cfunc
    @cython.exceptval(check=False)
    def notify(self) -> cython.void:
        Resource.notify(self)
        for wait_queue in self.reorder_wait_queues:
            self.notify_wait_queue(cython.cast(WaitQueue, wait_queue))

    def join(self, timeout: object) -> object:
        """Wait until every worker has exited."""
        call: WorkerExitWait = WorkerExitWait.__new__(WorkerExitWait)
        call.resource = self
        call.wait_queue = self.producers
        return call.run(timeout)

    @cython.ccall
    def add_to_running_count(self, delta: cython.Py_ssize_t) -> object:
        """Change the number of threads and tasks that `join` waits for."""
        with cython.critical_section(self.lock):
            self.running_count += delta
            is_last: cython.bint = self.running_count == 0
            self.notify()
        try:
            if is_last:
                self.ended_at = get_time()
                # Breaks the reference cycles, so that the queue is freed without the collector.
                self.workers = ()
                self.reorder_buffer = [None]
                self.on_enqueued = None
        finally:
            self.send_wakeups()

    def add_worker(self) -> object:
        """Return a new worker, or None if the feed has ended. Only one thread may call this."""
        new_worker: Worker = Worker(self)
        previous_workers: tuple = self.workers
        live_workers: list = []
        active_count: cython.Py_ssize_t = 1
        worker: Worker
        for worker in previous_workers:
            active_count += not worker.stop_requested
            if not worker.has_exited:
                live_workers.append(worker)
        live_workers.append(new_worker)
        workers: tuple = tuple(live_workers)
        reorder_window: cython.Py_ssize_t = REORDER_SLOTS_PER_WORKER * active_count
        with cython.critical_section(self.lock):
            if self.running_count == 0 or self.end_index != INT64_MAX:
                return None
            self.workers = workers
            self.reorder_window = min(reorder_window, len(self.reorder_buffer))
            self.running_count += 1
            self.notify()
        self.send_wakeups()
        return new_worker

    def pause(self, overfilled_store: QueueStore) -> None:
        """Start no read until `resume`, and then until `overfilled_store` is within its limits."""
        with cython.critical_section(self.lock):
            self.is_paused = True
            self.overfilled_store = overfilled_store

    def resume(self) -> None:
        with cython.critical_section(self.lock):
            self.is_paused = False
            self.pause_count += 1
            self.notify()
        self.send_wakeups()

    def has_ended(self) -> bool:
        return self.end_index != INT64_MAX

    def count_busy_workers(self) -> int:
        """Count the workers that are reading the source, or whose result is not enqueued yet."""
        busy_count: cython.Py_ssize_t = 0
        worker: Worker
        with cython.critical_section(self.lock):
            for worker in self.workers:
                busy_count += worker.index >= 0
        return busy_count

    def stop(self) -> None:
        """Read and deliver nothing more, and leave the queue unchanged."""
        with cython.critical_section(self.lock):
            self.is_stopped = True
            self.end_index = -1
            self.notify()
        self.send_wakeups()

    @cython.cfunc
    @cython.exceptval(check=False)
    def try_mark_finished(self) -> cython.bint:
        """Return True once, when all results have been delivered. Caller holds the lock."""
        if self.end_index == INT64_MAX or self.is_finished or self.is_stopped:
            return False
        if self.reorders:
            self.is_finished = self.next_index >= self.end_index
            return self.is_finished
        worker: Worker
        for worker in self.workers:
            if 0 <= worker.index < self.end_index:
                return False
        self.is_finished = True
        return True


@cython.final
@cython.cclass
class WorkerExitWait(Call):
    """Waits until every worker of a sequencer has exited."""

    @cython.cfunc
    @cython.exceptval(check=False)
    def get_ready_time(self) -> cython.double:
        return INFINITY if cython.cast(Sequencer, self.resource).running_count else 0

    @cython.cfunc
    @cython.exceptval(check=False)
    def is_order_independent(self) -> cython.bint:
        return True

    @cython.cfunc
    def describe_wait_condition(self) -> str:
        return "for its workers"


@cython.final
@cython.cclass
class ReorderWait(Call):
    """Waits until the result at `index` is the next one to deliver.

    After `reorder_deadline`, the wait continues only while an earlier result is being delivered.
    """

    index: int64_t
    reorder_deadline: cython.double

    @cython.cfunc
    @cython.exceptval(check=False)
    def get_ready_time(self) -> cython.double:
        sequencer: Sequencer = cython.cast(Sequencer, self.resource)
        if self.index == sequencer.next_index or self.index >= sequencer.end_index:
            return 0
        return INFINITY if sequencer.is_delivering else self.reorder_deadline


@cython.final
@cython.cclass
class CapacityWait(ProducerCall):
    """Waits until a queue is within its limits. It may be full, so that the source can end."""

    @cython.cfunc
    @cython.exceptval(check=False)
    def is_order_independent(self) -> cython.bint:
        store: QueueStore = self.store
        return store.closed or (
            store.count_free_slots() >= 0 and store.nbytes <= store.memory_limit
        )


@cython.final
@cython.cclass
class Worker(Call):
    """One worker of a feed. As a call, it waits for exclusive access to the source.

    The call returns True if the worker may read, False if it must exit, and None if it must
    `deliver` and then repeat the call.
    """

    sequencer: Sequencer
    # Index of the item that the worker is reading, computing or delivering, or -1.
    index = cython.declare(int64_t, visibility="readonly")
    is_reading: cython.bint
    claimed_call: EnqueueCall  # Owns the record that was claimed for the result at `index`.
    # The result at `index` is in the queue, or `pending_call` will put it there.
    is_delivering: cython.bint
    pending_call: Call
    has_started_enqueue: cython.bint  # `deliver` ran `pending_call`, and has not reported that yet.
    # The worker exits before its next read, and the other workers continue.
    stop_requested = cython.declare(cython.bint, visibility="public")
    has_exited: cython.bint
    seen_pause_count: int64_t
    needs_capacity: cython.bint  # The next `deliver` must run a `CapacityWait`.
    timer = cython.declare(WorkerTimer, visibility="readonly")

    def __init__(self, sequencer: Sequencer) -> None:
        self.resource = self.sequencer = sequencer
        self.wait_queue = sequencer.consumers
        self.timer = WorkerTimer(sequencer.feed_metrics)
        self.index = -1

    @cython.cfunc
    @cython.exceptval(check=False)
    def is_order_independent(self) -> cython.bint:
        return self.sequencer.end_index != INT64_MAX or self.stop_requested

    @cython.cfunc
    @cython.exceptval(check=False)
    def get_ready_time(self) -> cython.double:
        sequencer: Sequencer = self.sequencer
        is_window_full: cython.bint = (
            sequencer.reorders
            and sequencer.read_count - sequencer.next_index >= sequencer.reorder_window
        )
        may_read: cython.bint = not (
            sequencer.is_source_busy or is_window_full or sequencer.is_paused
        )
        return 0 if may_read or self.is_order_independent() else INFINITY

    @cython.cfunc
    @cython.exceptval(-1)
    def commit(self) -> cython.int:
        if self.is_order_independent():
            return True
        if self.seen_pause_count != self.sequencer.pause_count:
            self.seen_pause_count, self.needs_capacity = self.sequencer.pause_count, True
        else:
            self.index = self.sequencer.read_count
            self.sequencer.read_count += 1
            self.is_reading = self.sequencer.is_source_busy = True
        return True

    @cython.ccall
    def result(self) -> object:
        if self.is_reading:
            self.timer.start_item()
        return None if self.needs_capacity else self.is_reading

    @cython.ccall
    def finish_source_read(self) -> object:
        """Release the source to the next worker."""
        sequencer: Sequencer = self.sequencer
        store: QueueStore = sequencer.store
        self.timer.start_call()
        if sequencer.reorders and not sequencer.many:
            # Rows that are claimed in source order form contiguous batches in any completion order.
            self.claimed_call = make_enqueue_call(store, store.layout.new_record())
            if store.layout.has_slabs:
                with cython.critical_section(store.lock):
                    store.claim_rows(self.claimed_call.record, self.index - sequencer.next_index)
        with cython.critical_section(sequencer.lock):
            self.is_reading = sequencer.is_source_busy = False
            sequencer.notify()
        sequencer.send_wakeups()

    def wait_for_predecessors(self, reorder_timeout: cython.double) -> bool:
        """Wait until all earlier results are in the queue, or one is `reorder_timeout` s late.

        Returns False if the feed ends before this worker's result.
        """
        sequencer: Sequencer = self.sequencer
        if sequencer.reorders and self.index != sequencer.next_index:
            call: ReorderWait = ReorderWait.__new__(ReorderWait)
            call.resource, call.wait_queue = sequencer, WaitQueue(sequencer.consumer_waits)
            call.index, call.reorder_deadline = self.index, get_time() + reorder_timeout
            remove_wait_queue = sequencer.reorder_wait_queues.remove  # Binding it allocates.
            with cython.critical_section(sequencer.lock):
                sequencer.reorder_wait_queues.append(call.wait_queue)
            try:
                call.run(None)
            finally:
                with cython.critical_section(sequencer.lock):
                    remove_wait_queue(call.wait_queue)
        return self.index < sequencer.end_index

    @cython.ccall
    def submit(self, value: object) -> object:
        """Validate `value`, the result at `index`, and buffer it or prepare its delivery."""
        sequencer: Sequencer = self.sequencer
        store: QueueStore = sequencer.store
        call: Call = None
        self.timer.finish_item(True)
        if self.index >= sequencer.end_index:
            self.index = -1
            return
        if type(value) is CoroutineType:
            value.close()
            raise TypeError("fn returned a coroutine: pass an `async def` to tfqueues.async_.feed.")
        if sequencer.many:
            is_early: cython.bint = sequencer.reorders and self.index != sequencer.next_index
            if type(value) is PackedElements:
                elements: PackedElements = value
                # Slab rows that are taken early are out of order, so no batch could be a view.
                call = EnqueuePackedCall(
                    store, elements.copy() if is_early and store.layout.has_slabs else elements
                )
                if elements.error is not None:
                    self.set_end_index(self.index + 1, elements.error)
            else:
                call = EnqueueManyCall(store, value)
                if is_early:
                    cython.cast(EnqueueManyCall, call).snapshot()
        elif sequencer.reorders:
            claimed_call: EnqueueCall = self.claimed_call
            call, self.claimed_call = claimed_call, None
            store.layout.write(claimed_call.record, value)
            claimed_call.requested_size = claimed_call.record.nbytes
            store.check_element_size(claimed_call.requested_size)
            store.layout.fill_rows(cython.address(claimed_call.record), 1)
        else:
            call = try_enqueue(store, value)
            # Reported now, because a task can be cancelled before its next `deliver`.
            if sequencer.on_enqueued is not None and call is None:
                sequencer.on_enqueued(self.index, None)
        with cython.critical_section(sequencer.lock):
            if sequencer.reorders and self.index != sequencer.next_index:
                sequencer.reorder_buffer[self.index % len(sequencer.reorder_buffer)] = call
                self.index = -1
            else:
                self.pending_call = call
                self.is_delivering = sequencer.is_delivering = True

    @cython.ccall
    def end_feed(self, error: object) -> object:
        """End the feed at `index` with `error`, or with None if the source is exhausted."""
        sequencer: Sequencer = self.sequencer
        is_first_end: cython.bint = self.set_end_index(self.index, error)
        is_failure: cython.bint = is_first_end and error is not None and not sequencer.is_rejected
        try:
            if sequencer.on_enqueued is not None and self.index >= 0:
                sequencer.on_enqueued(self.index, getattr(error, "enqueued", None) or 0)
            self.timer.finish_item(False)
            if is_failure and sequencer.annotates_errors:
                item_index = sequencer.first_index + self.index
                add_item_note(error, item_index, sequencer.store.display_name)
        except MemoryError:
            pass  # Only bookkeeping is lost, and the worker still ends the queue.
        self.index = -1
        self.is_delivering = self.has_started_enqueue = False
        self.claimed_call = self.pending_call = None

    @cython.cfunc
    @cython.exceptval(-1)
    def set_end_index(self, end_index: int64_t, error: object) -> cython.bint:
        """End the feed at `end_index`. Return False if it ends before this worker's item."""
        sequencer: Sequencer = self.sequencer
        is_rejected: cython.bint = sequencer.store.closed and isinstance(error, CancelledError)
        previous_error = sequencer.error  # Its finalizer must not run while the lock is held.
        with cython.critical_section(sequencer.lock):
            # A chunk that ends with an error takes precedence over the source's end right after it.
            is_first_end: cython.bint = 0 <= self.index < sequencer.end_index
            if is_first_end:
                sequencer.end_index, sequencer.error = end_index, error
                sequencer.error_index, sequencer.is_rejected = self.index, is_rejected
            if self.is_reading:
                self.is_reading = sequencer.is_source_busy = False
            sequencer.notify()
        del previous_error
        sequencer.send_wakeups()
        return is_first_end

    @cython.ccall
    def deliver(self, timeout: object) -> object:
        """Enqueue the results that are due. After the last result, close or fail the queue.

        With a `NonBlockingTimeout`, a pending call may be returned. Await that call, and then call
        `deliver` again.
        """
        sequencer: Sequencer = self.sequencer
        while self.is_delivering:
            call: Call = self.pending_call
            if call is not None:
                self.pending_call = None
                call.is_from_feed = self.has_started_enqueue = True
                if call.run(timeout) is call:
                    return call
            if sequencer.on_enqueued is not None and self.has_started_enqueue:
                sequencer.on_enqueued(self.index, None)
            self.has_started_enqueue = False
            with cython.critical_section(sequencer.lock):
                self.advance_to_next_result()
            sequencer.send_wakeups()
        with cython.critical_section(sequencer.lock):
            is_last: cython.bint = sequencer.try_mark_finished()
        self.needs_capacity &= not is_last
        if self.needs_capacity:
            self.needs_capacity = False
            capacity_wait: CapacityWait = CapacityWait.__new__(CapacityWait)
            capacity_wait.bind_store(sequencer.overfilled_store)
            return capacity_wait.run(timeout)
        if not is_last or sequencer.is_rejected:
            return None
        if sequencer.error is not None:
            sequencer.store.close_immediately(sequencer.error)
        elif sequencer.closes_queue:
            try:
                return CloseCall(sequencer.store).run(timeout)
            except MemoryError as error:  # No other worker would close the queue.
                sequencer.store.close_immediately(error)

    @cython.cfunc
    @cython.exceptval(check=False)
    def advance_to_next_result(self) -> cython.void:
        """Take the next result from the reorder buffer, if it is there. Caller holds the lock."""
        sequencer: Sequencer = self.sequencer
        self.index = -1
        if sequencer.reorders:
            sequencer.next_index += 1
            if sequencer.next_index < sequencer.end_index:
                slot: cython.Py_ssize_t = sequencer.next_index % len(sequencer.reorder_buffer)
                self.pending_call = cython.cast(Call, sequencer.reorder_buffer[slot])
                sequencer.reorder_buffer[slot] = None
            if self.pending_call is not None:
                self.index = sequencer.next_index
            sequencer.is_delivering = self.pending_call is not None
            sequencer.notify()
        self.is_delivering = self.pending_call is not None

    @cython.ccall
    def mark_exited(self) -> object:
        """Record that the worker has exited. `join` sees that even if an allocation fails."""
        self.claimed_call = self.pending_call = None
        self.has_exited = True
        try:
            self.timer.flush()
        finally:
            self.sequencer.add_to_running_count(-1)

    def run_loop(self, source: object, fn: object) -> None:
        """Run the worker on the calling thread until the feed ends."""
        may_read: object = True
        self.timer.bind_thread()
        while may_read is not False:
            try:
                self.deliver(None)
                may_read = self.run(None)
                if may_read:
                    item = next(source, self)
                    if item is self:
                        self.end_feed(None)
                    else:
                        self.finish_source_read()
                        self.submit(item if fn is None else fn(item))
                    item = None
            except BaseException as error:
                if self.index < 0 and isinstance(error, CancelledError):
                    self.sequencer.stop()  # The thread was stopped, so all its waits would raise.
                self.end_feed(error)
        self.mark_exited()
