"""The constants that a pipeline's functions refer to, which must match those of a loaded state.

These are closure variables, defaults, globals, the arguments of partials and the attributes of
bound objects. A value is not a constant if the functions modify it, or if it has changed since the
first iteration began, as a counter does. Unlike a snapshot's fingerprint, this check ignores values
that it cannot inspect and samples large values, because a false mismatch would prevent a job from
resuming.
"""

import dataclasses
import enum
import functools
import inspect
import numbers
import re
import zlib
from collections.abc import Mapping
from contextlib import suppress
from operator import attrgetter, itemgetter, methodcaller
from pathlib import PurePath
from types import FunctionType, MethodType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from tfqueues._specs.conversion import as_host_array
from tfqueues._utils.bytecode import get_name_usage
from tfqueues._utils.code_references import get_closure_values, is_library
from tfqueues.checkpoints._encoding import is_library_tensor
from tfqueues.data._pipeline.signature import describe_value
from tfqueues.data._pipeline.stage import Stage
from tfqueues.errors import InvalidArgumentError

_MAX_DEPTH = 16
_MAX_VALUE_COUNT = 4096
# A longer container is described as a whole, by a sample of its items.
_MAX_EXPANDED_LENGTH = 64
_MAX_SORTED_LENGTH = 1 << 18
_SAMPLE_LENGTH = 1024
_MAX_UNSAMPLED_BYTES = 1 << 20
_SCALAR_TYPES = (
    *(type(None), numbers.Number, np.generic, str, bytes, range, slice, enum.Enum, np.dtype),
    *(PurePath, re.Pattern, attrgetter, itemgetter, methodcaller, np.ufunc),
)
# Methods that run without the bytecode naming them.
_IMPLICIT_METHODS = frozenset(
    ["__call__", "__getitem__", "__iter__", "__next__", "forward", "load_state_dict"]
)

_initial_values: WeakKeyDictionary[Stage, dict[str, str]] = WeakKeyDictionary()


def record_initial_values(pipeline: Stage) -> None:
    """Record the values of the stages of `pipeline` that have not been iterated over before."""
    for stage in pipeline.walk():
        if stage not in _initial_values:
            _initial_values[stage] = _describe_stage_values(stage)


def get_constant_values(pipeline: Stage) -> dict[str, dict[str, str]]:
    """Return the description of each unchanged value, by stage index and then by expression."""
    constants = {}
    for index, stage in enumerate(pipeline.walk()):
        if initial_values := _initial_values[stage]:
            current = _describe_stage_values(stage)
            constants[str(index)] = dict(sorted(initial_values.items() & current.items()))
    return constants


def list_current_values(pipeline: Stage) -> list[list[tuple[str, str]]]:
    """Return each stage's expressions and the descriptions of their values, sorted."""
    return [sorted(_describe_stage_values(stage).items()) for stage in pipeline.walk()]


def check_captured_values(saved: Mapping[str, Mapping[str, str]], pipeline: Stage) -> None:
    """Raise `InvalidArgumentError` if a value in `saved` differs from that in `pipeline`."""
    for index, stage in enumerate(pipeline.walk()):
        current = _describe_stage_values(stage)
        for expression, expected in saved.get(str(index), {}).items():
            if (actual := current.get(expression, expected)) != expected:
                raise InvalidArgumentError(
                    f"Cannot load the state of another pipeline: in {stage.name!r}, the state has "
                    f"{expression} = {expected}, but this pipeline has {actual}. If that value "
                    "does not affect the elements, delete 'captured_values' from the state."
                )


def _describe_stage_values(stage: Stage) -> dict[str, str]:
    functions = {
        name: value
        for name, value in vars(stage).items()
        if name not in stage.tuning_fields
        and any(map(callable, value if isinstance(value, tuple) else [value]))
    }
    if functions and (arguments := getattr(stage, "args", None)):
        functions["args"] = arguments
    collector = _ValueCollector()
    # Each function that is found may name more members, which may be functions.
    while functions and collector.collect_values(functions):
        pass
    return collector.descriptions


class _ValueCollector:
    def __init__(self) -> None:
        self.descriptions: dict[str, str] = {}
        self._attribute_names = set(_IMPLICIT_METHODS)
        self._string_constants: set[str] = set()
        self._modified_names: set[str] = set()
        self._tuning_names: set[str] = set()
        # References the visited objects, so that their ids are not reused.
        self._visited: dict[int, Any] = {}

    def collect_values(self, roots: dict[str, Any]) -> bool:
        """Fill `descriptions` from `roots`, and return whether new names were found."""
        name_count = self._count_names()
        self.descriptions, self._visited = {}, {}
        for name, value in roots.items():
            self._visit_value(name, value, 0)
        return self._count_names() > name_count

    def _count_names(self) -> int:
        read_count = len(self._attribute_names) + len(self._string_constants)
        return read_count + len(self._modified_names) + len(self._tuning_names)

    def _is_constant(self, name: object, value: Any) -> bool:
        """Return False for a modified name, and for a worker count or buffer size."""
        is_tuning = name in self._tuning_names and isinstance(value, int | str | None)
        return not is_tuning and name not in self._modified_names

    def _visit_value(self, expression: str, value: Any, depth: int) -> None:
        if depth > _MAX_DEPTH or len(self.descriptions) > _MAX_VALUE_COUNT:
            return
        # A user's object may raise anything when it is inspected, or change on another thread.
        with suppress(Exception):
            self.descriptions[expression] = _describe_value(value)
            if not isinstance(value, _SCALAR_TYPES) and id(value) not in self._visited:
                self._visited[id(value)] = value
                for suffix, child in self._get_children(value).items():
                    self._visit_value(expression + suffix, child, depth + 1)

    def _get_children(self, value: Any) -> dict[str, Any]:
        """Return the children of `value`, keyed by the suffix that extends its expression."""
        if isinstance(value, dict | list | tuple):
            return self._get_items(value)
        if isinstance(value, MethodType):
            members = {"__func__": value.__func__, "self": value.__self__}
        elif isinstance(value, functools.partial):
            members = {"func": value.func, **_get_partial_arguments(value)}
        elif isinstance(value, FunctionType):
            members = self._get_function_variables(value)
        elif isinstance(value, property | functools.cached_property):
            members = {"getter": value.fget if isinstance(value, property) else value.func}
        elif isinstance(value, staticmethod | classmethod):
            members = {"__func__": value.__func__}
        elif isinstance(value, Stage):
            names = {field.name for field in dataclasses.fields(value)} - {
                "label",
                *value.tuning_fields,
            }
            members = {name: getattr(value, name) for name in sorted(names)}
        else:
            members = self._get_attributes(value)
        return {
            f".{name}": member
            for name, member in members.items()
            if self._is_constant(name, member)
        }

    def _get_items(self, container: Any) -> dict[str, Any]:
        if len(container) > _MAX_EXPANDED_LENGTH:
            return {
                "[...]": _Checksum(_compute_items_checksum(container)),
                ".length": len(container),
            }
        # In a configuration dict, only the entries that the functions name matter.
        named_keys: list[str] = []
        if hasattr(container, "_fields"):
            container = container._asdict()
        if isinstance(container, dict):
            names = self._string_constants | self._attribute_names
            named_keys = sorted(names & container.keys())
        keys = named_keys or (container if isinstance(container, dict) else range(len(container)))
        items = {
            f"[{_describe_value(key)}]": container[key]
            for key in keys
            if self._is_constant(key, container[key])
        }
        if isinstance(container, dict):
            items[".keys"] = set(keys)
        return items if named_keys else {**items, ".length": len(container)}

    def _get_function_variables(self, function: FunctionType) -> dict[str, Any]:
        if _is_library_module(function.__globals__.get("__name__")):
            return _select_settings(get_closure_values(function))
        code = function.__code__
        usage = get_name_usage(code)
        self._attribute_names |= usage.attribute_names
        self._string_constants |= usage.string_constants
        self._modified_names |= usage.modified_names
        self._tuning_names |= usage.tuning_names
        parameter_names = reversed(code.co_varnames[: code.co_argcount])
        namespace = function.__globals__
        return {
            **{name: namespace[name] for name in usage.global_names if name in namespace},
            **get_closure_values(function),
            **dict(zip(parameter_names, reversed(function.__defaults__ or ()), strict=False)),
            **(function.__kwdefaults__ or {}),
        }

    def _get_attributes(self, value: Any) -> dict[str, Any]:
        """Return the attributes that the functions name, without running any property or hook."""
        is_class = isinstance(value, type)
        value_type = value if is_class else type(value)
        is_module = isinstance(value, ModuleType)
        is_from_library = _is_library_module(value.__name__ if is_module else value_type.__module__)
        if is_from_library and (is_class or is_module):
            return {}
        instance_attributes = {} if is_class else dict(getattr(value, "__dict__", {}))
        attributes: dict[str, Any] = {}
        for base in reversed(value_type.__mro__):
            if not _is_library_module(base.__module__):
                attributes |= vars(base)
        attributes |= instance_attributes
        named_attributes = {
            name: attributes[name] for name in sorted(self._attribute_names & attributes.keys())
        }
        for name, attribute in named_attributes.items():
            if inspect.ismemberdescriptor(attribute) and not is_class:
                named_attributes[name] = getattr(value, name, None)
        if isinstance(instance_attributes.get("stage"), Stage):
            named_attributes["stage"] = value.stage
        if is_from_library and callable(value):
            return _select_settings(instance_attributes) | named_attributes
        return named_attributes


@dataclasses.dataclass
class _Checksum:
    value: int


_is_library_module = functools.lru_cache(maxsize=1024)(is_library)


def _select_settings(variables: dict[str, Any]) -> dict[str, Any]:
    """Select a library callable's variables, omitting likely paths, caches and mode flags."""
    return {
        name: value
        for name, value in variables.items()
        if (name == "__wrapped__" or not name.startswith("_"))
        and not isinstance(value, bool)
        and (callable(value) or isinstance(value, numbers.Number | tuple | list | np.ndarray))
    }


def _get_partial_arguments(function: functools.partial[Any]) -> dict[str, Any]:
    names: tuple[str, ...] = ()
    if isinstance(function.func, FunctionType):
        names = function.func.__code__.co_varnames[: function.func.__code__.co_argcount]
    named_arguments = dict(zip(names, function.args, strict=False))
    return {**named_arguments, "args": function.args[len(names) :], **function.keywords}


def _describe_value(value: Any) -> str:
    """Return text that is the same in every process and excludes the children of `value`."""
    if isinstance(value, _Checksum):
        return f"#{value.value:08x}"
    if isinstance(value, np.ndarray):
        return _describe_array(value)
    if isinstance(value, np.number | np.bool_):
        return repr(value.item())
    if isinstance(value, _SCALAR_TYPES):
        return describe_value(repr(value) if callable(value) else value)
    if isinstance(value, set | frozenset):
        return f"set#{_compute_items_checksum(value):08x}"
    if is_library_tensor(value):
        shape = tuple(value.shape)
        # Only a torch tensor on the CPU is always viewed as an array without a copy.
        if np.prod(shape) * 4 > _MAX_UNSAMPLED_BYTES and not getattr(value, "is_cpu", False):
            return f"tensor{list(shape)}"
        return _describe_array(as_host_array(value))
    if isinstance(value, FunctionType) and not _is_library_module(value.__module__):
        return describe_value(value)
    if isinstance(value, type | FunctionType | ModuleType) or inspect.isbuiltin(value):
        return str(value.__name__)
    # The class of a library's object, such as that of `sys.stdout`, may depend on the environment.
    return "an object" if _is_library_module(type(value).__module__) else type(value).__name__


def _describe_array(array: np.ndarray[Any, Any]) -> str:
    sample = np.asarray(array)
    if sample.nbytes > _MAX_UNSAMPLED_BYTES:
        sample = sample.flat[np.linspace(0, sample.size - 1, _SAMPLE_LENGTH, dtype=np.intp)]
    if array.dtype.hasobject or array.dtype.names:
        checksum = _compute_items_checksum(sample.ravel().tolist())
    else:
        checksum = zlib.crc32(sample.tobytes())
    return f"{array.dtype}{list(array.shape)}#{checksum:08x}"


def _compute_items_checksum(container: Any) -> int:
    """Return a checksum of the length and of evenly spaced items, independent of hash order."""
    items = container
    if not isinstance(container, list | tuple):
        items = sorted(container, key=_get_sort_key) if len(container) <= _MAX_SORTED_LENGTH else []
    sample = items[:: max(1, len(items) // _SAMPLE_LENGTH)]
    if isinstance(container, dict):
        sample = [(key, container[key]) for key in sample]
    return zlib.crc32(ascii([len(container), *map(_describe_item, sample)]).encode())


def _get_sort_key(item: Any) -> str:
    return str(item) if type(item) in (str, int) else _describe_item(item)


def _describe_item(item: Any, depth: int = 0) -> str:
    if isinstance(item, list | tuple) and depth < 2:
        return str([_describe_item(part, depth + 1) for part in item[:4]])
    return f"array{list(item.shape)}" if isinstance(item, np.ndarray) else _describe_value(item)
