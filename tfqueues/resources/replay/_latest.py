"""`Latest`, which holds the newest of a series of values, such as model weights."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, ClassVar

from tfqueues._specs.methods import ClientSteps, MethodSpec, MethodTable
from tfqueues._specs.state_dict import State
from tfqueues._specs.statistics import ResourceStatistics, get_wait_statistics, register_observable
from tfqueues._specs.tensors import get_tensor_converter
from tfqueues._specs.tree import copy_arrays
from tfqueues.resources._base import Failable
from tfqueues.resources._containers import get_or_create_store
from tfqueues.resources.replay._kernels.latest import LatestStore


@dataclass(frozen=True)
class LatestStatistics(ResourceStatistics):
    """Statistics of a `Latest`."""

    version: int
    """Number of values that have been published."""
    producers_waiting: int
    """Always 0, because `publish` never waits."""
    consumers_waiting: int
    """Number of blocked `get` calls."""


@functools.cache
def _import_sealed_arrays() -> ModuleType:
    from tfqueues._transport import sealed_arrays  # The import works only on Linux.

    return sealed_arrays


def _make_value_converter(engine: str) -> Callable[[Any], Any] | None:
    if engine == "numpy":
        return None
    return functools.partial(copy_arrays, copy_fn=get_tensor_converter(engine))


def _get_through_handle(
    newer_than: int = 0, timeout: float | None = None, *, engine: str = "numpy"
) -> ClientSteps:
    """Implement `Latest.get` in a client process, which maps the value's file if it can."""
    convert, sealed_arrays = _make_value_converter(engine), _import_sealed_arrays()
    # Newer versions replace the file, and `/proc` may deny access, so the last try asks for a copy.
    for namespace_id in (*[sealed_arrays.get_namespace_id()] * 2, None):
        version, value, location = yield "_export", (newer_than, timeout, namespace_id)
        if location is None:
            break
        if (memory := sealed_arrays.try_map_file(location)) is not None:
            if convert is None:
                memory.flags.writeable = False
            value = copy_arrays(value, functools.partial(sealed_arrays.resolve_extent, memory))
            break
    return version, value if convert is None else convert(value)


class Latest(Failable):
    """Holds the newest of a series of values. All methods are thread-safe.

    Every value must have the dtypes, shapes and nested structure of the first.

    Args:
        shared_name: If given, all instances with this name in the current container share one
            state.
        name: Name in error messages and reports.

    Raises:
        InvalidArgumentError: `shared_name` is in use by a resource of another class.
    """

    _kind = "Latest"
    _method_specs: ClassVar[MethodTable] = {
        "get": MethodSpec(client_method=_get_through_handle),
        "_export": MethodSpec(),
    }

    def __init__(self, shared_name: str | None = None, name: str = "latest") -> None:
        if hasattr(self, "_latest_store"):
            raise TypeError("The Latest can be initialized only once.")
        self._name = name
        self._latest_store = get_or_create_store(
            shared_name, lambda: {"class": "Latest"}, lambda: LatestStore(f"Latest {name!r}")
        )
        register_observable(self)

    def _get_declaration(self) -> State:
        return {}

    def _save(self) -> Any:
        return self._store.get(0, None) if self.version else (0, None)

    def _load(self, contents: Any) -> None:
        version, value = contents
        if version:
            self._store.publish(value, version)
        else:
            self._store.clear()

    @property
    def _store(self) -> LatestStore:
        return self._latest_store

    @property
    def name(self) -> str:
        """The name in error messages and reports."""
        return self._name

    @property
    def version(self) -> int:
        """The number of values that have been published."""
        return self._store.check_owner_process().version

    def publish(self, value: Any) -> int:
        """Replace the value with a copy of `value`. The call never waits.

        Args:
            value: An array or a nested structure. Leaves other than arrays, numbers and strings are
                copied with `copy.deepcopy`.

        Returns:
            The version of `value`. The first version is 1.

        Raises:
            InvalidArgumentError: The structure or a shape differs from that of the first value.
            TypeError: A leaf cannot be copied, or cannot be converted to the dtype of the first
                value.
            CancelledError: The resource is closed.
        """
        return self._store.check_owner_process().publish(value)

    def get(
        self, newer_than: int = 0, timeout: float | None = None, *, engine: str = "numpy"
    ) -> tuple[int, Any]:
        """Return the newest value, waiting until its version is greater than `newer_than`.

        Args:
            newer_than: The last version that the caller has seen, or 0.
            timeout: Maximum seconds to wait. None waits indefinitely, and 0 does not wait.
            engine: With `"torch"`, `"jax"` or `"tensorflow"`, each numeric array and scalar is a
                tensor of that engine. Writing to a tensor affects no other reader.

        Returns:
            `(version, value)`. The arrays of `value` are read-only and never change. Other objects
            are deep copies.

        Raises:
            InvalidArgumentError: `engine` is unknown.
            NotFoundError: `engine` is not installed.
            DeadlineExceededError: `timeout` expired.
            OutOfRangeError: The resource is closed and has no newer version.
            ProducerError: The resource has failed and has no newer version.
        """
        convert = None if engine == "numpy" else _make_value_converter(engine)
        return self._store.check_owner_process().get(newer_than, timeout, convert)

    def _export(
        self, newer_than: int, timeout: float | None, namespace_id: str | None
    ) -> tuple[int, Any, Any]:
        """Serve `_get_through_handle`, for a client with the given `get_namespace_id`."""
        sealed_arrays = _import_sealed_arrays()
        can_map = namespace_id is not None and namespace_id == sealed_arrays.get_namespace_id()
        return self._store.export(
            newer_than, timeout, sealed_arrays.SealedArrays if can_map else None
        )

    def close(self) -> None:
        """Reject further values. Closing a closed resource has no effect.

        The last value can still be read. A `get` that would wait raises `OutOfRangeError`.
        """
        self._store.check_owner_process().close_immediately(None)

    def statistics(self) -> LatestStatistics:
        """Return a snapshot of the counters.

        Returns:
            The current version and the number of blocked `get` calls.
        """
        store = self._store
        return LatestStatistics(
            self.version, 0, store.count_blocked_readers(), **get_wait_statistics(store)
        )

    def __repr__(self) -> str:
        return f"<Latest {self.name!r} at version {self.version}, {self._describe_state()}>"
