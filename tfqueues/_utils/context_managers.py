"""Mixins that reduce the exit half of the context manager protocols to one `_exit(error)` hook."""

from types import TracebackType


class ExitMixin:
    """Implements `__exit__` by calling `_exit`. Exceptions are never suppressed."""

    __slots__ = ()

    def _exit(self, error: BaseException | None) -> None:
        """End the `with` block, which raised `error`, or finished normally if `error` is None."""
        raise NotImplementedError

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._exit(error)


class AsyncExitMixin:
    """Implements `__aexit__` by awaiting `_aexit`. Exceptions are never suppressed.

    The hook has its own name so that one class can inherit from both mixins.
    """

    __slots__ = ()

    async def _aexit(self, error: BaseException | None) -> None:
        """End the `async with` block, which raised `error`, or finished normally if it is None."""
        raise NotImplementedError

    async def __aexit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self._aexit(error)
