"""The store of a `TensorArray`: its slots, and the blocks that equal-shaped elements share.

A call claims its slots, validates and copies without the lock, and releases them. It never blocks
in between, so another call that needs one of those slots polls.
"""

from __future__ import annotations

import time

import cython
from cython.cimports.cpython.list import PyList_GET_ITEM
from cython.cimports.cpython.object import PyObject, traverseproc, visitproc
from cython.cimports.tfqueues._kernels.storage.column import Column
from cython.cimports.tfqueues._kernels.storage.traversal import replace_traverse, visit_value
from cython.cimports.tfqueues._kernels.waiting.resource import BroadcastResource

from tfqueues._specs.component import Component
from tfqueues._utils.arguments import MAX_COUNT
from tfqueues.errors import InvalidArgumentError

CLAIM_POLL_INTERVAL_SECONDS = 20e-6
MAX_INDEX = cython.declare(cython.Py_ssize_t, MAX_COUNT)
# The maximum size of a block, which bounds the memory that one large element keeps alive.
MAX_CHUNK_BYTES = cython.declare(cython.Py_ssize_t, 64 << 20)
# A block of a dynamic array has capacity for at least this many bytes and this many rows.
MIN_DYNAMIC_CHUNK_BYTES = cython.declare(cython.Py_ssize_t, 64 << 10)
MIN_DYNAMIC_CHUNK_ROWS = cython.declare(cython.Py_ssize_t, 32)


@cython.no_gc
@cython.cclass
class TensorArraySlot:
    """The state and value of one index of an array."""


@cython.no_gc
@cython.cclass
class RowChunk:
    """A memory block with one row for each of a range of adjacent slots."""


@cython.no_gc
@cython.cclass
class ElementShapes:
    """The element shapes of a forward array, which are kept after the elements are cleared."""

    def __init__(self, common_shape: object) -> None:
        self.common_shape = common_shape
        self.shapes_by_index = {}


@cython.cclass
class TensorArrayStore(BroadcastResource):
    """The slots of a forward array or of a gradient array."""

    def __init__(
        self,
        component: Component,
        zero: object,
        size: int,
        is_dynamic: bool,
        clear_after_read: bool,
        infer_shape: bool,
    ) -> None:
        BroadcastResource.__init__(self, component.display_name)
        self.column = Column(component, zero, 1, self.lock)
        self.column.retire()  # Each slot is written once, so no block would be reused.
        self.shapes = ElementShapes(component.shape if self.column.has_fixed_shape else None)
        self.shape_prefix = ()
        self.size, self.is_dynamic, self.clear_after_read, self.infer_shape = (
            size,
            is_dynamic,
            clear_after_read,
            infer_shape,
        )
        self.slots, self.gradients, self.chunks = [], {}, {}

    def create_gradient(self, component: Component, shape_prefix: tuple) -> TensorArrayStore:
        """Return an empty gradient array for `register_gradient`. This array does not change."""
        if self.is_gradient:
            raise self.make_error("a gradient array cannot have a gradient array")
        gradient: TensorArrayStore = TensorArrayStore(
            component, self.column.fill_value, 0, False, True, False
        )
        gradient.is_gradient, gradient.shapes, gradient.shape_prefix = (
            True,
            self.shapes,
            shape_prefix,
        )
        return gradient

    def register_gradient(self, source: str, gradient: TensorArrayStore) -> TensorArrayStore:
        """Return the gradient array named `source`, which is `gradient` if there was none."""
        registered_gradient: TensorArrayStore = None
        with cython.critical_section(self.lock):
            if not self.closed:
                gradient.size = self.size
                registered_gradient = self.gradients.setdefault(source, gradient)
                self.is_dynamic = False
                self.notify()
        self.send_wakeups()
        if registered_gradient is None:
            self.check_open()
        return registered_gradient

    @cython.ccall
    @cython.exceptval(-1)
    def close_immediately(self, failure: object) -> cython.int:
        """Close, and free the values after the lock is released. An array records no failure."""
        slots, chunks = [], {}
        with cython.critical_section(self.lock):
            self.closed = True
            self.slots, slots = slots, self.slots
            self.chunks, chunks = chunks, self.chunks
            chunk, self.chunk = self.chunk, None
            self.notify()
        del slots, chunks, chunk
        return self.send_wakeups()

    def reset(self) -> None:
        """Close this array and its gradient arrays."""
        self.close_immediately(None)
        for gradient in list(self.gradients.values()):
            gradient.close_immediately(None)

    def count_blocked_readers(self) -> int:
        return self.consumers.count

    @cython.cfunc
    def make_error(self, problem: str) -> object:
        return InvalidArgumentError(f"{self.display_name}: {problem}.")

    @cython.cfunc
    @cython.exceptval(-1)
    def check_open(self) -> cython.int:
        if self.closed:
            raise InvalidArgumentError(f"{self.display_name} is closed.")
        return 0

    @cython.cfunc
    @cython.exceptval(-1)
    def check_index(self, index: cython.Py_ssize_t, may_be_past_end: cython.bint) -> cython.int:
        self.check_open()
        if index < 0 or (index >= self.size and not may_be_past_end):
            raise self.make_error(f"expected an index in [0, {self.size}), got {index}")
        if index > MAX_INDEX:
            raise self.make_error(f"index must be at most 2**60, got {index}")
        return 0

    @cython.cfunc
    def get_slot(self, index: cython.Py_ssize_t) -> TensorArraySlot:
        """Return the slot at `index`, creating it if necessary.

        The list is reallocated as it grows, so it is read only under the lock.
        """
        new_items: list = None
        while True:
            with cython.critical_section(self.lock):
                if new_items is not None and index >= len(self.slots):
                    self.slots.extend(new_items)
                length: cython.Py_ssize_t = len(self.slots)
                if index < length:
                    slot: TensorArraySlot = cython.cast(TensorArraySlot, self.slots[index])
                    if slot is None:
                        slot = TensorArraySlot.__new__(TensorArraySlot)
                        slot.index = index
                        self.slots[index] = slot
                    return slot
            new_items = [None] * (max(index + 16, 2 * length) - length)

    @cython.cfunc
    @cython.exceptval(-1)
    def claim_slot(self, slot: TensorArraySlot) -> cython.int:
        """Get exclusive access to `slot`, polling while another call has it."""
        while True:
            with cython.critical_section(self.lock):
                if not slot.is_claimed:
                    slot.is_claimed = True
                    return 0
            time.sleep(CLAIM_POLL_INTERVAL_SECONDS)

    @cython.cfunc
    def claim_slots(self, slots: list) -> TensorArraySlot:
        """Claim all `slots` atomically. Return a slot that is listed twice, or None."""
        slot: TensorArraySlot
        repeated_slot: TensorArraySlot = None
        while True:
            with cython.critical_section(self.lock):
                for slot in slots:
                    if slot.is_claimed:
                        break
                else:
                    for slot in slots:
                        if slot.is_claimed:
                            repeated_slot = slot
                        slot.is_claimed = True
                    return repeated_slot
            time.sleep(CLAIM_POLL_INTERVAL_SECONDS)

    @cython.cfunc
    @cython.exceptval(-1)
    def release_slot(self, slot: TensorArraySlot) -> cython.int:
        with cython.critical_section(self.lock):
            slot.is_claimed = False
            if not self.consumers.count:
                return 0
            self.notify()
        return self.send_wakeups()

    @cython.cfunc
    @cython.exceptval(-1)
    def release_slots(self, slots: list) -> cython.int:
        slot: TensorArraySlot
        with cython.critical_section(self.lock):
            for slot in slots:
                slot.is_claimed = False
            self.notify()
        return self.send_wakeups()

    @cython.cfunc
    def get_forward_shape(self, index: cython.Py_ssize_t) -> tuple:
        """Return the shape that slot `index` must have after `shape_prefix`, or None if unknown."""
        if self.shapes.common_shape is not None:
            return self.shapes.common_shape
        return self.shapes.shapes_by_index.get(index)

    @cython.cfunc
    @cython.exceptval(-1)
    def assign_row(
        self, slot: TensorArraySlot, nbytes: cython.Py_ssize_t, size: cython.Py_ssize_t
    ) -> cython.int:
        """Assign a row of `nbytes` to `slot`. If this raises, nothing has changed.

        `size` is the slot count after the write. Only its slots reference a fully assigned block,
        so the block is freed when all of them are cleared.
        """
        with cython.critical_section(self.lock):
            row_count: cython.Py_ssize_t = self.rows_per_chunk
            if row_count == 0:
                requested_rows: cython.Py_ssize_t = size
                if self.is_dynamic:
                    requested_rows = max(
                        requested_rows,
                        MIN_DYNAMIC_CHUNK_ROWS,
                        MIN_DYNAMIC_CHUNK_BYTES // max(nbytes, 1),
                    )
                row_count = max(min(requested_rows, MAX_CHUNK_BYTES // max(nbytes, 1)), 1)
            chunk: RowChunk = self.chunk
            if chunk is None or not 0 <= slot.index - chunk.first_index < row_count:
                first_index: cython.Py_ssize_t = slot.index - slot.index % row_count
                chunk = self.chunks.get(first_index)
                if chunk is None:
                    chunk = RowChunk.__new__(RowChunk)
                    chunk.first_index, chunk.unused_row_count = first_index, row_count
                    if not self.is_dynamic:
                        chunk.unused_row_count = min(chunk.unused_row_count, size - first_index)
                    chunk.block = self.column.slab_pool.take(chunk.unused_row_count * nbytes)
                    self.chunks[first_index] = chunk
                self.chunk = chunk
                self.rows_per_chunk = row_count
            if chunk.unused_row_count == 1 or self.closed:
                self.chunks.pop(chunk.first_index, None)
                self.chunk = None
            slot.block = chunk.block
            slot.row = chunk.block.data + (slot.index - chunk.first_index) * nbytes
            chunk.unused_row_count -= 1
        return 0

    @cython.cfunc
    @cython.exceptval(-1)
    def reset_rows(self, slots: list) -> cython.int:
        """Free the rows of a failed first write, because the next one may have another shape."""
        slot: TensorArraySlot
        for slot in slots:
            slot.block = None
        self.chunks.clear()
        self.chunk = None
        self.rows_per_chunk = 0
        return 0


@cython.cfunc
@cython.exceptval(-1, check=False)
def _traverse_store(
    store: cython.pointer[PyObject], visit: visitproc, argument: cython.p_void
) -> cython.int:
    """Also visit the values of the slots, which the garbage collector does not track."""
    status: cython.int = _traverse_fields(store, visit, argument)
    if (
        cython.cast(TensorArrayStore, store).slots is None
        or cython.cast(TensorArrayStore, store).column is None
        or not cython.cast(TensorArrayStore, store).column.holds_references
    ):
        return status
    for index in range(len(cython.cast(TensorArrayStore, store).slots)):
        slot: cython.pointer[PyObject] = PyList_GET_ITEM(
            cython.cast(TensorArrayStore, store).slots, index
        )
        if status == 0 and cython.cast(object, slot) is not None:
            box = cython.cast(cython.pointer[PyObject], cython.cast(TensorArraySlot, slot).box)
            status = visit_value(box, visit, argument)
    return status


_traverse_fields = cython.declare(traverseproc, replace_traverse(TensorArrayStore, _traverse_store))
