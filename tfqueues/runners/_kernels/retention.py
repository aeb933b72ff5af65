"""Detects from reference counts whether a function may later overwrite the result that it returned.

A new array, tensor or container has one reference. One with more is retained, unless it is part of
the function's input, which the pipeline owns.
"""

import sys

import cython
import cython.cimports.numpy as cnp
from cython.cimports.cpython.dict import PyDict_Next
from cython.cimports.cpython.object import PyObject
from cython.cimports.cpython.ref import _Py_REFCNT
from cython.cimports.cpython.sequence import PySequence_Fast_GET_ITEM, PySequence_Fast_GET_SIZE

from tfqueues._utils.dataclass_fields import get_fields, is_dataclass_instance

cnp.import_array()

# This also ends cycles.
MAX_DEPTH = cython.declare(cython.int, 8)
# The references that `_is_retained` adds to its argument.
LOCAL_REFERENCE_COUNT = cython.declare(cython.Py_ssize_t, 1)


@cython.cfunc
@cython.exceptval(-1)
def is_retained(result: cython.pointer[PyObject], element: object) -> cython.bint:
    """Return whether other code refers to a mutable part of `result`, which has one owner."""
    return _is_retained(result, element, 1, 0)


@cython.cfunc
@cython.exceptval(-1)
def _is_retained(
    pointer: cython.pointer[PyObject], element: object, owner_count: cython.int, depth: cython.int
) -> cython.bint:
    """`owner_count` references belong to the result. It is 0 in a tuple that other code has."""
    value = cython.cast(object, pointer)
    is_shared: cython.bint = _Py_REFCNT(pointer) > owner_count + LOCAL_REFERENCE_COUNT
    if cnp.PyArray_Check(value):
        return cnp.PyArray_ISWRITEABLE(value) and _is_array_retained(value, element, is_shared)
    if depth == MAX_DEPTH or _is_scalar(value):
        return False
    owner_count = 1
    if isinstance(value, tuple):
        owner_count = not is_shared
    elif isinstance(value, (dict, list, bytearray)) or _is_dataclass(value):
        if is_shared and not _contains(element, pointer, 0):
            return True
        if isinstance(value, bytearray):
            return False
        if not isinstance(value, (dict, list)):
            value, owner_count = _get_children(value), 2
    else:
        return _is_torch_tensor(value) and _is_tensor_retained(value, element, is_shared)
    position: cython.Py_ssize_t = 0
    with cython.critical_section(value):
        while True:
            child = _get_next_child(value, cython.address(position))
            if child == cython.NULL:
                break
            if _is_retained(child, element, owner_count, depth + 1):
                return True
    return False


@cython.cfunc
@cython.exceptval(-1)
def _is_array_retained(array: cnp.ndarray, element: object, is_shared: cython.bint) -> cython.bint:
    owner: cython.pointer[PyObject] = _get_owner(array)
    if owner != cython.cast(cython.pointer[PyObject], array):
        is_shared = is_shared or _Py_REFCNT(owner) > 1
        base = cython.cast(object, owner)
        if not cnp.PyArray_Check(base):
            if _is_torch_tensor(base):
                return _is_tensor_retained(base, element, is_shared)
            is_shared = is_shared or type(base) is memoryview  # Its exporter may be retained.
    return is_shared and not _contains(element, owner, 0)


@cython.cfunc
@cython.exceptval(-1)
def _is_tensor_retained(tensor: object, element: object, is_shared: cython.bint) -> cython.bint:
    """A storage that is not resizable is shared with NumPy, whose references are unknown."""
    torch = sys.modules["torch"]
    is_shared = is_shared or tensor._use_count() > 1
    if tensor.layout is not torch.strided:
        return is_shared
    storage = tensor.untyped_storage()
    # `tensor` and `storage` each have one reference.
    if not is_shared and storage.resizable() and torch._C._storage_Use_Count(storage._cdata) == 2:
        return False
    return not _contains_address(element, storage.data_ptr(), 0)


@cython.cfunc
@cython.exceptval(-1)
def _contains_address(value: object, address: cython.size_t, depth: cython.int) -> cython.bint:
    """Return whether an array, or the storage of a tensor, in `value` starts at `address`."""
    if cnp.PyArray_Check(value):
        return cython.cast(cython.size_t, cnp.PyArray_DATA(value)) == address
    if depth == MAX_DEPTH or _is_scalar(value):
        return False
    if isinstance(value, (tuple, dict, list)) or _is_dataclass(value):
        for child in _get_children(value):
            if _contains_address(child, address, depth + 1):
                return True
    is_dense: cython.bint = _is_torch_tensor(value) and value.layout is sys.modules["torch"].strided
    return is_dense and value.untyped_storage().data_ptr() == address


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _is_scalar(value: object) -> cython.bint:
    return value is None or cnp.PyArray_IsAnyScalar(value)


@cython.cfunc
@cython.exceptval(-1)
def _is_dataclass(value: object) -> cython.bint:
    return hasattr(value, "__dataclass_fields__") and is_dataclass_instance(value)


@cython.cfunc
@cython.exceptval(-1)
def _is_torch_tensor(value: object) -> cython.bint:
    return hasattr(value, "untyped_storage") and hasattr(value, "_use_count")


@cython.cfunc
def _get_children(value: object) -> list:
    if isinstance(value, (tuple, list)):
        return list(value)
    return list((value if isinstance(value, dict) else get_fields(value)).values())


@cython.cfunc
@cython.exceptval(-1)
def _contains(value: object, target: cython.pointer[PyObject], depth: cython.int) -> cython.bint:
    """Return whether `target` is a container in `value`, or the owner of one of its arrays."""
    if cnp.PyArray_Check(value):
        return _get_owner(value) == target
    if cython.cast(cython.pointer[PyObject], value) == target:
        return True
    if depth == MAX_DEPTH or _is_scalar(value):
        return False
    if not isinstance(value, (tuple, dict, list)):
        return _is_dataclass(value) and _contains(_get_children(value), target, depth)
    position: cython.Py_ssize_t = 0
    with cython.critical_section(value):
        while True:
            child = _get_next_child(value, cython.address(position))
            if child == cython.NULL:
                break
            if _contains(cython.cast(object, child), target, depth + 1):
                return True
    return False


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _get_owner(array: cnp.ndarray) -> cython.pointer[PyObject]:
    base: cython.pointer[PyObject] = cnp.PyArray_BASE(array)
    return cython.cast(cython.pointer[PyObject], array) if base == cython.NULL else base


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _get_next_child(
    container: object, position: cython.pointer[cython.Py_ssize_t]
) -> cython.pointer[PyObject]:
    """Return a borrowed reference to the next item of a dict, list or tuple, or NULL at its end."""
    child: cython.pointer[PyObject] = cython.NULL
    if isinstance(container, dict):
        PyDict_Next(container, position, cython.NULL, cython.address(child))
    elif position[0] < PySequence_Fast_GET_SIZE(container):
        child = PySequence_Fast_GET_ITEM(container, position[0])
        position[0] += 1
    return child
