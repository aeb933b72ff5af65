"""`TensorArray`: its constructor, gradient arrays, state and other infrequently called methods."""

from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import accumulate, pairwise
from typing import Any, ClassVar, Self

import numpy as np

from tfqueues._specs.component import Component
from tfqueues._specs.conversion import Array
from tfqueues._specs.dtypes import DType, as_dtype, get_dtype_name
from tfqueues._specs.element import make_declared_spec, prefix_errors
from tfqueues._specs.methods import MethodSpec, MethodTable
from tfqueues._specs.padding import make_padding
from tfqueues._specs.shapes import Shape, as_shape, format_shape
from tfqueues._specs.state_dict import State
from tfqueues._specs.statistics import (
    ResourceStatistics,
    get_wait_statistics,
    mark_gauge,
    register_observable,
)
from tfqueues._specs.vectors import as_integers
from tfqueues._utils.arguments import as_count
from tfqueues.errors import FailedPreconditionError, InvalidArgumentError
from tfqueues.resources._base import Closable
from tfqueues.resources._containers import get_or_create_store
from tfqueues.resources.arrays._kernels.store import TensorArrayStore
from tfqueues.resources.arrays._kernels.tensor_array import (
    TensorArrayCore,
    get_gradient_stores,
    get_slot_shape,
    load_slots,
    move_slots,
    restore_slot,
    save_slots,
)


@dataclass(frozen=True)
class TensorArrayStatistics(ResourceStatistics):
    """Statistics of a `TensorArray`."""

    size: int = field(metadata=mark_gauge("size"))
    """Number of slots."""
    stored: int
    """Number of slots that are written and not cleared."""
    producers_waiting: int
    """Always 0, because writes never wait."""
    consumers_waiting: int
    """Number of blocked `read` calls."""


class TensorArray(TensorArrayCore, Closable):
    """An array of indexed slots, each of which can be written once.

    All methods are thread-safe, and a call that raises changes nothing.

    Args:
        dtype: The dtype of the elements.
        size: The initial number of slots. It is required, and may be 0.
        dynamic_size: Whether a write past the end grows the array. None means False.
        clear_after_read: Whether a read frees its slot, so that each slot can be read once. None
            means True.
        tensor_array_name: Name in error messages and reports.
        infer_shape: Whether the first write fixes the shape of all elements.
        element_shape: The shape of the elements, with None for unknown dimensions, or None for any
            shape.
        shared_name: If given, all instances with this name in the current container share one
            state.

    Raises:
        InvalidArgumentError: `size` is None or negative, or `shared_name` is in use with different
            arguments.
    """

    _kind = "TensorArray"
    _method_specs: ClassVar[MethodTable] = {
        "write": MethodSpec(copies_arguments=True),
        "read": MethodSpec(restore_method="_restore_read"),
        "stack": MethodSpec(restore_method="_restore_rows"),
        "gather": MethodSpec(restore_method="_restore_rows"),
        "concat": MethodSpec(restore_method="_restore_concat"),
    }

    def __init__(
        self,
        dtype: Any,
        size: int | None = None,
        dynamic_size: bool | None = None,
        clear_after_read: bool | None = None,
        tensor_array_name: str | None = None,
        *,
        infer_shape: bool = True,
        element_shape: Any = None,
        shared_name: str | None = None,
    ) -> None:
        name = tensor_array_name or "tensor_array"
        display_name = f"TensorArray {name!r}"
        if size is None:
            raise InvalidArgumentError(
                f"{display_name}: size is required; a dynamic array can have size=0."
            )
        slot_count = as_count(size, f"{display_name}: size")
        with prefix_errors(display_name):
            # A `tf.TensorShape` of unknown rank is not iterable.
            has_unknown_rank = element_shape is None or getattr(element_shape, "rank", 0) is None
            dtype_and_shape = as_dtype(dtype), None if has_unknown_rank else as_shape(element_shape)
        component, zero = _make_component_and_zero(display_name, *dtype_and_shape)
        is_dynamic, infer_shape = bool(dynamic_size), bool(infer_shape)
        clear_after_read = clear_after_read is None or bool(clear_after_read)

        def get_declaration() -> dict[str, object]:
            return {
                "class": "TensorArray",
                "elements": str(component),
                "size": slot_count,
                "dynamic_size": is_dynamic,
                "clear_after_read": clear_after_read,
                "infer_shape": infer_shape,
            }

        create_store = partial(
            TensorArrayStore, component, zero, slot_count, is_dynamic, clear_after_read, infer_shape
        )
        super().__init__(get_or_create_store(shared_name, get_declaration, create_store))
        self._name, self._create_store = name, create_store
        register_observable(self)

    def _restore_read(self, value: Any, _serial: int, index: int, timeout: object = None) -> None:
        if get_slot_shape(self._store, index) == ():
            scalar, value = value, np.empty((), self._store.column.component.dtype)
            value[()] = scalar
        restore_slot(self._store, index, np.asarray(value))

    def _restore_rows(self, rows: Any, _serial: int, indices: Any = None) -> None:
        for row, index in enumerate(range(len(rows)) if indices is None else indices):
            restore_slot(self._store, index, rows[row, ...])

    def _restore_concat(self, values: Any, _serial: int) -> None:
        start = 0
        for index in range(self._store.size):
            shape = get_slot_shape(self._store, index)
            if shape and start + shape[0] <= len(values):
                restore_slot(self._store, index, values[start : start + shape[0]])
                start += shape[0]

    def _get_declaration(self) -> State:
        if not hasattr(self, "_create_store"):
            raise FailedPreconditionError(
                f"{self._store.display_name} is a gradient array. "
                "It is saved and loaded with its forward array."
            )
        _, _, size, is_dynamic, clear_after_read, infer_shape = self._create_store.args
        return {
            "elements": str(self._store.column.component),
            "size": None if is_dynamic else size,
            "clear_after_read": clear_after_read,
            "infer_shape": infer_shape,
        }

    def _save(self) -> Any:
        gradients = get_gradient_stores(self._store).items()
        saved_gradients = {
            source: (store.shape_prefix, save_slots(store)) for source, store in gradients
        }
        return save_slots(self._store), saved_gradients

    def _load(self, contents: Any) -> None:
        saved_forward, saved_gradients = contents
        # Load into a new array first, so that a failure changes nothing.
        new_array = self._from_store(self._create_store(), self.name)
        load_slots(new_array._store, saved_forward)
        for source, (shape_prefix, saved_gradient) in saved_gradients.items():
            load_slots(new_array.grad_with_shape(source, shape_prefix)._store, saved_gradient)
        move_slots(new_array._store, self._store)

    @staticmethod
    def _from_store(store: TensorArrayStore, name: str) -> "TensorArray":
        """Return an unregistered `TensorArray` that uses `store`."""
        array = TensorArray.__new__(TensorArray)
        array._name = name
        TensorArrayCore.__init__(array, store)
        return array

    @property
    def name(self) -> str:
        """The name in error messages and reports."""
        return self._name

    @property
    def dtype(self) -> DType:
        """The dtype of the elements."""
        return self._store.column.component.dtype

    @property
    def element_shape(self) -> Shape | None:
        """The declared or inferred shape of the elements, or None if the rank is unknown."""
        common_shape = self._store.check_owner_process().shapes.common_shape
        return (
            self._store.column.component.shape
            if common_shape is None
            else self._store.shape_prefix + common_shape
        )

    @property
    def dynamic_size(self) -> bool:
        """Whether the array can still grow. Creating a gradient array makes this False."""
        return self._store.check_owner_process().is_dynamic

    def size(self) -> int:
        """Count the slots.

        Returns:
            The number of slots, including those that are unwritten or cleared.

        Raises:
            InvalidArgumentError: The array is dynamic and closed.
        """
        store = self._store.check_owner_process()
        if store.closed and store.is_dynamic:
            raise InvalidArgumentError(f"{store.display_name} is closed.")
        return store.size

    def identity(self) -> Self:
        """Return this array. The method exists for compatibility with TensorFlow.

        Returns:
            This array.
        """
        self._store.check_owner_process()
        return self

    def split(self, value: Any, lengths: Any) -> Self:
        """Split `value` along its first axis, and write piece `i` to slot `i`.

        Args:
            value: The array to split.
            lengths: The length of each piece. There must be one for each slot, or more if the array
                is dynamic. Unequal lengths require `infer_shape=False`.

        Returns:
            This array.

        Raises:
            InvalidArgumentError: `lengths` does not match `value` or the slot count, a slot was
                already written or read, a shape does not match, or the array is closed.
        """
        store = self._store.check_owner_process()
        sizes = as_integers(lengths, f"{store.display_name}: lengths").tolist()
        component = store.column.component
        shape = (None, *component.shape[1:]) if component.shape else None
        if shape is None and component.dtype.kind == "O":
            shape = (None,)
        array = replace(component, shape=shape).convert(value)
        if array.ndim == 0 or sum(sizes) != len(array) or min(sizes, default=0) < 0:
            raise InvalidArgumentError(
                f"{store.display_name}: the lengths {sizes} do not partition the first axis "
                f"of the shape {list(array.shape)}."
            )
        if len(sizes) < store.size or (len(sizes) > store.size and not store.is_dynamic):
            raise InvalidArgumentError(
                f"{store.display_name}: expected {store.size} lengths, got {len(sizes)}."
            )
        self._write_pieces(
            [array[start:stop] for start, stop in pairwise(accumulate(sizes, initial=0))]
        )
        return self

    def grad(self, source: str) -> "TensorArray":
        """Return the gradient array named `source`, and stop this array from growing.

        In a gradient array, writes to the same slot are summed, and a read always clears its slot.

        Args:
            source: The name of the gradient array.

        Returns:
            The gradient array. All calls with the same `source` return arrays that share one state.

        Raises:
            InvalidArgumentError: This array is closed or is a gradient array, or `source` is in use
                with a different `shape_to_prepend`.
            TypeError: `source` is not a string.
        """
        return self.grad_with_shape(source, ())

    def grad_with_shape(self, source: str, shape_to_prepend: Any) -> "TensorArray":
        """Return a gradient array, as `grad` does, whose elements have extra leading axes.

        Args:
            source: The name of the gradient array.
            shape_to_prepend: The dimensions that precede the shape of each forward element.

        Returns:
            The gradient array. All calls with the same `source` return arrays that share one state.

        Raises:
            InvalidArgumentError: This array is closed or is a gradient array, or `source` is in use
                with a different `shape_to_prepend`.
            TypeError: `source` is not a string.
        """
        store = self._store.check_owner_process()
        if not isinstance(source, str):
            raise TypeError(f"{store.display_name}: source must be a string, got {source!r}.")
        name = f"{self.name}/{source}"
        component = store.column.component
        with prefix_errors(f"{store.display_name}, shape_to_prepend"):
            shape_prefix = tuple(
                as_count(size, "each dimension") for size in as_shape(shape_to_prepend)
            )
            shape = None if component.shape is None else as_shape(shape_prefix + component.shape)
        component = Component(f"TensorArray {name!r}", component.label, component.dtype, shape)
        gradient = self._from_store(store.create_gradient(component, shape_prefix), name)
        gradient_store = store.register_gradient(source, gradient._store)
        if gradient_store is gradient._store:
            return gradient
        if gradient_store.shape_prefix != shape_prefix:
            raise InvalidArgumentError(
                f"{gradient_store.display_name} prepends the shape "
                f"{list(gradient_store.shape_prefix)}, got {list(shape_prefix)}."
            )
        return self._from_store(gradient_store, name)

    def statistics(self) -> TensorArrayStatistics:
        """Return a snapshot of the counters.

        Returns:
            The current numbers of slots, stored values and blocked reads.
        """
        store = self._store.check_owner_process()
        stored_count = 0 if store.closed else store.stored_count
        return TensorArrayStatistics(
            store.size, stored_count, 0, store.count_blocked_readers(), **get_wait_statistics(store)
        )

    def __repr__(self) -> str:
        elements = get_dtype_name(self.dtype) + format_shape(self.element_shape)
        occupancy = f"{self.statistics().stored}/{self._store.size}"
        state = "closed" if self.is_closed() else "open"
        return f"<TensorArray {self.name!r} of {elements}, {occupancy}, {state}>"


# Cached, because a training loop creates the same arrays at every step.
@lru_cache(maxsize=256)
def _make_component_and_zero(
    display_name: str, dtype: DType, shape: Shape | None
) -> tuple[Component, Array]:
    spec = make_declared_spec(display_name, [dtype], [shape], None)
    return spec.components[0], make_padding(spec).fill_values[0]
