"""The public accumulators, which sum the gradients of many workers and drop stale ones."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from tfqueues._specs.dtypes import as_dtype
from tfqueues._specs.element import ElementSpec, infer_spec, make_declared_spec, prefix_errors
from tfqueues._specs.methods import MethodSpec, MethodTable
from tfqueues._specs.shapes import as_shape
from tfqueues._specs.state_dict import State
from tfqueues._specs.statistics import (
    ResourceStatistics,
    get_wait_statistics,
    mark_cumulative,
    mark_gauge,
    register_observable,
)
from tfqueues.errors import InvalidArgumentError
from tfqueues.resources._base import Failable
from tfqueues.resources._containers import get_or_create_store
from tfqueues.resources.accumulators._gradients import check_summable
from tfqueues.resources.accumulators._kernels.dense_sum import (
    DenseAccumulatorCore,
    DenseAccumulatorStore,
)
from tfqueues.resources.accumulators._kernels.sparse_sum import (
    SparseAccumulatorCore,
    SparseAccumulatorStore,
)
from tfqueues.resources.accumulators._kernels.store import AccumulatorCore, AccumulatorStore


@dataclass(frozen=True)
class AccumulatorStatistics(ResourceStatistics):
    """Statistics of an accumulator."""

    accumulated: int = field(metadata=mark_gauge("size"))
    """Number of gradients in the current sum."""
    global_step: int
    """The current step."""
    applied: int = field(metadata=mark_cumulative("throughput"))
    """Total number of gradients that were added."""
    dropped: int = field(metadata=mark_cumulative())
    """Total number of gradients that were dropped as stale."""
    takes: int = field(metadata=mark_cumulative())
    """Total number of completed takes."""
    producers_waiting: int
    """Number of blocked calls that apply a gradient."""
    consumers_waiting: int
    """Number of blocked calls that take the result."""


class AccumulatorBase(AccumulatorCore, Failable):
    """The properties and infrequently called methods of both accumulators."""

    _method_specs: ClassVar[MethodTable] = {
        "apply_grad": MethodSpec(copies_arguments=True),
        "take_grad": MethodSpec(restore_method="_restore_take"),
        "take_indexed_slices_grad": MethodSpec(restore_method="_restore_take"),
    }

    def _initialize(
        self,
        spec: ElementSpec,
        shared_name: str | None,
        name: str,
        reduction_type: str,
        create_store: Callable[[bool], AccumulatorStore],
    ) -> None:
        """Validate the arguments and attach the store, which `create_store(is_mean)` creates."""
        if reduction_type not in ("MEAN", "SUM"):
            raise InvalidArgumentError(
                f"{spec.display_name}: reduction_type must be 'MEAN' or 'SUM', "
                f"got {reduction_type!r}."
            )
        for component in spec.components:
            check_summable(component)

        def get_declaration() -> dict[str, object]:
            return {
                "class": type(self).__name__,
                "gradients": str(spec),
                "reduction_type": reduction_type,
            }

        store = get_or_create_store(
            shared_name, get_declaration, lambda: create_store(reduction_type == "MEAN")
        )
        AccumulatorCore.__init__(self, store)
        self._spec = spec
        self._name = name
        self._reduction_type = reduction_type
        register_observable(self)

    def _get_declaration(self) -> State:
        return {"gradients": str(self._spec)}

    @property
    def name(self) -> str:
        """The name in error messages and reports."""
        return self._name

    @property
    def dtype(self) -> Any:
        """The dtype of the gradient, or a list of its leaves' dtypes if it is nested."""
        dtypes = [component.dtype for component in self._spec.components]
        return dtypes if self._spec.structure.container else dtypes[0]

    @property
    def global_step(self) -> int:
        """The current step. A gradient with a smaller `local_step` is dropped."""
        return self._store.check_owner_process().step

    def statistics(self) -> AccumulatorStatistics:
        """Return a snapshot of the counters.

        Returns:
            The current counts and step, and the totals since construction.
        """
        return AccumulatorStatistics(
            **self._store.check_owner_process().get_counts(), **get_wait_statistics(self._store)
        )

    def close(self) -> None:
        """Reject further gradients, and wake the blocked calls.

        `take_grad(1)` still returns the gradients that were accumulated. Closing a closed
        accumulator has no effect.
        """
        self._store.check_owner_process().close_immediately(None)

    def __repr__(self) -> str:
        state = self._describe_state()
        return (
            f"<{type(self).__name__} {self.name!r}, {self._reduction_type} of {self._spec}, "
            f"{self.num_accumulated()} at step {self.global_step}, {state}>"
        )


class ConditionalAccumulator(DenseAccumulatorCore, AccumulatorBase):
    """Accumulates the mean or sum of dense gradients. All methods are thread-safe.

    Args:
        dtype: float16, bfloat16, float32 or float64. 16-bit floats are summed in float32.
        shape: The shape of a gradient, with None for unknown dimensions, or None for any shape. The
            first gradient after each take fixes the unknown dimensions until the next take.
        shared_name: If given, all instances with this name in the current container share one
            state.
        name: Name in error messages and reports.
        reduction_type: "MEAN" or "SUM".

    Raises:
        InvalidArgumentError: A dtype is numeric but not supported, `reduction_type` is invalid, or
            `shared_name` is in use with different arguments.
        TypeError: A dtype is not numeric.
    """

    _kind = "dense accumulator"

    def __init__(
        self,
        dtype: Any,
        shape: Any = None,
        shared_name: str | None = None,
        name: str = "conditional_accumulator",
        reduction_type: str = "MEAN",
    ) -> None:
        spec = _make_single_component_spec(name, dtype, shape)
        self._initialize(
            spec,
            shared_name,
            name,
            reduction_type,
            lambda is_mean: DenseAccumulatorStore(spec, is_mean),
        )

    @classmethod
    def like(
        cls,
        example: Any,
        *,
        shared_name: str | None = None,
        name: str = "conditional_accumulator",
        reduction_type: str = "MEAN",
    ) -> Self:
        """Create an accumulator for gradients with the structure of `example`.

        All arrays of a nested gradient are applied atomically.

        Args:
            example: An array or a nested structure of arrays, which defines the dtypes and shapes.
            shared_name: If given, all instances with this name in the current container share one
                state.
            name: Name in error messages and reports.
            reduction_type: "MEAN" or "SUM".

        Returns:
            The new accumulator.

        Raises:
            InvalidArgumentError: A dtype is numeric but not supported, `reduction_type` is invalid,
                or `shared_name` is in use with different arguments.
            TypeError: A dtype is not numeric.
        """
        spec = infer_spec(
            _make_display_name(name), example, list_is_array=True, marks_opaque_fields=False
        )
        self = cls.__new__(cls)
        self._initialize(
            spec,
            shared_name,
            name,
            reduction_type,
            lambda is_mean: DenseAccumulatorStore(spec, is_mean),
        )
        return self


class SparseConditionalAccumulator(SparseAccumulatorCore, AccumulatorBase):
    """Accumulates the mean or sum of sparse gradients. All methods are thread-safe.

    Each gradient has values for some rows of a dense array, and only those rows are stored.

    Args:
        dtype: float16, bfloat16, float32 or float64. 16-bit floats are summed in float32.
        shape: The shape of the dense array, with None for unknown dimensions, or None for any
            shape.
        shared_name: If given, all instances with this name in the current container share one
            state.
        name: Name in error messages and reports.
        reduction_type: "MEAN" or "SUM".

    Raises:
        InvalidArgumentError: A dtype is numeric but not supported, `reduction_type` is invalid, or
            `shared_name` is in use with different arguments.
        TypeError: A dtype is not numeric.
    """

    _kind = "sparse accumulator"

    def __init__(
        self,
        dtype: Any,
        shape: Any = None,
        shared_name: str | None = None,
        name: str = "sparse_conditional_accumulator",
        reduction_type: str = "MEAN",
    ) -> None:
        spec = _make_single_component_spec(name, dtype, shape)
        [component] = spec.components
        self._initialize(
            spec,
            shared_name,
            name,
            reduction_type,
            lambda is_mean: SparseAccumulatorStore(component, is_mean),
        )


def _make_display_name(name: str) -> str:
    return f"Accumulator {name!r}"


def _has_unknown_rank(shape: Any) -> bool:
    """Return whether `shape` is None or a TensorFlow shape of unknown rank."""
    return shape is None or getattr(shape, "rank", 0) is None


def _make_single_component_spec(name: str, dtype: Any, shape: Any) -> ElementSpec:
    with prefix_errors(_make_display_name(name)):
        dtypes, shapes = [as_dtype(dtype)], None if _has_unknown_rank(shape) else [as_shape(shape)]
    return make_declared_spec(_make_display_name(name), dtypes, shapes, None)
