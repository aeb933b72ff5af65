"""The errors that tfqueues raises, with TensorFlow's names and status codes."""

from typing import ClassVar

OK = 0
CANCELLED = 1
UNKNOWN = 2
INVALID_ARGUMENT = 3
DEADLINE_EXCEEDED = 4
NOT_FOUND = 5
ALREADY_EXISTS = 6
PERMISSION_DENIED = 7
RESOURCE_EXHAUSTED = 8
FAILED_PRECONDITION = 9
ABORTED = 10
OUT_OF_RANGE = 11
UNIMPLEMENTED = 12
INTERNAL = 13
UNAVAILABLE = 14
DATA_LOSS = 15
UNAUTHENTICATED = 16


class OpError(Exception):
    """The base class of every tfqueues error."""

    error_code: ClassVar[int] = UNKNOWN
    """The TensorFlow status code of this error class."""

    enqueued: int = 0
    """The number of rows that `enqueue_many` inserted before this error."""

    may_have_completed: bool = False
    """Whether a handle's call ended without a reply, and may have changed the resource."""

    @property
    def message(self) -> str:
        """The error message."""
        return str(self)


class CancelledError(OpError):
    """The resource was closed, or the worker that made the call was stopped."""

    error_code = CANCELLED


class UnknownError(OpError):
    """An error with no more specific code."""


class InvalidArgumentError(OpError, ValueError):
    """An argument is invalid. The call changed nothing."""

    error_code = INVALID_ARGUMENT


class DeadlineExceededError(OpError, TimeoutError):
    """The call's timeout expired."""

    error_code = DEADLINE_EXCEEDED


class NotFoundError(OpError):
    """A requested resource, file or package does not exist."""

    error_code = NOT_FOUND


class AlreadyExistsError(OpError):
    """The resource or file to create already exists."""

    error_code = ALREADY_EXISTS


class PermissionDeniedError(OpError):
    """The caller lacks permission for the operation."""

    error_code = PERMISSION_DENIED


class ResourceExhaustedError(OpError):
    """The call would exceed a limit, such as a capacity or a memory limit."""

    error_code = RESOURCE_EXHAUSTED


class FailedPreconditionError(OpError):
    """The object is not in a state that allows the call."""

    error_code = FAILED_PRECONDITION


class AbortedError(OpError):
    """The call was aborted so that other calls could proceed."""

    error_code = ABORTED


class OutOfRangeError(OpError):
    """The data has ended normally, as when a queue is closed and empty."""

    error_code = OUT_OF_RANGE


class UnimplementedError(OpError):
    """The operation is not supported for this input."""

    error_code = UNIMPLEMENTED


class InternalError(OpError):
    """An internal invariant was violated."""

    error_code = INTERNAL


class UnavailableError(OpError):
    """The resource is unreachable, as when its owner process has exited."""

    error_code = UNAVAILABLE


class DataLossError(OpError):
    """Stored data is corrupt or truncated."""

    error_code = DATA_LOSS


class UnauthenticatedError(OpError):
    """The caller could not be authenticated."""

    error_code = UNAUTHENTICATED


class ProducerError(OpError):
    """The data ended because a producer failed. `__cause__` is the producer's exception."""

    error_code = ABORTED
