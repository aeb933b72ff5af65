"""Copies items into the arrays of a batch as they are produced.

A column is written in place for as long as its values have one type, dtype and shape. Otherwise it
keeps a copy of each value, and `data._loader.collation` promotes and pads those.
"""

import cython
import cython.cimports.numpy as cnp
import numpy as np
from cython.cimports.cpython.float import PyFloat_AS_DOUBLE
from cython.cimports.cpython.long import PyLong_AsLongLongAndOverflow
from cython.cimports.libc.stdint import int64_t
from cython.cimports.libc.string import memcpy
from cython.cimports.tfqueues._kernels.storage.memory import (
    BlockPool,
    MemoryBlock,
    copy_array,
    make_view,
    new_array,
)
from cython.cimports.tfqueues._kernels.waiting.gil import reacquire_gil, release_gil_if_large
from cython.cimports.tfqueues.data._kernels.tensor_views import (
    copy_tensor,
    is_plain_tensor,
    view_tensor,
)

cnp.import_array()

# The representation of the values that a column writes in place, or `COPIES` if it keeps copies.
COPIES = cython.declare(cython.int, 0)
ARRAY = cython.declare(cython.int, 1)
NUMPY_SCALAR = cython.declare(cython.int, 2)
NUMBER = cython.declare(cython.int, 3)
NUMBER_LIST = cython.declare(cython.int, 4)

MAX_DEPTH = cython.declare(cython.int, 16)
MEMMAP = cython.declare(object, np.memmap)
NUMBER_DTYPES = cython.declare(dict, {cls: np.dtype(cls) for cls in (bool, int, float)})


@cython.final
@cython.no_gc
@cython.cclass
class BatchAllocator:
    """Provides the arrays of batches from one pool for each column, or from `allocate_array`."""

    pools: dict
    allocate_array: object

    def __cinit__(self, allocate_array: object = None) -> None:
        self.pools, self.allocate_array = {}, allocate_array

    def __dealloc__(self) -> None:
        pool: BlockPool
        for pool in self.pools.values():
            pool.retire()

    @cython.ccall
    def allocate(self, column_index: object, shape: tuple, dtype: cnp.dtype) -> cnp.ndarray:
        """Return an uninitialized array."""
        if self.allocate_array is not None:
            return self.allocate_array(shape, dtype)
        dims = cython.declare(cnp.npy_intp[64])
        nbytes: cython.double = dtype.itemsize
        rank: cython.int = min(len(shape), 64)
        for axis in range(rank):
            dims[axis] = shape[axis]
            nbytes *= dims[axis]
        if rank < len(shape) or not 0 < nbytes < 2.0**40 or cython.cast(object, dtype).hasobject:
            return np.empty(shape, dtype)
        pool: BlockPool = self.pools.get(column_index)
        if pool is None:
            pool = self.pools.setdefault(column_index, BlockPool(object()))
        with cython.critical_section(pool.lock):
            block: MemoryBlock = pool.take(cython.cast(cython.Py_ssize_t, nbytes))
        pool.free_evicted()
        return make_view(block, block.data, dtype, rank, dims)


@cython.cfunc
@cython.inline
@cython.exceptval(-1)
def _is_numeric_array(value: object) -> cython.int:
    if not (cnp.PyArray_CheckExact(value) or type(value) is MEMMAP):
        return False
    array: cnp.ndarray = cython.cast(cnp.ndarray, value)
    return cnp.PyArray_ISNUMBER(array) and cnp.PyArray_ISNOTSWAPPED(array)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _write_number(
    target: cython.p_char, index: cython.Py_ssize_t, value: object, cls: object
) -> cython.bint:
    """Write `value` at `index` if its type is `cls` and it fits that type's dtype."""
    overflow: cython.int = 0
    if type(value) is not cls:
        return False
    if cls is int:
        number: int64_t = PyLong_AsLongLongAndOverflow(value, cython.address(overflow))
        cython.cast(cython.pointer[int64_t], target)[index] = number
    elif cls is float:
        cython.cast(cython.p_double, target)[index] = PyFloat_AS_DOUBLE(value)
    else:
        target[index] = value is True
    return not overflow


@cython.cfunc
@cython.exceptval(check=False)
def _write_numbers(target: cython.p_char, values: list, cls: object) -> cython.bint:
    with cython.critical_section(values):
        for index in range(len(values)):
            if not _write_number(target, index, values[index], cls):
                return False
    return True


@cython.ccall
def convert_number_list(values: list) -> object:
    """Return an array if `values` holds only bools, only ints or only floats, and else None."""
    length: cnp.npy_intp = len(values)
    cls = type(values[0]) if length else None
    dtype = NUMBER_DTYPES.get(cls)
    if dtype is None:
        return None
    array: cnp.ndarray = new_array(dtype, 1, cython.address(length))
    is_written = len(values) == length and _write_numbers(cnp.PyArray_BYTES(array), values, cls)
    return array if is_written else None


@cython.final
@cython.cclass
class _Field:
    """A container with its `children`, or a column of the batch."""

    node: object
    container: object
    keys: tuple
    children: list
    column_index: cython.Py_ssize_t
    holds_objects: cython.bint
    representation: cython.int
    value_type: object
    row_bytes: cython.Py_ssize_t
    rows: cnp.ndarray
    copies: list


@cython.final
@cython.cclass
class BatchWriter:
    """Collects up to `capacity` items that have the structure of `layout`.

    Attributes:
        row_count: The number of items that were added.
        has_tensors: Whether a value was a PyTorch tensor.
    """

    layout: object
    allocator: BatchAllocator
    root: _Field
    columns: list
    capacity: cython.Py_ssize_t
    row_count = cython.declare(cython.Py_ssize_t, visibility="readonly")
    has_tensors = cython.declare(cython.bint, visibility="public")

    def __cinit__(
        self, layout: object, capacity: cython.Py_ssize_t, allocator: BatchAllocator
    ) -> None:
        self.layout, self.capacity, self.allocator, self.columns = layout, capacity, allocator, []
        self.root = self.make_field(layout.structure)

    @cython.cfunc
    def make_field(self, node: object) -> _Field:
        field: _Field = _Field.__new__(_Field)
        field.container = node.container
        if field.container is None:
            field.column_index = len(self.columns)
            field.holds_objects = field.column_index in self.layout.object_columns
            self.columns.append(field)
            return field
        field.node, field.keys, field.children = node, node.keys, []
        for child in node.children:
            field.children.append(self.make_field(child))
        return field

    @cython.ccall
    @cython.exceptval(-1)
    def add_item(self, item: object) -> cython.int:
        """Copy `item` into the batch. After an exception, the writer is unusable."""
        if self.row_count >= self.capacity:
            raise IndexError(f"The batch already has {self.capacity} items.")
        self.add_value(self.root, item)
        self.row_count += 1
        return 0

    def add_items(self, items: object, compute: object) -> tuple:
        """As `append_items`, but copy each value into the batch."""
        first_row: cython.Py_ssize_t = self.row_count
        for item in items:
            if compute is not None:
                try:
                    item = compute(item)
                except Exception as error:
                    return self.row_count - first_row, error
            self.add_item(item)
        return self.row_count - first_row, None

    def get_columns(self) -> list:
        """Return, for each component, its array or the list of its values."""
        columns: list = []
        column: _Field
        for column in self.columns:
            if column.representation == COPIES:
                columns.append(column.copies)
            elif self.row_count == self.capacity:
                columns.append(column.rows)
            elif 2 * self.row_count < self.capacity:  # A view would keep mostly unused memory.
                columns.append(column.rows[: self.row_count].copy())
            else:
                columns.append(column.rows[: self.row_count])
        return columns

    @cython.cfunc
    @cython.exceptval(-1)
    def add_value(self, field: _Field, value: object) -> cython.int:
        if field.container is None:
            return self.add_leaf(field, value)
        children: list = field.children
        child_count: cython.Py_ssize_t = len(children)
        if type(value) is field.container and isinstance(value, tuple):
            if len(value) == child_count:
                for index in range(child_count):
                    self.add_value(children[index], cython.cast(tuple, value)[index])
                return 0
        elif type(value) is dict and field.container is dict and len(value) == child_count:
            for key in field.keys:
                if key not in cython.cast(dict, value):
                    break
            else:
                for index in range(child_count):
                    self.add_value(children[index], cython.cast(dict, value)[field.keys[index]])
                return 0
        if type(value) is list and field.container is list and len(value) == child_count:
            items = tuple(value)
        else:
            items = tuple(field.node.unpack(value, self.layout.display_name))
        for index in range(min(child_count, len(items))):
            self.add_value(children[index], items[index])
        return 0

    @cython.cfunc
    @cython.exceptval(-1)
    def add_leaf(self, column: _Field, value: object) -> cython.int:
        is_tensor = type(value) is not column.value_type and is_plain_tensor(value)
        if is_tensor and not column.holds_objects:
            if column.representation == ARRAY and copy_tensor(value, column.rows, self.row_count):
                self.has_tensors = True
                return 0
            if (array := view_tensor(value)) is not None:
                value, self.has_tensors = array, True
        if self.row_count == 0:
            self.start_column(column, value)
        if column.representation != COPIES:
            if self.write_row(column, value):
                return 0
            rows = column.rows[: self.row_count]
            column.copies = rows.tolist() if column.representation == NUMBER else list(rows)
            column.representation, column.rows = COPIES, None
        column.copies.append(self.copy_value(column, value))
        return 0

    @cython.cfunc
    @cython.exceptval(-1)
    def start_column(self, column: _Field, value: object) -> cython.int:
        """Allocate the rows of `column` for values like `value`, if those have a fast path."""
        cls = column.value_type = type(value)
        dtype, shape = None, ()
        if column.holds_objects:
            pass
        elif cls is int or cls is float or cls is bool:
            column.representation, dtype = NUMBER, NUMBER_DTYPES[cls]
        elif _is_numeric_array(value):
            column.representation, dtype, shape = ARRAY, value.dtype, value.shape
        elif isinstance(value, cnp.generic) and value.dtype.kind in "biufc":
            column.representation, dtype = NUMPY_SCALAR, value.dtype
        elif cls is list and value:
            column.representation, column.value_type = NUMBER_LIST, type(value[0])
            dtype, shape = NUMBER_DTYPES.get(column.value_type), (len(value),)
        if dtype is None:
            column.representation, column.value_type, column.copies = COPIES, None, []
            return 0
        column.rows = self.allocator.allocate(column.column_index, (self.capacity,) + shape, dtype)  # noqa: RUF005
        column.row_bytes = cnp.PyArray_NBYTES(column.rows) // self.capacity
        return 0

    @cython.cfunc
    @cython.exceptval(-1)
    def write_row(self, column: _Field, value: object) -> cython.int:
        """Write `value` in place, or return False if it differs from the column's first value."""
        rows: cnp.ndarray = column.rows
        target: cython.p_char = cnp.PyArray_BYTES(rows) + self.row_count * column.row_bytes
        representation: cython.int = column.representation
        if representation == NUMBER:
            return _write_number(target, 0, value, column.value_type)
        if representation == NUMBER_LIST:
            return (
                type(value) is list
                and len(value) == cnp.PyArray_DIM(rows, 1)
                and _write_numbers(target, value, column.value_type)
            )
        if type(value) is not column.value_type:
            return False
        if representation == NUMPY_SCALAR:
            cnp.PyArray_ScalarAsCtype(value, target)
        elif _is_row_of(value, rows):
            copy_array(target, value, rows.descr)
        else:
            return False
        return True

    @cython.cfunc
    def copy_value(self, column: _Field, value: object) -> object:
        cls = type(value)
        if not column.holds_objects:
            if cls is str or cls is bytes or cls is int or cls is float:
                return value
            if cnp.PyArray_CheckExact(value) and _is_numeric_array(value):
                return cnp.PyArray_NewCopy(value, cnp.NPY_CORDER)
            if cls is list and (array := convert_number_list(value)) is not None:
                return array
        return self.layout.copy_value(self, column.column_index, value)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _is_row_of(array: cnp.ndarray, rows: cnp.ndarray) -> cython.bint:
    rank: cython.int = cnp.PyArray_NDIM(array)
    if rank + 1 != cnp.PyArray_NDIM(rows):
        return False
    for axis in range(rank):
        if cnp.PyArray_DIM(array, axis) != cnp.PyArray_DIM(rows, axis + 1):
            return False
    return array.descr is rows.descr or cnp.PyArray_EquivArrTypes(array, rows)


def append_items(values: list, items: object, compute: object) -> tuple:
    """Append each item, or `compute(item)`. Return their count, and the exception of `compute`."""
    start: cython.Py_ssize_t = len(values)
    for item in items:
        if compute is not None:
            try:
                item = compute(item)
            except Exception as error:
                return len(values) - start, error
        values.append(item)
    return len(values) - start, None


def get_structure_key(item: object) -> object:
    """Return a value that is equal only for items with the same structure, or None."""
    key: list = []
    return key if _append_structure(key, item, 0) else None


@cython.cfunc
@cython.exceptval(-1)
def _append_structure(key: list, value: object, depth: cython.int) -> cython.int:
    cls = type(value)
    if cls is list and value and type(value[0]) in (int, float, bool, str):
        cls = type(value[0])
        for item in cython.cast(list, value):
            if type(item) is not cls:
                return False
    elif cls is dict or isinstance(value, tuple) or (cls is list and value):
        if depth > MAX_DEPTH or (cls is list and _may_be_array_item(value[0])):
            return False
        key.append((cls, tuple(value) if cls is dict else len(value)))
        for item in value.values() if cls is dict else value:
            if not _append_structure(key, item, depth + 1):
                return False
        return True
    elif not (cnp.PyArray_Check(value) or cnp.PyArray_IsAnyScalar(value) or is_plain_tensor(value)):
        return False
    key.append(None)
    return True


@cython.cfunc
@cython.exceptval(-1)
def _may_be_array_item(value: object) -> cython.int:
    return isinstance(value, list) or cnp.PyArray_IsAnyScalar(value)


def get_array_shapes(values: list) -> object:
    """Return the shapes of `values` as a matrix if they are arrays of one dtype and rank."""
    if not values or not cnp.PyArray_CheckExact(values[0]):
        return None
    first: cnp.ndarray = values[0]
    rank: cython.int = cnp.PyArray_NDIM(first)
    shapes: cnp.ndarray = np.empty((len(values), rank), np.int64)
    sizes = cython.cast(cython.pointer[int64_t], cnp.PyArray_DATA(shapes))
    for index in range(len(shapes)):
        if not cnp.PyArray_CheckExact(values[index]):
            return None
        array: cnp.ndarray = values[index]
        if cnp.PyArray_NDIM(array) != rank or not cnp.PyArray_EquivArrTypes(array, first):
            return None
        for axis in range(rank):
            sizes[index * rank + axis] = cnp.PyArray_DIM(array, axis)
    return shapes


def copy_into_rows(batch: cnp.ndarray, arrays: list) -> None:
    """Copy each of `arrays` to the start of each axis of its row of `batch`."""
    rank: cython.int = cnp.PyArray_NDIM(batch) - 1
    is_plain: cython.bint = cnp.PyArray_ISCARRAY(batch) and cnp.PyArray_ISNUMBER(batch)
    array: cnp.ndarray
    for index in range(min(len(arrays), len(batch))):
        array = arrays[index]
        is_prefix: cython.bint = is_plain and cnp.PyArray_NDIM(array) == rank
        for axis in range(rank if is_prefix else 0):
            size: cython.Py_ssize_t = cnp.PyArray_DIM(array, axis)
            row_size: cython.Py_ssize_t = cnp.PyArray_DIM(batch, axis + 1)
            is_prefix &= size == row_size or (axis == 0 and size < row_size)
        if is_prefix:
            offset: cython.Py_ssize_t = index * cnp.PyArray_STRIDE(batch, 0)
            copy_array(cnp.PyArray_BYTES(batch) + offset, array, batch.descr)
        else:
            slices = tuple(map(slice, cython.cast(object, array).shape))
            batch[index, ...][slices or ...] = array


def convert_row_indices(indices: object, row_count: cython.Py_ssize_t) -> object:
    """Return `indices` as an array of non-negative rows, or None unless all are valid rows."""
    length: cnp.npy_intp = len(indices)
    rows: cnp.ndarray = new_array(NUMBER_DTYPES[int], 1, cython.address(length))
    for position in range(length):
        index = indices[position]
        if isinstance(index, cnp.integer):
            index = int(index)
        if not _write_number(cnp.PyArray_BYTES(rows), position, index, int):
            return None
        row = cython.cast(cython.pointer[int64_t], cnp.PyArray_DATA(rows)) + position
        if not -row_count <= row[0] < row_count:
            return None
        row[0] += row_count if row[0] < 0 else 0
    return rows


def gather_rows(
    arrays: list, rows: cnp.ndarray, allocator: BatchAllocator, row_count: cython.Py_ssize_t
) -> list:
    """Return the `rows` of each numeric array. `rows` is a result of `convert_row_indices`."""
    results: list = []
    row_indices = cython.cast(cython.pointer[int64_t], cnp.PyArray_DATA(rows))
    count: cython.Py_ssize_t = len(rows)
    array: cnp.ndarray
    for array in arrays:
        if not _is_numeric_array(array) or len(array) != row_count:
            raise ValueError(f"Expected a numeric array with {row_count} rows.")
        shape = (count,) + cython.cast(object, array).shape[1:]  # noqa: RUF005
        result: cnp.ndarray = allocator.allocate(len(results), shape, array.descr)
        results.append(result)
        if not count:
            continue
        if not cnp.PyArray_IS_C_CONTIGUOUS(array):
            result[...] = array[rows]
            continue
        row_bytes: cython.Py_ssize_t = cnp.PyArray_NBYTES(result) // count
        source: cython.p_char = cnp.PyArray_BYTES(array)
        target: cython.p_char = cnp.PyArray_BYTES(result)
        thread_state: cython.p_void = release_gil_if_large(count * row_bytes)
        for index in range(count):
            memcpy(target + index * row_bytes, source + row_indices[index] * row_bytes, row_bytes)
        reacquire_gil(thread_state)
    return results
