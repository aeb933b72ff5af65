"""Detection of the engine that a step or a device belongs to, without importing an engine."""

import inspect
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

from tfqueues._utils.bytecode import get_name_usage
from tfqueues.errors import InvalidArgumentError
from tfqueues.sessions._device import Device, parse_device
from tfqueues.sessions._model_files import as_model_path, detect_path_engine

_ARRAY_ENGINE_NAMES = ("torch", "jax", "tensorflow")
_ENGINE_NAMES_BY_PACKAGE = {
    **{name: name for name in (*_ARRAY_ENGINE_NAMES, "onnxruntime")},
    "jaxlib": "jax",
}


def detect_step_engine(steps: Sequence[Any], devices: Sequence[Any]) -> str:
    """Return the engine that `steps` use, or else that of the device objects, or else NumPy."""
    names = set().union(*map(find_step_engines, steps))
    return _get_single_engine(names, "The step uses") or _find_device_engine(devices) or "numpy"


def detect_device_engine(devices: Sequence[Any]) -> str:
    """Return the engine of the device objects, or else the only imported engine, or else NumPy."""
    imported = {name for name in _ARRAY_ENGINE_NAMES if sys.modules.get(name)}
    name = _find_device_engine(devices) or _get_single_engine(imported, "This program has imported")
    if name is not None:
        return name
    for device in devices:
        parsed = parse_device(device) if isinstance(device, str) else device
        if isinstance(parsed, Device) and parsed.kind != "cpu":
            raise InvalidArgumentError(
                f"No engine that supports the device {parsed} is imported. "
                "Pass engine= to select one."
            )
    return "numpy"


def unwrap_model(step: Any) -> Any:
    """Return the callable inside any partials, or its instance if it is a bound method."""
    while isinstance(step, partial):
        step = step.func
    return step.__self__ if isinstance(step, MethodType) else step


def _get_single_engine(names: set[str], error_prefix: str) -> str | None:
    if len(names) > 1:
        raise InvalidArgumentError(
            f"{error_prefix} {' and '.join(sorted(names))}. Pass engine= to select one."
        )
    return next(iter(names), None)


def _find_device_engine(devices: Sequence[Any]) -> str | None:
    names = set(filter(None, map(_find_defining_engine, devices)))
    return _get_single_engine(names, "The devices belong to")


def find_step_engines(step: Any) -> set[str]:
    if (path := as_model_path(step)) is not None:
        return {detect_path_engine(path)}
    if (name := _find_defining_engine(unwrap_model(step))) is not None:
        return {name}
    values = list(_iter_reachable_values(step, {}))
    # A step that calls a TensorFlow session itself must pass NumPy arrays to that session.
    if any(
        type(value).__name__ in ("Session", "InteractiveSession") and _find_defining_engine(value)
        for value in values
    ):
        return set()
    return set(filter(None, map(_find_defining_engine, values))) - {"onnxruntime"}


def _find_defining_engine(value: Any) -> str | None:
    """Return the engine that defines `value`, its class or one of its base classes."""
    if isinstance(value, ModuleType):
        module_names = [value.__name__]
    else:
        classes = value.__mro__ if isinstance(value, type) else type(value).__mro__
        module_names = [cls.__module__ for cls in classes]
        if inspect.isroutine(value):
            module_names.append(getattr(value, "__module__", ""))
        if isinstance(value, FunctionType):
            # A transformation such as `jax.grad` copies `__module__` from the function it wraps.
            module_names.append(value.__globals__.get("__name__", ""))
    packages = (str(name).partition(".")[0] for name in module_names)
    return next(filter(None, map(_ENGINE_NAMES_BY_PACKAGE.get, packages)), None)


def _iter_reachable_values(step: Any, visited: dict[int, Any]) -> Iterator[Any]:
    """Yield the values that `step` refers to, directly or through functions of its own module."""
    if id(step) in visited:
        return
    visited[id(step)] = step
    yield step
    if _find_defining_engine(step) is not None:
        return
    module_name = getattr(step, "__module__", None) if isinstance(step, FunctionType) else None
    for value in _iter_referents(step):
        is_external_function = (
            module_name and isinstance(value, FunctionType) and value.__module__ != module_name
        )
        if callable(value) and not is_external_function:
            yield from _iter_reachable_values(value, visited)
        else:
            yield value


def _iter_referents(step: Any) -> Iterator[Any]:
    if isinstance(step, partial):
        yield from (step.func, *step.args, *step.keywords.values())
    elif isinstance(step, MethodType):
        yield step.__func__
        attributes = getattr(step.__self__, "__dict__", {})
        used_names = getattr(getattr(step.__func__, "__code__", None), "co_names", ())
        yield from (attributes[name] for name in used_names if name in attributes)
    elif isinstance(step, FunctionType):
        yield from map(step.__globals__.get, get_name_usage(step.__code__).global_names)
        yield from (*(step.__defaults__ or ()), *(step.__kwdefaults__ or {}).values())
        for cell in step.__closure__ or ():
            with suppress(ValueError):  # The variable is not assigned yet.
                yield cell.cell_contents
    elif callable(step) and isinstance(call_method := type(step).__call__, FunctionType):
        yield MethodType(call_method, step)
