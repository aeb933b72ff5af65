cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t

# The layouts of `DLTensor` and `DLPackExchangeAPI` in version 1 of DLPack.
cdef struct TensorDescription:
    char* data
    int32_t device_type
    int32_t device_index
    int32_t rank
    uint8_t type_code
    uint8_t bit_count
    uint16_t lane_count
    int64_t* shape
    int64_t* strides  # In elements.
    uint64_t byte_offset

cdef struct ExchangeApi:
    uint32_t major_version
    uint32_t minor_version
    void* previous_api
    void* other_functions[3]
    # Sets a Python exception on failure. The description borrows the tensor's memory.
    int (*describe_tensor)(void* tensor, TensorDescription* description) noexcept

cdef int is_plain_tensor(object value) except? -1
cdef object view_tensor(object tensor)
cdef int copy_tensor(object tensor, cnp.ndarray rows, Py_ssize_t row) except? -1
