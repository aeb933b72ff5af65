"""Serializes an exception for another process, whether or not the exception can be pickled."""

import itertools
import multiprocessing
import os
import pickle
import traceback
from contextlib import suppress
from typing import Any, NamedTuple

import cloudpickle

from tfqueues._utils.exceptions import build_exception
from tfqueues.errors import UnknownError

MAX_CAUSES = 32


class SerializedException(NamedTuple):
    """An exception as plain data.

    Attributes:
        pickled: The pickled exception, or None if it does not survive pickling.
        summary: Its type and message, for an `UnknownError` if unpickling fails.
        traceback_text: Its formatted traceback, which becomes a note.
        cause: Its cause or context.
    """

    pickled: bytes | None
    summary: str
    traceback_text: str | None
    cause: "SerializedException | None"

    def rebuild(self) -> BaseException:
        error: BaseException = UnknownError(self.summary)
        with suppress(Exception):  # The exception's class may not exist in this process.
            error = pickle.loads(self.pickled or b"")
        with suppress(Exception):  # A frozen exception rejects notes and causes.
            if self.traceback_text:
                error.add_note(self.traceback_text)
            if self.cause:
                error.__cause__ = self.cause.rebuild()
        return error


def serialize_exception(
    error: BaseException, with_traceback: bool = True, depth: int = 0
) -> SerializedException:
    cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    frames = "".join(traceback.format_tb(error.__traceback__ if with_traceback else None)).rstrip()
    return SerializedException(
        _pickle_exception(error),
        "".join(traceback.format_exception_only(error)).rstrip(),
        f"Traceback in process {os.getpid()}:\n{frames}" if frames else None,
        serialize_exception(cause, True, depth + 1) if cause and depth < MAX_CAUSES else None,
    )


class PicklableException:
    """A wrapper that unpickles as `error`."""

    def __init__(self, error: BaseException) -> None:
        self._serialized = serialize_exception(error)

    @classmethod
    def wrap_if_exception(cls, value: object) -> object:
        return cls(value) if isinstance(value, BaseException) else value

    def __reduce__(self) -> Any:
        return SerializedException.rebuild, (self._serialized,)


def _pickle_exception(error: BaseException) -> bytes | None:
    """Return the most complete pickle of `error` that preserves its message, or None.

    Unpickling calls the class with `args`, which corrupts an exception with its own `__init__`.
    """
    notes = {"__notes__": getattr(error, "__notes__", [])}
    candidates = (
        error,
        _ExceptionWithoutInit(error, vars(error)),
        _ExceptionWithoutInit(error, notes),
    )
    # The parent of a `multiprocessing` child has the same `__main__`, whose classes cloudpickle
    # would copy. The parent's `except` clause would not match such a copy.
    picklers = [pickle, cloudpickle] if multiprocessing.parent_process() else [cloudpickle]
    for candidate, pickler in itertools.product(candidates, picklers):
        with suppress(Exception):
            pickled: bytes = pickler.dumps(candidate)
            if str(pickle.loads(pickled)) == str(error):
                return pickled
    return None


class _ExceptionWithoutInit(NamedTuple):
    """Unpickles as `error` with the attributes `state`, without a call of its `__init__`."""

    error: BaseException
    state: dict[str, Any]

    def __reduce__(self) -> Any:
        return build_exception, (type(self.error), self.error.args, self.state)
