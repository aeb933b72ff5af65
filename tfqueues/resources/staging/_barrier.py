"""`Barrier`, which joins components by key and returns complete elements in batches."""

from typing import Any, ClassVar

from tfqueues._specs.element import make_declared_spec, prefix_errors
from tfqueues._specs.methods import MethodSpec, MethodTable
from tfqueues._specs.shapes import as_shapes
from tfqueues._specs.statistics import register_observable
from tfqueues.errors import InvalidArgumentError
from tfqueues.resources._containers import get_or_create_store
from tfqueues.resources.staging._base import KeyedStagingResource
from tfqueues.resources.staging._components import make_limits
from tfqueues.resources.staging._kernels.barrier import BarrierCore, BarrierStore


class Barrier(BarrierCore, KeyedStagingResource):
    """A map from string keys to elements whose components are inserted separately.

    All methods are thread-safe.

    Args:
        types: The dtype of each component.
        shapes: The fully known shape of each component. If None, the first insert of a component
            fixes its shape.
        shared_name: If given, all instances with this name in the current container share one
            state.
        name: Name in error messages and reports.
        max_incomplete: Maximum number of incomplete keys. 0 or None means no limit.

    Raises:
        InvalidArgumentError: A shape has an unknown or zero dimension, `max_incomplete` is
            negative, or `shared_name` is in use with different arguments.
    """

    _kind = "barrier"
    _method_specs: ClassVar[MethodTable] = {
        "insert_many": MethodSpec(copies_arguments=True),
        "take_many": MethodSpec(restore_method="_restore_take"),
    }

    def __init__(
        self,
        types: Any,
        shapes: Any = None,
        shared_name: str | None = None,
        name: str = "barrier",
        *,
        max_incomplete: int | None = 0,
    ) -> None:
        display_name = f"Barrier {name!r}"
        with prefix_errors(display_name):
            shapes = None if shapes is None else as_shapes(shapes)
        spec = make_declared_spec(display_name, types, shapes, None)
        for component in spec.components:
            if not all(component.shape or ()):
                problem = f"expected a fully known shape with no zero dimension, got {component}"
                raise InvalidArgumentError(component.format_error(problem))
        limits = make_limits(display_name, max_incomplete=max_incomplete)
        declaration = {"class": "Barrier", "elements": str(spec), **vars(limits)}
        super().__init__(
            get_or_create_store(
                shared_name, lambda: declaration, lambda: BarrierStore(spec, limits)
            )
        )
        self._name, self._limits = name, limits
        register_observable(self)

    def _restore_take(self, batch: Any, serial: int, *args: Any, **kwargs: Any) -> None:
        self._store.requeue(batch, serial)

    def _save(self) -> Any:
        return self._store.save(), self._store.get_insert_state()

    def _load(self, contents: Any) -> None:
        self._store.load(*contents)

    def close(self, cancel_pending_enqueues: bool = False) -> None:
        """Reject new keys. Closing a closed barrier is allowed.

        Complete keys can still be taken.

        Args:
            cancel_pending_enqueues: If True, discard the incomplete keys and reject all inserts. If
                False, the incomplete keys can still be completed.
        """
        if cancel_pending_enqueues:
            self._store.check_owner_process().close_immediately(None)
        else:
            self._store.check_owner_process().close_to_new_keys()
