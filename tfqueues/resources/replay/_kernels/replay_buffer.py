"""The compiled methods of `ReplayBuffer`."""

import cython
import cython.cimports.numpy as cnp
from cython.cimports.libc.math import INFINITY
from cython.cimports.libc.stdint import int64_t
from cython.cimports.libc.string import memcpy
from cython.cimports.tfqueues._kernels.storage.column import Column, write_components
from cython.cimports.tfqueues._kernels.storage.layout import Layout, free_record
from cython.cimports.tfqueues._kernels.storage.structs import BOXED, INLINE, REFERENCE, Record
from cython.cimports.tfqueues._kernels.waiting.resource import (
    Call,
    check_store,
    to_count,
    to_timeout_seconds,
)
from cython.cimports.tfqueues.resources.replay._kernels.sampling import (
    N_STEP_TRANSITIONS,
    SEQUENCES,
    ReplaySampleCall,
    allocate_vector,
    as_double_pointer,
    as_int64_pointer,
    as_record_pointers,
    make_sample_call,
)
from cython.cimports.tfqueues.resources.replay._kernels.store import ReplayStore
from cython.cimports.tfqueues.resources.replay._kernels.trajectories import TrajectoryIndex

from tfqueues._specs.vectors import as_floats, as_integers
from tfqueues.errors import InvalidArgumentError

cnp.import_array()

INT64 = cython.declare(cnp.dtype, cnp.PyArray_DescrFromType(cnp.NPY_INT64))
POINTER = cython.declare(cnp.dtype, cnp.PyArray_DescrFromType(cnp.NPY_INTP))


@cython.final
@cython.cclass
class ReplayAddCall(Call):
    """Waits until the rate limit admits `count` elements, which `result` then stores."""

    store: ReplayStore
    count: cython.Py_ssize_t
    # An element and its weight or 0 for `add`, and validated rows and weights for `add_many`.
    element: object
    weight: cython.double
    arrays: list
    weights: cnp.ndarray
    charged_count: int64_t

    @cython.cfunc
    @cython.exceptval(check=False)
    def get_ready_time(self) -> cython.double:
        return 0 if _admits_add(self.store) else INFINITY

    @cython.cfunc
    @cython.exceptval(check=False)
    def is_order_independent(self) -> cython.bint:
        return self.store.closed

    @cython.cfunc
    @cython.exceptval(-1)
    def commit(self) -> cython.int:
        if not self.store.is_warming_up():
            self.charged_count = self.count
            self.store.limited_insert_count += self.count
        return True

    @cython.cfunc
    @cython.exceptval(check=False)
    def withdraw(self) -> cython.void:
        self.store.limited_insert_count -= min(self.charged_count, self.store.limited_insert_count)
        self.charged_count = 0
        self.leave_wait_queue()

    @cython.cfunc
    def describe_wait_condition(self) -> str:
        return f"for more samples (samples_per_insert={self.store.samples_per_insert:g})"

    @cython.ccall
    def result(self) -> object:
        if self.arrays is None:
            result = _add_element(self.store, self.element, self.weight)
        else:
            result = _add_rows(self.store, self.arrays, self.weights)
        self.charged_count = 0
        return result


@cython.cclass
class ReplayBufferCore:
    """The compiled methods of `ReplayBuffer`."""

    _store = cython.declare(ReplayStore, visibility="readonly")

    def __init__(self, store: ReplayStore) -> None:
        if store is None or self._store is not None:
            raise TypeError("The replay buffer can be initialized only once.")
        self._store = store

    def add(self, element: object, priority: object = None, timeout: object = None) -> object:
        """Store a copy of one element, evicting the oldest if the buffer is full.

        The call waits only for `samples_per_insert`. If it raises, nothing has changed.

        Args:
            element: A value with the declared structure.
            priority: A finite, non-negative priority, for a prioritized buffer. None means the
                maximum priority so far, and at least 1.
            timeout: Maximum seconds to wait. None waits indefinitely, and 0 does not wait.

        Returns:
            The key of the element. Keys count up from 0 and are never reused.

        Raises:
            InvalidArgumentError: `element` does not match the declared structure or shapes, or
                `priority` is invalid or the buffer is not prioritized.
            TypeError: A component cannot be converted to its dtype.
            CancelledError: The buffer is closed.
            DeadlineExceededError: `timeout` expired.
        """
        store: ReplayStore = _get_store(self)
        weight: cython.double = 0
        if priority is not None:
            store.check_prioritized("a priority")
            weight = store.compute_weight(store.convert_number(priority, "priority"))
        if not store.samples_per_insert:
            if timeout is not None:
                to_timeout_seconds(timeout)
            return _add_element(store, element, weight)
        if not _admits_add(store):  # An invalid element is rejected without waiting.
            free_record(store.element_layout.capture(element))
        call: ReplayAddCall = _make_add_call(store, 1)
        call.element, call.weight = element, weight
        return call.run(timeout)

    def add_many(
        self, elements: object, priorities: object = None, timeout: object = None
    ) -> object:
        """Store each row of a batch, as `add` does. If this raises, nothing has changed.

        Args:
            elements: A batch with the declared structure, whose arrays have one row for each
                element.
            priorities: A priority for each element, or None for the default of `add`.
            timeout: Maximum seconds to wait. None waits indefinitely, and 0 does not wait.

        Returns:
            The keys of the elements, as an int64 array.

        Raises:
            InvalidArgumentError: `elements` does not match the declared structure or shapes, or
                `priorities` is invalid or the buffer is not prioritized.
            TypeError: A component cannot be converted to its dtype.
            CancelledError: The buffer is closed.
            DeadlineExceededError: `timeout` expired.
        """
        store: ReplayStore = _get_store(self)
        arrays: list = store.element_layout.split_rows(elements)
        count: cython.Py_ssize_t = len(arrays[0])
        weights: cnp.ndarray = (
            None if priorities is None else _convert_priorities(store, priorities, count)
        )
        if not store.samples_per_insert:
            to_timeout_seconds(timeout)
            return _add_rows(store, arrays, weights)
        call: ReplayAddCall = _make_add_call(store, count)
        call.arrays, call.weights = arrays, weights
        return call.run(timeout)

    def sample(
        self,
        n: object,
        timeout: object = None,
        *,
        min_size: object = None,
        beta: object = None,
        return_lengths: object = False,
    ) -> object:
        """Return copies of `n` elements that are drawn with replacement.

        Args:
            n: Number of elements.
            timeout: Maximum seconds to wait. None waits indefinitely, and 0 does not wait.
            min_size: Number of stored elements to wait for. None means `min(n, capacity)`.
            beta: The exponent of the importance weights of a prioritized buffer, in [0, 1]. None
                means 0.4.
            return_lengths: Whether to also return each element's sizes before padding.

        Returns:
            A `ReplaySample` of the elements, their keys and their importance weights. With
            `return_lengths`, `(sample, lengths)`, where `lengths` is as for `dequeue_many`.

        Raises:
            InvalidArgumentError: `n`, `min_size` or `beta` is out of range, or `beta` is given and
                the buffer is not prioritized.
            DeadlineExceededError: `timeout` expired.
            OutOfRangeError: The buffer is closed and has fewer than `min_size` elements.
            ProducerError: The buffer has failed.
            AbortedError: A concurrent `load_state_dict` left fewer than `min_size` elements.
        """
        return make_sample_call(_get_store(self), n, min_size, beta, return_lengths).run(timeout)

    def sample_n_step(
        self,
        n: object,
        n_steps: object,
        gamma: object,
        *,
        timeout: object = None,
        min_size: object = None,
        beta: object = None,
        return_lengths: object = False,
    ) -> object:
        """Sample `n` steps as `sample` does, and extend each to a transition of `n_steps` steps.

        A transition is shorter if its episode ends first, or if the later steps are not stored yet.

        Args:
            n: Number of transitions.
            n_steps: Maximum number of steps in a transition.
            gamma: The discount factor for each step, in [0, 1].
            timeout: As for `sample`.
            min_size: As for `sample`.
            beta: As for `sample`.
            return_lengths: As for `sample`.

        Returns:
            An `NStepSample`. The reward is the discounted sum over the steps. The keys of
            `next_of`, `terminated` and `truncated` are those of the last step, and the other
            components are those of the first.

        Raises:
            FailedPreconditionError: The buffer lacks `terminated`, `reward` or `next_of`, or what
                `sample_sequences` requires.
            InvalidArgumentError: An argument is out of range.
            OpError: The other errors of `sample`.
        """
        store: ReplayStore = _get_store(self)
        call: ReplaySampleCall = make_sample_call(store, n, min_size, beta, return_lengths)
        call.set_window(N_STEP_TRANSITIONS, to_count(n_steps, "n_steps", 1))
        call.gamma = store.convert_fraction(gamma, "gamma")
        return call.run(timeout)

    def sample_sequences(
        self,
        n: object,
        length: object,
        *,
        timeout: object = None,
        min_size: object = None,
        beta: object = None,
        return_lengths: object = False,
    ) -> object:
        """Sample `n` steps as `sample` does, and return the sequence that starts at each.

        A sequence has consecutive steps of one episode. It is padded with zeros if the episode ends
        first, or if the later steps are not stored yet.

        Args:
            n: Number of sequences.
            length: Number of steps in a sequence.
            timeout: As for `sample`.
            min_size: As for `sample`.
            beta: As for `sample`.
            return_lengths: As for `sample`.

        Returns:
            A `SequenceSample`, whose components have the leading dimensions `(n, length)`. The keys
            and weights are those of the first steps.

        Raises:
            FailedPreconditionError: The buffer lacks `actor`, `terminated` or `truncated`, and has
                no numeric observation of fixed shape in `next_of` or `frame_axes`.
            InvalidArgumentError: An argument is out of range.
            OpError: The other errors of `sample`.
        """
        store: ReplayStore = _get_store(self)
        call: ReplaySampleCall = make_sample_call(store, n, min_size, beta, return_lengths)
        call.set_window(SEQUENCES, to_count(length, "length", 1))
        return call.run(timeout)

    def update_priorities(self, keys: object, priorities: object) -> object:
        """Set the priorities of elements. Keys that were evicted are skipped.

        Args:
            keys: A 1-d sequence of keys. For a repeated key, the last priority is used.
            priorities: A finite, non-negative priority for each key.

        Returns:
            The number of items of `keys` that are still stored.

        Raises:
            InvalidArgumentError: The buffer is not prioritized, a key was never assigned, a
                priority is invalid, or the lengths differ.
        """
        store: ReplayStore = _get_store(self)
        key_array: cnp.ndarray = (
            cnp.PyArray_NewCopy(keys, cnp.NPY_CORDER)
            if _is_vector(keys) and keys.dtype is INT64
            else as_integers(keys, f"{store.display_name}: keys")
        )
        count: cython.Py_ssize_t = cnp.PyArray_DIM(key_array, 0)
        weights: cnp.ndarray = _convert_priorities(store, priorities, count)
        return store.update_weights(as_int64_pointer(key_array), as_double_pointer(weights), count)

    def size(self) -> int:
        """Count the stored elements.

        Returns:
            The number of elements, as `len` does.
        """
        return _get_store(self).ring.size

    def __len__(self) -> int:
        return _get_store(self).ring.size

    def __bool__(self) -> bool:
        return True


@cython.cfunc
@cython.exceptval(check=False)
def _admits_add(store: ReplayStore) -> cython.bint:
    return store.closed or store.is_warming_up() or store.get_lead() <= store.max_lead


@cython.cfunc
def _make_add_call(store: ReplayStore, count: cython.Py_ssize_t) -> ReplayAddCall:
    call: ReplayAddCall = ReplayAddCall.__new__(ReplayAddCall)
    call.resource = call.store = store
    call.wait_queue, call.count = store.producers, count
    return call


@cython.cfunc
@cython.inline
def _add_element(store: ReplayStore, element: object, weight: cython.double) -> object:
    """Store `element` with the sampling weight `weight`, or with the default if that is 0."""
    record: cython.pointer[Record]
    frame_sources: list = None
    if store.trajectories is None:
        record = store.layout.capture(element)
    else:
        index: TrajectoryIndex = store.trajectories
        values: list = list(store.layout.tree.flatten(element))
        frame_sources = index.extract_frames(values, -1)
        record = store.layout.new_record()
        try:
            write_components(store.layout.columns, record, tuple(values))
        except BaseException:
            free_record(record)
            raise
    weights: cython.p_double = cython.address(weight) if weight else cython.NULL
    return store.insert_records(cython.address(record), 1, weights, frame_sources)


@cython.cfunc
def _add_rows(store: ReplayStore, arrays: list, weights: cnp.ndarray | None) -> cnp.ndarray:
    """Store the result of `split_rows`, and return the keys."""
    count: cython.Py_ssize_t = len(arrays[0])
    index: TrajectoryIndex = store.trajectories
    frame_sources: list = None if index is None else index.extract_frames(arrays, count)
    keys: cnp.ndarray = allocate_vector(INT64, count)
    record_array: cnp.ndarray = allocate_vector(POINTER, count)
    _write_records(store.layout, arrays, as_record_pointers(record_array), count)
    weight_data: cython.p_double = cython.NULL
    if weights is not None:
        weight_data = as_double_pointer(weights)
    first_key: int64_t = store.insert_records(
        as_record_pointers(record_array), count, weight_data, frame_sources
    )
    for row in range(count):
        as_int64_pointer(keys)[row] = first_key + row
    return keys


@cython.cfunc
@cython.exceptval(-1)
def _write_records(
    layout: Layout,
    arrays: list,
    records: cython.pointer[cython.pointer[Record]],
    count: cython.Py_ssize_t,
) -> cython.int:
    """Copy each row of `arrays` into a new record. If this raises, no record is left allocated."""
    record_count: cython.Py_ssize_t = 0
    try:
        while record_count < count:
            records[record_count] = layout.new_record()
            record_count += 1
        for position in range(len(arrays)):
            column: Column = layout.columns[position]
            rows: cnp.ndarray = arrays[position]
            if column.storage == INLINE:
                _copy_inline_rows(column, rows, records, count)
                continue
            for index in range(count):
                column.write_row(records[index], rows, index)
                records[index].nbytes += _count_component_bytes(column, records[index])
    except BaseException:
        for index in range(record_count):
            free_record(records[index])
        raise
    return 0


@cython.cfunc
@cython.exceptval(check=False)
def _copy_inline_rows(
    column: Column,
    rows: cnp.ndarray,
    records: cython.pointer[cython.pointer[Record]],
    count: cython.Py_ssize_t,
) -> cython.void:
    row: cython.p_char = cnp.PyArray_BYTES(rows)
    stride: cython.Py_ssize_t = cnp.PyArray_STRIDE(rows, 0)
    offset: cython.Py_ssize_t = column.offset
    nbytes: cython.Py_ssize_t = column.min_bytes
    for index in range(count):
        target: cython.p_char = cython.cast(cython.p_char, records[index]) + offset
        if nbytes == 4:  # Typical of rewards and actions. A constant size compiles to one move.
            memcpy(target, row + index * stride, 4)
        else:
            memcpy(target, row + index * stride, nbytes)
        records[index].nbytes += nbytes


@cython.cfunc
@cython.inline
@cython.exceptval(-1)
def _count_component_bytes(column: Column, record: cython.pointer[Record]) -> cython.Py_ssize_t:
    if column.storage == REFERENCE:
        return column.count_bytes(cython.cast(cython.p_char, column.get_cell(record)), 1)
    if column.storage == BOXED:
        box: cnp.ndarray = cython.cast(cnp.ndarray, column.get_cell(record).owner)
        return column.count_bytes(cnp.PyArray_BYTES(box), cnp.PyArray_SIZE(box))
    return column.min_bytes


@cython.cfunc
def _convert_priorities(
    store: ReplayStore, priorities: object, count: cython.Py_ssize_t
) -> cnp.ndarray:
    """Validate `count` priorities, and return their sampling weights in a new array."""
    store.check_prioritized("a priority")
    weights: cnp.ndarray = (
        cnp.PyArray_Cast(priorities, cnp.NPY_DOUBLE)
        if _is_vector(priorities) and cnp.PyArray_ISFLOAT(priorities)
        else as_floats(priorities, f"{store.display_name}: priorities")
    )
    if len(weights) != count:
        raise InvalidArgumentError(
            f"{store.display_name}: expected {count} priorities, got {len(weights)}."
        )
    for index in range(count):
        as_double_pointer(weights)[index] = store.compute_weight(as_double_pointer(weights)[index])
    return weights


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _is_vector(value: object) -> cython.bint:
    return cnp.PyArray_CheckExact(value) and cnp.PyArray_NDIM(cython.cast(cnp.ndarray, value)) == 1


@cython.cfunc
@cython.inline
def _get_store(buffer: ReplayBufferCore) -> ReplayStore:
    check_store(buffer._store, "replay buffer")
    return buffer._store
