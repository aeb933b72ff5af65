"""Containers: groups of resources that share a namespace and are reset together.

A container refers to its resources weakly, so a name is in use only while its resource is alive.
"""

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar
from weakref import WeakKeyDictionary, WeakValueDictionary

from tfqueues.errors import InvalidArgumentError


class Resettable(Protocol):
    def reset(self) -> None:
        """Close immediately, and wake every waiter."""


Store = TypeVar("Store", bound=Resettable)
Declaration = Mapping[str, object]

_current_container: ContextVar[str] = ContextVar("tfqueues.container", default="")
_lock = threading.RLock()
# Held across a fork, so that the child does not inherit it from a thread that no longer exists.
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)
_stores_by_name: WeakValueDictionary[tuple[str, str], Any] = WeakValueDictionary()
_members: WeakKeyDictionary[Any, tuple[str, Declaration]] = WeakKeyDictionary()


@contextmanager
def container(name: str) -> Iterator[None]:
    """Place the resources that this thread or task creates in a `with` block in a container.

    Each container has its own namespace for `shared_name`.

    Args:
        name: The name of the container. The default container is named "".

    Yields:
        None.

    Raises:
        TypeError: `name` is not a string.
    """
    token = _current_container.set(_check_name(name))
    try:
        yield
    finally:
        _current_container.reset(token)


def reset_container(name: str = "") -> None:
    """Close the resources of a container, which wakes their waiters, and free their shared names.

    Args:
        name: The name of the container. The default container, "", holds only the resources that
            have a `shared_name`.

    Raises:
        TypeError: `name` is not a string.
    """
    _check_name(name)
    with _lock:
        stores = [
            store for store, (container_name, _) in list(_members.items()) if container_name == name
        ]
        for store in stores:
            del _members[store]
        for key in [key for key in _stores_by_name if key[0] == name]:
            _stores_by_name.pop(key, None)
    for store in stores:
        store.reset()


def get_or_create_store(
    shared_name: str | None, declare: Callable[[], Declaration], create_store: Callable[[], Store]
) -> Store:
    """Return the store named `shared_name` in the current container, or `create_store()`.

    Raises `InvalidArgumentError` if the existing store was declared differently from `declare()`.
    """
    container_name = _current_container.get()
    if not (shared_name or container_name):
        return create_store()
    declaration = declare() if shared_name else {}
    with _lock:
        store: Store | None = (
            _stores_by_name.get((container_name, shared_name)) if shared_name else None
        )
        if store is None:
            store = create_store()
            _members[store] = container_name, declaration
            if shared_name:
                _stores_by_name[container_name, shared_name] = store
        _, existing_declaration = _members[store]
    for setting, value in existing_declaration.items():
        if declaration.get(setting) != value:
            raise InvalidArgumentError(
                f"The shared_name {shared_name!r} is in use with {setting} {value}, "
                f"got {declaration.get(setting)}."
            )
    return store


def is_in_container(store: object) -> bool:
    """Return whether `store` has a `shared_name`, or was created in a `container` block."""
    return store in _members


def _check_name(name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"A container's name must be a string, got {name!r}.")
    return name
