"""Base store and base call of barriers and staging areas.

The components of a record are added and removed individually. Each record ends with an array that
has the size in bytes of each component, or ABSENT.
"""

import cython
import cython.cimports.numpy as cnp
from cython.cimports.cpython.object import PyObject, traverseproc, visitproc
from cython.cimports.cpython.ref import Py_XINCREF
from cython.cimports.libc.string import memcpy
from cython.cimports.tfqueues._kernels.storage.column import Column
from cython.cimports.tfqueues._kernels.storage.containers import RingBuffer
from cython.cimports.tfqueues._kernels.storage.gather import ELEMENT, assemble_result
from cython.cimports.tfqueues._kernels.storage.layout import Layout, TreeLayout, free_record
from cython.cimports.tfqueues._kernels.storage.structs import BOXED, INLINE, SLAB, Record
from cython.cimports.tfqueues._kernels.storage.traversal import replace_traverse, visit_record
from cython.cimports.tfqueues._kernels.waiting.resource import Call, Resource
from cython.cimports.tfqueues._kernels.waiting.wait_queue import Waiter, WaiterGroup, WaitQueue
from cython.cimports.tfqueues.resources.staging._kernels.store import ABSENT

from tfqueues._specs.padding import make_padding
from tfqueues._specs.structure import LEAF
from tfqueues._utils.arguments import UNBOUNDED
from tfqueues.errors import OutOfRangeError, ProducerError, ResourceExhaustedError
from tfqueues.resources.staging._components import make_record_spec

cnp.import_array()

SINGLE_LEAF_LAYOUT = cython.declare(TreeLayout, TreeLayout(LEAF, ""))


@cython.cclass
class StagingStore(Resource):
    """Base store of barriers and staging areas. A subclass holds the records."""

    def __init__(
        self, spec: object, limits: object, device_stager: object, extra_components: tuple = ()
    ) -> None:
        Resource.__init__(self, spec.display_name)
        self.spec = spec
        self.device_stager = device_stager
        record_spec = make_record_spec(spec, device_stager, extra_components)
        self.layout = Layout(record_spec, make_padding(record_spec), self.lock)
        self.component_count = len(spec.components)
        self.all_indices = tuple(range(self.component_count))
        self.names = None if spec.names is None else tuple(spec.names)
        self.single_columns = tuple(zip(self.layout.columns, strict=True))
        self.sizes_offset = (self.layout.record_size + 7) // 8 * 8
        self.layout.record_size = self.sizes_offset + self.component_count * cython.sizeof(
            cython.Py_ssize_t
        )
        self.selective_readers = WaitQueue(self.consumer_waits)
        self.capacity = limits.capacity or UNBOUNDED
        self.memory_limit = limits.memory_limit or UNBOUNDED
        column: Column
        for column in self.layout.columns:
            column.max_bytes = min(self.memory_limit, column.max_bytes)

    def get_counts(self) -> dict:
        """Return a consistent snapshot of the counters, as fields of `StagingStatistics`."""
        with cython.critical_section(self.lock):
            size: cython.Py_ssize_t = self.size
            incomplete_count: cython.Py_ssize_t = self.incomplete_count
            discarded_count: cython.Py_ssize_t = self.discarded_count
            nbytes: cython.Py_ssize_t = self.nbytes
            producer_count: cython.Py_ssize_t = self.producers.count
            consumer_count: cython.Py_ssize_t = self.consumers.count + self.selective_readers.count
        return {
            "size": size,
            "incomplete": incomplete_count,
            "discarded": discarded_count,
            "nbytes": nbytes,
            "producers_waiting": producer_count,
            "consumers_waiting": consumer_count,
        }

    @cython.cfunc
    def get_wait_queues(self) -> tuple:
        return self.producers, self.consumers, self.selective_readers

    def save(self) -> list:
        """Return `(is_complete, key, {column_index: copied value})` for each record."""
        clones: RingBuffer = RingBuffer()
        keys: list = []
        saved_records: list = []
        with cython.critical_section(self.lock):
            self.clone_all_records(clones, keys)
            complete_count: cython.Py_ssize_t = self.size
            self.peek_count += 1
        try:
            for row in range(clones.size):
                values: dict = self.get_columns(
                    clones.get_record(row), len(self.layout.columns), True
                )
                saved_records.append((row < complete_count, keys[row] if keys else None, values))
        finally:
            with cython.critical_section(self.lock):
                self.peek_count -= 1
        return saved_records

    @cython.cfunc
    @cython.exceptval(-1)
    def clone_all_records(self, clones: RingBuffer, keys: list) -> cython.int:
        """Clone the complete records, then the others, and list their keys. Requires the lock."""
        raise NotImplementedError

    @cython.cfunc
    @cython.exceptval(-1)
    def restore_record(self, record: cython.pointer[Record], values: dict) -> cython.int:
        """Write the `{index: value}` components of a saved entry into an empty record."""
        if not values or not values.keys() <= set(self.all_indices):
            raise ValueError(f"an entry has invalid component indices {list(values)}")
        return self.write_components(record, tuple(values), tuple(values.values()))

    @cython.cfunc
    @cython.exceptval(-1)
    def after_close(self) -> cython.int:
        return self.release_unused_memory()

    @cython.cfunc
    @cython.exceptval(check=False)
    def notify(self) -> cython.void:
        if self.selective_readers.count:
            self.notify_selective_readers()
        if self.consumers.count:
            if self.closed:  # The first waiter may be waiting for a key that never completes.
                self.wake_first_ready(self.consumers)
            else:
                self.notify_wait_queue(self.consumers)
        if self.producers.count:
            if self.are_puts_unordered or self.selective_readers.count:
                self.wake_first_ready(self.producers)
            else:
                self.notify_wait_queue(self.producers)

    @cython.cfunc
    @cython.exceptval(check=False)
    def notify_selective_readers(self) -> cython.void:
        self.wake_first_ready(self.selective_readers)

    @cython.cfunc
    @cython.exceptval(check=False)
    def wake_first_ready(self, wait_queue: WaitQueue) -> cython.void:
        """Wake the first ready waiter of each group, whatever its position.

        One waiter for each group is enough, because its attempt calls `notify` again.
        """
        waiter_group: WaiterGroup = wait_queue.waiter_groups
        while waiter_group is not None:
            waiter: Waiter = waiter_group.head
            while waiter is not None and not waiter.is_woken:
                if cython.cast(Call, waiter).get_ready_time() == 0:
                    self.wake(cython.cast(Call, waiter))
                    break
                waiter = waiter.next_waiter
            waiter_group = waiter_group.next

    @cython.cfunc
    def get_column(self, index: cython.Py_ssize_t) -> Column:
        return cython.cast(Column, self.layout.columns[index])

    @cython.cfunc
    @cython.exceptval(check=False)
    def get_sizes(self, record: cython.pointer[Record]) -> cython.pointer[cython.Py_ssize_t]:
        """Return the array of component sizes at the end of `record`."""
        address: cython.p_char = cython.cast(cython.p_char, record) + self.sizes_offset
        return cython.cast(cython.pointer[cython.Py_ssize_t], address)

    @cython.cfunc
    def create_empty_record(self) -> cython.pointer[Record]:
        """Allocate a record with no components. The caller must not hold the lock."""
        record: cython.pointer[Record] = self.layout.new_record()
        record.serial = 0
        sizes: cython.pointer[cython.Py_ssize_t] = self.get_sizes(record)
        for index in range(self.component_count):
            sizes[index] = ABSENT
        return record

    @cython.cfunc
    @cython.exceptval(-1)
    def write_components(
        self, record: cython.pointer[Record], indices: tuple, values: tuple
    ) -> cython.int:
        """Validate `values` and copy them into an empty record, without holding the lock."""
        sizes: cython.pointer[cython.Py_ssize_t] = self.get_sizes(record)
        for position in range(len(indices)):
            index: cython.Py_ssize_t = indices[position]
            if self.device_stager is not None and self.device_stager.is_on_device(index):
                tensor, nbytes = self.device_stager.copy_to_device(index, values[position])
                self.get_column(index).write(record, tensor)
                sizes[index] = nbytes
            else:
                sizes[index] = self.get_column(index).write(record, values[position])
            record.nbytes += sizes[index]
        if record.nbytes > self.memory_limit:
            raise ResourceExhaustedError(
                f"{self.display_name}: a put of {record.nbytes} bytes exceeds "
                f"memory_limit={self.memory_limit}."
            )
        return (
            self.fill_slab_rows(cython.address(record), 1, indices) if self.layout.has_slabs else 0
        )

    @cython.cfunc
    @cython.exceptval(-1)
    def fill_slab_rows(
        self,
        records: cython.pointer[cython.pointer[Record]],
        count: cython.Py_ssize_t,
        indices: tuple,
    ) -> cython.int:
        """Copy each large component to its own block, so that none keeps another's memory alive."""
        with cython.critical_section(self.lock):
            for index in indices:
                column: Column = self.get_column(index)
                for row in range(count if column.storage == SLAB else 0):
                    column.claim_row(records[row], 1, 0)
        return self.layout.fill_rows(records, count)

    @cython.cfunc
    @cython.exceptval(check=False)
    def share_component(
        self,
        index: cython.Py_ssize_t,
        source: cython.pointer[Record],
        target: cython.pointer[Record],
    ) -> cython.void:
        """Add the component `index` of `source` to `target`, without copying any array."""
        column: Column = cython.cast(Column, self.layout.columns[index])
        if column.storage == INLINE:
            memcpy(column.get_cell(target), column.get_cell(source), column.min_bytes)
        else:
            column.get_cell(target)[0] = column.get_cell(source)[0]
            Py_XINCREF(column.get_cell(target).owner)
        self.get_sizes(target)[index] = self.get_sizes(source)[index]
        target.nbytes += self.get_sizes(source)[index]

    @cython.cfunc
    @cython.exceptval(check=False)
    def move_component(
        self,
        index: cython.Py_ssize_t,
        source: cython.pointer[Record],
        target: cython.pointer[Record],
    ) -> cython.void:
        """Move the component `index` from `source` to `target`, without copying any array."""
        column: Column = cython.cast(Column, self.layout.columns[index])
        if column.storage == INLINE:
            memcpy(column.get_cell(target), column.get_cell(source), column.min_bytes)
        else:
            column.get_cell(target)[0] = column.get_cell(source)[0]
            column.get_cell(source).owner = cython.NULL
        nbytes: cython.Py_ssize_t = self.get_sizes(source)[index]
        self.get_sizes(target)[index] = nbytes
        self.get_sizes(source)[index] = ABSENT
        target.nbytes += nbytes
        source.nbytes -= nbytes

    @cython.cfunc
    def get_leaves(
        self, record: cython.pointer[Record], indices: tuple, needs_copy: cython.bint
    ) -> list:
        """Return the components `indices` of a record that the caller owns, without the lock."""
        records: cython.pointer[cython.pointer[Record]] = cython.address(record)
        leaves: list
        if len(indices) == len(self.layout.columns):
            leaves = assemble_result(self.layout.tree, self.layout.columns, records, 1, ELEMENT)
        else:
            leaves = []
            for column_index in indices:
                leaves.append(
                    assemble_result(
                        SINGLE_LEAF_LAYOUT, self.single_columns[column_index], records, 1, ELEMENT
                    )
                )
        for position in range(len(indices) if needs_copy or self.device_stager is not None else 0):
            index: cython.Py_ssize_t = indices[position]
            leaf = leaves[position]
            if self.device_stager is not None and self.device_stager.is_on_device(index):
                leaves[position] = self.device_stager.get_tensor(leaf, needs_copy)
            elif needs_copy and self.get_column(index).storage in (SLAB, BOXED):
                # A structured scalar is a view of its source array.
                is_view: cython.bint = self.get_column(index).dtype.type_num == cnp.NPY_VOID
                leaves[position] = leaf.copy() if is_view or cnp.PyArray_CheckExact(leaf) else leaf
        return leaves

    @cython.cfunc
    def get_values(
        self, record: cython.pointer[Record], indices: tuple, needs_copy: cython.bint
    ) -> object:
        """Return the result of `get_leaves`, as a dict if the components have names."""
        leaves: list = self.get_leaves(record, indices, needs_copy)
        if self.names is None:
            return leaves
        return {self.names[indices[position]]: leaves[position] for position in range(len(leaves))}

    @cython.cfunc
    def get_columns(
        self,
        record: cython.pointer[Record],
        column_count: cython.Py_ssize_t,
        needs_copy: cython.bint,
    ) -> dict:
        """Return {index: value} for those of the first `column_count` columns that are set."""
        indices: list = []
        for index in range(column_count):
            if index >= self.component_count or self.get_sizes(record)[index] != ABSENT:
                indices.append(index)
        return dict(zip(indices, self.get_leaves(record, tuple(indices), needs_copy), strict=True))

    @cython.cfunc
    @cython.exceptval(-1)
    def release_unused_memory(self) -> cython.int:
        """Free the pools if the store is closed and empty. The caller must not hold the lock."""
        return self.layout.retire() if self.closed and self.size == 0 else 0

    @cython.cfunc
    def make_end_error(self, detail: str) -> object:
        """Return the error for a consumer that finds the store closed."""
        if self.failure is None:
            return OutOfRangeError(f"{self.display_name} is closed; {detail}.")
        error = ProducerError(
            f"{self.display_name}: a producer failed with {self.failure!r}; {detail}."
        )
        error.__cause__ = self.failure
        return error


@cython.cclass
class RecordCall(Call):
    """A call that stores or returns one record. A cancelled call leaves the store unchanged."""

    def __dealloc__(self) -> None:
        if self.record != cython.NULL:
            free_record(self.record)

    @cython.cfunc
    @cython.exceptval(-1)
    def bind_store(self, store: StagingStore, wait_queue: WaitQueue) -> cython.int:
        self.resource = self.store = store
        self.wait_queue = wait_queue
        return 0

    @cython.cfunc
    @cython.exceptval(check=False)
    def try_pass_waiters(self) -> cython.bint:
        """Return whether this call may commit ahead of the waiters of an unordered wait queue.

        Only woken waiters, which can finish, have precedence. Passing one charges its budget.
        """
        waiter_group: WaiterGroup = (
            self.wait_queue.waiter_groups
            if self.waiter_group is None and not self.is_expired
            else None
        )
        while waiter_group is not None:
            waiter: Waiter = waiter_group.head
            while waiter is not None and not waiter.is_woken:
                waiter = waiter.next_waiter
            if waiter is not None:
                if waiter.barging_budget <= 0:
                    return False
                waiter.barging_budget -= 1
            waiter_group = waiter_group.next
        return True

    @cython.cfunc
    @cython.exceptval(check=False)
    def start_peek(self, record: cython.pointer[Record], indices: tuple) -> cython.void:
        """Share components of `record`. Until this call ends, calls that remove them get copies."""
        for index in indices:
            self.store.share_component(index, record, self.record)
        self.store.peek_count += 1
        self.is_peeking = self.needs_copy = True

    @cython.cfunc
    @cython.exceptval(-1)
    def undo_removal(self) -> cython.int:
        """Undo the commit that removed `record` from the store. Requires the lock."""
        return 0

    @cython.cfunc
    @cython.exceptval(-1)
    def finish_removal(self) -> cython.int:
        """Make the removal of `record` final, without allocating. Requires the lock."""
        return 0

    @cython.cfunc
    def finish_call(self, result: object) -> object:
        """End the call and return `result`, built first so that no later step allocates."""
        store: StagingStore = self.store
        store.release_unused_memory()
        with cython.critical_section(store.lock):
            store.peek_count -= self.is_peeking
            store.in_flight_count -= self.has_removed
            if self.has_removed:
                self.finish_removal()
        self.has_removed = self.is_peeking = False
        record: cython.pointer[Record] = self.record
        self.record = cython.NULL
        store.layout.recycle(cython.address(record), 1)
        return result

    @cython.ccall
    @cython.exceptval(-1)
    def abandon(self, error: object) -> cython.int:
        with cython.critical_section(self.store.lock):
            self.store.peek_count -= self.is_peeking
            self.store.in_flight_count -= self.has_removed
            if self.has_removed:
                self.undo_removal()
            self.has_removed = self.is_peeking = False
        return Call.abandon(self, error)


@cython.cfunc
@cython.exceptval(-1, check=False)
def _traverse_call(
    call: cython.pointer[PyObject], visit: visitproc, argument: cython.p_void
) -> cython.int:
    """Also visit the objects in the call's record, for the garbage collector."""
    status: cython.int = _traverse_fields(call, visit, argument)
    return status or visit_record(cython.cast(RecordCall, call).record, visit, argument)


_traverse_fields = cython.declare(traverseproc, replace_traverse(RecordCall, _traverse_call))
