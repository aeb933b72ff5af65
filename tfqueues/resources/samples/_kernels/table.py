"""The rows, groups and task queues of a `SampleStore`, and every transition between their states.

Each row belongs to a group. A unit is what a task takes and finishes atomically: a row, or a whole
group for a grouped task. A stored column never changes, so it can be read without the lock.

The entries are not tracked by the garbage collector, and so their back references are borrowed. The
table owns the rows, and a row owns its group and its units. After `reserve_heaps`, no transition
allocates.
"""

from __future__ import annotations

import time

import cython
from cython.cimports.libc.math import INFINITY
from cython.cimports.libc.stdint import int64_t
from cython.cimports.tfqueues._kernels.storage.column import Column
from cython.cimports.tfqueues._kernels.storage.structs import BOXED
from cython.cimports.tfqueues._kernels.waiting.sleeper import get_time
from cython.cimports.tfqueues._kernels.waiting.wait_queue import UNRESPONSIVE, Waiter, WaitQueue
from cython.cimports.tfqueues.resources.samples._kernels.table import (
    DISCARDED,
    ENDED,
    EXPIRED,
    LEASED,
    READY,
    STALE,
    WAITING,
    DropReason,
    UnitState,
)
from cython.cimports.tfqueues.resources.staging._kernels.keyed_store import (
    EntryHeap,
    EntryList,
    KeyedEntry,
    KeyedStore,
)
from cython.cimports.tfqueues.resources.staging._kernels.store import ABSENT

from tfqueues.errors import InvalidArgumentError
from tfqueues.resources.samples._schema import MIN_KEY


@cython.final
@cython.no_gc
@cython.cclass
class TaskUnit(KeyedEntry):
    """The state of a row or group in one task. `key` is that of the first row."""


@cython.final
@cython.no_gc
@cython.cclass
class VersionEntry(KeyedEntry):
    """A group in the heap of versions. `key` is the lowest version of its rows."""


@cython.final
@cython.no_gc
@cython.cclass
class SampleGroup(KeyedEntry):
    """`key` is the ID, `present_count` counts the added rows, and `created_at` is the last use."""


@cython.final
@cython.no_gc
@cython.cclass
class SampleRow(KeyedEntry):
    """One sample, whose `record` has the columns that are present."""


@cython.final
@cython.cclass
class TaskQueue:
    """The ready units of a task, oldest first, and the calls that wait for them."""

    def __init__(self, spec: object, group_size: int, waits: object) -> None:
        self.spec, self.index, self.is_grouped = spec, spec.number, spec.is_grouped
        self.unit_size = group_size if spec.is_grouped else 1
        self.column_indices, self.token_indices = spec.column_indices, spec.token_indices
        self.ready_units = EntryHeap()
        self.takers, self.watchers = WaitQueue(waits), WaitQueue(waits)


@cython.cfunc
def get_unit(row: SampleRow, task: TaskQueue) -> TaskUnit:
    return cython.cast(TaskUnit, (row.group.units if task.is_grouped else row.units)[task.index])


@cython.final
@cython.cclass
class SampleTable(KeyedStore):
    """The store of a `SampleStore`. Callers of the C methods hold the lock, unless noted."""

    def __init__(self, schema: object, limits: object) -> None:
        KeyedStore.__init__(self, schema.spec, limits, None)
        self.schema, self.group_size = schema, schema.group_size
        self.columns = dict(zip(self.names, self.layout.columns, strict=True))
        column: Column
        for column in self.layout.slab_columns:  # Batches are copies, so slabs would save nothing.
            column.storage = BOXED
        tasks: list = []
        for spec in schema.tasks.values():
            tasks.append(TaskQueue(spec, schema.group_size, self.consumer_waits))
        self.tasks = tuple(tasks)
        self.group_timeout = limits.group_timeout
        self.max_staleness = -1 if limits.max_staleness is None else limits.max_staleness
        self.samples_per_version = limits.samples_per_version
        self.version, self.version_step = 0, 1
        self.groups, self.versions, self.leases = {}, EntryHeap(), {}
        self.admissions = WaitQueue(self.producer_waits)
        # A worker can outlive a store, so the keys that it holds must not match the next store's.
        self.next_key = self.next_lease_id = MIN_KEY + time.time_ns() // 1000

    @cython.cfunc
    def create_row(self) -> SampleRow:
        """Return a row with no columns. The caller must not hold the lock."""
        row: SampleRow = SampleRow.__new__(SampleRow)
        units: list = []
        for _ in range(len(self.tasks)):
            units.append(TaskUnit.__new__(TaskUnit))
        row.units, row.record = tuple(units), self.create_empty_record()
        return row

    @cython.cfunc
    def create_group(self, group_id: object) -> SampleGroup:
        """Return a group for `open_group`. The lock is not needed."""
        group: SampleGroup = SampleGroup.__new__(SampleGroup)
        group.key, group.rows = group_id, EntryList.__new__(EntryList)
        if self.max_staleness >= 0:
            group.version_entry = VersionEntry.__new__(VersionEntry)
            group.version_entry.group = cython.cast(cython.p_void, group)
        return group

    @cython.cfunc
    def find_open_group(self, group_id: object) -> SampleGroup:
        """Return the group with `group_id` that lacks rows, or None."""
        group: SampleGroup = self.groups.get(group_id)
        return None if group is None or group.is_complete else group

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def reserve_heaps(self, row_count: cython.Py_ssize_t) -> cython.int:
        """Allocate for the case that the stored rows and `row_count` more are all ready."""
        task: TaskQueue
        for task in self.tasks:
            task.ready_units.reserve_capacity(task.waiting_count + task.leased_count + row_count)
        return self.versions.reserve_capacity(row_count if self.max_staleness >= 0 else 0)

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def open_group(self, group: SampleGroup) -> cython.int:
        """Add an empty group. Unless its ID is None, that must already be a key of `groups`."""
        if group.key is not None:
            older: SampleGroup = self.groups[group.key]
            if older is not None:
                group.older = cython.cast(cython.p_void, older)
                older.newer = cython.cast(cython.p_void, group)
            self.groups[group.key] = group
        group.is_complete = self.group_size == 0
        self.reserved_count += self.group_size
        return 0

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def add_row(self, group: SampleGroup, row: SampleRow) -> cython.int:
        """Add a row that is in `entries` to `group`. Its units may have ended already."""
        row.group = group
        group.rows.add(row, False)
        group.present_count += 1
        self.size += 1
        self.nbytes += row.record.nbytes
        if group.present_count == 1:
            group.units = row.units
        self.index_version(row)
        if not group.is_complete:
            self.incomplete_count += 1
            self.reserved_count -= 1
            if group.present_count == self.group_size:
                self.complete_group(group)
        task: TaskQueue
        for task in self.tasks:
            unit: TaskUnit = get_unit(row, task)
            if unit.state == ENDED:
                continue
            row.unfinished_count += 1
            if unit.first_row == cython.NULL:
                unit.key, unit.first_row = row.key, cython.cast(cython.p_void, row)
                unit.missing_count = task.unit_size
                task.waiting_count += 1
            if self.has_columns(row, task):
                self.count_readable_row(row, task)
        return self.touch_group(group)

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def index_version(self, row: SampleRow) -> cython.int:
        """Lower the version of the group of `row` to that of `row`."""
        entry: VersionEntry = row.group.version_entry
        if entry is not None and (entry.key is None or row.version < entry.key):
            if entry.key is not None:
                self.versions.remove(entry)
            entry.key = row.version
            self.versions.add(entry, False)
        return 0

    @cython.cfunc
    @cython.exceptval(check=False)
    def complete_group(self, group: SampleGroup) -> cython.void:
        """Make an incomplete group accept no more rows."""
        group.is_complete = True
        self.incomplete_count -= group.present_count
        self.reserved_count -= self.group_size - group.present_count

    @cython.cfunc
    @cython.exceptval(check=False)
    def has_columns(self, row: SampleRow, task: TaskQueue) -> cython.bint:
        for index in task.column_indices:
            if self.get_sizes(row.record)[cython.cast(cython.Py_ssize_t, index)] == ABSENT:
                return False
        return True

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def count_readable_row(self, row: SampleRow, task: TaskQueue) -> cython.int:
        """Record that `row` now has the columns that `task` reads."""
        unit: TaskUnit = get_unit(row, task)
        unit.missing_count -= 1
        is_ready: cython.bint = unit.state == WAITING and unit.missing_count == 0
        return self.set_state(task, unit, READY) if is_ready else 0

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def set_state(self, task: TaskQueue, unit: TaskUnit, state: UnitState) -> cython.int:
        group: SampleGroup = cython.cast(SampleRow, unit.first_row).group
        if unit.state == READY:
            task.ready_units.remove(unit)
        if state == READY:
            task.ready_units.add(unit, False)
        task.waiting_count -= unit.state == WAITING
        task.leased_count += (state == LEASED) - (unit.state == LEASED)
        group.active_count += (state != ENDED) - (unit.state != WAITING)
        unit.state = state
        return self.touch_group(group)

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def end_unit(self, task: TaskQueue, unit: TaskUnit, is_dropped: cython.bint) -> cython.int:
        """Finish or drop `unit`, and remove those of its rows that no other task needs."""
        self.set_state(task, unit, ENDED)
        node: cython.p_void = unit.first_row
        for _ in range(task.unit_size):
            row: SampleRow = cython.cast(SampleRow, node)
            if is_dropped and not row.is_dropped:
                row.is_dropped = True
                self.drop_counts[cython.cast(cython.int, row.group.drop_reason)] += 1
            row.unfinished_count -= 1
            if row.unfinished_count == 0:
                self.remove_row(row)
            node = row.next_node
            if node == cython.NULL:
                break
        return 0

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def remove_row(self, row: SampleRow) -> cython.int:
        """The row and its `next_node` stay valid until `finish_change`."""
        self.unregister_entry(row)
        row.next_duplicate, self.removed_rows = self.removed_rows, row
        row.group.rows.remove(row)
        self.size -= 1
        self.nbytes -= row.record.nbytes
        self.finished_count += not row.is_dropped
        return self.unlink_group(row.group) if row.group.rows.head == cython.NULL else 0

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def touch_group(self, group: SampleGroup) -> cython.int:
        """Restart the timeout of `group`. It runs while only a put or an update can advance it."""
        if group.is_idle:
            self.incomplete_entries.remove(group)
        group.is_idle = not group.is_unlinked and not (group.is_complete and group.active_count)
        if group.is_idle:
            group.created_at = get_time()
            self.incomplete_entries.add(group, False)
        return 0

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def unlink_group(self, group: SampleGroup) -> cython.int:
        """Remove `group` from the indexes by ID, version and last use."""
        if group.is_unlinked:
            return 0
        group.is_unlinked = True
        if group.version_entry is not None:
            self.versions.remove(group.version_entry)
        if group.older != cython.NULL:
            cython.cast(SampleGroup, group.older).newer = group.newer
        if group.newer != cython.NULL:
            cython.cast(SampleGroup, group.newer).older = group.older
        elif group.older != cython.NULL:
            self.groups[group.key] = cython.cast(SampleGroup, group.older)
        elif group.key is not None:
            del self.groups[group.key]
        return self.touch_group(group)

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def drop_group(self, group: SampleGroup, reason: DropReason) -> cython.int:
        """End the units of `group`. A leased unit ends with its lease."""
        group.drop_reason = reason
        if not group.is_complete:
            self.complete_group(group)
        self.unlink_group(group)
        node: cython.p_void = group.rows.head
        task: TaskQueue
        while node != cython.NULL:
            for task in self.tasks:
                unit: TaskUnit = get_unit(cython.cast(SampleRow, node), task)
                if unit.state in (WAITING, READY):
                    self.end_unit(task, unit, True)
            node = cython.cast(SampleRow, node).next_node
        return 0

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def drop_stale_groups(self) -> cython.int:
        min_version: int64_t = cython.cast(int64_t, self.version) - self.max_staleness
        while self.versions.size and self.versions.get_first().rank < min_version:
            group = cython.cast(VersionEntry, self.versions.get_first()).group
            self.drop_group(cython.cast(SampleGroup, group), STALE)
        return 0

    @cython.cfunc
    @cython.exceptval(check=False)
    def get_expiry_time(self) -> cython.double:
        """Return when the next group expires, or INFINITY."""
        oldest: KeyedEntry = self.incomplete_entries.get_first()
        return INFINITY if oldest is None else oldest.created_at + self.group_timeout

    @cython.cfunc
    @cython.exceptval(check=False)
    def is_waiting_for_rows(self) -> cython.bint:
        """Return whether it may take another put to free any row, so that puts must not wait.

        That is so for the incomplete groups, and for each group with a ready unit in a task that
        has fewer rows than the `min_size` of its take. It is so for that task's only lease too, if
        the caller of the take holds it.
        """
        blocked_row_count: cython.Py_ssize_t = self.incomplete_count
        task: TaskQueue
        for task in self.tasks:
            taker: Waiter = task.takers.get_first_waiter(UNRESPONSIVE)
            min_size: cython.Py_ssize_t = max(
                task.unmet_size, 0 if taker is None else taker.requested_size
            )
            if task.watchers.count or task.ready_units.size * task.unit_size < min_size:
                unit_count: cython.Py_ssize_t = task.ready_units.size
                if task.taker_holds_batch and task.lease_count == 1:
                    unit_count += task.leased_count
                blocked_row_count += unit_count * max(self.group_size, 1)
        return self.size <= blocked_row_count

    @cython.ccall
    @cython.exceptval(-1, check=False)
    def expire_groups(self) -> cython.int:
        """Drop the groups whose timeout has passed. The caller must not hold the lock."""
        with cython.critical_section(self.lock):
            now: cython.double = get_time()
            if self.get_expiry_time() > now:
                return 0
            while self.get_expiry_time() <= now:
                self.drop_group(cython.cast(SampleGroup, self.incomplete_entries.head), EXPIRED)
            self.notify()
        return self.finish_change()

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def finish_change(self) -> cython.int:
        """Send the wake-ups, and free the removed rows. The caller must not hold the lock."""
        self.send_wakeups()
        with cython.critical_section(self.lock):
            row: KeyedEntry = self.removed_rows
            self.removed_rows = None
        while row is not None:  # Freeing the linked list at once would recurse.
            next_row: KeyedEntry = row.next_duplicate
            row.next_duplicate = None
            row = next_row
        return self.release_unused_memory()

    @cython.cfunc
    @cython.exceptval(check=False)
    def notify(self) -> cython.void:
        task: TaskQueue
        for task in self.tasks:
            self.notify_wait_queue(task.takers)
            self.wake_first_ready(task.watchers)
        self.notify_wait_queue(self.producers)
        self.notify_wait_queue(self.admissions)

    @cython.cfunc
    def get_wait_queues(self) -> tuple:
        wait_queues: list = [self.producers, self.admissions]
        task: TaskQueue
        for task in self.tasks:
            wait_queues += task.takers, task.watchers
        return tuple(wait_queues)

    @cython.ccall
    @cython.exceptval(-1)
    def close_immediately(self, failure: object) -> cython.int:
        """Reject puts, and drop the groups that lack rows. After a failure, no take waits."""
        with cython.critical_section(self.lock):
            self.on_close(failure)
            self.closed = True
            self.is_cancelled |= failure is not None
            node: cython.p_void = self.incomplete_entries.head
            while node != cython.NULL:
                group: SampleGroup = cython.cast(SampleGroup, node)
                node = group.next_node
                if not group.is_complete:
                    self.drop_group(group, DISCARDED)
            self.notify()
        return self.finish_change()

    def reset(self) -> None:
        self.is_cancelled = True
        self.close_immediately(None)

    def discard_group(self, group_id: object) -> int:
        """Drop every group with `group_id`, and return the number of their rows."""
        row_count: cython.Py_ssize_t = 0
        with cython.critical_section(self.lock):
            group: SampleGroup = self.groups.get(group_id)
            node: cython.p_void = (
                cython.NULL if group is None else cython.cast(cython.p_void, group)
            )
            while node != cython.NULL:
                row_count += _count_rows(cython.cast(SampleGroup, node))
                node = cython.cast(SampleGroup, node).older
            result: object = row_count
            while group is not None:
                self.drop_group(group, DISCARDED)
                group = self.groups.get(group_id)
            self.notify()
        self.finish_change()
        return result

    def set_version(self, version: object) -> None:
        with cython.critical_section(self.lock):
            previous_version = self.version
            step: int64_t = cython.cast(int64_t, version) - cython.cast(int64_t, self.version)
            if step > 0:
                self.version, self.version_step = version, step
                self.previous_finished_count = self.current_finished_count
                self.current_finished_count = 0
                self.drop_stale_groups()
                self.notify()
        if step < 0:
            raise InvalidArgumentError(
                f"{self.display_name}: version must be at least the current version, "
                f"{previous_version}, got {version}."
            )
        self.finish_change()


@cython.cfunc
@cython.exceptval(check=False)
def _count_rows(group: SampleGroup) -> cython.Py_ssize_t:
    row_count: cython.Py_ssize_t = 0
    node: cython.p_void = group.rows.head
    while node != cython.NULL:
        row_count += 1
        node = cython.cast(SampleRow, node).next_node
    return row_count
