"""`Reservation` and `Slot`, which let a producer write one element directly into a queue."""

import weakref

import cython
import cython.cimports.numpy as cnp
import numpy as np
from cython.cimports.cpython.ref import Py_CLEAR
from cython.cimports.libc.string import memset
from cython.cimports.tfqueues._kernels.storage.column import Column
from cython.cimports.tfqueues._kernels.storage.layout import TreeLayout, free_record
from cython.cimports.tfqueues._kernels.storage.memory import make_view, new_array
from cython.cimports.tfqueues._kernels.storage.structs import (
    BOXED,
    INLINE,
    REFERENCE,
    SLAB,
    Cell,
    Record,
)
from cython.cimports.tfqueues._kernels.waiting.gil import reacquire_gil, release_gil_if_large
from cython.cimports.tfqueues._kernels.waiting.resource import Call, check_process, fork_count
from cython.cimports.tfqueues.resources.queues._kernels.enqueue import ProducerCall
from cython.cimports.tfqueues.resources.queues._kernels.store import QueueStore

from tfqueues.errors import FailedPreconditionError, InvalidArgumentError

cnp.import_array()


@cython.final
@cython.cclass
class Slot:
    """A zero-initialized element, indexed by position or name like the elements of its queue.

    `slot[key]` is the writable array of a component, and `slot[key] = value` validates `value` and
    copies it into that array. `slot[...]` refers to the whole element. A slot is obtained from
    `QueueBase.reserve`, and is valid only inside that `with` block.
    """

    # The user gets the arrays through a slot, so that the target of `as` does not keep them alive
    # after the block.
    _arrays: list
    _columns: tuple
    _tree: TreeLayout
    _fork_count: cython.int

    def __cinit__(self, tree: TreeLayout, columns: tuple, arrays: list) -> None:
        self._tree, self._columns, self._arrays = tree, columns, arrays
        self._fork_count = fork_count

    def __getitem__(self, key: object) -> object:
        return self._get_value(self._find_subtree(key))

    def __setitem__(self, key: object, value: object) -> None:
        self._set_value(self._find_subtree(key), value)

    def __getattr__(self, name: str) -> object:
        return self._get_value(self._find_field(name))

    def __setattr__(self, name: str, value: object) -> None:
        self._set_value(self._find_field(name), value)

    def __len__(self) -> int:
        self._check_process()
        return len(self._tree.children) or 1

    def __iter__(self) -> object:
        self._check_process()
        if issubclass(self._tree.node.container or list, dict):
            return iter(self._tree.keys)
        items: list = []
        for child in self._tree.children or (self._tree,):
            items.append(self._get_value(child))
        return iter(items)

    def __array__(self, dtype: object = None, copy: object = None) -> cnp.ndarray:
        if self._tree.children:
            raise TypeError("This slot has several components; index it.")
        return np.array(self[...], dtype, copy=copy)

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def _check_process(self) -> cython.int:
        if self._fork_count != fork_count:
            raise FailedPreconditionError(
                "The slot was inherited through a fork, and works only in the process that "
                "reserved it."
            )
        return 0

    @cython.cfunc
    def _find_field(self, name: str) -> TreeLayout:
        if name.startswith("_") or name not in self._tree.keys:
            raise AttributeError(f"The slot has no component {name!r}.")
        return self._find_subtree(name)

    @cython.cfunc
    def _find_subtree(self, key: object) -> TreeLayout:
        self._check_process()
        tree: TreeLayout = self._tree
        if key is ... or (isinstance(key, slice) and key == slice(None)):
            return tree
        if key in tree.keys:
            return tree.children[tree.keys.index(key)]
        if isinstance(key, int) and -len(self) <= key < len(self):
            return (tree.children or (tree,))[key % len(self)]
        raise KeyError(f"The slot has the components {list(tree.keys or [0])}, not {key!r}.")

    @cython.cfunc
    def _get_array(self, leaf: TreeLayout) -> cnp.ndarray:
        if leaf.first_index >= len(self._arrays):
            raise FailedPreconditionError("A slot can be used only inside its `with` block.")
        return self._arrays[leaf.first_index]

    @cython.cfunc
    def _get_value(self, tree: TreeLayout) -> object:
        if tree.container is None:
            return self._get_array(tree)
        return Slot(tree, self._columns, self._arrays)

    @cython.cfunc
    def _set_value(self, tree: TreeLayout, value: object) -> object:
        if tree.container is not None:
            items: tuple = tree.get_children(value)
            for index in range(len(items)):
                self._set_value(tree.children[index], items[index])
            return
        column: Column = self._columns[tree.first_index]
        target: cnp.ndarray = self._get_array(tree)
        source: cnp.ndarray = column.as_array(value)
        if not cnp.PyArray_SAMESHAPE(source, target):
            problem = f"reserved the shape {list(np.shape(target))}, got {list(np.shape(source))}"
            raise InvalidArgumentError(column.component.format_error(problem))
        cnp.PyArray_CopyInto(target, source)


@cython.final
@cython.cclass
class ViewOwner:
    """The base object of the views that a producer writes to. It is alive while any view is."""

    array: object
    __weakref__: object


@cython.final
@cython.cclass
class ReserveCall(ProducerCall):
    """Waits for capacity, and returns a zero-initialized array for each component.

    The caller must then call `publish` or `release`.
    """

    shapes: list
    record: cython.pointer[Record]
    is_open: cython.bint
    arrays: list
    # A weak reference to the `ViewOwner` of each component that is written in place, else None.
    view_owners: list

    def __init__(self, store: QueueStore, shapes: list) -> None:
        self.bind_store(store)
        self.shapes = shapes
        column: Column
        for index, column in enumerate(store.layout.columns):
            if column.string_type is not None and store.has_memory_limit:
                problem = "memory_limit needs a string's size in advance; use enqueue, not reserve"
                raise InvalidArgumentError(column.component.format_error(problem))
            if column.string_type is None:
                count: cython.Py_ssize_t = 1
                for size in shapes[index]:
                    count *= size
                self.requested_size += count * column.itemsize
        store.check_element_size(self.requested_size)
        self.record = store.layout.new_record()

    def __del__(self) -> None:
        self.release()

    def __dealloc__(self) -> None:
        if self.record != cython.NULL:
            free_record(self.record)

    @cython.cfunc
    @cython.exceptval(-1)
    def commit(self) -> cython.int:
        store: QueueStore = self.store
        self.is_rejected = store.closed
        if not self.is_rejected:
            store.container.reserve_capacity(1)
            store.claim_rows(self.record, 0)
            store.end_partial_enqueue()
            store.reserved_bytes += self.requested_size
            store.reserved += 1
            store.nbytes += self.requested_size
            self.is_open = True
        return True

    @cython.ccall
    @cython.exceptval(-1)
    def abandon(self, error: object) -> cython.int:
        self.release()
        return Call.abandon(self, error)

    @cython.ccall
    def result(self) -> object:
        ProducerCall.result(self)
        self.arrays, self.view_owners = [], []
        slot_arrays: list = []
        column: Column
        for index, column in enumerate(self.store.layout.columns):
            array: cnp.ndarray = _make_blank_array(column, self.record, self.shapes[index])
            self.arrays.append(array)
            if column.storage == SLAB or (column.storage == BOXED and not column.holds_references):
                view_owner: ViewOwner = ViewOwner.__new__(ViewOwner)
                view_owner.array = array
                self.view_owners.append(weakref.ref(view_owner))
                rank: cython.int = cnp.PyArray_NDIM(array)
                data: cython.p_char = cnp.PyArray_BYTES(array)
                array = make_view(view_owner, data, column.dtype, rank, cnp.PyArray_DIMS(array))
            else:
                self.view_owners.append(None)
            slot_arrays.append(array)
        return slot_arrays

    @cython.cfunc
    def drop_oldest(self) -> object:
        """Drop elements until the reservation fits. Building the slot, which can fail, is first."""
        store: QueueStore = self.store
        with cython.critical_section(store.lock):
            if self.is_open and not store.closed:
                store.allocate_slots(1)
                store.reserved -= 1
                store.nbytes -= self.requested_size
                store.drop_until_fits(self.requested_size)
                store.reserved += 1
                store.nbytes += self.requested_size
                store.notify()
        store.send_wakeups()

    def publish(self) -> None:
        """Store the element. A component that a live view could still modify is copied first."""
        store: QueueStore = self.store
        record: cython.pointer[Record] = self.record
        if not self.is_open or self.arrays is None:
            raise RuntimeError("The reservation is not open.")
        column: Column
        for index, column in enumerate(store.layout.columns):
            array = self.arrays[index]
            if self.view_owners[index] is None or self.view_owners[index]() is not None:
                if column.storage == SLAB:
                    Py_CLEAR(column.get_cell(record).owner)
                record.nbytes += column.write(
                    record, array[()] if column.storage == REFERENCE else array
                )
            else:
                if column.storage == BOXED:
                    column.adopt(record, array)
                record.nbytes += array.nbytes
        if store.layout.has_slabs:
            with cython.critical_section(store.lock):
                store.claim_rows(record, -1)
            store.layout.fill_rows(cython.address(record), 1)
        with cython.critical_section(store.lock):
            if not store.closed:
                store.publish(record)
                store.reserved_bytes -= self.requested_size
                store.nbytes += record.nbytes - self.requested_size
                self.record = cython.NULL
                self.is_open = False
                store.notify()
        self.arrays = None
        if self.is_open:
            raise store.make_closed_error()
        store.send_wakeups()

    @cython.cfunc
    def release(self) -> object:
        """Free the reserved capacity, unless the element was published."""
        store: QueueStore = self.store
        if not self.is_open:
            return
        # A slab row that a live view can still modify must not be reused.
        is_unreferenced: cython.bint = True
        if self.view_owners is not None:
            for reference in self.view_owners:
                is_unreferenced &= reference is None or reference() is None
        column: Column
        with cython.critical_section(store.lock):
            self.is_open = False
            store.reserved -= 1
            store.reserved_bytes -= self.requested_size
            store.nbytes -= self.requested_size
            if is_unreferenced:
                for column in store.layout.slab_columns:
                    column.return_row(self.record)
            store.notify()
        self.arrays = None
        store.send_wakeups()


@cython.final
@cython.cclass
class Reservation:
    """The context manager that `QueueBase.reserve` returns.

    Entering it waits for capacity and returns a `Slot`. Leaving it publishes the element, unless
    the block raised. It can be entered only once.
    """

    # The class is compiled because Ctrl-C can interrupt the call of a Python `__exit__`, which
    # would skip the release.
    call: ReserveCall
    make_slot: object
    timeout = cython.declare(object, visibility="readonly")
    slot_arrays: list

    def __cinit__(
        self, store: QueueStore, shapes: list, make_slot: object, timeout: object
    ) -> None:
        self.call = ReserveCall(store, shapes)
        self.make_slot = make_slot
        self.timeout = timeout

    def start(self, timeout: object) -> object:
        """Wait for capacity. The async and remote interfaces call this instead of `__enter__`.

        Args:
            timeout: Seconds to wait. None waits indefinitely, and 0 does not wait.

        Returns:
            The writable arrays, to be passed to `create_slot`.

        Raises:
            FailedPreconditionError: The reservation was already entered.
            CancelledError: The queue is closed.
            DeadlineExceededError: `timeout` expired.
        """
        check_process(self.call.store)
        if self.slot_arrays is not None:
            raise FailedPreconditionError("A reservation is entered once; call reserve() again.")
        self.slot_arrays = []
        return self.call.run(timeout)

    def create_slot(self, arrays: list) -> object:
        """Finish entering the reservation, after `start`.

        Args:
            arrays: The result of `start`.

        Returns:
            The `Slot` that refers to `arrays`.
        """
        check_process(self.call.store)
        self.slot_arrays = arrays
        layout = self.call.store.layout
        try:
            slot = self.make_slot(layout.tree, layout.columns, arrays)
            if self.call.store.drops_oldest:
                self.call.drop_oldest()
            return slot
        except BaseException:
            self.call.release()
            raise

    def __enter__(self) -> object:
        return self.create_slot(self.start(self.timeout))

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        try:
            self.slot_arrays.clear()
            if error is None:
                check_process(self.call.store)
                self.call.publish()
        finally:
            self.call.release()


@cython.cfunc
def _make_blank_array(column: Column, record: cython.pointer[Record], shape: tuple) -> cnp.ndarray:
    if column.storage == BOXED or column.storage == REFERENCE:
        return column.component.make_default_array(shape)
    if column.storage == INLINE:
        array: cnp.ndarray = new_array(column.dtype, column.rank, column.dims)
        memset(cnp.PyArray_DATA(array), 0, column.min_bytes)
        return array
    cell: cython.pointer[Cell] = column.get_cell(record)
    thread_state: cython.p_void = release_gil_if_large(column.min_bytes)
    memset(cell.row, 0, column.min_bytes)
    reacquire_gil(thread_state)
    owner = cython.cast(object, cell.owner)
    return make_view(owner, cell.row, column.dtype, column.rank, column.dims)
