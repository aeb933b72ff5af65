"""Sources that read their elements from a generator or a queue."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from tfqueues._specs.component import Component
from tfqueues._specs.dtypes import as_dtype
from tfqueues._specs.element import ElementSpec
from tfqueues._specs.structure import infer_structure
from tfqueues.data._pipeline.blocks import (
    BLOCK_LENGTH,
    ColumnarBlock,
    ElementBlock,
    copy_element,
    has_columnar_batches,
)
from tfqueues.data._pipeline.collation import as_padded_shape
from tfqueues.data._pipeline.context import Context
from tfqueues.data._pipeline.stage import Cursor, ReadResult, Stage
from tfqueues.errors import (
    FailedPreconditionError,
)
from tfqueues.resources import QueueBase
from tfqueues.resources.queues._kernels.queue import QueueReader
from tfqueues.resources.queues._kernels.recording import RecordingIterator
from tfqueues.runners._kernels.lease_recorder import LeaseRecorder, check_generator
from tfqueues.runners._kernels.lease_scope import MAX_BLOCK_LENGTH
from tfqueues.runners._leases import LeaseScope, can_lease, close_source
from tfqueues.sessions._stream import Stream

_DISPLAY_NAME = "from_generator"
# Fewer elements are faster as a list.
_MIN_COLUMNAR_LENGTH = 8
_MAX_BLOCK_LEASES = 64
_UNRESUMABLE_REASON = (
    "the iterator has no state_dict and load_state_dict methods. If it yields the same elements "
    "every time, pass replay=True to skip the elements that were already yielded"
)


def _is_spec(value: Any) -> bool:
    return hasattr(value, "dtype") and hasattr(value, "shape")


def make_output_spec(types: Any, shapes: Any, signature: Any) -> ElementSpec | None:
    """Return the spec from `from_generator`'s `output_*` arguments, or None if all are None."""
    if types is None and signature is None:
        if shapes is not None:
            raise TypeError("output_shapes requires output_types.")
        return None
    leaves: list[Any] = []
    structure = infer_structure(
        types if signature is None else signature, leaves.append, is_leaf=_is_spec
    )
    if signature is not None:
        leaves, leaf_shapes = [leaf.dtype for leaf in leaves], [leaf.shape for leaf in leaves]
    else:
        leaf_shapes = (
            [None] * len(leaves) if shapes is None else [*structure.flatten(shapes, _DISPLAY_NAME)]
        )
    components = []
    for path, declared_dtype, shape in zip(
        structure.iter_paths(), leaves, leaf_shapes, strict=True
    ):
        dtype = as_dtype(declared_dtype)
        is_unknown = shape is None or getattr(shape, "rank", 0) is None
        unknown_shape = () if dtype.kind == "O" else None
        label = "".join(f"[{key!r}]" for key in path) or "0"
        components.append(
            Component(
                _DISPLAY_NAME, label, dtype, unknown_shape if is_unknown else as_padded_shape(shape)
            )
        )
    return ElementSpec(_DISPLAY_NAME, structure, tuple(components))


def _convert_item(spec: ElementSpec, item: Any) -> Any:
    pairs = zip(spec.components, spec.structure.flatten(item, _DISPLAY_NAME), strict=True)
    return spec.structure.unflatten((component.convert(leaf)[()] for component, leaf in pairs))


@dataclass(frozen=True, eq=False)
class GeneratorSource(Stage):
    """The stage of `from_generator`."""

    kind = "from_generator"
    tuning_fields = ("replay",)
    fn: Callable[..., Iterable[Any]]
    args: tuple[Any, ...]
    spec: ElementSpec | None
    replay: bool

    def open(self, context: Context) -> Cursor:
        return GeneratorCursor(self, context.leases)

    def may_lease(self) -> bool:
        return not self.replay

    def may_block(self) -> bool:
        return True

    def get_unresumable_reason(self) -> str | None:
        return (
            _UNRESUMABLE_REASON
            if inspect.isgeneratorfunction(self.fn) and not self.replay
            else None
        )

    def get_settings(self) -> dict[str, Any]:
        return {**super().get_settings(), "spec": str(self.spec)}


class GeneratorCursor(Cursor):
    def __init__(self, stage: GeneratorSource, leases: LeaseScope) -> None:
        self.stage = stage
        self._leases = leases
        self._is_leasing = self._owns_items = False
        self.yielded_count = 0
        self._items: Iterator[Any] | None = None
        self._recorder = LeaseRecorder(leases)
        self._recorded_items: RecordingIterator | None = None
        self._has_failed = False
        # The leases of one read belong to one output, and the scope limits their number.
        self._max_lease_count = _MAX_BLOCK_LEASES if leases.allows_blocks else 1

    def _get_iterator(self) -> Iterator[Any]:
        if self._items is None:
            source = self.stage.fn(*self.stage.args)
            self._items = items = iter(source)
            self._owns_items = items is not source
            # A stream's state cannot represent leases that are held outside the stream.
            is_stream = isinstance(items, Stream)
            self._is_leasing = self.stage.may_lease() and can_lease(items) and not is_stream
            if self.stage.may_lease() and not self._is_leasing:
                check_generator(items)
                self._recorder = LeaseRecorder(self._leases, None, not hasattr(items, "state_dict"))
                self._recorded_items = RecordingIterator(items, self._recorder)
        return self._items

    def read(self, limit: int) -> ReadResult:
        if self._has_failed:
            return []
        parts: list[ElementBlock | Exception] = []
        results: list[Any] = []
        try:
            is_new = self._items is None
            items = self._get_iterator() if self._items is None else self._items
            recorded_items = self._recorded_items
            if is_new and sum(1 for _ in islice(items, self.yielded_count)) < self.yielded_count:
                raise FailedPreconditionError(
                    f"The generator ended before yielding the {self.yielded_count} elements that "
                    "it had yielded when the state was saved."
                )
            if self._is_leasing:
                items, limit = map(self._leases.read_next, [items]), 1
            elif recorded_items is not None:
                items = recorded_items
            spec, leases = self.stage.spec, self._leases
            for item in islice(items, min(limit, BLOCK_LENGTH)):
                self.yielded_count += 1
                try:
                    # The generator may write its next element into the same buffer.
                    results.append(
                        copy_element(item if spec is None else _convert_item(spec, item))
                    )
                except Exception as error:
                    parts += results, error
                    results = []
                if leases.arrived and len(leases.arrived) >= self._max_lease_count:
                    break
        except Exception as error:
            self._has_failed = True
            return (*parts, results, error)
        return (*parts, results) if parts else results

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"given": self.yielded_count, "failed": self._has_failed}
        if self.stage.replay or self._has_failed:
            return state
        if not hasattr(items := self._get_iterator(), "state_dict"):
            raise FailedPreconditionError(
                f"{self.stage.name!r} cannot be resumed: {_UNRESUMABLE_REASON}."
            )
        return {**state, "iterator": items.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.yielded_count, self._has_failed = state["given"], state["failed"]
        if "iterator" in state:
            self._get_iterator().load_state_dict(state["iterator"])  # type: ignore[attr-defined]

    def close(self) -> None:
        if inspect.isgenerator(self._items):
            self._recorder.close_generator(self._items)
        elif self._is_leasing and self._owns_items:
            close_source(self._items)


@dataclass(frozen=True, eq=False)
class QueueSource(Stage):
    """The stage of `from_queue`."""

    kind = "from_queue"
    queue: QueueBase

    def open(self, context: Context) -> Cursor:
        return QueueCursor(self.queue, context)

    def may_lease(self) -> bool:
        return True

    def may_block(self) -> bool:
        return True

    def get_unresumable_reason(self) -> str | None:
        return "a queue's elements depend on its producers"

    get_unidentifiable_reason = get_unresumable_reason

    def get_settings(self) -> dict[str, Any]:
        return {"queue": self.queue.name}


class QueueCursor(Cursor):
    def __init__(self, queue: QueueBase, context: Context) -> None:
        self._queue = queue
        self._reader = iter(queue)
        self._leases = leases = context.leases
        leases.registry.is_used = True
        self._reads_blocks = leases.allows_blocks and isinstance(self._reader, QueueReader)
        may_share_lease = self._reads_blocks and "needs_element_leases" not in context.options
        self._reads_columns = may_share_lease and has_columnar_batches(queue._spec)
        self.has_failed = False

    def read(self, limit: int) -> ElementBlock:
        reader, leases = self._reader, self._leases
        if self.has_failed:
            return []
        count = min(limit, len(self._queue), MAX_BLOCK_LENGTH) if self._reads_columns else 0
        if count >= _MIN_COLUMNAR_LENGTH:
            batch = leases.dequeue_block(self._queue.batches(count, drop_remainder=True), count)
            if batch is not None:
                return ColumnarBlock(batch, count)
        try:
            results = [leases.read_next(reader)]
        except StopIteration:
            return []
        except Exception:
            self.has_failed = True
            raise
        if self._reads_blocks and limit > 1:
            results += leases.dequeue_stored(reader, min(limit - 1, len(self._queue)))
        return results
