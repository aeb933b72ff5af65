"""The call that samples elements, n-step transitions or sequences, and the types of its results."""

from __future__ import annotations

import collections

import cython
import cython.cimports.numpy as cnp
from cython.cimports.cpython.list import PyList_GET_ITEM
from cython.cimports.libc.math import INFINITY, pow
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.libc.string import memcpy, memset
from cython.cimports.tfqueues._kernels.capi import get_array_data, prefetch
from cython.cimports.tfqueues._kernels.storage.column import Column
from cython.cimports.tfqueues._kernels.storage.gather import (
    BATCH_AND_LENGTHS,
    assemble_result_copy,
    gather_component,
)
from cython.cimports.tfqueues._kernels.storage.layout import TreeLayout, release_cells
from cython.cimports.tfqueues._kernels.storage.memory import MemoryBlock, make_view
from cython.cimports.tfqueues._kernels.storage.structs import INLINE, SLAB, Record
from cython.cimports.tfqueues._kernels.waiting.resource import ConditionWait, to_count
from cython.cimports.tfqueues.array_ops._kernels.runtime import copy_row
from cython.cimports.tfqueues.resources.replay._kernels.containers import PackedRing, RowField
from cython.cimports.tfqueues.resources.replay._kernels.frame_copies import (
    FrameCopyList,
    StackShape,
    make_copy_list,
)
from cython.cimports.tfqueues.resources.replay._kernels.frames import FramePool
from cython.cimports.tfqueues.resources.replay._kernels.sampling import (
    ELEMENTS,
    N_STEP_TRANSITIONS,
    SEQUENCES,
    SampleKind,
    allocate_vector,
    as_double_pointer,
    as_int64_pointer,
)
from cython.cimports.tfqueues.resources.replay._kernels.store import ReplayStore
from cython.cimports.tfqueues.resources.replay._kernels.trajectories import (
    TrajectoryIndex,
    read_number,
)

from tfqueues._specs.shapes import MAX_COMPONENT_BYTES
from tfqueues._specs.structure import LEAF
from tfqueues.errors import (
    AbortedError,
    FailedPreconditionError,
    InvalidArgumentError,
    OutOfRangeError,
    ProducerError,
    ResourceExhaustedError,
)
from tfqueues.resources.replay._trajectory_spec import NO_ROLES

cnp.import_array()

BOOL = cython.declare(cnp.dtype, cnp.PyArray_DescrFromType(cnp.NPY_BOOL))
INT64 = cython.declare(cnp.dtype, cnp.PyArray_DescrFromType(cnp.NPY_INT64))
POINTER = cython.declare(cnp.dtype, cnp.PyArray_DescrFromType(cnp.NPY_INTP))
FLOAT32 = cython.declare(cnp.dtype, cnp.PyArray_DescrFromType(cnp.NPY_FLOAT))
FLOAT64 = cython.declare(cnp.dtype, cnp.PyArray_DescrFromType(cnp.NPY_DOUBLE))
LEAF_TREE = cython.declare(TreeLayout, TreeLayout(LEAF, ""))
MAX_BATCH_BYTES = cython.declare(cython.double, MAX_COMPONENT_BYTES)
DEFAULT_BETA = cython.declare(cython.double, 0.4)
# The maximum of the number of rows times the number of steps in each.
MAX_SAMPLED_STEPS = cython.declare(cython.double, 2.0**32)


def _make_sample_type(type_name: str, method_name: str, **extra_field_docs: str) -> type:
    field_docs = {
        "elements": "The batch of elements, with the declared structure.",
        "keys": "The int64 key of each sampled element, for `update_priorities`.",
        "weights": "The float32 importance weight of each sampled element, which is "
        "`(minimum probability / its probability) ** beta`, or 1 if sampling is uniform.",
        **extra_field_docs,
    }
    sample_type = collections.namedtuple(type_name, field_docs, module="tfqueues")
    sample_type.__doc__ = (
        f"The result of `ReplayBuffer.{method_name}`, with one row for each sampled element."
    )
    for field_name, doc in field_docs.items():
        getattr(sample_type, field_name).__doc__ = doc
    return sample_type


ReplaySample = _make_sample_type("ReplaySample", "sample")
NStepSample = _make_sample_type(
    "NStepSample",
    "sample_n_step",
    discounts="The float32 factor of the next observation's value: `gamma` to the power of the "
    "number of steps, or 0 if the last step terminated its episode.",
)
SequenceSample = _make_sample_type(
    "SequenceSample",
    "sample_sequences",
    mask="A bool array of shape `(n, length)`, which is False where a sequence is padded.",
)


@cython.cfunc
def make_sample_call(
    store: ReplayStore, n: object, min_size: object, beta: object, returns_lengths: cython.bint
) -> ReplaySampleCall:
    call: ReplaySampleCall = ReplaySampleCall.__new__(ReplaySampleCall)
    call.resource = call.store = store
    call.wait_queue = store.consumers
    call.count = to_count(n, "n", 0)
    call.requested_size = min(call.count, store.capacity)
    if min_size is not None:
        call.requested_size = to_count(min_size, "min_size", 1)
        if call.requested_size > store.capacity:
            raise InvalidArgumentError(
                f"{store.display_name}: min_size={min_size} exceeds capacity={store.capacity}."
            )
    call.beta = DEFAULT_BETA
    if beta is not None:
        store.check_prioritized("beta")
        call.beta = store.convert_fraction(beta, "beta")
    call.kind, call.window_size, call.returns_lengths = ELEMENTS, 1, returns_lengths
    if store.trajectories is not None:
        store.trajectories.warn_about_mismatches(store.display_name)
    return call


@cython.final
@cython.cclass
class ReplaySampleCall(ConditionWait):
    """Waits for `requested_size` elements, and samples `count`. Only `load` shrinks a buffer."""

    @cython.cfunc
    @cython.exceptval(-1)
    def set_window(self, kind: SampleKind, size: cython.Py_ssize_t) -> cython.int:
        """Read `size` steps for each row, if the buffer declares the required roles."""
        store: ReplayStore = self.store
        spec = NO_ROLES if store.trajectories is None else store.trajectories.spec
        missing_names = spec.missing_for_sequences if kind == SEQUENCES else spec.missing_for_n_step
        if missing_names:
            method_name = "sample_sequences" if kind == SEQUENCES else "sample_n_step"
            raise FailedPreconditionError(
                f"{store.display_name}: {method_name}() requires these arguments of the buffer's "
                f"constructor: {', '.join(missing_names)}."
            )
        if cython.cast(cython.double, self.count) * size > MAX_SAMPLED_STEPS:
            raise ResourceExhaustedError(
                f"{store.display_name}: {self.count} rows of {size} steps exceed the limit of "
                "2**32."
            )
        self.kind, self.window_size = kind, size
        return 0

    @cython.cfunc
    @cython.exceptval(check=False)
    def count_rows(self) -> cython.Py_ssize_t:
        return self.count * self.window_size if self.kind == SEQUENCES else self.count

    @cython.cfunc
    @cython.exceptval(check=False)
    def get_ready_time(self) -> cython.double:
        store: ReplayStore = self.store
        store.required_size = max(store.required_size, self.requested_size)
        is_ready: cython.bint = store.ring.size >= self.requested_size and store.get_lead() >= 0
        return 0 if is_ready or store.closed else INFINITY

    @cython.cfunc
    @cython.exceptval(-1)
    def commit(self) -> cython.int:
        if self.store.samples_per_insert:
            self.charged_count = self.count_rows()
            self.store.limited_sample_count += self.charged_count
        return True

    @cython.cfunc
    @cython.exceptval(check=False)
    def withdraw(self) -> cython.void:
        self.store.limited_sample_count -= min(self.charged_count, self.store.limited_sample_count)
        self.charged_count = 0
        self.leave_wait_queue()

    @cython.cfunc
    def describe_wait_condition(self) -> str:
        if self.store.ring.size >= self.requested_size and self.store.get_lead() < 0:
            return f"for more adds (samples_per_insert={self.store.samples_per_insert:g})"
        return f"for {self.requested_size} elements ({self.store.ring.size} stored)"

    @cython.ccall
    def result(self) -> object:
        store: ReplayStore = self.store
        if store.failure is not None:
            message = f"{store.display_name}: a producer failed with {store.failure!r}."
            raise ProducerError(message) from store.failure
        count: cython.Py_ssize_t = self.count
        keys: cnp.ndarray = allocate_vector(INT64, count)
        importance_weights: cnp.ndarray = allocate_vector(FLOAT32, count)
        ratios: cnp.ndarray = allocate_vector(FLOAT64, count)
        returns: cnp.ndarray = None
        discounts: cnp.ndarray = None
        mask: cnp.ndarray = None
        if self.kind == N_STEP_TRANSITIONS:
            returns, discounts = allocate_vector(FLOAT64, count), allocate_vector(FLOAT32, count)
        elif self.kind == SEQUENCES:
            mask = allocate_vector(BOOL, self.count_rows()).reshape(count, self.window_size)
        reader: BatchReader = _make_reader(store, self.count_rows(), returns is not None)
        with cython.critical_section(store.lock):
            stored_count: cython.Py_ssize_t = store.ring.size
            state_before_draw: uint64_t = store.random_state
            if stored_count >= self.requested_size:
                store.draw_keys(as_int64_pointer(keys), as_double_pointer(ratios), count)
                reader.find_rows(as_int64_pointer(keys), count)
                if returns is not None:
                    self.find_transitions(reader, as_int64_pointer(keys), returns, discounts)
                elif mask is not None:
                    self.find_sequences(reader, as_int64_pointer(keys), mask)
                reader.start_reading()
            state_after_draw: uint64_t = store.random_state
        if stored_count < self.requested_size and store.closed:
            raise OutOfRangeError(
                f"{store.display_name} is closed with {stored_count} of the "
                f"{self.requested_size} required elements."
            )
        if stored_count < self.requested_size:
            raise AbortedError(f"{store.display_name}: a state was loaded during sample().")
        result = None
        try:
            tree: TreeLayout = store.layout.tree
            lengths: list = [None] * tree.count if self.returns_lengths else None
            leaves: list = reader.gather_leaves(lengths)
            if returns is not None:
                rewards = leaves[reader.trajectories.spec.reward]
                rewards[...] = returns.reshape(rewards.shape)
                fields: tuple = tree.build(leaves), keys, importance_weights, discounts
                sample = tuple.__new__(NStepSample, fields)
            elif mask is not None:
                for position in range(len(leaves)):
                    column: Column = store.element_layout.columns[position]
                    leaves[position] = _pad_sequences(leaves[position], mask, column.fill_value)
                    if lengths is not None and lengths[position] is not None:
                        lengths[position] = _pad_sequences(lengths[position], mask, None)
                fields = tree.build(leaves), keys, importance_weights, mask
                sample = tuple.__new__(SequenceSample, fields)
            else:
                fields = tree.build(leaves), keys, importance_weights
                sample = tuple.__new__(ReplaySample, fields)
            result = sample if lengths is None else (sample, tree.build(lengths))
        finally:
            reader.finish_reading()
            with cython.critical_section(store.lock):
                if result is not None:
                    store.sampled_count += self.count_rows()
                    self.charged_count = 0
                elif store.random_state == state_after_draw:  # No other call has sampled since.
                    store.random_state = state_before_draw
        weight_data = cython.cast(cython.p_float, cnp.PyArray_DATA(importance_weights))
        for row in range(count):
            weight_data[row] = (
                1 if store.sum_tree is None else pow(as_double_pointer(ratios)[row], self.beta)
            )
        return result

    @cython.cfunc
    @cython.exceptval(check=False)
    def find_transitions(
        self,
        reader: BatchReader,
        keys: cython.pointer[int64_t],
        returns: cnp.ndarray,
        discounts: cnp.ndarray,
    ) -> cython.void:
        """Find the last row, return and discount of each n-step transition. Requires the lock."""
        trajectories: TrajectoryIndex = self.store.trajectories
        for index in range(self.count):
            key: int64_t = keys[index]
            total: cython.double = 0
            discount: cython.double = 1
            for _ in range(self.window_size):
                row: cython.p_char = trajectories.ring.get_row(key)
                reader.last_rows[index] = row
                total += discount * read_number(
                    trajectories.reward, row + trajectories.reward_offset
                )
                discount *= self.gamma
                distance: cython.Py_ssize_t = trajectories.read_link(row)
                if not distance:
                    break
                key += distance
            flag: cython.p_char = reader.last_rows[index] + trajectories.terminated_offset
            as_double_pointer(returns)[index] = total
            cython.cast(cython.p_float, cnp.PyArray_DATA(discounts))[index] = (
                0 if read_number(trajectories.terminated, flag) else discount
            )

    @cython.cfunc
    @cython.exceptval(check=False)
    def find_sequences(
        self, reader: BatchReader, keys: cython.pointer[int64_t], mask: cnp.ndarray
    ) -> cython.void:
        """Find the rows and the mask of the sequences. Requires the lock.

        The last step of a short sequence is repeated, and `_pad_sequences` overwrites it.
        """
        trajectories: TrajectoryIndex = self.store.trajectories
        for index in range(self.count):
            key: int64_t = keys[index]
            distance: cython.Py_ssize_t = 1
            for position in range(index * self.window_size, (index + 1) * self.window_size):
                cnp.PyArray_BYTES(mask)[position] = distance != 0
                reader.rows[position] = trajectories.ring.get_row(key)
                distance = trajectories.read_link(reader.rows[position])
                key += distance


@cython.cfunc
def _make_reader(
    store: ReplayStore, count: cython.Py_ssize_t, has_last_rows: cython.bint
) -> BatchReader:
    """Allocate a reader of `count` rows, and the batch of each numeric component of fixed shape."""
    reader: BatchReader = BatchReader.__new__(BatchReader)
    reader.store, reader.count, reader.leaves, reader.copy_lists = store, count, [], []
    column: Column
    for column in store.element_layout.columns:
        is_fixed: cython.bint = column.storage == INLINE or column.storage == SLAB
        reader.leaves.append(_allocate_batch(column, count) if is_fixed else None)
    pool: FramePool
    for pool in () if store.trajectories is None else store.trajectories.pools:
        copy_count: cython.Py_ssize_t = count * pool.side_count * pool.shape.size
        reader.copy_lists.append(make_copy_list(pool.shape, copy_count))
    reader.row_count = count << has_last_rows
    header_words: cython.Py_ssize_t = store.ring.header_bytes // cython.sizeof(cython.p_char)
    reader.memory = allocate_vector(POINTER, reader.row_count * (1 + header_words))
    reader.rows = cython.cast(cython.pp_char, cnp.PyArray_DATA(reader.memory))
    reader.last_rows = reader.rows + count * has_last_rows
    return reader


@cython.cfunc
def _allocate_batch(column: Column, count: cython.Py_ssize_t) -> cnp.ndarray:
    if cython.cast(cython.double, count) * column.min_bytes > MAX_BATCH_BYTES:
        problem = f"a batch of {count} rows exceeds the limit of 1 TiB"
        raise ResourceExhaustedError(column.component.format_error(problem))
    dims = cython.declare(cnp.npy_intp[65])
    dims[0] = count
    memcpy(dims + 1, column.dims, column.rank * cython.sizeof(cnp.npy_intp))
    with cython.critical_section(column.batch_pool.lock):
        block: MemoryBlock = column.batch_pool.take(max(count * column.min_bytes, 8))
    return make_view(block, block.data, column.dtype, column.rank + 1, dims)


@cython.final
@cython.cclass
class BatchReader:
    """Copies rows to a batch: inline components under the lock, and the others outside it."""

    @cython.cfunc
    @cython.exceptval(check=False)
    def find_rows(self, keys: cython.pointer[int64_t], count: cython.Py_ssize_t) -> cython.void:
        """Set the first `count` rows, and prefetch them. Requires the lock."""
        ring: PackedRing = self.store.ring
        prefetch_bytes: cython.Py_ssize_t = min(ring.rows.row_bytes, 384) + 63
        for index in range(count):
            self.rows[index] = ring.get_row(keys[index])
            for offset in range(0, prefetch_bytes, 64):
                prefetch(self.rows[index] + offset)

    @cython.cfunc
    @cython.exceptval(check=False)
    def get_source_rows(self, position: cython.Py_ssize_t) -> cython.pp_char:
        if self.trajectories is None:
            return self.rows
        flags: cython.p_char = self.trajectories.last_step_flags
        return self.last_rows if flags[position] else self.rows

    @cython.cfunc
    @cython.exceptval(check=False)
    def start_reading(self) -> cython.void:
        """Copy the inline components, and reference the others. Requires the lock."""
        ring: PackedRing = self.store.ring
        self.trajectories = self.store.trajectories
        for position in range(ring.field_count):
            field: RowField = ring.fields[position]
            if field.nbytes:
                rows: cython.pp_char = self.get_source_rows(position)
                target: cython.p_char = get_array_data(PyList_GET_ITEM(self.leaves, position))
                for index in range(self.count):
                    copy_row(
                        target + index * field.nbytes, rows[index] + field.row_offset, field.nbytes
                    )
        if self.trajectories is not None:
            self.generation = self.trajectories.add_reader()
            for index in range(len(self.copy_lists)):
                cython.cast(FramePool, self.trajectories.pools[index]).list_copies(
                    self.copy_lists[index], self.rows, self.last_rows, self.count, self.leaves
                )
        self.header_count = self.row_count if ring.header_bytes else 0
        headers = cython.cast(cython.p_char, self.rows + self.row_count)
        for index in range(self.header_count):
            ring.copy_header(headers + index * ring.header_bytes, self.rows[index])
            self.rows[index] = headers + index * ring.header_bytes

    @cython.cfunc
    def gather_leaves(self, lengths: list | None) -> list:
        """Return the batch of each component, and fill `lengths` unless it is None."""
        copy_list: FrameCopyList
        for copy_list in self.copy_lists:
            copy_list.run()
        for position in range(len(self.leaves)):
            column: Column = self.store.layout.columns[position]
            if column.storage == INLINE:
                continue
            records = cython.cast(
                cython.pointer[cython.pointer[Record]], self.get_source_rows(position)
            )
            if column.storage == SLAB:
                copy_list = make_copy_list(StackShape(1, 1, column.min_bytes), self.count)
                target: cython.p_char = get_array_data(PyList_GET_ITEM(self.leaves, position))
                for index in range(self.count):
                    source: cython.p_char = column.get_cell(records[index]).row
                    copy_list.append(source, target + index * column.min_bytes)
                copy_list.run()
                continue
            if lengths is None:
                rows = gather_component(column, records, self.count)
            else:
                rows, lengths[position] = assemble_result_copy(
                    LEAF_TREE, (column,), records, self.count, BATCH_AND_LENGTHS
                )
            self.leaves[position] = column.component.copy_rows(rows) if column.is_opaque else rows
        return self.leaves

    @cython.cfunc
    @cython.exceptval(check=False)
    def finish_reading(self) -> cython.void:
        for index in range(self.header_count):
            release_cells(cython.cast(cython.pointer[Record], self.rows[index]))
        if self.trajectories is not None:
            with cython.critical_section(self.store.lock):
                self.trajectories.remove_reader(self.generation)


@cython.cfunc
def _pad_sequences(rows: cnp.ndarray, mask: cnp.ndarray, fill_object: object) -> object:
    """Clear the `rows` for which `mask` is False, and split them into the mask's two axes."""
    row_bytes: cython.Py_ssize_t = cnp.PyArray_NBYTES(rows) // max(cnp.PyArray_SIZE(mask), 1)
    for row in range(cnp.PyArray_SIZE(mask)):
        if cnp.PyArray_BYTES(mask)[row]:
            continue
        if cnp.PyArray_TYPE(rows) == cnp.NPY_OBJECT:
            rows[row, ...] = fill_object
        else:
            memset(cnp.PyArray_BYTES(rows) + row * row_bytes, 0, row_bytes)
    return rows.reshape(cython.cast(object, mask).shape + cython.cast(object, rows).shape[1:])
