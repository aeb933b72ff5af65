"""The store of `ReplayBuffer`: its adds, random draws, rate limit and state.

With a rate limit, a sample waits only while the lead is negative, and an add only while it is above
`max_lead`, whatever their sizes. So the two never wait at the same time.
"""

import cython
import cython.cimports.numpy as cnp
import numpy as np
from cython.cimports.cpython.ref import Py_CLEAR
from cython.cimports.libc.math import pow
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.tfqueues._kernels.capi import get_array_data
from cython.cimports.tfqueues._kernels.storage.column import Column
from cython.cimports.tfqueues._kernels.storage.containers import RingBuffer
from cython.cimports.tfqueues._kernels.storage.layout import Layout
from cython.cimports.tfqueues._kernels.storage.structs import Cell, Record
from cython.cimports.tfqueues._kernels.waiting.resource import BroadcastResource
from cython.cimports.tfqueues.resources.queues._kernels.packing import pack_records, unpack_records
from cython.cimports.tfqueues.resources.replay._kernels.containers import (
    MAX_SLAB_BYTES,
    PackedRing,
    SumTree,
)
from cython.cimports.tfqueues.resources.replay._kernels.frame_copies import (
    FrameCopyList,
    StackShape,
    make_copy_list,
)
from cython.cimports.tfqueues.resources.replay._kernels.trajectories import TrajectoryIndex

from tfqueues._specs.element import ElementSpec
from tfqueues._specs.padding import make_padding
from tfqueues._utils.arguments import as_count
from tfqueues.errors import InvalidArgumentError

cnp.import_array()

# Within this bound, no sum of weights overflows and no ratio of two weights underflows.
MAX_WEIGHT = cython.declare(cython.double, 1e150)


@cython.cclass
class ReplayStore(BroadcastResource):
    """The elements and sampling state of a `ReplayBuffer`."""

    def __init__(
        self,
        spec: ElementSpec,
        capacity: int,
        alpha: object,
        epsilon: float,
        seed: int,
        trajectory_spec: object,
        samples_per_insert: float,
        max_lead: int,
    ) -> None:
        BroadcastResource.__init__(self, spec.display_name)
        self.layout = self.element_layout = Layout(spec, make_padding(spec), self.lock)
        self.record_spec = spec
        if trajectory_spec is None:
            self.ring = PackedRing(self.layout, capacity, (), 0)
        else:
            self.record_spec = trajectory_spec.make_record_spec(spec)
            self.layout = Layout(self.record_spec, make_padding(self.record_spec), self.lock)
            self.trajectories = TrajectoryIndex(
                trajectory_spec, self.element_layout, self.layout, capacity
            )
            self.ring = self.trajectories.ring
        self.samples_per_insert, self.max_lead = samples_per_insert, max_lead * samples_per_insert
        self.capacity = capacity
        self.random_state = seed
        if alpha is not None:
            self.sum_tree = SumTree()
            self.alpha, self.epsilon = alpha, epsilon
            self.max_weight = self.compute_weight(1)

    def get_counts(self) -> dict:
        """Return a consistent snapshot of the counters, as fields of `ReplayStatistics`."""
        with cython.critical_section(self.lock):
            size: cython.Py_ssize_t = self.ring.size
            nbytes: cython.Py_ssize_t = self.ring.nbytes
            evicted: int64_t = self.ring.first_key
            sampled: int64_t = self.sampled_count
            consumer_count: cython.Py_ssize_t = self.consumers.count
            producer_count: cython.Py_ssize_t = self.producers.count
            discontinuity_count: int64_t = 0
            if self.trajectories is not None:
                nbytes += self.trajectories.count_frame_bytes()
                discontinuity_count = self.trajectories.discontinuity_count
        return {
            "size": size,
            "nbytes": nbytes,
            "added": evicted + size,
            "evicted": evicted,
            "sampled": sampled,
            "discontinuities": discontinuity_count,
            "producers_waiting": producer_count,
            "consumers_waiting": consumer_count,
        }

    def save(self) -> dict:
        """Return the state. Its keys are a stored format, in which "masses" are the weights."""
        clones: RingBuffer = RingBuffer()
        weights: list = []
        state: dict = {}
        with cython.critical_section(self.lock):
            first_key, max_weight = self.ring.first_key, self.max_weight
            random_state, sum_tree = self.random_state, self.sum_tree
            insert_count, sample_count = self.limited_insert_count, self.limited_sample_count
            clones.reserve_capacity(self.ring.size)
            for index in range(self.ring.size):
                clones.push(self.ring.clone_record(first_key + index))
                if sum_tree is not None:
                    weights.append(sum_tree.sums[sum_tree.get_leaf_node(first_key + index)])
            trajectories: TrajectoryIndex = self.trajectories
            if trajectories is not None:
                trajectories.complete_clones(clones)
                generation: cython.int = trajectories.add_reader()
        if trajectories is not None:
            try:
                state = trajectories.save(clones)
            finally:
                with cython.critical_section(self.lock):
                    trajectories.remove_reader(generation)
        if self.samples_per_insert:
            state["rate_limit"] = self.samples_per_insert, insert_count, sample_count
        return state | {
            "runs": pack_records(self.layout, clones),
            "first": first_key,
            "masses": np.array(weights),
            "top_mass": max_weight,
            "random": random_state,
        }

    def load(self, state: object) -> None:
        records: RingBuffer = unpack_records(self.record_spec, state["runs"])
        first_key: int64_t = as_count(state["first"], "first")
        random_state: uint64_t = state["random"]
        max_weight: cython.double = state["top_mass"]
        if records.size > self.capacity:
            raise InvalidArgumentError(
                f"{self.display_name}: the state has {records.size} elements, which exceeds "
                f"capacity={self.capacity}."
            )
        sum_tree: SumTree = None
        if self.sum_tree is not None:
            weights: list = state["masses"].tolist()
            sum_tree = _restore_sum_tree(first_key, records.size, weights, max_weight)
        trajectories: TrajectoryIndex = self.trajectories
        ring: PackedRing
        if trajectories is None:
            ring = PackedRing(self.layout, self.capacity, (), 0)
            ring.first_key = first_key
            ring.reserve_capacity(records.size)
            for index in range(records.size):
                ring.push(records.get_record(index))
        else:
            trajectories = trajectories.load(records, first_key, state)
            ring = trajectories.ring
        insert_count: int64_t = 0
        sample_count: int64_t = 0
        saved_ratio, *saved_counts = state.get("rate_limit", (None,))
        if saved_ratio == self.samples_per_insert:  # With another ratio, the limit starts again.
            insert_count, sample_count = map(as_count, saved_counts, ("inserts", "samples"))
        with cython.critical_section(self.lock):
            self.ring, ring = ring, self.ring
            self.sum_tree, sum_tree = sum_tree, self.sum_tree
            if trajectories is not None:
                trajectories.discontinuity_count = self.trajectories.discontinuity_count
            self.trajectories, trajectories = trajectories, self.trajectories
            self.limited_insert_count, self.limited_sample_count = insert_count, sample_count
            self.max_weight, self.random_state = max_weight, random_state
            self.notify()
        self.send_wakeups()

    @cython.cfunc
    @cython.exceptval(-1)
    def after_close(self) -> cython.int:
        self.element_layout.retire()
        return self.layout.retire()

    @cython.cfunc
    @cython.exceptval(check=False)
    def notify(self) -> cython.void:
        BroadcastResource.notify(self)
        if self.producers.count:
            self.notify_wait_queue(self.producers)

    @cython.cfunc
    @cython.exceptval(check=False)
    def get_lead(self) -> cython.double:
        """Return by how many samples the adds are ahead of the rate limit. Requires the lock."""
        return self.limited_insert_count * self.samples_per_insert - self.limited_sample_count

    @cython.cfunc
    @cython.exceptval(check=False)
    def is_warming_up(self) -> cython.bint:
        """Return whether adds are exempt from the rate limit. Requires the lock."""
        return self.limited_sample_count == 0 or self.ring.size < self.required_size

    @cython.cfunc
    @cython.exceptval(-1)
    def compute_weight(self, priority: cython.double) -> cython.double:
        """Validate `priority`, and return its sampling weight."""
        weight: cython.double = pow(priority + self.epsilon, self.alpha)
        if not (0 <= priority <= 1e308 and 1 / MAX_WEIGHT <= weight <= MAX_WEIGHT):
            raise InvalidArgumentError(
                f"{self.display_name}: expected a finite priority of 0 or more, with "
                f"(priority + epsilon) ** alpha in [1e-150, 1e150], got {priority}."
            )
        return weight

    @cython.cfunc
    @cython.exceptval(-1)
    def check_prioritized(self, parameter_name: str) -> cython.int:
        if self.sum_tree is None:
            raise InvalidArgumentError(
                f"{self.display_name}: {parameter_name} requires prioritized=True."
            )
        return 0

    @cython.cfunc
    @cython.exceptval(-1, check=True)
    def convert_number(self, value: object, parameter_name: str) -> cython.double:
        if type(value) is float:
            return value
        if not hasattr(value, "__float__") or getattr(value, "ndim", 0):
            raise TypeError(
                f"{self.display_name}: {parameter_name} must be a number, got {value!r}."
            )
        return float(value)

    @cython.cfunc
    @cython.exceptval(-1)
    def convert_fraction(self, value: object, parameter_name: str) -> cython.double:
        fraction: cython.double = self.convert_number(value, parameter_name)
        if not 0 <= fraction <= 1:
            raise InvalidArgumentError(
                f"{self.display_name}: {parameter_name} must be in [0, 1], got {value}."
            )
        return fraction

    @cython.cfunc
    def insert_records(
        self,
        records: cython.pointer[cython.pointer[Record]],
        count: cython.Py_ssize_t,
        weights: cython.p_double,
        frame_sources: list | None,
    ) -> object:
        """Store `records` and return the first key. This takes ownership even if it raises."""
        layout: Layout = self.layout
        try:
            if layout.has_slabs:
                slab_row_count: cython.Py_ssize_t = min(
                    self.capacity // 16, MAX_SLAB_BYTES // layout.slab_bytes
                )
                with cython.critical_section(self.lock):
                    for index in range(count):
                        layout.claim_rows(records[index], max(slab_row_count, 1), 0)
                if count > 1:
                    _copy_contiguous_rows(layout, records, count)
                layout.fill_rows(records, count)
            with cython.critical_section(self.lock):
                is_closed: cython.bint = self.closed
                # The result is a Python int, which is allocated before the first change.
                key: object = self.ring.first_key + self.ring.size
                if not is_closed:
                    self.append_records(records, count, weights, frame_sources)
        finally:
            layout.recycle(records, count)
        if is_closed:
            raise self.make_closed_error()
        if self.first_to_wake is not None:
            self.send_wakeups()
        return key

    @cython.cfunc
    @cython.exceptval(-1)
    def append_records(
        self,
        records: cython.pointer[cython.pointer[Record]],
        count: cython.Py_ssize_t,
        weights: cython.p_double,
        frame_sources: list | None,
    ) -> cython.int:
        """Move the contents of `records` to the ring. Requires the lock."""
        ring: PackedRing = self.ring
        sum_tree: SumTree = self.sum_tree
        trajectories: TrajectoryIndex = self.trajectories
        oldest_key: int64_t = ring.first_key
        key: int64_t = oldest_key + ring.size
        ring.reserve_capacity(count)
        if sum_tree is not None:
            sum_tree.reserve_capacity(min(ring.size + count, self.capacity), oldest_key, ring.size)
        if trajectories is not None:
            trajectories.prepare_records(records, count, frame_sources)
        for index in range(count):
            if sum_tree is not None and ring.size == self.capacity:
                sum_tree.set_leaf(ring.first_key, 0)
            if trajectories is None:
                ring.push(records[index])
            else:
                trajectories.push(records[index], frame_sources)
            if sum_tree is not None:
                weight: cython.double = (
                    self.max_weight if weights == cython.NULL else weights[index]
                )
                self.max_weight = max(self.max_weight, weight)
                sum_tree.set_leaf(key + index, weight)
        if sum_tree is not None:
            sum_tree.update_ancestors(
                oldest_key, min(ring.first_key - oldest_key, sum_tree.leaf_count)
            )
            sum_tree.update_ancestors(key, min(count, sum_tree.leaf_count))
        self.notify()
        return 0

    @cython.cfunc
    @cython.exceptval(check=False)
    def draw_uniform(self) -> cython.double:
        """Return a float in [0, 1) from SplitMix64 (Steele et al., 2014). Requires the lock."""
        self.random_state += cython.cast(uint64_t, 0x9E3779B97F4A7C15)
        bits: uint64_t = self.random_state
        bits = (bits ^ (bits >> 30)) * cython.cast(uint64_t, 0xBF58476D1CE4E5B9)
        bits = (bits ^ (bits >> 27)) * cython.cast(uint64_t, 0x94D049BB133111EB)
        return cython.cast(int64_t, (bits ^ (bits >> 31)) >> 11) / 9007199254740992.0

    @cython.cfunc
    @cython.exceptval(check=False)
    def draw_keys(
        self, keys: cython.pointer[int64_t], ratios: cython.p_double, count: cython.Py_ssize_t
    ) -> cython.void:
        """Draw `count` stored keys. Requires the lock.

        If the store is prioritized, `ratios[i]` is the minimum weight divided by that of `keys[i]`.
        """
        sum_tree: SumTree = self.sum_tree
        ring: PackedRing = self.ring
        if sum_tree is None:
            for index in range(count):
                keys[index] = ring.first_key + cython.cast(int64_t, self.draw_uniform() * ring.size)
        elif count:
            for index in range(count):
                ratios[index] = self.draw_uniform() * sum_tree.sums[1]
            sum_tree.find_leaves(ratios, keys, count)
            for index in range(count):
                ratios[index] = sum_tree.minima[1] / sum_tree.sums[keys[index]]
                keys[index] = ring.first_key + (
                    (keys[index] - ring.first_key) & (sum_tree.leaf_count - 1)
                )

    @cython.cfunc
    def update_weights(
        self, keys: cython.pointer[int64_t], weights: cython.p_double, count: cython.Py_ssize_t
    ) -> object:
        """Set the weights of the `keys` that are still stored, and return their number."""
        updated_count: cython.Py_ssize_t = 0
        with cython.critical_section(self.lock):
            end_key: int64_t = self.ring.first_key + self.ring.size
            valid_count: cython.Py_ssize_t = 0
            while valid_count < count and 0 <= keys[valid_count] < end_key:
                updated_count += keys[valid_count] >= self.ring.first_key
                valid_count += 1
            result: object = updated_count  # Allocated before the first change.
            for index in range(count if valid_count == count else 0):
                if keys[index] >= self.ring.first_key:
                    self.sum_tree.set_leaf(keys[index], weights[index])
                    self.sum_tree.update_ancestors(keys[index], 1)
                    self.max_weight = max(self.max_weight, weights[index])
        if valid_count < count:
            raise InvalidArgumentError(
                f"{self.display_name}: expected keys in [0, {end_key}), got {keys[valid_count]}."
            )
        return result


@cython.cfunc
@cython.exceptval(-1, check=False)
def _copy_contiguous_rows(
    layout: Layout, records: cython.pointer[cython.pointer[Record]], count: cython.Py_ssize_t
) -> cython.int:
    """Fill the slab rows of a batch on several threads, except those that need a strided copy."""
    column: Column
    for column in layout.slab_columns:
        if not cnp.PyArray_IS_C_CONTIGUOUS(
            cython.cast(cnp.ndarray, column.get_cell(records[0]).source)
        ):
            continue
        copy_list: FrameCopyList = make_copy_list(StackShape(1, 1, column.min_bytes), count)
        for index in range(count):
            cell: cython.pointer[Cell] = column.get_cell(records[index])
            copy_list.append(get_array_data(cell.source), cell.row)
        copy_list.run()
        for index in range(count):
            Py_CLEAR(column.get_cell(records[index]).source)
    return 0


@cython.cfunc
def _restore_sum_tree(
    first_key: int64_t, count: cython.Py_ssize_t, weights: list, max_weight: cython.double
) -> SumTree:
    """Validate the saved weights of `count` elements, and return their sum tree."""
    if len(weights) != count or not all(
        0 < weight <= MAX_WEIGHT for weight in [max_weight, *weights]
    ):
        raise ValueError("the saved weights do not match the elements, or are out of range")
    sum_tree: SumTree = SumTree()
    sum_tree.reserve_capacity(count, first_key, 0)
    for index in range(count):
        sum_tree.set_leaf(first_key + index, weights[index])
    sum_tree.update_ancestors(first_key, count)
    return sum_tree
