"""The consumers' calls on a `SampleTable`, which wait for rows and lease them."""

import cython
import cython.cimports.numpy as cnp
from cython.cimports.libc.math import INFINITY
from cython.cimports.libc.stdint import int64_t
from cython.cimports.tfqueues._kernels.capi import get_array_dims
from cython.cimports.tfqueues._kernels.storage.memory import new_array
from cython.cimports.tfqueues._kernels.waiting.resource import Call, ConditionWait, check_process
from cython.cimports.tfqueues._kernels.waiting.sleeper import get_time
from cython.cimports.tfqueues.resources.samples._kernels.columns import (
    MIN_LARGE_ROW_BYTES,
    gather_rows,
)
from cython.cimports.tfqueues.resources.samples._kernels.table import (
    LEASED,
    NOT_DROPPED,
    READY,
    STALE,
    SampleRow,
    SampleTable,
    TaskQueue,
    TaskUnit,
    get_unit,
)

from tfqueues.resources.samples._schema import PROMPT_VERSION as _PROMPT_VERSION

cnp.import_array()

INT64 = cython.declare(cnp.dtype, cnp.PyArray_DescrFromType(cnp.NPY_INT64))
PROMPT_VERSION = cython.declare(int64_t, _PROMPT_VERSION)


@cython.final
@cython.cclass
class SampleLease:
    """The units of one take, or one admission. It is active while it is in `table.leases`."""

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def register(self) -> cython.int:
        """Requires the lock."""
        self.table.next_lease_id += 1
        self.lease_id, self.version = self.table.next_lease_id, self.table.version
        self.table.leases[self.lease_id] = self
        self.table.lease_changed_at = get_time()
        return 0

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def end_units(self, is_finished: cython.bint) -> cython.bint:
        """Return False if the lease is not active. Requires the lock, and does not allocate."""
        table: SampleTable = self.table
        if table.leases.pop(self.lease_id, None) is None:
            return False
        previous_count: cython.Py_ssize_t = table.finished_count
        table.admitted_count -= self.admitted_count
        if self.task is not None:
            self.task.lease_count -= 1
        table.lease_changed_at = get_time()
        for index in range(self.unit_count):
            self.task.has_later_take = False
            row: SampleRow = self.rows[index * self.task.unit_size]
            if is_finished or row.group.drop_reason != NOT_DROPPED:
                table.end_unit(self.task, get_unit(row, self.task), not is_finished)
            else:
                table.set_state(self.task, get_unit(row, self.task), READY)
                table.returned_count += self.task.unit_size
        if self.version == table.version:
            table.current_finished_count += table.finished_count - previous_count
        else:
            table.previous_finished_count += table.finished_count - previous_count
        table.notify()
        return True

    @cython.ccall
    @cython.exceptval(-1, check=False)
    def end(self, is_finished: cython.bint) -> cython.bint:
        """Finish the units, or return them to their task. Return False if the lease has ended."""
        check_process(self.table)
        with cython.critical_section(self.table.lock):
            if not self.end_units(is_finished):
                return False
            rows: list = self.rows  # Freed outside the lock.
            self.rows = None
        self.table.finish_change()
        del rows
        return True

    def restore(self) -> None:
        self.end(False)


def end_lease(table: SampleTable, lease_id: object, is_finished: cython.bint) -> bool:
    with cython.critical_section(table.lock):
        lease: SampleLease = table.leases.get(lease_id)
    return lease is not None and lease.end(is_finished)


@cython.cclass
class LeasingCall(Call):
    """A call whose result is `make_result(value, lease)`. If that raises, the lease ends."""

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def bind_table(self, table: SampleTable, make_result: object) -> cython.int:
        self.resource = self.table = table
        self.make_result = make_result
        self.lease = SampleLease.__new__(SampleLease)
        self.lease.table, self.lease.rows = table, []
        return 0

    @cython.cfunc
    @cython.exceptval(-1)
    def prepare(self) -> cython.int:
        return self.table.expire_groups()

    @cython.cfunc
    @cython.exceptval(-1)
    def commit(self) -> cython.int:
        if self.get_ready_time() > 0:  # A group is due to expire, which `prepare` does.
            self.wake_at = 0
            return False
        self.acquire_lease()
        return True

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def acquire_lease(self) -> cython.int:
        raise NotImplementedError

    @cython.ccall
    @cython.exceptval(-1)
    def abandon(self, error: object) -> cython.int:
        self.lease.end(False)
        return Call.abandon(self, error)


@cython.cfunc
@cython.exceptval(check=False)
def _may_gain_rows(table: SampleTable, task: TaskQueue) -> cython.bint:
    return not table.is_cancelled and (not table.closed or task.waiting_count > 0)


@cython.cfunc
@cython.exceptval(check=False)
def _has_ended(table: SampleTable, task: TaskQueue) -> cython.bint:
    """Return whether `task` will get no more rows, not even those of a lease that is returned."""
    may_regain_rows: cython.bint = task.leased_count > 0 and not table.is_cancelled
    return not (task.ready_units.size or may_regain_rows or _may_gain_rows(table, task))


@cython.cfunc
@cython.exceptval(check=False)
def _count_tokens(table: SampleTable, task: TaskQueue, row: SampleRow) -> int64_t:
    total: int64_t = 0
    for index in task.token_indices:
        total += get_array_dims(table.get_column(index).get_cell(row.record).owner)[0]
    return total


@cython.final
@cython.cclass
class TakeCall(LeasingCall):
    """Waits for `requested_size` rows, and reserves none of them while it waits."""

    task: TaskQueue
    max_size: cython.Py_ssize_t
    max_tokens: int64_t
    allows_excess: cython.bint  # The first unit may exceed `max_tokens`.
    holds_batch: cython.bint  # Waiting for leases to end could be a deadlock.
    may_share: cython.bint
    is_full: cython.bint  # The next unit would exceed `max_tokens`.

    @cython.cfunc
    @cython.exceptval(check=False)
    def get_ready_time(self) -> cython.double:
        table, task = self.table, self.task
        ready_count: cython.Py_ssize_t = task.ready_units.size * task.unit_size
        if (
            ready_count >= self.requested_size
            or ((ready_count or self.holds_batch) and not _may_gain_rows(table, task))
            or _has_ended(table, task)
        ):
            return 0
        return table.get_expiry_time() if table.closed else INFINITY

    @cython.cfunc
    @cython.exceptval(check=False)
    def is_order_independent(self) -> cython.bint:
        return self.requested_size == 0

    @cython.cfunc
    @cython.exceptval(-1, check=False)
    def acquire_lease(self) -> cython.int:
        table, task, lease = self.table, self.task, self.lease
        if self.requested_size and not task.ready_units.size:
            return 0
        lease.register()
        task.unmet_size = 0
        task.lease_count += 1
        token_count: int64_t = 0
        while task.ready_units.size and len(lease.rows) + task.unit_size <= self.max_size:
            unit: TaskUnit = cython.cast(TaskUnit, task.ready_units.get_first())
            node: cython.p_void = unit.first_row
            for _ in range(task.unit_size):
                lease.rows.append(cython.cast(SampleRow, node))
                token_count += _count_tokens(table, task, cython.cast(SampleRow, node))
                node = cython.cast(SampleRow, node).next_node
            self.is_full = token_count > self.max_tokens
            if self.is_full and (lease.unit_count or not self.allows_excess):
                break
            table.set_state(task, unit, LEASED)
            lease.unit_count += 1
        return 0

    @cython.cfunc
    def describe_wait_condition(self) -> str:
        task: TaskQueue = self.task
        column_names: list = []
        for index in task.column_indices:
            column_names.append(self.table.names[index])
        stale_count = self.table.drop_counts[cython.cast(cython.int, STALE)]
        return (
            f"for {self.requested_size} rows of the task {task.spec.name!r} "
            f"({task.ready_units.size * task.unit_size} ready, "
            f"{task.leased_count * task.unit_size} leased, {task.waiting_count} "
            f"{'groups lack rows or' if task.is_grouped else 'rows lack'} any of {column_names}"
            f"{f', {stale_count} rows were stale' if stale_count else ''})"
        )

    @cython.ccall
    def result(self) -> object:
        table, task, lease = self.table, self.task, self.lease
        if lease.lease_id is None:
            raise table.make_end_error(f"the task {task.spec.name!r} has no rows left")
        count: cnp.npy_intp = lease.unit_count * task.unit_size
        rows: list = lease.rows
        del rows[count:]
        dims = cython.declare(cnp.npy_intp[2], [3, count])
        numbers: cnp.ndarray = new_array(INT64, 2, dims)
        data = cython.cast(cython.pointer[int64_t], cnp.PyArray_DATA(numbers))
        group_ids: list = []
        for index in range(count):
            row: SampleRow = rows[index]
            data[index], data[count + index] = row.key, row.version
            if data[count + index] == PROMPT_VERSION:
                data[count + index] = lease.version
            data[2 * count + index] = _count_tokens(table, task, row)
            group_ids.append(row.group.key)
            for column_index in task.column_indices:
                nbytes: cython.Py_ssize_t = table.get_sizes(row.record)[column_index]
                lease.nbytes += nbytes if nbytes >= MIN_LARGE_ROW_BYTES else 0
        blocks: dict = {}
        for column_index in task.column_indices:
            block = gather_rows(table, column_index, rows, self.may_share)
            blocks[table.names[column_index]] = block
        return self.make_result((numbers, group_ids, blocks, self.is_full), lease)


def take_rows(
    table: SampleTable,
    request: object,
    may_share: cython.bint,
    make_result: object,
    timeout: object,
) -> object:
    """Lease rows for a `TakeRequest`. The value of the result is a `TakenRows` as a plain tuple."""
    call: TakeCall = TakeCall.__new__(TakeCall)
    call.bind_table(table, make_result)
    task_index, call.requested_size, call.max_size, call.max_tokens = request[:4]
    call.allows_excess, call.holds_batch = request[4:]
    task: TaskQueue = _get_task(table, task_index)
    call.task = call.lease.task = task
    call.wait_queue, call.may_share = task.takers, may_share
    with cython.critical_section(table.lock):
        task.unmet_size, task.taker_holds_batch = call.requested_size, call.holds_batch
        task.max_min_size = max(task.max_min_size, call.requested_size)
        for task in table.tasks:
            task.has_later_take = True
    return call.run(timeout)


@cython.cfunc
@cython.boundscheck(True)
def _get_task(table: SampleTable, task_index: cython.Py_ssize_t) -> TaskQueue:
    return table.tasks[task_index]


@cython.final
@cython.cclass
class WatchCall(ConditionWait):
    """Waits until the status of a task differs from the one that the caller knows."""

    table: SampleTable
    task: TaskQueue
    known_status: cython.Py_ssize_t

    @cython.cfunc
    @cython.exceptval(check=False)
    def get_status(self) -> cython.Py_ssize_t:
        """Return the number of ready rows times 4, plus the two flags of `TaskStatus`."""
        ready_count: cython.Py_ssize_t = self.task.ready_units.size * self.task.unit_size
        flags: cython.int = 2 * _may_gain_rows(self.table, self.task)
        return 4 * ready_count + flags + _has_ended(self.table, self.task)

    @cython.cfunc
    @cython.exceptval(-1)
    def prepare(self) -> cython.int:
        return self.table.expire_groups()

    @cython.cfunc
    @cython.exceptval(check=False)
    def get_ready_time(self) -> cython.double:
        if self.get_status() != self.known_status:
            return 0
        return self.table.get_expiry_time() if self.table.closed else INFINITY

    @cython.cfunc
    def describe_wait_condition(self) -> str:
        return f"for rows of the task {self.task.spec.name!r}"

    @cython.ccall
    def result(self) -> object:
        with cython.critical_section(self.table.lock):
            status: cython.Py_ssize_t = self.get_status()
        return status // 4, status & 2 != 0, status & 1 != 0


def watch_task(
    table: SampleTable,
    task_index: cython.Py_ssize_t,
    min_size: cython.Py_ssize_t,
    known_status: object,
    timeout: object,
) -> object:
    """Return a `TaskStatus` as a plain tuple, once it differs from `known_status`, if not None."""
    call: WatchCall = WatchCall.__new__(WatchCall)
    call.resource = call.table = table
    call.task, call.known_status = _get_task(table, task_index), -1
    call.wait_queue = call.task.watchers
    if known_status is not None:
        ready_count, may_gain_rows, has_ended = known_status
        call.known_status = 4 * ready_count + 2 * may_gain_rows + has_ended
    with cython.critical_section(table.lock):
        call.task.max_min_size = max(call.task.max_min_size, min_size)
    return call.run(timeout)
