"""Snapshots of a `SampleTable`: its counters, and its contents, which are saved by column."""

import cython
import numpy as np
from cython.cimports.tfqueues.resources.samples._kernels.columns import (
    convert_rows,
    gather_rows,
    write_rows,
)
from cython.cimports.tfqueues.resources.samples._kernels.table import (
    DISCARDED,
    ENDED,
    EXPIRED,
    NOT_DROPPED,
    STALE,
    SampleGroup,
    SampleRow,
    SampleTable,
    TaskQueue,
    TaskUnit,
    get_unit,
)
from cython.cimports.tfqueues.resources.staging._kernels.store import ABSENT

from tfqueues._utils.arguments import as_count
from tfqueues.resources.samples._kernels.columns import unpack_rows
from tfqueues.resources.samples._schema import MIN_KEY, as_group_id


def save_table(table: SampleTable) -> dict:
    """Return a copy of the contents, in which leased rows are unfinished."""
    clones: list = []
    is_finished: list = []
    row: SampleRow
    task: TaskQueue
    with cython.critical_section(table.lock):
        version = table.version
        for row in table.entries.values():
            if row.group.drop_reason == NOT_DROPPED:
                clone: SampleRow = SampleRow.__new__(SampleRow)
                clone.key, clone.version, clone.group = row.key, row.version, row.group
                clone.record = table.layout.clone(row.record)
                clones.append(clone)
                for task in table.tasks:
                    is_finished.append(get_unit(row, task).state == ENDED)
    group_indices: dict = {}
    group_ids: list = []
    numbers: list = []
    for row in clones:
        if row.group not in group_indices:
            group_indices[row.group] = len(group_ids)
            group_ids.append(row.group.key)
        numbers.append((row.key, row.version, group_indices[row.group]))
    columns: dict = {}
    for index in range(table.component_count):
        positions, rows = [], []
        for position in range(len(clones)):
            row = clones[position]
            if table.get_sizes(row.record)[index] != ABSENT:
                positions.append(position)
                rows.append(row)
        block = gather_rows(table, index, rows, False)
        columns[table.names[index]] = np.array(positions, np.int64), block
    return {
        "version": version,
        "group_ids": group_ids,
        "rows": np.array(numbers, np.int64).reshape(-1, 3),
        "is_finished": np.array(is_finished, bool).reshape(-1, len(table.tasks)),
        "columns": columns,
    }


@cython.cfunc
@cython.boundscheck(True)
def _restore_rows(table: SampleTable, contents: object) -> list:
    """Return the saved rows with their columns and finished units, but without keys or groups."""
    rows: list = []
    row: SampleRow
    for flags in np.asarray(contents["is_finished"], bool).tolist():
        row = table.create_row()
        rows.append(row)
        for unit, is_finished in zip(row.units, flags, strict=True):
            if is_finished:
                cython.cast(TaskUnit, unit).state = ENDED
    for index in range(table.component_count):
        positions, block = contents["columns"][table.names[index]]
        values = convert_rows(table.get_column(index), unpack_rows(block))
        if len(values) != len(positions) or (np.diff(positions, prepend=-1) <= 0).any():
            raise ValueError(f"the rows of the column {table.names[index]!r} are invalid")
        entries: list = []
        for position in positions:
            entries.append(rows[position])
        write_rows(table, index, values, entries)
    return rows


@cython.cfunc
@cython.exceptval(-1, check=False)
def _check_group(table: SampleTable, group: SampleGroup) -> cython.int:
    """Complete a group that has lost rows because they were finished, and reject an invalid one."""
    has_unfinished_unit: cython.bint = False
    has_finished_unit: cython.bint = False
    task: TaskQueue
    for task in table.tasks:
        if task.is_grouped:
            is_ended: cython.bint = cython.cast(TaskUnit, group.units[task.index]).state == ENDED
            has_finished_unit |= is_ended
            has_unfinished_unit |= not is_ended
    if not (group.is_complete or has_unfinished_unit):
        table.complete_group(group)
    can_grow: cython.bint = group.key is not None and group.newer == cython.NULL
    if 0 < table.group_size < group.present_count or not (
        group.is_complete or (can_grow and not has_finished_unit)
    ):
        raise ValueError(f"the group {group.key!r} has {group.present_count} rows")
    return table.touch_group(group)


@cython.cfunc
@cython.exceptval(-1, check=False)
def _fill_table(new_table: SampleTable, rows: list, contents: object) -> cython.int:
    """Add `rows` to a table that no other thread can reach."""
    new_table.version = as_count(contents["version"], "The saved version")
    new_table.reserve_heaps(len(rows))
    new_table.next_key = MIN_KEY
    groups: dict = {}
    row: SampleRow
    group: SampleGroup
    for row, numbers in zip(rows, np.asarray(contents["rows"], np.int64).tolist(), strict=True):
        key, version, group_index = numbers
        row.key = as_count(key, "A saved key", new_table.next_key)
        row.version, new_table.next_key = as_count(version, "A saved version"), key + 1
        group = groups.get(group_index)
        if group is None:
            group_id = contents["group_ids"][group_index]
            group = new_table.create_group(None if group_id is None else as_group_id(group_id))
            groups[group_index] = group
            if group_id is not None:
                new_table.groups.setdefault(group.key)
            new_table.open_group(group)
        new_table.entries[key] = row
        new_table.add_row(group, row)
        if not row.unfinished_count:
            raise ValueError("every task has finished a row")
    for group in groups.values():
        _check_group(new_table, group)
    return 0


def load_table(table: SampleTable, new_table: SampleTable, contents: object) -> None:
    """Replace the contents of `table` atomically, by way of an empty table of its declaration."""
    _fill_table(new_table, _restore_rows(table, contents), contents)
    task: TaskQueue
    with cython.critical_section(table.lock):
        table.swap_entries(new_table)
        table.groups, new_table.groups = new_table.groups, table.groups
        table.versions, new_table.versions = new_table.versions, table.versions
        table.leases, new_table.leases = new_table.leases, table.leases
        table.version, table.reserved_count = new_table.version, new_table.reserved_count
        table.next_key = max(table.next_key, new_table.next_key)
        table.admitted_count = table.current_finished_count = 0
        for task in table.tasks:
            new_task: TaskQueue = new_table.tasks[task.index]
            task.ready_units, new_task.ready_units = new_task.ready_units, task.ready_units
            task.waiting_count = new_task.waiting_count
            task.leased_count = task.lease_count = 0
        table.drop_stale_groups()
        table.notify()
    table.finish_change()


def get_counts(table: SampleTable) -> dict:
    """Return a consistent snapshot of the counters, as fields of `SampleStatistics`."""
    table.expire_groups()
    counts = cython.declare(cython.Py_ssize_t[13])
    task: TaskQueue
    with cython.critical_section(table.lock):
        counts = [
            table.size,
            table.incomplete_count,
            table.nbytes,
            table.admitted_count,
            table.added_count,
            table.finished_count,
            table.returned_count,
            table.drop_counts[cython.cast(cython.int, STALE)],
            table.drop_counts[cython.cast(cython.int, DISCARDED)],
            table.drop_counts[cython.cast(cython.int, EXPIRED)],
            table.producers.count + table.admissions.count,
            0,
            0,
        ]
        for task in table.tasks:
            counts[11] += task.takers.count + task.watchers.count
            counts[12] += task.leased_count * task.unit_size
    names = (
        "size incomplete nbytes admitted added finished returned stale discarded expired "
        "producers_waiting consumers_waiting leased"
    )
    return dict(zip(names.split(), counts, strict=True))
