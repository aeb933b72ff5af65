"""The store, calls and compiled methods of `Barrier`.

Each record has two columns after the user's components: its insertion index and its key.
"""

import cython
import cython.cimports.numpy as cnp
from cython.cimports.cpython.mem import PyMem_Calloc, PyMem_Free
from cython.cimports.libc.math import INFINITY
from cython.cimports.libc.stdint import INT64_MIN, int64_t
from cython.cimports.tfqueues._kernels.storage.column import Column
from cython.cimports.tfqueues._kernels.storage.containers import PriorityHeap, RingBuffer
from cython.cimports.tfqueues._kernels.storage.gather import gather_component
from cython.cimports.tfqueues._kernels.storage.layout import free_record
from cython.cimports.tfqueues._kernels.storage.structs import Record
from cython.cimports.tfqueues._kernels.waiting.resource import Call, check_store, to_count
from cython.cimports.tfqueues._kernels.waiting.sleeper import get_time
from cython.cimports.tfqueues.resources.queues._kernels.packing import clone_records
from cython.cimports.tfqueues.resources.staging._kernels.keyed_store import (
    KeyedEntry,
    KeyedStore,
    create_detached_store,
)
from cython.cimports.tfqueues.resources.staging._kernels.store import ABSENT

from tfqueues.errors import InvalidArgumentError
from tfqueues.resources.staging._components import (
    BarrierBatch,
    as_component_index,
    as_string_keys,
    make_barrier_components,
)

cnp.import_array()

# The results of `BarrierInsert.get_status`.
ACCEPTED = cython.declare(cython.int, 0)
CLOSED = cython.declare(cython.int, 1)
ALREADY_SET = cython.declare(cython.int, 2)
TOO_MANY_INCOMPLETE = cython.declare(cython.int, 3)
SHAPE_MISMATCH = cython.declare(cython.int, 4)


@cython.final
@cython.cclass
class BarrierStore(KeyedStore):
    """The incomplete entries of a `Barrier`, and its complete records by insertion index."""

    complete_records: PriorityHeap
    next_index: int64_t
    next_serial: int64_t
    is_cancelled: cython.bint
    inferred_shapes: list  # For each component of undeclared shape, the shape of its first insert.

    def __init__(self, spec: object, limits: object) -> None:
        KeyedStore.__init__(self, spec, limits, None, make_barrier_components(spec.display_name))
        self.complete_records = PriorityHeap(self.get_column(self.component_count))
        self.uses_heap = True
        self.next_index = INT64_MIN
        self.inferred_shapes = [None] * self.component_count

    @cython.cfunc
    @cython.exceptval(-1)
    def clone_all_records(self, clones: RingBuffer, keys: list) -> cython.int:
        """Clone all records. The records contain their keys, so `keys` receives their serials."""
        clone_records(self.layout, self.complete_records, clones)
        self.clone_entries(self.incomplete_entries, clones, keys)
        del keys[:]
        for row in range(clones.size):
            keys.append(clones.get_record(row).serial)
        return 0

    def get_insert_state(self) -> tuple:
        """Return the counters and inferred shapes. Call this after `save`, to cover all records."""
        return self.next_index, self.next_serial, self.inferred_shapes[:]

    def load(self, saved_records: object, insert_state: object) -> None:
        """Replace the contents with the results of `save` and `get_insert_state`, atomically."""
        new_store: KeyedStore = create_detached_store()
        complete_records: PriorityHeap = PriorityHeap(self.get_column(self.component_count))
        next_index: int64_t
        next_serial: int64_t
        next_index, next_serial, saved_shapes = insert_state
        shapes: list = []
        for shape in saved_shapes:
            shapes.append(None if shape is None else (*shape,))
        if len(shapes) != self.component_count:
            raise ValueError(f"expected {self.component_count} shapes, got {len(shapes)}")
        for _, serial, columns in saved_records:
            values: dict = dict(columns)
            insertion_index, key = (
                values.pop(self.component_count),
                bytes(values.pop(self.component_count + 1)),
            )
            entry: KeyedEntry = self.restore_entry(new_store, key, values)
            for index in values:
                column: Column = self.get_column(index)
                if column.rank < 0 and _get_stored_shape(column, entry.record) != shapes[index]:
                    raise ValueError(f"the shapes of component {index} differ")
            entry.record.serial = serial
            self.get_column(self.component_count).write(entry.record, insertion_index)
            self.get_column(self.component_count + 1).write(entry.record, key)
            if entry.present_count == self.component_count:
                complete_records.reserve_capacity(1)
                _complete_entry(new_store, entry, complete_records)
        with cython.critical_section(self.lock):
            self.swap_entries(new_store)
            complete_records, self.complete_records = self.complete_records, complete_records
            shapes, self.inferred_shapes = self.inferred_shapes, shapes
            self.next_index, self.next_serial = next_index, next_serial
            self.notify()
        self.send_wakeups()

    def requeue(self, batch: object, first_serial: int64_t) -> None:
        """Undo the `take_many` that returned `batch`. `first_serial` orders equal indices."""
        indices, keys, columns = batch
        staged: RingBuffer = RingBuffer()
        staged.reserve_capacity(len(keys))
        for row in range(len(keys)):
            record: cython.pointer[Record] = self.create_empty_record()
            staged.push(record)
            values: list = []
            for column in columns:
                values.append(column[row])
            self.write_components(record, self.all_indices, tuple(values))
            self.get_column(self.component_count).write(record, indices[row])
            self.get_column(self.component_count + 1).write(record, keys[row])
            record.serial = first_serial + row
        with cython.critical_section(self.lock):
            self.complete_records.reserve_capacity(staged.size + self.in_flight_count)
            while staged.size:
                self.size += 1
                self.nbytes += staged.get_record(0).nbytes
                self.complete_records.push(staged.pop())
            self.notify()
        self.send_wakeups()

    def close_to_new_keys(self) -> None:
        KeyedStore.close_immediately(self, None)

    @cython.ccall
    @cython.exceptval(-1)
    def close_immediately(self, failure: object) -> cython.int:
        """Close, reject all inserts, and discard the incomplete entries."""
        removed_entries: list = []
        with cython.critical_section(self.lock):
            self.list_expired(INFINITY, removed_entries)
            self.on_close(failure)
            self.closed = self.is_cancelled = True
            self.discard_entries(removed_entries)
            self.notify()
        self.send_wakeups()
        return self.after_close()


@cython.cfunc
@cython.exceptval(-1)
def _complete_entry(
    store: KeyedStore, entry: KeyedEntry, complete_records: PriorityHeap
) -> cython.int:
    """Move the record of `entry` to the heap `complete_records`, and remove the entry."""
    store.mark_complete(entry)
    complete_records.push(entry.record)
    entry.record = cython.NULL
    store.size += 1
    return store.unregister_entry(entry)


@cython.cfunc
def _get_stored_shape(column: Column, record: cython.pointer[Record]) -> tuple:
    return cython.cast(object, column.get_cell(record).owner).shape


@cython.final
@cython.cclass
class RecordArray:
    """An array that owns its records, except for those that were set to NULL."""

    records: cython.pointer[cython.pointer[Record]]
    count: cython.Py_ssize_t

    def __dealloc__(self) -> None:
        for row in range(self.count):
            if self.records[row] != cython.NULL:
                free_record(self.records[row])
        PyMem_Free(self.records)

    @cython.cfunc
    @cython.exceptval(-1)
    def allocate(self, count: cython.Py_ssize_t) -> cython.int:
        memory: cython.p_void = PyMem_Calloc(count, cython.sizeof(cython.p_void))
        if memory == cython.NULL:
            raise MemoryError
        self.records = cython.cast(cython.pointer[cython.pointer[Record]], memory)
        self.count = count
        return 0


@cython.final
@cython.cclass
class BarrierInsert:
    """Inserts one component of several keys. All rows are validated before any is stored."""

    store: BarrierStore
    component_index: cython.Py_ssize_t
    keys: list
    repeat_counts: list  # The result of `_count_repeats`, or None if all keys are distinct.
    shape: tuple  # The shape of a row, if the component's shape is undeclared.
    rows: RecordArray
    entries: list  # The entry of each key, or None for a new key.
    error_key: object  # The last key that `get_status` examined.

    @cython.cfunc
    @cython.exceptval(-1)
    def copy_rows(self, values: object) -> cython.int:
        """Validate `values` and copy each row into a new record, without holding the lock."""
        store: BarrierStore = self.store
        column: Column = store.get_column(self.component_index)
        array: cnp.ndarray = column.as_rows(values)
        count: cython.Py_ssize_t = len(self.keys)
        if cnp.PyArray_DIM(array, 0) != count:
            problem = f"expected {count} rows, one for each key, got {len(array)}"
            raise InvalidArgumentError(column.component.format_error(problem))
        if count and cnp.PyArray_SIZE(array) == 0:
            problem = f"expected non-empty rows, got the shape {list(_get_row_shape(array))}"
            raise InvalidArgumentError(column.component.format_error(problem))
        if count and column.rank < 0:
            self.shape = _get_row_shape(array)
        if count > 1 and len(set(self.keys)) < count:
            self.repeat_counts = _count_repeats(self.keys)
        self.rows = RecordArray.__new__(RecordArray)
        self.rows.allocate(count)
        self.entries = [None] * count
        row_size: cython.Py_ssize_t = cnp.PyArray_SIZE(array) // count if count else 0
        for row in range(count):
            record: cython.pointer[Record] = store.create_empty_record()
            self.rows.records[row] = record
            column.write_row(record, array, row)
            data: cython.p_char = cnp.PyArray_BYTES(array) + row * cnp.PyArray_STRIDE(array, 0)
            record.nbytes = column.count_bytes(data, row_size)
            store.get_sizes(record)[self.component_index] = record.nbytes
        return (
            store.fill_slab_rows(self.rows.records, count, (self.component_index,))
            if store.layout.has_slabs
            else 0
        )

    @cython.cfunc
    @cython.exceptval(-1)
    def get_status(self) -> cython.int:
        """Return the current status of the insert, and fill `entries`. Requires the lock."""
        store: BarrierStore = self.store
        if store.is_cancelled:
            return CLOSED
        if self.shape is not None and store.inferred_shapes[self.component_index] not in (
            None,
            self.shape,
        ):
            return SHAPE_MISMATCH
        incomplete_change: cython.Py_ssize_t = 0
        for row in range(len(self.keys)):
            self.error_key = self.keys[row]
            entry: KeyedEntry = store.find_entry(self.error_key)
            completes_entry: cython.bint = (
                entry is not None and entry.present_count == store.component_count - 1
            )
            repeat_count: cython.Py_ssize_t = (
                0 if self.repeat_counts is None else self.repeat_counts[row]
            )
            # A repeated key starts a new entry, so this call must complete the old entry.
            if store.component_count > 1 and repeat_count > completes_entry:
                return ALREADY_SET
            if entry is None or repeat_count:
                if store.closed:
                    return CLOSED
                incomplete_change += store.component_count > 1
            elif store.get_sizes(entry.record)[self.component_index] != ABSENT:
                return ALREADY_SET
            else:
                incomplete_change -= completes_entry
                self.entries[row] = entry
        return (
            TOO_MANY_INCOMPLETE
            if store.incomplete_count + incomplete_change > store.max_incomplete
            else ACCEPTED
        )

    @cython.cfunc
    @cython.exceptval(-1)
    def register_new_keys(self) -> cython.int:
        """Register an empty entry for every new key, or for none on failure. Requires the lock."""
        store: BarrierStore = self.store
        succeeded: cython.bint = False
        entry: KeyedEntry
        try:
            for row in range(len(self.keys)):
                if self.entries[row] is None:
                    self.entries[row] = store.register_entry(self.keys[row])
            succeeded = True
        finally:
            if not succeeded:
                for entry in self.entries:
                    if entry is not None and entry.present_count == 0:
                        store.unregister_entry(entry)
        return 0

    @cython.cfunc
    @cython.exceptval(-1)
    def commit(self) -> cython.int:
        """Store the rows. All allocations precede the first change. Requires the lock."""
        store: BarrierStore = self.store
        store.complete_records.reserve_capacity(len(self.keys) + store.in_flight_count)
        # With one component, a new key is complete and needs no entry.
        if store.component_count > 1:
            self.register_new_keys()
        if self.shape is not None and store.inferred_shapes[self.component_index] is None:
            store.inferred_shapes[self.component_index] = self.shape
        index_column: Column = store.get_column(store.component_count)
        key_column: Column = store.get_column(store.component_count + 1)
        call_index: int64_t = store.next_index
        created_at: cython.double = -1
        for row in range(len(self.keys)):
            record: cython.pointer[Record] = self.rows.records[row]
            store.nbytes += record.nbytes
            entry: KeyedEntry = cython.cast(KeyedEntry, self.entries[row])
            if entry is None or entry.present_count == 0:
                if created_at < 0:
                    created_at = get_time()
                    store.next_index += 1
                cython.cast(cython.pointer[int64_t], index_column.get_cell(record))[0] = call_index
                key_column.write(record, self.keys[row])
                record.serial = store.next_serial
                store.next_serial += 1
                self.rows.records[row] = cython.NULL
                if entry is None:
                    store.complete_records.push(record)
                    store.size += 1
                else:
                    store.initialize_entry(entry, record, 1, created_at)
            else:
                store.move_component(self.component_index, record, entry.record)
                entry.present_count += 1
                if entry.present_count == store.component_count:
                    _complete_entry(store, entry, store.complete_records)
        return 0

    @cython.cfunc
    @cython.exceptval(-1)
    def run(self) -> cython.int:
        store: BarrierStore = self.store
        with cython.critical_section(store.lock):
            status: cython.int = self.get_status()
            if status == ACCEPTED:
                self.commit()
                store.notify()
        if status == ACCEPTED:
            return store.send_wakeups()
        if status == CLOSED:
            raise store.make_closed_error()
        if status == ALREADY_SET:
            raise store.make_already_set_error(self.error_key, self.component_index)
        if status == TOO_MANY_INCOMPLETE:
            raise store.make_max_incomplete_error()
        raise InvalidArgumentError(
            store.get_column(self.component_index).component.format_error(
                f"expected rows of shape {list(store.inferred_shapes[self.component_index])}, "
                f"as in its first insert, got {list(self.shape)}"
            )
        )


@cython.cfunc
def _get_row_shape(rows: object) -> tuple:
    return rows.shape[1:]


@cython.cfunc
def _count_repeats(keys: list) -> list:
    """Return, for each position, the number of earlier occurrences of its key."""
    last_counts: dict = {}
    repeat_counts: list = []
    for key in keys:
        last_counts[key] = last_counts.get(key, -1) + 1
        repeat_counts.append(last_counts[key])
    return repeat_counts


@cython.final
@cython.cclass
class BarrierTakeCall(Call):
    """Waits for `requested_size` complete keys, and reserves none of them while it waits."""

    store: BarrierStore
    allow_small_batch: cython.bint
    was_open_at_start: cython.bint
    rows: RecordArray
    has_removed: cython.bint

    @cython.cfunc
    @cython.exceptval(check=False)
    def is_unsatisfiable(self) -> cython.bint:
        """Return whether the barrier is closed and can never satisfy this call."""
        store: BarrierStore = self.store
        if not store.closed:
            return False
        if self.allow_small_batch:
            # A call that was waiting at the close keeps waiting while keys are incomplete.
            return store.size == 0 and not (self.was_open_at_start and store.incomplete_count)
        return store.size + store.incomplete_count < max(self.requested_size, 1)

    @cython.cfunc
    @cython.exceptval(check=False)
    def get_ready_time(self) -> cython.double:
        store: BarrierStore = self.store
        if store.size >= self.requested_size or (
            store.closed and self.allow_small_batch and store.size
        ):
            return 0
        return 0 if self.is_unsatisfiable() else INFINITY

    @cython.cfunc
    @cython.exceptval(check=False)
    def is_order_independent(self) -> cython.bint:
        # After a close, the first waiter may be waiting for keys that never complete.
        return self.requested_size == 0 or self.store.closed

    @cython.cfunc
    @cython.exceptval(-1)
    def commit(self) -> cython.int:
        store: BarrierStore = self.store
        if self.is_unsatisfiable():
            return True
        self.rows.allocate(min(self.requested_size, store.size))
        for row in range(self.rows.count):
            self.rows.records[row] = store.complete_records.pop()
            store.nbytes -= self.rows.records[row].nbytes
        store.size -= self.rows.count
        store.in_flight_count += self.rows.count
        self.has_removed = True
        return True

    @cython.cfunc
    def describe_wait_condition(self) -> str:
        return (
            f"for {self.requested_size} keys "
            f"({self.store.size} ready, {self.store.incomplete_count} incomplete)"
        )

    @cython.ccall
    @cython.exceptval(-1)
    def abandon(self, error: object) -> cython.int:
        store: BarrierStore = self.store
        with cython.critical_section(store.lock):
            store.complete_records.reserve_capacity(self.rows.count)
            store.in_flight_count -= self.rows.count
            for row in range(self.rows.count):
                store.complete_records.unpop(self.rows.records[row])
                store.nbytes += self.rows.records[row].nbytes
            store.size += self.rows.count
            self.rows.count = 0
        return Call.abandon(self, error)

    @cython.ccall
    def result(self) -> object:
        store: BarrierStore = self.store
        if not self.has_removed:
            raise store.make_end_error(
                f"{self.requested_size} keys were requested, with {store.size} ready "
                f"and {store.incomplete_count} incomplete"
            )
        records: cython.pointer[cython.pointer[Record]] = self.rows.records
        count: cython.Py_ssize_t = self.rows.count
        for row in range(count if store.peek_count else 0):
            store.layout.unshare(records[row])
        values: list = []
        for index in range(store.component_count):
            values.append(gather_component(store.get_column(index), records, count))
        for index in range(0 if count else store.component_count):
            if store.inferred_shapes[index] is not None:
                values[index] = values[index].reshape(0, *store.inferred_shapes[index])
        indices = gather_component(store.get_column(store.component_count), records, count)
        keys = gather_component(store.get_column(store.component_count + 1), records, count)
        result = tuple.__new__(BarrierBatch, (indices, keys, values))
        store.release_unused_memory()
        with cython.critical_section(store.lock):
            # No other call needs capacity to reinsert its records.
            if store.in_flight_count == count:
                store.complete_records.trim()
            store.in_flight_count -= count
            self.rows.count = 0
        store.layout.recycle(records, count)
        return result


@cython.cclass
class BarrierCore:
    """The compiled methods of `Barrier`."""

    _store = cython.declare(BarrierStore, visibility="readonly")

    def __init__(self, store: BarrierStore) -> None:
        if store is None or self._store is not None:
            raise TypeError("The barrier can be initialized only once.")
        self._store = store

    def insert_many(self, component_index: object, keys: object, values: object) -> None:
        """Store one component of several keys. If this raises, nothing was stored.

        The call never waits.

        Args:
            component_index: Index of the component.
            keys: A list or 1-d array of `str` or `bytes` keys.
            values: An array with one row for each key. The rows are copied.

        Raises:
            InvalidArgumentError: `component_index` is out of range, `values` has the wrong shape,
                or the component of a key already has a value.
            TypeError: A key or value cannot be converted to its dtype.
            ResourceExhaustedError: The number of incomplete keys would exceed `max_incomplete`.
            CancelledError: The barrier is closed and a key is new, or its inserts were cancelled.
        """
        store: BarrierStore = _get_store(self)
        insert: BarrierInsert = BarrierInsert.__new__(BarrierInsert)
        insert.store = store
        if type(component_index) is int and 0 <= component_index < store.component_count:
            insert.component_index = component_index
        else:
            insert.component_index = as_component_index(store.spec, component_index)
        insert.keys = _convert_keys(store, keys)
        insert.copy_rows(values)
        insert.run()

    def take_many(
        self, num_elements: object, allow_small_batch: object = False, timeout: object = None
    ) -> object:
        """Remove and return complete keys in order of first insertion, waiting for enough.

        Args:
            num_elements: Number of keys.
            allow_small_batch: Whether a closed barrier may return fewer than `num_elements` keys.
            timeout: Maximum seconds to wait. None waits indefinitely, and 0 does not wait.

        Returns:
            A named tuple `(indices, keys, values)` with one row for each key. `indices` has the
            insertion indices, `keys` has `bytes`, and `values` has an array for each component.

        Raises:
            DeadlineExceededError: `timeout` expired.
            OutOfRangeError: The barrier is closed and has too few keys.
            ProducerError: The barrier has failed and has too few keys.
        """
        store: BarrierStore = _get_store(self)
        call: BarrierTakeCall = BarrierTakeCall.__new__(BarrierTakeCall)
        call.resource = call.store = store
        call.wait_queue = store.consumers
        call.requested_size = to_count(num_elements, "num_elements", 0)
        call.allow_small_batch = allow_small_batch
        call.was_open_at_start = not store.closed
        call.rows = RecordArray.__new__(RecordArray)
        return call.run(timeout)

    def ready_size(self) -> int:
        """Count the complete keys.

        Returns:
            The number of keys that `take_many` can return without waiting.
        """
        return _get_store(self).size


@cython.cfunc
def _convert_keys(store: BarrierStore, keys: object) -> list:
    """Return `keys` as exact bytes, in a new list that the user cannot modify."""
    key_list: list
    if type(keys) is list or type(keys) is tuple:
        key_list = list(keys)
    elif cnp.PyArray_CheckExact(keys) and keys.ndim == 1:
        key_list = keys.tolist()
    else:
        return as_string_keys(store.display_name, keys)
    for row in range(len(key_list)):
        key = key_list[row]
        if type(key) is str and key.isascii():
            key_list[row] = cython.cast(str, key).encode("ascii")
        elif type(key) is not bytes:
            return as_string_keys(store.display_name, keys)
    return key_list


@cython.cfunc
@cython.inline
def _get_store(barrier: BarrierCore) -> BarrierStore:
    check_store(barrier._store, "barrier")
    return barrier._store
