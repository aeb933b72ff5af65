"""`SampleStore`, through which rollout, reward and trainer workers exchange samples."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from tfqueues._specs.conversion import Array
from tfqueues._specs.dtypes import DType
from tfqueues._specs.methods import MethodSpec, MethodTable, ShardRouting
from tfqueues._specs.state_dict import State
from tfqueues._specs.statistics import (
    ResourceStatistics,
    get_wait_statistics,
    mark_cumulative,
    mark_gauge,
    register_observable,
)
from tfqueues._specs.tensors import get_tensor_converter
from tfqueues._utils.arguments import as_count
from tfqueues.resources._base import Failable
from tfqueues.resources._containers import get_or_create_store
from tfqueues.resources.samples._batch import Admission, LocalLease, SampleBatch, TakenRows
from tfqueues.resources.samples._kernels.columns import convert_columns, unpack_rows, widen_chunks
from tfqueues.resources.samples._kernels.leases import SampleLease, end_lease, take_rows, watch_task
from tfqueues.resources.samples._kernels.states import get_counts, load_table, save_table
from tfqueues.resources.samples._kernels.table import SampleTable
from tfqueues.resources.samples._kernels.writes import (
    admit_rows,
    get_usage,
    put_rows,
    update_rows,
    wait_for_capacity,
)
from tfqueues.resources.samples._open_batches import check_open_batches
from tfqueues.resources.samples._schema import (
    PROMPT_VERSION,
    GroupId,
    as_group_id,
    make_sample_limits,
    make_schema,
)


@dataclass(frozen=True)
class SampleStatistics(ResourceStatistics):
    """Statistics of a `SampleStore`. All counts but `nbytes` and the last two are of rows."""

    size: int = field(metadata=mark_gauge("size"))
    """Rows that are stored."""
    incomplete: int
    """Stored rows whose group lacks rows."""
    leased: int
    """Rows in unfinished batches, counted once for each task."""
    admitted: int
    """Rows of the open admissions."""
    nbytes: int
    """Bytes that the stored rows count toward `memory_limit`."""
    added: int = field(metadata=mark_cumulative())
    """Total rows that were put."""
    finished: int = field(metadata=mark_cumulative("throughput"))
    """Total rows that every task has finished."""
    returned: int = field(metadata=mark_cumulative())
    """Total rows that went back to a task because a lease ended unfinished. A sharded take also
    returns its rows, and retries, if other takes have left it too few."""
    stale: int = field(metadata=mark_cumulative())
    """Total rows that were dropped because of `max_staleness`."""
    discarded: int = field(metadata=mark_cumulative())
    """Total rows that were dropped by `discard_group`, or by `close` for an incomplete group."""
    expired: int = field(metadata=mark_cumulative())
    """Total rows that were dropped because of `group_timeout`."""
    producers_waiting: int
    """Number of blocked `put_samples` and `admit_samples` calls."""
    consumers_waiting: int
    """Number of blocked `take_samples` calls."""


_ON_ALL_SHARDS = MethodSpec(shard_routing=ShardRouting.ALL)
_CLEANUP = _ON_ALL_SHARDS._replace(is_cleanup=True, accepts_exceptions=True)


class SampleStore(Failable):
    """Rows whose columns are written at different times, and which several tasks read.

    Each task receives each row once, when the columns that it reads are present. A row is freed
    when every task has finished it. All methods are thread-safe.

    Args:
        capacity: Number of rows at which puts wait, or None for no limit.
        columns: The `(dtype, shape)` of one row of each column. A dimension of None is ragged.
        tasks: The names of the columns that each task reads.
        group_size: The number of rows in a group, by the name of each task that takes only complete
            groups. An integer applies to all tasks.
        max_staleness: A group is dropped once the store's version exceeds that of its oldest row by
            more than this. None keeps all groups.
        memory_limit: Number of bytes at which puts wait, or None for no limit.
        group_timeout: Seconds after which an abandoned group is dropped, or None for no limit. A
            group is abandoned while it lacks rows, or columns that its remaining tasks read, and
            nothing happens to it.
        samples_per_version: Number of rows that are trained on for each version, which
            `admit_samples` relies on. None measures it.
        token_columns: The columns whose lengths add up to a row's token count in a task that reads
            them. None selects the integer columns of shape `(None,)`.
        shared_name: If given, all instances with this name in the current container share one
            state.
        name: Name in error messages and reports.

    Raises:
        InvalidArgumentError: An argument names an unknown column or task, the group sizes differ, a
            limit is out of range, or `shared_name` is in use with different arguments.
    """

    _kind = "sample store"
    # The private methods are those that a handle calls for the public ones.
    _method_specs: ClassVar[MethodTable] = {
        **dict.fromkeys(
            ["discard_group", "is_closed", "ready_size", "size", "statistics"], _ON_ALL_SHARDS
        ),
        **dict.fromkeys(["close", "fail", "__exit__"], _CLEANUP),
        **dict.fromkeys(
            ["state_dict", "load_state_dict"], MethodSpec(shard_routing=ShardRouting.UNSUPPORTED)
        ),
        **dict.fromkeys(["_put_blocks", "_update_blocks"], MethodSpec(copies_arguments=True)),
        **dict.fromkeys(["_lease_rows", "_lease_admission"], MethodSpec(returns_lease=True)),
        **dict.fromkeys(["_wait_for_capacity", "_watch_task", "_get_usage"], MethodSpec()),
        "_force_put": MethodSpec(copies_arguments=True, is_cleanup=True),
        "_end_lease": MethodSpec(is_cleanup=True),
    }

    def __init__(
        self,
        capacity: int | None,
        columns: Mapping[str, tuple[Any, Sequence[int | None]]],
        tasks: Mapping[str, Sequence[str]],
        *,
        group_size: int | Mapping[str, int] | None = None,
        max_staleness: int | None = None,
        memory_limit: int | None = None,
        group_timeout: float | None = 3600,
        samples_per_version: int | None = None,
        token_columns: Sequence[str] | None = None,
        shared_name: str | None = None,
        name: str = "samples",
    ) -> None:
        if hasattr(self, "_table"):
            raise TypeError("The SampleStore can be initialized only once.")
        schema = make_schema(f"SampleStore {name!r}", columns, tasks, group_size, token_columns)
        limits = make_sample_limits(
            capacity, memory_limit, group_timeout, max_staleness, samples_per_version
        )
        declaration = {"class": "SampleStore", "columns": str(schema), **vars(limits)}
        self._name, self._limits, self._schema = name, limits, schema
        self._identity = object()
        self._table = get_or_create_store(
            shared_name, lambda: declaration, lambda: SampleTable(schema, limits)
        )
        register_observable(self)

    @property
    def _store(self) -> SampleTable:
        return self._table

    @property
    def name(self) -> str:
        """The name in error messages and reports."""
        return self._name

    @property
    def capacity(self) -> int | None:
        """The number of rows at which puts wait, or None."""
        return self._limits.capacity or None

    @property
    def dtypes(self) -> list[DType]:
        """The dtype of each column."""
        return [component.dtype for component in self._schema.spec.components]

    @property
    def version(self) -> int:
        """The version of the policy. It starts at 0."""
        return self._table.check_owner_process().version

    def put_samples(
        self,
        values: Mapping[str, Any],
        group: GroupId | Sequence[GroupId] | None = None,
        version: int | Sequence[int] | None = None,
        timeout: float | None = None,
    ) -> Array:
        """Add rows with some of their columns, waiting for capacity. If this raises, none is added.

        Args:
            values: The rows of each column, which are copied. Ragged rows are a list, a
                `PaddedRows` or a `PackedRows`.
            group: The ID of the rows' group, or a list with one for each row. Once a group is
                complete, its ID starts another. With None, the rows of this call form whole groups.
            version: The version that generated the rows, or one for each row. None is the store's.
                Rows that lack a token column, such as prompts, then get theirs from an update.
            timeout: Maximum seconds to wait. None waits indefinitely, and 0 does not wait.

        Returns:
            The key of each row, as an int64 array.

        Raises:
            InvalidArgumentError: A column is unknown, or has the wrong shape or number of rows.
            TypeError: A value cannot be converted to its dtype, or `group` is a tuple.
            ResourceExhaustedError: One row exceeds `memory_limit`.
            DeadlineExceededError: `timeout` expired.
            CancelledError: The store is closed.
        """
        return self._put(values, group, version, False, timeout)

    def _put(self, values: Any, group: Any, version: Any, is_forced: bool, timeout: Any) -> Array:
        table, schema = self._table.check_owner_process(), self._schema
        row_count, columns = convert_columns(table.display_name, table.columns, values)
        group_ids = schema.list_group_ids(group, row_count)
        versions = schema.list_versions(version, row_count)
        if version is None and not schema.token_names <= columns.keys():
            versions = [PROMPT_VERSION] * row_count
        return put_rows(table, columns, group_ids, versions, is_forced, timeout)

    def update_samples(
        self, keys: Any, values: Mapping[str, Any], version: int | Sequence[int] | None = None
    ) -> None:
        """Add columns to stored rows. The call never waits. If it raises, nothing changed.

        A row keeps the first value of each column, and the keys of freed rows are ignored. So a
        late or repeated update has no effect.

        Args:
            keys: Keys from `put_samples` or from a batch.
            values: For each column, one row for each key, as for `put_samples`.
            version: The version, or one for each row, of the rows that have none yet and get their
                last token column. None is the store's.

        Raises:
            InvalidArgumentError: A key is invalid, or a column is unknown or has the wrong shape or
                number of rows.
            TypeError: A value cannot be converted to its dtype.
        """
        table = self._table.check_owner_process()
        row_count, columns = convert_columns(table.display_name, table.columns, values)
        versions = self._schema.list_versions(version, row_count)
        update_rows(table, self._schema.list_keys(keys, row_count), columns, versions)

    def take_samples(
        self,
        task: str,
        max_size: int | None = None,
        *,
        min_size: int = 1,
        max_tokens: int | None = None,
        engine: str = "numpy",
        timeout: float | None = None,
    ) -> SampleBatch:
        """Lease the oldest rows that are ready for `task`, waiting until `min_size` are.

        Args:
            task: The name of the task.
            max_size: Maximum number of rows, or None for no limit.
            min_size: Number of ready rows to wait for. A closed store returns its last rows even if
                they are fewer.
            max_tokens: Maximum total number of tokens, which takes precedence over `min_size`. A
                single row or group with more tokens is returned alone.
            engine: `"numpy"`, `"torch"`, `"jax"` or `"tensorflow"`: the type of the columns.
            timeout: Maximum seconds to wait. None waits indefinitely, and 0 does not wait.

        Returns:
            A batch with the columns that the task reads, for use in a `with` block.

        Raises:
            InvalidArgumentError: `task` is unknown, or the sizes allow no batch.
            DeadlineExceededError: `timeout` expired.
            OutOfRangeError: The store is closed, and the task has finished all rows. A caller that
                holds a batch of the task does not wait for leased rows.
            ProducerError: The store has failed, and no row is ready.
            FailedPreconditionError: The caller used a batch of the task and freed it unfinished.
                Its rows have returned, and the next take succeeds.
        """
        table, schema = self._table.check_owner_process(), self._schema
        task_spec = schema.get_task(task)
        request = schema.make_take_request(task_spec, max_size, min_size, max_tokens)
        get_tensor_converter(engine)
        task_id = self._identity, task
        if check_open_batches(schema.spec.display_name, task_id):
            request = request._replace(holds_batch=True)

        def make_batch(rows: tuple[Any, ...], lease: SampleLease) -> SampleBatch:
            leases = [LocalLease(lease)]
            return SampleBatch(schema, task_spec, engine, TakenRows(*rows), leases, task_id)

        return take_rows(table, request, False, make_batch, timeout)

    def admit_samples(self, count: int, timeout: float | None = None) -> Admission:
        """Wait until `count` more rows would fit, and would be taken before they are stale.

        Args:
            count: The number of rows that the caller will generate.
            timeout: Maximum seconds to wait. None waits indefinitely, and 0 does not wait.

        Returns:
            An admission, in whose `with` block the caller generates and puts the rows.

        Raises:
            DeadlineExceededError: `timeout` expired.
            CancelledError: The store is closed.
        """
        table = self._table.check_owner_process()
        return admit_rows(table, as_count(count, "count", 1), None, _make_admission, timeout)

    def set_version(self, version: int) -> None:
        """Advance the policy's version, and drop the groups that become stale.

        Args:
            version: The new version. The current version has no effect.

        Raises:
            InvalidArgumentError: `version` is less than the current version.
        """
        self._table.check_owner_process().set_version(as_count(version, "version"))

    def discard_group(self, group: GroupId) -> int:
        """Drop every stored group with an ID, so that no further take returns them.

        Args:
            group: The ID of the group. Rows that are put with it later start a new group.

        Returns:
            The number of stored rows that had this ID.

        Raises:
            TypeError: `group` is not a string, bytes or an integer.
        """
        return self._table.check_owner_process().discard_group(as_group_id(group))

    def size(self) -> int:
        """Count the stored rows.

        Returns:
            The number of rows that some task has not finished.
        """
        return int(get_counts(self._table.check_owner_process())["size"])

    def ready_size(self, task: str) -> int:
        """Count the rows that are ready for a task.

        Args:
            task: The name of the task.

        Returns:
            The number of rows that `take_samples` can return without waiting.

        Raises:
            InvalidArgumentError: The store has no task named `task`.
        """
        return self._watch_task(self._schema.get_task(task).number, 0, None, None)[0]

    def close(self) -> None:
        """Reject further rows, and drop the groups that lack rows. Closing again has no effect.

        Updates are still accepted, and takes continue until their task has finished all rows.
        """
        self._table.check_owner_process().close_immediately(None)

    def statistics(self) -> SampleStatistics:
        """Return a snapshot of the counters.

        Returns:
            The current sizes and waiter counts, and the totals since construction.
        """
        table = self._table.check_owner_process()
        return SampleStatistics(**get_counts(table), **get_wait_statistics(table))

    def _unpack_columns(self, blocks: Mapping[str, Any]) -> dict[str, Any]:
        columns = self._table.columns
        return {
            name: unpack_rows(widen_chunks(columns[name], block)) for name, block in blocks.items()
        }

    def _put_blocks(self, blocks: Any, group: Any, version: Any, timeout: Any) -> Array:
        return self._put(self._unpack_columns(blocks), group, version, False, timeout)

    def _force_put(self, blocks: Any, group: Any, version: Any) -> Array:
        return self._put(self._unpack_columns(blocks), group, version, True, None)

    def _wait_for_capacity(self, group_ids: Any, nbytes: int, timeout: Any) -> object:
        return wait_for_capacity(self._table, list(map(as_group_id, group_ids)), nbytes, timeout)

    def _update_blocks(self, keys: Any, blocks: Any, version: Any) -> None:
        self.update_samples(keys, self._unpack_columns(blocks), version)

    def _lease_rows(self, request: tuple[Any, ...], timeout: Any) -> object:
        return take_rows(self._table, request, True, _make_leased_reply, timeout)

    def _lease_admission(self, count: int, other_usage: Any, timeout: Any) -> object:
        return admit_rows(self._table, count, other_usage, _make_leased_reply, timeout)

    def _end_lease(self, lease_id: int, is_finished: bool) -> bool:
        return end_lease(self._table, lease_id, is_finished)

    def _watch_task(
        self, task_index: int, min_size: int, known_status: Any, timeout: Any
    ) -> tuple[int, bool, bool]:
        table = self._table.check_owner_process()
        return watch_task(table, task_index, min_size, known_status, timeout)

    def _get_usage(self) -> tuple[int, tuple[int, ...]]:
        return get_usage(self._table)

    def _get_declaration(self) -> State:
        return {"columns": str(self._schema)}

    def _save(self) -> Any:
        return save_table(self._table)

    def _load(self, contents: Any) -> None:
        load_table(self._table, SampleTable(self._schema, self._limits), contents)

    def _has_ended(self) -> bool:
        return self._table.closed and not get_counts(self._table)["size"]

    def __repr__(self) -> str:
        return (
            f"<SampleStore {self.name!r} of {self._schema.spec}, {self.size()} stored, "
            f"at version {self.version}, {self._describe_state()}>"
        )


def _make_admission(version: int, lease: SampleLease) -> Admission:
    return Admission(version, LocalLease(lease))


def _make_leased_reply(value: Any, lease: SampleLease) -> tuple[Any, SampleLease]:
    return (value, lease.lease_id), lease
