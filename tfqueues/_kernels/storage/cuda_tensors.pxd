cdef int record_cuda_events(object value) except -1
cdef int wait_for_cuda_events(object value) except -1
