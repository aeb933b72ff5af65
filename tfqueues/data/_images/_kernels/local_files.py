"""Reads a file with one release of the GIL, which `open` would release for each system call."""

import os

import cython
from cython.cimports.cpython.bytes import PyBytes_FromStringAndSize
from cython.cimports.cpython.exc import PyErr_CheckSignals
from cython.cimports.libc.errno import EINTR, ENOMEM, errno
from cython.cimports.libc.stdlib import free, malloc
from cython.cimports.posix import fcntl, unistd
from cython.cimports.posix.stat import fstat, struct_stat

Contents = cython.struct(data=cython.p_char, size=cython.Py_ssize_t)


def read_local_file(path: str) -> bytes:
    """Return the contents of the regular file `path`, or raise `OSError`."""
    encoded_path: bytes = os.fsencode(path)
    c_path: cython.p_char = encoded_path
    while True:
        contents: Contents = Contents(cython.NULL, 0)
        with cython.nogil:
            error_number: cython.int = _read_path(c_path, cython.address(contents))
        try:
            if not error_number:
                return PyBytes_FromStringAndSize(contents.data, contents.size)
        finally:
            free(contents.data)
        if error_number != EINTR:
            raise OSError(error_number, os.strerror(error_number), path)
        PyErr_CheckSignals()


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _read_path(path: cython.p_char, contents: cython.pointer[Contents]) -> cython.int:
    """Return 0 or an error number. The caller frees `contents.data` in either case."""
    descriptor: cython.int = fcntl.open(path, fcntl.O_RDONLY | fcntl.O_CLOEXEC)
    if descriptor < 0:
        return errno
    error_number: cython.int = _read_descriptor(descriptor, contents)
    unistd.close(descriptor)
    return error_number


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _read_descriptor(descriptor: cython.int, contents: cython.pointer[Contents]) -> cython.int:
    status = cython.declare(struct_stat)
    if fstat(descriptor, cython.address(status)):
        return errno
    size: cython.Py_ssize_t = status.st_size
    contents.data = cython.cast(cython.p_char, malloc(size + 1))
    if not contents.data:
        return ENOMEM
    count: cython.Py_ssize_t = 1
    while count and contents.size < size:
        count = unistd.read(descriptor, contents.data + contents.size, size - contents.size)
        if count < 0:
            return errno
        contents.size += count
    return 0
