"""The registry of the resources that this process has shared, keyed by token."""

import os
import secrets
import zlib
from contextlib import suppress
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from tfqueues._kernels.waiting.resource import Resource
from tfqueues._specs.methods import get_method_specs
from tfqueues._utils.forks import ProcessLock
from tfqueues.errors import FailedPreconditionError, UnavailableError
from tfqueues.remote._kernels.queue_calls import get_padding
from tfqueues.remote._protocol import QueueMetadata, ResourceInterface, ResourceMetadata
from tfqueues.remote._server.drained_queues import (
    FreedQueueRecorder,
    check_freed_queue,
    is_drained,
    list_freed_stores,
)
from tfqueues.resources import QueueBase
from tfqueues.resources.batching._kernels.backlog import Backlog
from tfqueues.resources.samples._sample_store import SampleStore

# The references are weak, so a resource is shared only while its owner process retains it.
_resources_by_token: WeakValueDictionary[str, Any] = WeakValueDictionary()
_metadata_by_resource: WeakKeyDictionary[Any, ResourceMetadata] = WeakKeyDictionary()
# For each resource, the resources that its methods returned, keyed by their stores.
_children_by_resource: WeakKeyDictionary[Any, dict[Any, Any]] = WeakKeyDictionary()
# A name keeps its resource alive, since its clients need no handle from this process.
_named_resources: dict[str, tuple[Any, ResourceMetadata]] = {}
_lock = ProcessLock()
os.register_at_fork(after_in_child=_named_resources.clear)


def is_resource(value: object) -> bool:
    return isinstance(getattr(value, "_store", None), Resource)


def register_resource(resource: Any) -> ResourceMetadata:
    """Make `resource` available to clients unless it already is, and return its metadata."""
    if not is_resource(resource):
        raise TypeError(f"Only a tfqueues resource or a Batcher can be shared, got {resource!r}.")
    resource._store.check_owner_process()
    with _lock.current:
        if resource not in _metadata_by_resource:
            metadata = _make_metadata(resource)
            _resources_by_token[metadata.token] = resource
            _metadata_by_resource[resource] = metadata
            if isinstance(resource, QueueBase):
                vars(resource)["_on_free"] = FreedQueueRecorder(metadata.token, resource._store)
        return _metadata_by_resource[resource]


def register_child_resource(parent: Any, child: Any) -> ResourceMetadata:
    """Register a resource that a method of `parent` returned, for the lifetime of `parent`."""
    with _lock.current:
        child = _children_by_resource.setdefault(parent, {}).setdefault(child._store, child)
    return register_resource(child)


def is_local_token(token: str) -> bool:
    """Return whether `token` is that of a resource that this process owns."""
    if (resource := _resources_by_token.get(token)) is not None:
        with suppress(FailedPreconditionError):  # The registry was inherited through a fork.
            return resource._store.check_owner_process() is not None
    return False


def get_resource(token: str, method_name: str = "") -> Any:
    try:
        return _resources_by_token[token]
    except KeyError:
        check_freed_queue(token, method_name)
        raise UnavailableError(
            "The resource is gone: its owner process kept neither the resource "
            "nor the handle that share() returned, or has given its name to a different resource."
        ) from None


def list_drained_tokens() -> list[str]:
    """Return the tokens of the queues that are closed and empty, including recently freed ones."""
    with _lock.current:
        resources = list(_resources_by_token.items())
    stores = [(token, queue._store) for token, queue in resources if isinstance(queue, QueueBase)]
    return [token for token, store in stores + list_freed_stores() if is_drained(store)]


def register_name(resource: Any, name: str) -> ResourceMetadata:
    """Make `name` refer to `resource`, and return metadata whose token is derived from the name.

    The token thus also finds a later owner's resource, if that has the same declaration.
    """
    metadata = register_resource(resource)
    spec = metadata.sample_schema or (metadata.queue and metadata.queue.spec)
    declaration = metadata.interface.class_name, spec and str(spec)
    token = f"{name}/{zlib.crc32(repr(declaration).encode()):x}"
    with _lock.current:
        if name in _named_resources:
            del _resources_by_token[_named_resources[name][1].token]
        _resources_by_token[token] = resource
        _named_resources[name] = resource, replace(metadata, token=token)
        return _named_resources[name][1]


def find_named_resource(name: str) -> Any:
    """Return the resource of this process that has `name`, or None."""
    return _named_resources[name][0] if name in _named_resources else None


def describe_name(name: str) -> ResourceMetadata | None:
    return _named_resources[name][1] if name in _named_resources else None


def _make_metadata(resource: Any) -> ResourceMetadata:
    resource_class: type = type(resource)
    method_specs = tuple(get_method_specs(resource_class).items())
    queue_metadata = None
    if isinstance(resource, QueueBase):
        queue_metadata = QueueMetadata(
            resource._spec, get_padding(resource._store), resource.capacity, resource.memory_limit
        )
    return ResourceMetadata(
        token=secrets.token_hex(8),
        display_name=resource._store.display_name,
        interface=ResourceInterface(resource_class.__name__, method_specs),
        holds_objects=_has_object_dtype(resource),
        is_batcher=isinstance(resource._store, Backlog),
        queue=queue_metadata,
        sample_schema=resource._schema if isinstance(resource, SampleStore) else None,
    )


def _has_object_dtype(resource: Any) -> bool:
    dtypes = getattr(resource, "dtypes", None) or getattr(resource, "dtype", [])
    return any(dtype.kind == "O" for dtype in (dtypes if isinstance(dtypes, list) else [dtypes]))
