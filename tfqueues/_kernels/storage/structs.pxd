from cpython.object cimport PyObject
from libc.stdint cimport int64_t

# One stored element. Its cells and then its inline components follow it in the same allocation.
cdef struct Record:
    double timestamp  # The time of the enqueue.
    Py_ssize_t nbytes  # The size that counts against `memory_limit`.
    int64_t serial  # The number of elements that were enqueued earlier.
    int cell_count
    bint is_filling  # The producer is still copying into the slab rows.

# A component that is stored outside its record.
cdef struct Cell:
    PyObject* owner  # A block, an array or the value itself.
    char* row  # For a slab row, its address in the block.
    PyObject* source  # The producer's array, until it has been copied into the row.

cdef struct HeapEntry:
    int64_t priority
    int64_t serial
    Record* record

cdef enum Storage:
    INLINE  # Small and of fixed shape: bytes in the record.
    SLAB  # Large and of fixed shape: a row of a batch-shaped block.
    BOXED  # Of varying shape, or an array of strings or objects: a separate array.
    REFERENCE  # One string or object.

cdef enum:
    MAX_DIMS = 64
