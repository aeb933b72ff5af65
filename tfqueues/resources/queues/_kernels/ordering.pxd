from tfqueues._kernels.storage.containers cimport RingBuffer
from tfqueues._kernels.storage.structs cimport Record

cdef void insert_by_serial(RingBuffer ring, Record* record, long long serial) noexcept
