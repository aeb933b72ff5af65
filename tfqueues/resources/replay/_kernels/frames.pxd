cimport cython
cimport numpy as cnp
from libc.stdint cimport int32_t

from tfqueues._kernels.storage.column cimport Column
from tfqueues._kernels.storage.structs cimport Record
from tfqueues.resources.replay._kernels.containers cimport RowArray
from tfqueues.resources.replay._kernels.frame_copies cimport FrameCopyList, StackShape

@cython.final
cdef class FramePool:
    # The observation is side 0, and the next observation, if there is one, is side 1.
    cdef int side_count
    cdef Py_ssize_t component_indices[2]
    cdef Py_ssize_t offsets[2]  # Where a record has the frame indices of each side.
    cdef Py_ssize_t row_offset  # Where a row has the index of its newest frame.
    cdef Column column  # The observation as the user sees it.
    cdef StackShape shape
    cdef RowArray frames
    cdef RowArray links  # For each frame, the index of the previous one, or of the next free one.
    cdef Py_ssize_t end_index  # No frame from this index on has been used.
    cdef Py_ssize_t pending_count  # The frames that the current add will store.
    # The free frames, in the order of their release. The first `reusable_count` have no readers,
    # and the next `draining_count` were released before the current generation of readers.
    cdef int32_t first_free_index
    cdef int32_t last_free_index
    cdef Py_ssize_t free_count
    cdef Py_ssize_t reusable_count
    cdef Py_ssize_t draining_count

    cdef int32_t* get_indices(self, Record* record, int side) noexcept
    cdef char* get_source(self, list sources, Record* record, int side, Py_ssize_t position) noexcept
    cdef int32_t* get_link(self, int32_t index) noexcept
    cdef int32_t read_newest(self, char* row) noexcept
    cdef bint is_same_frame(self, char* frame, char* other_frame) noexcept
    cdef void find_frames(self, char* row, int side, int32_t* indices) noexcept
    cdef cnp.ndarray split_stacks(self, cnp.ndarray stacks)
    cdef bint is_continuation(self, list sources, Record* record, Record* previous, char* previous_row) noexcept
    cdef bint mark_shared_frames(self, list sources, Record* record, bint is_continued) noexcept
    cdef int reserve_pending_frames(self) except -1
    cdef void store_frames(self, list sources, Record* record, char* row, char* previous_row) noexcept
    cdef void release_frames(self, char* row, bint has_successor) noexcept
    cdef void list_copies(self, FrameCopyList copy_list, char** rows, char** next_rows, Py_ssize_t count, list leaves) noexcept
    cdef cnp.ndarray save(self, Record** clones, Py_ssize_t count, object lock)
    cdef cnp.ndarray validate_saved_frames(self, Record** records, Py_ssize_t count, object saved_frames)
