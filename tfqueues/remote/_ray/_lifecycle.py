"""Creating, finding and removing the Ray actors that own resources."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar, cast, overload

from tfqueues._kernels.waiting.primitives import run_blocking
from tfqueues._kernels.waiting.sleeper import get_time
from tfqueues._specs.methods import DEFAULT_METHOD_SPEC
from tfqueues._transport.exceptions import SerializedException
from tfqueues._transport.pickling import Encoder
from tfqueues._utils.arguments import as_count, as_seconds
from tfqueues.async_ import Batcher
from tfqueues.errors import (
    DeadlineExceededError,
    InvalidArgumentError,
    NotFoundError,
    OpError,
    UnavailableError,
)
from tfqueues.remote._client.call_runner import CallRunner, make_ping
from tfqueues.remote._client.factory import make_handle
from tfqueues.remote._client.handle import BatcherHandle, Handle, instantiate_handle
from tfqueues.remote._client.queue_handle import QueueHandle
from tfqueues.remote._client.waiters import THREAD_WAITER
from tfqueues.remote._protocol import ResourceMetadata
from tfqueues.remote._ray._actor import OwnerActor
from tfqueues.remote._ray._cluster import encode_payload, get_connected_ray, get_node_id
from tfqueues.remote._ray._endpoint import RayEndpoint, get_ray_endpoint
from tfqueues.remote._ray._futures import make_actor_lost_error, wait_for_any
from tfqueues.remote._ray._sample_shards import ShardedSampleStoreHandle
from tfqueues.remote._ray._shards import ShardedEndpoint, ShardedQueueHandle
from tfqueues.resources import QueueBase

if TYPE_CHECKING:
    from tfqueues.async_._proxy_types import NonQueueResource

HandleT = TypeVar("HandleT")
# The bound keeps the overloads disjoint. Otherwise mypy infers Any for `FIFOQueue.like`.
ResourceT = TypeVar("ResourceT", bound="NonQueueResource")

# By default, Ray gives each job a separate namespace, in which other jobs would not find an actor.
DEFAULT_NAMESPACE = "tfqueues"
MAX_SHARDS = 1024
_KILL_TIMEOUT_SECONDS = 5.0
_KILL_POLL_INTERVAL_SECONDS = 0.005
_FIXED_ACTOR_OPTIONS = {
    # A waiting call counts toward the limit, so a low limit could exclude the call that wakes it.
    "max_concurrency": 1_000_000,
    # A restarted actor would be empty, and a retried call could store an element twice.
    "max_restarts": 0,
    "max_task_retries": 0,
}


@overload
def on_ray(factory: Callable[..., QueueBase], /, *args: Any, **kwargs: Any) -> QueueHandle: ...
@overload
def on_ray(factory: type[Batcher[Any]], /, *args: Any, **kwargs: Any) -> BatcherHandle[Any]: ...
@overload
def on_ray(factory: Callable[..., ResourceT], /, *args: Any, **kwargs: Any) -> ResourceT: ...
def on_ray(
    factory: Callable[..., Any],
    /,
    *args: Any,
    shared_name: str | None = None,
    shards: int = 1,
    ray_options: Mapping[str, Any] | None = None,
    start_timeout: float | None = 300,
    **kwargs: Any,
) -> Any:
    """Create `factory(*args, **kwargs)` in a Ray actor, and return a handle of the resource.

    The actor exits with its last handle or with this process, unless `ray_options` gives it a
    detached lifetime.

    Args:
        factory: A resource class, `Batcher`, or a function that returns a resource.
        *args: Positional arguments of `factory`.
        shared_name: A name under which other jobs can get a handle with `find_on_ray`, or None.
        shards: Number of actors to distribute a queue or a `SampleStore` over. Each has the full
            declared capacity.
        ray_options: Ray actor options. Without them, an unsharded actor runs on the current node.
        start_timeout: Maximum seconds to wait for the actors to start, or None for no limit.
        **kwargs: Keyword arguments of `factory`.

    Returns:
        A `Handle` with the methods and properties of the resource, or a `QueueHandle` for a queue.
        For type checkers, the handle of any other resource has the type of that resource.

    Raises:
        FailedPreconditionError: If this process is not connected to Ray.
        InvalidArgumentError: If `shards` is out of range or the resource cannot have shards, or if
            `ray_options` sets a name, the concurrency, restarts or retries.
        AlreadyExistsError: If `shared_name` exists with another number of shards, or exists and
            `factory` has no `shared_name` parameter.
        DeadlineExceededError: If `start_timeout` expires.
        UnavailableError: If an actor dies while it starts.
    """
    if as_count(shards, "shards", 1) > MAX_SHARDS:
        raise InvalidArgumentError(f"shards must be at most {MAX_SHARDS}, got {shards}.")
    timeout = math.inf if start_timeout is None else as_seconds(start_timeout, "start_timeout")
    actor_options = _make_actor_options(ray_options, shards)
    declaration = encode_payload(Encoder().encode((factory, args, kwargs, shards)))
    actor_class, deadline = get_connected_ray().remote(OwnerActor), get_time() + timeout
    actors: list[Any] = []
    shard_metadata: list[ResourceMetadata] = []
    try:
        # The first shard starts alone, so that an invalid declaration starts no other actors.
        for shard_indices in range(1), range(1, shards):
            for shard_index in shard_indices:
                if shared_name is not None:
                    actor_name = _get_actor_name(shared_name, shard_index)
                    actor_options |= {"name": actor_name, "get_if_exists": True}
                actors.append(actor_class.options(**actor_options).remote(shards))
            references = [
                actors[shard_index].create_resource.remote(declaration, shared_name)
                for shard_index in shard_indices
            ]
            shard_metadata += wait_for_results(references, deadline - get_time())
    except Exception as error:
        _kill_unused_actors(actors, shared_name, error)
        raise
    return _make_ray_handle(actors, shard_metadata)


def _make_actor_options(ray_options: Mapping[str, Any] | None, shard_count: int) -> dict[str, Any]:
    options = {"namespace": DEFAULT_NAMESPACE, "num_cpus": 0, "enable_task_events": False}
    options |= ray_options or {}
    if reserved_keys := sorted(options.keys() & {*_FIXED_ACTOR_OPTIONS, "name", "get_if_exists"}):
        raise InvalidArgumentError(
            f"ray_options can't set {reserved_keys}. To name the resource, pass shared_name."
        )
    if shard_count > 1:
        options.setdefault("scheduling_strategy", "SPREAD")
    elif not ray_options:
        # Calls from this node are fastest, and the actor dies with its creator's node in any case.
        # Ray schedules an actor that needs no resources at random, unless its affinity is hard.
        strategy_class = (
            get_connected_ray().util.scheduling_strategies.NodeAffinitySchedulingStrategy
        )
        options["scheduling_strategy"] = strategy_class(get_node_id(), soft=False)
    return options | _FIXED_ACTOR_OPTIONS


def _kill_unused_actors(actors: list[Any], shared_name: str | None, error: Exception) -> None:
    """Kill the actors of a failed `on_ray` call.

    A named actor may belong to another job, so it is killed only if it is empty. An empty actor
    would prevent its name from being used again.
    """
    for actor in actors:
        if shared_name is None or (
            not isinstance(error, DeadlineExceededError | UnavailableError)
            and wait_for_results([actor.is_empty.remote()], math.inf)[0]
        ):
            get_connected_ray().kill(actor)


def find_on_ray(shared_name: str, namespace: str = DEFAULT_NAMESPACE) -> QueueHandle:
    """Return a handle of the resource that any job of the cluster created with `shared_name`.

    A type checker cannot derive the resource's class from its name, and assumes a queue. For
    another resource, write `typing.cast(Latest, find_on_ray("weights"))`.

    Args:
        shared_name: The `shared_name` that was passed to `on_ray`.
        namespace: The Ray namespace, if the `ray_options` of `on_ray` set one.

    Returns:
        A `Handle`, or a `QueueHandle` for a queue.

    Raises:
        FailedPreconditionError: If this process is not connected to Ray.
        NotFoundError: If no resource has that name, or the resource is still being created.
        UnavailableError: If one of the resource's actors has died.
    """

    def get_actor(shard_index: int) -> Any:
        actor_name = _get_actor_name(shared_name, shard_index)
        try:
            return get_connected_ray().get_actor(actor_name, namespace)
        except ValueError:
            if shard_index:
                cause = f"shard {shard_index} of {shared_name!r} no longer exists."
                raise make_actor_lost_error(cause) from None
            raise NotFoundError(f"No resource named {shared_name!r} is on Ray.") from None

    first_actor = get_actor(0)
    [(first_metadata, shard_count)] = wait_for_results(
        [first_actor.describe_resource.remote()], math.inf
    )
    other_actors = [get_actor(shard_index) for shard_index in range(1, shard_count)]
    descriptions = wait_for_results(
        [actor.describe_resource.remote() for actor in other_actors], math.inf
    )
    shard_metadata = [first_metadata, *(metadata for metadata, _ in descriptions)]
    return cast(QueueHandle, _make_ray_handle([first_actor, *other_actors], shard_metadata))


def shards_of(handle: HandleT) -> list[HandleT]:
    """Return a handle of each shard of a resource.

    Args:
        handle: A handle from `on_ray` or `find_on_ray`.

    Returns:
        One handle for each shard, or `[handle]` if the resource is not sharded.
    """
    return cast(list[HandleT], _get_shard_handles(handle))


def _get_shard_handles(handle: Any) -> list[Handle]:
    is_sharded = isinstance(handle, ShardedQueueHandle | ShardedSampleStoreHandle)
    return list(handle._shards) if is_sharded else [handle]


def remove_from_ray(handle: object) -> None:
    """Kill the actors of a resource, which discards its contents.

    Every handle of the resource then raises `UnavailableError`.

    Args:
        handle: A handle from `on_ray`, `find_on_ray` or `shards_of`.

    Raises:
        TypeError: If `handle` is a handle from `share`.
    """
    endpoints = [shard_handle._endpoint for shard_handle in _get_shard_handles(handle)]
    for endpoint in endpoints:
        if not isinstance(endpoint, RayEndpoint):
            raise TypeError(f"handle must come from on_ray, but {handle!r} is not on Ray.")
        get_connected_ray().kill(endpoint.actor)
    # Ray rejects further calls immediately, but a socket accepts them until its process exits.
    deadline = get_time() + _KILL_TIMEOUT_SECONDS
    for shard_handle in _get_shard_handles(handle):
        runner = CallRunner(
            THREAD_WAITER, "", DEFAULT_METHOD_SPEC, get_time(), deadline - get_time()
        )
        with suppress(OpError):
            while get_time() < deadline:
                with make_ping(shard_handle._endpoint.get_connection()) as ping:
                    run_blocking(runner.complete(ping, shard_handle._endpoint))
                time.sleep(_KILL_POLL_INTERVAL_SECONDS)


def _get_actor_name(shared_name: object, shard_index: int) -> str:
    return f"tfqueues/{shard_index}/{shared_name}"


def wait_for_results(references: list[Any], timeout: float) -> list[Any]:
    """Return the results of actor calls, and raise any result that is a `SerializedException`."""
    deadline, results = get_time() + timeout, []
    for future in [reference.future() for reference in references]:
        wait_for_any([future], deadline - get_time())
        if not future.done():
            raise DeadlineExceededError(
                "Ray did not start the actor within start_timeout. "
                "Check that a node satisfies ray_options."
            )
        if error := future.exception():
            raise make_actor_lost_error(error) from error
        if isinstance(result := future.result(), SerializedException):
            raise result.rebuild()
        results.append(result)
    return results


def _make_ray_handle(actors: list[Any], shard_metadata: list[ResourceMetadata]) -> Handle:
    addresses = wait_for_results([actor.get_address.remote() for actor in actors], math.inf)
    if addresses[0].is_named:
        references = [actor.get_counted_handle.remote([actor]) for actor in actors]
        actors = [actor for [actor] in wait_for_results(references, math.inf)]
    endpoints = list(map(get_ray_endpoint, actors, addresses))
    if len(endpoints) == 1:
        return make_handle(endpoints[0], shard_metadata[0])
    sharded_endpoint = ShardedEndpoint(endpoints, [metadata.token for metadata in shard_metadata])
    base_class = ShardedQueueHandle if shard_metadata[0].queue else ShardedSampleStoreHandle
    return instantiate_handle(base_class, sharded_endpoint, shard_metadata[0])
