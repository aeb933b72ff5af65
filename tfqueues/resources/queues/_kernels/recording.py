"""Tracks which iterator each thread is advancing, so that its queue calls can be recorded."""

import os
from types import GeneratorType

import cython
from cython.cimports.cpython.object import PyObject
from cython.cimports.cpython.pythread import PyThread_get_thread_ident
from cython.cimports.cpython.ref import Py_XDECREF
from cython.cimports.tfqueues.resources.queues._kernels.recording import PyIter_Send, has_reads

_latest_read = None
_reads_lock = cython.declare(object, object())


@cython.final
@cython.cclass
class RecordingIterator:
    """Iterates over `items`, and reports the queue calls that it makes to `recorder`.

    `items` may be async. One thread or task reads it at a time. With `recorder=None`, it hides the
    calls from an outer recorder.
    """

    items: object
    recorder: object
    index = cython.declare(cython.Py_ssize_t, visibility="readonly")
    thread_id: cython.long
    previous: object
    is_used = cython.declare(cython.bint, visibility="readonly")

    def __cinit__(self, items: object, recorder: object, index: cython.Py_ssize_t = 0) -> None:
        self.items, self.recorder, self.index = items, recorder, index

    def __iter__(self) -> object:
        return self

    def __next__(self) -> object:
        has_ended: cython.bint = True
        if self.thread_id:
            raise ValueError("The iterator is already executing.")
        _activate_read(self)
        try:
            item = next(self.items)
            has_ended = False
            return item
        except StopIteration:
            _record_exhaustion(self)
            raise
        finally:
            _deactivate_read(self)
            _finish_read(self, has_ended)

    def read_async(self, default: object) -> object:
        """Return an awaitable of the next item of an async iterator, or of `default` at its end."""
        return _await_recorded(self, self.items.__anext__(), default)


@cython.cfunc
@cython.inline
@cython.exceptval(-1, check=False)
def _finish_read(read: RecordingIterator, has_ended: cython.bint) -> cython.int:
    read.index += 1
    if read.is_used and read.items is not None:
        read.recorder.finish_read(read.index - 1, has_ended)
    return 0


@cython.cfunc
@cython.exceptval(-1, check=False)
def _record_exhaustion(read: RecordingIterator) -> cython.int:
    if read.is_used and read.items is not None:
        read.recorder.record_exhaustion()
    return 0


def record_awaitable(awaitable: object, recorder: object) -> object:
    """Return `awaitable`, with its queue calls as part of a read that another thread records."""
    return _await_recorded(RecordingIterator(None, recorder), awaitable, None)


@cython.cfunc
def _await_recorded(read: RecordingIterator, awaitable: object, default: object) -> object:
    recorded: RecordedAwaitable = RecordedAwaitable.__new__(RecordedAwaitable)
    recorded.read, recorded.default = read, default
    recorded.steps = awaitable if type(awaitable) is GeneratorType else awaitable.__await__()
    return recorded


@cython.final
@cython.cclass
class RecordedAwaitable:
    """Activates `read` during each step of an awaitable, and not while other tasks run."""

    read: RecordingIterator
    steps: object
    default: object  # If not None, the result that replaces `StopAsyncIteration`.
    output: object  # What the latest step yielded or returned.

    def __await__(self) -> object:
        has_ended: cython.bint = True
        value: object = None
        error: object = None
        if self.read is None:
            raise TypeError("A RecordedAwaitable cannot be constructed directly.")
        try:
            while not _run_step(self, value, error):
                try:
                    value, error = (yield self.output), None
                except BaseException as thrown_error:
                    error = thrown_error
            has_ended = False
            return self.output
        except StopAsyncIteration:
            _record_exhaustion(self.read)
            if self.default is None:
                raise
            return self.default
        finally:
            error = None
            _finish_read(self.read, has_ended)


@cython.cfunc
@cython.exceptval(-1, check=False)
def _run_step(awaitable: RecordedAwaitable, value: object, error: object) -> cython.bint:
    """Resume `awaitable`, and set its `output`. Return whether that is its result."""
    output: cython.pointer[PyObject] = cython.NULL
    if awaitable.read.thread_id:
        raise ValueError("The iterator is already executing.")
    _activate_read(awaitable.read)
    try:
        if error is None:
            status: cython.int = PyIter_Send(awaitable.steps, value, cython.address(output))
            awaitable.output = cython.cast(object, output)
            Py_XDECREF(output)
            return status == 0
        if not hasattr(awaitable.steps, "throw"):
            raise error
        awaitable.output = awaitable.steps.throw(error)
        return False
    except StopIteration as end:
        awaitable.output = end.value
        return True
    finally:
        _deactivate_read(awaitable.read)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _activate_read(read: RecordingIterator) -> cython.void:
    global _latest_read
    with cython.critical_section(_reads_lock):
        read.thread_id, read.previous = PyThread_get_thread_ident(), _latest_read
        _latest_read = read


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _deactivate_read(read: RecordingIterator) -> cython.void:
    global _latest_read
    with cython.critical_section(_reads_lock):
        later_read: RecordingIterator = _latest_read
        if later_read is read:
            _latest_read = read.previous
        else:
            while later_read is not None and later_read.previous is not read:
                later_read = later_read.previous
            if later_read is not None:  # A fork clears the list.
                later_read.previous = read.previous
        read.thread_id, read.previous = 0, None


def _clear_reads() -> None:
    global _latest_read
    _latest_read = None


os.register_at_fork(after_in_child=_clear_reads)


@cython.ccall
def get_recorder() -> object:
    """Return the recorder of the innermost read on this thread, or None."""
    if not has_reads():
        return None
    thread_id: cython.long = PyThread_get_thread_ident()
    with cython.critical_section(_reads_lock):
        read: RecordingIterator = _latest_read
        while read is not None and read.thread_id != thread_id:
            read = read.previous
    if read is None:
        return None
    read.is_used = read.recorder is not None
    return read.recorder
