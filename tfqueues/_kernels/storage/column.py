"""`Column`, which validates and stores one component of each record, and its fast conversions.

The fast conversions handle the most common values that are not yet arrays of the column's dtype.
They never reject a value: they return False or None, and `_specs.conversion` decides.
"""

import math

import cython
import cython.cimports.numpy as cnp
import numpy as np
from cython.cimports.cpython.float import PyFloat_AS_DOUBLE
from cython.cimports.cpython.long import PyLong_AsLongLongAndOverflow
from cython.cimports.cpython.object import PyObject
from cython.cimports.cpython.ref import Py_INCREF, Py_XDECREF, _Py_REFCNT
from cython.cimports.cpython.tuple import PyTuple_GET_ITEM, PyTuple_GET_SIZE
from cython.cimports.cpython.unicode import PyUnicode_GET_LENGTH, PyUnicode_KIND
from cython.cimports.libc.stdint import int8_t, int16_t, int32_t, int64_t
from cython.cimports.libc.string import memcpy
from cython.cimports.tfqueues._kernels.capi import PY_LITTLE_ENDIAN, PyFloat_Pack2
from cython.cimports.tfqueues._kernels.storage.cuda_tensors import record_cuda_events
from cython.cimports.tfqueues._kernels.storage.memory import BlockPool, copy_array, new_array
from cython.cimports.tfqueues._kernels.storage.structs import (
    BOXED,
    INLINE,
    REFERENCE,
    SLAB,
    Cell,
    Record,
)
from cython.cimports.tfqueues._kernels.waiting.gil import reacquire_gil, release_gil_if_large

from tfqueues._specs.component import Component
from tfqueues._specs.conversion import as_host_array
from tfqueues._specs.dtypes import DTypeFamily
from tfqueues._specs.shapes import MAX_COMPONENT_BYTES
from tfqueues.errors import ResourceExhaustedError

cnp.import_array()

MAX_FLOAT16 = cython.declare(cython.const[cython.double], 65504)
LONG_DOUBLE = cython.declare(object, np.longdouble)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _store_float(
    target: cython.p_char, type_number: cython.int, value: cython.double
) -> cython.bint:
    if type_number == cnp.NPY_FLOAT:
        cython.cast(cython.p_float, target)[0] = cython.cast(cython.float, value)
    elif type_number == cnp.NPY_DOUBLE:
        cython.cast(cython.p_double, target)[0] = value
    elif type_number == cnp.NPY_FLOAT16 and -MAX_FLOAT16 <= value <= MAX_FLOAT16:
        PyFloat_Pack2(value, target, PY_LITTLE_ENDIAN)
    else:
        return False
    return True


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _store_integer(
    target: cython.p_char, type_number: cython.int, itemsize: cython.Py_ssize_t, value: int64_t
) -> cython.bint:
    if not cnp.PyTypeNum_ISINTEGER(type_number):
        return False
    if cnp.PyTypeNum_ISUNSIGNED(type_number):
        if value < 0 or (itemsize < 8 and value >> (8 * itemsize)):
            return False
    elif not -1 <= value >> (8 * itemsize - 1) <= 0:
        return False
    if itemsize == 8:
        cython.cast(cython.pointer[int64_t], target)[0] = value
    elif itemsize == 4:
        cython.cast(cython.pointer[int32_t], target)[0] = cython.cast(int32_t, value)
    elif itemsize == 2:
        cython.cast(cython.pointer[int16_t], target)[0] = cython.cast(int16_t, value)
    else:
        cython.cast(cython.pointer[int8_t], target)[0] = cython.cast(int8_t, value)
    return True


@cython.cfunc
@cython.inline
@cython.exceptval(-1)
def _store_python_number(
    target: cython.p_char, type_number: cython.int, itemsize: cython.Py_ssize_t, value: object
) -> cython.bint:
    if type(value) is int:
        overflow: cython.int = 0
        integer: int64_t = PyLong_AsLongLongAndOverflow(value, cython.address(overflow))
        if overflow:
            return False
        # Above 2**53, converting through a double would round twice.
        return _store_integer(target, type_number, itemsize, integer) or (
            -1 <= integer >> 53 <= 0 and _store_float(target, type_number, integer)
        )
    if type(value) is float:
        return _store_float(target, type_number, PyFloat_AS_DOUBLE(value))
    if type(value) is bool and type_number == cnp.NPY_BOOL:
        target[0] = value is True
        return True
    return False


@cython.cfunc
def cast_list(values: list, dtype: cnp.dtype) -> cnp.ndarray:
    """Return a flat list of Python numbers as a new array, or None if no fast path applies."""
    if not cnp.PyTypeNum_ISNUMBER(dtype.type_num):
        return None
    items: tuple = tuple(values)  # Another thread could resize the list.
    count: cnp.npy_intp = len(items)
    array: cnp.ndarray = new_array(dtype, 1, cython.address(count))
    data: cython.p_char = cnp.PyArray_BYTES(array)
    type_number: cython.int = dtype.type_num
    itemsize: cython.Py_ssize_t = dtype.itemsize
    for index in range(count):
        if not _store_python_number(data + index * itemsize, type_number, itemsize, items[index]):
            return None
    return array


@cython.cfunc
def cast_array(source: cnp.ndarray, dtype: cnp.dtype) -> cnp.ndarray:
    """Return a copy of `source` as `dtype`, or None if no fast path applies."""
    source_type: cython.int = cnp.PyArray_TYPE(source)
    if not (cnp.PyTypeNum_ISNUMBER(source_type) and cnp.PyTypeNum_ISNUMBER(dtype.type_num)):
        return None
    to_wide_float: cython.bint = dtype.type_num in (cnp.NPY_FLOAT, cnp.NPY_DOUBLE)
    if cnp.PyArray_CanCastSafely(source_type, dtype.type_num) or (
        to_wide_float and cnp.PyTypeNum_ISINTEGER(source_type)
    ):
        array: cnp.ndarray = new_array(dtype, cnp.PyArray_NDIM(source), cnp.PyArray_DIMS(source))
        cnp.PyArray_CopyInto(array, source)
        return array
    return _narrow_array(source, dtype)


@cython.cfunc
@cython.exceptval(check=False)
def can_narrow_floats(source: cnp.ndarray, dtype: cnp.dtype) -> cython.bint:
    """Return whether `narrow_floats`, which cannot fail, converts `source` to `dtype`."""
    is_double: cython.bint = cnp.PyArray_TYPE(source) == cnp.NPY_DOUBLE
    return is_double and dtype.type_num == cnp.NPY_FLOAT and cnp.PyArray_ISCARRAY_RO(source)


@cython.cfunc
@cython.exceptval(check=False)
def narrow_floats(target: cython.p_char, source: cnp.ndarray) -> cython.void:
    """Write the C-contiguous float64 array `source` to `target` as float32."""
    doubles = cython.cast(cython.p_double, cnp.PyArray_DATA(source))
    count: cython.Py_ssize_t = cnp.PyArray_SIZE(source)
    thread_state: cython.p_void = release_gil_if_large(8 * count)
    for index in range(count):
        _store_float(target + 4 * index, cnp.NPY_FLOAT, doubles[index])
    reacquire_gil(thread_state)


@cython.cfunc
def _narrow_array(source: cnp.ndarray, dtype: cnp.dtype) -> cnp.ndarray:
    """Convert a float64 or int64 array to a narrower `dtype`, or return None."""
    type_number: cython.int = dtype.type_num
    itemsize: cython.Py_ssize_t = dtype.itemsize
    is_double: cython.bint = can_narrow_floats(source, dtype)
    is_int64: cython.bint = cnp.PyArray_TYPE(source) == cnp.NPY_INT64
    if not (
        is_double
        or (is_int64 and cnp.PyTypeNum_ISINTEGER(type_number) and cnp.PyArray_ISCARRAY_RO(source))
    ):
        return None
    array: cnp.ndarray = new_array(dtype, cnp.PyArray_NDIM(source), cnp.PyArray_DIMS(source))
    data: cython.p_char = cnp.PyArray_BYTES(array)
    if is_double:
        narrow_floats(data, source)
        return array
    integers = cython.cast(cython.pointer[int64_t], cnp.PyArray_DATA(source))
    count: cython.Py_ssize_t = cnp.PyArray_SIZE(array)
    in_range: cython.bint = True
    thread_state: cython.p_void = release_gil_if_large(8 * count)
    for index in range(count):
        in_range &= _store_integer(data + itemsize * index, type_number, itemsize, integers[index])
    reacquire_gil(thread_state)
    return array if in_range else None


# Copying a smaller component twice is faster than managing a slab row.
MIN_SLAB_ROW_BYTES = 2048
# The bytes that a string counts against `memory_limit` besides its contents, as in TensorFlow.
STRING_OVERHEAD_BYTES = cython.declare(cython.Py_ssize_t, 24)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _store_reference(field: cython.pointer[cython.pointer[PyObject]], value: object) -> cython.void:
    previous: cython.pointer[PyObject] = field[0]
    Py_INCREF(value)
    field[0] = cython.cast(cython.pointer[PyObject], value)
    Py_XDECREF(previous)


@cython.final
@cython.no_gc
@cython.cclass
class Column:
    """The storage of one component, with the pools for its slabs and batches."""

    def __init__(self, component: Component, fill: object, pad_multiple: int, lock: object) -> None:
        self.component = component
        self.dtype = component.storage_dtype
        self.itemsize = self.dtype.itemsize
        self.type_number = self.dtype.type_num
        if cnp.PyTypeNum_ISNUMBER(self.type_number) and self.itemsize <= 8:
            self.scalar_type = cython.cast(object, self.dtype.typeobj)
        self.holds_references = component.holds_references
        self.string_type = {DTypeFamily.BYTES: bytes, DTypeFamily.TEXT: str}.get(component.family)
        self.is_opaque = component.is_opaque
        self.max_bytes = MAX_COMPONENT_BYTES
        self.fill_value = fill
        self.pad_multiple = pad_multiple
        self.slab_pool = BlockPool(lock)
        self.batch_pool = BlockPool(lock)
        shape = component.shape
        self.rank = -1 if shape is None else len(shape)
        for axis, size in enumerate(shape or ()):
            self.dims[axis] = -1 if size is None else size
        self.has_fixed_shape = shape is not None and None not in shape
        if self.has_fixed_shape:
            item_bytes = self.itemsize if self.string_type is None else STRING_OVERHEAD_BYTES
            self.min_bytes = math.prod(shape) * item_bytes
        if self.holds_references:
            self.storage = REFERENCE if self.rank == 0 else BOXED
        elif self.has_fixed_shape:
            self.storage = SLAB if self.min_bytes >= MIN_SLAB_ROW_BYTES else INLINE
        else:
            self.storage = BOXED

    def __dealloc__(self) -> None:
        if self.batch_pool is not None:
            self.retire()

    @cython.cfunc
    @cython.exceptval(-1)
    def retire(self) -> cython.int:
        """Free the pooled memory, once no more elements will be stored."""
        self.slab_pool.retire()
        self.batch_pool.retire()
        with cython.critical_section(self.slab_pool.lock):
            slab = self.slab  # Defers the buffer's finalizer until after the lock.
            self.slab = None
        del slab
        return 0

    @cython.cfunc
    @cython.exceptval(check=False)
    def release_unused_slab(self) -> cython.void:
        """Return the current slab to its pool if no record or view uses it. Outside the lock."""
        with cython.critical_section(self.slab_pool.lock):
            if (
                self.slab is None
                or _Py_REFCNT(cython.cast(cython.pointer[PyObject], self.slab)) > 1
            ):
                return
            slab = self.slab
            self.slab = None
        del slab

    @cython.cfunc
    @cython.exceptval(check=False)
    def get_cell(self, record: cython.pointer[Record]) -> cython.pointer[Cell]:
        return cython.cast(cython.pointer[Cell], cython.cast(cython.p_char, record) + self.offset)

    @cython.cfunc
    @cython.exceptval(check=False)
    def round_up_size(self, size: cython.Py_ssize_t) -> cython.Py_ssize_t:
        """Return `size` rounded up to a multiple of `pad_multiple`."""
        return (size + self.pad_multiple - 1) // self.pad_multiple * self.pad_multiple

    @cython.cfunc
    @cython.exceptval(check=False)
    def matches_shape(self, array: cnp.ndarray, leading_axes: cython.int) -> cython.bint:
        """Return whether `array` has the declared shape after its first `leading_axes` axes."""
        if self.rank < 0:
            return leading_axes <= cnp.PyArray_NDIM(array) < 64
        if cnp.PyArray_NDIM(array) != self.rank + leading_axes:
            return False
        for axis in range(self.rank):
            if self.dims[axis] >= 0 and self.dims[axis] != cnp.PyArray_DIM(
                array, axis + leading_axes
            ):
                return False
        return True

    @cython.cfunc
    @cython.exceptval(check=False)
    def is_matching_array(self, value: object, leading_axes: cython.int) -> cython.bint:
        """Return whether `value` is an array that needs no conversion. Any strides are allowed."""
        if self.string_type is not None or not cnp.PyArray_CheckExact(value):
            return False
        array: cnp.ndarray = cython.cast(cnp.ndarray, value)
        return self.matches_shape(array, leading_axes) and (
            cnp.PyArray_DESCR(array) == cython.cast(cython.pointer[cnp.PyArray_Descr], self.dtype)
            or cnp.PyArray_EquivTypes(array.descr, self.dtype)
        )

    @cython.cfunc
    @cython.exceptval(check=False)
    def can_narrow(self, value: object) -> cython.bint:
        """Return whether `value` is an array that `narrow_floats` can write directly to a row."""
        return (
            cnp.PyArray_CheckExact(value)
            and can_narrow_floats(cython.cast(cnp.ndarray, value), self.dtype)
            and self.matches_shape(cython.cast(cnp.ndarray, value), 0)
        )

    @cython.ccall
    def as_array(self, value: object) -> cnp.ndarray:
        """Validate `value`, and return it as an array of the column's dtype, copied if needed."""
        if self.is_matching_array(value, 0):
            return cython.cast(cnp.ndarray, value)
        array: cnp.ndarray = None
        if type(value) is list:
            array = cast_list(value, self.dtype)
        elif cnp.PyArray_CheckExact(value):
            array = cast_array(value, self.dtype)
        elif hasattr(value, "__dlpack__"):
            array = _tensor_as_array(self, value)
        elif self.rank <= 0:
            array = new_array(self.dtype, 0, cython.NULL)
            if not _store_scalar(self, cnp.PyArray_BYTES(array), value):
                array = None
        if array is not None and self.matches_shape(array, 0):
            return array
        return self.component.convert(value)

    @cython.cfunc
    def as_rows(self, value: object) -> cnp.ndarray:
        """Validate a batch, and return it as an array that `write_row` can read."""
        rows: cnp.ndarray = (
            value if self.is_matching_array(value, 1) else self.component.convert_rows(value)
        )
        if self.is_opaque:
            rows = self.component.copy_rows(rows)
        if self.holds_references and self.string_type is None:
            record_cuda_events(rows)
        if self.is_opaque:
            return rows
        if self.holds_references or (
            self.storage == INLINE and cnp.PyArray_SIZE(rows) and not _has_contiguous_rows(rows)
        ):
            return cnp.PyArray_NewCopy(rows, cnp.NPY_CORDER)
        # A private view, so that the caller cannot reshape it while the call is blocked.
        return rows[...]

    @cython.cfunc
    @cython.exceptval(check=False)
    def count_bytes(self, data: cython.p_char, count: cython.Py_ssize_t) -> cython.Py_ssize_t:
        """Return the bytes that `count` consecutive items count against `memory_limit`."""
        if self.string_type is None:
            return count * self.itemsize
        total: cython.Py_ssize_t = count * STRING_OVERHEAD_BYTES
        strings = cython.cast(cython.pointer[cython.pointer[PyObject]], data)
        for index in range(count):
            string = cython.cast(object, strings[index])
            if type(string) is bytes:
                total += len(cython.cast(bytes, string))
            else:
                total += PyUnicode_GET_LENGTH(string) * PyUnicode_KIND(string)
        return total

    @cython.cfunc
    @cython.exceptval(-1)
    def write(self, record: cython.pointer[Record], value: object) -> cython.Py_ssize_t:
        """Validate and store `value`, and return its size in bytes.

        A slab row is not copied yet: `Layout.fill_rows` does that.
        """
        cell: cython.pointer[Cell] = self.get_cell(record)
        if self.storage == INLINE:
            copy_array(cython.cast(cython.p_char, cell), self.as_array(value), self.dtype)
            return self.min_bytes
        if self.storage == SLAB:
            source = value if self.can_narrow(value) else self.as_array(value)
            _store_reference(cython.address(cell.source), source)
            return self.min_bytes
        if self.storage == REFERENCE:
            if self.string_type is bytes and type(value) is str and value.isascii():
                value = value.encode("ascii")
            if self.string_type is not None and type(value) is not self.string_type:
                value = self.component.convert(value)[()]
            if self.is_opaque and value is not None:
                value = self.component.copy_object(value)
            if self.string_type is None:
                record_cuda_events(value)
            _store_reference(cython.address(cell.owner), value)
            return self.count_bytes(cython.cast(cython.p_char, cython.address(cell.owner)), 1)
        array: cnp.ndarray = self.as_array(value)
        if cnp.PyArray_NBYTES(array) > self.max_bytes:
            problem = f"{array.nbytes} bytes can never fit, because the limit is {self.max_bytes}"
            raise ResourceExhaustedError(self.component.format_error(problem))
        snapshot: cnp.ndarray = _copy_to_new_array(self, array)
        if self.holds_references and self.string_type is None:
            record_cuda_events(snapshot)
        _store_reference(cython.address(cell.owner), snapshot)
        return self.count_bytes(cnp.PyArray_BYTES(snapshot), cnp.PyArray_SIZE(snapshot))

    @cython.cfunc
    @cython.exceptval(check=False)
    def adopt(self, record: cython.pointer[Record], array: cnp.ndarray) -> cython.void:
        """Store a boxed array without a copy. No other code may have a reference to it."""
        _store_reference(cython.address(self.get_cell(record).owner), array)

    @cython.cfunc
    @cython.exceptval(-1)
    def write_row(
        self, record: cython.pointer[Record], rows: cnp.ndarray, index: cython.Py_ssize_t
    ) -> cython.int:
        """Store row `index` of `rows`, which `as_rows` returned, as `write` does."""
        cell: cython.pointer[Cell] = self.get_cell(record)
        row: cython.p_char = cnp.PyArray_BYTES(rows) + index * cnp.PyArray_STRIDE(rows, 0)
        if self.storage == INLINE:
            memcpy(cell, row, self.min_bytes)
        elif self.storage == REFERENCE:
            _store_reference(cython.address(cell.owner), rows[index])
        elif self.storage == SLAB:
            _store_reference(cython.address(cell.source), rows[index, ...])
        else:
            _store_reference(cython.address(cell.owner), _copy_to_new_array(self, rows[index, ...]))
        return 0

    @cython.cfunc
    @cython.exceptval(-1)
    def claim_row(
        self,
        record: cython.pointer[Record],
        slab_rows: cython.Py_ssize_t,
        preceding_count: cython.Py_ssize_t,
    ) -> cython.int:
        """Assign the next slab row to `record`, unless it has one. Called under the lock."""
        cell: cython.pointer[Cell] = self.get_cell(record)
        if cell.owner != cython.NULL:
            return 0
        if self.slab is None:
            self.slab = self.slab_pool.take(slab_rows * self.min_bytes)
            # Ending this slab at a batch boundary makes each later slab exactly one batch.
            self.next_row = preceding_count % slab_rows
            self.end_row = slab_rows
        _store_reference(cython.address(cell.owner), self.slab)
        cell.row = self.slab.data + self.next_row * self.min_bytes
        self.next_row += 1
        if self.next_row == self.end_row:
            self.slab = None
        return 0

    @cython.cfunc
    @cython.exceptval(check=False)
    def return_row(self, record: cython.pointer[Record]) -> cython.void:
        """Free the unused row of `record`, if it was the last one claimed. Under the lock."""
        if self.slab is not None and self.get_cell(record).row == (
            self.slab.data + (self.next_row - 1) * self.min_bytes
        ):
            self.next_row -= 1


@cython.cfunc
@cython.exceptval(-1)
def write_components(columns: tuple, record: cython.pointer[Record], values: tuple) -> cython.int:
    """Write one value per column, with a fast path for inline values."""
    for index in range(PyTuple_GET_SIZE(columns)):
        record.nbytes += _write_component(
            cython.cast(Column, PyTuple_GET_ITEM(columns, index)),
            record,
            cython.cast(object, PyTuple_GET_ITEM(values, index)),
        )
    return 0


@cython.cfunc
@cython.inline
@cython.exceptval(-1, check=False)
def _write_component(
    column: Column, record: cython.pointer[Record], value: object
) -> cython.Py_ssize_t:
    if column.storage == INLINE and try_store_inline(column, record, value):
        return column.min_bytes
    return column.write(record, value)


@cython.cfunc
@cython.exceptval(-1, check=False)
def try_store_inline(column: Column, record: cython.pointer[Record], value: object) -> cython.bint:
    """Write a scalar, or an array that needs no conversion, to an inline column.

    Return False for any other value, which `Column.write` must then convert or reject.
    """
    target: cython.p_char = cython.cast(cython.p_char, record) + column.offset
    if not cnp.PyArray_CheckExact(value):
        return column.rank == 0 and _store_scalar(column, target, value)
    if (
        cnp.PyArray_DESCR(cython.cast(cnp.ndarray, value))
        != cython.cast(cython.pointer[cnp.PyArray_Descr], column.dtype)
        or not cnp.PyArray_IS_C_CONTIGUOUS(cython.cast(cnp.ndarray, value))
        or cnp.PyArray_NDIM(cython.cast(cnp.ndarray, value)) != column.rank
    ):
        return False
    dims: cython.pointer[cnp.npy_intp] = cnp.PyArray_DIMS(cython.cast(cnp.ndarray, value))
    for axis in range(column.rank):
        if dims[axis] != column.dims[axis]:
            return False
    memcpy(target, cnp.PyArray_DATA(cython.cast(cnp.ndarray, value)), column.min_bytes)
    return True


@cython.cfunc
@cython.inline
@cython.exceptval(-1, check=False)
def _store_scalar(column: Column, target: cython.p_char, value: object) -> cython.bint:
    """Write `value` to `target` in the column's dtype. Return False if no fast path applies."""
    if type(value) is column.scalar_type:
        # The value of a NumPy scalar follows its object header.
        data = cython.cast(cython.p_char, cython.cast(cython.pointer[PyObject], value) + 1)
        if column.itemsize == 8:
            memcpy(target, data, 8)
        elif column.itemsize == 4:
            memcpy(target, data, 4)
        elif column.itemsize == 2:
            memcpy(target, data, 2)
        else:
            target[0] = data[0]
        return True
    if _store_python_number(target, column.type_number, column.itemsize, value):
        return True
    return _convert_scalar(column, target, value)


@cython.cfunc
@cython.exceptval(-1, check=False)
def _convert_scalar(column: Column, target: cython.p_char, value: object) -> cython.bint:
    """As `_store_scalar`, for a `bool` or a NumPy scalar that is not a `column.scalar_type`."""
    if not cnp.PyTypeNum_ISNUMBER(column.type_number):
        return False
    if type(value) is cython.cast(object, column.dtype.typeobj):
        cnp.PyArray_ScalarAsCtype(value, target)
        return True
    if type(value) is bool or (
        isinstance(value, cnp.integer) and not cnp.is_timedelta64_object(value)
    ):
        return _store_python_number(target, column.type_number, column.itemsize, int(value))
    if isinstance(value, float):
        return _store_float(target, column.type_number, PyFloat_AS_DOUBLE(value))
    if isinstance(value, cnp.floating) and not isinstance(value, LONG_DOUBLE):
        # Widening to a double is exact, except that it may change the payload of a NaN.
        number: cython.double = value
        return number == number and _store_float(target, column.type_number, number)
    return False


@cython.cfunc
def _tensor_as_array(column: Column, tensor: object) -> cnp.ndarray:
    if column.holds_references:
        return None
    try:
        array: cnp.ndarray = as_host_array(tensor)
    except (TypeError, ValueError):
        return None  # The full conversion raises the same error, and names the component.
    return array if column.is_matching_array(array, 0) else cast_array(array, column.dtype)


@cython.cfunc
def _copy_to_new_array(column: Column, source: cnp.ndarray) -> cnp.ndarray:
    if column.holds_references:
        return cnp.PyArray_NewCopy(source, cnp.NPY_CORDER)
    copy: cnp.ndarray = new_array(column.dtype, cnp.PyArray_NDIM(source), cnp.PyArray_DIMS(source))
    copy_array(cnp.PyArray_BYTES(copy), source, column.dtype)
    return copy


@cython.cfunc
@cython.exceptval(-1)
def _has_contiguous_rows(rows: cnp.ndarray) -> cython.bint:
    return cnp.PyArray_IS_C_CONTIGUOUS(rows) or cnp.PyArray_IS_C_CONTIGUOUS(rows[0, ...])
