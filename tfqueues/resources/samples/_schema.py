"""The declaration of a `SampleStore`, and the validation of its calls' arguments."""

import math
import operator
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tfqueues._specs.component import Component
from tfqueues._specs.conversion import as_host_array, is_tensor
from tfqueues._specs.dtypes import DTypeFamily
from tfqueues._specs.element import ElementSpec, make_declared_spec, prefix_errors
from tfqueues._specs.shapes import as_shape
from tfqueues._utils.arguments import MAX_COUNT, UNBOUNDED, as_count, as_seconds
from tfqueues._utils.cached_property import cached_property
from tfqueues.errors import InvalidArgumentError
from tfqueues.resources.staging._components import StagingLimits

GroupId = str | bytes | int
# Keys start above this, so that a row's index is never mistaken for its key.
MIN_KEY = 1 << 50
# The version of a row that has not been generated yet. It never becomes stale.
PROMPT_VERSION = MAX_COUNT


@dataclass(frozen=True)
class SampleLimits(StagingLimits):
    """`group_timeout` is infinite for no limit, and `samples_per_version` is 0 if measured."""

    group_timeout: float = math.inf
    max_staleness: int | None = None
    samples_per_version: int = 0


def make_sample_limits(
    capacity: Any,
    memory_limit: Any,
    group_timeout: Any,
    max_staleness: Any,
    samples_per_version: Any,
) -> SampleLimits:
    def as_limit(value: Any, parameter_name: str) -> int:
        return 0 if value is None else as_count(value, parameter_name, 1)

    seconds = math.inf if group_timeout is None else as_seconds(group_timeout, "group_timeout")
    if seconds == 0:
        raise InvalidArgumentError("group_timeout must be positive, or None for no limit.")
    return SampleLimits(
        capacity=as_limit(capacity, "capacity"),
        memory_limit=as_limit(memory_limit, "memory_limit"),
        group_timeout=seconds,
        max_staleness=None if max_staleness is None else as_count(max_staleness, "max_staleness"),
        samples_per_version=as_limit(samples_per_version, "samples_per_version"),
    )


class TaskSpec(NamedTuple):
    name: str
    number: int
    """The index of the task in the declaration."""
    column_indices: tuple[int, ...]
    token_indices: tuple[int, ...]
    """The columns whose lengths add up to a row's token count."""
    is_grouped: bool


class TakeRequest(NamedTuple):
    task_index: int
    min_size: int
    """With 0, the take neither waits nor raises at the end, and may return no rows."""
    max_size: int
    max_tokens: int
    allows_excess: bool
    """Whether the first row or group is returned even if it exceeds `max_tokens`."""
    holds_batch: bool = False
    """Whether the caller has an unfinished batch of the task, whose end it cannot wait for."""


@dataclass(frozen=True)
class SampleSchema:
    """What a store and its handles need to validate and convert arguments."""

    spec: ElementSpec
    tasks: dict[str, TaskSpec]
    group_size: int
    """0 if no task is grouped."""

    def __str__(self) -> str:
        names = list(self.components)
        tasks = {
            name: ([names[index] for index in task.column_indices], task.is_grouped)
            for name, task in self.tasks.items()
        }
        return f"{self.spec}, tasks={tasks}, group_size={self.group_size}"

    @cached_property
    def components(self) -> dict[str, Component]:
        return dict(zip(self.spec.names or (), self.spec.components, strict=True))

    @cached_property
    def token_names(self) -> set[str]:
        """The token columns that any task reads."""
        names = list(self.components)
        return {names[index] for task in self.tasks.values() for index in task.token_indices}

    def get_task(self, name: str) -> TaskSpec:
        if not isinstance(name, str) or name not in self.tasks:
            raise self.make_error(f"task must be one of {list(self.tasks)}, got {name!r}")
        return self.tasks[name]

    def get_unit_size(self, task: TaskSpec) -> int:
        """Return the number of rows that `task` takes atomically."""
        return self.group_size if task.is_grouped else 1

    def make_error(self, problem: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"{self.spec.display_name}: {problem}.")

    def make_take_request(
        self, task: TaskSpec, max_size: Any, min_size: Any, max_tokens: Any
    ) -> TakeRequest:
        unit_size = self.get_unit_size(task)
        min_count = -(-as_count(min_size, "min_size", 1) // unit_size) * unit_size
        max_count = UNBOUNDED if max_size is None else as_count(max_size, "max_size", 1)
        if max_count < min_count:
            reason = f", in whole groups of {unit_size}" if task.is_grouped else ""
            raise self.make_error(
                f"max_size must be at least {min_count} for min_size={min_size}{reason}, "
                f"got {max_size}"
            )
        if max_tokens is not None and not task.token_indices:
            raise self.make_error(
                f"max_tokens requires a column of tokens, but the task {task.name!r} reads none. "
                "Declare it in token_columns"
            )
        token_limit = UNBOUNDED if max_tokens is None else as_count(max_tokens, "max_tokens", 1)
        return TakeRequest(task.number, min_count, max_count, token_limit, True)

    def list_group_ids(self, group: Any, row_count: int) -> list[GroupId | None]:
        """Return the group ID of each row of a put."""
        if group is None:
            if self.group_size and row_count % self.group_size:
                raise self.make_error(
                    f"a put without group must have whole groups of {self.group_size} rows, "
                    f"got {row_count} rows"
                )
            return [None] * row_count
        if isinstance(group, tuple):  # It could be one composite ID, or an ID for each row.
            raise TypeError(
                f"{self.spec.display_name}: group must be a string, bytes or an integer, or a list "
                f"with one for each row, got the tuple {reprlib.repr(group)}."
            )
        return self._broadcast("group", group, row_count, as_group_id)

    def list_versions(self, version: Any, row_count: int) -> list[int | None]:
        """Return the version of each row of a put or an update. None means the store's version."""
        if version is None:
            return [None] * row_count
        return self._broadcast("version", version, row_count, _as_version)

    def _broadcast(self, name: str, value: Any, row_count: int, convert: Any) -> list[Any]:
        if type(value) not in (int, str, list) and is_tensor(value):
            value = as_host_array(value).tolist()
        if not isinstance(value, list | tuple | range):
            return [convert(value)] * row_count
        if len(value) != row_count:
            raise self.make_error(
                f"{name} must be one value, or have one for each of the {row_count} rows, "
                f"got {len(value)}"
            )
        if convert is as_group_id and set(map(type, value)) <= {str, bytes, int}:
            return list(value)
        return list(map(convert, value))

    def list_keys(self, keys: Any, row_count: int) -> list[int]:
        """Validate the keys of an update of `row_count` rows."""
        if type(keys) is not np.ndarray or keys.dtype != np.int64 or keys.ndim != 1:
            component = Component(self.spec.display_name, "keys", np.dtype(np.int64), ())
            keys = component.convert_rows(keys)
        key_list: list[int] = keys.tolist()
        if len(key_list) != row_count:
            raise self.make_error(f"expected {row_count} keys, one for each row, got {len(keys)}")
        if key_list and min(key_list) < MIN_KEY:
            raise self.make_error(
                f"keys must come from put_samples or a batch's keys, got {min(key_list)}"
            )
        return key_list


def as_group_id(group: Any) -> GroupId:
    """Return an exact `str`, `bytes` or `int`, whose hash runs no Python code."""
    if isinstance(group, str):
        return str.__str__(group)
    if isinstance(group, bytes):
        return bytes(memoryview(group))
    try:
        return int(operator.index(group))
    except TypeError:
        raise TypeError(f"group must be a string, bytes or an integer, got {group!r}.") from None


def _as_version(version: Any) -> int:
    return as_count(version, "version")


def make_schema(
    display_name: str, columns: Any, tasks: Any, group_size: Any, token_columns: Any
) -> SampleSchema:
    """Validate the arguments of `SampleStore`."""
    with prefix_errors(display_name):
        _check_mapping("columns", columns)
        _check_mapping("tasks", tasks)
        for name, column in columns.items():
            if not isinstance(column, tuple | list) or len(column) != 2:
                raise TypeError(f"columns[{name!r}] must be (dtype, shape), got {column!r}.")
        shapes = [as_shape(shape) for _, shape in columns.values()]
    dtypes = [dtype for dtype, _ in columns.values()]
    spec = make_declared_spec(display_name, dtypes, shapes, list(columns))
    for component in spec.components:
        if component.holds_references and component.unknown_axes:
            problem = f"strings and objects need a fixed shape, such as (), got {component}"
            raise InvalidArgumentError(component.format_error(problem))
    with prefix_errors(display_name):
        token_indices = _find_token_columns(spec, token_columns)
        size, grouped_names = _parse_group_size(group_size, list(tasks))
        task_specs = {}
        for number, (name, column_names) in enumerate(tasks.items()):
            indices = _find_columns(spec, f"tasks[{name!r}]", column_names)
            tokens = tuple(index for index in indices if index in token_indices)
            task_specs[name] = TaskSpec(name, number, indices, tokens, name in grouped_names)
    return SampleSchema(spec, task_specs, size)


def _check_mapping(parameter_name: str, value: Any) -> None:
    if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
        raise TypeError(f"{parameter_name} must be a dict with string keys, got {value!r}.")
    if not value:
        raise InvalidArgumentError(f"{parameter_name} must not be empty.")


def _find_columns(spec: ElementSpec, parameter_name: str, names: Any) -> tuple[int, ...]:
    if not isinstance(names, Sequence) or isinstance(names, str):
        raise TypeError(f"{parameter_name} must be a list of column names, got {names!r}.")
    declared_names = spec.names or []
    for name in names:
        if name not in declared_names:
            raise InvalidArgumentError(
                f"{parameter_name} has the column {name!r}, expected one of {declared_names}."
            )
    return tuple(map(declared_names.index, dict.fromkeys(names)))


def _find_token_columns(spec: ElementSpec, names: Any) -> tuple[int, ...]:
    if names is None:
        return tuple(
            index
            for index, component in enumerate(spec.components)
            if component.shape == (None,) and component.family is DTypeFamily.INTEGER
        )
    indices = _find_columns(spec, "token_columns", names)
    for component in map(spec.components.__getitem__, indices):
        if 0 not in component.unknown_axes:
            raise InvalidArgumentError(
                f"token_columns must have an unknown first dimension, "
                f"but {component.label} is {component}."
            )
    return indices


def _parse_group_size(group_size: Any, task_names: list[str]) -> tuple[int, list[str]]:
    """Return the size of a group, or 0, and the names of the grouped tasks."""
    if group_size is None:
        return 0, []
    sizes = group_size if isinstance(group_size, Mapping) else dict.fromkeys(task_names, group_size)
    for name in sizes:
        if name not in task_names:
            raise InvalidArgumentError(
                f"group_size has the task {name!r}, expected one of {task_names}."
            )
    distinct_sizes = {as_count(size, "group_size", 1) for size in sizes.values()}
    if len(distinct_sizes) > 1:
        raise InvalidArgumentError(
            f"group_size must be the same for all grouped tasks, got {group_size!r}."
        )
    return max(distinct_sizes, default=0), list(sizes)
