"""Estimates the memory size of elements, and provides loops that stop at a size limit."""

import cython
import cython.cimports.numpy as cnp
from cython.cimports.cpython.object import PyObject
from cython.cimports.tfqueues._kernels.waiting.sleeper import get_time
from cython.cimports.tfqueues.resources.queues._kernels.packing import Packer
from cython.cimports.tfqueues.runners._kernels.retention import is_retained

cnp.import_array()

SCALAR_BYTES = cython.declare(cython.Py_ssize_t, 8)
# An object that does not report its size may be large, as a decoded image is.
OPAQUE_OBJECT_BYTES = cython.declare(cython.Py_ssize_t, 1 << 16)
# Longer sequences are estimated from their first item. The depth limit also ends cycles.
MAX_MEASURED_ITEMS = cython.declare(cython.Py_ssize_t, 8)
MAX_DEPTH = cython.declare(cython.int, 4)


def estimate_bytes(elements: list) -> float:
    """Return the approximate total size of `elements`."""
    total: cython.double = 0
    for element in elements:
        total += _estimate_value_bytes(element, 0)
    return total


def extend_within(results: list, items: object, max_bytes: cython.double) -> None:
    """Append from the iterator `items`, until it ends or `max_bytes` have been appended."""
    for item in items:
        results.append(item)
        max_bytes -= _estimate_value_bytes(item, 0)
        if max_bytes <= 0:
            break


def map_within(
    results: list, fn: object, elements: object, max_bytes: cython.double, copy_result: object
) -> None:
    """As `extend_within`, for the results of `fn`. A plain tuple is unpacked as its arguments.

    A result that `fn` retains, such as a reused buffer, is replaced by `copy_result(result)`
    unless that is None.
    """
    for element in elements:
        result = fn(*element) if type(element) is tuple else fn(element)
        if copy_result is not None and is_retained(
            cython.cast(cython.pointer[PyObject], result), element
        ):
            result = copy_result(result)
        results.append(result)
        max_bytes -= _estimate_value_bytes(result, 0)
        if max_bytes <= 0:
            break


def pack_within(
    packer: Packer,
    fn: object,
    items: list,
    many: cython.bint,
    deadline: cython.double,
    max_bytes: cython.Py_ssize_t,
) -> tuple:
    """Add `fn(item)` to `packer` for each item, until it passes `deadline` or `max_bytes`.

    Returns the number of items that were added, and the exception of the next one or None.
    """
    item_count: cython.Py_ssize_t = 0
    try:
        packer.reserve(len(items))
        for item in items:
            if many:
                packer.add_many(fn(item))
            else:
                packer.add(fn(item))
            item_count += 1
            if get_time() > deadline or packer.nbytes > max_bytes:
                break
    except BaseException as error:
        return item_count, error
    return item_count, None


@cython.cfunc
@cython.exceptval(-1)
def _estimate_value_bytes(value: object, depth: cython.int) -> cython.double:
    cls = type(value)
    if cls is int or cls is float or cls is bool or value is None:
        return SCALAR_BYTES
    if cnp.PyArray_Check(value):
        return _estimate_array_bytes(value, depth)
    if cls is bytes or cls is str or cls is bytearray:
        return len(value)
    if isinstance(value, cnp.generic):
        return SCALAR_BYTES
    if depth >= MAX_DEPTH:
        return OPAQUE_OBJECT_BYTES
    total: cython.double = 0
    if cls is dict:
        for item in cython.cast(dict, value).values():
            total += _estimate_value_bytes(item, depth + 1)
        return total
    if isinstance(value, dict):
        return _estimate_value_bytes(dict(value), depth)
    if cls is list and len(value) > MAX_MEASURED_ITEMS:
        return len(value) * _estimate_value_bytes(value[0], depth + 1)
    if cls is list or isinstance(value, tuple):
        for item in value:
            total += _estimate_value_bytes(item, depth + 1)
        return total
    if hasattr(cls, "__dataclass_fields__"):
        for name in cls.__dataclass_fields__:
            total += _estimate_value_bytes(getattr(value, name, None), depth + 1)
        return total
    try:
        return max(0, value.nbytes) if hasattr(cls, "nbytes") else OPAQUE_OBJECT_BYTES
    except Exception:  # A sparse tensor has the property, which raises.
        return OPAQUE_OBJECT_BYTES


@cython.cfunc
@cython.exceptval(-1)
def _estimate_array_bytes(array: cnp.ndarray, depth: cython.int) -> cython.double:
    size: cython.Py_ssize_t = cnp.PyArray_SIZE(array)
    if size and cnp.PyArray_ISOBJECT(array) and depth < MAX_DEPTH:
        return size * _estimate_value_bytes(next(array.flat), depth + 1)
    return size * cnp.PyArray_ITEMSIZE(array)
