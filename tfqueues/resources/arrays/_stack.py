"""`Stack` and its statistics."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from tfqueues._specs.dtypes import DType
from tfqueues._specs.element import make_declared_spec
from tfqueues._specs.methods import MethodSpec, MethodTable
from tfqueues._specs.state_dict import State
from tfqueues._specs.statistics import (
    ResourceStatistics,
    get_wait_statistics,
    mark_gauge,
    register_observable,
)
from tfqueues._utils.arguments import UNBOUNDED, as_count, as_integer
from tfqueues.resources._base import Closable
from tfqueues.resources._containers import get_or_create_store
from tfqueues.resources.arrays._kernels.stack import StackCore, StackStore


@dataclass(frozen=True)
class StackStatistics(ResourceStatistics):
    """Statistics of a `Stack`."""

    size: int = field(metadata=mark_gauge("size"))
    """Number of stored elements."""
    producers_waiting: int = 0
    """Always 0, because `push` never waits."""
    consumers_waiting: int = 0
    """Always 0, because `pop` never waits."""


class Stack(StackCore, Closable):
    """A last-in, first-out store of arrays that have one dtype and any shape.

    All methods are thread-safe, and none waits. Closing the stack frees the stored elements.

    Args:
        max_size: Maximum number of elements. None or a negative number means no limit.
        elem_type: The dtype of the elements.
        stack_name: Name in error messages and reports.
        shared_name: If given, all instances with this name in the current container share one
            state.

    Raises:
        InvalidArgumentError: `shared_name` is in use with different arguments.
    """

    _kind = "stack"
    _method_specs: ClassVar[MethodTable] = {
        "push": MethodSpec(copies_arguments=True, returns_argument=True),
        "pop": MethodSpec(restore_method="_restore_pop"),
    }

    def __init__(
        self,
        max_size: int | None,
        elem_type: Any,
        stack_name: str = "stack",
        *,
        shared_name: str | None = None,
    ) -> None:
        display_name = f"Stack {stack_name!r}"
        parameter_name = f"{display_name}: max_size"
        if max_size is not None:
            max_size = (
                None
                if as_integer(max_size, parameter_name) < 0
                else as_count(max_size, parameter_name)
            )
        spec = make_declared_spec(display_name, [elem_type], None, None)
        super().__init__(
            get_or_create_store(
                shared_name,
                lambda: {"class": "Stack", "elements": str(spec), "max_size": max_size},
                lambda: StackStore(spec, UNBOUNDED if max_size is None else max_size),
            )
        )
        self._spec, self._name, self._max_size = spec, stack_name, max_size
        register_observable(self)

    def _restore_pop(self, value: Any, serial: int) -> None:
        self._store.requeue(value, serial)

    def _get_declaration(self) -> State:
        return {"elements": str(self._spec)}

    def _load(self, contents: Any) -> None:
        self._store.load(self._spec, contents)

    @property
    def name(self) -> str:
        """The name in error messages and reports."""
        return self._name

    @property
    def dtype(self) -> DType:
        """The dtype of the elements."""
        return self._spec.components[0].dtype

    @property
    def max_size(self) -> int | None:
        """The maximum number of elements, or None for no limit."""
        return self._max_size

    def statistics(self) -> StackStatistics:
        """Return a snapshot of the counters.

        Returns:
            The current size.
        """
        return StackStatistics(len(self), **get_wait_statistics(self._store))

    def __repr__(self) -> str:
        max_size = "unbounded" if self.max_size is None else self.max_size
        state = "closed" if self.is_closed() else "open"
        return f"<Stack {self.name!r} of {self._spec}, {len(self)}/{max_size}, {state}>"
