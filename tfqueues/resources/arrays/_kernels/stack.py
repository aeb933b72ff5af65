"""The store and compiled methods of `Stack`. No method waits."""

import cython
import cython.cimports.numpy as cnp
from cython.cimports.tfqueues._kernels.storage.column import Column
from cython.cimports.tfqueues._kernels.storage.containers import RingBuffer
from cython.cimports.tfqueues._kernels.storage.gather import read_component
from cython.cimports.tfqueues._kernels.storage.layout import Layout, free_record
from cython.cimports.tfqueues._kernels.storage.memory import (
    MemoryBlock,
    copy_array,
    make_view,
    new_array,
)
from cython.cimports.tfqueues._kernels.storage.structs import Record
from cython.cimports.tfqueues._kernels.waiting.resource import Resource, check_store
from cython.cimports.tfqueues.resources.queues._kernels.ordering import insert_by_serial
from cython.cimports.tfqueues.resources.queues._kernels.packing import (
    clone_records,
    pack_records,
    unpack_records,
)

from tfqueues._specs.element import ElementSpec
from tfqueues._specs.padding import make_padding
from tfqueues.errors import InvalidArgumentError

cnp.import_array()

# From this size, the system allocator returns unmapped pages, so a pooled block is faster.
MIN_POOLED_BYTES = cython.declare(cython.Py_ssize_t, 128 << 10)


@cython.final
@cython.cclass
class StackStore(Resource):
    """The elements of a `Stack`."""

    layout: Layout
    column: Column
    ring: RingBuffer  # The head of the ring is the top of the stack.
    max_size: cython.Py_ssize_t
    pending_save_count: cython.Py_ssize_t  # `save` calls that are copying from the stored arrays.

    def __init__(self, spec: ElementSpec, max_size: int) -> None:
        Resource.__init__(self, spec.display_name)
        self.layout = Layout(spec, make_padding(spec), self.lock)
        self.column = self.layout.columns[0]
        self.ring = RingBuffer()
        self.max_size = max_size

    def save(self) -> list:
        """Return packed copies of the elements, from the top of the stack down."""
        clones: RingBuffer = RingBuffer()
        with cython.critical_section(self.lock):
            clone_records(self.layout, self.ring, clones)
            self.pending_save_count += 1
        try:
            return pack_records(self.layout, clones)
        finally:
            with cython.critical_section(self.lock):
                self.pending_save_count -= 1

    def requeue(self, value: object, serial: cython.longlong) -> None:
        """Return a popped element to the top, below those with a lower negative `serial`."""
        staged: RingBuffer = RingBuffer()
        staged.reserve_capacity(1)
        staged.push(self.layout.new_record())
        self.write_value(staged.get_record(0), value)
        with cython.critical_section(self.lock):
            if not self.closed:
                self.ring.reserve_capacity(1)
                insert_by_serial(self.ring, staged.pop(), serial)

    def load(self, spec: ElementSpec, packed_elements: object) -> None:
        ring: RingBuffer = unpack_records(spec, packed_elements)
        with cython.critical_section(self.lock):
            self.ring, ring = ring, self.ring

    @cython.ccall
    @cython.exceptval(-1)
    def close_immediately(self, failure: object) -> cython.int:
        """Close, and free the elements after the lock is released. A stack records no failure."""
        ring: RingBuffer = RingBuffer()
        with cython.critical_section(self.lock):
            self.closed = True
            self.ring, ring = ring, self.ring
        return self.layout.retire()

    @cython.cfunc
    @cython.exceptval(-1)
    def write_value(self, record: cython.pointer[Record], value: object) -> cython.int:
        """Validate `value` and copy it into `record`, without holding the lock."""
        column: Column = self.column
        if column.holds_references:
            column.write(record, value)
            return 0
        array: cnp.ndarray = column.as_array(value)
        nbytes: cython.Py_ssize_t = cnp.PyArray_NBYTES(array)
        if nbytes > column.max_bytes:
            column.write(record, array)  # Raises the error for an oversized value.
        rank: cython.int = cnp.PyArray_NDIM(array)
        copy: cnp.ndarray
        if nbytes < MIN_POOLED_BYTES:
            copy = new_array(column.dtype, rank, cnp.PyArray_DIMS(array))
        else:
            with cython.critical_section(self.lock):
                block: MemoryBlock = column.batch_pool.take(nbytes)
            copy = make_view(block, block.data, column.dtype, rank, cnp.PyArray_DIMS(array))
        copy_array(cnp.PyArray_BYTES(copy), array, column.dtype)
        column.adopt(record, copy)
        return 0

    @cython.cfunc
    def make_error(self, problem: str) -> object:
        return InvalidArgumentError(
            f"{self.display_name} is {'closed' if self.closed else problem}."
        )


@cython.cclass
class StackCore:
    """The compiled methods of `Stack`."""

    _store = cython.declare(StackStore, visibility="readonly")

    def __init__(self, store: StackStore) -> None:
        if store is None or self._store is not None:
            raise TypeError("The stack can be initialized only once.")
        self._store = store

    def push(self, elem: object) -> object:
        """Store a copy of `elem` on top of the stack.

        Args:
            elem: An array-like value of any shape.

        Returns:
            `elem` itself, as in TensorFlow.

        Raises:
            InvalidArgumentError: The stack is full or closed.
            TypeError: `elem` cannot be converted to the dtype of the stack.
        """
        store: StackStore = _get_store(self)
        record: cython.pointer[Record] = store.layout.new_record()
        is_stored: cython.bint = False
        try:
            store.write_value(record, elem)
            with cython.critical_section(store.lock):
                if not store.closed and store.ring.size < store.max_size:
                    store.ring.reserve_capacity(1)
                    record.serial = 0
                    store.ring.unpop(record)
                    is_stored = True
        finally:
            if not is_stored:
                free_record(record)
        if not is_stored:
            raise store.make_error(f"full (max_size={store.max_size})")
        return elem

    def pop(self) -> object:
        """Remove the element on top of the stack.

        Returns:
            The element.

        Raises:
            InvalidArgumentError: The stack is empty or closed.
        """
        store: StackStore = _get_store(self)
        record: cython.pointer[Record] = cython.NULL
        with cython.critical_section(store.lock):
            ring: RingBuffer = store.ring
            if ring.size:
                ring.trim()
                record = ring.pop()
                ring.in_flight += 1
        if record == cython.NULL:
            raise store.make_error("empty")
        succeeded: cython.bint = False
        try:
            if store.pending_save_count:
                store.layout.unshare(record)
            element = read_component(store.column, record)
            succeeded = True
        finally:
            with cython.critical_section(store.lock):
                ring.in_flight -= 1
                if not succeeded:
                    ring.unpop(record)
        store.layout.recycle(cython.address(record), 1)
        return element

    def size(self) -> int:
        """Count the stored elements.

        Returns:
            The number of elements, as `len` does.
        """
        return _get_store(self).ring.size

    def __len__(self) -> int:
        return _get_store(self).ring.size

    def __bool__(self) -> bool:
        return True


@cython.cfunc
@cython.inline
def _get_store(stack: StackCore) -> StackStore:
    check_store(stack._store, "stack")
    return stack._store
