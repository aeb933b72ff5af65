"""Stacking and padding a list of elements into a batch, by passing them through a queue."""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tfqueues._specs.conversion import Array
from tfqueues._specs.element import ElementSpec, infer_spec, prefix_errors
from tfqueues._specs.padding import make_padding
from tfqueues._specs.queue_options import QueueOrder, make_queue_options
from tfqueues._specs.shapes import Shape, as_shape, format_shape
from tfqueues._specs.sparse import SparseTensor
from tfqueues._specs.structure import Node
from tfqueues._specs.tree import map_leaves
from tfqueues.data._kernels.blocks import find_representatives, has_same_spec
from tfqueues.data._pipeline.promotion import cast_exactly, may_hold_rounded_integers
from tfqueues.data._pipeline.sparse import stack_sparse
from tfqueues.errors import InvalidArgumentError
from tfqueues.resources import QueueBase


@dataclass(frozen=True)
class PaddingOptions:
    """The `padded_shapes` and `padding_values` arguments of tf.data."""

    shapes: Any
    values: Any

    def __repr__(self) -> str:
        # Pipeline signatures store this text.
        return f"Pads(shapes={self.shapes!r}, values={self.values!r})"


def as_padded_shape(declared: Any) -> Shape:
    """Convert a tf.data shape, in which -1 is unknown and a single size means a vector."""
    sizes = [declared] if declared is None or isinstance(declared, int | np.integer) else declared
    return as_shape([None if size == -1 else size for size in sizes])


class Collator:
    """Collates lists of elements. Each batch's spec is inferred from its own elements only.

    Args:
        display_name: The prefix of error messages.
        padding: The padding options, or None if all elements must have the same shapes.
        padded_length: The size to which unknown dimensions are padded. None is the batch's maximum.
    """

    def __init__(
        self,
        display_name: str,
        padding: PaddingOptions | None = None,
        padded_length: int | None = None,
    ) -> None:
        self._display_name = display_name
        self._padding = padding
        self._padded_length = padded_length
        # The collator of the previous batch, and one of that batch's elements.
        self._cached_collator: _SpecCollator | None = None
        self._cached_example: Any = None

    def __call__(self, elements: list[Any]) -> Any:
        examples = find_representatives(elements)
        # A validation error leaves elements in the queue, so the cache is refilled only on success.
        collator, self._cached_collator = self._cached_collator, None
        if (
            collator is None
            or len(examples) > 1
            or not has_same_spec(self._cached_example, examples[0], not self._padding)
        ):
            spec = _infer_common_spec(self._display_name, examples)
            if _has_sparse_component(spec.structure):
                boxed = [map_leaves(_box_sparse, item, is_leaf=_is_sparse) for item in elements]
                return map_leaves(_stack_boxed_sparse, self(boxed))
            collator = _SpecCollator(spec, self._padding, self._padded_length)
        batch = collator.collate_elements(elements)
        if len(examples) == 1:
            self._cached_collator, self._cached_example = collator, examples[0]
        else:
            collator.check_promoted_integers(elements, batch)
        return batch


class _BoxedSparseTensor:
    """Makes a queue store a sparse tensor as one object, instead of stacking its three arrays."""

    def __init__(self, tensor: SparseTensor) -> None:
        self.tensor = tensor


def _is_sparse(value: Any) -> bool:
    return type(value) is SparseTensor


def _has_sparse_component(node: Node) -> bool:
    return node.container is SparseTensor or any(map(_has_sparse_component, node.children))


def _box_sparse(leaf: Any) -> Any:
    return _BoxedSparseTensor(leaf) if _is_sparse(leaf) else leaf


def _stack_boxed_sparse(array: Array) -> Any:
    is_boxed = type(array.flat[0] if array.size else None) is _BoxedSparseTensor
    return stack_sparse([box.tensor for box in array]) if is_boxed else array


def _infer_common_spec(display_name: str, examples: list[Any]) -> ElementSpec:
    """Return the spec of the first example, with numeric dtypes promoted to fit the others."""
    infer_example_spec = partial(infer_spec, display_name, list_is_array=True, infers_objects=True)
    specs = []
    for example in examples:
        with suppress(InvalidArgumentError):  # An empty list takes its dtype from other examples.
            specs.append(infer_example_spec(example))
    first = specs[0] if specs else infer_example_spec(examples[0])
    components = list(first.components)
    for spec in specs[1:]:
        for index, other in enumerate(spec.components if spec.structure == first.structure else ()):
            dtypes = components[index].dtype, other.dtype
            if other.is_opaque:
                components[index] = other
            elif all(dtype.kind in "biufc" for dtype in dtypes):
                components[index] = replace(components[index], dtype=np.result_type(*dtypes))
    return replace(first, components=tuple(components))


class _CollationQueue(QueueBase):
    _is_observed = False


class _SpecCollator:
    """Collates elements of one spec."""

    def __init__(
        self, spec: ElementSpec, padding: PaddingOptions | None, padded_length: int | None
    ) -> None:
        # Empty unless a dimension is padded to a fixed size, which the queue does not do.
        self._target_shapes: list[Shape] = []
        padding_values = None
        if padding is not None:
            shapes = _get_target_shapes(spec, padding.shapes, padded_length)
            spec = spec.with_shapes([(None,) * len(shape) for shape in shapes])
            padding_values = padding.values if any(shapes) else None
            if any(size is not None for shape in shapes for size in shape):
                self._target_shapes = shapes
        self._spec, self._padding = spec, make_padding(spec, padding_values)
        options = make_queue_options(spec.display_name, QueueOrder.ARRIVAL, None, None)
        self._queue = _CollationQueue(spec, self._padding, options, spec.display_name, None)

    def collate_elements(self, elements: list[Any]) -> Any:
        structure, queue = self._spec.structure, self._queue
        # A single component is wrapped in a tuple, or a list of numbers would be many components.
        deque(map(queue.enqueue, zip(elements) if structure.container is None else elements), 0)
        batch = queue.dequeue_many(len(elements))
        if not self._target_shapes:
            return batch
        arrays = enumerate(structure.flatten(batch, self._spec.display_name))
        return structure.unflatten(self._pad_component(index, array) for index, array in arrays)

    def check_promoted_integers(self, elements: list[Any], batch: Any) -> None:
        """Raise if promotion to a floating-point dtype has rounded an integer of `elements`."""
        flatten = partial(self._spec.structure.flatten, error_prefix=self._spec.display_name)
        is_leaf = self._spec.structure.container is None
        for index, array in enumerate(flatten(batch)):
            for element in elements if may_hold_rounded_integers(array) else ():
                values = np.asarray(element if is_leaf else list(flatten(element))[index])
                try:
                    cast_exactly(values, array.dtype)
                except ValueError as error:
                    message = self._spec.components[index].format_error(f"the common dtype {error}")
                    raise InvalidArgumentError(message) from None

    def _pad_component(self, index: int, array: Array) -> Array:
        """Pad the rows of `array` to the target shape of the component `index`."""
        target_shape, row_shape = self._target_shapes[index], array.shape[1:]
        padded_shape = tuple(
            size if target_size is None else target_size
            for size, target_size in zip(row_shape, target_shape, strict=True)
        )
        if padded_shape == row_shape:
            return array
        if any(map(int.__gt__, row_shape, padded_shape)):
            problem = (
                f"cannot pad {format_shape(row_shape)} to the smaller {format_shape(target_shape)}"
            )
            raise InvalidArgumentError(self._spec.components[index].format_error(problem))
        return pad_batch(array, padded_shape, self._padding.fill_values[index])


def pad_batch(batch: Array, row_shape: Sequence[int], fill_value: Any) -> Array:
    """Return a copy of `batch` in which each row is padded to `row_shape`."""
    padded = np.full((len(batch), *row_shape), fill_value, batch.dtype)
    padded[tuple(map(slice, batch.shape))] = batch
    return padded


def _get_target_shapes(
    spec: ElementSpec, padded_shapes: Any, padded_length: int | None
) -> list[Shape]:
    """Return the padded shape of each component. A size of None is the batch's maximum."""
    ranks = [len(component.shape or ()) for component in spec.components]
    if padded_shapes is None:
        return [tuple(None if axis else padded_length for axis in range(rank)) for rank in ranks]
    error_prefix = f"{spec.display_name}, padded_shapes"
    declared_shapes = list(spec.structure.flatten(padded_shapes, error_prefix))
    with prefix_errors(error_prefix):
        shapes = list(map(as_padded_shape, declared_shapes))
    for component, shape, rank in zip(spec.components, shapes, ranks, strict=True):
        if len(shape) != rank:
            problem = f"{component} cannot be padded to {format_shape(shape)}"
            raise InvalidArgumentError(component.format_error(problem))
    return [tuple(padded_length if size is None else size for size in shape) for shape in shapes]
