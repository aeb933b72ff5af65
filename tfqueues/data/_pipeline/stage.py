"""The interface of a dataset's sources and transformations.

A `Stage` is a frozen dataclass that describes one step, and a `Dataset` wraps the last stage. Each
iteration opens a `Cursor` on every stage. A cursor reads its input through a `StageReader`.

    @dataclass(frozen=True, eq=False)
    class Lines(Stage):
        kind = "lines"
        path: str

        def open(self, context: Context) -> Cursor:
            return LinesCursor(self.path)

    class LinesCursor(Cursor):
        state_attributes = ("offset",)

        def read(self, limit: int) -> ReadResult: ...

Elements are passed in blocks (see `blocks`): a list, or a `ColumnarBlock` where that saves work per
element. The caller of `read` owns the returned block, and may write to its arrays.

Saved states contain `kind`, the names of a stage's fields and the keys of a cursor's state, so
renaming any of these breaks compatibility.
"""

import copy
import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import partial
from itertools import repeat, starmap
from typing import Any, ClassVar, Final, Self, TypeAlias

import numpy as np

from tfqueues._kernels.waiting.sleeper import get_thread_sleeper
from tfqueues.data._pipeline.blocks import BLOCK_LENGTH, ElementBlock
from tfqueues.data._pipeline.context import Context, IterationCancelled, SeedState
from tfqueues.errors import CancelledError, FailedPreconditionError

INFINITE_CARDINALITY: Final = -1
UNKNOWN_CARDINALITY: Final = -2
END: Final[Any] = object()
# Enough elements to amortize the cost of a read, and few enough to buffer even if they are large.
_SMALL_BLOCK_LENGTH = 32
_NOTE_PREFIX = "in dataset stage "

ReadResult: TypeAlias = ElementBlock | tuple[ElementBlock | Exception, ...]
"""One block, or several blocks and errors in output order."""


@dataclass(frozen=True, eq=False)
class Stage:
    """One step of a pipeline. Fields that hold stages are its inputs, and the rest its settings."""

    kind: ClassVar[str]
    """The name of the method that creates the stage."""
    tuning_fields: ClassVar[tuple[str, ...]] = ()
    """The settings that do not affect the output, so that a state is valid for any value."""
    shardable: ClassVar[bool] = False
    """Whether sharding the input, instead of the output, still partitions all of the data."""
    has_random_values: ClassVar[bool] = False
    """Whether the stage's random numbers determine the values of elements, and not their order."""
    selects_by_value: ClassVar[bool] = False
    """Whether the values of the input determine the positions of the output elements."""

    label: str | None = field(default=None, kw_only=True)

    def open(self, context: Context) -> "Cursor":
        """Return a cursor at the start, which opens no file and starts no thread until read."""
        raise NotImplementedError

    def cardinality(self) -> int:
        """Return the element count, `INFINITE_CARDINALITY` or `UNKNOWN_CARDINALITY`."""
        return UNKNOWN_CARDINALITY

    def get_read_ahead_count(self) -> int:
        """Return the number of elements that may be produced before they are requested.

        The count exceeds 1 only if that runs no user code, does not block and takes little memory.
        """
        return 1

    def may_block(self) -> bool:
        """Return whether a read may wait indefinitely for more elements once it has the first."""
        return any(stage.may_block() for stage in self.inputs)

    def may_lease(self) -> bool:
        """Return whether the output may come from a queue, possibly through an inner dataset."""
        return any(stage.may_lease() for stage in self.inputs)

    def get_unresumable_reason(self) -> str | None:
        """Return why the stage has no state, or None if it can be resumed."""
        return None

    def get_unidentifiable_reason(self) -> str | None:
        """Return why a snapshot could miss a change in the stage's data, or None."""
        return None

    def list_input_files(self) -> Sequence[str]:
        """Return the paths or URLs whose modification invalidates a snapshot."""
        return ()

    def shard_files(self, count: int, index: int) -> "Stage | None":
        """Return this source over every `count`-th file from `index`, if it has that many files."""
        return None

    def partition(self, count: int, index: int) -> "Stage | None":
        """Return this source over the part `index` of `count`, or None if it cannot be split.

        The parts are disjoint, have nearly equal sizes, may be empty, and together yield all
        elements. Reading a part must not read the others.
        """
        return None

    def get_max_part_count(self) -> int | None:
        """Return the number of blocks in this source, if a part must decode whole blocks."""
        return None

    def scale_to_partition(self, count: int) -> "Stage":
        """Return this stage with the buffers and workers for one of `count` concurrent copies."""
        return self

    def rebuild_on(self, other: "Stage") -> "Stage":
        """Return this stage with `other`, which yields different data, as its only input."""
        return self.with_inputs([other])

    def check_downstream_stages(self, downstream_stages: Sequence["Stage"]) -> None:
        """Validate the later stages, nearest first, when an iteration starts."""

    def fuse(self) -> "Stage":
        """Return a faster stage with the same output. The inputs are already fused."""
        return self

    def get_settings(self) -> dict[str, Any]:
        """Return the values besides the inputs that determine the output, for the signature."""
        excluded_names = {"label", *self.tuning_fields, *self._get_input_fields()}
        names = [field.name for field in fields(self)]
        return {name: getattr(self, name) for name in names if name not in excluded_names}

    @property
    def name(self) -> str:
        """The name of the stage in errors and statistics."""
        fn = getattr(self, "fn", None)
        suffix = "" if fn is None else f"({getattr(fn, '__name__', type(fn).__name__)})"
        return self.label or self.kind + suffix

    @property
    def is_elementwise(self) -> bool:
        """Whether each input yields one output or error, which depends on no other input."""
        return False

    @property
    def shard_key(self) -> tuple[int, ...]:
        """The count and the index of each shard selection that this stage makes."""
        key: tuple[int, ...] = vars(self).get("file_shard_key", ())
        return key

    @property
    def runs_user_code(self) -> bool:
        """Whether the stage passes elements to a function, which may modify them."""
        return hasattr(self, "fn") and bool(self.inputs)

    @property
    def inputs(self) -> tuple["Stage", ...]:
        return tuple(
            stage
            for value in self._get_input_fields().values()
            for stage in (value if type(value) is tuple else (value,))
        )

    def with_inputs(self, inputs: Sequence["Stage"]) -> Self:
        """Return a copy of the stage whose inputs are replaced by `inputs`, in order."""
        stage, remaining = copy.copy(self), iter(inputs)
        for name, old in self._get_input_fields().items():
            new = tuple(next(remaining) for _ in old) if type(old) is tuple else next(remaining)
            object.__setattr__(stage, name, new)
        return stage

    def with_attributes(self, **attributes: Any) -> Self:
        """Return a modified copy. Unlike `replace`, this keeps attributes that are not fields."""
        stage = copy.copy(self)
        vars(stage).update(attributes)
        return stage

    def _get_input_fields(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self).items()
            if isinstance(value[0] if type(value) is tuple and value else value, Stage)
        }

    def walk(self) -> Iterator["Stage"]:
        """Yield every stage of the pipeline, each after its inputs."""
        for stage in self.inputs:
            yield from stage.walk()
        yield self

    def check_resumable(self) -> None:
        """Raise `FailedPreconditionError` if a stage of the pipeline cannot be resumed."""
        for stage in self.walk():
            if reason := stage.get_unresumable_reason():
                raise FailedPreconditionError(f"{stage.name!r} cannot be resumed: {reason}.")

    def list_seed_states(self) -> list[SeedState]:
        """Return the seed states of the whole pipeline, in `walk` order."""
        return [
            value
            for stage in self.walk()
            for value in vars(stage).values()
            if isinstance(value, SeedState)
        ]

    def build_plan(self, downstream_stages: tuple["Stage", ...] = ()) -> "Stage":
        """Return the pipeline as it is executed: validated, and with its stages fused."""
        self.check_downstream_stages(downstream_stages)
        inputs = [stage.build_plan((self, *downstream_stages)) for stage in self.inputs]
        return (self.with_inputs(inputs) if inputs else self).fuse()


@dataclass(frozen=True, eq=False)
class Transform(Stage):
    """A stage with one input."""

    input: Stage


def get_dataset_stage(dataset: Any, description: str) -> Stage:
    """Return the last stage of `dataset`, or raise a `TypeError` that starts with `description`."""
    stage = getattr(dataset, "stage", None)
    if not isinstance(stage, Stage):
        raise TypeError(f"{description} must be a tfqueues Dataset, got {type(dataset).__name__}.")
    return stage


class Cursor:
    """One iteration over a stage. One thread uses a cursor at a time, not always the same one."""

    state_attributes: ClassVar[tuple[str, ...]] = ()
    """The attributes that form the state: stage readers, NumPy generators, blocks, elements, errors
    and plain data. The iterator copies the values when it encodes and decodes the state."""
    state_keys: ClassVar[Mapping[str, str]] = {}
    """The key in the state for each attribute whose key differs from its name."""

    def read(self, limit: int) -> ReadResult:
        """Return the next elements, or an empty block at the end.

        `limit` is the number that the caller needs, and the result may be shorter or longer. After
        raising an error, the cursor is read again, and must have advanced past the cause or must
        end. An error from the input must not make the cursor lose any element.
        """
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        """Return the state, which may share mutable values with the cursor."""
        return {
            self.state_keys.get(name, name): _get_attribute_state(getattr(self, name))
            for name in self.state_attributes
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore `state` before the first read, and modify nothing but the cursor."""
        for name in self.state_attributes:
            value, saved = getattr(self, name), state[self.state_keys.get(name, name)]
            if isinstance(value, StageReader):
                value.load_state_dict(saved)
            elif isinstance(value, np.random.Generator):
                value.bit_generator.state = saved
            else:
                setattr(self, name, saved)

    def close(self) -> None:
        """Release files and threads. `close` and `state_dict` may be called again afterwards."""
        for value in list(vars(self).values()):
            if isinstance(value, StageReader):
                value.close()


def _get_attribute_state(value: Any) -> Any:
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    return value.state_dict() if isinstance(value, StageReader) else value


def add_stage_note(error: Exception, stage_name: str, index: int) -> Exception:
    """Add the stage name and element index to `error`, unless an upstream stage has done so."""
    if not any(str(note).startswith(_NOTE_PREFIX) for note in getattr(error, "__notes__", ())):
        with suppress(Exception):  # A frozen exception accepts no notes.
            error.add_note(f"{_NOTE_PREFIX}{stage_name!r}, element {index}")
    return error


def _is_thread_stopped() -> bool:
    """Return whether this thread was stopped, so that its waits raise regardless of the element."""
    try:
        get_thread_sleeper().raise_if_stopped()
    except CancelledError:
        return True
    return False


class StageReader:
    """Reads a stage's output, and buffers what the cursor returned beyond the requested count."""

    def __init__(self, stage: Stage, context: Context) -> None:
        self.stage = stage
        self.cursor = stage.open(context)
        self.rows: deque[Any] = deque()
        """Elements that were unpacked from their block. They precede those in `_pending`."""
        self._pending: deque[ElementBlock | Exception] = deque()
        # The number of elements that were consumed from `_pending[0]`.
        self._offset = 0
        # The number of elements and errors that were consumed from `_pending`.
        self._consumed_count = 0
        self._is_exhausted = False
        self._cancellation_token = context.cancellation_token
        self.leases = context.leases
        self._read_ahead_count = stage.get_read_ahead_count()
        meter = context.shared.meters.get(stage)
        self._read_cursor = partial(meter.reads.read, self.cursor) if meter else self.cursor.read

    @property
    def position(self) -> int:
        """The number of elements that were returned, plus that of errors that were raised."""
        return self._consumed_count - len(self.rows)

    @property
    def is_ready(self) -> bool:
        """Whether the next read completes without reading the cursor."""
        return bool(self.rows or self._pending) or self._is_exhausted

    @property
    def has_ended(self) -> bool:
        """Whether a read has returned the end of the stage's output."""
        return self._is_exhausted

    def fill_buffer(self) -> None:
        """Read the cursor until `is_ready` is true."""
        while not self.is_ready:
            self._fetch_blocks(1)

    def read(self, limit: int) -> ElementBlock:
        """Return 1 to `limit` elements, or an empty block at the end, or raise the next error."""
        if rows := self.rows:
            return list(starmap(rows.popleft, repeat((), min(limit, len(rows)))))
        pending = self._pending
        while not pending:
            if self._is_exhausted:
                return []
            self._fetch_blocks(limit)
        block, start = pending[0], self._offset
        if isinstance(block, Exception):
            self._consumed_count += 1
            del block  # A frame that refers to the error it raises would form a reference cycle.
            raise add_stage_note(pending.popleft(), self.stage.name, self._consumed_count - 1)  # type: ignore[arg-type]
        count = len(block) - start
        if count > limit:
            self._offset += limit
            self._consumed_count += limit
            return block[start : start + limit]
        pending.popleft()
        self._offset = 0
        self._consumed_count += count
        return block[start:] if start else block

    def read_small_block(self, limit: int) -> ElementBlock:
        """Like `read`, for a stage that unpacks the block and so gains nothing from a long one."""
        if limit < _SMALL_BLOCK_LENGTH and self._read_ahead_count > 1 and not self.rows:
            self.rows.extend(self.read(self._read_ahead_count))
        return self.read(min(limit, max(_SMALL_BLOCK_LENGTH, self._read_ahead_count)))

    def unread_elements(self, elements: list[Any]) -> None:
        """Push back `elements`, the end of the last block that was read, to be read next."""
        self.rows.extendleft(reversed(elements))

    def read_element(self) -> Any:
        """Return the next element, or `END`."""
        rows = self.rows
        if not rows:
            pending = self._pending
            while not (pending or self._is_exhausted):
                self._fetch_blocks(1)
            if pending and type(pending[0]) is list and len(pending[0]) == 1:
                self._consumed_count += 1
                return pending.popleft()[0]  # type: ignore[index]
            rows.extend(self.read(BLOCK_LENGTH))
        return rows.popleft() if rows else END

    def _fetch_blocks(self, limit: int) -> None:
        """Read the cursor once, and append its blocks and errors to `_pending`."""
        if self._cancellation_token.is_stopped:
            raise IterationCancelled
        try:
            result = self._read_cursor(max(limit, self._read_ahead_count))
        except Exception as error:
            if self._cancellation_token.is_stopped or _is_thread_stopped():
                raise IterationCancelled from None
            self._pending.append(error)
            return
        if isinstance(result, tuple):
            self._pending.extend(
                part for part in result if isinstance(part, Exception) or len(part)
            )
        elif len(result):
            self._pending.append(result)
        else:
            self._is_exhausted = True
            self.cursor.close()
            if self.leases.registry.is_used and not self._cancellation_token.is_stopped:
                self.leases.registry.restore_abandoned()

    def state_dict(self) -> dict[str, Any]:
        pending = list(self._pending)
        if self._offset and not isinstance(pending[0], Exception):
            pending[0] = pending[0][self._offset :]
        return {
            "position": self.position,
            "pending": [list(self.rows), *pending] if self.rows else pending,
            "cursor": None if self._is_exhausted else self.cursor.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._consumed_count = state["position"]
        self._pending.extend(state["pending"])
        self._is_exhausted = state["cursor"] is None
        if not self._is_exhausted:
            self.cursor.load_state_dict(state["cursor"])

    def close(self) -> None:
        self.cursor.close()


class LeaseScopedReader(StageReader):
    """The input of a stage that buffers elements, and therefore forwards their leases itself."""

    allows_blocks: ClassVar[bool] = False
    """Whether the leases of several queue elements may arrive with one block."""

    def __init__(self, stage: Stage, context: Context) -> None:
        super().__init__(stage, context.with_lease_scope(self.allows_blocks))

    def close(self) -> None:
        super().close()
        self.leases.close()


class TransformCursor(Cursor):
    """Base class of the cursors of stages with one input."""

    state_attributes: ClassVar[tuple[str, ...]] = ("input",)
    reader_type: type[StageReader] = StageReader

    def __init__(self, stage: Transform, context: Context) -> None:
        self.input = self.reader_type(stage.input, context)


class OwningCursor(Cursor):
    """A cursor that owns a file or connection, which must not be released during a read.

    Any thread may call `close`, which does not wait. If a read is in progress, the reading thread
    releases the resources when the read ends.
    """

    def __init__(self) -> None:
        self._read_lock = threading.Lock()
        self.is_closed = False

    def read_locked(self, limit: int) -> ReadResult:
        """Implement `read`. The caller holds the lock, and the cursor is not closed."""
        raise NotImplementedError

    def release(self) -> None:
        """Release the resources. This method may be called more than once."""
        raise NotImplementedError

    def read(self, limit: int) -> ReadResult:
        try:
            with self._read_lock:
                if self.is_closed:
                    raise IterationCancelled
                return self.read_locked(limit)
        finally:
            if self.is_closed:
                self.close()

    def close(self) -> None:
        self.is_closed = True
        super().close()
        if self._read_lock.acquire(blocking=False):
            try:
                self.release()
            finally:
                self._read_lock.release()
