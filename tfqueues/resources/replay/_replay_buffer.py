"""`ReplayBuffer` and its statistics."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from tfqueues._specs.dtypes import DType
from tfqueues._specs.element import ElementSpec, infer_spec, make_declared_spec, prefix_errors
from tfqueues._specs.methods import MethodSpec, MethodTable
from tfqueues._specs.shapes import Shape, as_shapes, with_unknown_axes
from tfqueues._specs.state_dict import State
from tfqueues._specs.statistics import (
    ResourceStatistics,
    get_wait_statistics,
    mark_cumulative,
    mark_gauge,
    register_observable,
)
from tfqueues._utils.arguments import as_count, as_integer
from tfqueues.errors import InvalidArgumentError
from tfqueues.resources._base import Closable, Failable
from tfqueues.resources._containers import get_or_create_store
from tfqueues.resources.replay._kernels.replay_buffer import ReplayBufferCore
from tfqueues.resources.replay._kernels.store import ReplayStore
from tfqueues.resources.replay._trajectory_spec import make_trajectory_spec


@dataclass(frozen=True)
class ReplayStatistics(ResourceStatistics):
    """Statistics of a `ReplayBuffer`."""

    size: int = field(metadata=mark_gauge("size"))
    """Number of stored elements."""
    nbytes: int
    """Bytes of the stored elements. A shared frame counts once."""
    added: int = field(metadata=mark_cumulative())
    """Total number of elements that were added."""
    evicted: int = field(metadata=mark_cumulative())
    """Total number of elements that were evicted."""
    sampled: int = field(metadata=mark_cumulative("throughput"))
    """Total number of elements that were sampled. Each step of a sequence counts."""
    producers_waiting: int
    """Number of adds that are waiting for `samples_per_insert`."""
    consumers_waiting: int
    """Number of blocked `sample` calls."""
    discontinuities: int = field(default=0, kw_only=True, metadata=mark_cumulative())
    """Total number of steps whose observation did not continue their actor's episode."""


@dataclass(frozen=True)
class _Example:
    """The arguments of `like`, which it passes to the constructor as `dtypes`."""

    element: Any
    pad_axes: Any


class ReplayBuffer(ReplayBufferCore, Closable, Failable):
    """Keeps the newest `capacity` elements, which can be sampled any number of times.

    All methods are thread-safe. A closed buffer can still be sampled.

    The arguments from `actor` to `frame_axes` describe elements that are steps of episodes. They
    name a component by its key, field or index, or by a tuple of those if it is nested.

    Args:
        capacity: Maximum number of elements. Adding to a full buffer evicts the oldest.
        dtypes: The dtype of each component.
        shapes: The shape of each component, with None for a dimension that varies. A sample pads
            such dimensions with zeros.
        names: The name of each component. If given, elements are dicts.
        shared_name: If given, all instances with this name in the current container share one
            state.
        name: Name in error messages and reports.
        prioritized: Whether the sampling probability of an element is proportional to `(priority +
            epsilon) ** alpha`. If False, sampling is uniform.
        alpha: The exponent of the priorities. None means 0.6.
        epsilon: The offset of the priorities. None means 1e-6.
        seed: Seed for sampling. None uses a random seed.
        actor: An integer component that identifies the environment of a step. The steps of one
            actor are added in order, and those of different actors may be interleaved. None means
            one environment.
        terminated: A component that is nonzero if the step reached a terminal state.
        truncated: A component that is nonzero if the episode ended there for another reason.
        reward: The float component that `sample_n_step` sums.
        next_of: Maps each next observation to its observation, as in `{"next_obs": "obs"}`. An
            observation that equals the actor's previous next observation is stored once.
        frame_axes: Maps each observation that is a stack of frames, oldest first, to the axis of
            the stack. A frame that consecutive stacks share is stored once.
        samples_per_insert: If given, adds and samples wait for each other, so that from the first
            sample on, this many elements are sampled for each one added.
        max_lead: The number of elements by which adds may be ahead of `samples_per_insert`. None
            means a tenth of `capacity`, and at most 1,000.

    Raises:
        InvalidArgumentError: `capacity` is less than 1, a component has no shape, `alpha` or
            `epsilon` is negative, not finite or given without `prioritized`, `samples_per_insert`
            is not positive, a named component is missing or unsuitable, or `shared_name` is in use
            with different arguments.
    """

    _kind = "replay buffer"
    _method_specs: ClassVar[MethodTable] = {
        "add": MethodSpec(copies_arguments=True),
        "add_many": MethodSpec(copies_arguments=True),
        "_get_element_spec": MethodSpec(),
    }

    def __init__(
        self,
        capacity: int,
        dtypes: Any,
        shapes: Any = None,
        names: Any = None,
        shared_name: str | None = None,
        name: str = "replay_buffer",
        *,
        prioritized: bool = False,
        alpha: float | None = None,
        epsilon: float | None = None,
        seed: int | None = None,
        actor: Any = None,
        terminated: Any = None,
        truncated: Any = None,
        reward: Any = None,
        next_of: Mapping[Any, Any] | None = None,
        frame_axes: Mapping[Any, int] | None = None,
        samples_per_insert: float | None = None,
        max_lead: int | None = None,
    ) -> None:
        display_name = f"ReplayBuffer {name!r}"
        spec = _make_spec(display_name, dtypes, shapes, names)
        for component in spec.components:
            if component.shape is None:
                problem = "a shape is required, with None for any dimension that varies"
                raise InvalidArgumentError(component.format_error(problem))
        capacity = as_count(capacity, f"{display_name}: capacity", 1)
        if not prioritized and (alpha is not None or epsilon is not None):
            raise InvalidArgumentError(
                f"{display_name}: alpha and epsilon require prioritized=True."
            )
        exponent = (
            _as_non_negative_float(alpha, 0.6, f"{display_name}: alpha") if prioritized else None
        )
        offset = _as_non_negative_float(epsilon, 1e-6, f"{display_name}: epsilon")
        if seed is not None:
            seed = as_integer(seed, f"{display_name}: seed")
        roles = make_trajectory_spec(
            spec,
            next_of,
            frame_axes,
            actor=actor,
            terminated=terminated,
            truncated=truncated,
            reward=reward,
        )
        elements = str(spec) if roles is None else f"{spec} with {roles.format(spec)}"
        rate_limit = _make_rate_limit(display_name, samples_per_insert, max_lead, capacity)

        def get_declaration() -> dict[str, object]:
            return {
                "class": "ReplayBuffer",
                "elements": elements,
                "capacity": capacity,
                "prioritized": bool(prioritized),
                "alpha": exponent,
                "epsilon": offset,
                "seed": seed,
                "samples_per_insert": rate_limit[0] or None,
                "max_lead": rate_limit[1],
            }

        def create_store() -> ReplayStore:
            random_state = int.from_bytes(os.urandom(8)) if seed is None else seed % 2**64
            return ReplayStore(spec, capacity, exponent, offset, random_state, roles, *rate_limit)

        super().__init__(get_or_create_store(shared_name, get_declaration, create_store))
        self._spec, self._name, self._capacity = spec, name, capacity
        self._prioritized = bool(prioritized)
        self._settings = {"elements": elements, "alpha": exponent, "epsilon": offset}
        register_observable(self)

    def _get_declaration(self) -> State:
        return self._settings

    def _get_element_spec(self) -> ElementSpec:
        """Return the spec for the queue of a feed, which also calls this through a handle."""
        self._store.check_owner_process()
        return self._spec

    def fail(self, error: BaseException) -> None:
        """Close because of a failure, so that no learner keeps training on stale elements.

        Every sample then raises `ProducerError`, and every add `CancelledError`.

        Args:
            error: The exception that becomes the `__cause__` of those errors.

        Raises:
            TypeError: `error` is not an exception.
        """
        super().fail(error)

    @classmethod
    def like(cls, example: Any, capacity: int, *, pad_axes: Any = (), **options: Any) -> Self:
        """Create a buffer for elements with the structure, dtypes and shapes of `example`.

        Args:
            example: An array or a nested structure of arrays.
            capacity: Maximum number of elements.
            pad_axes: The axes whose sizes may vary between elements.
            **options: The other keyword arguments of the constructor, except for `dtypes` and
                `names`.

        Returns:
            The new buffer.

        Raises:
            InvalidArgumentError: An argument is invalid, as for the constructor.
            TypeError: `example` has a leaf that cannot be copied.
        """
        return cls(capacity, _Example(example, pad_axes), **options)

    @property
    def name(self) -> str:
        """The name in error messages and reports."""
        return self._name

    @property
    def capacity(self) -> int:
        """The maximum number of elements."""
        return self._capacity

    @property
    def prioritized(self) -> bool:
        """Whether sampling uses priorities."""
        return self._prioritized

    @property
    def dtypes(self) -> list[DType]:
        """The dtype of each component."""
        return [component.dtype for component in self._spec.components]

    @property
    def shapes(self) -> list[Shape]:
        """The shape of each component, with None for a dimension that varies."""
        return [component.shape or () for component in self._spec.components]

    @property
    def names(self) -> list[Any] | None:
        """The component names, or None if the components are unnamed."""
        return self._spec.names

    def statistics(self) -> ReplayStatistics:
        """Return a snapshot of the counters.

        Returns:
            The current size and waiter count, and the totals since construction.
        """
        return ReplayStatistics(
            **self._store.check_owner_process().get_counts(), **get_wait_statistics(self._store)
        )

    def __repr__(self) -> str:
        sampling_mode = "prioritized" if self.prioritized else "uniform"
        state = self._describe_state()
        occupancy = f"{len(self)}/{self.capacity}"
        return (
            f"<ReplayBuffer {self.name!r} of {self._spec}, {sampling_mode}, {occupancy}, {state}>"
        )


def _make_spec(display_name: str, dtypes: Any, shapes: Any, names: Any) -> ElementSpec:
    with prefix_errors(display_name):
        shapes = None if shapes is None else as_shapes(shapes)
    if not isinstance(dtypes, _Example):
        return make_declared_spec(display_name, dtypes, shapes, names)
    if names is not None:
        raise InvalidArgumentError(
            f"{display_name}: like() does not accept names; pass a dict as the example."
        )
    spec = infer_spec(display_name, dtypes.element)
    example_shapes = [
        with_unknown_axes(component.shape or (), dtypes.pad_axes) for component in spec.components
    ]
    return spec.with_shapes(example_shapes if shapes is None else shapes)


def _make_rate_limit(
    display_name: str, samples_per_insert: Any, max_lead: Any, capacity: int
) -> tuple[float, int]:
    """Validate these arguments, and return them with their defaults. A ratio of 0 is no limit."""
    if samples_per_insert is None:
        if max_lead is not None:
            raise InvalidArgumentError(f"{display_name}: max_lead requires samples_per_insert.")
        return 0, 0
    ratio = _as_non_negative_float(samples_per_insert, 0, f"{display_name}: samples_per_insert")
    if ratio == 0:
        raise InvalidArgumentError(f"{display_name}: samples_per_insert must be positive, got 0.")
    if max_lead is None:
        return ratio, min(capacity // 10, 1000)
    return ratio, as_count(max_lead, f"{display_name}: max_lead")


def _as_non_negative_float(value: Any, default: float, parameter_name: str) -> float:
    """Validate `value` as a finite, non-negative float. None means `default`."""
    if value is None:
        return default
    if not hasattr(value, "__float__"):
        raise TypeError(f"{parameter_name} must be a number, got {value!r}.")
    if not 0 <= float(value) < math.inf:
        raise InvalidArgumentError(
            f"{parameter_name} must be finite and non-negative, got {value!r}."
        )
    return float(value)
