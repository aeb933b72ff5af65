from libc.stdint cimport int64_t

from tfqueues._kernels.storage.containers cimport RingBuffer
from tfqueues._kernels.storage.structs cimport Record
from tfqueues.resources.staging._kernels.store cimport StagingStore

cdef class KeyedEntry:
    cdef object key
    cdef Record* record
    cdef Py_ssize_t present_count      # Number of components in `record`.
    cdef bint is_complete              # Stays set after components are removed.
    cdef Py_ssize_t pending_get_count  # `get` calls that may still undo their removal.
    cdef double created_at
    cdef KeyedEntry next_duplicate     # An entry of `key` that was added during those calls.
    cdef void* previous_node           # Borrowed references to the neighbors in an `EntryList`.
    cdef void* next_node
    cdef int64_t rank                  # The key in an `EntryHeap`, or the serial in an `EntryList`.
    cdef Py_ssize_t position           # The index in an `EntryHeap`.

cdef class EntryContainer:
    cdef KeyedEntry get_first(self)
    cdef int append_entries_to(self, list entries) except? -1
    cdef int reserve_capacity(self, Py_ssize_t count) except? -1
    cdef int add(self, KeyedEntry entry, bint is_reinsertion) except? -1
    cdef int remove(self, KeyedEntry entry) except? -1

cdef class EntryList(EntryContainer):
    cdef void* head
    cdef void* tail
    cdef int64_t arrival_count

cdef class EntryHeap(EntryContainer):
    cdef list heap  # The first `size` items are entries, and the rest are None.
    cdef Py_ssize_t size

    cdef int sift_entry(self, KeyedEntry entry, Py_ssize_t free_index) except? -1

cdef class KeyedStore(StagingStore):
    cdef dict entries
    cdef EntryList incomplete_entries  # Oldest first.
    cdef Py_ssize_t max_incomplete
    # Complete entries are in a heap, and `clone_all_records` lists their ranks.
    cdef bint uses_heap

    cdef KeyedEntry find_entry(self, object key)
    cdef KeyedEntry register_entry(self, object key)
    cdef int initialize_entry(
        self, KeyedEntry entry, Record* record, Py_ssize_t present_count, double created_at
    ) except? -1
    cdef int mark_complete(self, KeyedEntry entry) except? -1
    cdef int unregister_entry(self, KeyedEntry entry) except? -1
    cdef int list_expired(self, double cutoff_time, list expired) except? -1
    cdef int discard_entries(self, list expired) except? -1
    cdef int clone_entries(self, EntryContainer container, RingBuffer clones, list keys) except? -1
    cdef KeyedEntry restore_entry(self, KeyedStore new_store, object key, dict values)
    cdef void swap_entries(self, KeyedStore new_store) noexcept
    cdef object make_max_incomplete_error(self)
    cdef object make_already_set_error(self, object key, Py_ssize_t index)

cdef KeyedStore create_detached_store()
