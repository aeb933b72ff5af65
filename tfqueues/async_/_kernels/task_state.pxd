cimport cython
from cpython.object cimport PyObject

cdef extern from "Python.h":
    ctypedef struct ThreadState "PyThreadState":
        PyObject* async_gen_firstiter
    ThreadState* get_thread_state "PyThreadState_Get"()

@cython.final
cdef class TaskState:
    cdef long thread_id
    cdef object coroutine
    cdef PyObject* loop_hook    # The loop's hook for async generators. It is only compared.
    cdef object task_reference  # A weak reference to the asyncio task, or None.
    cdef object task_info       # anyio's `TaskInfo`, or None until it is needed.
    cdef readonly object loop  # The asyncio loop or the trio token.
    cdef readonly object backend  # anyio's `AsyncBackend` class for `loop`.
    cdef readonly bint is_asyncio
    cdef double time_slice_end

    cpdef object start_time_slice(self)
    cpdef bint has_pending_cancellation(self) except? -1
    cdef bint is_checkpoint_due(self) except? -1

cpdef TaskState get_task_state()
