"""The handle of a `SampleStore`, which packs ragged rows and holds the leases of its batches."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from tfqueues._kernels.storage.layout import Layout
from tfqueues._kernels.waiting.primitives import run_blocking
from tfqueues._kernels.waiting.sleeper import get_time
from tfqueues._specs.padding import make_padding
from tfqueues._specs.tensors import get_tensor_converter
from tfqueues._utils.arguments import as_count
from tfqueues.errors import DeadlineExceededError, UnavailableError
from tfqueues.remote._client.call_runner import CallRunner
from tfqueues.remote._client.connection import Endpoint
from tfqueues.remote._client.handle import Handle
from tfqueues.remote._client.waiters import THREAD_WAITER, ReplyWaiter
from tfqueues.remote._kernels.multiplexer import RemoteCall
from tfqueues.remote._protocol import AFTER_ATTEMPT, SPLICED, ResourceMetadata
from tfqueues.resources.samples._batch import Admission, SampleBatch, TakenRows
from tfqueues.resources.samples._kernels.columns import (
    convert_columns,
    count_column_bytes,
    pack_rows,
    widen_chunks,
)
from tfqueues.resources.samples._open_batches import check_open_batches
from tfqueues.resources.samples._schema import TakeRequest

# From this size on, saving the client's copy is worth the additional round trip of a spliced put.
_MIN_SPLICED_PUT_BYTES = 4 << 20


class PutArguments(NamedTuple):
    values: Any
    group: Any = None
    version: Any = None
    timeout: float | None = None


class UpdateArguments(NamedTuple):
    keys: Any
    values: Any
    version: Any = None


class TakeArguments(NamedTuple):
    task: str
    max_size: int | None = None
    min_size: int = 1
    max_tokens: int | None = None
    engine: str = "numpy"
    timeout: float | None = None


def _parse_admission(count: int, timeout: float | None = None) -> tuple[int, float | None]:
    return as_count(count, "count", 1), timeout


class RemoteLease:
    """A lease in the owner process, which also ends with the connection that acquired it."""

    _lease_id: int | None = None

    def __init__(self, handle: Handle, call: RemoteCall, lease_id: int | None) -> None:
        self._handle, self._multiplexer, self._lease_id = handle, call.multiplexer, lease_id

    async def end_with(self, waiter: ReplyWaiter, is_finished: bool) -> bool:
        handle, args, was_held = self._handle, (self._lease_id, is_finished), False
        if is_finished:
            was_held = await handle._run_method(waiter, "_end_lease", args, {})
        else:
            # An unresponsive owner must not delay the exception of a `with` block.
            spec = handle._get_method_spec("_end_lease")
            runner = CallRunner(waiter, handle._metadata.display_name, spec, get_time(), 0)
            with (
                suppress(UnavailableError, DeadlineExceededError),
                handle._make_call("_end_lease", args, {}, 0, waiter.loop) as call,
            ):
                was_held = await runner.complete(call, handle._endpoint)
        self._lease_id = None
        return was_held

    def end(self, is_finished: bool) -> bool:
        return run_blocking(self.end_with(THREAD_WAITER, is_finished))

    async def end_async(self, is_finished: bool) -> bool:
        # The import is deferred, because it loads anyio.
        from tfqueues.remote._client.task_waiter import TaskWaiter

        return await self.end_with(TaskWaiter(), is_finished)

    def __del__(self) -> None:
        # In a forked process, the stream is closed.
        if self._lease_id is not None and self._multiplexer.stream.close_reason is None:
            request: Any = self._handle._token, "_end_lease", (self._lease_id, False), {}
            with RemoteCall(self._multiplexer, request, 0, False, None) as call:
                call.cancel(AFTER_ATTEMPT)


class SampleStoreHandle(Handle):
    """Translates the methods that carry rows or leases into calls of the private ones."""

    def __init__(self, endpoint: Endpoint, metadata: ResourceMetadata) -> None:
        super().__init__(endpoint, metadata)
        assert metadata.sample_schema is not None
        self._schema = schema = metadata.sample_schema
        layout = Layout(schema.spec, make_padding(schema.spec), object())
        self._columns = dict(zip(schema.components, layout.columns, strict=True))

    def _call_method(self, method_name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return run_blocking(self._run_method(THREAD_WAITER, method_name, args, kwargs))

    async def _run_method(
        self, waiter: ReplyWaiter, method_name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if method_name == "put_samples":
            return await self._put_rows(waiter, PutArguments(*args, **kwargs))
        if method_name == "update_samples":
            return await self._update_rows(waiter, UpdateArguments(*args, **kwargs))
        if method_name == "take_samples":
            return await self._take_batch(waiter, TakeArguments(*args, **kwargs))
        if method_name == "admit_samples":
            count, timeout = _parse_admission(*args, **kwargs)
            return await self._admit_rows(waiter, count, timeout)
        return await self._forward_call(waiter, method_name, args, kwargs)

    async def _forward_call(
        self, waiter: ReplyWaiter, method_name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        with self._make_call(method_name, args, kwargs, 0, waiter.loop) as call:
            return await self._complete(waiter, call, method_name, args, kwargs)

    async def _acquire_lease(
        self, waiter: ReplyWaiter, method_name: str, args: tuple[Any, ...]
    ) -> tuple[Any, RemoteLease]:
        """Call a method that has `returns_lease`. Until it returns, an error ends the lease."""
        with self._make_call(method_name, args, {}, 0, waiter.loop) as call:
            value, lease_id = await self._complete(waiter, call, method_name, args, {})
            return value, RemoteLease(self, call, lease_id)

    def _convert_columns(self, values: Any) -> tuple[int, dict[str, Any]]:
        return convert_columns(self._metadata.display_name, self._columns, values)

    def _pack_columns(self, columns: dict[str, Any]) -> dict[str, Any]:
        return {name: pack_rows(self._columns[name], rows) for name, rows in columns.items()}

    async def _put_rows(self, waiter: ReplyWaiter, arguments: PutArguments) -> Any:
        columns = self._convert_columns(arguments.values)[1]
        flags = SPLICED if count_column_bytes(columns) >= _MIN_SPLICED_PUT_BYTES else 0
        args = self._pack_columns(columns), *arguments[1:]
        with self._make_call("_put_blocks", args, {}, flags, waiter.loop) as call:
            return await self._complete(waiter, call, "_put_blocks", args, {})

    async def _update_rows(self, waiter: ReplyWaiter, arguments: UpdateArguments) -> None:
        blocks = self._pack_columns(self._convert_columns(arguments.values)[1])
        args = arguments.keys, blocks, arguments.version
        await self._forward_call(waiter, "_update_blocks", args, {})

    async def _take_batch(self, waiter: ReplyWaiter, arguments: TakeArguments) -> SampleBatch:
        task_name, max_size, min_size, max_tokens, engine, timeout = arguments
        task = self._schema.get_task(task_name)
        request = self._schema.make_take_request(task, max_size, min_size, max_tokens)
        get_tensor_converter(engine)
        task_id = self._token, task_name
        if check_open_batches(self._metadata.display_name, task_id):
            request = request._replace(holds_batch=True)
        rows, leases = await self._take_rows(waiter, request, timeout)
        return SampleBatch(self._schema, task, engine, rows, leases, task_id)

    async def _take_rows(
        self, waiter: ReplyWaiter, request: TakeRequest, timeout: float | None
    ) -> tuple[TakenRows, Sequence[RemoteLease]]:
        rows, lease = await self._acquire_lease(waiter, "_lease_rows", (tuple(request), timeout))
        rows = TakenRows(*rows)
        for name, block in rows.blocks.items():
            widen_chunks(self._columns[name], block)
        return rows, [lease]

    async def _admit_rows(
        self, waiter: ReplyWaiter, count: int, timeout: float | None
    ) -> Admission:
        return Admission(
            *await self._acquire_lease(waiter, "_lease_admission", (count, None, timeout))
        )
