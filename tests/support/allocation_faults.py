"""Fault injection: fail each allocation of a call in turn, and compare the resource's state.

`_testcapi.set_nomemory` hooks CPython's three allocator domains, which covers objects and the
kernels' `PyMem_Malloc` calls. A NumPy memory handler routes array data through the same hook.
"""

import ctypes
import dataclasses
import functools
import gc
import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import pytest

from support.comparison import to_comparable
from support.scripts import run_in_forked_process

Resource = TypeVar("Resource")

# How many consecutive allocations fail. The long burst also fails the allocations of a rollback.
# It is finite because CPython 3.11 retries an allocation without limit while it unwinds a frame.
FAILURE_COUNTS = (1, 200)
MAX_ALLOCATION_COUNT = 5000
PROBE_ALLOCATION_COUNT = 20
PYMEM_DOMAIN_RAW = 0
# The index of `PyDataMem_SetHandler` in NumPy's C API table, which is part of its stable ABI.
SET_HANDLER_API_INDEX = 304
HANDLER_CAPSULE_NAME = b"mem_handler"


class NumpyMemoryHandler(ctypes.Structure):
    """`PyDataMem_Handler`. Its `allocator` has the layout of CPython's `PyMemAllocatorEx`."""

    _fields_ = (
        ("name", ctypes.c_char * 127),
        ("version", ctypes.c_uint8),
        ("allocator", ctypes.c_void_p * 5),
    )


NUMPY_HANDLER = NumpyMemoryHandler(b"allocation_faults", 1)


def get_python_function(name: str, result_type: Any, *argument_types: Any) -> Any:
    return ctypes.PYFUNCTYPE(result_type, *argument_types)((name, ctypes.pythonapi))


@functools.cache
def create_numpy_handler() -> tuple[Callable[[object], object], object]:
    """Return `PyDataMem_SetHandler` and a handler that allocates through the `_testcapi` hook."""
    testcapi = pytest.importorskip("_testcapi")
    pointer, string = ctypes.c_void_p, ctypes.c_char_p
    get_allocator = get_python_function("PyMem_GetAllocator", None, ctypes.c_int, pointer)
    get_pointer = get_python_function("PyCapsule_GetPointer", pointer, ctypes.py_object, string)
    create_capsule = get_python_function(
        "PyCapsule_New", ctypes.py_object, pointer, string, pointer
    )
    testcapi.set_nomemory(2**30)
    get_allocator(PYMEM_DOMAIN_RAW, NUMPY_HANDLER.allocator)
    testcapi.remove_mem_hooks()
    api_capsule = pytest.importorskip("numpy._core._multiarray_umath")._ARRAY_API
    api_table = ctypes.cast(get_pointer(api_capsule, None), ctypes.POINTER(pointer))
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)
    handler = create_capsule(ctypes.addressof(NUMPY_HANDLER), HANDLER_CAPSULE_NAME, None)
    return signature(api_table[SET_HANDLER_API_INDEX]), handler


@dataclasses.dataclass
class InjectionOutcome:
    result: Any
    error: Exception | None
    was_injected: bool
    """False if the call made too few allocations to reach the failing one."""


def call_with_failures(
    call: Callable[[Resource], Any], resource: Resource, index: int, failure_count: int
) -> InjectionOutcome:
    """Run `call(resource)` while `failure_count` allocations fail, starting at number `index`.

    The allocations of other threads would fail too, so callers use `run_in_forked_process`.
    """
    testcapi = pytest.importorskip("_testcapi")
    set_handler, handler = create_numpy_handler()
    outcome = InjectionOutcome(None, None, True)
    probe_sizes = iter([64] * PROBE_ALLOCATION_COUNT)
    previous_handler = set_handler(handler)
    gc.collect()  # Empties the free lists, so that each new tuple, list and dict is allocated.
    testcapi.set_nomemory(index, index + failure_count)
    try:
        outcome.result = call(resource)
        try:
            for size in probe_sizes:
                b"x" * size
        except MemoryError:
            outcome.was_injected = False
    except Exception as error:  # CPython and NumPy report some failures as SystemError.
        outcome.error = error
    finally:
        testcapi.remove_mem_hooks()
        set_handler(previous_handler)
    return outcome


def check_allocation_failures(
    create_resource: Callable[[], Resource],
    call: Callable[[Resource], Any],
    get_state: Callable[[Resource], Any],
    failure_counts: tuple[int, ...] = FAILURE_COUNTS,
) -> int:
    """Assert that `call` is atomic whichever allocation fails, and return how often it raised.

    A call that raises must leave the state unchanged, and is then repeated without failures.
    Either way, the result and the final state must equal those of an undisturbed call.

    Args:
        create_resource: Returns a new resource, in the same state each time.
        call: Calls one method and returns its result. It must not allocate after that call.
        get_state: Returns the observable state of a resource without changing it.
        failure_counts: The numbers of consecutive allocations to fail.
    """
    create_numpy_handler()  # Skips the test if CPython lacks the hook.
    reference = create_resource()
    initial_state = to_comparable(get_state(reference))
    expected_result = to_comparable(call(reference))
    expected_state = to_comparable(get_state(reference))

    @run_in_forked_process
    def inject_failures() -> int:
        error_count = 0
        gc.freeze()  # Keeps the collection before each call short.
        for failure_count in failure_counts:
            for index in itertools.count():
                assert index < MAX_ALLOCATION_COUNT, "the call never succeeded"
                resource = create_resource()
                outcome = call_with_failures(call, resource, index, failure_count)
                context = f"{index=}, {failure_count=}, {outcome.error=}"
                if outcome.error is not None:
                    error_count += 1
                    state = to_comparable(get_state(resource))
                    assert state == initial_state, f"{context}: {initial_state} became {state}"
                    outcome.result = call(resource)
                result = to_comparable(outcome.result)
                assert result == expected_result, f"{context}: {result} != {expected_result}"
                state = to_comparable(get_state(resource))
                assert state == expected_state, f"{context}: {state} != {expected_state}"
                if not outcome.was_injected:
                    break
        return error_count

    return inject_failures()
