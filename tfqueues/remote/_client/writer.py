"""`Writer`: pipelined enqueues, which fill one buffer while the previous one is being sent."""

import weakref
from contextlib import nullcontext, suppress
from typing import Self

from tfqueues._concurrency.threads import SHORT_GRACE_SECONDS
from tfqueues._utils.context_managers import ExitMixin
from tfqueues.errors import OpError
from tfqueues.remote._client.connection import Endpoint
from tfqueues.remote._client.writer_sender import WriterSender
from tfqueues.remote._kernels.write_buffer import WriteBuffer, WriterCore
from tfqueues.remote._protocol import QueueMetadata


class Writer(WriterCore, ExitMixin):
    """Enqueues into a remote queue without waiting for each acknowledgement.

    `QueueHandle.writer` creates it. Its elements reach the queue in order, within milliseconds if
    the queue has free capacity. It flushes at the end of its `with` block, when it is garbage
    collected, and when the process exits. After an exception in the block, the flush has a short
    timeout.

    After a failure, every call raises that exception. Its `enqueued` attribute is the number of
    elements that the owner process has acknowledged.
    """

    def __init__(self, write_buffer: WriteBuffer, sender: WriterSender) -> None:
        self._sender = sender
        weakref.finalize(self, sender.flush_on_drop).atexit = False

    def __enter__(self) -> Self:
        self._sender.fork_guard.check_process()
        self._sender.is_in_block = True
        return self

    def _exit(self, error: BaseException | None) -> None:
        if self._sender.fork_guard.is_inherited:
            return
        has_failed = error is not None and not (isinstance(error, SystemExit) and not error.code)
        try:
            with suppress(OpError) if has_failed else nullcontext():
                self.flush(SHORT_GRACE_SECONDS if has_failed else None)
        finally:
            self._stop_sender(error)

    def _stop_sender(self, error: BaseException | None) -> None:
        """Stop sending, and add a note to `error` if elements remain unacknowledged."""
        self._sender.stop()
        accepted_count, acknowledged_count = self._store.accepted, self._store.acknowledged
        if error is not None and acknowledged_count < accepted_count:
            with suppress(Exception):  # `add_note` fails on a frozen exception.
                error.add_note(
                    f"{self._store.display_name} had {acknowledged_count} of {accepted_count} "
                    "elements acknowledged"
                )


def make_writer(endpoint: Endpoint, token: str, metadata: QueueMetadata) -> Writer:
    sender = WriterSender(endpoint, token, metadata)
    return Writer(sender.write_buffer, sender)
