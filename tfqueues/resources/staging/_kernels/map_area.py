"""The store, calls and compiled methods of `MapStagingArea`.

Waiters are not served in arrival order, because the first may depend on a later one. While all
readers wait for distinct keys, a `put` finds its reader by key. Otherwise the wait queue is
searched while any entry is complete, so that competing readers are woken in arrival order.
"""

import cython
from cython.cimports.cpython.long import PyLong_AsLongLongAndOverflow
from cython.cimports.libc.math import INFINITY
from cython.cimports.tfqueues._kernels.storage.containers import RingBuffer
from cython.cimports.tfqueues._kernels.storage.structs import Record
from cython.cimports.tfqueues._kernels.waiting.resource import (
    Call,
    check_store,
    to_timeout_seconds,
)
from cython.cimports.tfqueues._kernels.waiting.sleeper import get_time
from cython.cimports.tfqueues._kernels.waiting.wait_queue import WaiterGroup
from cython.cimports.tfqueues.resources.staging._kernels.keyed_store import (
    EntryContainer,
    EntryHeap,
    EntryList,
    KeyedEntry,
    KeyedStore,
    create_detached_store,
)
from cython.cimports.tfqueues.resources.staging._kernels.store import ABSENT, RecordCall

from tfqueues.errors import InvalidArgumentError, ResourceExhaustedError
from tfqueues.resources.staging._components import (
    as_component_indices,
    as_integer_key,
    split_put_arguments,
)

# The results of `get_put_status`.
ACCEPTED = cython.declare(cython.int, 0)
NO_CAPACITY = cython.declare(cython.int, 1)
CLOSED = cython.declare(cython.int, 2)
ALREADY_SET = cython.declare(cython.int, 3)
ENTRY_TOO_LARGE = cython.declare(cython.int, 4)
TOO_MANY_INCOMPLETE = cython.declare(cython.int, 5)


@cython.final
@cython.cclass
class MapStagingStore(KeyedStore):
    """The entries of a `MapStagingArea`."""

    complete_entries: EntryContainer
    load_count: cython.Py_ssize_t  # Calls of `load`. A removal cannot be undone after one.
    readers_by_key: dict  # One blocked reader for each key.
    may_have_missed_reader: cython.bint  # A reader that can finish may not have been woken.

    def __init__(
        self, spec: object, limits: object, device_stager: object, ordered: object
    ) -> None:
        KeyedStore.__init__(self, spec, limits, device_stager)
        self.complete_entries = EntryHeap() if ordered else EntryList()
        self.uses_heap = ordered
        self.are_puts_unordered = True
        self.readers_by_key = {}

    @cython.cfunc
    @cython.exceptval(check=False)
    def can_wake_by_key(self) -> cython.bint:
        """Return whether `readers_by_key` has every blocked reader, so no search is needed."""
        return len(self.readers_by_key) == self.selective_readers.count and not self.closed

    @cython.cfunc
    @cython.exceptval(check=False)
    def notify_selective_readers(self) -> cython.void:
        reader: MapReadCall
        waiter_group: WaiterGroup = self.selective_readers.waiter_groups
        while waiter_group is not None:  # A new waiter is the last of its group.
            reader = cython.cast(MapReadCall, waiter_group.tail)
            if reader.key is not None:
                try:  # noqa: SIM105
                    self.readers_by_key.setdefault(reader.key, reader)
                except MemoryError:
                    pass  # While `readers_by_key` lacks a reader, the wait queue is searched.
            waiter_group = waiter_group.next
        if not self.can_wake_by_key():
            self.may_have_missed_reader = True
            if self.closed or self.complete_entries.get_first() is not None:
                self.wake_first_ready(self.selective_readers)
        elif self.may_have_missed_reader:
            self.may_have_missed_reader = False
            for reader in self.readers_by_key.values():
                if not reader.is_woken and reader.get_ready_time() == 0:
                    self.wake(reader)

    @cython.cfunc
    @cython.exceptval(-1)
    def clone_all_records(self, clones: RingBuffer, keys: list) -> cython.int:
        self.clone_entries(self.complete_entries, clones, keys)
        return self.clone_entries(self.incomplete_entries, clones, keys)

    def requeue(self, key: object, indices: object, values: tuple, serial: cython.longlong) -> None:
        """Undo a `get`. The entry returns to the head, behind those with a lower `serial`."""
        call: MapReadCall = _make_read_call(self, key, indices)
        self.write_components(call.record, call.indices, values)
        with cython.critical_section(self.lock):
            self.complete_entries.reserve_capacity(1 + self.in_flight_count)
            entry: KeyedEntry = self.find_entry(key)
            has_other_components: cython.bint = (
                entry is not None and entry.is_complete and entry.present_count > 0
            )
            index: cython.Py_ssize_t
            for index in call.indices if has_other_components else ():
                has_other_components &= self.get_sizes(entry.record)[index] == ABSENT
            if not has_other_components:
                entry = self.register_entry(key)
            self.nbytes += call.record.nbytes
            if has_other_components:
                for index in call.indices:
                    self.move_component(index, call.record, entry.record)
                entry.present_count += len(call.indices)
            else:
                self.initialize_entry(entry, call.record, len(call.indices), 0)
                call.record = cython.NULL
                self.mark_complete(entry)
                entry.rank = serial
                self.complete_entries.add(entry, True)
                self.size += 1
            self.may_have_missed_reader = True
            self.notify()
        self.send_wakeups()

    def clear(self) -> None:
        self.load([])

    def load(self, saved_records: object) -> None:
        """Replace the contents with the result of `save`. If this raises, nothing has changed."""
        new_store: KeyedStore = create_detached_store()
        complete_entries: EntryContainer = type(self.complete_entries)()
        for is_complete, key, values in saved_records:
            entry: KeyedEntry = self.restore_entry(new_store, _convert_key(self, key), dict(values))
            if is_complete or entry.present_count == self.component_count:
                new_store.mark_complete(entry)
                complete_entries.add(entry, False)
                new_store.size += 1
        with cython.critical_section(self.lock):
            self.swap_entries(new_store)
            complete_entries, self.complete_entries = self.complete_entries, complete_entries
            self.load_count += 1
            self.may_have_missed_reader = True
            self.notify()
        self.send_wakeups()
        del new_store, complete_entries
        self.release_unused_memory()

    @cython.cfunc
    @cython.exceptval(check=False)
    def get_put_status(
        self,
        key: object,
        indices: tuple,
        record: cython.pointer[Record],
        error_index: cython.pointer[cython.Py_ssize_t],
    ) -> cython.int:
        """Return the status that a `put` would have now. Requires the lock.

        For ALREADY_SET, `error_index[0]` is the index of the component that has a value.
        """
        if self.closed:
            return CLOSED
        entry: KeyedEntry = self.find_entry(key)
        present_count: cython.Py_ssize_t = len(indices)
        if entry is not None:
            for index in indices:
                error_index[0] = index
                if entry.is_complete or self.get_sizes(entry.record)[error_index[0]] != ABSENT:
                    return ALREADY_SET
            if entry.record.nbytes + record.nbytes > self.memory_limit:
                return ENTRY_TOO_LARGE
            present_count += entry.present_count
        elif present_count < self.component_count and self.incomplete_count >= self.max_incomplete:
            return TOO_MANY_INCOMPLETE
        if self.nbytes + record.nbytes > self.memory_limit:
            return NO_CAPACITY
        return (
            NO_CAPACITY
            if present_count == self.component_count and self.size >= self.capacity
            else ACCEPTED
        )

    @cython.cfunc
    @cython.exceptval(-1)
    def store_components(
        self, key: object, indices: tuple, record: cython.pointer[cython.pointer[Record]]
    ) -> cython.int:
        """Empty `record[0]` into the entry, or adopt it and set it to NULL. Requires the lock."""
        nbytes: cython.Py_ssize_t = record[0].nbytes
        count: cython.Py_ssize_t = len(indices)
        entry: KeyedEntry = self.find_entry(key)
        self.complete_entries.reserve_capacity(1 + self.in_flight_count)
        if entry is None:
            entry = self.register_entry(key)
            self.initialize_entry(
                entry, record[0], count, get_time() if count < self.component_count else 0
            )
            record[0] = cython.NULL
        else:
            for index in indices:
                self.move_component(index, record[0], entry.record)
            entry.present_count += count
        self.nbytes += nbytes
        if entry.present_count == self.component_count:
            self.mark_complete(entry)
            self.complete_entries.add(entry, False)
            self.size += 1
            if self.readers_by_key and self.can_wake_by_key():
                reader: Call = cython.cast(Call, self.readers_by_key.get(key))
                if reader is not None and not reader.is_woken:
                    self.wake(reader)
        return 0


@cython.cclass
class KeyedCall(RecordCall):
    """A call on the components `indices` of the entry `key`."""

    key: object
    indices: tuple
    error_index: cython.Py_ssize_t  # Index of the component that made the call fail.

    @cython.cfunc
    @cython.exceptval(check=False)
    def is_order_independent(self) -> cython.bint:
        return self.try_pass_waiters()

    @cython.cfunc
    @cython.exceptval(check=False)
    def may_barge(self) -> cython.bint:
        return False


@cython.final
@cython.cclass
class MapPutCall(KeyedCall):
    """Waits for capacity, and stores the components in `record`."""

    status: cython.int

    @cython.cfunc
    @cython.exceptval(check=False)
    def get_ready_time(self) -> cython.double:
        store: MapStagingStore = cython.cast(MapStagingStore, self.store)
        self.status = store.get_put_status(
            self.key, self.indices, self.record, cython.address(self.error_index)
        )
        return INFINITY if self.status == NO_CAPACITY else 0

    @cython.cfunc
    @cython.exceptval(-1)
    def commit(self) -> cython.int:
        if self.status == ACCEPTED:
            store: MapStagingStore = cython.cast(MapStagingStore, self.store)
            store.store_components(self.key, self.indices, cython.address(self.record))
        return True

    @cython.cfunc
    def describe_wait_condition(self) -> str:
        return (
            f"for capacity for the key {self.key} ({self.store.size} complete and "
            f"{self.store.incomplete_count} incomplete entries of {self.store.nbytes} bytes stored)"
        )

    @cython.ccall
    def result(self) -> object:
        store: MapStagingStore = cython.cast(MapStagingStore, self.store)
        if self.status == ACCEPTED:
            return None
        if self.status == CLOSED:
            raise store.make_closed_error()
        if self.status == ALREADY_SET:
            raise store.make_already_set_error(self.key, self.error_index)
        if self.status == TOO_MANY_INCOMPLETE:
            raise store.make_max_incomplete_error()
        raise ResourceExhaustedError(
            f"{store.display_name}: the components of the key {self.key} together exceed "
            f"memory_limit={store.memory_limit}."
        )


@cython.final
@cython.cclass
class MapReadCall(KeyedCall):
    """A `get` or `peek`. If `key` is None, it reads the first complete entry."""

    is_removal: cython.bint
    entry: KeyedEntry
    load_count: cython.Py_ssize_t  # The store's `load_count` at the commit.

    @cython.cfunc
    def find_target_entry(self) -> KeyedEntry:
        """Return the complete entry that this call would read, or None."""
        store: MapStagingStore = cython.cast(MapStagingStore, self.store)
        entry: KeyedEntry = (
            store.complete_entries.get_first() if self.key is None else store.find_entry(self.key)
        )
        return entry if entry is not None and entry.is_complete else None

    @cython.cfunc
    @cython.exceptval(check=False)
    def get_ready_time(self) -> cython.double:
        return 0 if self.store.closed or self.find_target_entry() is not None else INFINITY

    @cython.cfunc
    @cython.exceptval(check=False)
    def is_order_independent(self) -> cython.bint:
        store: MapStagingStore = cython.cast(MapStagingStore, self.store)
        is_only_reader = (
            self.key is not None
            and store.can_wake_by_key()
            and self.key not in store.readers_by_key
        )
        return is_only_reader or self.try_pass_waiters()

    @cython.cfunc
    @cython.exceptval(check=False)
    def leave_wait_queue(self) -> cython.void:
        store: MapStagingStore = cython.cast(MapStagingStore, self.store)
        if self.waiter_group is not None and store.readers_by_key.get(self.key) is self:
            del store.readers_by_key[self.key]
        Call.leave_wait_queue(self)

    @cython.cfunc
    @cython.exceptval(-1)
    def commit(self) -> cython.int:
        store: MapStagingStore = cython.cast(MapStagingStore, self.store)
        entry: KeyedEntry = self.find_target_entry()
        self.entry = entry
        if entry is None:
            return True
        if entry.present_count < store.component_count:
            for index in self.indices:
                self.error_index = index
                if store.get_sizes(entry.record)[self.error_index] == ABSENT:
                    return True
        if not self.is_removal:
            self.start_peek(entry.record, self.indices)
            return True
        for index in self.indices:
            store.move_component(index, entry.record, self.record)
        self.has_removed, self.needs_copy, self.load_count = (
            True,
            store.peek_count > 0,
            store.load_count,
        )
        store.in_flight_count += 1
        entry.pending_get_count += 1
        store.nbytes -= self.record.nbytes
        entry.present_count -= len(self.indices)
        if entry.present_count == 0:
            store.complete_entries.remove(entry)
            store.size -= 1
        return True

    @cython.cfunc
    @cython.exceptval(-1)
    def finish_removal(self) -> cython.int:
        # An emptied entry stays in `entries` until now, so that `undo_removal` does not allocate.
        store: MapStagingStore = cython.cast(MapStagingStore, self.store)
        self.entry.pending_get_count -= 1
        if (
            self.entry.present_count == 0
            and self.entry.pending_get_count == 0
            and self.load_count == store.load_count
        ):
            store.unregister_entry(self.entry)
        return 0

    @cython.cfunc
    @cython.exceptval(-1)
    def undo_removal(self) -> cython.int:
        store: MapStagingStore = cython.cast(MapStagingStore, self.store)
        entry: KeyedEntry = self.entry
        if self.load_count != store.load_count:
            return 0
        entry.pending_get_count -= 1
        if entry.present_count == 0:
            store.complete_entries.add(entry, True)
            store.may_have_missed_reader = True
            store.size += 1
        store.nbytes += self.record.nbytes
        for index in self.indices:
            store.move_component(index, self.record, entry.record)
        entry.present_count += len(self.indices)
        return 0

    @cython.cfunc
    def describe_wait_condition(self) -> str:
        return "for a complete entry" + ("" if self.key is None else f" of the key {self.key}")

    @cython.ccall
    def result(self) -> object:
        if self.has_removed or self.is_peeking:
            values = self.store.get_values(self.record, self.indices, self.needs_copy)
            return self.finish_call((self.entry.key, values) if self.has_removed else values)
        if self.entry is None:
            raise self.store.make_end_error(
                "no entry is complete"
                if self.key is None
                else f"the key {self.key} is not complete"
            )
        component = self.store.spec.components[self.error_index]
        raise InvalidArgumentError(
            component.format_error(f"the value was already removed from the key {self.entry.key}")
        )


@cython.cclass
class MapStagingAreaCore:
    """The compiled methods of `MapStagingArea`."""

    _store = cython.declare(MapStagingStore, visibility="readonly")

    def __init__(self, store: MapStagingStore) -> None:
        if store is None or self._store is not None:
            raise TypeError("The staging area can be initialized only once.")
        self._store = store

    def put(
        self, key: object, vals: object, indices: object = None, timeout: object = None
    ) -> object:
        """Store copies of some or all components of a key. If this raises, nothing was stored.

        The call waits until the values fit in `memory_limit` and, if they complete the entry, until
        the entry fits in `capacity`.

        Args:
            key: An int64 key.
            vals: A dict if the components have names. Otherwise a list or tuple with a value for
                each index in `indices`, or a single value.
            indices: The increasing component indices of `vals`. Required if the components are
                unnamed, and not allowed if they have names.
            timeout: Maximum seconds to wait. None waits indefinitely, and 0 does not wait.

        Raises:
            InvalidArgumentError: A component of `key` already has a value, or `vals` or `indices`
                does not match the declared components.
            IndexError: An index is not less than the number of components.
            TypeError: `key` or a value cannot be converted to its dtype.
            ResourceExhaustedError: The entry would be larger than `memory_limit`, or the number of
                incomplete entries would exceed `max_incomplete`.
            DeadlineExceededError: `timeout` expired.
            CancelledError: The area is closed.
        """
        store: MapStagingStore = _get_store(self)
        if timeout is not None:
            to_timeout_seconds(timeout)
        key = _convert_key(store, key)
        selected_indices: tuple = None
        values: tuple = None
        if store.names is None:
            if type(vals) is tuple or type(vals) is list:
                selected_indices, values = _try_convert_indices(store, indices), tuple(vals)
        elif type(vals) is dict and indices is None:
            selected_indices, values = _try_split_named_values(store, vals)
        if selected_indices is None or len(selected_indices) != len(values):
            selected_indices, values = split_put_arguments(store.spec, vals, indices)
        call: MapPutCall = _try_put(store, key, selected_indices, values)
        return None if call is None else call.run(timeout)

    def get(self, key: object = None, indices: object = None, timeout: object = None) -> object:
        """Remove and return components of an entry, waiting until it is complete.

        Args:
            key: The key of the entry. None selects the smallest complete key if the area is
                `ordered`, and otherwise the key that was completed first.
            indices: The indices or names of the components, in component order. None selects all.
            timeout: Maximum seconds to wait. None waits indefinitely, and 0 does not wait.

        Returns:
            `(key, values)`. `values` is a list, or a dict if the components have names.

        Raises:
            InvalidArgumentError: `indices` is invalid, or a selected component was already removed.
            IndexError: An index is not less than the number of components.
            DeadlineExceededError: `timeout` expired.
            OutOfRangeError: The area is closed, and the entry is not complete.
            ProducerError: The area has failed, and the entry is not complete.
        """
        store: MapStagingStore = _get_store(self)
        call: MapReadCall = _make_read_call(
            store, None if key is None else _convert_key(store, key), indices
        )
        call.is_removal = True
        return call.run(timeout)

    def peek(self, key: object, indices: object = None, timeout: object = None) -> object:
        """Return copies of components of an entry, waiting until it is complete.

        Args:
            key: The key of the entry.
            indices: The indices or names of the components, in component order. None selects all.
            timeout: Maximum seconds to wait. None waits indefinitely, and 0 does not wait.

        Returns:
            A list of the values, or a dict if the components have names.

        Raises:
            InvalidArgumentError: `indices` is invalid, or a selected component was already removed.
            IndexError: An index is not less than the number of components.
            DeadlineExceededError: `timeout` expired.
            OutOfRangeError: The area is closed, and the entry is not complete.
            ProducerError: The area has failed, and the entry is not complete.
        """
        store: MapStagingStore = _get_store(self)
        return _make_read_call(store, _convert_key(store, key), indices).run(timeout)

    def size(self) -> int:
        """Count the complete entries.

        Returns:
            The number of entries that were completed and still have a component.
        """
        return _get_store(self).size


@cython.cfunc
def _try_put(store: MapStagingStore, key: object, indices: tuple, values: tuple) -> MapPutCall:
    """Store the components and return None, or return the call that will wait or raise."""
    record: cython.pointer[Record] = store.create_empty_record()
    error_index: cython.Py_ssize_t = 0
    try:
        store.write_components(record, indices, values)
        with cython.critical_section(store.lock):
            is_stored: cython.bint = (
                store.producers.count == 0
                and store.get_put_status(key, indices, record, cython.address(error_index))
                == ACCEPTED
            )
            if is_stored:
                store.store_components(key, indices, cython.address(record))
                store.notify()
        if is_stored:
            if store.first_to_wake is not None:
                store.send_wakeups()
            return None
        call: MapPutCall = MapPutCall.__new__(MapPutCall)
        call.bind_store(store, store.producers)
        call.key, call.indices, call.record = key, indices, record
        record = cython.NULL
        return call
    finally:
        if record != cython.NULL:
            store.layout.recycle(cython.address(record), 1)


@cython.cfunc
def _make_read_call(store: MapStagingStore, key: object, indices: object) -> MapReadCall:
    call: MapReadCall = MapReadCall.__new__(MapReadCall)
    call.bind_store(store, store.selective_readers)
    call.key = key
    call.indices = store.all_indices if indices is None else _try_convert_indices(store, indices)
    if call.indices is None:
        call.indices = as_component_indices(store.spec, indices)
    call.record = store.create_empty_record()
    return call


@cython.cfunc
def _convert_key(store: MapStagingStore, key: object) -> object:
    overflow: cython.int = 0
    if type(key) is int:
        PyLong_AsLongLongAndOverflow(key, cython.address(overflow))
        if not overflow:
            return key
    return as_integer_key(store.display_name, key)


@cython.cfunc
def _try_convert_indices(store: MapStagingStore, indices: object) -> tuple:
    """Return `indices` as a tuple if they are valid without conversion, and otherwise None."""
    if type(indices) is not list and type(indices) is not tuple:
        return None
    selected_indices: tuple = tuple(indices)
    previous_index: cython.longlong = -1
    overflow: cython.int = 0
    for index in selected_indices:
        if type(index) is not int:
            return None
        index_value: cython.longlong = PyLong_AsLongLongAndOverflow(index, cython.address(overflow))
        if not previous_index < index_value < store.component_count:
            return None
        previous_index = index_value
    return selected_indices or None


@cython.cfunc
def _try_split_named_values(store: MapStagingStore, vals: dict) -> tuple:
    """Return the indices and values of `vals`, or Nones if it is empty or a name is unknown."""
    indices: list = []
    values: list = []
    for index in range(store.component_count):
        value = vals.get(store.names[index], store)
        if value is not store:
            indices.append(index)
            values.append(value)
    return (tuple(indices), tuple(values)) if 0 < len(values) == len(vals) else (None, None)


@cython.cfunc
@cython.inline
def _get_store(resource: MapStagingAreaCore) -> MapStagingStore:
    check_store(resource._store, "staging area")
    return resource._store
