"""Reads and writes of the slots of a `TensorArray`.

A write does every check and allocation before its first change. A read marks its slots as read only
after its result is complete.
"""

import cython
import cython.cimports.numpy as cnp
import numpy as np
from cython.cimports.libc.string import memcpy
from cython.cimports.tfqueues._kernels.storage.memory import (
    copy_array,
    is_plain_copy,
    make_view,
    new_array,
)
from cython.cimports.tfqueues._kernels.waiting.gil import reacquire_gil, release_gil_if_large
from cython.cimports.tfqueues.resources.arrays._kernels.store import (
    TensorArraySlot,
    TensorArrayStore,
)

from tfqueues._kernels.storage.gather import object_validator
from tfqueues._specs.dtypes import DTypeFamily
from tfqueues._utils.float_errors import create_quiet_context
from tfqueues.errors import InvalidArgumentError, UnimplementedError

cnp.import_array()

# A smaller result is copied, so that it does not keep an entire block alive.
MIN_VIEW_BYTES = cython.declare(cython.Py_ssize_t, 16 << 10)
ADDABLE_FAMILIES = (DTypeFamily.INTEGER, DTypeFamily.FLOAT, DTypeFamily.COMPLEX)


@cython.cfunc
def read_slot(store: TensorArrayStore, index: cython.Py_ssize_t) -> object:
    """Read the slot at `index`."""
    slot: TensorArraySlot = _get_slot_to_read(store, index)
    store.claim_slot(slot)
    try:
        _check_not_cleared(store, slot)
        array: cnp.ndarray
        if not slot.is_written:
            array = _make_zeros(store, slot)
        elif slot.box is None:
            array = _read_rows(store, slot, -1, store.clear_after_read)
        else:
            array = (
                slot.box
                if store.clear_after_read
                else cnp.PyArray_NewCopy(slot.box, cnp.NPY_CORDER)
            )
        result = array if cnp.PyArray_NDIM(array) else array[()]
        _check_objects(store, result)
        _mark_read(store, slot)
    finally:
        store.release_slot(slot)
    return result


@cython.cfunc
def read_slots(store: TensorArrayStore, indices: object, concatenate: cython.bint) -> object:
    """Read the slots at `indices`, and stack them, or concatenate them if `concatenate`."""
    store.check_open()
    slots: list = []
    for index in indices:
        slots.append(_get_slot_to_read(store, index))
    if not slots:
        return _make_empty_result(store, concatenate)
    slot: TensorArraySlot
    repeated_slot: TensorArraySlot = store.claim_slots(slots)
    try:
        if repeated_slot is not None and store.clear_after_read:
            raise store.make_error(
                f"slot {repeated_slot.index} would be read twice, but the first read clears it"
            )
        for slot in slots:
            _check_not_cleared(store, slot)
        result: cnp.ndarray
        if _are_adjacent(slots):
            result = _read_rows(store, slots[0], len(slots), store.clear_after_read)
            if concatenate:
                _check_not_scalar(store, cnp.PyArray_NDIM(result) - 1)
                count, row_count, *trailing_dims = cython.cast(object, result).shape
                result = result.reshape(count * row_count, *trailing_dims)
        else:
            values: list = []
            for slot in slots:
                values.append(get_slot_view(store, slot))
            result = _join_values(store, values, concatenate)
        _check_objects(store, result)
        for slot in slots:
            _mark_read(store, slot)
    finally:
        store.release_slots(slots)
    return result


@cython.cfunc
@cython.inline
@cython.exceptval(-1)
def _check_objects(store: TensorArrayStore, result: object) -> cython.int:
    """Apply the `object_validator` hook, if one is set, to a result that holds Python objects."""
    if store.column.holds_references and store.column.string_type is None:
        object_validator.get(id)(result)
    return 0


@cython.cfunc
def _get_slot_to_read(store: TensorArrayStore, index: cython.Py_ssize_t) -> TensorArraySlot:
    """Return the slot at `index`. A gradient array reads zeros past its end."""
    store.check_index(index, store.is_gradient and store.shapes.common_shape is not None)
    if index < store.size:
        return store.get_slot(index)
    temporary_slot: TensorArraySlot = TensorArraySlot.__new__(TensorArraySlot)
    temporary_slot.index = index
    return temporary_slot


@cython.cfunc
@cython.inline
@cython.exceptval(-1)
def _check_not_cleared(store: TensorArrayStore, slot: TensorArraySlot) -> cython.int:
    if slot.was_read and store.clear_after_read:
        hint = "" if store.is_gradient else "; pass clear_after_read=False to keep it"
        raise store.make_error(f"slot {slot.index} was cleared by an earlier read{hint}")
    return 0


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _mark_read(store: TensorArrayStore, slot: TensorArraySlot) -> cython.void:
    with cython.critical_section(store.lock):
        slot.was_read = True
        store.stored_count -= store.clear_after_read and slot.is_written
    if store.clear_after_read:
        slot.block = None
        slot.box = None


@cython.cfunc
def _make_zeros(store: TensorArrayStore, slot: TensorArraySlot) -> cnp.ndarray:
    shape: tuple = store.get_forward_shape(slot.index)
    if shape is None:
        raise store.make_error(
            f"slot {slot.index} is unwritten, and reading zeros requires "
            "a fully known element_shape"
        )
    zeros: cnp.ndarray = np.zeros(store.shape_prefix + shape, store.column.dtype)
    if store.column.holds_references:
        zeros[...] = store.column.fill_value
    return zeros


@cython.cfunc
def _read_rows(
    store: TensorArrayStore, slot: TensorArraySlot, count: cython.Py_ssize_t, may_share: cython.bint
) -> cnp.ndarray:
    """Return `count` rows starting at `slot`, or for -1 its own row without a leading axis."""
    dims = cython.declare(cnp.npy_intp[65])
    rank: cython.int = _fill_dims(store, count, dims)
    nbytes: cython.Py_ssize_t = store.column.itemsize
    for axis in range(rank):
        nbytes *= dims[axis]
    if may_share and nbytes >= MIN_VIEW_BYTES:
        return make_view(slot.block, slot.row, store.column.dtype, rank, dims)
    copy: cnp.ndarray = new_array(store.column.dtype, rank, dims)
    target: cython.p_char = cnp.PyArray_BYTES(copy)
    thread_state: cython.p_void = release_gil_if_large(nbytes)
    memcpy(target, slot.row, nbytes)
    reacquire_gil(thread_state)
    return copy


@cython.cfunc
@cython.inline
@cython.exceptval(-1)
def _fill_dims(
    store: TensorArrayStore, count: cython.Py_ssize_t, dims: cython.pointer[cnp.npy_intp]
) -> cython.int:
    """Write the shape of the result of `_read_rows` to `dims`, and return its rank."""
    dims[0] = count
    rank: cython.int = count >= 0
    for size in store.shape_prefix:
        dims[rank] = size
        rank += 1
    for size in store.shapes.common_shape:
        dims[rank] = size
        rank += 1
    return rank


@cython.cfunc
@cython.exceptval(-1)
def _are_adjacent(slots: list) -> cython.bint:
    """Return whether the values of `slots` are consecutive rows of one block."""
    first_slot: TensorArraySlot = slots[0]
    for position in range(len(slots)):
        slot: TensorArraySlot = slots[position]
        if not (
            slot.is_written
            and slot.box is None
            and slot.block is first_slot.block
            and slot.index == first_slot.index + position
        ):
            return False
    return True


@cython.cfunc
def get_slot_view(store: TensorArrayStore, slot: TensorArraySlot) -> cnp.ndarray:
    """Return the value of `slot` without copying it, or zeros if the slot is unwritten."""
    if not slot.is_written:
        return _make_zeros(store, slot)
    if slot.box is not None:
        return slot.box
    dims = cython.declare(cnp.npy_intp[65])
    rank: cython.int = _fill_dims(store, -1, dims)
    return make_view(slot.block, slot.row, store.column.dtype, rank, dims)


@cython.cfunc
def _join_values(store: TensorArrayStore, values: list, concatenate: cython.bint) -> cnp.ndarray:
    first_shape = values[0].shape
    for value in values:
        shape = value.shape
        if concatenate:
            _check_not_scalar(store, len(shape))
        if shape != first_shape and not (concatenate and shape[1:] == first_shape[1:]):
            raise store.make_error(
                f"the shapes {list(first_shape)} and {list(shape)} cannot be "
                f"{'concatenated' if concatenate else 'stacked'}; nothing was read"
            )
    if not concatenate:
        for position in range(len(values)):
            values[position] = values[position][None]
    return cnp.PyArray_Concatenate(values, 0)


@cython.cfunc
@cython.exceptval(-1)
def _check_not_scalar(store: TensorArrayStore, rank: cython.Py_ssize_t) -> cython.int:
    if rank == 0:
        raise store.make_error("scalars cannot be concatenated; use stack()")
    return 0


@cython.cfunc
def _make_empty_result(store: TensorArrayStore, concatenate: cython.bint) -> cnp.ndarray:
    shape = store.column.component.shape
    if store.shapes.common_shape is not None:
        shape = store.shape_prefix + store.shapes.common_shape
    if concatenate and shape is not None:
        _check_not_scalar(store, len(shape))
        shape = shape[1:]
    if shape is None or None in shape:
        raise UnimplementedError(
            f"{store.display_name}: a result with no elements requires a fully known element_shape."
        )
    return np.empty((0, *shape), store.column.dtype)


@cython.cfunc
def convert_value(store: TensorArrayStore, value: object, as_rows: cython.bint) -> cnp.ndarray:
    """Convert `value` to one element, or to a batch of elements if `as_rows`."""
    try:
        return store.column.as_rows(value) if as_rows else store.column.as_array(value)
    except TypeError as error:
        # TensorFlow's arrays, unlike its queues, reject Python floats for an integer dtype in the
        # kernel, which raises InvalidArgumentError.
        if (
            store.column.component.family is DTypeFamily.INTEGER
            and isinstance(value, (float, list, tuple))
            and np.asarray(value).dtype.kind == "f"
        ):
            raise InvalidArgumentError(str(error)) from None
        raise


@cython.cfunc
@cython.exceptval(-1)
def write_slot(store: TensorArrayStore, index: cython.Py_ssize_t, value: cnp.ndarray) -> cython.int:
    """Write `value` to the slot at `index`, or add it to the slot of a gradient array."""
    store.check_index(index, store.is_dynamic)
    slot: TensorArraySlot = store.get_slot(index)
    store.claim_slot(slot)
    try:
        is_boxed: cython.bint = _uses_boxes(store)
        _check_write(store, slot, value)
        if slot.is_written:
            _add_into(get_slot_view(store, slot), value)
        else:
            if _needs_copy(store, value, is_boxed):
                value = cnp.PyArray_NewCopy(value, cnp.NPY_CORDER)
            _reserve_slots(store, index, slot, None, value, None, is_boxed)
            _store_value(store, slot, value, is_boxed)
    finally:
        store.release_slot(slot)
    return 0


@cython.cfunc
@cython.exceptval(-1)
def write_slots(store: TensorArrayStore, indices: list, values: list) -> cython.int:
    """Write all values or none. The items of `values` are replaced with copies where needed."""
    store.check_open()
    if not indices:
        return 0
    for index in indices:
        store.check_index(index, store.is_dynamic)
    if store.infer_shape:
        for value in values:
            if not cnp.PyArray_SAMESHAPE(value, values[0]):
                raise store.make_error(
                    f"the shapes {list(values[0].shape)} and {list(value.shape)} differ, "
                    "which requires infer_shape=False"
                )
    is_addable: cython.bint = (
        store.is_gradient and store.column.component.family in ADDABLE_FAMILIES
    )
    slots: list = []
    for index in indices:
        slots.append(store.get_slot(index))
    repeated_slot: TensorArraySlot = store.claim_slots(slots)
    try:
        if repeated_slot is not None and not is_addable:
            raise store.make_error(f"slot {repeated_slot.index} would be written twice")
        is_boxed: cython.bint = _uses_boxes(store)
        for position in range(len(slots)):
            array: cnp.ndarray = values[position]
            _check_write(store, slots[position], array)
            if _needs_copy(store, array, is_boxed):
                values[position] = cnp.PyArray_NewCopy(array, cnp.NPY_CORDER)
        if is_addable:
            _replace_with_sums(store, slots, values, repeated_slot is not None)
        _reserve_slots(store, max(indices), slots[0], slots, values[0], values, is_boxed)
        for position in range(len(slots)):
            _store_value(store, slots[position], values[position], is_boxed)
    finally:
        store.release_slots(slots)
    return 0


@cython.cfunc
@cython.exceptval(-1)
def write_empty_batch(store: TensorArrayStore, shape: tuple) -> cython.int:
    """Infer or check the element shape, as a write of one or more rows of `shape` would."""
    store.check_open()
    with cython.critical_section(store.lock):
        common_shape: tuple = store.shapes.common_shape
        if common_shape is None and store.infer_shape:
            store.shapes.common_shape = shape
    if common_shape is not None and shape != store.shape_prefix + common_shape:
        raise store.make_error(
            f"expected rows of the shape {list(store.shape_prefix + common_shape)}, "
            f"got {list(shape)}"
        )
    return 0


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _needs_copy(store: TensorArrayStore, value: cnp.ndarray, is_boxed: cython.bint) -> cython.bint:
    """Return whether `value` is copied in advance, so that `_store_value` does not allocate."""
    return is_boxed or not is_plain_copy(value, store.column.dtype)


@cython.cfunc
@cython.exceptval(-1)
def _add_into(total: cnp.ndarray, value: cnp.ndarray) -> cython.int:
    # NumPy would report an overflow only after it has changed `total`.
    create_quiet_context().run(np.add, total, value, total)
    return 0


@cython.cfunc
@cython.exceptval(-1)
def _replace_with_sums(
    store: TensorArrayStore, slots: list, values: list, has_repeats: cython.bint
) -> cython.int:
    """Replace each item of `values` with the value of its slot after all additions."""
    totals: dict = {}
    for position in range(len(slots)):
        slot: TensorArraySlot = slots[position]
        if slot.is_written or has_repeats:
            total: cnp.ndarray = totals.get(slot)
            is_first_term: cython.bint = total is None and not slot.is_written
            if total is None:
                first_term = values[position] if is_first_term else get_slot_view(store, slot)
                total = totals[slot] = cnp.PyArray_NewCopy(first_term, cnp.NPY_CORDER)
            if not is_first_term:
                _add_into(total, values[position])
            values[position] = total
    return 0


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _uses_boxes(store: TensorArrayStore) -> cython.bint:
    """Return whether a new value is stored in its own array, instead of a row of a block."""
    return store.column.holds_references or (
        store.shapes.common_shape is None and not store.infer_shape
    )


@cython.cfunc
@cython.exceptval(-1)
def _check_write(store: TensorArrayStore, slot: TensorArraySlot, value: cnp.ndarray) -> cython.int:
    if slot.was_read:
        raise store.make_error(f"slot {slot.index} cannot be written, because it has been read")
    if slot.is_written:
        if not store.is_gradient:
            raise store.make_error(f"slot {slot.index} has already been written")
        if store.column.component.family not in ADDABLE_FAMILIES:
            raise store.make_error(
                f"slot {slot.index} is already written, and {value.dtype} cannot be added"
            )
        if slot.box is not None and not cnp.PyArray_SAMESHAPE(slot.box, value):
            raise _make_shape_error(store, slot.index, cython.cast(object, slot.box).shape, value)
    shape: tuple = store.get_forward_shape(slot.index)
    if shape is not None and not _has_shape(value, store.shape_prefix, shape):
        raise _make_shape_error(store, slot.index, store.shape_prefix + shape, value)
    return 0


@cython.cfunc
@cython.exceptval(-1)
def _reserve_slots(
    store: TensorArrayStore,
    last_index: cython.Py_ssize_t,
    slot: TensorArraySlot,
    slots: list | None,
    value: cnp.ndarray,
    values: list | None,
    is_boxed: cython.bint,
) -> cython.int:
    """Set the array's size and element shape, which another thread may have changed meanwhile.

    `slot` and `value` are the first of `slots` and `values`, which are None for a single write.
    If this raises, nothing has changed.
    """
    shape: tuple = None
    if store.shapes.common_shape is None and not store.is_gradient:
        if slots is None:
            slots, values = [slot], [value]
        if not store.infer_shape:
            return _reserve_slots_with_shapes(store, last_index, slots, values)
        shape = cython.cast(object, value).shape
    with cython.critical_section(store.lock):
        common_shape: tuple = store.shapes.common_shape
        if _is_writable(store, last_index) and (
            common_shape is None or _has_shape(value, store.shape_prefix, common_shape)
        ):
            size: cython.Py_ssize_t = max(store.size, last_index + 1)
            if not is_boxed and slots is not None:
                _assign_rows(store, slots, cnp.PyArray_NBYTES(value), size)
            elif not is_boxed and slot.block is None:
                store.assign_row(slot, cnp.PyArray_NBYTES(value), size)
            if common_shape is None:
                store.shapes.common_shape = shape
            store.size = size
            return 0
    store.check_index(last_index, store.is_dynamic)
    raise _make_shape_error(store, last_index, store.shape_prefix + common_shape, value)


@cython.cfunc
@cython.exceptval(-1)
def _reserve_slots_with_shapes(
    store: TensorArrayStore, last_index: cython.Py_ssize_t, slots: list, values: list
) -> cython.int:
    """Do what `_reserve_slots` does, for an array that records a shape for each slot."""
    indices: list = []
    slot: TensorArraySlot
    for slot in slots:
        indices.append(slot.index)
    shapes: dict = store.shapes.shapes_by_index
    is_reserved: cython.bint = False
    try:
        for position in range(len(indices)):
            shapes[indices[position]] = values[position].shape
        with cython.critical_section(store.lock):
            is_reserved = _is_writable(store, last_index)
            if is_reserved:
                store.size = max(store.size, last_index + 1)
    finally:
        if not is_reserved:
            for index in indices:
                shapes.pop(index, None)
    return 0 if is_reserved else store.check_index(last_index, store.is_dynamic)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _is_writable(store: TensorArrayStore, index: cython.Py_ssize_t) -> cython.bint:
    return not store.closed and (store.is_dynamic or index < store.size)


@cython.cfunc
@cython.exceptval(-1)
def _assign_rows(
    store: TensorArrayStore, slots: list, nbytes: cython.Py_ssize_t, size: cython.Py_ssize_t
) -> cython.int:
    """Assign a row to each unwritten slot that has none. Requires the lock."""
    succeeded: cython.bint = False
    slot: TensorArraySlot
    try:
        for slot in slots:
            if not slot.is_written and slot.block is None:
                store.assign_row(slot, nbytes, size)
        succeeded = True
    finally:
        if not succeeded and store.shapes.common_shape is None:
            store.reset_rows(slots)
    return 0


@cython.cfunc
@cython.exceptval(-1)
def _store_value(
    store: TensorArrayStore, slot: TensorArraySlot, value: cnp.ndarray, is_boxed: cython.bint
) -> cython.int:
    """Set `slot` to `value` without allocating. If `is_boxed`, the slot references `value`."""
    if is_boxed and not slot.is_written:
        slot.box = value
        slot.row = cnp.PyArray_BYTES(value)
    elif value is not slot.box:
        copy_array(slot.row, value, store.column.dtype)
    with cython.critical_section(store.lock):
        store.stored_count += not slot.is_written
        slot.is_written = True
    return 0


@cython.cfunc
@cython.inline
@cython.exceptval(-1)
def _has_shape(value: cnp.ndarray, shape_prefix: tuple, shape: tuple) -> cython.bint:
    prefix_rank: cython.Py_ssize_t = len(shape_prefix)
    if cnp.PyArray_NDIM(value) != prefix_rank + len(shape):
        return False
    for axis in range(prefix_rank + len(shape)):
        size: cython.Py_ssize_t = (
            shape_prefix[axis] if axis < prefix_rank else shape[axis - prefix_rank]
        )
        if cnp.PyArray_DIM(value, axis) != size:
            return False
    return True


@cython.cfunc
def _make_shape_error(
    store: TensorArrayStore, index: cython.Py_ssize_t, shape: tuple, value: object
) -> object:
    return store.make_error(
        f"slot {index} expected the shape {list(shape)}, got {list(value.shape)}"
    )
