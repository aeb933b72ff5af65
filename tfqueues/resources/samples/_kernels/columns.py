"""Converts, stores and gathers the rows of one column of a `SampleStore`.

Between calls, the rows of a column are a *block*, in one of three forms: an array with one row for
each sample, a list of arrays, or a tuple of a list of flat chunks and a matrix of the rows' shapes.
"""

from __future__ import annotations

import mmap

import cython
import cython.cimports.numpy as cnp
import numpy as np
from cython.cimports.libc.stdint import int32_t, int64_t, uint64_t
from cython.cimports.posix.mman import MADV_DONTNEED, madvise
from cython.cimports.tfqueues._kernels.storage.column import Column, cast_list
from cython.cimports.tfqueues._kernels.storage.gather import BATCH, assemble_result_copy
from cython.cimports.tfqueues._kernels.storage.layout import TreeLayout
from cython.cimports.tfqueues._kernels.storage.memory import (
    BlockPool,
    MemoryBlock,
    copy_array,
    is_plain_copy,
    make_view,
    new_array,
)
from cython.cimports.tfqueues._kernels.storage.structs import BOXED, MAX_DIMS, Record
from cython.cimports.tfqueues._kernels.waiting.metrics import fetch_add
from cython.cimports.tfqueues.resources.samples._kernels.columns import MIN_LARGE_ROW_BYTES
from cython.cimports.tfqueues.resources.staging._kernels.keyed_store import KeyedEntry
from cython.cimports.tfqueues.resources.staging._kernels.store import StagingStore

from tfqueues._kernels.storage.gather import ScatteredRows
from tfqueues._specs.structure import LEAF
from tfqueues.errors import InvalidArgumentError, ResourceExhaustedError
from tfqueues.resources.queues._kernels.store import ReceivedBlock
from tfqueues.resources.samples._layouts import list_rows

cnp.import_array()

INT64 = cython.declare(cnp.dtype, cnp.PyArray_DescrFromType(cnp.NPY_INT64))
INT32 = cython.declare(cnp.dtype, cnp.PyArray_DescrFromType(cnp.NPY_INT32))
INTP = cython.declare(cnp.dtype, cnp.PyArray_DescrFromType(cnp.NPY_INTP))
SINGLE_LEAF_LAYOUT = cython.declare(TreeLayout, TreeLayout(LEAF, ""))
# This many large rows share a block, which then gets huge pages. With a block for each row, page
# faults take longer than the copies.
CHUNK_ROW_COUNT = cython.declare(cython.Py_ssize_t, 8)
# A pool keeps only this many bytes of such blocks, but a few blocks of any size. So the rows of a
# larger call share `LARGE_CALL_CHUNK_COUNT` blocks.
MIN_LARGE_CALL_BYTES = cython.declare(cython.Py_ssize_t, 128 << 20)
LARGE_CALL_CHUNK_COUNT = cython.declare(cython.Py_ssize_t, 3)
# `malloc` may return a larger array's pages to the system, so that each batch has page faults.
MIN_POOLED_BATCH_BYTES = cython.declare(cython.Py_ssize_t, 256 << 10)
# From this size on, small int64 rows are sent as int32 if their values fit, as tokens do.
MIN_NARROWED_BYTES = cython.declare(cython.Py_ssize_t, 256 << 10)
ROW_ALIGNMENT = cython.declare(cython.Py_ssize_t, 64)
INT32_OFFSET = cython.declare(uint64_t, 1 << 31)  # Maps the range of int32 to that of uint32.
PAGE_BYTES = cython.declare(cython.Py_ssize_t, mmap.PAGESIZE)
# The blocks of a process keep this many bytes that no row uses, or this share of `memory_limit`,
# since a block is reused only if it is intact. Further pages return to the operating system.
MAX_UNUSED_BYTES = cython.declare(cython.Py_ssize_t, 128 << 20)
MEMORY_LIMIT_DIVISOR = cython.declare(cython.Py_ssize_t, 8)

_unused_bytes = cython.declare(cython.Py_ssize_t, 0)


@cython.ccall
def convert_rows(column: Column, value: object) -> object:
    """Validate a user's rows, and return an array or a list of arrays that may share memory."""
    is_sequence: cython.bint = type(value) is list or type(value) is tuple
    is_large: cython.bint = (
        column.rank > 0 and column.min_bytes >= MIN_LARGE_ROW_BYTES and not column.holds_references
    )
    if column.has_fixed_shape and not (is_sequence and is_large):
        array = cast_list(value, column.dtype) if type(value) is list and not column.rank else None
        array = column.as_rows(value) if array is None else array
        return list(array) if is_large else array
    rows: list = []
    for row in value if is_sequence else list_rows(column.component, value):
        rows.append(column.as_array(row))
    return rows


@cython.cfunc
def _take_block(pool: BlockPool, nbytes: cython.Py_ssize_t) -> MemoryBlock:
    with cython.critical_section(pool.lock):
        return pool.take(nbytes)


@cython.cfunc
@cython.exceptval(-1, check=False)
def _count_bytes(rows: list) -> cython.Py_ssize_t:
    nbytes: cython.Py_ssize_t = 0
    row: cnp.ndarray
    for row in rows:
        nbytes += cnp.PyArray_NBYTES(row)
    return nbytes


def count_column_bytes(columns: dict) -> int:
    """Return the total size of the columns from `convert_columns`."""
    nbytes = 0
    for rows in columns.values():
        nbytes += _count_bytes(rows) if type(rows) is list else rows.nbytes
    return nbytes


@cython.cfunc
@cython.exceptval(-1, check=False)
def _count_chunk_rows(rows: list) -> cython.Py_ssize_t:
    """Return how many of `rows` share a block, or 0 if they are too small to share one."""
    nbytes: cython.Py_ssize_t = _count_bytes(rows)
    if nbytes < max(len(rows), 1) * MIN_LARGE_ROW_BYTES:
        return 0
    if nbytes < MIN_LARGE_CALL_BYTES:
        return CHUNK_ROW_COUNT
    return (len(rows) + LARGE_CALL_CHUNK_COUNT - 1) // LARGE_CALL_CHUNK_COUNT


@cython.cfunc
def _allocate_values(column: Column, dtype: cnp.dtype, size: cnp.npy_intp) -> cnp.ndarray:
    if size * dtype.itemsize < MIN_POOLED_BATCH_BYTES:
        return new_array(dtype, 1, cython.address(size))
    block: MemoryBlock = _take_block(column.batch_pool, size * dtype.itemsize)
    return make_view(block, block.data, dtype, 1, cython.address(size))


@cython.cfunc
def _concatenate(column: Column, rows: list, shape: tuple, may_share: cython.bint) -> object:
    """Return the items of `rows` as one array, or if `may_share`, possibly as `ScatteredRows`."""
    nbytes: cython.Py_ssize_t = _count_bytes(rows)
    size: cnp.npy_intp = nbytes // column.itemsize
    row: cnp.ndarray
    if may_share and _count_chunk_rows(rows) and cnp.PyTypeNum_ISNUMBER(column.type_number):
        parts: list = []
        for row in rows:
            if cnp.PyArray_SIZE(row):
                parts.append(cnp.PyArray_GETCONTIGUOUS(row))
        return ScatteredRows(parts, shape or (size,))
    values: cnp.ndarray = _allocate_values(column, column.dtype, size)
    target: cython.p_char = cnp.PyArray_BYTES(values)
    for row in rows:
        copy_array(target, row, column.dtype)
        target += cnp.PyArray_NBYTES(row)
    return values.reshape(shape) if shape else values


@cython.cfunc
def _make_chunk_to_send(column: Column, rows: list) -> object:
    """As `_concatenate`, but the result may be int32 instead of int64. See `widen_chunks`."""
    nbytes: cython.Py_ssize_t = _count_bytes(rows)
    if nbytes < MIN_NARROWED_BYTES or column.dtype != INT64 or _count_chunk_rows(rows):
        return _concatenate(column, rows, (), True)
    values: cnp.ndarray = _allocate_values(column, INT32, nbytes // 8)
    target = cython.cast(cython.pointer[int32_t], cnp.PyArray_DATA(values))
    row: cnp.ndarray
    for row in rows:
        if not (cnp.PyArray_ISCARRAY_RO(row) and is_plain_copy(row, INT64)):
            return _concatenate(column, rows, (), True)
        source = cython.cast(cython.pointer[uint64_t], cnp.PyArray_DATA(row))
        count: cython.Py_ssize_t = cnp.PyArray_SIZE(row)
        used_bits: uint64_t = 0
        for index in range(count):
            target[index] = cython.cast(int32_t, source[index])
            used_bits |= source[index] + INT32_OFFSET
        if used_bits >> 32:
            return _concatenate(column, rows, (), True)
        target += count
    return values


def widen_chunks(column: Column, block: object) -> object:
    """Give a received block the dtype of `column` again, in place, and return it."""
    chunks: list = block[0] if type(block) is tuple and column.dtype == INT64 else []
    for index in range(len(chunks)):
        if chunks[index].dtype == INT32:
            values: cnp.ndarray = _allocate_values(column, INT64, chunks[index].size)
            np.copyto(values, chunks[index])
            chunks[index] = values
    return block


@cython.cfunc
def _gather_shapes(column: Column, rows: list) -> cnp.ndarray:
    dims = cython.declare(cnp.npy_intp[2], [len(rows), column.rank])
    shapes: cnp.ndarray = new_array(INT64, 2, dims)
    sizes = cython.cast(cython.pointer[int64_t], cnp.PyArray_DATA(shapes))
    row: cnp.ndarray
    for row in rows:
        for axis in range(column.rank):
            sizes[axis] = cnp.PyArray_DIM(row, axis)
        sizes += column.rank
    return shapes


def pack_rows(column: Column, rows: object) -> object:
    """Return the result of `convert_rows` as a block to send, whose chunks a store can adopt."""
    if type(rows) is not list:
        return rows
    step: cython.Py_ssize_t = _count_chunk_rows(rows) or len(rows) or 1
    chunks: list = []
    for start in range(0, len(rows), step):
        chunks.append(_make_chunk_to_send(column, rows[start : start + step]))
    return chunks, _gather_shapes(column, rows)


def unpack_rows(block: object) -> object:
    """Return a block as an array, or as a list of arrays that share its memory."""
    if type(block) is not tuple:
        return block
    chunks = iter(block[0])
    shapes: cnp.ndarray = np.ascontiguousarray(block[1], np.int64)
    if shapes.ndim != 2 or cnp.PyArray_DIM(shapes, 1) > MAX_DIMS:
        raise ValueError("packed rows must have a matrix of shapes")
    rank: cython.int = cnp.PyArray_DIM(shapes, 1)
    sizes = cython.cast(cython.pointer[int64_t], cnp.PyArray_DATA(shapes))
    dims = cython.declare(cnp.npy_intp[64])
    chunk: cnp.ndarray = None
    offset: cython.Py_ssize_t = 0
    rows: list = []
    for index in range(cnp.PyArray_DIM(shapes, 0)):
        is_empty: cython.bint = False
        for axis in range(rank):
            dims[axis] = sizes[index * rank + axis]
            is_empty |= dims[axis] == 0
        while chunk is None or (offset == cnp.PyArray_NBYTES(chunk) and not is_empty):
            chunk, offset = np.ascontiguousarray(next(chunks, None)), 0
            if chunk.dtype.hasobject:
                raise ValueError("packed rows lack a chunk of numbers")
        row = make_view(chunk, cnp.PyArray_BYTES(chunk) + offset, chunk.dtype, rank, dims)
        offset += cnp.PyArray_NBYTES(row)
        if offset > cnp.PyArray_NBYTES(chunk):
            raise ValueError("the shapes of packed rows exceed their chunk")
        rows.append(row)
    return rows


def convert_columns(display_name: str, columns: dict, values: object) -> tuple:
    """Validate a user's dict of columns. Return the row count, and `convert_rows` of each."""
    if not hasattr(values, "items"):
        raise TypeError(
            f"{display_name}: values must map column names to rows, got {type(values).__name__}."
        )
    row_count: cython.Py_ssize_t = -1
    converted: dict = {}
    for name, value in values.items():
        column: Column = columns.get(name)
        if column is None:
            raise InvalidArgumentError(
                f"{display_name}: values has the column {name!r}, expected one of {list(columns)}."
            )
        rows = converted[name] = convert_rows(column, value)
        if row_count not in (-1, len(rows)):
            problem = f"expected {row_count} rows, like the first column, got {len(rows)}"
            raise InvalidArgumentError(column.component.format_error(problem))
        row_count = len(rows)
    if row_count < 0:
        raise InvalidArgumentError(f"{display_name}: values must have at least one column.")
    return row_count, converted


@cython.cfunc
def _find_received_block(row: cnp.ndarray) -> MemoryBlock:
    """Return the block into which `row` was received, or None."""
    owner: object = row
    while cnp.PyArray_CheckExact(owner):
        owner = cnp.get_array_base(owner)
    return owner.block if type(owner) is ReceivedBlock and cnp.PyArray_ISCARRAY_RO(row) else None


@cython.final
@cython.no_gc
@cython.cclass
class SharedBlock:
    """A block of several large rows, whose pages are released as the rows are freed."""

    block: MemoryBlock
    max_unused_bytes: cython.Py_ssize_t
    unused_bytes: cython.Py_ssize_t  # This block's part of `_unused_bytes`.
    is_page_aligned: cython.bint

    def __cinit__(self, block: MemoryBlock, memory_limit: cython.Py_ssize_t) -> None:
        self.block, self.is_page_aligned = block, block.get_pages() is not None
        self.max_unused_bytes = min(MAX_UNUSED_BYTES, memory_limit // MEMORY_LIMIT_DIVISOR)

    def __dealloc__(self) -> None:
        fetch_add(cython.address(_unused_bytes), -self.unused_bytes, 0)

    @cython.cfunc
    @cython.exceptval(check=False)
    def release_pages(self, start: cython.Py_ssize_t, end: cython.Py_ssize_t) -> cython.void:
        """Record that no row uses the whole pages between two addresses."""
        start += -start & (PAGE_BYTES - 1)
        end = min(end, _get_address(self.block.data) + self.block.size) & -PAGE_BYTES
        if end <= start:
            return
        if _unused_bytes + end - start <= self.max_unused_bytes:
            fetch_add(cython.address(_unused_bytes), end - start, 0)
            fetch_add(cython.address(self.unused_bytes), end - start, 0)
            return
        if self.is_page_aligned:  # A device may have pinned the pages that are replaced.
            self.block.pool = None
        madvise(cython.cast(cython.p_void, start), end - start, MADV_DONTNEED)


@cython.final
@cython.no_gc
@cython.cclass
class PageRange:
    """Releases its pages when it is freed. It is a stored row's base, or a page between rows."""

    shared: SharedBlock
    start: cython.Py_ssize_t
    end: cython.Py_ssize_t
    first_page: PageRange  # Of a row: the pages that its neighbors may use too.
    last_page: PageRange

    @property
    def block(self) -> MemoryBlock:
        return self.shared.block

    def __dealloc__(self) -> None:
        if self.shared is not None:
            self.shared.release_pages(self.start, self.end)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _get_address(data: cython.p_char) -> cython.Py_ssize_t:
    return cython.cast(cython.Py_ssize_t, data)


@cython.cfunc
def _make_range(shared: SharedBlock, start: cython.Py_ssize_t, end: cython.Py_ssize_t) -> PageRange:
    pages: PageRange = PageRange.__new__(PageRange)
    pages.shared, pages.start, pages.end = shared, start, end
    return pages


@cython.cfunc
@cython.exceptval(-1, check=False)
def _divide_blocks(copies: list, memory_limit: cython.Py_ssize_t) -> cython.int:
    """Give each view of a block a `PageRange` as its base. A block's views are in address order."""
    last_pages: dict = {}  # By block, the page in which its last row so far ends.
    page: PageRange
    for position in range(len(copies)):
        row: cnp.ndarray = copies[position]
        block: MemoryBlock = cnp.get_array_base(row)
        if block is None:
            continue
        start: cython.Py_ssize_t = _get_address(cnp.PyArray_BYTES(row))
        end: cython.Py_ssize_t = start + cnp.PyArray_NBYTES(row)
        page = last_pages.get(block)
        if page is None:
            address: cython.Py_ssize_t = _get_address(block.data)
            page = _make_range(SharedBlock(block, memory_limit), address, address)
        page.shared.release_pages(page.end, start)
        pages: PageRange = _make_range(page.shared, start, end)
        pages.first_page = page
        pages.last_page = _make_range(page.shared, end & -PAGE_BYTES, end + (-end & PAGE_BYTES - 1))
        last_pages[block] = pages.last_page
        copies[position] = make_view(
            pages, cnp.PyArray_BYTES(row), row.descr, cnp.PyArray_NDIM(row), cnp.PyArray_DIMS(row)
        )
    for page in last_pages.values():
        page.shared.release_pages(page.end, page.end + page.shared.block.size)
    return 0


@cython.cfunc
def _copy_rows(column: Column, rows: list, memory_limit: cython.Py_ssize_t) -> list:
    """Return a copy of each row that no other code can change."""
    copies: list = []
    chunk_row_count: cython.Py_ssize_t = _count_chunk_rows(rows)
    shared_block: MemoryBlock = None
    offset: cython.Py_ssize_t = 0
    for position in range(len(rows)):
        row: cnp.ndarray = rows[position]
        nbytes: cython.Py_ssize_t = cnp.PyArray_NBYTES(row)
        dims: cython.pointer[cnp.npy_intp] = cnp.PyArray_DIMS(row)
        if nbytes < MIN_LARGE_ROW_BYTES or not chunk_row_count:
            copy: cnp.ndarray = new_array(column.dtype, column.rank, dims)
        elif (block := _find_received_block(row)) is not None:
            copies.append(make_view(block, cnp.PyArray_BYTES(row), column.dtype, column.rank, dims))
            continue
        else:
            if shared_block is None or offset + nbytes > shared_block.size:
                size = _count_bytes(rows[position : position + chunk_row_count])
                size += chunk_row_count * ROW_ALIGNMENT
                shared_block, offset = _take_block(column.slab_pool, size), 0
            data: cython.p_char = shared_block.data + offset
            copy = make_view(shared_block, data, column.dtype, column.rank, dims)
            offset += nbytes + (-nbytes & (ROW_ALIGNMENT - 1))
        copy_array(cnp.PyArray_BYTES(copy), row, column.dtype)
        copies.append(copy)
    if chunk_row_count:
        _divide_blocks(copies, memory_limit)
    return copies


@cython.cfunc
@cython.exceptval(-1, check=False)
def write_rows(
    store: StagingStore, index: cython.Py_ssize_t, rows: object, entries: list
) -> cython.int:
    """Copy the result of `convert_rows` to the column `index` of entries that are not stored."""
    column: Column = store.get_column(index)
    copies: list = _copy_rows(column, rows, store.memory_limit) if type(rows) is list else None
    for position in range(len(entries)):
        record: cython.pointer[Record] = cython.cast(KeyedEntry, entries[position]).record
        nbytes: cython.Py_ssize_t = column.min_bytes
        if copies is None:
            column.write_row(record, rows, position)
        else:
            column.adopt(record, copies[position])
            nbytes = cnp.PyArray_NBYTES(copies[position])
        if column.string_type is not None:
            strings = cnp.PyArray_BYTES(rows) + position * cnp.PyArray_STRIDE(rows, 0)
            nbytes = column.count_bytes(strings, cnp.PyArray_SIZE(rows) // len(entries))
        store.get_sizes(record)[index] = nbytes
        record.nbytes += nbytes
        if record.nbytes > store.memory_limit:
            raise ResourceExhaustedError(
                f"{store.display_name}: a row of {record.nbytes} bytes exceeds "
                f"memory_limit={store.memory_limit}."
            )
    return 0


@cython.cfunc
def gather_rows(
    store: StagingStore, index: cython.Py_ssize_t, entries: list, may_share: cython.bint
) -> object:
    """Return the column `index` of `entries` as a block, which is a copy unless `may_share`."""
    column: Column = store.get_column(index)
    entry: KeyedEntry
    if column.storage == BOXED and not column.holds_references:
        rows: list = []
        for entry in entries:
            rows.append(cython.cast(object, column.get_cell(entry.record).owner))
        if column.has_fixed_shape:
            return _concatenate(column, rows, (len(rows),) + column.component.shape, may_share)  # noqa: RUF005
        chunk = (
            _make_chunk_to_send(column, rows)
            if may_share
            else _concatenate(column, rows, (), False)
        )
        return [chunk], _gather_shapes(column, rows)
    count: cnp.npy_intp = len(entries)
    addresses: cnp.ndarray = new_array(INTP, 1, cython.address(count))
    records = cython.cast(cython.pointer[cython.pointer[Record]], cnp.PyArray_DATA(addresses))
    for position in range(count):
        records[position] = cython.cast(KeyedEntry, entries[position]).record
    return assemble_result_copy(
        SINGLE_LEAF_LAYOUT, store.single_columns[index], records, count, BATCH
    )
