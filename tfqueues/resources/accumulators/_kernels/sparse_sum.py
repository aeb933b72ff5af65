"""The store and compiled methods of `SparseConditionalAccumulator`.

The rows of the sum are stored in arrival order. An open-addressing hash table maps the index of a
row in the dense array to its row number in that order.
"""

from dataclasses import replace

import cython
import cython.cimports.numpy as cnp
import numpy as np
from cython.cimports.libc.stdint import INT64_MAX, UINT32_MAX, int64_t, uint32_t, uint64_t
from cython.cimports.libc.string import memcpy, memset
from cython.cimports.tfqueues._kernels.capi import prefetch
from cython.cimports.tfqueues._kernels.storage.column import Column
from cython.cimports.tfqueues._kernels.storage.memory import new_array
from cython.cimports.tfqueues._kernels.waiting.gil import reacquire_gil, release_gil_if_large
from cython.cimports.tfqueues.resources.accumulators._kernels.arithmetic import (
    Precision,
    add_to_sum,
    allocate_pooled_array,
    as_contiguous,
    cast_sum,
    divide_sum,
    get_precision,
    get_sum_dtype,
    start_sum,
)
from cython.cimports.tfqueues.resources.accumulators._kernels.store import (
    AccumulatorCore,
    AccumulatorStore,
)

from tfqueues._specs.component import Component
from tfqueues._specs.shapes import exceeds_size_limit, format_shape
from tfqueues.errors import InvalidArgumentError, ResourceExhaustedError
from tfqueues.resources.accumulators._gradients import (
    IndexedSlices,
    SparseGradient,
    check_dense_shape,
)

cnp.import_array()

# `gradient_count` is the number of gradients that included the row, and `last_gradient` is the
# position of the last of them in the current sum.
RowHeader = cython.struct(
    index=int64_t, gradient_count=cython.Py_ssize_t, last_gradient=cython.Py_ssize_t
)

GOLDEN_RATIO = cython.declare(uint64_t, 0x9E3779B97F4A7C15)
# The number of rows by which prefetching runs ahead.
PREFETCH_DISTANCE = cython.declare(cython.Py_ssize_t, 16)
INT64 = cython.declare(cnp.dtype, np.dtype(np.int64))
BYTE = cython.declare(cnp.dtype, np.dtype(np.uint8))


@cython.final
@cython.cclass
class AlignedBuffer:
    """A growable, 64-byte-aligned buffer that is reused after each take."""

    buffer: cnp.ndarray
    data: cython.p_char
    size: cython.Py_ssize_t

    @cython.cfunc
    @cython.exceptval(-1)
    def reserve_bytes(
        self, size: cython.Py_ssize_t, preserved_bytes: cython.Py_ssize_t
    ) -> cython.int:
        """Grow the buffer to at least `size` bytes, preserving the first `preserved_bytes`."""
        if size <= self.size and self.buffer is not None:
            return 0
        size = max(size, 2 * self.size)
        length: cnp.npy_intp = size + 64
        buffer: cnp.ndarray = new_array(BYTE, 1, cython.address(length))
        data: cython.p_char = cnp.PyArray_BYTES(buffer)
        data += -cython.cast(cython.size_t, data) & 63
        if preserved_bytes:
            thread_state: cython.p_void = release_gil_if_large(preserved_bytes)
            memcpy(data, self.data, preserved_bytes)
            reacquire_gil(thread_state)
        self.buffer, self.data, self.size = buffer, data, size
        return 0

    @cython.cfunc
    @cython.exceptval(check=False)
    def free_buffer(self) -> cython.void:
        self.buffer, self.data, self.size = None, cython.NULL, 0


@cython.final
@cython.cclass
class SparseAccumulatorStore(AccumulatorStore):
    """The sum of sparse gradients."""

    index_column: Column
    value_column: Column
    declared_shape: tuple
    dense_row_count: int64_t  # The declared first dimension, or -1.
    precision: Precision

    # The shape of the current sum. `dims[0]` is the number of stored rows.
    rank: cython.int
    dims: cnp.npy_intp[64]
    row_size: cython.Py_ssize_t  # Number of values in a row.
    row_bytes: cython.Py_ssize_t
    row_headers: AlignedBuffer
    sums: AlignedBuffer
    table: AlignedBuffer  # 2**table_bits slots. Each is 0 if empty, or a row number plus 1.
    table_bits: cython.int

    def __init__(self, component: Component, is_mean: bool) -> None:
        AccumulatorStore.__init__(self, component.display_name, is_mean)
        indices = Component(component.display_name, "indices", INT64, (None,))
        self.index_column = Column(indices, None, 1, self.lock)
        self.value_column = Column(
            replace(component, label="values", shape=None), None, 1, self.lock
        )
        self.declared_shape = component.shape or ()
        self.dense_row_count = (
            -1
            if not self.declared_shape or self.declared_shape[0] is None
            else self.declared_shape[0]
        )
        self.precision = get_precision(component.dtype)
        self.row_headers, self.sums, self.table = AlignedBuffer(), AlignedBuffer(), AlignedBuffer()

    @cython.cfunc
    def convert_gradient(
        self, grad_indices: object, grad_values: object, grad_shape: object
    ) -> tuple:
        """Validate a gradient, and return its indices and values as contiguous arrays."""
        indices: cnp.ndarray = as_contiguous(self.index_column.as_array(grad_indices))
        values: cnp.ndarray = as_contiguous(self.value_column.as_array(grad_values))
        count: cython.Py_ssize_t = cnp.PyArray_DIM(indices, 0)
        if cnp.PyArray_NDIM(values) == 0 or cnp.PyArray_DIM(values, 0) != count:
            raise self.make_shape_error(f"{count} rows, one for each index", values)
        # An empty array can have a shape for which no result can be allocated.
        if cnp.PyArray_SIZE(values) == 0 and exceeds_size_limit(
            cython.cast(object, values).shape, self.value_column.itemsize
        ):
            raise self.make_shape_error("a shape within the limit of 1 TiB", values)
        for axis in range(1, len(self.declared_shape)):
            size = self.declared_shape[axis]
            if axis >= cnp.PyArray_NDIM(values) or (
                size is not None
                and cython.cast(cnp.npy_intp, size) != cnp.PyArray_DIM(values, axis)
            ):
                raise self.make_shape_error(
                    f"rows of the shape {format_shape(self.declared_shape[1:])}", values
                )
        if grad_shape is not None:
            check_dense_shape(self.display_name, self.declared_shape, grad_shape)
        index_data = cython.cast(cython.pointer[int64_t], cnp.PyArray_DATA(indices))
        max_index: int64_t = INT64_MAX if self.dense_row_count < 0 else self.dense_row_count - 1
        for position in range(count):
            if not 0 <= index_data[position] <= max_index:
                expected = (
                    "0 or more" if self.dense_row_count < 0 else f"in [0, {self.dense_row_count})"
                )
                problem = f"expected indices {expected}, got {index_data[position]}"
                raise InvalidArgumentError(self.index_column.component.format_error(problem))
        return indices, values

    @cython.cfunc
    def make_shape_error(self, expected: str, values: object) -> object:
        problem = f"expected {expected}, got the shape {list(values.shape)}"
        return InvalidArgumentError(self.value_column.component.format_error(problem))

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def get_initial_slot(self, index: uint64_t) -> cython.pointer[uint32_t]:
        """Return the first slot to probe. Adjacent indices get adjacent slots, for locality."""
        mask: uint64_t = (cython.cast(uint64_t, 1) << self.table_bits) - 1
        start: uint64_t = index + ((index >> self.table_bits) * GOLDEN_RATIO >> 32)
        return cython.cast(cython.pointer[uint32_t], self.table.data) + (start & mask)

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def find_slot(self, index: int64_t) -> cython.pointer[uint32_t]:
        """Return the slot that has `index`, or the empty slot where it is to be inserted."""
        row_headers = cython.cast(cython.pointer[RowHeader], self.row_headers.data)
        table = cython.cast(cython.pointer[uint32_t], self.table.data)
        slot: cython.pointer[uint32_t] = self.get_initial_slot(index)
        while slot[0] and row_headers[slot[0] - 1].index != index:
            # Double hashing: a stride that depends on `index` leaves a cluster immediately.
            stride: uint64_t = cython.cast(uint64_t, index) * GOLDEN_RATIO >> 32 | 1
            slot = table + (
                (slot - table + stride) & ((cython.cast(uint64_t, 1) << self.table_bits) - 1)
            )
        return slot

    @cython.cfunc
    @cython.inline
    @cython.exceptval(check=False)
    def prefetch_rows(
        self, indices: cython.pointer[int64_t], remaining_count: cython.Py_ssize_t
    ) -> cython.void:
        """Prefetch the table slot and the row of later items of `indices`."""
        if remaining_count > 2 * PREFETCH_DISTANCE:
            prefetch(self.get_initial_slot(indices[2 * PREFETCH_DISTANCE]))
            row_number: cython.Py_ssize_t = self.get_initial_slot(indices[PREFETCH_DISTANCE])[0]
            if row_number:
                prefetch(self.row_headers.data + (row_number - 1) * cython.sizeof(RowHeader))
                prefetch(self.sums.data + (row_number - 1) * self.row_bytes)

    @cython.cfunc
    @cython.exceptval(-1)
    def rebuild_table(self, max_row_count: cython.Py_ssize_t) -> cython.int:
        table_bits: cython.int = 4
        while cython.cast(cython.Py_ssize_t, 1) << table_bits < 2 * max_row_count:
            table_bits += 1
        nbytes: cython.Py_ssize_t = cython.sizeof(uint32_t) << table_bits
        self.table.reserve_bytes(nbytes, 0)
        self.table_bits = table_bits
        row_headers = cython.cast(cython.pointer[RowHeader], self.row_headers.data)
        thread_state: cython.p_void = release_gil_if_large(nbytes)
        memset(self.table.data, 0, nbytes)
        for row_number in range(self.dims[0]):
            self.find_slot(row_headers[row_number].index)[0] = row_number + 1
        reacquire_gil(thread_state)
        return 0

    @cython.cfunc
    @cython.exceptval(-1)
    def reset_sum(self, values: cnp.ndarray) -> cython.int:
        """Start an empty sum whose rows have the shape of the rows of `values`."""
        previous_row_count: cython.Py_ssize_t = self.dims[0]
        self.rank = cnp.PyArray_NDIM(values)
        self.dims[0] = 0
        self.row_size = 1
        for axis in range(1, self.rank):
            self.dims[axis] = cnp.PyArray_DIM(values, axis)
            self.row_size *= self.dims[axis]
        self.row_bytes = self.row_size * max(self.value_column.itemsize, 4)
        return self.rebuild_table(max(previous_row_count, cnp.PyArray_DIM(values, 0)))

    @cython.cfunc
    @cython.exceptval(-1)
    def reserve_capacity(self, values: cnp.ndarray) -> cython.int:
        """Do every check and allocation for adding `values`, before the sum changes."""
        if self.count == 0:
            self.reset_sum(values)
        elif cnp.PyArray_NDIM(values) != self.rank or not cnp.PyArray_CompareLists(
            cnp.PyArray_DIMS(values) + 1, cython.address(self.dims[1]), self.rank - 1
        ):
            shape: list = []
            for axis in range(1, self.rank):
                shape.append(self.dims[axis])
            raise self.make_shape_error(f"rows of the shape {shape}, as in the current sum", values)
        stored_count: cython.Py_ssize_t = self.dims[0]
        max_row_count: cython.Py_ssize_t = stored_count + cnp.PyArray_DIM(values, 0)
        if max_row_count >= UINT32_MAX:
            raise ResourceExhaustedError(
                f"{self.display_name}: the sum must have fewer than 2**32 - 1 rows, "
                f"got {max_row_count}."
            )
        self.row_headers.reserve_bytes(
            max_row_count * cython.sizeof(RowHeader), stored_count * cython.sizeof(RowHeader)
        )
        self.sums.reserve_bytes(max_row_count * self.row_bytes, stored_count * self.row_bytes)
        if 4 * max_row_count > cython.cast(cython.Py_ssize_t, 3) << self.table_bits:
            self.rebuild_table(max_row_count)
        return 0

    @cython.cfunc
    @cython.exceptval(-1)
    def add_gradient(self, gradient: tuple) -> cython.int:
        values: cnp.ndarray = gradient[1]
        count: cython.Py_ssize_t = cnp.PyArray_DIM(gradient[0], 0)
        if cnp.PyArray_NDIM(values) == 0 or cnp.PyArray_DIM(values, 0) != count:
            # Another thread has reshaped `values` since it was validated.
            raise self.make_shape_error(f"{count} rows, one for each index", values)
        self.reserve_capacity(values)
        indices = cython.cast(cython.pointer[int64_t], cnp.PyArray_DATA(gradient[0]))
        terms: cython.p_char = cnp.PyArray_BYTES(values)
        term_bytes: cython.Py_ssize_t = self.row_size * self.value_column.itemsize
        row_headers = cython.cast(cython.pointer[RowHeader], self.row_headers.data)
        row_number: cython.Py_ssize_t
        thread_state: cython.p_void = release_gil_if_large(
            count * (term_bytes + cython.sizeof(RowHeader))
        )
        for position in range(count):
            self.prefetch_rows(indices + position, count - position)
            index: int64_t = indices[position]
            slot: cython.pointer[uint32_t] = self.find_slot(index)
            if slot[0]:
                row_number = slot[0] - 1
                row_headers[row_number].gradient_count += (
                    row_headers[row_number].last_gradient != self.count
                )
                row_headers[row_number].last_gradient = self.count
                add_to_sum(
                    self.precision,
                    self.sums.data + row_number * self.row_bytes,
                    terms,
                    self.row_size,
                )
            else:
                row_number = self.dims[0]
                self.dims[0] = slot[0] = row_number + 1
                row_headers[row_number] = RowHeader(index, 1, self.count)
                start_sum(
                    self.precision,
                    self.sums.data + row_number * self.row_bytes,
                    terms,
                    self.row_size,
                )
            terms += term_bytes
        reacquire_gil(thread_state)
        return 0

    @cython.cfunc
    def get_sorted_indices(self) -> cnp.ndarray:
        result: cnp.ndarray = allocate_pooled_array(
            self.index_column.batch_pool, INT64, 1, self.dims
        )
        indices = cython.cast(cython.pointer[int64_t], cnp.PyArray_DATA(result))
        row_headers = cython.cast(cython.pointer[RowHeader], self.row_headers.data)
        is_ascending: cython.bint = True
        for row_number in range(self.dims[0]):
            indices[row_number] = row_headers[row_number].index
            is_ascending &= row_number == 0 or indices[row_number - 1] < indices[row_number]
        if not is_ascending:
            cnp.PyArray_Sort(result, 0, cnp.NPY_QUICKSORT)
        return result

    @cython.cfunc
    def reduce_rows(self, sorted_indices: cnp.ndarray) -> cnp.ndarray:
        """Return the reduced rows at `sorted_indices`, in the declared dtype."""
        dtype: cnp.dtype = get_sum_dtype(self.precision)
        result: cnp.ndarray = allocate_pooled_array(
            self.value_column.batch_pool, dtype, self.rank, self.dims
        )
        target: cython.p_char = cnp.PyArray_BYTES(result)
        indices = cython.cast(cython.pointer[int64_t], cnp.PyArray_DATA(sorted_indices))
        row_headers = cython.cast(cython.pointer[RowHeader], self.row_headers.data)
        count: cython.Py_ssize_t = self.dims[0]
        thread_state: cython.p_void = release_gil_if_large(count * self.row_bytes)
        for position in range(count):
            self.prefetch_rows(indices + position, count - position)
            row_number: cython.Py_ssize_t = self.find_slot(indices[position])[0] - 1
            divisor: cython.Py_ssize_t = (
                row_headers[row_number].gradient_count if self.is_mean else 1
            )
            total: cython.p_char = self.sums.data + row_number * self.row_bytes
            divide_sum(self.precision, target, total, self.row_size, divisor)
            target += self.row_bytes
        reacquire_gil(thread_state)
        return cast_sum(result, self.value_column.dtype)

    @cython.cfunc
    def reduce_sum(self, result_type: object) -> object:
        indices: cnp.ndarray = self.get_sorted_indices()
        values: cnp.ndarray = self.reduce_rows(indices)
        rank: cnp.npy_intp = self.rank
        shape: cnp.ndarray = new_array(INT64, 1, cython.address(rank))
        sizes = cython.cast(cython.pointer[int64_t], cnp.PyArray_DATA(shape))
        for axis in range(rank):
            sizes[axis] = self.dims[axis] if axis else self.dense_row_count
        fields = (
            (values, indices, shape) if result_type is IndexedSlices else (indices, values, shape)
        )
        return tuple.__new__(result_type, fields)

    @cython.cfunc
    def copy_sum(self) -> list:
        """Return the `(index, gradient_count)` pair of each row, and the sums of the rows."""
        row_headers = cython.cast(cython.pointer[RowHeader], self.row_headers.data)
        row_metadata: cnp.ndarray = np.empty((self.dims[0], 2), INT64)
        pairs = cython.cast(cython.pointer[int64_t], cnp.PyArray_DATA(row_metadata))
        for row_number in range(self.dims[0]):
            pairs[2 * row_number], pairs[2 * row_number + 1] = (
                row_headers[row_number].index,
                row_headers[row_number].gradient_count,
            )
        sums: cnp.ndarray = new_array(get_sum_dtype(self.precision), self.rank, self.dims)
        memcpy(cnp.PyArray_DATA(sums), self.sums.data, cnp.PyArray_NBYTES(sums))
        return [row_metadata, sums]

    @cython.cfunc
    @cython.exceptval(-1)
    def restore_sum(self, arrays: list) -> cython.int:
        saved_metadata, values = arrays
        row_metadata: cnp.ndarray = np.array(saved_metadata, INT64, order="C").reshape(
            len(values), 2
        )
        sums: cnp.ndarray = np.array(values, get_sum_dtype(self.precision), order="C")
        zeros = np.zeros(np.shape(sums), self.value_column.dtype)
        indices = self.convert_gradient(row_metadata[:, 0], zeros, None)[0]
        if len(np.unique(indices)) < len(indices) or (row_metadata[:, 1] < 1).any():
            raise ValueError("a saved row has a duplicate index or a gradient count below 1")
        new_store: SparseAccumulatorStore = SparseAccumulatorStore(
            replace(self.value_column.component, shape=None), False
        )
        new_store.reserve_capacity(sums)
        row_headers = cython.cast(cython.pointer[RowHeader], new_store.row_headers.data)
        pairs = cython.cast(cython.pointer[int64_t], cnp.PyArray_DATA(row_metadata))
        for row_number in range(cnp.PyArray_DIM(sums, 0)):
            row_headers[row_number] = RowHeader(
                pairs[2 * row_number], pairs[2 * row_number + 1], -1
            )
        memcpy(new_store.sums.data, cnp.PyArray_DATA(sums), cnp.PyArray_NBYTES(sums))
        new_store.dims[0] = cnp.PyArray_DIM(sums, 0)
        new_store.rebuild_table(new_store.dims[0])
        self.row_headers, self.sums = new_store.row_headers, new_store.sums
        self.table, self.table_bits = new_store.table, new_store.table_bits
        self.rank, self.dims = new_store.rank, new_store.dims
        self.row_size, self.row_bytes = new_store.row_size, new_store.row_bytes
        return 0

    @cython.cfunc
    @cython.exceptval(-1)
    def free_memory(self) -> cython.int:
        self.row_headers.free_buffer()
        self.sums.free_buffer()
        self.table.free_buffer()
        self.index_column.retire()
        return self.value_column.retire()


@cython.cclass
class SparseAccumulatorCore(AccumulatorCore):
    """The compiled methods of `SparseConditionalAccumulator`."""

    def apply_grad(
        self,
        grad_indices: object,
        grad_values: object,
        grad_shape: object = None,
        local_step: object = None,
        timeout: object = None,
    ) -> object:
        """Add a sparse gradient, unless it is stale. If this raises, nothing was added.

        Args:
            grad_indices: The row indices, in any order. Rows with the same index are summed.
            grad_values: An array with one row for each index.
            grad_shape: The shape of the dense array, which is checked against the declared shape,
                or None.
            local_step: The step at which the gradient was computed. The gradient is dropped if this
                is less than `global_step`. None is never stale.
            timeout: Maximum seconds to wait. None waits indefinitely, and 0 does not wait. The call
                waits only while another call has access to the sum.

        Returns:
            True if the gradient was added, and False if it was dropped as stale.

        Raises:
            InvalidArgumentError: An index is out of range, or a shape does not match the declared
                shape or the rows in the current sum.
            TypeError: The indices are not integers, or the values cannot be converted.
            ResourceExhaustedError: The sum would have 2**32 - 1 rows or more.
            DeadlineExceededError: `timeout` expired.
            CancelledError: The accumulator is closed.
        """
        store: SparseAccumulatorStore = cython.cast(
            SparseAccumulatorStore, self.get_store(), typecheck=True
        )
        gradient: tuple = store.convert_gradient(grad_indices, grad_values, grad_shape)
        return store.apply_gradient(gradient, local_step, timeout)

    def apply_indexed_slices_grad(
        self, grad: object, local_step: object = None, timeout: object = None
    ) -> object:
        """Call `apply_grad` with the fields of an `IndexedSlices`.

        Args:
            grad: A `tfqueues.IndexedSlices` or a `tf.IndexedSlices`.
            local_step: The step at which the gradient was computed. The gradient is dropped if this
                is less than `global_step`. None is never stale.
            timeout: Maximum seconds to wait. None waits indefinitely, and 0 does not wait. The call
                waits only while another call has access to the sum.

        Returns:
            True if the gradient was added, and False if it was dropped as stale.

        Raises:
            InvalidArgumentError: An index is out of range, or a shape does not match the declared
                shape or the rows in the current sum.
            TypeError: `grad` is not an `IndexedSlices`, or its fields cannot be converted.
            ResourceExhaustedError: The sum would have 2**32 - 1 rows or more.
            DeadlineExceededError: `timeout` expired.
            CancelledError: The accumulator is closed.
        """
        store: SparseAccumulatorStore = cython.cast(
            SparseAccumulatorStore, self.get_store(), typecheck=True
        )
        if not hasattr(grad, "dense_shape"):
            raise TypeError(
                f"{store.display_name}: expected IndexedSlices, got {type(grad).__name__}."
            )
        gradient: tuple = store.convert_gradient(grad.indices, grad.values, grad.dense_shape)
        return store.apply_gradient(gradient, local_step, timeout)

    def _restore_take(
        self, result: object, _serial: object, num_required: object, timeout: object = None
    ) -> None:
        store = cython.cast(SparseAccumulatorStore, self.get_store())
        shape = result[2] if result[2][0] >= 0 else None
        gradient: tuple = store.convert_gradient(result.indices, result.values, shape)
        cython.cast(object, store).undo_take(gradient, num_required)

    def take_grad(self, num_required: object, timeout: object = None) -> object:
        """Wait for `num_required` gradients, and return their mean or sum.

        The call resets the sum and increments `global_step`. If it raises, nothing has changed.

        Args:
            num_required: Minimum number of gradients to wait for. All accumulated gradients are
                reduced, even if there are more.
            timeout: Maximum seconds to wait. None waits indefinitely, and 0 does not wait.

        Returns:
            A named tuple `(indices, values, shape)` with ascending `indices`. A mean divides each
            row by the number of gradients that included it. `shape` starts with -1 if the row count
            is undeclared.

        Raises:
            InvalidArgumentError: `num_required` is less than 1.
            DeadlineExceededError: `timeout` expired.
            OutOfRangeError: The accumulator is closed and has too few gradients.
            ProducerError: The accumulator has failed and has too few gradients.
        """
        return self.get_store().take_result(num_required, SparseGradient, timeout)

    def take_indexed_slices_grad(self, num_required: object, timeout: object = None) -> object:
        """Wait for `num_required` gradients, and return their reduction as `IndexedSlices`.

        The call resets the sum and increments `global_step`. If it raises, nothing has changed.

        Args:
            num_required: Minimum number of gradients to wait for. All accumulated gradients are
                reduced, even if there are more.
            timeout: Maximum seconds to wait. None waits indefinitely, and 0 does not wait.

        Returns:
            The arrays that `take_grad` returns, with its `shape` as `dense_shape`.

        Raises:
            InvalidArgumentError: `num_required` is less than 1.
            DeadlineExceededError: `timeout` expired.
            OutOfRangeError: The accumulator is closed and has too few gradients.
            ProducerError: The accumulator has failed and has too few gradients.
        """
        return self.get_store().take_result(num_required, IndexedSlices, timeout)
