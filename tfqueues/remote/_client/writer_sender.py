"""The thread that sends a writer's elements. It outlives a dropped writer until all are sent."""

import atexit
import functools
import gc
import os
import sys
import threading
import warnings
import weakref
from contextlib import suppress
from functools import partial
from typing import Any

from tfqueues._concurrency.threads import SHORT_GRACE_SECONDS, WorkerThread
from tfqueues._kernels.waiting.sleeper import SIGNAL_CHECK_SECONDS, get_time
from tfqueues._specs.conversion import Array
from tfqueues._transport.pickling import Encoder, find_picklable_prefix
from tfqueues._utils.exit_hooks import register_finalizer
from tfqueues._utils.forks import ForkGuard
from tfqueues.errors import DeadlineExceededError, OpError
from tfqueues.remote._client.call_runner import make_lost_error
from tfqueues.remote._client.connection import Endpoint
from tfqueues.remote._kernels.arena import Arena
from tfqueues.remote._kernels.frames import allocate_send_buffer
from tfqueues.remote._kernels.multiplexer import RemoteCall
from tfqueues.remote._kernels.write_buffer import WriteBuffer, WriterCore
from tfqueues.remote._protocol import (
    CANCELLED,
    ENQUEUE_PACKED,
    ERROR,
    LOST,
    PENDING,
    UNATTENDED,
    ZERO_COPY,
    QueueMetadata,
)
from tfqueues.remote._server.registry import get_resource
from tfqueues.resources.queues._kernels.packing import Packer

# A buffer is full when it reaches either limit.
_MAX_BUFFER_ELEMENTS = 4096
_MAX_BUFFER_BYTES = 8 << 20
# While a send takes less than the GIL's switch interval, buffers are small enough to stay in the
# processor's cache. A busy thread or a long round trip delays each send, whatever its size.
_MAX_LOCAL_BUFFER_BYTES = 2 << 20
_MAX_REMOTE_BUFFER_BYTES = 4 << 20
_SLOW_SEND_SECONDS = 0.004
# A large buffer can be slow by itself, so a small one is timed again after this many large ones.
_LARGE_BUFFER_COUNT = 32
# The first send of each of the two buffers is slow because of page faults.
_UNTIMED_SEND_COUNT = 2

# The senders that have not been stopped, including those whose writers were dropped.
_open_senders: set["WriterSender"] = set()
os.register_at_fork(after_in_child=_open_senders.clear)


class WriterSender:
    """Owns the buffer and the thread of one `Writer`."""

    def __init__(self, endpoint: Endpoint, token: str, metadata: QueueMetadata) -> None:
        self._endpoint, self._token = endpoint, token
        self._is_queue_local = _find_local_queue(token) is not None
        self._flags = UNATTENDED if metadata.spec.holds_objects else UNATTENDED | ZERO_COPY
        self._call: RemoteCall | None = None
        arena = endpoint.get_connection().stream.parser.arena
        allocate = partial(_allocate_buffer, arena)
        self._max_bytes = _MAX_REMOTE_BUFFER_BYTES if arena is None else _MAX_LOCAL_BUFFER_BYTES
        first_packer, second_packer = (
            Packer(metadata.spec, metadata.memory_limit, allocate) for _ in range(2)
        )
        if arena is None and metadata.spec.fixed_bytes:
            # Unwritten pages cost nothing, whereas growing would copy the rows to fresh pages.
            row_count = min(
                _MAX_BUFFER_BYTES // metadata.spec.fixed_bytes + 1, _MAX_BUFFER_ELEMENTS
            )
            first_packer.reserve(row_count)
            second_packer.reserve(row_count)
        display_name = f"The writer to {metadata.spec.display_name}"
        self.write_buffer = WriteBuffer(
            display_name, first_packer, second_packer, _MAX_BUFFER_ELEMENTS, self._max_bytes
        )
        self.fork_guard = ForkGuard(display_name)
        self.is_in_block = False
        self._is_dropped = False
        self._failure: Exception | None = None
        self._thread = WorkerThread(self._send_buffers, self.stop, "writer")
        self._thread.start()
        _open_senders.add(self)
        _register_exit_hook(os.getpid(), type(endpoint).__name__)

    def stop(self) -> None:
        """Stop sending, and discard the elements that have not been sent."""
        if not self.fork_guard.is_inherited:
            _open_senders.discard(self)
            self.write_buffer.close(None)
            if (call := self._call) is not None:
                call.cancel(0)

    def flush_on_drop(self) -> None:
        """Wait for the accepted elements, unless the wait could block the queue's consumer.

        The thread then sends the remaining elements in the background.
        """
        if self not in _open_senders:
            return
        self._is_dropped = True
        # The garbage collector can run this finalizer on any thread, including the sender's.
        if threading.current_thread() is not self._thread:
            may_block_consumer = not self._is_flushed() and (
                _is_in_event_loop() or _is_collecting_garbage()
            )
            self._try_flush(SHORT_GRACE_SECONDS if may_block_consumer else None)
        if self._is_flushed() or self.write_buffer.closed:
            self._stop_and_warn()

    def flush_on_exit(self, has_failed: bool) -> None:
        # A block that is still open belongs to a daemon thread, which must not delay the exit.
        self._try_flush(SHORT_GRACE_SECONDS if has_failed or self.is_in_block else None)
        self._stop_and_warn()

    def _is_flushed(self) -> bool:
        return self.write_buffer.acknowledged == self.write_buffer.accepted

    def _try_flush(self, timeout: float | None) -> None:
        """Return early on a timeout, a failure, or a queue of this process that is not consumed."""
        if self.write_buffer.has_raised:  # The caller has received the error, so do not warn.
            self.stop()
            return
        flush = WriterCore(self.write_buffer).flush
        local_queue = _find_local_queue(self._token)
        if self._is_queue_local and local_queue is None:
            timeout = SHORT_GRACE_SECONDS  # The queue has been freed, so it may have no consumer.
        with suppress(Exception):  # The caller detects a failure by comparing the counts.
            if timeout is not None or local_queue is None:
                flush(timeout)
                return
            previous_count = None
            while (dequeued_count := local_queue.statistics().dequeued) != previous_count:
                previous_count = dequeued_count
                with suppress(DeadlineExceededError):
                    flush(SHORT_GRACE_SECONDS)
                    return

    def _stop_and_warn(self) -> None:
        """Stop, and warn about lost elements, because no caller can receive an exception."""
        was_open = self in _open_senders
        self.stop()
        if was_open and not self._is_flushed():
            write_buffer = self.write_buffer
            warnings.warn(
                f"{write_buffer.display_name} ended with {write_buffer.acknowledged} of "
                f"{write_buffer.accepted} elements acknowledged: "
                f"{self._failure or 'the queue had no free capacity.'}",
                RuntimeWarning,
                stacklevel=1,
            )

    def _send_buffers(self) -> None:
        send_count = remaining_large_count = 0
        try:
            while not (self._is_dropped and self._is_flushed()) and (
                packer := self.write_buffer.take_packer()
            ):
                started_at, is_large = get_time(), packer.nbytes >= _MAX_BUFFER_BYTES
                self._send_buffer(packer)
                is_slow = get_time() - started_at > _SLOW_SEND_SECONDS
                send_count += 1
                if not is_slow or send_count <= _UNTIMED_SEND_COUNT:
                    remaining_large_count = 0
                elif is_large:
                    remaining_large_count -= 1
                else:
                    remaining_large_count = _LARGE_BUFFER_COUNT
                max_bytes = _MAX_BUFFER_BYTES if remaining_large_count > 0 else self._max_bytes
                self.write_buffer.max_bytes = max_bytes
        except Exception as error:
            self._failure = error
            self.write_buffer.close(error)
        if self._is_dropped:
            self._stop_and_warn()

    def _send_buffer(self, packer: Packer) -> None:
        """Send the elements of `packer`, or those before the first that cannot be pickled."""

        def make_call(element_count: int) -> RemoteCall:
            elements = packer.get_elements(element_count)
            request: Any = self._token, ENQUEUE_PACKED, (elements.count, elements.columns), {}
            return RemoteCall(connection, request, self._flags, False, None)

        def encode_prefix(element_count: int) -> Any:
            return Encoder().encode(packer.get_elements(element_count))

        connection = self._endpoint.get_connection()
        sent_count, failure = packer.count, None
        try:
            call = make_call(sent_count)
        except (OpError, MemoryError):
            raise
        except Exception:
            sent_count, failure = find_picklable_prefix(sent_count, encode_prefix)
            call = make_call(sent_count)
        with call:
            call.send()
            self._call = call
            while call.state == PENDING and not self.write_buffer.closed:
                call.wait(SIGNAL_CHECK_SECONDS)
            if call.state in (PENDING, CANCELLED):
                return
            if call.state == LOST:
                raise make_lost_error(call, self.write_buffer.display_name)
            if call.state == ERROR:
                failure = call.decode_reply().rebuild()
                sent_count = getattr(failure, "enqueued", 0)
        packer.clear()
        self.write_buffer.acknowledge(sent_count)
        if failure is not None:
            raise failure


def _allocate_buffer(arena: Arena | None, nbytes: int) -> Array:
    """Return memory that is sent without a copy."""
    buffer = arena and arena.allocate(nbytes)
    return allocate_send_buffer(nbytes) if buffer is None else buffer


def _find_local_queue(token: str) -> Any:
    """Return the queue if this process is its owner, and not a fork of its owner."""
    with suppress(OpError):
        queue = get_resource(token)
        queue._store.check_owner_process()
        return queue
    return None


def _is_in_event_loop() -> bool:
    """Return whether this thread runs an event loop, without importing asyncio or trio."""
    asyncio_events, trio = sys.modules.get("asyncio.events"), sys.modules.get("trio")
    is_in_asyncio = getattr(asyncio_events, "_get_running_loop", lambda: None)() is not None
    return is_in_asyncio or bool(trio and trio.lowlevel.in_trio_task())


class _ReferenceCycle:
    def __init__(self) -> None:
        self.cycle = self


def _is_collecting_garbage() -> bool:
    """Return whether a garbage collection is in progress, during which `gc.collect` is a no-op."""
    reference = weakref.ref(_ReferenceCycle())
    gc.collect(0)
    return reference() is not None


@functools.cache
def _register_exit_hook(process_id: int, transport_name: str) -> None:
    """Register once per process and transport, to run before the hooks of Ray and the threads."""
    atexit.register(register_finalizer(_open_senders, _flush_open_senders))


def _flush_open_senders(has_failed: bool) -> None:
    for sender in list(_open_senders):
        sender.flush_on_exit(has_failed)
