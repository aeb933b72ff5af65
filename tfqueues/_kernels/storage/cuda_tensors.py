"""Finds the PyTorch tensors in stored objects, so that a consumer's CUDA stream can wait for them.

A process that has not initialized CUDA inspects no object.
"""

import gc
import sys
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType

import cython
import cython.cimports.numpy as cnp
from cython.cimports.cpython.object import (
    Py_TPFLAGS_HAVE_GC,
    Py_TYPE,
    PyObject_TypeCheck,
    PyTypeObject,
)

cnp.import_array()

# The search is breadth-first, and this limit keeps it short in a large graph of objects.
MAX_CONTAINER_COUNT = cython.declare(cython.Py_ssize_t, 256)
MIN_CYCLE_CHECK_INDEX = cython.declare(cython.Py_ssize_t, 8)
# A longer sequence that starts with a number or a string is taken to contain no tensor.
MAX_MIXED_LENGTH = cython.declare(cython.Py_ssize_t, 64)
CODE_TYPES = cython.declare(set, {ModuleType, FunctionType, BuiltinFunctionType, MethodType})

_modules = cython.declare(dict, sys.modules)
_registry = cython.declare(object, None)
_events = cython.declare(dict, {})


def set_event_registry(registry: object) -> None:
    """Install the `CudaEventRegistry`, which belongs to a higher layer."""
    global _registry, _events
    _registry, _events = registry, registry.events


@cython.cfunc
@cython.exceptval(-1, check=False)
def record_cuda_events(value: object) -> cython.int:
    """Call this when `value`, an object or an array of objects, is stored."""
    if not _is_container(value):
        return 0
    cuda = _modules.get("torch.cuda")
    # `is_initialized()` would take as long as the enqueue.
    if cuda is None or not getattr(cuda, "_initialized", False):
        return 0
    if tensors := find_instances(value, _modules["torch"].Tensor):
        _registry.record_events(tensors)
    return 0


@cython.cfunc
@cython.exceptval(-1, check=False)
def wait_for_cuda_events(value: object) -> cython.int:
    """Call this when `value`, an object or an array of objects, is returned to a consumer."""
    if not (_events and _is_container(value)):
        return 0
    if tensors := find_instances(value, _modules["torch"].Tensor):
        _registry.wait_for_events(tensors)
    return 0


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _is_container(value: object) -> cython.bint:
    """Return whether `value` can refer to other objects, as a tensor can."""
    if cnp.PyArray_Check(value):
        return cnp.PyArray_TYPE(cython.cast(cnp.ndarray, value)) == cnp.NPY_OBJECT
    return (Py_TYPE(value).tp_flags & Py_TPFLAGS_HAVE_GC) != 0


@cython.ccall
def find_instances(value: object, cls: object) -> list:
    """Return the instances of `cls` among the items and attributes nested in `value`.

    An instance can occur more than once.
    """
    instances: list = []
    containers: list = []
    _visit(value, cls, instances, containers)
    max_count: cython.Py_ssize_t = MAX_CONTAINER_COUNT
    if cnp.PyArray_Check(value):
        max_count *= cnp.PyArray_SIZE(cython.cast(cnp.ndarray, value))
    visited_ids: set = set()
    for index, container in enumerate(containers):  # The loop appends to `containers`.
        if index >= MIN_CYCLE_CHECK_INDEX:
            if id(container) in visited_ids:
                continue
            if len(visited_ids) == max_count:
                break
            visited_ids.add(id(container))
        if type(container) is dict:
            with cython.critical_section(container):
                for item in cython.cast(dict, container).values():
                    _visit(item, cls, instances, containers)
        else:
            for item in _get_items(container):
                _visit(item, cls, instances, containers)
    return instances


@cython.cfunc
@cython.inline
@cython.exceptval(-1, check=False)
def _visit(value: object, cls: object, instances: list, containers: list) -> cython.int:
    if _is_container(value):
        is_instance: cython.bint = PyObject_TypeCheck(
            value, cython.cast(cython.pointer[PyTypeObject], cls)
        )
        (instances if is_instance else containers).append(value)
    return 0


@cython.cfunc
def _get_items(container: object) -> object:
    if type(container) is list or type(container) is tuple:
        is_long: cython.bint = len(container) > MAX_MIXED_LENGTH
        return () if is_long and not _is_container(container[0]) else container
    if cnp.PyArray_Check(container):
        return cnp.PyArray_IterNew(container)
    if isinstance(container, type) or type(container) in CODE_TYPES:
        return ()
    module_name = type(container).__module__
    # The package's own objects order their transfers themselves.
    if type(module_name) is str and cython.cast(str, module_name).startswith("tfqueues."):
        return ()
    return gc.get_referents(container)
