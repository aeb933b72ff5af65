"""Reports the references that C structures own to the cyclic garbage collector.

Cython generates `tp_traverse` from a class's object fields only. A class that owns other references
installs its own function with `replace_traverse`. Such a function reports each owned reference
once, changes no reference count, and returns the first nonzero result of `visit`.
"""

import cython
import cython.cimports.numpy as cnp
from cython.cimports.cpython.object import PyObject, PyTypeObject, traverseproc, visitproc
from cython.cimports.cpython.ref import _Py_REFCNT
from cython.cimports.tfqueues._kernels.storage.structs import Cell, Record

cnp.import_array()


@cython.cfunc
@cython.exceptval(check=False)
def replace_traverse(cls: object, traverse: traverseproc) -> traverseproc:
    """Set the `tp_traverse` of `cls`, which has an object field, and return the previous one."""
    type_object = cython.cast(cython.pointer[PyTypeObject], cls)
    previous: traverseproc = type_object.tp_traverse
    type_object.tp_traverse = traverse
    return previous


@cython.cfunc
@cython.exceptval(-1, check=False)
def visit_value(
    value: cython.pointer[PyObject], visit: visitproc, argument: cython.p_void
) -> cython.int:
    """Visit `value`, which may be NULL.

    The collector does not track NumPy arrays. If the caller has the only reference to an object
    array, the items of that array are visited as the caller's own.
    """
    if value == cython.NULL:
        return 0
    if not (
        _Py_REFCNT(value) == 1
        and cnp.PyArray_CheckExact(cython.cast(object, value))
        and cnp.PyArray_TYPE(cython.cast(cnp.ndarray, value)) == cnp.NPY_OBJECT
        and cnp.PyArray_CHKFLAGS(
            cython.cast(cnp.ndarray, value), cnp.NPY_ARRAY_OWNDATA | cnp.NPY_ARRAY_C_CONTIGUOUS
        )
    ):
        return visit(value, argument)
    items = cython.cast(
        cython.pointer[cython.pointer[PyObject]], cnp.PyArray_DATA(cython.cast(cnp.ndarray, value))
    )
    for index in range(cnp.PyArray_SIZE(cython.cast(cnp.ndarray, value))):
        status: cython.int = 0 if items[index] == cython.NULL else visit(items[index], argument)
        if status:
            return status
    return 0


@cython.cfunc
@cython.exceptval(-1, check=False)
def visit_record(
    record: cython.pointer[Record], visit: visitproc, argument: cython.p_void
) -> cython.int:
    """Visit the objects that `record`, which may be NULL, stores."""
    if record == cython.NULL:
        return 0
    cells = cython.cast(cython.pointer[Cell], record + 1)
    for index in range(record.cell_count):
        status: cython.int = visit_value(cells[index].owner, visit, argument)
        if status:
            return status
    return 0
