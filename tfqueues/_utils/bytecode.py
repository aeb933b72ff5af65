"""The variables and attributes that a function's bytecode reads and modifies."""

import dis
import functools
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import NamedTuple

_GLOBAL_LOADS = {"LOAD_GLOBAL", "LOAD_NAME"}
_ATTRIBUTE_LOADS = {"LOAD_ATTR", "LOAD_METHOD"}
_ASSIGNMENTS = {"STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR"}
_ITEM_ASSIGNMENTS = {"STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR"}
_MUTATING_METHODS = {
    *("append", "appendleft", "extend", "insert", "pop", "popleft", "popitem"),
    *("add", "discard", "remove", "clear", "update", "setdefault"),
}
_CALLS = {"CALL", "CALL_KW", "CALL_FUNCTION_EX"}
_METHODS_WITH_TUNING_ARGUMENTS = {
    *("map", "map_and_batch", "interleave", "parallel_interleave", "prefetch"),
    *("with_thread_pool", "max_intra_op_parallelism", "sleep"),
}


class NameUsage(NamedTuple):
    """The names that a code object and its nested code objects use."""

    global_names: tuple[str, ...]
    attribute_names: frozenset[str]
    string_constants: frozenset[str]
    modified_names: frozenset[str]
    """Variables and attributes that are assigned, or whose container is modified in place."""
    tuning_names: frozenset[str]
    """Names in the arguments of a `Dataset` method that takes a worker count or a buffer size."""


def iter_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the instructions of `code`, and of the functions and comprehensions that it defines."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iter_instructions(constant)


def reads_first_parameter(fn: object) -> bool:
    """Return False only if `fn` is a Python function that never uses its first parameter."""
    if not isinstance(fn, FunctionType) or not fn.__code__.co_argcount:
        return True
    name = fn.__code__.co_varnames[0]
    # From Python 3.13 on, one instruction can load a tuple of variables.
    operands = (instruction.argval for instruction in iter_instructions(fn.__code__))
    return any(name in (operand if type(operand) is tuple else (operand,)) for operand in operands)


@functools.lru_cache(maxsize=1024)
def get_name_usage(code: CodeType) -> NameUsage:
    global_names: dict[str, None] = {}
    attribute_names: set[str] = set()
    string_constants: set[str] = set()
    modified_names: set[str] = set()
    tuning_names: set[str] = set()
    # `a`, `a.b`, `a.b[k]` and `a.b(c)` start at one source position, whose last loaded name is `b`.
    last_loaded: dict[tuple[int, int], str] = {}
    for instruction in iter_instructions(code):
        operation, name = instruction.opname, instruction.argval
        span = instruction.positions or dis.Positions()
        position = span.lineno or 0, span.col_offset or 0
        is_mutating_call = operation in _ATTRIBUTE_LOADS and name in _MUTATING_METHODS
        if (is_mutating_call or operation in _ITEM_ASSIGNMENTS) and position in last_loaded:
            modified_names.add(last_loaded[position])
        if operation in _CALLS:
            arguments = [last_loaded.pop(start) for start in list(last_loaded) if start > position]
            if last_loaded.get(position) in _METHODS_WITH_TUNING_ARGUMENTS:
                tuning_names.update(arguments)
        if not isinstance(name, str):
            continue
        # A function also assigns its own local variables that an inner function closes over.
        if operation in _ASSIGNMENTS and (operation != "STORE_DEREF" or name in code.co_freevars):
            modified_names.add(name)
        if operation in _GLOBAL_LOADS:
            global_names[name] = None
        if operation in _ATTRIBUTE_LOADS:
            attribute_names.add(name)
        if operation == "LOAD_CONST":
            string_constants.add(name)
        if operation.startswith("LOAD_") and operation != "LOAD_CLOSURE":
            last_loaded[position] = name
    return NameUsage(
        tuple(global_names),
        frozenset(attribute_names),
        frozenset(string_constants),
        frozenset(modified_names - {"self"}),
        frozenset(tuning_names),
    )
