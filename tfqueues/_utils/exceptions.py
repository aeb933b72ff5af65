"""Reconstruction of an exception from its class, arguments and attributes."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeVar

_Error = TypeVar("_Error", bound=BaseException)


def build_exception(
    error_type: type[_Error], args: tuple[Any, ...], attributes: Mapping[str, Any]
) -> _Error:
    """Return an `error_type` instance with `args` and the instance `attributes`.

    A user-defined `__init__` is not called, because its parameters may differ from `args`. That of
    a built-in exception is called, because it sets fields such as `UnicodeError.encoding`.
    """
    error = error_type.__new__(error_type, *args)
    if error_type.__module__ == "builtins":
        with suppress(TypeError):
            error = error_type(*args)
    vars(error).update(attributes)
    return error
