from tfqueues._kernels.storage.column cimport Column
from tfqueues._kernels.storage.containers cimport RingBuffer
from tfqueues._kernels.storage.layout cimport Layout
from tfqueues._kernels.storage.structs cimport Record
from tfqueues._kernels.waiting.resource cimport Call, Resource
from tfqueues._kernels.waiting.wait_queue cimport WaitQueue

cdef enum:
    ABSENT = -1  # The size of a component that a record does not have.

cdef class StagingStore(Resource):
    cdef readonly object spec
    cdef readonly object device_stager  # A `DeviceStager`, or None.
    cdef Layout layout
    cdef Py_ssize_t component_count     # The user's components, which are the first columns.
    cdef tuple all_indices              # The indices of the user's components.
    cdef tuple names                    # None if the components are unnamed.
    cdef tuple single_columns           # A 1-tuple for each column.
    cdef Py_ssize_t sizes_offset        # Byte offset of the component sizes in a record.
    cdef WaitQueue selective_readers    # Consumers that wait for a specific index or key.
    cdef bint are_puts_unordered        # Blocked producers may finish in any order.
    cdef Py_ssize_t capacity
    cdef Py_ssize_t memory_limit
    cdef Py_ssize_t size                # Number of complete elements.
    cdef Py_ssize_t incomplete_count
    cdef Py_ssize_t discarded_count
    cdef Py_ssize_t nbytes
    cdef Py_ssize_t peek_count          # Calls that are copying from stored arrays.
    cdef Py_ssize_t in_flight_count     # Removed elements that a failing call may reinsert.

    cdef void notify_selective_readers(self) noexcept
    cdef void wake_first_ready(self, WaitQueue wait_queue) noexcept
    cdef int clone_all_records(self, RingBuffer clones, list keys) except? -1
    cdef int restore_record(self, Record* record, dict values) except? -1
    cdef Column get_column(self, Py_ssize_t index)
    cdef Py_ssize_t* get_sizes(self, Record* record) noexcept
    cdef Record* create_empty_record(self)
    cdef int write_components(self, Record* record, tuple indices, tuple values) except? -1
    cdef int fill_slab_rows(self, Record** records, Py_ssize_t count, tuple indices) except? -1
    cdef void share_component(self, Py_ssize_t index, Record* source, Record* target) noexcept
    cdef void move_component(self, Py_ssize_t index, Record* source, Record* target) noexcept
    cdef list get_leaves(self, Record* record, tuple indices, bint needs_copy)
    cdef object get_values(self, Record* record, tuple indices, bint needs_copy)
    cdef dict get_columns(self, Record* record, Py_ssize_t column_count, bint needs_copy)
    cdef int release_unused_memory(self) except? -1
    cdef object make_end_error(self, str detail)

cdef class RecordCall(Call):
    cdef StagingStore store
    cdef Record* record    # Owned by the call, until it is stored or returned.
    cdef bint has_removed  # `record` was removed from the store, and is not yet returned.
    cdef bint is_peeking   # `record` shares arrays with the store.
    cdef bint needs_copy   # Another call may be reading the arrays in `record`.

    cdef int bind_store(self, StagingStore store, WaitQueue wait_queue) except? -1
    cdef bint try_pass_waiters(self) noexcept
    cdef void start_peek(self, Record* record, tuple indices) noexcept
    cdef int undo_removal(self) except? -1
    cdef int finish_removal(self) except? -1
    cdef object finish_call(self, object result)
