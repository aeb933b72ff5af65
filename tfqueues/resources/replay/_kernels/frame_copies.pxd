cimport cython

# An observation is `outer_count` times `size` runs of `run_bytes`, one run for each frame in turn.
cdef struct StackShape:
    Py_ssize_t outer_count
    Py_ssize_t size
    Py_ssize_t run_bytes

cdef struct FrameCopy:
    char* source
    char* target  # Where the first run of the frame goes.
    char* second_target  # NULL, unless the frame is one run and both observations have it.

@cython.final
cdef class FrameCopyList:
    cdef StackShape shape
    cdef FrameCopy* copies
    cdef Py_ssize_t count

    cdef void append(self, char* source, char* target) noexcept
    cdef int run(self) except -1

cdef FrameCopyList make_copy_list(StackShape shape, Py_ssize_t max_count)
cdef void split_stack(char* frames, char* stack, StackShape shape) noexcept
