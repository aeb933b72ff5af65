cdef bytes encode_value(object value, list buffers, bint tensors_as_arrays)
cpdef object decode_value(bytes body, list buffers)
