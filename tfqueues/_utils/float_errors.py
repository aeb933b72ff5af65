"""Running NumPy operations with floating-point errors ignored."""

import contextvars
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

Result = TypeVar("Result")

_CONTEXT = contextvars.Context()
_CONTEXT.run(np.seterr, all="ignore")
# Returns a context to `run` in. Hot paths call it directly, which saves a Python frame.
create_quiet_context = _CONTEXT.copy


def ignore_float_errors(function: Callable[..., Result], *arguments: Any) -> Result:
    """Return `function(*arguments)`, with no warning or error for an overflow or a NaN.

    `np.errstate` sets a context variable, and CPython's `ContextVar.set` can crash, or leave the
    variable set, when an allocation fails. Running in a copy of a prepared context does neither.
    """
    return create_quiet_context().run(function, *arguments)
