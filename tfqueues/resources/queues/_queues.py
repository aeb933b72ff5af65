"""The four queue classes. Each combines an element spec, a padding and a dequeue order."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np

from tfqueues._specs.dtypes import DTypeFamily
from tfqueues._specs.element import (
    ElementSpec,
    as_dtypes,
    as_list,
    check_length,
    infer_spec,
    make_declared_spec,
    prefix_errors,
)
from tfqueues._specs.padding import make_padding
from tfqueues._specs.queue_options import QueueOrder, make_queue_options
from tfqueues._specs.shapes import Shape, as_shapes, with_unknown_axes
from tfqueues._specs.structure import LEAF
from tfqueues.errors import InvalidArgumentError
from tfqueues.resources.queues._base import QueueBase
from tfqueues.resources.queues._priority import PRIORITY_KEY, find_priority_index


@dataclass(frozen=True)
class _ExampleDeclaration:
    """The value that `like` passes to a constructor instead of dtypes."""

    example: Any
    pad_axes: Sequence[int]


def _make_display_name(name: str) -> str:
    return f"Queue {name!r}"


def _parse_shapes(name: str, shapes: Any, *, flat_allowed: bool = True) -> list[Shape]:
    with prefix_errors(_make_display_name(name)):
        return as_shapes(shapes, flat_allowed=flat_allowed)


def _make_spec(
    name: str, dtypes: Any, shapes: Any, names: Any, *, flat_shape_allowed: bool = True
) -> ElementSpec:
    display_name = _make_display_name(name)
    if shapes is not None:
        shapes = _parse_shapes(name, shapes, flat_allowed=flat_shape_allowed)
    if not isinstance(dtypes, _ExampleDeclaration):
        return make_declared_spec(display_name, dtypes, shapes, names)
    if names is not None:
        raise InvalidArgumentError(
            f"{display_name}: like() takes names from a dict as the example."
        )
    spec = infer_spec(display_name, dtypes.example)
    inferred_shapes = [
        with_unknown_axes(component.shape or (), dtypes.pad_axes) for component in spec.components
    ]
    return spec.with_shapes(inferred_shapes if shapes is None else shapes)


def _make_priority_spec(name: str, types: Any, shapes: Any, names: Any) -> ElementSpec:
    display_name = _make_display_name(name)
    types = as_dtypes(display_name, types)
    shapes = [None] * len(types) if shapes is None else _parse_shapes(name, shapes)
    check_length(display_name, "shapes", shapes, len(types))
    names = None if names is None else as_list(names)
    index = names.index(PRIORITY_KEY) if names and PRIORITY_KEY in names else 0
    return make_declared_spec(
        display_name, _insert_item(types, index, np.int64), _insert_item(shapes, index, ()), names
    )


def _insert_item(items: Sequence[Any], index: int, item: Any) -> list[Any]:
    return [*items[:index], item, *items[index:]]


class FIFOQueue(QueueBase):
    """A queue that dequeues elements in first-in, first-out order.

    Args:
        capacity: The maximum number of stored elements. None or a negative number means no limit.
        dtypes: The dtype of each component, or one dtype for a single component.
        shapes: The full shape of each component. With None, any shape is accepted, but the elements
            of one batch must have equal shapes.
        names: The name of each component. With names, elements are dicts.
        shared_name: Queues with the same `shared_name` in one container are the same queue.
        name: Identifies the queue in error messages and reports.
        memory_limit: The maximum size of the stored elements in bytes, or None for no limit.
        overflow: What an enqueue does when the queue is full: "wait" blocks, and "drop_oldest"
            discards the oldest elements and counts them in `statistics().dropped`.

    Raises:
        TypeError: An argument has the wrong type, or a dtype is not recognized.
        InvalidArgumentError: An argument is invalid, or `shared_name` is in use with a different
            declaration.
    """

    def __init__(
        self,
        capacity: int | None,
        dtypes: Any,
        shapes: Any = None,
        names: Any = None,
        shared_name: str | None = None,
        name: str = "fifo_queue",
        *,
        memory_limit: int | None = None,
        overflow: Literal["wait", "drop_oldest"] = "wait",
    ) -> None:
        spec = _make_spec(name, dtypes, shapes, names)
        for component in spec.components:
            if component.unknown_axes:
                problem = f"{component} has an unknown dimension; use a PaddingFIFOQueue"
                raise InvalidArgumentError(component.format_error(problem))
        queue_options = make_queue_options(
            spec.display_name, QueueOrder.ARRIVAL, capacity, memory_limit, overflow=overflow
        )
        super().__init__(spec, make_padding(spec), queue_options, name, shared_name)

    @classmethod
    def like(cls, example: Any, capacity: int | None, **options: Any) -> Self:
        """Create a queue for elements with the dtypes, shapes and structure of `example`.

        Args:
            example: A sample element: an array or scalar, or a nested structure of them.
            capacity: The maximum number of stored elements. None or a negative number means no
                limit.
            **options: Other keyword arguments of the constructor, except `names`.

        Returns:
            An empty queue, whose elements and batches have the structure of `example`.

        Raises:
            InvalidArgumentError: No dtype or shape can be inferred from `example`, or another
                argument is invalid.
            TypeError: `example` contains an object that cannot be copied.
        """
        return cls(capacity, _ExampleDeclaration(example, ()), **options)


class PaddingFIFOQueue(QueueBase):
    """A FIFO queue that pads the elements of a batch to a common shape.

    Each dimension that is declared as None is padded at its end, to the largest size in the batch.

    Args:
        capacity: The maximum number of stored elements. None or a negative number means no limit.
        dtypes: The dtype of each component, or one dtype for a single component.
        shapes: The shape of each component, with None for each dimension that varies.
        names: The name of each component. With names, elements are dicts.
        shared_name: Queues with the same `shared_name` in one container are the same queue.
        name: Identifies the queue in error messages and reports.
        memory_limit: The maximum size of the stored elements in bytes, or None for no limit.
        overflow: What an enqueue does when the queue is full: "wait" blocks, and "drop_oldest"
            discards the oldest elements and counts them in `statistics().dropped`.
        padding_values: The fill value for padding: one for all components, or one for each. The
            default is zero, an empty string or None, depending on the dtype.
        pad_to_multiple: Rounds each padded dimension up to a multiple of this number.

    Raises:
        TypeError: An argument has the wrong type, or a dtype is not recognized.
        InvalidArgumentError: An argument is invalid, or `shared_name` is in use with a different
            declaration.
    """

    def __init__(
        self,
        capacity: int | None,
        dtypes: Any,
        shapes: Any,
        names: Any = None,
        shared_name: str | None = None,
        name: str = "padding_fifo_queue",
        *,
        memory_limit: int | None = None,
        overflow: Literal["wait", "drop_oldest"] = "wait",
        padding_values: Any = None,
        pad_to_multiple: int | None = None,
    ) -> None:
        if shapes is None and not isinstance(dtypes, _ExampleDeclaration):
            raise InvalidArgumentError(
                f"{_make_display_name(name)}: padding needs shapes, such as [(None,)]."
            )
        spec = _make_spec(name, dtypes, shapes, names, flat_shape_allowed=False)
        padding = make_padding(spec, padding_values, pad_to_multiple)
        queue_options = make_queue_options(
            spec.display_name, QueueOrder.ARRIVAL, capacity, memory_limit, overflow=overflow
        )
        super().__init__(spec, padding, queue_options, name, shared_name)

    @classmethod
    def like(
        cls,
        example: Any,
        capacity: int | None,
        *,
        pad_axes: Sequence[int] = (0,),
        shapes: Any = None,
        **options: Any,
    ) -> Self:
        """Create a padding queue for elements with the dtypes and structure of `example`.

        Args:
            example: A sample element: an array or scalar, or a nested structure of them.
            capacity: The maximum number of stored elements. None or a negative number means no
                limit.
            pad_axes: The axes of each component whose sizes may vary between elements.
            shapes: The shape of each component, which overrides `example` and `pad_axes`.
            **options: Other keyword arguments of the constructor, except `names`.

        Returns:
            An empty queue, whose elements and batches have the structure of `example`.

        Raises:
            InvalidArgumentError: No dtype or shape can be inferred from `example`, or another
                argument is invalid.
            TypeError: `example` contains an object that cannot be copied.
        """
        return cls(capacity, _ExampleDeclaration(example, pad_axes), shapes, **options)


class PriorityQueue(QueueBase):
    """A queue that dequeues the element with the smallest priority first.

    Elements with equal priorities are dequeued in FIFO order. The priority is an int64 scalar: the
    component named "priority", or component 0 if none has that name. Batches are padded as in
    `PaddingFIFOQueue`.

    Args:
        capacity: The maximum number of stored elements. None or a negative number means no limit.
        types: The dtype of each component, excluding the priority.
        shapes: The shape of each component, excluding the priority, with None for each dimension
            that varies. With `shapes=None`, any shape is accepted and nothing is padded.
        names: The name of each component, including the priority. With names, elements are dicts.
        shared_name: Queues with the same `shared_name` in one container are the same queue.
        name: Identifies the queue in error messages and reports.
        memory_limit: The maximum size of the stored elements in bytes, or None for no limit.
        padding_values: As for `PaddingFIFOQueue`. A list may include or omit the priority.
        pad_to_multiple: Rounds each padded dimension up to a multiple of this number.

    Raises:
        TypeError: An argument has the wrong type, or a dtype is not recognized.
        InvalidArgumentError: An argument is invalid, or `shared_name` is in use with a different
            declaration.
    """

    def __init__(
        self,
        capacity: int | None,
        types: Any,
        shapes: Any = None,
        names: Any = None,
        shared_name: str | None = None,
        name: str = "priority_queue",
        *,
        memory_limit: int | None = None,
        padding_values: Any = None,
        pad_to_multiple: int | None = None,
    ) -> None:
        if isinstance(types, _ExampleDeclaration):
            spec = _make_spec(name, types, None, names)
        else:
            spec = _make_priority_spec(name, types, shapes, names)
        index = find_priority_index(spec.structure)
        if isinstance(types, _ExampleDeclaration) and shapes is not None:
            priority_shape = spec.components[index].shape
            spec = spec.with_shapes(
                _insert_item(_parse_shapes(name, shapes), index, priority_shape)
            )
        priority = spec.components[index]
        if priority.family is not DTypeFamily.INTEGER or priority.shape != ():
            problem = f"this component is the priority: expected an integer, got {priority}"
            raise InvalidArgumentError(priority.format_error(problem))
        keys = spec.structure.keys
        key_index = keys.index(PRIORITY_KEY) if PRIORITY_KEY in keys else 0
        if (
            isinstance(padding_values, list | tuple)
            and spec.structure.children[key_index : key_index + 1] == (LEAF,)
            and len(padding_values) == len(keys) - 1
        ):
            padding_values = _insert_item(padding_values, key_index, None)
        components = list(spec.components)
        components[index] = replace(priority, dtype=np.dtype(np.int64))
        spec = replace(spec, components=tuple(components))
        padding = make_padding(spec, padding_values, pad_to_multiple)
        queue_options = make_queue_options(
            spec.display_name, QueueOrder.PRIORITY, capacity, memory_limit
        )
        super().__init__(spec, padding, queue_options, name, shared_name)

    @classmethod
    def like(
        cls, example: Any, capacity: int | None, *, pad_axes: Sequence[int] = (), **options: Any
    ) -> Self:
        """Create a priority queue for elements with the dtypes and structure of `example`.

        Args:
            example: A sample element, which includes an integer scalar as its priority.
            capacity: The maximum number of stored elements. None or a negative number means no
                limit.
            pad_axes: The axes of each component whose sizes may vary between elements.
            **options: Other keyword arguments of the constructor, except `names`.

        Returns:
            An empty queue, whose elements and batches have the structure of `example`.

        Raises:
            InvalidArgumentError: No dtype or shape can be inferred from `example`, or another
                argument is invalid.
            TypeError: `example` contains an object that cannot be copied.
        """
        return cls(capacity, _ExampleDeclaration(example, pad_axes), **options)


class RandomShuffleQueue(QueueBase):
    """A queue that dequeues elements in random order.

    Batches are padded as in `PaddingFIFOQueue`.

    Args:
        capacity: The maximum number of stored elements. None or a negative number means no limit.
        min_after_dequeue: The number of elements that must remain after a dequeue while the queue
            is open. It must be less than `capacity`.
        dtypes: The dtype of each component, or one dtype for a single component.
        shapes: The shape of each component, with None for each dimension that varies. With
            `shapes=None`, any shape is accepted and nothing is padded.
        names: The name of each component. With names, elements are dicts.
        seed: The seed of the random order, or None for an unpredictable order.
        shared_name: Queues with the same `shared_name` in one container are the same queue.
        name: Identifies the queue in error messages and reports.
        deterministic: Whether to sample only among the oldest `min_after_dequeue + 1` elements. The
            output then depends only on `seed` and the order of the enqueues, and not on timing.
        memory_limit: The maximum size of the stored elements in bytes, or None for no limit.
        padding_values: The fill value for padding: one for all components, or one for each. The
            default is zero, an empty string or None, depending on the dtype.
        pad_to_multiple: Rounds each padded dimension up to a multiple of this number.

    Raises:
        TypeError: An argument has the wrong type, or a dtype is not recognized.
        InvalidArgumentError: An argument is invalid, or `shared_name` is in use with a different
            declaration.
    """

    def __init__(
        self,
        capacity: int | None,
        min_after_dequeue: int,
        dtypes: Any,
        shapes: Any = None,
        names: Any = None,
        seed: int | None = None,
        shared_name: str | None = None,
        name: str = "random_shuffle_queue",
        *,
        deterministic: bool = False,
        memory_limit: int | None = None,
        padding_values: Any = None,
        pad_to_multiple: int | None = None,
    ) -> None:
        spec = _make_spec(name, dtypes, shapes, names)
        padding = make_padding(spec, padding_values, pad_to_multiple)
        queue_options = make_queue_options(
            spec.display_name,
            QueueOrder.RANDOM,
            capacity,
            memory_limit,
            min_after_dequeue,
            seed,
            deterministic,
        )
        super().__init__(spec, padding, queue_options, name, shared_name)

    @classmethod
    def like(
        cls,
        example: Any,
        capacity: int | None,
        min_after_dequeue: int,
        *,
        pad_axes: Sequence[int] = (),
        **options: Any,
    ) -> Self:
        """Create a shuffle queue for elements with the dtypes and structure of `example`.

        Args:
            example: A sample element: an array or scalar, or a nested structure of them.
            capacity: The maximum number of stored elements. None or a negative number means no
                limit.
            min_after_dequeue: The number of elements that must remain after a dequeue while the
                queue is open.
            pad_axes: The axes of each component whose sizes may vary between elements.
            **options: Other keyword arguments of the constructor, except `names`.

        Returns:
            An empty queue, whose elements and batches have the structure of `example`.

        Raises:
            InvalidArgumentError: No dtype or shape can be inferred from `example`, or another
                argument is invalid.
            TypeError: `example` contains an object that cannot be copied.
        """
        return cls(capacity, min_after_dequeue, _ExampleDeclaration(example, pad_axes), **options)


class PrivateQueue(FIFOQueue):
    """A FIFO queue that is internal to another component, and is omitted from reports."""

    _is_observed = False
