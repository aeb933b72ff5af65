# Declarations that Cython's and NumPy's own .pxd files omit.

from cpython.object cimport PyObject, PyTypeObject
from cpython.pystate cimport PyThreadState
from numpy cimport PyArray_Descr, npy_intp

cdef extern from "Python.h":
    PyThreadState* PyEval_SaveThread()
    void PyEval_RestoreThread(PyThreadState* state) nogil
    bint PY_LITTLE_ENDIAN
    # Fails only if `value` is finite and too large for float16.
    int PyFloat_Pack2(double value, char* target, bint is_little_endian)

cdef extern from *:
    void prefetch "__builtin_prefetch" (void* address, ...) nogil

cdef extern from "sched.h":
    int sched_yield() nogil

cdef extern from "pythread.h":
    int PyThread_acquire_lock_timed(void* lock, long long microseconds, int interruptible) nogil

cdef extern from "numpy/arrayobject.h":
    PyTypeObject PyArray_Type
    # Steals a reference to `dtype`.
    object PyArray_NewFromDescr(
        PyTypeObject* subtype, PyArray_Descr* dtype, int rank, npy_intp* dims, npy_intp* strides,
        void* data, int flags, PyObject* template
    )
    object PyArray_Scalar(void* data, PyArray_Descr* dtype, PyObject* base)

    ctypedef struct PyArrayObject
    char* PyArray_BYTES(PyArrayObject* array) nogil
    npy_intp* PyArray_DIMS(PyArrayObject* array) nogil
    int PyArray_NDIM(PyArrayObject* array) nogil

# Accessors for borrowed arrays. They change no reference count, so they need no GIL.
cdef inline char* get_array_data(void* array) noexcept nogil:
    return PyArray_BYTES(<PyArrayObject*>array)

cdef inline npy_intp* get_array_dims(void* array) noexcept nogil:
    return PyArray_DIMS(<PyArrayObject*>array)

cdef inline int get_array_rank(void* array) noexcept nogil:
    return PyArray_NDIM(<PyArrayObject*>array)
