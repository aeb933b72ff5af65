"""Inspection of callables: their parameters, whether they are async, and their `timeout`."""

import enum
import inspect
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, Final, NamedTuple


def get_unbound_parameters(fn: Callable[..., Any]) -> Collection[str]:
    """Return the parameter names of `fn`, except the keywords that a `partial` has bound."""
    try:
        # A torch module's own signature is (*args, **kwargs).
        names = inspect.signature(getattr(fn, "forward", fn)).parameters
    except ValueError:  # Some built-in functions have no signature.
        return ()
    return names.keys() - (fn.keywords if isinstance(fn, partial) else {})


def has_function_kind(fn: object, is_kind: Callable[[Any], bool]) -> bool:
    """Apply a predicate of `inspect` to `fn`, and to its `__call__` method."""
    return is_kind(fn) or is_kind(type(fn).__call__)


def is_async(fn: object) -> bool:
    """Return whether `fn` is a coroutine function, or an object whose `__call__` is one."""
    return has_function_kind(fn, inspect.iscoroutinefunction)


class TimeoutParameter(NamedTuple):
    """The `timeout` parameter of a blocking method, which the method passes to `Call.run`."""

    position: int
    """The index of `timeout` among the parameters after `self`."""
    is_opt_in: bool
    """Whether the method, like `TensorArray.read`, waits only if `timeout` is passed."""

    def is_passed(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Return whether a call with `args` and `kwargs` passes `timeout`."""
        return len(args) > self.position or "timeout" in kwargs


def find_timeout_parameter(method: Callable[..., Any]) -> TimeoutParameter | None:
    """Return the `timeout` parameter of `method`, or None if the method never blocks."""
    parameters = inspect.signature(method).parameters
    if "timeout" not in parameters:
        return None
    return TimeoutParameter(
        list(parameters).index("timeout") - 1, parameters["timeout"].default is NO_WAIT
    )


class NoWaitSentinel(enum.Enum):
    """The default `timeout` of a method that waits only if the caller passes a timeout."""

    NO_WAIT = enum.auto()


NO_WAIT: Final = NoWaitSentinel.NO_WAIT
