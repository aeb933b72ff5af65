"""Base store of the resources that join components by key, and its entry containers.

Unlike the record containers of queues, an `EntryContainer` can remove an entry at any position.
"""

from __future__ import annotations

import cython
from cython.cimports.cpython.dict import PyDict_GetItem, PyDict_Next
from cython.cimports.cpython.object import PyObject, traverseproc, visitproc
from cython.cimports.tfqueues._kernels.storage.containers import RingBuffer
from cython.cimports.tfqueues._kernels.storage.layout import free_record
from cython.cimports.tfqueues._kernels.storage.structs import Record
from cython.cimports.tfqueues._kernels.storage.traversal import replace_traverse, visit_record
from cython.cimports.tfqueues._kernels.waiting.sleeper import get_time
from cython.cimports.tfqueues.resources.staging._kernels.store import ABSENT, StagingStore

from tfqueues._utils.arguments import UNBOUNDED
from tfqueues.errors import InvalidArgumentError, ResourceExhaustedError


@cython.no_gc
@cython.cclass
class KeyedEntry:
    """The stored components of one key."""

    def __dealloc__(self) -> None:
        if self.record != cython.NULL:
            free_record(self.record)


@cython.cclass
class EntryContainer:
    """Ordered container of entries. Callers hold the store's lock and keep the entries alive."""

    @cython.cfunc
    def get_first(self) -> KeyedEntry:
        """Return the first entry, or None if the container is empty."""
        raise NotImplementedError

    @cython.cfunc
    @cython.exceptval(-1)
    def append_entries_to(self, entries: list) -> cython.int:
        """Append all entries to `entries`."""
        raise NotImplementedError

    @cython.cfunc
    @cython.exceptval(-1)
    def reserve_capacity(self, count: cython.Py_ssize_t) -> cython.int:
        """Allocate in advance, so that the next `count` calls to `add` cannot fail."""
        return 0

    @cython.cfunc
    @cython.exceptval(-1)
    def add(self, entry: KeyedEntry, is_reinsertion: cython.bint) -> cython.int:
        """Insert `entry`. If `is_reinsertion`, it returns to the position that it had before."""
        raise NotImplementedError

    @cython.cfunc
    @cython.exceptval(-1)
    def remove(self, entry: KeyedEntry) -> cython.int:
        raise NotImplementedError


@cython.cclass
class EntryList(EntryContainer):
    """Doubly linked list of entries in insertion order."""

    @cython.cfunc
    def get_first(self) -> KeyedEntry:
        return None if self.head == cython.NULL else cython.cast(KeyedEntry, self.head)

    @cython.cfunc
    @cython.exceptval(-1)
    def append_entries_to(self, entries: list) -> cython.int:
        node: cython.p_void = self.head
        while node != cython.NULL:
            entries.append(cython.cast(KeyedEntry, node))
            node = cython.cast(KeyedEntry, node).next_node
        return 0

    @cython.cfunc
    @cython.exceptval(-1)
    def add(self, entry: KeyedEntry, is_reinsertion: cython.bint) -> cython.int:
        entry.previous_node, entry.next_node = self.tail, cython.NULL
        if is_reinsertion:  # Find the position that the entry was removed from.
            entry.previous_node, entry.next_node = cython.NULL, self.head
            while (
                entry.next_node != cython.NULL
                and cython.cast(KeyedEntry, entry.next_node).rank < entry.rank
            ):
                entry.previous_node = entry.next_node
                entry.next_node = cython.cast(KeyedEntry, entry.previous_node).next_node
        else:
            entry.rank = self.arrival_count
            self.arrival_count += 1
        _link_nodes(self, entry.previous_node, cython.cast(cython.p_void, entry))
        _link_nodes(self, cython.cast(cython.p_void, entry), entry.next_node)
        return 0

    @cython.cfunc
    @cython.exceptval(-1)
    def remove(self, entry: KeyedEntry) -> cython.int:
        _link_nodes(self, entry.previous_node, entry.next_node)
        return 0


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _link_nodes(
    entry_list: EntryList, previous_node: cython.p_void, next_node: cython.p_void
) -> cython.void:
    """Make two nodes adjacent. NULL stands for either end of the list."""
    if previous_node == cython.NULL:
        entry_list.head = next_node
    else:
        cython.cast(KeyedEntry, previous_node).next_node = next_node
    if next_node == cython.NULL:
        entry_list.tail = previous_node
    else:
        cython.cast(KeyedEntry, next_node).previous_node = previous_node


@cython.cclass
class EntryHeap(EntryContainer):
    """Min-heap of entries by key. Each entry records its position in the heap."""

    def __init__(self) -> None:
        self.heap = []

    @cython.cfunc
    def get_first(self) -> KeyedEntry:
        return cython.cast(KeyedEntry, self.heap[0]) if self.size else None

    @cython.cfunc
    @cython.exceptval(-1)
    def append_entries_to(self, entries: list) -> cython.int:
        for index in range(self.size):
            entries.append(self.heap[index])
        return 0

    @cython.cfunc
    @cython.exceptval(-1)
    def reserve_capacity(self, count: cython.Py_ssize_t) -> cython.int:
        while len(self.heap) < self.size + count:
            self.heap.append(None)
        return 0

    @cython.cfunc
    @cython.exceptval(-1)
    def add(self, entry: KeyedEntry, is_reinsertion: cython.bint) -> cython.int:
        entry.rank = entry.key
        self.reserve_capacity(1)
        self.size += 1
        return self.sift_entry(entry, self.size - 1)

    @cython.cfunc
    @cython.exceptval(-1)
    def remove(self, entry: KeyedEntry) -> cython.int:
        self.size -= 1
        last_entry: KeyedEntry = cython.cast(KeyedEntry, self.heap[self.size])
        self.heap[self.size] = None
        return 0 if last_entry is entry else self.sift_entry(last_entry, entry.position)

    @cython.cfunc
    @cython.exceptval(-1)
    def sift_entry(self, entry: KeyedEntry, free_index: cython.Py_ssize_t) -> cython.int:
        """Sift `entry` up or down from `free_index`, and store it at its position in the heap."""
        heap: list = self.heap
        while True:
            other_index: cython.Py_ssize_t = (free_index - 1) // 2
            if free_index == 0 or cython.cast(KeyedEntry, heap[other_index]).rank <= entry.rank:
                other_index = 2 * free_index + 1
                if other_index + 1 < self.size:
                    right_child: KeyedEntry = cython.cast(KeyedEntry, heap[other_index + 1])
                    other_index += (
                        right_child.rank < cython.cast(KeyedEntry, heap[other_index]).rank
                    )
                if (
                    other_index >= self.size
                    or cython.cast(KeyedEntry, heap[other_index]).rank >= entry.rank
                ):
                    break
            moved_entry: KeyedEntry = cython.cast(KeyedEntry, heap[other_index])
            heap[free_index], moved_entry.position = moved_entry, free_index
            free_index = other_index
        heap[free_index], entry.position = entry, free_index
        return 0


@cython.cclass
class KeyedStore(StagingStore):
    """Store of entries by key. Keys are exact ints or bytes, so a lookup runs no Python code.

    Callers of the C methods hold the lock, except for `restore_entry` and the `make_*_error`
    methods.
    """

    def __init__(
        self, spec: object, limits: object, device_stager: object, extra_components: tuple = ()
    ) -> None:
        StagingStore.__init__(self, spec, limits, device_stager, extra_components)
        self.entries = {}
        self.incomplete_entries = EntryList()
        self.max_incomplete = limits.max_incomplete or UNBOUNDED

    @cython.cfunc
    def find_entry(self, key: object) -> KeyedEntry:
        """Return the oldest entry of `key` that a `get` has not emptied, or None."""
        entry_pointer = PyDict_GetItem(self.entries, key)
        entry: KeyedEntry = (
            None if entry_pointer == cython.NULL else cython.cast(KeyedEntry, entry_pointer)
        )
        while entry is not None and entry.is_complete and entry.present_count == 0:
            entry = entry.next_duplicate
        return entry

    @cython.cfunc
    def register_entry(self, key: object) -> KeyedEntry:
        """Add an empty entry after any others of `key`. The caller must initialize it."""
        entry: KeyedEntry = KeyedEntry.__new__(KeyedEntry)
        entry.key = key
        last_entry: KeyedEntry = cython.cast(KeyedEntry, self.entries.setdefault(key, entry))
        if last_entry is not entry:
            while last_entry.next_duplicate is not None:
                last_entry = last_entry.next_duplicate
            last_entry.next_duplicate = entry
        return entry

    @cython.cfunc
    @cython.exceptval(-1)
    def initialize_entry(
        self,
        entry: KeyedEntry,
        record: cython.pointer[Record],
        present_count: cython.Py_ssize_t,
        created_at: cython.double,
    ) -> cython.int:
        """Make an empty entry an incomplete entry that owns `record`, without allocating."""
        entry.record, entry.present_count, entry.created_at = record, present_count, created_at
        self.incomplete_entries.add(entry, False)
        self.incomplete_count += 1
        return 0

    @cython.cfunc
    @cython.exceptval(-1)
    def mark_complete(self, entry: KeyedEntry) -> cython.int:
        self.incomplete_entries.remove(entry)
        self.incomplete_count -= 1
        entry.is_complete = True
        return 0

    @cython.cfunc
    @cython.exceptval(-1)
    def unregister_entry(self, entry: KeyedEntry) -> cython.int:
        """Remove `entry` from `entries`. The caller keeps it alive until the lock is released."""
        previous_entry: KeyedEntry = cython.cast(KeyedEntry, self.entries[entry.key])
        if previous_entry is not entry:
            while previous_entry.next_duplicate is not entry:
                previous_entry = previous_entry.next_duplicate
            previous_entry.next_duplicate = entry.next_duplicate
        elif entry.next_duplicate is None:
            del self.entries[entry.key]
        else:
            self.entries[entry.key] = entry.next_duplicate
        entry.next_duplicate = None
        return 0

    @cython.cfunc
    @cython.exceptval(-1)
    def list_expired(self, cutoff_time: cython.double, expired: list) -> cython.int:
        """Append the incomplete entries with `created_at <= cutoff_time` to `expired`."""
        node: cython.p_void = self.incomplete_entries.head
        while node != cython.NULL and cython.cast(KeyedEntry, node).created_at <= cutoff_time:
            expired.append(cython.cast(KeyedEntry, node))
            node = cython.cast(KeyedEntry, node).next_node
        return 0

    @cython.cfunc
    @cython.exceptval(-1)
    def discard_entries(self, expired: list) -> cython.int:
        """Remove the incomplete entries in `expired`, without allocating."""
        entry: KeyedEntry
        for entry in expired:
            self.unregister_entry(entry)
            self.incomplete_entries.remove(entry)
            self.incomplete_count -= 1
            self.discarded_count += 1
            self.nbytes -= entry.record.nbytes
        return 0

    @cython.cfunc
    @cython.exceptval(-1)
    def clone_entries(
        self, container: EntryContainer, clones: RingBuffer, keys: list
    ) -> cython.int:
        """Append the cloned records of `container` to `clones`, and their keys to `keys`."""
        start_index: cython.Py_ssize_t = len(keys)
        container.append_entries_to(keys)
        clones.reserve_capacity(len(keys) - start_index)
        for index in range(start_index, len(keys)):
            entry: KeyedEntry = cython.cast(KeyedEntry, keys[index])
            clones.push(self.layout.clone(entry.record))
            keys[index] = entry.key
        return 0

    @cython.cfunc
    def restore_entry(self, new_store: KeyedStore, key: object, values: dict) -> KeyedEntry:
        """Add a saved entry to `new_store`, which no other thread can reach, without the lock."""
        entry: KeyedEntry = new_store.register_entry(key)
        new_store.initialize_entry(entry, self.create_empty_record(), len(values), get_time())
        self.restore_record(entry.record, values)
        new_store.nbytes += entry.record.nbytes
        return entry

    @cython.cfunc
    @cython.exceptval(check=False)
    def swap_entries(self, new_store: KeyedStore) -> cython.void:
        """Swap entries with `new_store`, which frees the old ones after the lock is released."""
        self.entries, new_store.entries = new_store.entries, self.entries
        self.incomplete_entries, new_store.incomplete_entries = (
            new_store.incomplete_entries,
            self.incomplete_entries,
        )
        self.discarded_count += self.incomplete_count
        self.size, self.incomplete_count, self.nbytes = (
            new_store.size,
            new_store.incomplete_count,
            new_store.nbytes,
        )

    @cython.cfunc
    def make_max_incomplete_error(self) -> object:
        return ResourceExhaustedError(
            f"{self.display_name}: the number of incomplete entries would exceed "
            f"max_incomplete={self.max_incomplete}. Complete some entries, or call expire()."
        )

    @cython.cfunc
    def make_already_set_error(self, key: object, index: cython.Py_ssize_t) -> object:
        component = self.spec.components[index]
        return InvalidArgumentError(component.format_error(f"the key {key!r} already has a value"))

    def save(self) -> list:
        """Return the saved records in an order that does not depend on the layout of a heap."""
        saved_records: list = StagingStore.save(self)
        if self.uses_heap:
            saved_records.sort(key=_get_sort_key)
        return saved_records

    def list_incomplete(self) -> list:
        """Return `(key, age, missing indices)` for each incomplete entry, oldest first."""
        keys: list = []
        creation_times: list = []
        is_missing: list = []
        with cython.critical_section(self.lock):
            node: cython.p_void = self.incomplete_entries.head
            while node != cython.NULL:
                entry: KeyedEntry = cython.cast(KeyedEntry, node)
                keys.append(entry.key)
                creation_times.append(entry.created_at)
                for index in range(self.component_count):
                    is_missing.append(self.get_sizes(entry.record)[index] == ABSENT)
                node = entry.next_node
        current_time: cython.double = get_time()
        result: list = []
        for row in range(len(keys)):
            missing: list = []
            for index in range(self.component_count):
                if is_missing[row * self.component_count + index]:
                    missing.append(index)
            result.append((keys[row], current_time - creation_times[row], missing))
        return result

    def expire(self, seconds: cython.double, create_result: object) -> list:
        """Remove the incomplete entries that are at least `seconds` old.

        Returns `create_result(key, age, {index: value})` for each. The entries are removed only
        when all results exist, and the result of an entry that has changed meanwhile is rebuilt.
        """
        current_time: cython.double = get_time()
        component_counts: dict = {}  # Each entry's `present_count` when it was cloned.
        results_by_entry: dict = {}
        entry: KeyedEntry
        while True:
            expired, changed_entries, results = [], [], []
            clones: RingBuffer = RingBuffer()
            with cython.critical_section(self.lock):
                self.list_expired(current_time - seconds, expired)
                for entry in expired:
                    if component_counts.get(entry) == entry.present_count:
                        results.append(results_by_entry[entry])
                    else:
                        component_counts[entry] = entry.present_count
                        changed_entries.append(entry)
                        clones.reserve_capacity(1)
                        clones.push(self.layout.clone(entry.record))
                if not changed_entries:
                    self.discard_entries(expired)
                    self.notify()
                    break
            for row in range(clones.size):
                entry = changed_entries[row]
                values: dict = self.get_columns(
                    clones.get_record(row), self.component_count, self.peek_count > 0
                )
                results_by_entry[entry] = create_result(
                    entry.key, current_time - entry.created_at, values
                )
        self.send_wakeups()
        return results


def _get_sort_key(saved_entry: tuple) -> tuple:
    is_complete, rank, _ = saved_entry
    return (0, rank) if is_complete else (1, 0)


@cython.cfunc
def create_detached_store() -> KeyedStore:
    """Return a store that has only entry containers, into which a state is loaded."""
    new_store: KeyedStore = KeyedStore.__new__(KeyedStore)
    new_store.entries, new_store.incomplete_entries = {}, EntryList()
    return new_store


@cython.cfunc
@cython.exceptval(-1, check=False)
def _traverse_store(
    store: cython.pointer[PyObject], visit: visitproc, argument: cython.p_void
) -> cython.int:
    """Also visit the records of the entries, which the garbage collector does not track."""
    status: cython.int = _traverse_fields(store, visit, argument)
    if cython.cast(KeyedStore, store).entries is None:
        return status
    position: cython.Py_ssize_t = 0
    entry: cython.pointer[PyObject] = cython.NULL
    while status == 0 and PyDict_Next(
        cython.cast(KeyedStore, store).entries,
        cython.address(position),
        cython.NULL,
        cython.address(entry),
    ):
        while status == 0 and cython.cast(object, entry) is not None:
            status = visit_record(cython.cast(KeyedEntry, entry).record, visit, argument)
            entry = cython.cast(
                cython.pointer[PyObject], cython.cast(KeyedEntry, entry).next_duplicate
            )
    return status


_traverse_fields = cython.declare(traverseproc, replace_traverse(KeyedStore, _traverse_store))
