"""The memory layout of records, and the conversion between elements and their components."""

import cython
import cython.cimports.numpy as cnp
from cython.cimports.cpython.dict import PyDict_Next, PyDict_Size
from cython.cimports.cpython.list import PyList_GET_ITEM, PyList_GET_SIZE
from cython.cimports.cpython.mem import PyMem_Free, PyMem_Malloc, PyMem_Realloc
from cython.cimports.cpython.object import PyObject
from cython.cimports.cpython.ref import Py_CLEAR, Py_INCREF, Py_XDECREF, Py_XINCREF
from cython.cimports.cpython.tuple import (
    PyTuple_GET_ITEM,
    PyTuple_GET_SIZE,
    PyTuple_New,
    PyTuple_SET_ITEM,
)
from cython.cimports.libc.string import memcpy
from cython.cimports.tfqueues._kernels.capi import get_array_data, prefetch
from cython.cimports.tfqueues._kernels.storage.column import (
    Column,
    narrow_floats,
    try_store_inline,
    write_components,
)
from cython.cimports.tfqueues._kernels.storage.free_lists import FreeList
from cython.cimports.tfqueues._kernels.storage.memory import MemoryBlock, copy_array
from cython.cimports.tfqueues._kernels.storage.structs import BOXED, INLINE, SLAB, Cell, Record
from cython.cimports.tfqueues._kernels.waiting.gil import reacquire_gil, release_gil_if_large

from tfqueues._specs.element import ElementSpec
from tfqueues._specs.padding import Padding
from tfqueues._specs.structure import Node, get_single_component
from tfqueues.errors import InvalidArgumentError

cnp.import_array()


@cython.final
@cython.cclass
class TreeLayout:
    """The compiled form of a `Node`, with fast paths for built-in containers."""

    def __init__(self, node: Node, error_prefix: str, first_index: int = 0) -> None:
        self.node = node
        self.keys = node.keys
        self.container = node.container
        self.is_named_tuple = node.is_named_tuple
        self.is_sequence = node.container in (list, tuple) or node.is_named_tuple
        self.error_prefix = error_prefix
        self.first_index = first_index
        self.count = node.container is None
        children = []
        for key, child in zip(node.keys, node.children, strict=True):
            subtree = TreeLayout(child, f"{error_prefix}, in {key!r}", first_index + self.count)
            children.append(subtree)
            self.count += subtree.count
        self.children = tuple(children)
        self.is_flat = not {child.container for child in node.children} - {None}

    @cython.cfunc
    def get_children(self, value: object) -> tuple:
        """Validate the container `value`, and return its items in the order of `keys`."""
        count: cython.Py_ssize_t = len(self.keys)
        if self.container is dict:
            if type(value) is dict and PyDict_Size(value) == count:
                items: tuple = PyTuple_New(count)
                for index in range(count):
                    item = cython.cast(dict, value).get(self.keys[index], self)
                    if item is self:
                        break
                    Py_INCREF(item)
                    PyTuple_SET_ITEM(items, index, item)
                else:
                    return items
        elif self.is_sequence:
            if type(value) is tuple:
                if len(cython.cast(tuple, value)) == count:
                    return cython.cast(tuple, value)
            elif type(value) is list or type(value) is self.container:
                items = tuple(value)
                if len(items) == count:
                    return items
        return tuple(self.node.unpack(value, self.error_prefix))

    @cython.cfunc
    @cython.exceptval(-1)
    def collect_leaves(self, value: object, leaves: tuple) -> cython.int:
        if self.container is None:
            Py_INCREF(value)
            PyTuple_SET_ITEM(leaves, self.first_index, value)
        else:
            items: tuple = self.get_children(value)
            for index in range(len(self.keys)):
                cython.cast(TreeLayout, self.children[index]).collect_leaves(items[index], leaves)
        return 0

    @cython.cfunc
    def flatten(self, value: object) -> tuple:
        """Return the components of the element `value`."""
        if self.container is None:
            if type(value) is list and len(cython.cast(list, value)) == 1:
                return tuple(value)
            if isinstance(value, (list, tuple, dict)):
                return (get_single_component(value, self.error_prefix),)
            return (value,)
        if self.is_flat:
            return self.get_children(value)
        leaves: tuple = PyTuple_New(self.count)
        self.collect_leaves(value, leaves)
        return leaves

    @cython.cfunc
    def build(self, leaves: list) -> object:
        """Return the element with the components `leaves`. It may be the list `leaves` itself."""
        if self.container is None:
            return leaves[self.first_index]
        items: list = leaves
        if not self.is_flat or self.count != len(leaves):
            items = []
            for child in self.children:
                items.append(cython.cast(TreeLayout, child).build(leaves))
        if self.container is list:
            return items
        if self.container is tuple:
            return tuple(items)
        if self.container is dict:
            return {self.keys[index]: items[index] for index in range(len(items))}
        if self.is_named_tuple:
            return tuple.__new__(self.container, items)
        return self.node.pack(items)


@cython.cfunc
@cython.inline
@cython.exceptval(-1, check=False)
def _try_store_subtree(
    tree: TreeLayout, columns: tuple, record: cython.pointer[Record], value: object
) -> cython.bint:
    """Write `value` to inline columns without flattening it, which would allocate a tuple.

    Return False if `value` needs the general path, which then overwrites any partial result.
    """
    if tree.container is not None:
        return _try_store_children(tree, columns, record, value)
    return try_store_inline(
        cython.cast(Column, PyTuple_GET_ITEM(columns, tree.first_index)), record, value
    )


@cython.cfunc
@cython.exceptval(-1, check=False)
def _try_store_children(
    tree: TreeLayout, columns: tuple, record: cython.pointer[Record], value: object
) -> cython.bint:
    count: cython.Py_ssize_t = PyTuple_GET_SIZE(tree.children)
    position: cython.Py_ssize_t = 0
    key: cython.pointer[PyObject] = cython.NULL
    borrowed_item: cython.pointer[PyObject] = cython.NULL
    if type(value) is tuple or (tree.is_named_tuple and type(value) is tree.container):
        if not tree.is_sequence or PyTuple_GET_SIZE(value) != count:
            return False
        for index in range(count):
            if not _try_store_subtree(
                cython.cast(TreeLayout, PyTuple_GET_ITEM(tree.children, index)),
                columns,
                record,
                cython.cast(object, PyTuple_GET_ITEM(value, index)),
            ):
                return False
        return True
    is_dict: cython.bint = type(value) is dict and tree.container is dict
    if not (is_dict or (type(value) is list and tree.is_sequence)):
        return False
    for index in range(count):
        # Another thread may modify the container, so check its size for each item.
        with cython.critical_section(value):
            if is_dict:
                # Keys are usually interned strings in the declared order, so no lookup is needed.
                if not (
                    PyDict_Size(value) == count
                    and PyDict_Next(
                        value,
                        cython.address(position),
                        cython.address(key),
                        cython.address(borrowed_item),
                    )
                    and key == PyTuple_GET_ITEM(tree.keys, index)
                ):
                    return False
            elif PyList_GET_SIZE(value) == count:
                borrowed_item = PyList_GET_ITEM(value, index)
            else:
                return False
            item = cython.cast(object, borrowed_item)
        if not _try_store_subtree(
            cython.cast(TreeLayout, PyTuple_GET_ITEM(tree.children, index)), columns, record, item
        ):
            return False
    return count > 0


MAX_POOL_BYTES = 512 << 10
# A pooled record was last read on the consumer's core, so it is prefetched this many enqueues
# before its reuse.
PREFETCH_DISTANCE = cython.declare(cython.Py_ssize_t, 16)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _get_cells(record: cython.pointer[Record]) -> cython.pointer[Cell]:
    return cython.cast(cython.pointer[Cell], record + 1)


@cython.cfunc
@cython.exceptval(check=False)
def release_cells(record: cython.pointer[Record]) -> cython.void:
    """Drop the references of `record`. Called outside the lock, since finalizers may run."""
    for index in range(record.cell_count):
        Py_XDECREF(_get_cells(record)[index].owner)
        Py_XDECREF(_get_cells(record)[index].source)


@cython.cfunc
@cython.exceptval(check=False)
def free_record(record: cython.pointer[Record]) -> cython.void:
    release_cells(record)
    PyMem_Free(record)


@cython.no_gc
@cython.cclass
class RecordPool(FreeList):
    """Recycles records of one size. Callers do not hold the lock."""

    def __init__(self, record_size: cython.Py_ssize_t, lock: object) -> None:
        self.lock = lock
        self.record_size = record_size
        self.max_count = MAX_POOL_BYTES // record_size

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def take(self) -> cython.pointer[Record]:
        """Return an uninitialized record, or NULL if the pool is empty."""
        record: cython.pointer[Record] = cython.NULL
        with cython.critical_section(self.lock):
            if self.count:
                self.count -= 1
                record = self.records[self.count]
                upcoming = self.records[max(self.count - PREFETCH_DISTANCE, 0)]
                for offset in range(0, min(self.record_size, 256) + 63, 64):
                    prefetch(cython.cast(cython.p_char, upcoming) + offset, 1)
        return record

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def release(
        self, records: cython.pointer[cython.pointer[Record]], count: cython.Py_ssize_t
    ) -> cython.void:
        resized: cython.p_void = cython.NULL
        with cython.critical_section(self.lock):
            if self.count + count > self.allocated and self.allocated < self.max_count:
                allocated: cython.Py_ssize_t = min(2 * (self.count + count), self.max_count)
                resized = PyMem_Realloc(self.records, allocated * cython.sizeof(cython.p_void))
                if resized != cython.NULL:
                    self.count_bytes((allocated - self.allocated) * self.record_size)
                    self.records = cython.cast(cython.pointer[cython.pointer[Record]], resized)
                    self.allocated = allocated
            kept_count: cython.Py_ssize_t = min(count, self.allocated - self.count)
            for index in range(kept_count):
                self.records[self.count + index] = records[index]
            self.count += kept_count
            self.was_used = True
        for index in range(kept_count, count):
            PyMem_Free(records[index])
        if resized != cython.NULL:
            self.enforce_limit()

    @cython.cfunc
    @cython.exceptval(check=False)
    def evict(self) -> cython.bint:
        with cython.critical_section(self.lock):
            if self.allocated == 0:
                return False
            for index in range(self.count):
                PyMem_Free(self.records[index])
            PyMem_Free(self.records)
            self.count_bytes(-self.allocated * self.record_size)
            self.records = cython.NULL
            self.count = self.allocated = 0
        return True


@cython.final
@cython.no_gc_clear
@cython.cclass
class Layout:
    """The offsets of an element's components in a record, and the operations on such records."""

    def __init__(self, spec: ElementSpec, padding: Padding, lock: object) -> None:
        self.lock = lock
        self.tree = TreeLayout(spec.structure, spec.display_name)
        is_sequence = self.tree.is_flat and spec.structure.container in (list, tuple)
        self.tuple_size = self.tree.count if is_sequence else -1
        column: Column
        columns, slab_columns = [], []
        self.record_size = cython.sizeof(Record)
        for component, fill in zip(spec.components, padding.fill_values, strict=True):
            column = Column(component, fill, padding.multiple, lock)
            columns.append(column)
            self.min_bytes += column.min_bytes
            self.has_unknown_rank |= column.rank < 0
            if column.storage == SLAB:
                slab_columns.append(column)
                self.slab_bytes += column.min_bytes
            if column.storage != INLINE:
                column.offset = self.record_size
                self.record_size += cython.sizeof(Cell)
                self.cell_count += 1
        for column in columns:
            if column.storage == INLINE:
                alignment: cython.Py_ssize_t = column.dtype.alignment
                column.offset = (self.record_size + alignment - 1) // alignment * alignment
                self.record_size = column.offset + column.min_bytes
        self.columns = tuple(columns)
        self.slab_columns = tuple(slab_columns)
        self.has_slabs = bool(slab_columns)
        self.is_inline = self.cell_count == 0
        self.record_pool = RecordPool(self.record_size, lock)

    def __dealloc__(self) -> None:
        if self.record_pool is not None:
            self.record_pool.retire()

    @cython.cfunc
    @cython.exceptval(-1)
    def recycle(
        self, records: cython.pointer[cython.pointer[Record]], count: cython.Py_ssize_t
    ) -> cython.int:
        """Release records that were dequeued, and keep them for reuse. Called outside the lock."""
        for index in range(count if self.cell_count else 0):
            release_cells(records[index])
        self.record_pool.release(records, count)
        return 0

    @cython.cfunc
    def new_record(self) -> cython.pointer[Record]:
        """Return a record with empty cells, which the caller owns."""
        record: cython.pointer[Record] = self.record_pool.take()
        if record == cython.NULL:
            record = cython.cast(cython.pointer[Record], PyMem_Malloc(self.record_size))
            if record == cython.NULL:
                raise MemoryError
        record.nbytes = 0
        record.is_filling = False
        record.cell_count = self.cell_count
        for index in range(self.cell_count):
            _get_cells(record)[index] = Cell(cython.NULL, cython.NULL, cython.NULL)
        return record

    @cython.cfunc
    @cython.exceptval(-1)
    def write(self, record: cython.pointer[Record], element: object) -> cython.int:
        if type(element) is tuple and len(cython.cast(tuple, element)) == self.tuple_size:
            return write_components(self.columns, record, cython.cast(tuple, element))
        if self.is_inline and _try_store_subtree(self.tree, self.columns, record, element):
            record.nbytes += self.min_bytes
            return 0
        return write_components(self.columns, record, self.tree.flatten(element))

    @cython.cfunc
    def capture(self, element: object) -> cython.pointer[Record]:
        """Validate `element`, and return it as a new record. Slab rows are copied later."""
        record: cython.pointer[Record] = self.new_record()
        is_written: cython.bint = False
        try:
            self.write(record, element)
            is_written = True
        finally:
            if not is_written:
                free_record(record)
        return record

    @cython.cfunc
    def clone(self, record: cython.pointer[Record]) -> cython.pointer[Record]:
        """Return a new record that shares the arrays of `record`. Called under the lock."""
        clone = cython.cast(cython.pointer[Record], PyMem_Malloc(self.record_size))
        if clone == cython.NULL:
            raise MemoryError
        memcpy(clone, record, self.record_size)
        for index in range(self.cell_count):
            Py_XINCREF(_get_cells(clone)[index].owner)
            _get_cells(clone)[index].source = cython.NULL
        return clone

    @cython.cfunc
    def split_rows(self, rows: object) -> list:
        """Validate a batch, and return an array of rows for each component."""
        values: tuple = self.tree.flatten(rows)
        arrays: list = []
        for index in range(len(values)):
            column: Column = self.columns[index]
            arrays.append(column.as_rows(values[index]))
            expected, count = len(arrays[0]), len(arrays[index])
            if count != expected:
                problem = f"expected {expected} rows, like the first component, got {count}"
                raise InvalidArgumentError(column.component.format_error(problem))
        return arrays

    @cython.cfunc
    @cython.exceptval(-1)
    def pin_shapes(self, record: cython.pointer[Record]) -> cython.int:
        """Replace the uncopied arrays with private views that cannot be reshaped during a wait."""
        column: Column
        for column in self.slab_columns:
            source = column.get_cell(record).source
            if source != cython.NULL:
                column.write(record, cython.cast(object, source)[...])
        return 0

    @cython.cfunc
    @cython.exceptval(-1)
    def claim_rows(
        self,
        record: cython.pointer[Record],
        slab_rows: cython.Py_ssize_t,
        preceding_count: cython.Py_ssize_t,
    ) -> cython.int:
        """Assign slab rows to `record`, which follows `preceding_count` others.

        Called under the lock.
        """
        column: Column
        for column in self.slab_columns:
            column.claim_row(record, slab_rows, preceding_count)
        return 0

    @cython.cfunc
    @cython.exceptval(-1)
    def fill_rows(
        self, records: cython.pointer[cython.pointer[Record]], count: cython.Py_ssize_t
    ) -> cython.int:
        """Copy the producer's arrays into the claimed rows. Called outside the lock."""
        column: Column
        cell: cython.pointer[Cell]
        for column in self.slab_columns:
            contiguous_count: cython.Py_ssize_t = 0
            for index in range(count):
                cell = column.get_cell(records[index])
                if cell.source == cython.NULL:
                    continue
                source: cnp.ndarray = cython.cast(cnp.ndarray, cell.source)
                if column.can_narrow(source):
                    narrow_floats(cell.row, source)
                    Py_CLEAR(cell.source)
                elif (
                    not column.matches_shape(source, 0)
                    or cnp.PyArray_NBYTES(source) != column.min_bytes
                ):
                    raise RuntimeError(column.component.format_error("reshaped during the enqueue"))
                elif cnp.PyArray_IS_C_CONTIGUOUS(source):
                    contiguous_count += 1
                else:
                    try:
                        copy_array(cell.row, source, column.dtype)
                    except (MemoryError, SystemError):
                        # NumPy reports some allocation failures as SystemError.
                        # The record may already be in a queue, so its row has to be filled.
                        _copy_items(cell.row, source, cnp.PyArray_BYTES(source), 0)
                    Py_CLEAR(cell.source)
            _copy_sources(column, records, count, contiguous_count * column.min_bytes)
        return 0

    @cython.cfunc
    @cython.exceptval(-1)
    def fill_stored(
        self, records: cython.pointer[cython.pointer[Record]], count: cython.Py_ssize_t
    ) -> cython.int:
        """Call `fill_rows` for records that are already stored. A consumer may then free them."""
        try:
            return self.fill_rows(records, count)
        finally:
            with cython.critical_section(self.lock):
                for index in range(count):
                    records[index].is_filling = False

    @cython.cfunc
    @cython.exceptval(-1)
    def unshare(self, record: cython.pointer[Record]) -> cython.int:
        """Replace the arrays of `record`, which the caller owns, with copies. Outside the lock."""
        column: Column
        for column in self.columns:
            cell: cython.pointer[Cell] = column.get_cell(record)
            if column.storage == BOXED:
                column.adopt(record, cython.cast(object, cell.owner).copy())
            elif column.storage == SLAB:
                with cython.critical_section(self.lock):
                    block: MemoryBlock = column.slab_pool.take(column.min_bytes)
                memcpy(block.data, cell.row, column.min_bytes)
                Py_INCREF(block)
                Py_XDECREF(cell.owner)
                cell.owner, cell.row = cython.cast(cython.pointer[PyObject], block), block.data
        return 0

    @cython.cfunc
    @cython.exceptval(-1)
    def retire(self) -> cython.int:
        """Free the pooled memory, once no more elements will be stored."""
        column: Column
        for column in self.columns:
            column.retire()
        self.record_pool.evict()
        return 0


@cython.cfunc
@cython.exceptval(check=False)
def _copy_items(
    target: cython.p_char, source: cnp.ndarray, source_data: cython.p_char, axis: cython.int
) -> cython.p_char:
    """Copy the subarray at `source_data` in C order without allocating. Return the end address."""
    if axis == cnp.PyArray_NDIM(source):
        memcpy(target, source_data, cnp.PyArray_ITEMSIZE(source))
        return target + cnp.PyArray_ITEMSIZE(source)
    stride: cython.Py_ssize_t = cnp.PyArray_STRIDE(source, axis)
    for index in range(cnp.PyArray_DIM(source, axis)):
        target = _copy_items(target, source, source_data + index * stride, axis + 1)
    return target


@cython.cfunc
@cython.exceptval(check=False)
def _copy_sources(
    column: Column,
    records: cython.pointer[cython.pointer[Record]],
    count: cython.Py_ssize_t,
    nbytes: cython.Py_ssize_t,
) -> cython.void:
    cell: cython.pointer[Cell]
    thread_state: cython.p_void = release_gil_if_large(nbytes)
    for index in range(count):
        cell = column.get_cell(records[index])
        if cell.source != cython.NULL:
            memcpy(cell.row, get_array_data(cell.source), column.min_bytes)
    reacquire_gil(thread_state)
    for index in range(count):
        Py_CLEAR(column.get_cell(records[index]).source)
