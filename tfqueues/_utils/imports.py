"""Importing of optional dependencies."""

import importlib
from typing import Any

from tfqueues.errors import NotFoundError


def import_extra(module_name: str, extra: str) -> Any:
    """Import `module_name`, or raise a `NotFoundError` that names the `extra` to install."""
    try:
        return importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        package = module_name.partition(".")[0]
        if error.name not in (module_name, package):
            raise
        raise NotFoundError(
            f"{package} is not installed: pip install 'tfqueues[{extra}]'."
        ) from error
