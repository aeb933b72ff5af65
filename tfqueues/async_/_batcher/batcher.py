"""`Batcher`: callers submit single requests, and a function computes them in batches."""

import inspect
import math
import threading
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, NoReturn, Self, TypeVar

from tfqueues._kernels.waiting.resource import NonBlockingTimeout
from tfqueues._specs.collation import make_batch_limits
from tfqueues._specs.methods import MethodSpec, MethodTable
from tfqueues._specs.statistics import get_wait_statistics, register_observable
from tfqueues._utils.arguments import as_count, as_seconds
from tfqueues._utils.callables import get_unbound_parameters, has_function_kind, is_async
from tfqueues._utils.context_managers import AsyncExitMixin, ExitMixin
from tfqueues._utils.forks import ForkGuard
from tfqueues.async_._batcher.arguments import (
    as_item_list,
    as_worker_count,
    check_choice,
    make_batch_options,
    make_format_table,
)
from tfqueues.async_._batcher.batch_codec import BatchCodec
from tfqueues.async_._batcher.dispatcher import BatchDispatcher
from tfqueues.async_._batcher.latency_model import LatencyModel
from tfqueues.async_._batcher.output_splitting import BatchFunction
from tfqueues.async_._batcher.remote_call import BatcherCall, submit_and_wait
from tfqueues.async_._batcher.session_function import SessionFunction
from tfqueues.async_._batcher.statistics import BatcherStatistics
from tfqueues.async_._batcher.stream_dispatcher import StreamDispatcher
from tfqueues.async_._batcher.streams import (
    LocalStream,
    ResponseStream,
    StreamLease,
    StreamRead,
    StreamRequest,
)
from tfqueues.async_._batcher.workers import BatcherWorkers
from tfqueues.async_._kernels.request_future import (
    BatcherCore,
    inherit_call_slot,
    try_submit_request,
)
from tfqueues.async_._kernels.requests import Request, RequestList
from tfqueues.async_._kernels.task_state import get_task_state
from tfqueues.async_._session import AsyncSession
from tfqueues.errors import FailedPreconditionError, InvalidArgumentError
from tfqueues.resources._base import raise_pickling_error
from tfqueues.resources.batching._kernels.backlog import Backlog
from tfqueues.resources.batching._options import FormatFactory, PadOption
from tfqueues.sessions import Session

if TYPE_CHECKING:  # `typing.TypeVar` accepts a default only from Python 3.13.
    import typing_extensions

    ResultT = typing_extensions.TypeVar("ResultT", default=Any)
else:
    ResultT = TypeVar("ResultT")


@inherit_call_slot
class Batcher(BatcherCore, ExitMixin, AsyncExitMixin, Generic[ResultT]):
    """Combines concurrent requests into batches for one function.

    Inside an `async with` or `with` block, `await batcher(x)` adds `x` to a batch and returns its
    row of `fn(batch)`. A batch starts when it has `max_batch_size` requests, or when its oldest
    request has waited `max_wait` seconds. Leaving the block completes the accepted requests, or
    fails them with `CancelledError` if the block raised an exception.

    Requests have the dtypes, shapes and nested structure of `example`, or of `dtypes`, `shapes` and
    `names`. Without those, a request keeps its own, and shares a batch only with requests like it.

    The type parameter is the type of one result. A type checker infers it if `fn` returns a list
    or a NumPy array. Otherwise, annotate the variable: `batcher: Batcher[dict[str, float]]`.

    Args:
        fn: A function, which runs on a thread, a coroutine function or a `Session`. It receives a
            batch, and returns an array or a list with one row for each request, or a tuple, mapping
            or dataclass of those. For `stream`, it is a generator function, synchronous or async,
            that yields one such output for each step. It also receives any of `lengths`,
            `cumulative_lengths`, `key` and, as a generator, `states` and `sent_items` that it has
            parameters for.
        max_batch_size: Maximum number of requests in a batch.
        max_wait: Maximum seconds that a request waits for its batch to fill.
        example: A request from which the dtypes, shapes and structure are inferred.
        dtypes: The dtype of each component. It requires `shapes`, and excludes `example` and `pad`.
        shapes: The shape of each component, with None for a padded dimension.
        names: The name of each component, if requests are dicts.
        key: Function that returns the key of a request. A batch has requests of only one key.
        pad: What may vary in size and is padded: True for axis 0 of every array, a list of axes, a
            list of field names for their axis 0, or a dict from field names to axes.
        padding_values: The fill value for padding, or one for each component. The default is zero.
        pad_to_multiple: Rounds each padded length up to a multiple of this number.
        padding_side: Whether the padding follows ("right") or precedes ("left") the tokens.
        pad_to_bucket: Whether to pad to the upper bound of the bucket, or without `buckets`, to a
            power of two. A request that is longer than the last bucket is rejected.
        concatenate: Whether varying arrays are joined along axis 0 instead of being padded.
        batch_sizes: The row counts that `fn` may receive. Extra rows repeat the last request.
        trim: The keys of the output's fields to truncate to each request's length, or True for all.
        buckets: Increasing length boundaries. A batch has requests of only one length bucket.
        max_tokens: Maximum number of requests in a batch multiplied by their padded length.
        backlog: Maximum number of requests that wait for a batch, or None for no limit.
        when_full: With a full backlog, "wait" blocks the caller, and "reject" raises
            `ResourceExhaustedError`.
        concurrency: Maximum number of concurrent calls of `fn`, or steps of its generators.
        on_error: When `fn` raises, "retry" runs it on parts of the batch, so that only the failing
            requests fail. "fail_batch" raises the exception to every caller in the batch.
        preprocess: Function that converts each request on a thread, before it is validated.
        postprocess: Function that converts each result, or each item of a stream, on a thread.
        processing_workers: Number of threads for `preprocess`, and for `postprocess`.
        latency_target: Seconds in which a request should complete. It limits the size of
            batches, and rejects a request that is predicted to exceed its `timeout`. For a stream,
            it applies to each item, and the prediction is for the first.
        stream_buffer: Number of unread items at which a stream is paused.
        release_state: Function that frees what a dict of `states` holds, such as a cache slot. The
            worker calls it once for each non-empty dict that `fn` will not receive again.
        name: Name for error messages, reports and threads.

    Raises:
        TypeError: If `fn`, `key`, `preprocess`, `postprocess` or `release_state` is not a suitable
            function.
        InvalidArgumentError: If an option is out of range, or conflicts with another option.
    """

    _method_specs: ClassVar[MethodTable] = {
        "call": MethodSpec(server_method="_start_remote_call"),
        "call_many": MethodSpec(server_method="_start_remote_map"),
        "map": MethodSpec(server_method="_start_remote_map"),
        "stream": MethodSpec(server_method="_serve_stream"),
        "__exit__": MethodSpec(is_cleanup=True, accepts_exceptions=True),
    }

    def __init__(
        self,
        fn: BatchFunction[ResultT] | Session | AsyncSession,
        max_batch_size: int,
        max_wait: float = 0.001,
        *,
        example: Any = None,
        dtypes: Any = None,
        shapes: Any = None,
        names: Any = None,
        key: Callable[[Any], Hashable] | None = None,
        pad: PadOption = False,
        padding_values: Any = None,
        pad_to_multiple: int | None = None,
        padding_side: Literal["right", "left"] = "right",
        pad_to_bucket: bool = False,
        concatenate: bool = False,
        batch_sizes: Sequence[int] | None = None,
        trim: bool | Collection[Any] = False,
        buckets: Sequence[int] | None = None,
        max_tokens: int | None = None,
        backlog: int | None = 4096,
        when_full: Literal["wait", "reject"] = "wait",
        concurrency: int = 1,
        on_error: Literal["retry", "fail_batch"] = "retry",
        preprocess: Callable[[Any], Any] | None = None,
        postprocess: Callable[[Any], Any] | None = None,
        processing_workers: int = 1,
        latency_target: float | None = None,
        stream_buffer: int = 64,
        release_state: Callable[[dict[Any, Any]], object] | None = None,
        name: str = "batcher",
    ) -> None:
        display_name = f"Batcher {name!r}"
        self._concurrency = as_worker_count(concurrency, "concurrency")
        self._processing_workers = as_worker_count(processing_workers, "processing_workers")
        self._stream_buffer = as_count(stream_buffer, "stream_buffer", 1)
        function = _as_batch_function(fn, concurrency)
        self._is_streaming = has_function_kind(function, _is_generator_function)
        _check_blocking_functions(
            key=key, preprocess=preprocess, postprocess=postprocess, release_state=release_state
        )
        if release_state is not None and not (
            self._is_streaming and "states" in get_unbound_parameters(function)
        ):
            raise InvalidArgumentError(
                "release_state requires that fn is a generator function with a `states` parameter."
            )
        check_choice(when_full, "when_full", "wait", "reject")
        check_choice(on_error, "on_error", "retry", "fail_batch")
        limits = make_batch_limits(max_batch_size, "max_batch_size", max_tokens, buckets)
        options = make_batch_options(
            limits, batch_sizes, padding_side, pad_to_bucket, pad_to_multiple, concatenate
        )
        implies_pad = (
            limits.needs_lengths or trim or pad_to_bucket or concatenate or options.pads_left
        )
        pad_option = None if pad is False and dtypes is None and implies_pad else pad
        factory = FormatFactory(
            display_name, options, pad_option, padding_values, pad_to_multiple, False
        )
        target = (
            math.inf if latency_target is None else as_seconds(latency_target, "latency_target")
        )
        if not target:
            raise InvalidArgumentError(f"latency_target must be positive, got {latency_target}.")
        self._backlog = Backlog(
            display_name,
            make_format_table(
                display_name, factory, pad is not False, example, dtypes, shapes, names
            ),
            options.size,
            min(as_seconds(max_wait, "max_wait"), target / 4),
            None if backlog is None else as_count(backlog, "backlog", 1),
            when_full == "reject",
            preprocess is not None,
        )
        trim = [trim] if isinstance(trim, str) else trim
        arguments = (
            self._backlog,
            function,
            BatchCodec(function, options, trim or False, on_error == "retry"),
            preprocess,
            postprocess,
            processing_workers,
            LatencyModel(self._backlog, options, target, concurrency) if latency_target else None,
        )
        self._dispatcher = (
            StreamDispatcher(options.size, release_state, *arguments)
            if self._is_streaming
            else BatchDispatcher(*arguments)
        )
        if isinstance(function, SessionFunction):
            concurrency += function.extra_thread_count
        self._workers = BatcherWorkers(self._dispatcher, name, concurrency, processing_workers)
        self._fork_guard = ForkGuard(display_name)
        self._key_fn = key
        self._is_started = False
        self._loop_thread_id: int | None = None
        self._remote_streams: dict[bytes, StreamRead] = {}

    async def __call__(
        self, request: Any, *, key: Hashable = None, priority: int = 0, timeout: float | None = None
    ) -> ResultT:
        """Submit `request`, and wait for its row of the batch's output.

        A request that is cancelled, or times out, before its batch starts is not computed. If
        `fn` raises an exception for this request, or returns one as its row, the call raises it.

        Args:
            request: One element, without a batch dimension.
            key: Only requests with equal keys share a batch. It overrides the `key` function.
            priority: Requests with lower values are batched first.
            timeout: Maximum seconds to wait for the result, or None for no limit.

        Returns:
            The row of `fn`'s output that corresponds to `request`.

        Raises:
            InvalidArgumentError: If the shape of `request`, or the output of `fn`, is invalid.
            DeadlineExceededError: If `timeout` expires.
            ResourceExhaustedError: If a full backlog or `latency_target` rejects the request.
            FailedPreconditionError: If the Batcher's block has not been entered.
            CancelledError: If the Batcher has been shut down.
        """
        if not self._skips_checks:
            key = self._resolve_key(request, key)
        if (response := try_submit_request(self._backlog, request, key, priority, timeout)) is None:
            pending = Request(self._backlog, get_task_state().loop, timeout)
            response = submit_and_wait(pending, request, key, priority, timeout)
        result: ResultT = await response
        return result

    async def map(
        self,
        items: Iterable[Any],
        *,
        key: Hashable = None,
        priority: int = 0,
        timeout: float | None = None,
        return_exceptions: bool = False,
    ) -> list[ResultT]:
        """Submit `items` as one call, and wait for all of their results.

        The items are accepted or rejected together, and may be spread over several batches. If the
        call fails, times out or is cancelled, its remaining items are not computed.

        Args:
            items: The requests.
            key: The key of every item. It overrides the `key` function.
            priority: Requests with lower values are batched first.
            timeout: Maximum seconds to wait for all results, or None for no limit.
            return_exceptions: Whether an exception that `fn`, `preprocess` or `postprocess` raises
                for an item is returned as its result. Otherwise, the first one is raised.

        Returns:
            The result of each item, in the order of `items`.

        Raises:
            TypeError: If `items` is a string or a mapping. The other exceptions are those of a
                single call.
        """
        values, keys = self._list_items_and_keys(items, key)
        request = RequestList(self._backlog, get_task_state().loop, timeout, return_exceptions)
        results: list[ResultT] = await submit_and_wait(request, values, keys, priority, timeout)
        return results

    def call(
        self, request: Any, *, key: Hashable = None, priority: int = 0, timeout: float | None = None
    ) -> ResultT:
        """Submit `request`, and block the calling thread until its result is available.

        Args:
            request: One element, without a batch dimension.
            key: Only requests with equal keys share a batch. It overrides the `key` function.
            priority: Requests with lower values are batched first.
            timeout: Maximum seconds to wait for the result, or None for no limit.

        Returns:
            The row of `fn`'s output that corresponds to `request`.

        Raises:
            InvalidArgumentError: If the shape of `request`, or the output of `fn`, is invalid.
            DeadlineExceededError: If `timeout` expires.
            ResourceExhaustedError: If a full backlog or `latency_target` rejects the request.
            FailedPreconditionError: If the Batcher's block has not been entered, or the calling
                thread runs the event loop that entered it.
            CancelledError: If the Batcher has been shut down.
        """
        self._check_blocking_call("call", "batcher(request)")
        key = self._resolve_key(request, key)
        result: ResultT = Request(self._backlog, None, timeout).submit_and_wait(
            request, key, priority, timeout
        )
        return result

    def call_many(
        self,
        items: Iterable[Any],
        *,
        key: Hashable = None,
        priority: int = 0,
        timeout: float | None = None,
        return_exceptions: bool = False,
    ) -> list[ResultT]:
        """The form of `map` for threads, which blocks until all results are available.

        Args:
            items: The requests.
            key: The key of every item. It overrides the `key` function.
            priority: Requests with lower values are batched first.
            timeout: Maximum seconds to wait for all results, or None for no limit.
            return_exceptions: Whether an item's exception is returned as its result.

        Returns:
            The result of each item, in the order of `items`.

        Raises:
            TypeError: If `items` is a string or a mapping. The others are those of `call`.
        """
        self._check_blocking_call("call_many", "batcher.map(items)")
        values, keys = self._list_items_and_keys(items, key)
        request = RequestList(self._backlog, None, timeout, return_exceptions)
        results: list[ResultT] = request.submit_and_wait(values, keys, priority, timeout)
        return results

    def stream(
        self, request: Any, *, key: Hashable = None, priority: int = 0, timeout: float | None = None
    ) -> ResponseStream[ResultT]:
        """Submit `request` to a generator `fn`, and return an iterator over its row of each step.

        Args:
            request: One element, without a batch dimension.
            key: Only requests with equal keys share a batch. It overrides the `key` function.
            priority: Requests with lower values start first.
            timeout: Maximum seconds until the last item, or None for no limit.

        Returns:
            An iterator for `async for` or `for`, which raises the exceptions of a single call. It
            ends when the request's row is `END_OF_STREAM`, or when `fn` returns. A `fn` that takes
            `states` is called again instead, unless it yielded nothing.

        Raises:
            InvalidArgumentError: If the shape of `request` is invalid.
            ResourceExhaustedError: If the backlog is full and `when_full` is "reject".
            FailedPreconditionError: If `fn` is not a generator function.
        """
        return LocalStream(self._open_stream(request, key, priority, timeout))

    def _open_stream(
        self, value: Any, key: Hashable, priority: int, timeout: float | None
    ) -> StreamRead:
        key = self._resolve_key(value, key, True)
        request = StreamRequest(self._backlog, timeout, self._stream_buffer)
        return StreamRead(request, value, key, priority, timeout)

    def _start_remote_call(
        self, request: Any, timeout: NonBlockingTimeout, *, key: Hashable = None, priority: int = 0
    ) -> BatcherCall:
        """The non-blocking form of `call`, which the server runs for a handle."""
        key, seconds = self._resolve_key(request, key), timeout.timeout
        return BatcherCall(Request(self._backlog, None, seconds), request, key, priority, seconds)

    def _start_remote_map(
        self,
        items: Iterable[Any],
        timeout: NonBlockingTimeout,
        *,
        key: Hashable = None,
        priority: int = 0,
        return_exceptions: bool = False,
    ) -> BatcherCall:
        values, keys = self._list_items_and_keys(items, key)
        request = RequestList(self._backlog, None, timeout.timeout, return_exceptions)
        return BatcherCall(request, values, keys, priority, timeout.timeout)

    def _serve_stream(
        self,
        stream_id: bytes,
        timeout: NonBlockingTimeout,
        *,
        arguments: tuple[Any, Hashable, int] | None = None,
    ) -> BatcherCall | None:
        """With `arguments`, open a handle's stream. Otherwise read it, if it could be opened."""
        streams = self._remote_streams
        if arguments is None:
            return streams.get(stream_id)
        streams[stream_id] = self._open_stream(*arguments, timeout.timeout)
        streams[stream_id].max_count = math.inf
        return StreamLease(lambda error: streams.pop(stream_id).abandon(error))

    @property
    def _store(self) -> Backlog:
        return self._backlog

    def __reduce__(self) -> NoReturn:
        raise_pickling_error(self._backlog.display_name)

    def statistics(self) -> BatcherStatistics:
        """Return a snapshot of the Batcher's counters."""
        self._fork_guard.check_process()
        fn_meter = self._dispatcher.fn_meter
        return BatcherStatistics(
            **self._backlog.get_counts(),
            **get_wait_statistics(self._backlog),
            retried_batches=self._dispatcher.retried_batch_count,
            workers=self._concurrency,
            processing_workers=self._processing_workers,
            preprocess_seconds=self._dispatcher.preprocess_meter.get_total_seconds(),
            postprocess_seconds=self._dispatcher.postprocess_meter.get_total_seconds(),
            fn_seconds=fn_meter.get_total_seconds(),
            fn_latency=fn_meter.get_histogram(),
        )

    def _check_blocking_call(self, method_name: str, alternative: str) -> None:
        self._fork_guard.check_process()
        if threading.get_ident() == self._loop_thread_id:
            raise FailedPreconditionError(
                f"{method_name}() would block the event loop. Use `await {alternative}` instead."
            )

    def _resolve_key(self, request: Any, key: Hashable, is_stream: bool = False) -> Hashable:
        """Return the key of `request`, after checking that the Batcher accepts such a call."""
        display_name = self._backlog.display_name
        if not self._is_started:
            raise FailedPreconditionError(
                f"{display_name} accepts requests only inside its `with` block."
            )
        if is_stream != self._is_streaming:
            raise FailedPreconditionError(
                f"{display_name}: stream() requires fn to be a generator function."
                if is_stream
                else f"{display_name}: fn is a generator function, so requests must use stream()."
            )
        return key if key is not None or self._key_fn is None else self._key_fn(request)

    def _list_items_and_keys(
        self, items: Iterable[Any], key: Hashable
    ) -> tuple[list[Any], list[Hashable]]:
        values = as_item_list(items)
        if self._skips_checks:
            return values, [key] * len(values)
        return values, [self._resolve_key(value, key) for value in values]

    def _start(self) -> None:
        self._fork_guard.check_process()
        if self._is_started:
            raise FailedPreconditionError(f"{self._backlog.display_name} can be entered only once.")
        self._is_started = True
        self._skips_checks = self._key_fn is None and not self._is_streaming
        register_observable(self)
        self._workers.start_threads()

    async def __aenter__(self) -> Self:
        self._start()
        self._loop_thread_id = threading.get_ident()
        await self._workers.start_tasks()
        return self

    async def _aexit(self, error: BaseException | None) -> None:
        if not self._fork_guard.is_inherited:
            self._backlog.close()
            await self._workers.stop(completes_requests=error is None)

    def __enter__(self) -> Self:
        if self._dispatcher.has_async_fn:
            raise FailedPreconditionError(
                "A Batcher whose fn is an `async def` function requires `async with`."
            )
        self._start()
        return self

    def _exit(self, error: BaseException | None) -> None:
        if not self._fork_guard.is_inherited:
            self._backlog.close()
            self._workers.stop_blocking(completes_requests=error is None)


def _is_generator_function(fn: Any) -> bool:
    return inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn)


def _as_batch_function(fn: Any, concurrency: int) -> Callable[..., Any]:
    if isinstance(fn, AsyncSession):
        fn = fn.sync
    if isinstance(fn, Session):
        return SessionFunction(fn, concurrency)
    if not callable(fn):
        raise TypeError(
            "fn must be a function, a generator function, a coroutine function or a Session, "
            f"got {fn!r}."
        )
    batch_function: Callable[..., Any] = fn
    return batch_function


def _check_blocking_functions(**functions: Any) -> None:
    for parameter_name, function in functions.items():
        if function is not None and (not callable(function) or is_async(function)):
            raise TypeError(
                f"{parameter_name} must be a synchronous function of one value, got {function!r}."
            )
