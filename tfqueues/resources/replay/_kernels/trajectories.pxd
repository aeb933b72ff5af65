cimport cython
from libc.stdint cimport int64_t, uint64_t

from tfqueues._kernels.storage.column cimport Column
from tfqueues._kernels.storage.containers cimport RingBuffer
from tfqueues._kernels.storage.layout cimport Layout
from tfqueues._kernels.storage.structs cimport Record
from tfqueues.resources.replay._kernels.containers cimport PackedRing

cdef struct ActorEntry:
    uint64_t actor
    # The actor's newest step, which may have been evicted. Inverted if it ended its episode.
    int64_t key
    bint is_used

@cython.final
cdef class TrajectoryIndex:
    cdef object spec
    cdef Layout element_layout  # The elements as the user sees them.
    cdef Layout record_layout
    cdef PackedRing ring
    cdef int link_bytes
    # The columns of `record_layout` that have these roles, or None.
    cdef Column actor
    cdef Column terminated
    cdef Column truncated
    cdef Column reward
    cdef Py_ssize_t terminated_offset  # In a row.
    cdef Py_ssize_t reward_offset
    # For each component, whether an n-step transition takes it from its last step.
    cdef bytes last_step_flags
    cdef tuple pools
    cdef tuple stack_indices  # For each pool, the frame indices of one stack.
    cdef ActorEntry* entries  # A hash table with linear probing, at most half full.
    cdef Py_ssize_t entry_capacity  # Zero or a power of two.
    cdef Py_ssize_t entry_count
    cdef int64_t discontinuity_count
    cdef int64_t step_count  # Added or loaded.
    cdef int64_t mismatch_count  # The discontinuities, and the steps whose stack did not shift.
    cdef bint has_warned
    cdef int generation  # 0 or 1.
    cdef Py_ssize_t reader_counts[2]  # By generation.

    cdef list extract_frames(self, list values, Py_ssize_t row_count)
    cdef uint64_t read_actor(self, Record* record) noexcept
    cdef ActorEntry* find_entry(self, uint64_t actor) noexcept
    cdef int64_t replace_newest_key(self, Record* record, int64_t key) except? -1
    cdef Py_ssize_t read_link(self, char* row) noexcept
    cdef void write_link(self, char* row, Py_ssize_t distance) noexcept
    cdef int prepare_records(self, Record** records, Py_ssize_t count, list sources) except -1
    cdef int plan_frames(self, Record** records, Py_ssize_t count, list sources) except -1
    cdef void push(self, Record* record, list sources) noexcept
    cdef int warn_about_mismatches(self, str display_name) except -1
    cdef int add_reader(self) noexcept
    cdef void remove_reader(self, int generation) noexcept
    cdef void reclaim_frames(self) noexcept
    cdef Py_ssize_t count_frame_bytes(self) noexcept
    cdef void complete_clones(self, RingBuffer clones) noexcept
    cdef dict save(self, RingBuffer clones)
    cdef TrajectoryIndex load(self, RingBuffer records, int64_t first_key, object state)

cdef double read_number(Column column, char* data) noexcept
