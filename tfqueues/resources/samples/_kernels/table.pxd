cimport cython
from libc.stdint cimport int64_t

from tfqueues._kernels.waiting.wait_queue cimport WaitQueue
from tfqueues.resources.staging._kernels.keyed_store cimport (
    EntryHeap,
    EntryList,
    KeyedEntry,
    KeyedStore,
)

cdef enum UnitState:
    WAITING  # For a row or a column.
    READY
    LEASED
    ENDED  # Finished or dropped.

cdef enum DropReason:
    NOT_DROPPED
    STALE
    DISCARDED
    EXPIRED

@cython.final
cdef class TaskUnit(KeyedEntry):
    cdef UnitState state
    cdef Py_ssize_t missing_count  # The rows that are absent, or lack a column of the task.
    cdef void* first_row           # Borrowed, and valid unless the state is ENDED.

@cython.final
cdef class VersionEntry(KeyedEntry):
    cdef void* group  # Borrowed.

@cython.final
cdef class SampleGroup(KeyedEntry):
    cdef EntryList rows
    cdef tuple units                 # Those of the first row, which grouped tasks use.
    cdef VersionEntry version_entry  # None unless the table has a `max_staleness`.
    cdef void* older                 # Borrowed references to the neighbors with the same ID.
    cdef void* newer
    cdef Py_ssize_t active_count     # The units that are READY or LEASED.
    cdef bint is_idle                # The group is in `incomplete_entries`, and can expire.
    cdef bint is_unlinked
    cdef DropReason drop_reason

@cython.final
cdef class SampleRow(KeyedEntry):
    cdef SampleGroup group
    cdef tuple units  # A `TaskUnit` for each task.
    cdef object version
    cdef Py_ssize_t unfinished_count
    cdef bint is_dropped

@cython.final
cdef class TaskQueue:
    cdef readonly object spec
    cdef Py_ssize_t index
    cdef bint is_grouped
    cdef Py_ssize_t unit_size  # Rows.
    cdef tuple column_indices
    cdef tuple token_indices
    cdef EntryHeap ready_units
    cdef Py_ssize_t waiting_count  # Units.
    cdef Py_ssize_t leased_count
    cdef Py_ssize_t lease_count    # Active leases.
    cdef bint taker_holds_batch    # The `holds_batch` of the last take.
    cdef Py_ssize_t unmet_size     # The `min_size` of the last take, unless that succeeded.
    cdef Py_ssize_t max_min_size   # The largest `min_size` so far, or 0 before the first take.
    cdef bint has_later_take       # A take of any task began after this task's last lease ended.
    cdef WaitQueue takers
    cdef WaitQueue watchers

@cython.final
cdef class SampleTable(KeyedStore):
    cdef readonly object schema
    cdef readonly tuple tasks
    cdef readonly dict columns     # Each `Column` by name.
    cdef Py_ssize_t group_size     # 0 if no task is grouped.
    cdef double group_timeout
    cdef int64_t max_staleness     # Negative for no limit.
    cdef double lease_changed_at  # When a lease last began or ended.
    cdef Py_ssize_t samples_per_version  # 0 if it is measured.
    cdef readonly object version
    cdef dict groups               # The newest group of each ID.
    cdef EntryHeap versions
    cdef dict leases
    cdef WaitQueue admissions
    cdef KeyedEntry removed_rows   # Linked by `next_duplicate`, to be freed outside the lock.
    cdef int64_t next_key
    cdef int64_t next_lease_id
    cdef bint is_cancelled
    cdef Py_ssize_t reserved_count  # The rows that the incomplete groups lack.
    cdef Py_ssize_t admitted_count
    cdef Py_ssize_t added_count
    cdef Py_ssize_t finished_count
    cdef Py_ssize_t returned_count
    cdef Py_ssize_t drop_counts[4]
    cdef Py_ssize_t current_finished_count   # Finished rows that were taken at this version.
    cdef Py_ssize_t previous_finished_count  # The same for the previous version.
    cdef int64_t version_step

    cdef SampleRow create_row(self)
    cdef SampleGroup create_group(self, object group_id)
    cdef SampleGroup find_open_group(self, object group_id)
    cdef int reserve_heaps(self, Py_ssize_t row_count) except -1
    cdef int open_group(self, SampleGroup group) except -1
    cdef int add_row(self, SampleGroup group, SampleRow row) except -1
    cdef int index_version(self, SampleRow row) except -1
    cdef void complete_group(self, SampleGroup group) noexcept
    cdef bint has_columns(self, SampleRow row, TaskQueue task) noexcept
    cdef int count_readable_row(self, SampleRow row, TaskQueue task) except -1
    cdef int set_state(self, TaskQueue task, TaskUnit unit, UnitState state) except -1
    cdef int end_unit(self, TaskQueue task, TaskUnit unit, bint is_dropped) except -1
    cdef int remove_row(self, SampleRow row) except -1
    cdef int touch_group(self, SampleGroup group) except -1
    cdef int unlink_group(self, SampleGroup group) except -1
    cdef int drop_group(self, SampleGroup group, DropReason reason) except -1
    cdef int drop_stale_groups(self) except -1
    cdef double get_expiry_time(self) noexcept
    cdef bint is_waiting_for_rows(self) noexcept
    cpdef int expire_groups(self) except -1
    cdef int finish_change(self) except -1

cdef TaskUnit get_unit(SampleRow row, TaskQueue task)
