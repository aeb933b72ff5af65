"""The reservation of one element's capacity in a remote queue."""

from typing import Any

from tfqueues._kernels.waiting.primitives import run_blocking
from tfqueues._specs.conversion import Array
from tfqueues._utils.context_managers import ExitMixin
from tfqueues.errors import FailedPreconditionError
from tfqueues.remote._client.queue_client import QueueClient
from tfqueues.remote._client.waiters import THREAD_WAITER, ReplyWaiter
from tfqueues.remote._kernels.multiplexer import CallGroup, RemoteCall
from tfqueues.remote._protocol import PUBLISH
from tfqueues.resources import Slot


class RemoteReservation(ExitMixin):
    """Context manager whose call holds capacity in the owner process.

    The slot is in this process, and is sent at the end of the block.
    """

    _call: RemoteCall | None = None

    def __init__(self, client: QueueClient, timeout: float | None, shapes: Any) -> None:
        self._client, self._timeout, self._shapes = client, timeout, shapes
        self._is_entered = False
        self._arrays: list[Array] = []

    async def reserve_slot(self, waiter: ReplyWaiter) -> Slot:
        """Wait for capacity, and return a blank slot."""
        if self._is_entered:
            raise FailedPreconditionError("A reservation is entered once; call reserve() again.")
        self._is_entered, layout = True, self._client._layout
        with CallGroup() as calls:
            self._client, call = await self._client._reserve(
                waiter, calls, self._timeout, self._shapes
            )
            self._arrays = [
                column.component.make_default_array(shape)
                for column, shape in zip(layout.columns, call.decode_reply(), strict=True)
            ]
            self._call = call
            calls.detach(call)
        return Slot(layout.tree, layout.columns, self._arrays)

    async def publish_slot(self, waiter: ReplyWaiter, error: BaseException | None) -> None:
        """Invalidate the slot, and enqueue its element, or release the capacity after `error`."""
        call, client, arrays = self._call, self._client, tuple(self._arrays)
        assert call is not None
        self._arrays.clear()
        try:
            if error is None:
                await client._run_method(waiter, PUBLISH, (call.call_id, *arrays), {})
                call.close(True)
        finally:
            call.close(False)
        if error is not None and not isinstance(error, GeneratorExit):
            await client._make_runner(waiter, PUBLISH, (), {}).synchronize(client._endpoint)

    def __enter__(self) -> Slot:
        return run_blocking(self.reserve_slot(THREAD_WAITER))

    def _exit(self, error: BaseException | None) -> None:
        run_blocking(self.publish_slot(THREAD_WAITER, error))

    def __del__(self) -> None:
        if self._call is not None:  # Ctrl-C can skip `__exit__`.
            self._call.close(False)
