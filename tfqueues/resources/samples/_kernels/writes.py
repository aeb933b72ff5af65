"""The producers' calls on a `SampleTable`: puts, updates, and the admissions that precede puts."""

import cython
import cython.cimports.numpy as cnp
from cython.cimports.libc.math import INFINITY
from cython.cimports.libc.stdint import int64_t
from cython.cimports.tfqueues._kernels.storage.memory import new_array
from cython.cimports.tfqueues._kernels.waiting.resource import Call
from cython.cimports.tfqueues._kernels.waiting.sleeper import get_time
from cython.cimports.tfqueues._kernels.waiting.wait_queue import UNRESPONSIVE, Waiter
from cython.cimports.tfqueues.resources.samples._kernels.columns import write_rows
from cython.cimports.tfqueues.resources.samples._kernels.leases import LeasingCall
from cython.cimports.tfqueues.resources.samples._kernels.table import (
    NOT_DROPPED,
    SampleGroup,
    SampleRow,
    SampleTable,
    TaskQueue,
)
from cython.cimports.tfqueues.resources.staging._kernels.keyed_store import KeyedEntry
from cython.cimports.tfqueues.resources.staging._kernels.store import ABSENT

from tfqueues.resources.samples._schema import PROMPT_VERSION

cnp.import_array()

INT64 = cython.declare(cnp.dtype, cnp.PyArray_DescrFromType(cnp.NPY_INT64))
# A measured window may be too small. It is exceeded if a take waits and no lease begins or ends for
# this long, since a worker that serves two tasks cannot be distinguished from a busy trainer.
STALL_SECONDS = 5


@cython.final
@cython.cclass
class GroupRows:
    """The rows of a put that have one group ID, and enough empty groups for them."""

    group_id: object
    positions: list
    new_groups: list


@cython.final
@cython.cclass
class PutCall(Call):
    """Waits for capacity, and adds all of its rows or none. Without `rows`, it only waits."""

    table: SampleTable
    parts: list  # A `GroupRows` for each group ID.
    rows: list
    nbytes: cython.Py_ssize_t
    keys: cnp.ndarray
    is_forced: cython.bint
    is_accepted: cython.bint

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def bind_table(self, table: SampleTable, group_ids: list, versions: list) -> cython.int:
        self.resource = self.table = table
        self.wait_queue = table.producers
        parts: dict = {}
        part: GroupRows
        for position in range(len(group_ids)):
            part_key = group_ids[position]
            if part_key is None and not table.group_size:
                # A stale row must not affect unrelated rows.
                version = versions[position]
                part_key = (version, position if version == PROMPT_VERSION else 0)
            part = parts.get(part_key)
            if part is None:
                part = parts[part_key] = GroupRows.__new__(GroupRows)
                part.group_id, part.positions, part.new_groups = group_ids[position], [], []
            if len(part.positions) % (table.group_size or len(group_ids)) == 0:
                part.new_groups.append(table.create_group(part.group_id))
            part.positions.append(position)
        self.parts = list(parts.values())
        return 0

    @cython.cfunc
    @cython.exceptval(check=False)
    def count_needed_rows(self) -> cython.Py_ssize_t:
        """Return the capacity that the call needs. A group's first row reserves it for all."""
        size: cython.Py_ssize_t = max(self.table.group_size, 1)
        total: cython.Py_ssize_t = 0
        part: GroupRows
        for part in self.parts:
            group: SampleGroup = self.table.find_open_group(part.group_id)
            reserved_count: cython.Py_ssize_t = 0 if group is None else size - group.present_count
            total += (len(part.positions) - reserved_count + size - 1) // size * size
        return total

    @cython.cfunc
    @cython.exceptval(-1)
    def prepare(self) -> cython.int:
        return self.table.expire_groups()

    @cython.cfunc
    @cython.exceptval(check=False)
    def get_ready_time(self) -> cython.double:
        table: SampleTable = self.table
        needed_count: cython.Py_ssize_t = self.count_needed_rows()
        has_capacity: cython.bint = (
            table.size + table.reserved_count + needed_count <= table.capacity
            and table.nbytes + self.nbytes <= table.memory_limit
        )
        if has_capacity or self.is_order_independent() or table.is_waiting_for_rows():
            return 0
        return table.get_expiry_time()

    @cython.cfunc
    @cython.exceptval(check=False)
    def is_order_independent(self) -> cython.bint:
        return self.is_forced or self.table.closed or self.count_needed_rows() == 0

    @cython.cfunc
    @cython.exceptval(-1)
    def commit(self) -> cython.int:
        table: SampleTable = self.table
        if self.get_ready_time() > 0:  # A group is due to expire, which `prepare` does.
            self.wake_at = 0
            return False
        self.is_accepted = not table.closed
        if table.closed or self.rows is None:
            return True
        self.register_rows()
        part: GroupRows
        for part in self.parts:
            group: SampleGroup = table.find_open_group(part.group_id)
            opened_count: cython.Py_ssize_t = 0
            for position in part.positions:
                if group is None or (table.group_size and group.is_complete):
                    group = part.new_groups[opened_count]
                    opened_count += 1
                    table.open_group(group)
                table.add_row(group, self.rows[position])
        table.added_count += len(self.rows)
        table.next_key += len(self.rows)
        table.drop_stale_groups()
        return True

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def register_rows(self) -> cython.int:
        """Make every allocation of the commit, or undo them all."""
        table: SampleTable = self.table
        keys = cython.cast(cython.pointer[int64_t], cnp.PyArray_DATA(self.keys))
        table.reserve_heaps(len(self.rows))
        registered_count: cython.Py_ssize_t = 0
        is_registered: cython.bint = False
        row: SampleRow
        part: GroupRows
        try:
            for row in self.rows:
                keys[registered_count] = table.next_key + registered_count
                row.key = keys[registered_count]
                row.version = table.version if row.version is None else row.version
                table.entries[row.key] = row
                registered_count += 1
            for part in self.parts:
                if part.group_id is not None:
                    table.groups.setdefault(part.group_id)
            is_registered = True
        finally:
            if not is_registered:
                for position in range(registered_count):
                    table.unregister_entry(self.rows[position])
                for part in self.parts:
                    if table.groups.get(part.group_id, part) is None:
                        del table.groups[part.group_id]
        return 0

    @cython.cfunc
    @cython.exceptval(-1)
    def after_commit(self) -> cython.int:
        return self.table.finish_change()

    @cython.cfunc
    def describe_wait_condition(self) -> str:
        table: SampleTable = self.table
        unfinished_counts: dict = {}
        task: TaskQueue
        for task in table.tasks:
            unit_count = task.waiting_count + task.ready_units.size + task.leased_count
            unfinished_counts[task.spec.name] = unit_count * task.unit_size
        return (
            f"for capacity ({table.size} rows of {table.nbytes} bytes are stored, "
            f"{table.reserved_count} are reserved for incomplete groups, and the tasks have "
            f"{unfinished_counts} unfinished rows)"
        )

    @cython.ccall
    def result(self) -> object:
        if not self.is_accepted:
            raise self.table.make_closed_error()
        return self.keys


@cython.cfunc
@cython.exceptval(-1, check=False)
def _write_columns(table: SampleTable, columns: dict, entries: list) -> cython.int:
    for name, rows in columns.items():
        write_rows(table, table.names.index(name), rows, entries)
    return 0


def put_rows(
    table: SampleTable,
    columns: dict,
    group_ids: list,
    versions: list,
    is_forced: cython.bint,
    timeout: object,
) -> object:
    """Add the columns from `convert_columns` as new rows. A forced put ignores the limits."""
    call: PutCall = PutCall.__new__(PutCall)
    call.bind_table(table, group_ids, versions)
    call.rows, call.is_forced = [], is_forced
    row: SampleRow
    for position in range(len(group_ids)):
        row = table.create_row()
        row.version = versions[position]
        call.rows.append(row)
    _write_columns(table, columns, call.rows)
    for row in call.rows:
        call.nbytes += row.record.nbytes
    count: cnp.npy_intp = len(group_ids)
    call.keys = new_array(INT64, 1, cython.address(count))
    return call.run(timeout)


def wait_for_capacity(
    table: SampleTable, group_ids: list, nbytes: cython.Py_ssize_t, timeout: object
) -> object:
    """Wait as a put of rows with `group_ids` and a total of `nbytes` would."""
    call: PutCall = PutCall.__new__(PutCall)
    call.bind_table(table, group_ids, [None] * len(group_ids))
    call.nbytes = nbytes
    return call.run(timeout)


def update_rows(table: SampleTable, keys: list, columns: dict, versions: list) -> None:
    """Add the columns from `convert_columns` to those rows that are stored and lack them."""
    sources: list = []
    source: KeyedEntry
    for _ in range(len(keys)):
        source = KeyedEntry.__new__(KeyedEntry)
        source.record = table.create_empty_record()
        sources.append(source)
    _write_columns(table, columns, sources)
    task: TaskQueue
    with cython.critical_section(table.lock):
        for position in range(len(keys)):
            row: SampleRow = table.entries.get(keys[position])
            if row is None or row.group.drop_reason != NOT_DROPPED:
                continue
            source = sources[position]
            for index in range(table.component_count):
                if (
                    table.get_sizes(source.record)[index] == ABSENT
                    or table.get_sizes(row.record)[index] != ABSENT
                ):
                    continue
                table.nbytes += table.get_sizes(source.record)[index]
                table.move_component(index, source.record, row.record)
                for task in table.tasks:
                    if _reads_column(task, index) and table.has_columns(row, task):
                        table.count_readable_row(row, task)
                table.touch_group(row.group)
            if row.version == PROMPT_VERSION and _has_token_columns(table, row):
                row.version = table.version if versions[position] is None else versions[position]
                table.index_version(row)
        table.drop_stale_groups()
        table.notify()
    table.finish_change()


@cython.cfunc
@cython.exceptval(check=False)
def _has_token_columns(table: SampleTable, row: SampleRow) -> cython.bint:
    task: TaskQueue
    for task in table.tasks:
        for index in task.token_indices:
            if table.get_sizes(row.record)[cython.cast(cython.Py_ssize_t, index)] == ABSENT:
                return False
    return True


@cython.cfunc
@cython.exceptval(check=False)
def _reads_column(task: TaskQueue, index: cython.Py_ssize_t) -> cython.bint:
    for column_index in task.column_indices:
        if cython.cast(cython.Py_ssize_t, column_index) == index:
            return True
    return False


def get_usage(table: SampleTable) -> tuple:
    """Return the version, and a `ShardUsage` as a plain tuple."""
    with cython.critical_section(table.lock):
        version = table.version
        stored_count: cython.Py_ssize_t = table.size + table.reserved_count
        current_count: cython.Py_ssize_t = table.current_finished_count
        previous_count: cython.Py_ssize_t = table.previous_finished_count
    return version, (table.capacity, stored_count, current_count, previous_count)


@cython.final
@cython.cclass
class AdmitCall(LeasingCall):
    """Waits until `requested_size` more rows would fit, and would be taken before they are stale.

    The `other_` counts are those of the other shards, and are valid only at `known_version`.
    """

    known_version: int64_t  # Negative if the store has no shards.
    other_capacity: cython.Py_ssize_t
    other_stored_count: cython.Py_ssize_t
    other_current_count: cython.Py_ssize_t
    other_previous_count: cython.Py_ssize_t
    stall_seconds: cython.double
    is_closed: cython.bint

    @cython.cfunc
    @cython.exceptval(check=False)
    def is_order_independent(self) -> cython.bint:
        """Return whether the call ends without an admission."""
        version: int64_t = self.table.version
        return self.table.closed or 0 <= self.known_version != version

    @cython.cfunc
    @cython.exceptval(check=False)
    def get_window(self) -> cython.double:
        """Return how many rows the tasks can finish at the versions that accept a new row."""
        table: SampleTable = self.table
        if table.max_staleness < 0:
            return INFINITY
        rows_per_version: cython.double = table.samples_per_version
        task: TaskQueue
        if not rows_per_version:
            rows_per_version = table.previous_finished_count + self.other_previous_count
            rows_per_version = max(
                rows_per_version / table.version_step,
                table.current_finished_count + self.other_current_count,
            )
            for task in table.tasks:
                rows_per_version = max(rows_per_version, task.max_min_size or INFINITY)
        return rows_per_version * (table.max_staleness + 1)

    @cython.cfunc
    @cython.exceptval(check=False)
    def are_consumers_blocked(self) -> cython.bint:
        """Return whether a take is waiting, and it may take another put for any task to advance.

        A waiting worker may hold leases itself, and may be the only worker of other tasks too.
        """
        table: SampleTable = self.table
        has_waiting_take: cython.bint = False
        has_leases: cython.bint = False
        expects_update: cython.bint = False
        task: TaskQueue
        for task in table.tasks:
            taker: Waiter = task.takers.get_first_waiter(UNRESPONSIVE)
            ready_count: cython.Py_ssize_t = task.ready_units.size * task.unit_size
            if task.watchers.count or (taker is not None and ready_count < taker.requested_size):
                has_waiting_take = True
            elif (
                task.leased_count
                or ready_count >= task.max_min_size
                or not task.has_later_take
                or self.known_version >= 0  # The task may be working on another shard's rows.
            ):
                return False
            has_leases |= task.leased_count > 0
            expects_update |= (
                task.waiting_count * task.unit_size > table.incomplete_count + table.reserved_count
            )
        return has_waiting_take and not (has_leases and expects_update)

    @cython.cfunc
    @cython.exceptval(check=False)
    def get_ready_time(self) -> cython.double:
        table: SampleTable = self.table
        if self.is_order_independent():
            return 0
        stored_count: cython.Py_ssize_t = table.size + table.reserved_count
        stored_count += table.admitted_count + self.other_stored_count
        used_count: cython.Py_ssize_t = (
            stored_count + table.current_finished_count + self.other_current_count
        )
        has_capacity: cython.bint = (
            stored_count + self.requested_size - self.other_capacity <= table.capacity
            and table.nbytes < table.memory_limit
        )
        is_in_window: cython.bint = (
            used_count == 0 or used_count + self.requested_size <= self.get_window()
        )
        # With no admission open, a wait that only another put could end would be a deadlock.
        is_first: cython.bint = table.admitted_count == 0
        if not (has_capacity or (is_first and table.is_waiting_for_rows())):
            return table.get_expiry_time()
        stall_time: cython.double = self.get_stall_time() if is_first else INFINITY
        if is_in_window or (is_first and self.are_consumers_blocked()) or stall_time <= get_time():
            return 0
        return min(stall_time, table.get_expiry_time())

    @cython.cfunc
    @cython.exceptval(check=False)
    def get_stall_time(self) -> cython.double:
        """Return when a measured window may be exceeded, or INFINITY."""
        task: TaskQueue
        for task in self.table.tasks:
            is_waiting: cython.bint = task.unmet_size or task.takers.count or task.watchers.count
            if is_waiting and not self.table.samples_per_version:
                return self.table.lease_changed_at + self.stall_seconds
        return INFINITY

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def acquire_lease(self) -> cython.int:
        self.is_closed = self.table.closed
        if not self.is_order_independent():
            self.lease.register()
            self.lease.admitted_count = self.requested_size
            self.table.admitted_count += self.requested_size
        return 0

    @cython.cfunc
    def describe_wait_condition(self) -> str:
        table: SampleTable = self.table
        return (
            f"for the admission of {self.requested_size} rows at version {table.version} "
            f"({table.size} stored, {table.admitted_count} admitted)"
        )

    @cython.ccall
    def result(self) -> object:
        if self.is_closed:
            raise self.table.make_closed_error()
        return self.make_result(self.lease.version, self.lease)


def admit_rows(
    table: SampleTable,
    row_count: cython.Py_ssize_t,
    other_usage: object,
    make_result: object,
    timeout: object,
) -> object:
    """Lease an admission. The value of the result is the version.

    `other_usage` is None, or the result of `get_usage` summed over the other shards. The value is
    None, with no admission, once the version differs from the one in it.
    """
    call: AdmitCall = AdmitCall.__new__(AdmitCall)
    call.bind_table(table, make_result)
    call.wait_queue, call.requested_size, call.known_version = table.admissions, row_count, -1
    call.stall_seconds = STALL_SECONDS
    if other_usage is not None:
        call.known_version, counts = other_usage
        call.other_capacity, call.other_stored_count = counts[:2]
        call.other_current_count, call.other_previous_count = counts[2:]
    return call.run(timeout)
