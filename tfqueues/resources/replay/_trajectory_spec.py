"""The roles that the components of a transition have in a `ReplayBuffer` of episodes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tfqueues._specs.component import Component
from tfqueues._specs.element import ElementSpec
from tfqueues._utils.arguments import as_integer
from tfqueues._utils.cached_property import cached_property
from tfqueues.errors import InvalidArgumentError

# The frame indices of a stack must fit in the record itself, and in the kernels' local arrays.
MAX_STACK_SIZE = 256


@dataclass(frozen=True)
class FrameGroup:
    """An observation whose frames are stored once. Indices are those of components."""

    index: int
    next_index: int | None
    axis: int | None
    """The axis of the frame stack, or None if the whole observation is one frame."""
    stack_size: int

    @property
    def component_indices(self) -> tuple[int, ...]:
        return (self.index,) if self.next_index is None else (self.index, self.next_index)


@dataclass(frozen=True)
class TrajectorySpec:
    """The index of the component that has each role, or None if no component has it."""

    actor: int | None
    terminated: int | None
    truncated: int | None
    reward: int | None
    next_indices: tuple[int, ...]
    frame_groups: tuple[FrameGroup, ...]

    @cached_property
    def missing_for_sequences(self) -> list[str]:
        """The arguments that are needed to follow an episode, and were not given."""
        # Observations that overlap show where an episode ends, or another actor's step follows.
        if any(group.next_index is not None or group.stack_size > 1 for group in self.frame_groups):
            return []
        roles = "actor", "terminated", "truncated"
        return [role for role in roles if getattr(self, role) is None]

    @cached_property
    def missing_for_n_step(self) -> list[str]:
        """The arguments that are needed for n-step transitions, and were not given."""
        names = [role for role in ("terminated", "reward") if getattr(self, role) is None]
        if not self.next_indices:
            return [*names, "next_of"]
        return sorted({*names, *self.missing_for_sequences})

    def make_record_spec(self, spec: ElementSpec) -> ElementSpec:
        """Return `spec` with frame indices in place of the observations of `frame_groups`."""
        components = list(spec.components)
        for group in self.frame_groups:
            for index in group.component_indices:
                components[index] = replace(
                    components[index], dtype=np.dtype(np.int32), shape=(group.stack_size,)
                )
        return replace(spec, components=tuple(components))

    def format(self, spec: ElementSpec) -> str:
        """Return the roles as text, which is part of a state's declaration."""
        labels = [component.label for component in spec.components]
        roles = [
            f"{role} {labels[index]}"
            for role in _SCALAR_ROLES
            if (index := getattr(self, role)) is not None
        ]
        roles += [f"next {labels[index]}" for index in self.next_indices]
        for group in self.frame_groups:
            shared_with = "" if group.next_index is None else f" and {labels[group.next_index]}"
            roles.append(f"frames of {labels[group.index]}{shared_with} on axis {group.axis}")
        return ", ".join(roles)


NO_ROLES = TrajectorySpec(None, None, None, None, (), ())

_FLAG_RULE = "a bool, integer, float32 or float64", "?bBhHiIlLqQfd"
# For each role, a description of its dtypes, and their type characters.
_SCALAR_ROLES = {
    "actor": ("an integer", "bBhHiIlLqQ"),
    "terminated": _FLAG_RULE,
    "truncated": _FLAG_RULE,
    "reward": ("a float32 or float64", "fd"),
}


def make_trajectory_spec(
    spec: ElementSpec, next_of: Any, frame_axes: Any, **scalar_names: Any
) -> TrajectorySpec | None:
    """Validate these arguments of `ReplayBuffer`. Return None if all of them are None."""
    if all(value is None for value in (next_of, frame_axes, *scalar_names.values())):
        return None
    scalars = {role: _find_scalar(spec, role, name) for role, name in scalar_names.items()}
    pairs = [
        pair
        for next_name, name in _get_items(spec, "next_of", next_of)
        for pair in _pair_components(spec, name, next_name)
    ]
    axes = {}
    for name, axis in _get_items(spec, "frame_axes", frame_axes):
        for index in _find_components(spec, "frame_axes", name).values():
            axes[index] = _as_stack_axis(spec.components[index], axis)
    for index, next_index in pairs:
        if next_index in axes and axes.setdefault(index, axes[next_index]) != axes.pop(next_index):
            problem = f"frame_axes differs from that of {spec.components[index].label}"
            raise InvalidArgumentError(spec.components[next_index].format_error(problem))
    next_indices = dict(pairs)
    # One component may be both `terminated` and `truncated`.
    used = [*{scalars["terminated"], scalars["truncated"]}, scalars["actor"], scalars["reward"]]
    used += [*(axes.keys() - next_indices), *(index for pair in pairs for index in pair)]
    for index, component in enumerate(spec.components):
        if used.count(index) > 1:
            raise InvalidArgumentError(component.format_error("it is given more than one role"))
    groups = []
    for index in sorted({*next_indices, *axes}):
        component, axis = spec.components[index], axes.get(index)
        if _has_frames(component):
            stack_size = 1 if axis is None else (component.shape or ())[axis]
            groups.append(FrameGroup(index, next_indices.get(index), axis, stack_size or 1))
    return TrajectorySpec(
        next_indices=tuple(sorted(next_indices.values())), frame_groups=tuple(groups), **scalars
    )


def _has_frames(component: Component) -> bool:
    return not component.holds_references and all(component.shape or ())


def _get_items(spec: ElementSpec, parameter_name: str, mapping: Any) -> list[tuple[Any, Any]]:
    if mapping is not None and not isinstance(mapping, Mapping):
        example = {"next_obs": "obs"} if parameter_name == "next_of" else {"obs": 0}
        raise TypeError(
            f"{spec.display_name}: {parameter_name} must be a dict such as {example}, "
            f"got {mapping!r}."
        )
    return list((mapping or {}).items())


def _find_components(spec: ElementSpec, parameter_name: str, name: Any) -> dict[Any, int]:
    """Return the index of each component below the key or path `name`, by its remaining path."""
    prefix = name if isinstance(name, tuple) else (name,)
    indices = {
        path[len(prefix) :]: index
        for index, path in enumerate(path or (0,) for path in spec.structure.iter_paths())
        if path[: len(prefix)] == prefix
    }
    if not indices:
        raise InvalidArgumentError(
            f"{spec.display_name}: {parameter_name} names {name!r}, which is not in {spec}."
        )
    return indices


def _find_scalar(spec: ElementSpec, role: str, name: Any) -> int | None:
    if name is None:
        return None
    index, *other_indices = _find_components(spec, role, name).values()
    component, (description, type_characters) = spec.components[index], _SCALAR_ROLES[role]
    is_scalar = not other_indices and set(component.shape or ()) <= {1}
    if not is_scalar or component.dtype.char not in type_characters:
        problem = f"{role}={name!r} must name {description} scalar, got {component}"
        raise InvalidArgumentError(component.format_error(problem))
    return index


def _pair_components(spec: ElementSpec, name: Any, next_name: Any) -> list[tuple[int, int]]:
    """Return the index of each component of `name` with its counterpart's in `next_name`."""
    indices, next_indices = (_find_components(spec, "next_of", key) for key in (name, next_name))
    specs, next_specs = (
        {path: str(spec.components[index]) for path, index in mapping.items()}
        for mapping in (indices, next_indices)
    )
    if specs != next_specs:
        raise InvalidArgumentError(
            f"{spec.display_name}: next_of requires {next_name!r} to have the structure, dtypes "
            f"and shapes of {name!r}, in {spec}."
        )
    return [(index, next_indices[path]) for path, index in indices.items()]


def _as_stack_axis(component: Component, axis: Any) -> int:
    index = as_integer(axis, f"{component.display_name}: each value of frame_axes")
    shape = component.shape or ()
    if not _has_frames(component):
        problem = f"frame_axes requires a non-empty numeric array of fixed shape, got {component}"
    elif not -len(shape) <= index < len(shape):
        problem = f"frame_axes has axis {index}, which is out of range for {component}"
    elif (shape[index] or 0) > MAX_STACK_SIZE:
        problem = f"a stack has at most {MAX_STACK_SIZE} frames, got axis {index} of {component}"
    else:
        return index % len(shape)
    raise InvalidArgumentError(component.format_error(problem))
