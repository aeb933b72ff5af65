"""Assembly of dequeued records into the element or batch that a consumer receives."""

from contextvars import ContextVar

import cython
import cython.cimports.numpy as cnp
import numpy as np
from cython.cimports.cpython.contextvars import get_value
from cython.cimports.cpython.object import PyObject
from cython.cimports.cpython.ref import Py_XINCREF
from cython.cimports.libc.stdint import int64_t
from cython.cimports.libc.string import memcmp, memcpy, memset
from cython.cimports.tfqueues._kernels.capi import (
    PyArray_Scalar,
    get_array_data,
    get_array_dims,
    get_array_rank,
)
from cython.cimports.tfqueues._kernels.storage.column import Column
from cython.cimports.tfqueues._kernels.storage.cuda_tensors import wait_for_cuda_events
from cython.cimports.tfqueues._kernels.storage.gather import BATCH_AND_LENGTHS, ELEMENT, ResultForm
from cython.cimports.tfqueues._kernels.storage.layout import TreeLayout
from cython.cimports.tfqueues._kernels.storage.memory import (
    BlockPool,
    MemoryBlock,
    copy_array,
    make_view,
    new_array,
)
from cython.cimports.tfqueues._kernels.storage.structs import (
    BOXED,
    INLINE,
    REFERENCE,
    SLAB,
    Cell,
    Record,
)
from cython.cimports.tfqueues._kernels.waiting.gil import reacquire_gil, release_gil_if_large

from tfqueues._specs.shapes import MAX_COMPONENT_BYTES
from tfqueues.errors import ResourceExhaustedError

cnp.import_array()

INT64 = cython.declare(cnp.dtype, cnp.PyArray_DescrFromType(cnp.NPY_INT64))
MAX_BATCH_BYTES = cython.declare(cython.double, MAX_COMPONENT_BYTES)
# Set while a result is built for another process. The function raises for an object that cannot be
# sent, at a point where the records can still be restored.
object_validator = ContextVar("tfqueues.check_objects")

# Smaller batches, and rows in shorter runs on average, are gathered before they are sent.
MIN_SCATTERED_BYTES = cython.declare(cython.Py_ssize_t, 256 << 10)
MIN_RUN_BYTES = cython.declare(cython.Py_ssize_t, 32 << 10)

FillValue = cython.struct(item=cython.p_char, itemsize=cython.Py_ssize_t, is_zero=cython.bint)


@cython.final
@cython.cclass
class ScatteredRows:
    """A numeric array that is sent without being gathered. Its `parts` are contiguous arrays."""

    parts = cython.declare(list, visibility="readonly")
    dtype = cython.declare(object, visibility="readonly")
    shape = cython.declare(tuple, visibility="readonly")

    def __init__(self, parts: list, shape: tuple) -> None:
        self.parts, self.dtype, self.shape = parts, parts[0].dtype, shape

    def __reduce__(self) -> tuple:
        return np.asarray, (np.concatenate(self.parts, None).reshape(self.shape),)


@cython.cfunc
def assemble_result(
    tree: TreeLayout,
    columns: tuple,
    records: cython.pointer[cython.pointer[Record]],
    count: cython.Py_ssize_t,
    form: ResultForm,
) -> object:
    """Build the element or batch. It may share memory with `records`."""
    return _assemble_result(tree, columns, records, count, form, False, False)


@cython.cfunc
def assemble_result_copy(
    tree: TreeLayout,
    columns: tuple,
    records: cython.pointer[cython.pointer[Record]],
    count: cython.Py_ssize_t,
    form: ResultForm,
) -> object:
    """As `assemble_result`, but writing to the result's arrays does not change `records`."""
    return _assemble_result(tree, columns, records, count, form, True, False)


@cython.cfunc
def assemble_scattered_result(
    tree: TreeLayout,
    columns: tuple,
    records: cython.pointer[cython.pointer[Record]],
    count: cython.Py_ssize_t,
    form: ResultForm,
) -> object:
    """As `assemble_result`, but with `ScatteredRows` in place of large gathered arrays."""
    scatters: cython.bint = form != ELEMENT and _is_plain_data(tree, columns)
    return _assemble_result(tree, columns, records, count, form, False, scatters)


@cython.cfunc
@cython.exceptval(-1, check=False)
def _is_plain_data(tree: TreeLayout, columns: tuple) -> cython.bint:
    """Return whether the elements consist of numbers in built-in containers."""
    container = tree.container
    if container is None:
        column: Column = columns[tree.first_index]
        return cnp.PyTypeNum_ISNUMBER(column.type_number)
    for child in tree.children:
        if not _is_plain_data(child, columns):
            return False
    return container is list or container is tuple or container is dict


@cython.cfunc
def _scatter_rows(
    column: Column, records: cython.pointer[cython.pointer[Record]], count: cython.Py_ssize_t
) -> object:
    """Return one slab component of `count` records as `ScatteredRows`, or else as a batch."""
    parts: list = []
    dims = cython.declare(cnp.npy_intp[65])
    memcpy(dims + 1, column.dims, column.rank * cython.sizeof(cnp.npy_intp))
    index: cython.Py_ssize_t = 0
    while index < count:
        if (len(parts) + 1) * MIN_RUN_BYTES > count * column.min_bytes:
            return gather_component(column, records, count)
        cell: cython.pointer[Cell] = column.get_cell(records[index])
        dims[0] = _count_consecutive_rows(column, records + index, count - index)
        index += dims[0]
        owner = cython.cast(object, cell.owner)
        parts.append(make_view(owner, cell.row, column.dtype, column.rank + 1, dims))
    return ScatteredRows(parts, (count,) + parts[0].shape[1:])  # noqa: RUF005


@cython.cfunc
@cython.inline
def _assemble_result(
    tree: TreeLayout,
    columns: tuple,
    records: cython.pointer[cython.pointer[Record]],
    count: cython.Py_ssize_t,
    form: ResultForm,
    copy: cython.bint,
    scatters: cython.bint,
) -> object:
    leaves: list = [None] * len(columns)
    column: Column
    for index in range(len(leaves)):
        column = cython.cast(Column, columns[index])
        if form == ELEMENT:
            leaves[index] = read_component(column, records[0])
        elif (
            scatters and column.storage == SLAB and count * column.min_bytes >= MIN_SCATTERED_BYTES
        ):
            leaves[index] = _scatter_rows(column, records, count)
        else:
            leaves[index] = gather_component(column, records, count)
        if copy and count:
            leaves[index] = _copy_if_shared(column, records[0], leaves[index])
    if form != BATCH_AND_LENGTHS:
        return tree.build(leaves)
    lengths: list = []
    for column in columns:
        lengths.append(_gather_lengths(column, records, count))
    return tree.build(leaves), tree.build(lengths)


@cython.cfunc
def _copy_if_shared(column: Column, record: cython.pointer[Record], leaf: object) -> object:
    if column.storage == INLINE or column.storage == REFERENCE or not cnp.PyArray_Check(leaf):
        return leaf
    array: cnp.ndarray = cython.cast(cnp.ndarray, leaf)
    if cnp.PyArray_BYTES(array) != _get_component_data(column, record):
        return leaf
    if column.storage == BOXED:
        return cnp.PyArray_NewCopy(array, cnp.NPY_CORDER)
    copy: cnp.ndarray = _allocate_result(column, cnp.PyArray_NDIM(array), cnp.PyArray_DIMS(array))
    copy_array(cnp.PyArray_BYTES(copy), array, column.dtype)
    return copy


@cython.cfunc
def read_component(column: Column, record: cython.pointer[Record]) -> object:
    """Return one component of one record. A rank-0 component is a scalar."""
    cell: cython.pointer[Cell] = column.get_cell(record)
    if column.storage == REFERENCE:
        return _prepare_objects(column, cython.cast(object, cell.owner))
    if column.storage == BOXED:
        array = _prepare_objects(column, cython.cast(object, cell.owner))
        return array if get_array_rank(cell.owner) else array[()]
    if column.rank == 0:
        descr = cython.cast(cython.pointer[cnp.PyArray_Descr], column.dtype)
        return PyArray_Scalar(_get_component_data(column, record), descr, cython.NULL)
    if column.storage == INLINE:
        copy: cnp.ndarray = new_array(column.dtype, column.rank, column.dims)
        memcpy(cnp.PyArray_DATA(copy), cell, column.min_bytes)
        return copy
    return _stack_rows(column, cython.address(record), 1, column.rank, column.dims)


@cython.cfunc
def gather_component(
    column: Column, records: cython.pointer[cython.pointer[Record]], count: cython.Py_ssize_t
) -> object:
    """Return one component of `count` records as a batch, padded along unknown dimensions."""
    dims = cython.declare(cnp.npy_intp[65])
    dims[0] = count
    if column.rank < 0:
        rank: cython.int = get_array_rank(column.get_cell(records[0]).owner) if count else 0
        if count:
            size: cython.size_t = rank * cython.sizeof(cnp.npy_intp)
            if size:
                memcpy(dims + 1, get_array_dims(column.get_cell(records[0]).owner), size)
    else:
        rank = column.rank
        for axis in range(rank):
            dims[axis + 1] = _get_padded_size(column, records, count, axis)
    return _prepare_objects(column, _stack_rows(column, records, count, rank + 1, dims))


@cython.cfunc
@cython.inline
def _prepare_objects(column: Column, value: object) -> object:
    if column.holds_references and column.string_type is None:
        wait_for_cuda_events(value)
        validate = get_value(object_validator)
        if validate is not None:
            validate(value)
    return value


@cython.cfunc
def _gather_lengths(
    column: Column, records: cython.pointer[cython.pointer[Record]], count: cython.Py_ssize_t
) -> object:
    """Return each record's sizes along the unknown dimensions, or None if there are none."""
    dims = cython.declare(cnp.npy_intp[2], [count, 0])
    for axis in range(column.rank):
        dims[1] += column.dims[axis] < 0
    if dims[1] == 0:
        return None
    array: cnp.ndarray = new_array(INT64, 1 if dims[1] == 1 else 2, dims)
    sizes = cython.cast(cython.pointer[int64_t], cnp.PyArray_DATA(array))
    for index in range(count):
        for axis in range(column.rank):
            if column.dims[axis] < 0:
                sizes[0] = get_array_dims(column.get_cell(records[index]).owner)[axis]
                sizes += 1
    return array


@cython.cfunc
@cython.exceptval(check=False)
def find_shape_mismatch(
    column: Column, records: cython.pointer[cython.pointer[Record]], count: cython.Py_ssize_t
) -> cython.Py_ssize_t:
    """Return the index of the first record whose shape differs from that of record 0, or 0."""
    first: cython.pointer[PyObject] = column.get_cell(records[0]).owner
    size: cython.size_t = get_array_rank(first) * cython.sizeof(cnp.npy_intp)
    for index in range(1, count):
        other: cython.pointer[PyObject] = column.get_cell(records[index]).owner
        if get_array_rank(other) != get_array_rank(first) or (
            size and memcmp(get_array_dims(other), get_array_dims(first), size)
        ):
            return index
    return 0


@cython.cfunc
@cython.exceptval(check=False)
def _get_padded_size(
    column: Column,
    records: cython.pointer[cython.pointer[Record]],
    count: cython.Py_ssize_t,
    axis: cython.int,
) -> cnp.npy_intp:
    if column.dims[axis] >= 0:
        return column.dims[axis]
    max_size: cnp.npy_intp = 0
    for index in range(count):
        max_size = max(max_size, get_array_dims(column.get_cell(records[index]).owner)[axis])
    return column.round_up_size(max_size)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _get_component_data(column: Column, record: cython.pointer[Record]) -> cython.p_char:
    address: cython.p_char = cython.cast(cython.p_char, record) + column.offset
    if column.storage == SLAB:
        return cython.cast(cython.pointer[Cell], address).row
    if column.storage == BOXED:
        return get_array_data(cython.cast(cython.pointer[Cell], address).owner)
    return address  # Inline bytes, or the reference at the start of a cell.


@cython.cfunc
def _stack_rows(
    column: Column,
    records: cython.pointer[cython.pointer[Record]],
    count: cython.Py_ssize_t,
    rank: cython.int,
    dims: cython.pointer[cnp.npy_intp],
) -> cnp.ndarray:
    if column.storage == SLAB and count and _can_return_slab_view(column, records, count):
        cell: cython.pointer[Cell] = column.get_cell(records[0])
        return make_view(cython.cast(object, cell.owner), cell.row, column.dtype, rank, dims)
    array: cnp.ndarray = _allocate_result(column, rank, dims)
    nbytes: cython.Py_ssize_t = cnp.PyArray_NBYTES(array)
    if nbytes == 0:
        return array
    target: cython.p_char = cnp.PyArray_BYTES(array)
    row_bytes: cython.Py_ssize_t = nbytes // count
    fill_value: FillValue = FillValue(cnp.PyArray_BYTES(column.fill_value), column.itemsize, True)
    needs_padding: cython.bint = column.rank > 0 and not column.has_fixed_shape
    if needs_padding:
        for index in range(column.itemsize):
            fill_value.is_zero &= fill_value.item[index] == 0
    strides: cython.pointer[cnp.npy_intp] = cnp.PyArray_STRIDES(array)
    thread_state: cython.p_void = release_gil_if_large(nbytes)
    if needs_padding:
        for index in range(count):
            source: cython.pointer[PyObject] = column.get_cell(records[index]).owner
            _copy_padded(
                target + index * row_bytes, strides, source, get_array_data(source), 0, fill_value
            )
    elif row_bytes == 8:  # Common for labels. A constant size compiles to one move.
        for index in range(count):
            memcpy(target + index * 8, _get_component_data(column, records[index]), 8)
    elif row_bytes == 2:
        for index in range(count):
            memcpy(target + index * 2, _get_component_data(column, records[index]), 2)
    elif row_bytes == 1:
        for index in range(count):
            memcpy(target + index, _get_component_data(column, records[index]), 1)
    elif row_bytes == 4:
        for index in range(count):
            memcpy(target + index * 4, _get_component_data(column, records[index]), 4)
    else:
        for index in range(count):
            memcpy(
                target + index * row_bytes, _get_component_data(column, records[index]), row_bytes
            )
    reacquire_gil(thread_state)
    if column.holds_references:
        for index in range(nbytes // column.itemsize):
            Py_XINCREF(cython.cast(cython.pointer[cython.pointer[PyObject]], target)[index])
    return array


@cython.cfunc
@cython.exceptval(check=False)
def _can_return_slab_view(
    column: Column, records: cython.pointer[cython.pointer[Record]], count: cython.Py_ssize_t
) -> cython.bint:
    """Return whether the rows are consecutive, and cover at least half of their slab."""
    first: cython.pointer[Cell] = column.get_cell(records[0])
    return (
        2 * count * column.min_bytes >= cython.cast(MemoryBlock, first.owner).size
        and _count_consecutive_rows(column, records, count) == count
    )


@cython.cfunc
@cython.exceptval(check=False)
def _count_consecutive_rows(
    column: Column, records: cython.pointer[cython.pointer[Record]], count: cython.Py_ssize_t
) -> cython.Py_ssize_t:
    """Return how many of the first `count` records have consecutive rows of one slab."""
    first: cython.pointer[Cell] = column.get_cell(records[0])
    for index in range(1, count):
        cell: cython.pointer[Cell] = column.get_cell(records[index])
        if cell.owner != first.owner or cell.row != first.row + index * column.min_bytes:
            return index
    return count


@cython.cfunc
def _allocate_result(
    column: Column, rank: cython.int, dims: cython.pointer[cnp.npy_intp]
) -> cnp.ndarray:
    nbytes: cython.double = column.itemsize
    for axis in range(rank):
        nbytes *= dims[axis]
    if nbytes > MAX_BATCH_BYTES:
        shape: list = []
        for axis in range(rank):
            shape.append(dims[axis])
        problem = f"a batch of shape {shape} exceeds the limit of 1 TiB; nothing was removed"
        raise ResourceExhaustedError(column.component.format_error(problem))
    if column.holds_references or nbytes == 0:
        return new_array(column.dtype, rank, dims)
    pool: BlockPool = column.batch_pool
    with cython.critical_section(pool.lock):
        block: MemoryBlock = pool.take(cython.cast(cython.Py_ssize_t, nbytes))
    return make_view(block, block.data, column.dtype, rank, dims)


@cython.cfunc
@cython.exceptval(check=False)
def _copy_padded(
    target: cython.p_char,
    strides: cython.pointer[cnp.npy_intp],
    source: cython.pointer[PyObject],
    source_data: cython.p_char,
    axis: cython.int,
    fill_value: FillValue,
) -> cython.void:
    """Write each of the `strides[axis]` bytes at `target` once: first data, then padding."""
    size: cnp.npy_intp = get_array_dims(source)[axis]
    stride: cnp.npy_intp = strides[axis + 1]
    source_stride: cnp.npy_intp = fill_value.itemsize
    for inner_axis in range(axis + 1, get_array_rank(source)):
        source_stride *= get_array_dims(source)[inner_axis]
    if source_stride == stride:
        memcpy(target, source_data, size * stride)
    else:
        for index in range(size):
            _copy_padded(
                target + index * stride,
                strides,
                source,
                source_data + index * source_stride,
                axis + 1,
                fill_value,
            )
    _write_padding(target + size * stride, strides[axis] - size * stride, fill_value)


@cython.cfunc
@cython.exceptval(check=False)
def _write_padding(
    target: cython.p_char, nbytes: cython.Py_ssize_t, fill_value: FillValue
) -> cython.void:
    if fill_value.is_zero:
        memset(target, 0, nbytes)
    elif nbytes:
        memcpy(target, fill_value.item, fill_value.itemsize)
        filled_bytes: cython.Py_ssize_t = fill_value.itemsize
        while filled_bytes < nbytes:
            memcpy(target + filled_bytes, target, min(filled_bytes, nbytes - filled_bytes))
            filled_bytes *= 2
