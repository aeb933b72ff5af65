"""Base classes of the public resources: saving and loading, closing, and the `with` statement."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Self

from tfqueues._concurrency.cuda_events import CudaEventRegistry
from tfqueues._kernels.storage.cuda_tensors import set_event_registry
from tfqueues._specs.methods import MethodSpec, MethodTable
from tfqueues._specs.state_dict import State, make_state, read_state_contents
from tfqueues._utils.context_managers import ExitMixin
from tfqueues.errors import FailedPreconditionError, OutOfRangeError

set_event_registry(CudaEventRegistry())


def raise_pickling_error(display_name: str) -> NoReturn:
    raise TypeError(
        f"{display_name} cannot be pickled or copied, because it belongs to one process. "
        "Pass tfqueues.share(resource) to other processes."
    )


class _Resource(ExitMixin):
    _kind: ClassVar[str]
    _method_specs: ClassVar[MethodTable] = {
        "close": MethodSpec(is_cleanup=True),
        "fail": MethodSpec(is_cleanup=True, accepts_exceptions=True),
        "__exit__": MethodSpec(is_cleanup=True, accepts_exceptions=True),
    }

    if TYPE_CHECKING:

        @property
        def _store(self) -> Any: ...

    def is_closed(self) -> bool:
        """Return whether the resource has been closed or has failed."""
        return bool(self._store.check_owner_process().closed)

    def state_dict(self) -> State:
        """Return a consistent snapshot of the contents.

        Returns:
            A dict for `load_state_dict` or `tfqueues.save`. It does not record whether the resource
            is closed.
        """
        self._store.check_owner_process()
        return make_state(self._kind, self._get_declaration(), self._save())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the contents with those of a saved state. If the call raises, nothing changed.

        Args:
            state: The result of `state_dict` on a resource with the same declaration.

        Raises:
            InvalidArgumentError: `state` is corrupt, or has a different declaration.
            UnimplementedError: `state` has a newer format version.
            FailedPreconditionError: The resource is closed.
        """
        display_name = self._store.display_name
        if self.is_closed():
            raise FailedPreconditionError(
                f"{display_name} is closed. Load the state into a new resource."
            )
        is_loaded = False
        try:
            with read_state_contents(
                state, self._kind, self._get_declaration(), display_name
            ) as contents:
                self._load(contents)
                is_loaded = True
        except MemoryError:  # Leaving the `with` block allocates, after the state has changed.
            if not is_loaded:
                raise

    def _get_declaration(self) -> State:
        """Return the settings that a state must match."""
        raise NotImplementedError

    def _save(self) -> Any:
        return self._store.save()

    def _load(self, contents: Any) -> None:
        self._store.load(contents)

    def __enter__(self) -> Self:
        self._store.check_owner_process()
        return self

    def __reduce__(self) -> NoReturn:
        raise_pickling_error(self._store.display_name)


class Closable(_Resource):
    """A resource that is closed by `close`, or at the end of a `with` block."""

    def close(self) -> None:
        """Close immediately, and wake every blocked call. Closing again has no effect."""
        self._store.check_owner_process().close_immediately(None)

    def _exit(self, error: BaseException | None) -> None:
        if error is None:
            self._store.check_owner_process()
        self._store.close_immediately(None)


class Failable(_Resource):
    """A resource whose consumers can distinguish a failure from the end of the data."""

    def fail(self, error: BaseException) -> None:
        """Close immediately because of a failure.

        Consumers receive the stored data, and then `ProducerError`. Blocked producers raise
        `CancelledError`.

        Args:
            error: The exception that becomes the `__cause__` of those errors.

        Raises:
            TypeError: `error` is not an exception.
        """
        if not isinstance(error, BaseException):
            raise TypeError(f"fail(): error must be an exception, got {error!r}.")
        self._store.check_owner_process().close_immediately(error)

    def _exit(self, error: BaseException | None) -> None:
        """Close immediately. If the block raised, fail, so that truncated data looks incomplete."""
        if error is None:
            self._store.check_owner_process()
        is_normal = self._has_ended() or isinstance(error, GeneratorExit | OutOfRangeError)
        self._store.close_immediately(None if is_normal else error)

    def _has_ended(self) -> bool:
        return bool(self._store.closed)

    def _describe_state(self) -> str:
        if not self.is_closed():
            return "open"
        return "closed" if self._store.failure is None else "failed"
