"""The compiled methods of `TensorArray`, and the functions that save and load its slots."""

import cython
import cython.cimports.numpy as cnp
from cython.cimports.libc.math import INFINITY
from cython.cimports.tfqueues._kernels.waiting.resource import ConditionWait, check_store
from cython.cimports.tfqueues.resources.arrays._kernels.slot_access import (
    convert_value,
    get_slot_view,
    read_slot,
    read_slots,
    write_empty_batch,
    write_slot,
    write_slots,
)
from cython.cimports.tfqueues.resources.arrays._kernels.store import (
    TensorArraySlot,
    TensorArrayStore,
)

from tfqueues._specs.shapes import is_shape_compatible
from tfqueues._specs.vectors import as_integers
from tfqueues._utils.arguments import as_count
from tfqueues._utils.callables import NoWaitSentinel
from tfqueues.errors import FailedPreconditionError

cnp.import_array()


@cython.cfunc
def _list_slots(store: TensorArrayStore) -> list:
    """Return the slots that have been created."""
    slots: list = []
    with cython.critical_section(store.lock):
        for slot in store.slots:
            if slot is not None:
                slots.append(slot)
    return slots


@cython.cfunc
@cython.exceptval(-1)
def _is_unused(store: TensorArrayStore) -> cython.bint:
    """Return whether `store` is open and was never read or written. Requires the lock."""
    slot: TensorArraySlot
    for slot in store.slots:
        if slot is not None and (slot.is_claimed or slot.is_written or slot.was_read):
            return False
    return not (store.gradients or store.closed)


def move_slots(source: TensorArrayStore, target: TensorArrayStore) -> None:
    """Move the contents of `source` to `target` atomically. Raise if `target` has been used."""
    slot: TensorArraySlot
    with cython.critical_section(target.lock):
        is_unused: cython.bint = _is_unused(target)
        if is_unused:
            for slot in target.slots:
                if slot is not None:
                    slot.was_read = True  # Rejects a write that is about to claim a replaced slot.
            target.slots, source.slots = source.slots, target.slots
            target.chunks, source.chunks = source.chunks, target.chunks
            target.chunk, source.chunk = source.chunk, target.chunk
            target.gradients, source.gradients = source.gradients, target.gradients
            target.shapes, source.shapes = source.shapes, target.shapes
            target.size, target.stored_count = source.size, source.stored_count
            target.is_dynamic, target.rows_per_chunk = source.is_dynamic, source.rows_per_chunk
            target.notify()
    if not is_unused:
        raise FailedPreconditionError(
            f"{target.display_name} has been used. Load the state into a new array."
        )
    target.send_wakeups()


def get_gradient_stores(store: TensorArrayStore) -> dict:
    """Return the stores of the gradient arrays of `store`, by source name."""
    return store.gradients.copy()


def restore_slot(store: TensorArrayStore, index: cython.Py_ssize_t, value: cnp.ndarray) -> None:
    """Undo the read that has cleared the slot at `index`, and returned `value`."""
    if store.closed or not store.clear_after_read or index >= store.size:
        return
    slot: TensorArraySlot = store.get_slot(index)
    box: cnp.ndarray = cnp.PyArray_NewCopy(value, cnp.NPY_CORDER)
    store.claim_slot(slot)
    with cython.critical_section(store.lock):
        if slot.was_read and slot.is_written:
            slot.box = box
            store.stored_count += 1
        slot.was_read = False
    store.release_slot(slot)


def get_slot_shape(store: TensorArrayStore, index: cython.Py_ssize_t) -> object:
    """Return the shape of the value at `index`, or None if it is unknown."""
    shape: tuple = store.get_forward_shape(index)
    return None if shape is None else store.shape_prefix + shape


def save_slots(store: TensorArrayStore) -> dict:
    """Return copies of the values and shapes of `store`, as plain data."""
    slots: list = _list_slots(store)
    values: dict = {}
    read_indices: list = []
    slot: TensorArraySlot
    store.claim_slots(slots)
    try:
        for slot in slots:
            if slot.was_read:
                read_indices.append(slot.index)
            if slot.is_written and not (slot.was_read and store.clear_after_read):
                values[slot.index] = get_slot_view(store, slot).copy()
        return {
            "size": store.size,
            "dynamic": store.is_dynamic,
            "common": store.shapes.common_shape,
            "shapes": store.shapes.shapes_by_index.copy(),
            "values": values,
            "read": read_indices,
        }
    finally:
        store.release_slots(slots)


def load_slots(store: TensorArrayStore, state: object) -> None:
    """Load `state` into a new, private store. A gradient array uses its forward array's shapes."""
    size: cython.Py_ssize_t = as_count(state["size"], "size")
    if not store.is_gradient:
        if state["common"] is not None:
            store.shapes.common_shape = _convert_shape(store, state["common"])
        for index, shape in state["shapes"].items():
            store.shapes.shapes_by_index[index] = _convert_shape(store, shape)
        store.size = size
    for index, value in state["values"].items():
        store.check_index(index, False)
        write_slot(store, index, convert_value(store, value, False))
    for index in state["read"]:
        store.check_index(index, False)
        store.get_slot(index).was_read = True
    is_dynamic: cython.bint = state["dynamic"]
    store.is_dynamic &= is_dynamic


@cython.cfunc
def _convert_shape(store: TensorArrayStore, sizes: object) -> tuple:
    """Validate a saved element shape, and return it as a tuple."""
    shape: tuple = ()
    for size in sizes:
        shape += (as_count(size, "each dimension"),)
    if len(shape) > 63 or not is_shape_compatible(store.column.component.shape, shape):
        raise ValueError(f"an element has the invalid shape {list(shape)}")
    return shape


NO_WAIT = cython.declare(object, NoWaitSentinel.NO_WAIT)


@cython.final
@cython.cclass
class TensorArrayReadCall(ConditionWait):
    """Waits until the slot at `index` is written, or can no longer be written."""

    store: TensorArrayStore
    index: cython.Py_ssize_t

    @cython.cfunc
    def find_slot(self) -> TensorArraySlot:
        """Return the slot at `index`, or None if it has not been created. Requires the lock."""
        slots: list = self.store.slots
        return cython.cast(TensorArraySlot, slots[self.index]) if self.index < len(slots) else None

    @cython.cfunc
    @cython.exceptval(check=False)
    def get_ready_time(self) -> cython.double:
        store: TensorArrayStore = self.store
        if store.closed or (self.index >= store.size and not store.is_dynamic):
            return 0
        slot: TensorArraySlot = self.find_slot()
        return 0 if slot is not None and (slot.is_written or slot.was_read) else INFINITY

    @cython.cfunc
    def describe_wait_condition(self) -> str:
        return f"for a write to slot {self.index}"

    @cython.ccall
    def result(self) -> object:
        with cython.critical_section(self.store.lock):
            slot: TensorArraySlot = self.find_slot()
        self.store.check_index(self.index, False)
        if not slot.is_written:
            raise self.store.make_error(
                f"slot {self.index} will never be written, because it was read as zeros"
            )
        return read_slot(self.store, self.index)


@cython.cclass
class TensorArrayCore:
    """The compiled methods of `TensorArray`."""

    _store = cython.declare(TensorArrayStore, visibility="readonly")

    def __init__(self, store: TensorArrayStore) -> None:
        if store is None or self._store is not None:
            raise TypeError("The TensorArray can be initialized only once.")
        self._store = store

    def write(self, index: object, value: object) -> object:
        """Store a copy of `value` in a slot. In a gradient array, add `value` to the slot.

        Args:
            index: Index of the slot. A dynamic array grows to include it.
            value: The element.

        Returns:
            This array.

        Raises:
            InvalidArgumentError: `index` is out of range, the slot was already written or read, the
                shape of `value` does not match, or the array is closed.
            TypeError: `value` cannot be converted to the dtype of the array.
        """
        store: TensorArrayStore = _get_store(self)
        write_slot(store, _convert_index(store, index), convert_value(store, value, False))
        return self

    def read(self, index: object, timeout: object = NO_WAIT) -> object:
        """Return the value of a slot, and clear the slot if `clear_after_read` is set.

        Args:
            index: Index of the slot.
            timeout: If omitted, the call does not wait, and an unwritten slot is read as zeros.
                Otherwise, the maximum seconds to wait for a write to the slot. None waits
                indefinitely.

        Returns:
            The element.

        Raises:
            InvalidArgumentError: `index` is out of range, the slot was cleared, zeros have no fully
                known shape, the awaited write has become impossible, or the array is closed.
            DeadlineExceededError: `timeout` expired.
        """
        store: TensorArrayStore = _get_store(self)
        if timeout is NO_WAIT:
            return read_slot(store, _convert_index(store, index))
        call: TensorArrayReadCall = TensorArrayReadCall.__new__(TensorArrayReadCall)
        call.resource = call.store = store
        call.wait_queue = store.consumers
        call.index = _convert_index(store, index)
        return call.run(timeout)

    def stack(self) -> object:
        """Read all slots, and stack them along a new first axis.

        Returns:
            An array with one row for each slot. Unwritten slots are zeros.

        Raises:
            InvalidArgumentError: A slot was cleared, an unwritten slot has no fully known shape,
                the shapes differ, or the array is closed.
            UnimplementedError: The result has no elements, and the element shape is not fully
                known.
        """
        store: TensorArrayStore = _get_store(self)
        return read_slots(store, range(store.size), False)

    def gather(self, indices: object) -> object:
        """Read the slots at `indices`, and stack them along a new first axis.

        Args:
            indices: A 1-d sequence of slot indices. If reads clear slots, they must be distinct.

        Returns:
            An array with one row for each index. Unwritten slots are zeros.

        Raises:
            InvalidArgumentError: A slot was cleared, an unwritten slot has no fully known shape, an
                index is invalid, the shapes differ, or the array is closed.
            UnimplementedError: The result has no elements, and the element shape is not fully
                known.
        """
        store: TensorArrayStore = _get_store(self)
        return read_slots(
            store, as_integers(indices, f"{store.display_name}: indices").tolist(), False
        )

    def concat(self) -> object:
        """Read all slots, and concatenate them along their first axis.

        Returns:
            The concatenated array.

        Raises:
            InvalidArgumentError: A slot was cleared, an unwritten slot has no fully known shape,
                the elements are scalars or differ after their first axis, or the array is closed.
            UnimplementedError: The result has no elements, and the element shape is not fully
                known.
        """
        store: TensorArrayStore = _get_store(self)
        return read_slots(store, range(store.size), True)

    def unstack(self, value: object) -> object:
        """Write row `i` of `value` to slot `i`.

        Args:
            value: An array whose rows are the elements.

        Returns:
            This array.

        Raises:
            InvalidArgumentError: There are too few slots, a slot was already written or read, the
                shape of the rows does not match, or the array is closed.
            TypeError: `value` cannot be converted to the dtype of the array.
        """
        store: TensorArrayStore = _get_store(self)
        rows: cnp.ndarray = convert_value(store, value, True)
        _write_rows(store, list(range(len(rows))), rows)
        return self

    def scatter(self, indices: object, value: object) -> object:
        """Write row `i` of `value` to slot `indices[i]`.

        Args:
            indices: A 1-d sequence of slot indices, which may repeat only in a gradient array.
            value: An array with one row for each index.

        Returns:
            This array.

        Raises:
            InvalidArgumentError: An index is invalid, a slot was already written or read, the shape
                of `value` does not match, or the array is closed.
            TypeError: `value` cannot be converted to the dtype of the array.
        """
        store: TensorArrayStore = _get_store(self)
        slot_indices: list = as_integers(indices, f"{store.display_name}: indices").tolist()
        rows: cnp.ndarray = convert_value(store, value, True)
        if len(rows) != len(slot_indices):
            raise store.make_error(
                f"expected {len(slot_indices)} rows, one for each index, got {len(rows)}"
            )
        _write_rows(store, slot_indices, rows)
        return self

    def _write_pieces(self, pieces: list) -> None:
        store: TensorArrayStore = _get_store(self)
        values: list = []
        for piece in pieces:
            values.append(convert_value(store, piece, False))
        write_slots(store, list(range(len(values))), values)


@cython.cfunc
@cython.exceptval(-1)
def _write_rows(store: TensorArrayStore, indices: list, rows: cnp.ndarray) -> cython.int:
    if not indices:
        return write_empty_batch(store, cython.cast(object, rows).shape[1:])
    values: list = []
    for index in range(len(indices)):
        values.append(rows[index, ...])
    return write_slots(store, indices, values)


@cython.cfunc
@cython.inline
@cython.exceptval(-1)
def _convert_index(store: TensorArrayStore, index: object) -> cython.Py_ssize_t:
    if type(index) is int and 0 <= index < 1 << 29:
        return index
    return as_count(index, f"{store.display_name}: index")


@cython.cfunc
@cython.inline
def _get_store(array: TensorArrayCore) -> TensorArrayStore:
    check_store(array._store, "TensorArray")
    return array._store
