"""Lazy exports: a package imports the module that defines a public name on first access.

`lazy_loader.attach_stub` would list each name once, but it parses a stub at every import and
supports no star imports, which `array_ops` uses.
"""

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any


def make_lazy_exports(
    namespace: dict[str, Any],
    names_by_module: Mapping[str, Sequence[str]],
    submodules: Sequence[str] = (),
) -> tuple[Callable[[str], Any], Callable[[], list[str]], list[str]]:
    """Return a package's `__getattr__`, `__dir__` and `__all__`.

    Type checkers cannot evaluate this call, so the package also imports the same names under
    `if TYPE_CHECKING`.

    Args:
        namespace: The package's `globals()`, which caches each imported value.
        names_by_module: The exported names of each module, keyed by its path within the package.
        submodules: The names of the submodules that are themselves exported.
    """
    package = namespace["__name__"]
    module_by_name = {name: module for module, names in names_by_module.items() for name in names}
    exported_names = sorted([*module_by_name, *submodules])

    def __getattr__(name: str) -> Any:
        if name in submodules:
            value = importlib.import_module(f"{package}.{name}")
        elif name in module_by_name:
            value = getattr(importlib.import_module(f"{package}.{module_by_name[name]}"), name)
        else:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        namespace[name] = value
        return value

    return __getattr__, exported_names.copy, exported_names
