"""`QueueBase` and `QueueStatistics`: the uncompiled parts that the four queue classes share."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

from tfqueues._specs.dtypes import DType
from tfqueues._specs.element import ElementSpec
from tfqueues._specs.methods import MethodSpec, MethodTable, ShardRouting
from tfqueues._specs.padding import Padding, make_padding
from tfqueues._specs.queue_options import QueueOptions, QueueOrder, make_queue_options
from tfqueues._specs.shapes import Shape, as_shape, as_shapes, format_shape, is_shape_compatible
from tfqueues._specs.state_dict import State
from tfqueues._specs.statistics import (
    Histogram,
    ResourceStatistics,
    get_wait_statistics,
    mark_cumulative,
    mark_gauge,
    register_observable,
)
from tfqueues._utils.arguments import as_integer
from tfqueues._utils.cached_property import cached_property
from tfqueues.errors import InvalidArgumentError
from tfqueues.resources._base import Failable
from tfqueues.resources._containers import get_or_create_store
from tfqueues.resources.queues._kernels.lease import requeue_records
from tfqueues.resources.queues._kernels.packing import make_state_loader, save_queue
from tfqueues.resources.queues._kernels.queue import QueueCore
from tfqueues.resources.queues._kernels.recording import get_recorder
from tfqueues.resources.queues._kernels.reservation import Reservation, Slot
from tfqueues.resources.queues._kernels.store import QueueStore


def resolve_reserved_shapes(spec: ElementSpec, requested_shapes: Any) -> list[Shape]:
    """Return the full shape of each component of a slot, given the `shapes` of `reserve`."""
    shapes = [component.shape for component in spec.components]
    if isinstance(requested_shapes, Mapping):
        if spec.names is None or not requested_shapes.keys() <= set(spec.names):
            raise InvalidArgumentError(
                f"{spec.display_name}: the keys of shapes must be component names of {spec}, "
                f"got {list(requested_shapes)}."
            )
        for name, shape in requested_shapes.items():
            shapes[spec.names.index(name)] = as_shape(shape)
    elif requested_shapes is not None:
        shapes = [
            component.shape
            for component in spec.with_shapes(as_shapes(requested_shapes)).components
        ]
    known_shapes = []
    for component, shape in zip(spec.components, shapes, strict=True):
        if shape is None or None in shape:
            problem = f"{component} has unknown sizes; pass them in reserve(shapes=...)"
            raise InvalidArgumentError(component.format_error(problem))
        if shape is not component.shape:
            if not is_shape_compatible(component.shape, shape):
                problem = f"expected {component}, got the shape {format_shape(shape)}"
                raise InvalidArgumentError(component.format_error(problem))
            component.check_size(shape)
        known_shapes.append(shape)
    return known_shapes


Queue = TypeVar("Queue", bound="QueueBase")

_ENQUEUE_SPEC = MethodSpec(enqueues=True, copies_arguments=True)
_DEQUEUE_SPEC = MethodSpec(dequeues=True, shard_routing=ShardRouting.ANY_ROUND_ROBIN)
_ALL_SHARDS_SPEC = MethodSpec(shard_routing=ShardRouting.ALL)


@dataclass(frozen=True)
class QueueStatistics(ResourceStatistics):
    """A snapshot of a queue's counters, as returned by `QueueBase.statistics`."""

    size: int = field(metadata=mark_gauge("size"))
    """The number of stored elements."""
    nbytes: int
    """The bytes that the stored and reserved elements count against `memory_limit`."""
    reserved: int
    """The number of open reservations."""
    producers_waiting: int
    """Blocked enqueues, reservations and closes. If often above 0, the consumer is too slow."""
    consumers_waiting: int
    """Blocked dequeues. If often above 0, the producers are too slow."""
    enqueued: int = field(metadata=mark_cumulative())
    """The total number of elements that were stored."""
    dequeued: int = field(metadata=mark_cumulative("throughput"))
    """The total number of elements that were dequeued."""
    dropped: int = field(metadata=mark_cumulative())
    """Elements that `overflow="drop_oldest"` discarded, or that a loaded state replaced."""
    dequeued_bytes: int = field(metadata=mark_cumulative())
    """The total size of the dequeued elements, in bytes."""
    asked: int = field(metadata=mark_cumulative())
    """The sum of the requested sizes of the dequeued batches, in elements."""
    batch_sizes: Histogram = field(
        compare=False, kw_only=True, metadata=mark_cumulative(unit="elements")
    )
    """The actual sizes of the dequeued batches, in elements."""
    latency: Histogram = field(compare=False, kw_only=True, metadata=mark_cumulative("latency"))
    """Seconds from enqueue to dequeue, estimated from one element in 31."""

    @property
    def batch_fill(self) -> float:
        """The actual batch sizes as a fraction of the requested sizes, or 1.0 with no batches."""
        return self.batch_sizes.total / self.asked if self.asked else 1.0


class QueueBase(QueueCore, Failable):
    """The base class of the queues. All methods are thread-safe.

    An element is a fixed structure of arrays, which are called its components. Iterating over a
    queue dequeues elements until it is closed and empty. The end of a `with` block closes the queue
    immediately, or fails it if the block raised. Construct one of the subclasses, not this class.
    """

    _kind = "queue"
    _is_observed = True
    _method_specs: ClassVar[MethodTable] = {
        "enqueue": _ENQUEUE_SPEC._replace(shard_routing=ShardRouting.ANY_FROM_HOME),
        "enqueue_many": _ENQUEUE_SPEC._replace(reports_progress=True),
        "reserve": MethodSpec(shard_routing=ShardRouting.ANY_FROM_HOME),
        "dequeue": _DEQUEUE_SPEC,
        "dequeue_many": _DEQUEUE_SPEC,
        "dequeue_up_to": _DEQUEUE_SPEC,
        "dequeue_batch": _DEQUEUE_SPEC,
        "close": _ALL_SHARDS_SPEC._replace(is_cleanup=True),
        "fail": _ALL_SHARDS_SPEC._replace(is_cleanup=True, accepts_exceptions=True),
        "__exit__": _ALL_SHARDS_SPEC._replace(is_cleanup=True, accepts_exceptions=True),
        "size": _ALL_SHARDS_SPEC,
        "__len__": _ALL_SHARDS_SPEC,
        "is_closed": _ALL_SHARDS_SPEC,
        "statistics": _ALL_SHARDS_SPEC,
        "state_dict": MethodSpec(shard_routing=ShardRouting.UNSUPPORTED),
        "load_state_dict": MethodSpec(shard_routing=ShardRouting.UNSUPPORTED),
    }

    def __init__(
        self,
        spec: ElementSpec,
        padding: Padding,
        queue_options: QueueOptions,
        name: str,
        shared_name: str | None,
    ) -> None:
        def declare() -> dict[str, object]:
            return {
                "class": type(self).__name__,
                "elements": str(spec),
                **vars(queue_options),
                "padding_values": repr(padding.fill_values),
                "pad_to_multiple": padding.multiple,
            }

        super().__init__(
            get_or_create_store(
                shared_name, declare, lambda: QueueStore(spec, padding, queue_options)
            )
        )
        # Assigned last, so that a rejected second __init__ leaves the queue unchanged.
        self._spec = spec
        self._queue_options = queue_options
        self._name = name
        if self._is_observed:
            register_observable(self)
            if shared_name is None and (recorder := get_recorder()) is not None:
                recorder.add_own_store(self._store)

    def _get_declaration(self) -> State:
        return get_declaration(self._store)

    def _save(self) -> Any:
        return save_queue(self._store)

    def _load(self, contents: Any) -> None:
        make_state_loader(self._store, contents)(False)

    def _requeue(self, elements: Iterable[Any], serials: list[int] | None = None) -> None:
        """Return results of `dequeue`, oldest first, to the head of the queue.

        The call never blocks, and succeeds even if the queue is full, closed or failed. `serials`
        has the serial number of each element, with which it regains its exact position.
        """
        if serials and self._queue_options.order is QueueOrder.ARRIVAL:
            pairs = sorted(zip(serials, elements, strict=True), key=lambda pair: pair[0])
            serials, elements = [serial for serial, _ in pairs], [element for _, element in pairs]
        spec = self._store.check_owner_process().spec
        queue_options = make_queue_options(spec.display_name, QueueOrder.ARRIVAL, None, None)
        source = QueueCore(QueueStore(spec, make_padding(spec), queue_options))
        is_bare = spec.structure.container is None
        for element in elements:
            source.enqueue([element] if is_bare else element)
        requeue_records(self._store, source._store, serials)

    @staticmethod
    def from_list(index: int, queues: Sequence[Queue]) -> Queue:
        """Select one of several queues that have the same components.

        Args:
            index: The index of the queue to return.
            queues: A non-empty list or tuple of queues.

        Returns:
            `queues[index]`.

        Raises:
            TypeError: `queues` is not such a list, or the queues' `dtypes` or `names` differ.
            InvalidArgumentError: `index` is out of range.
        """
        if not (
            isinstance(queues, list | tuple)
            and queues
            and all(isinstance(queue, QueueBase) for queue in queues)
        ):
            raise TypeError(f"queues must be a list of one or more queues, got {queues!r}.")
        for queue in queues:
            if (queue.dtypes, queue.names) != (queues[0].dtypes, queues[0].names):
                raise TypeError(f"The queues' dtypes or names differ: {queues[0]} and {queue}.")
        if not 0 <= as_integer(index, "index") < len(queues):
            raise InvalidArgumentError(f"index must be in [0, {len(queues)}), got {index}.")
        selected_queue: Queue = queues[index]
        return selected_queue

    @property
    def name(self) -> str:
        """The name that identifies the queue in error messages and reports."""
        return self._name

    @property
    def dtypes(self) -> list[DType]:
        """The dtype of each component."""
        return [component.dtype for component in self._spec.components]

    @property
    def shapes(self) -> list[Shape] | None:
        """The shape of each component, or None if no shapes were declared."""
        shapes = [
            component.shape for component in self._spec.components if component.shape is not None
        ]
        return shapes if len(shapes) == len(self._spec.components) else None

    @property
    def names(self) -> list[Any] | None:
        """The name of each top-level component, or None if the components are unnamed."""
        return self._spec.names

    @property
    def capacity(self) -> int | None:
        """The maximum number of stored elements, or None for no limit."""
        return self._queue_options.capacity

    @property
    def memory_limit(self) -> int | None:
        """The maximum size of the stored elements in bytes, or None for no limit."""
        return self._queue_options.memory_limit

    def reserve(self, timeout: float | None = None, *, shapes: Any = None) -> Reservation:
        """Reserve capacity for one element, so that the producer can write it in place.

        `with queue.reserve() as slot:` waits for capacity. The element is published when the block
        ends, unless the block raises. Entering raises `DeadlineExceededError` if `timeout` expires.
        Entering or leaving raises `CancelledError` if the queue is closed.

        Args:
            timeout: Seconds to wait on entry. None waits indefinitely, and 0 does not wait.
            shapes: The full shapes, if the declared ones have unknown dimensions: a list with one
                shape for each component, or a dict by component name.

        Returns:
            A context manager whose `__enter__` returns a `Slot`.

        Raises:
            InvalidArgumentError: A shape is incomplete or does not match the declaration, or the
                queue has both a string component and a `memory_limit`.
            ResourceExhaustedError: The element is larger than `memory_limit`.
        """
        known_shapes = (
            self._declared_shapes if shapes is None else resolve_reserved_shapes(self._spec, shapes)
        )
        return Reservation(self._store.check_owner_process(), known_shapes, Slot, timeout)

    @cached_property
    def _declared_shapes(self) -> list[Shape]:
        return resolve_reserved_shapes(self._spec, None)

    def statistics(self) -> QueueStatistics:
        """Return a snapshot of the queue's size, counters and wait times."""
        return QueueStatistics(
            **self._store.check_owner_process().get_counts(), **get_wait_statistics(self._store)
        )

    def __repr__(self) -> str:
        state = self._describe_state()
        occupancy = f"{len(self)}/{self.capacity or 'unbounded'}"
        return f"<{type(self).__name__} {self.name!r} of {self._spec}, {occupancy}, {state}>"


def get_declaration(store: QueueStore) -> State:
    """Return the settings that a state must match to be loaded into `store`."""
    return {"elements": str(store.spec), "order": store.order_name}
