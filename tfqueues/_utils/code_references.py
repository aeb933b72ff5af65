"""Distinguishing library code from user code, and finding the values that a function references."""

import contextlib
import functools
import importlib.metadata
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from tfqueues._utils.bytecode import iter_instructions


def is_library(module_name: str | None) -> bool:
    """Return whether the module is installed, so that its version identifies its code."""
    package = (module_name or "__main__").partition(".")[0]
    if package == "tfqueues" or package in sys.builtin_module_names:
        return True
    if package == "__main__":
        return False
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):
        return False
    locations = [spec.origin] if spec and spec.origin else spec and spec.submodule_search_locations
    return bool(locations) and all(map(is_installed, locations or ()))


@functools.lru_cache(maxsize=4096)
def is_installed(location: str) -> bool:
    """Return whether `location` is in a site-packages directory or the standard library."""
    path = Path(location)
    is_in_site_packages = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return (
        is_in_site_packages
        or location == "frozen"
        or path.is_relative_to(sysconfig.get_path("stdlib"))
    )


def get_module_version(module_name: str | None) -> str:
    """Return the `__version__` of the module's top-level package, as a string."""
    package = sys.modules.get((module_name or "").partition(".")[0])
    return str(getattr(package, "__dict__", {}).get("__version__"))


def get_distribution_versions(package: str) -> list[str]:
    """Return the versions of the installed distributions that provide the top-level `package`."""
    if package in (*sys.stdlib_module_names, "tfqueues") or not is_library(package):
        return []
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return [importlib.metadata.version(package)]
    names = _get_distributions_by_package(tuple(sys.path)).get(package, [])
    return [importlib.metadata.version(name) for name in sorted(set(names))]


@functools.lru_cache(maxsize=1)
def _get_distributions_by_package(search_path: tuple[str, ...]) -> Mapping[str, list[str]]:
    """Read the metadata of every distribution. `search_path` is only the cache key."""
    return importlib.metadata.packages_distributions()


def get_imported_modules(code: CodeType) -> list[str]:
    """Return the module names in the import statements of `code`."""
    return [
        instruction.argval
        for instruction in iter_instructions(code)
        if instruction.opname == "IMPORT_NAME"
    ]


def get_closure_values(function: FunctionType) -> dict[str, Any]:
    """Return the assigned closure variables of `function`, by name."""
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The cell is empty.
            values[name] = cell.cell_contents
    return values


def get_referenced_values(function: FunctionType) -> dict[str, Any]:
    """Return the values that `function` references, keyed by a description of each.

    These are its closure variables, and the globals, environment variables and attributes of user
    modules that its bytecode names.
    """
    # The keys enter snapshot fingerprints, so their text must not change.
    values = get_closure_values(function)
    attribute_names: set[str] = set()
    recent_arguments: list[Any] = []
    string_constants: set[str] = set()
    for instruction in iter_instructions(function.__code__):
        name = instruction.argval
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME") and name in function.__globals__:
            values[f"the global {name}"] = function.__globals__[name]
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"):
            attribute_names.add(name)
        elif instruction.opname == "LOAD_CONST" and isinstance(name, str):
            string_constants.add(name)
        elif instruction.opname == "IMPORT_NAME":
            values |= _import_user_module(function, name, *recent_arguments[-2:])
        if instruction.opname != "EXTENDED_ARG":
            recent_arguments = [*recent_arguments[-1:], name]
    if not {"environ", "getenv"}.isdisjoint({*attribute_names, *function.__code__.co_names}):
        values |= {
            f"${name}": os.environ[name] for name in sorted(string_constants & set(os.environ))
        }
    modules = [value for value in values.values() if isinstance(value, ModuleType)]
    for module in modules:
        if is_library(module.__name__):
            continue
        for name in sorted(attribute_names & vars(module).keys()):
            value = values[f"{module.__name__}.{name}"] = vars(module)[name]
            if isinstance(value, ModuleType) and value not in modules:
                modules.append(value)
    return values


def _import_user_module(
    function: FunctionType, name: str, level: int, names: Any
) -> dict[str, ModuleType]:
    """Run an import statement of `function`, and return the module unless it is a library."""
    if level or not is_library(name):
        with contextlib.suppress(ImportError):
            module = __import__(name, function.__globals__, None, names, level)
            return {f"the module {module.__name__}": module}
    return {}
