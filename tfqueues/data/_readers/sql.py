"""`SqlDataset`: the rows of a query."""

import contextlib
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np

from tfqueues._specs.conversion import Array, to_array
from tfqueues._specs.dtypes import DType, DTypeFamily, as_dtype, get_dtype_family, get_dtype_name
from tfqueues.data._dataset import Dataset
from tfqueues.data._pipeline.blocks import BLOCK_BYTES, BLOCK_LENGTH, ColumnarBlock
from tfqueues.data._pipeline.context import Context, WorkerLost
from tfqueues.data._pipeline.stage import Cursor, OwningCursor, ReadResult, Stage
from tfqueues.data._readers import sql_row_order
from tfqueues.data._transforms.select import Stride
from tfqueues.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError
from tfqueues.records._files import get_file_stamp

_PROBED_ROWS = 1024


class SqlDataset(Dataset):
    """A dataset of the rows of an SQL query, which is executed once for each iteration.

    A value that cannot be converted raises `InvalidArgumentError` at its row's position. NULL is
    such a value, unless the column's dtype is `object`.

    Args:
        driver_name: "sqlite" or "dbapi".
        data_source_name: For "sqlite", the path of a database, which is opened read-only. For
            "dbapi", a DB-API connection, or a function that opens one for each iteration.
        query: The SQL query.
        output_types: A tuple of one dtype for each column, a dict of dtypes by column name, or a
            single dtype. Each element has the same structure.
        parameters: The values that the driver binds to the placeholders in `query`, or None.

    Raises:
        NotFoundError: If the SQLite file does not exist.
        InvalidArgumentError: If `driver_name` is unknown or does not match `data_source_name`.
        TypeError: If `parameters` is a string.
    """

    def __init__(
        self,
        driver_name: str,
        data_source_name: Any,
        query: str,
        output_types: Any,
        parameters: Sequence[Any] | Mapping[str, Any] | None = None,
    ) -> None:
        source = data_source_name
        is_path = isinstance(source, str | bytes | os.PathLike)
        if driver_name == "sqlite" and is_path:
            source = os.path.abspath(os.fsdecode(source))
            if not os.path.isfile(source):
                raise NotFoundError(f"The database file {source} does not exist.")
        elif driver_name not in ("sqlite", "dbapi") or not (
            hasattr(source, "cursor") or callable(source)
        ):
            raise InvalidArgumentError(
                "Pass the driver 'sqlite' and a path, or 'dbapi' and a connection or a function "
                f"that opens one; got {driver_name!r} and a {type(source).__name__}."
            )
        if isinstance(parameters, str | bytes):
            raise TypeError("parameters must be a sequence of values or a mapping, not a string.")
        if parameters is not None:
            parameters = dict(parameters) if isinstance(parameters, Mapping) else tuple(parameters)
        dtypes: Any
        if isinstance(output_types, Mapping):
            dtypes = {name: as_dtype(dtype) for name, dtype in output_types.items()}
        elif isinstance(output_types, list | tuple):
            dtypes = tuple(map(as_dtype, output_types))
        else:
            dtypes = as_dtype(output_types)
        super().__init__(SqlSource(source, query, parameters, dtypes))


@dataclass(frozen=True, eq=False)
class SqlSource(Stage):
    """The stage of `SqlDataset`. `source` is a path, a connection or a connection factory."""

    kind = "SqlDataset"
    tuning_fields = ("is_partitioned",)
    source: Any
    query: str
    parameters: Any
    dtypes: DType | tuple[DType, ...] | dict[str, DType]
    is_partitioned: bool = False
    """Whether a later stage selects rows by position, which requires a repeatable order."""

    def build_plan(self, downstream_stages: tuple[Stage, ...] = ()) -> Stage:
        if not any(
            isinstance(stage, Stride) and (stage.start or stage.step > 1)
            for stage in downstream_stages
        ):
            return self
        if sql_row_order.has_random_order(self.query):
            raise _make_partition_error("its order is random")
        if not isinstance(self.source, str) and not sql_row_order.parse_sort_keys(self.query):
            raise _make_partition_error("it has no outer ORDER BY")
        return replace(self, is_partitioned=True)

    def open(self, context: Context) -> Cursor:
        for path in self.list_input_files():
            context.record_file_read(path)
        return SqlCursor(self)

    def get_read_ahead_count(self) -> int:
        return BLOCK_LENGTH

    def get_settings(self) -> dict[str, Any]:
        if isinstance(self.source, str):
            return super().get_settings() | {
                "sizes and times": list(map(get_file_stamp, self.list_input_files()))
            }
        return super().get_settings() | {"source": "a connection"}

    def get_unresumable_reason(self) -> str | None:
        if sql_row_order.has_random_order(self.query):
            return "the query's order is random. Order by a unique key, and use shuffle"
        if isinstance(self.source, str) or "order by" in " ".join(self.query.lower().split()):
            return None
        return "without ORDER BY, the database may return the rows in another order"

    def get_unidentifiable_reason(self) -> str | None:
        return (
            None if isinstance(self.source, str) else "changes in its database cannot be detected"
        )

    def list_input_files(self) -> list[str]:
        if not isinstance(self.source, str):
            return []
        # Recent changes may exist only in the write-ahead log. Readers create an empty log.
        log_path = f"{os.path.realpath(self.source)}-wal"
        return (
            [self.source, log_path]
            if os.path.isfile(log_path) and os.path.getsize(log_path)
            else [self.source]
        )


def _make_partition_error(reason: str) -> FailedPreconditionError:
    return FailedPreconditionError(
        f"SqlDataset: shard or skip could repeat or omit rows of the query, because {reason}. "
        "End the query with ORDER BY on a unique key, and use shuffle for a random order."
    )


class SqlCursor(OwningCursor):
    """Resumes by running the query again, and skipping `position` rows that match `checksum`."""

    state_attributes = ("position", "checksum")

    def __init__(self, stage: SqlSource) -> None:
        super().__init__()
        self._stage = stage
        self.position = 0
        self.checksum: int | None = 0
        """The checksum of the rows before `position`, or None if a loaded state has none."""
        self._key_columns: list[int] = []
        self._last_row: list[tuple[Any, ...]] = []
        self._exit_stack = contextlib.ExitStack()
        self._database_cursor: Any = None
        self._columns: list[tuple[int, str, DType]] = []
        self._ended = False
        self._fetch_size = 1

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.position, self.checksum = state["position"], state.get("checksum")

    def read_locked(self, limit: int) -> ReadResult:
        if self._ended:
            return []
        try:
            if self._database_cursor is None:
                self._start_query()
            rows = self._fetch_rows(min(limit, self._fetch_size))
            self._check_ties(rows)
        except (Exception, WorkerLost):
            self._ended = True
            self.release()
            raise
        if not rows:
            return []
        self.position += len(rows)
        self.checksum = sql_row_order.update_checksum(self.checksum or 0, rows)
        row_bytes = sum(
            len(value) if isinstance(value, str | bytes | memoryview) else 8 for value in rows[-1]
        )
        self._fetch_size = min(
            4 * self._fetch_size, BLOCK_LENGTH, BLOCK_BYTES // (row_bytes + 1) + 1
        )
        return tuple(self._convert_rows(rows))

    def _start_query(self) -> None:
        """Execute the query, verify its order, and skip to `position`.

        Order errors are wrapped in `WorkerLost`, so that `ignore_errors` cannot hide lost rows.
        """
        stage = self._stage
        if stage.is_partitioned and len({self._probe_order() for _ in range(2)}) > 1:
            raise WorkerLost from _make_partition_error("two executions returned different rows")
        names = self._execute()
        self._columns = _match_columns(names, stage.dtypes)
        # For an unchanged file, SQLite breaks ties in the same way on each execution.
        if stage.is_partitioned and not isinstance(stage.source, str):
            self._key_columns = sql_row_order.find_key_columns(stage.query, names)
        row_count, checksum = self._skip_rows(self.position)
        if row_count < self.position or self.checksum not in (None, checksum):
            raise WorkerLost from FailedPreconditionError(
                f"SqlDataset: cannot resume, because the query's first {self.position} rows are "
                "not those that were read before the state was saved. Its data or order changed."
            )
        self.checksum = checksum

    def _execute(self) -> list[str]:
        """Run the query, and return its column names."""
        stage, connection = self._stage, self._stage.source
        if isinstance(connection, str) or not hasattr(connection, "cursor"):
            connection = _connect(connection) if isinstance(connection, str) else connection()
            self._exit_stack.callback(connection.close)
        self._database_cursor = database_cursor = connection.cursor()
        self._exit_stack.callback(database_cursor.close)
        database_cursor.execute(
            stage.query, *(() if stage.parameters is None else (stage.parameters,))
        )
        return [column[0] for column in database_cursor.description or ()]

    def _fetch_rows(self, max_rows: int) -> sql_row_order.Rows:
        rows = self._database_cursor.fetchmany(max_rows)
        if rows and isinstance(rows[0], Mapping):
            rows = [row.values() for row in rows]
        return list(map(tuple, rows))

    def _skip_rows(self, max_rows: int) -> tuple[int, int]:
        """Discard up to `max_rows` rows, and return their count and checksum."""
        row_count = checksum = 0
        while row_count < max_rows and (rows := self._fetch_rows(min(max_rows - row_count, 64))):
            row_count, checksum = (
                row_count + len(rows),
                sql_row_order.update_checksum(checksum, rows),
            )
        return row_count, checksum

    def _probe_order(self) -> tuple[int, int]:
        """Return the count and checksum of the first rows of a separate execution."""
        self._execute()
        result = self._skip_rows(_PROBED_ROWS)
        self.release()
        return result

    def _check_ties(self, rows: sql_row_order.Rows) -> None:
        if self._key_columns:
            if key := sql_row_order.find_tied_key([*self._last_row, *rows], self._key_columns):
                raise WorkerLost from _make_partition_error(
                    f"different rows have the sort key {key}"
                )
            self._last_row = list(rows[-1:])

    def _convert_rows(self, rows: Sequence[Sequence[Any]]) -> Iterable[ColumnarBlock | Exception]:
        """Convert `rows` to blocks, bisecting until each invalid row is isolated as an error."""
        try:
            cells = list(zip(*rows, strict=True))
            arrays = [_as_column(cells[index], name, dtype) for index, name, dtype in self._columns]
        except InvalidArgumentError as error:
            half = len(rows) // 2
            if not half:
                return [error.with_traceback(None)]
            return [*self._convert_rows(rows[:half]), *self._convert_rows(rows[half:])]
        dtypes = self._stage.dtypes
        if isinstance(dtypes, dict):
            return [ColumnarBlock(dict(zip(dtypes, arrays, strict=True)), len(rows))]
        return [ColumnarBlock(tuple(arrays) if isinstance(dtypes, tuple) else arrays[0], len(rows))]

    def release(self) -> None:
        # The user's connection may be closed already, or belong to another thread.
        with contextlib.suppress(Exception):
            self._exit_stack.close()


def _connect(path: str) -> Any:
    import sqlite3

    return sqlite3.connect(f"{Path(path).as_uri()}?mode=ro", uri=True, check_same_thread=False)


def _match_columns(names: list[str], dtypes: Any) -> list[tuple[int, str, DType]]:
    if isinstance(dtypes, dict):
        if unmatched_names := [name for name in dtypes if names.count(name) != 1]:
            raise InvalidArgumentError(
                f"Expected exactly one column named {unmatched_names[0]!r}, got the columns "
                f"{names}."
            )
        return [(names.index(name), name, dtype) for name, dtype in dtypes.items()]
    declared_dtypes = dtypes if isinstance(dtypes, tuple) else (dtypes,)
    if len(declared_dtypes) != len(names):
        raise InvalidArgumentError(
            f"output_types has {len(declared_dtypes)} dtypes, but the query has the columns "
            f"{names}."
        )
    return list(zip(range(len(names)), names, declared_dtypes, strict=True))


def _as_column(cells: Sequence[Any], name: str, dtype: DType) -> Array:
    family, cell_types = get_dtype_family(dtype), set(map(type, cells))
    if family is DTypeFamily.OBJECT:
        return np.fromiter(cells, object, len(cells))
    if type(None) in cell_types:
        raise InvalidArgumentError(
            f"Column {name!r} is NULL. Use COALESCE in the query, or declare the dtype object."
        )
    if family is DTypeFamily.BYTES and cell_types == {str}:
        return np.fromiter(map(str.encode, cells), object, len(cells))
    if (family, cell_types) in ((DTypeFamily.BYTES, {bytes}), (DTypeFamily.TEXT, {str})):
        return np.fromiter(cells, object, len(cells))
    if family is DTypeFamily.BOOL and cell_types <= {int, bool}:  # SQLite has no other booleans.
        return np.array(cells, bool)
    if Decimal in cell_types:
        cells = [
            _convert_decimal(cell, family) if type(cell) is Decimal else cell for cell in cells
        ]
    try:
        return to_array(cells, dtype, family, 1)
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(
            f"Column {name!r} is not a valid {get_dtype_name(dtype)}: {error}."
        ) from None


def _convert_decimal(number: Decimal, family: DTypeFamily) -> int | float:
    is_integer = number.is_finite() and number == int(number)
    return int(number) if is_integer and family is DTypeFamily.INTEGER else float(number)
