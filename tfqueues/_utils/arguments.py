"""Validation of the counts and durations that users pass."""

import operator
from typing import Any

from tfqueues.errors import InvalidArgumentError

# Small enough that the sum of a few counts does not overflow 64 bits.
MAX_COUNT = 2**60
UNBOUNDED = 2 * MAX_COUNT


def as_integer(value: Any, parameter_name: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{parameter_name} must be an integer, got {value!r}.") from None


def as_count(value: Any, parameter_name: str, minimum: int = 0) -> int:
    """Return `value` as an int in `[minimum, MAX_COUNT]`."""
    count = as_integer(value, parameter_name)
    if count < minimum:
        raise InvalidArgumentError(f"{parameter_name} must be at least {minimum}, got {count}.")
    if count > MAX_COUNT:
        raise InvalidArgumentError(f"{parameter_name} must be at most 2**60, got {count}.")
    return count


def as_seconds(value: Any, parameter_name: str) -> float:
    """Return `value` as a non-negative float, which may be infinite."""
    if not hasattr(value, "__float__"):
        raise TypeError(f"{parameter_name} must be a number of seconds, got {value!r}.")
    seconds = float(value)
    if not seconds >= 0:
        raise InvalidArgumentError(f"{parameter_name} must be zero or more seconds, got {value!r}.")
    return seconds
