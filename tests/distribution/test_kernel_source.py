"""The kernels avoid the constructs for which Cython 3.3 generates a double decref.

`__Pyx_ListComp_AppendAndDecref` releases its item even if the list cannot grow, and the error
handler then releases the item again. A `for` loop that calls `append` is correct and as fast.
"""

import ast
from pathlib import Path

import pytest

PACKAGE_DIRECTORY = Path(__file__).parents[2] / "tfqueues"
# Cython compiles a generator expression in a call to one of these as a list comprehension.
LIST_BUILDING_FUNCTIONS = {"list", "sorted", "join"}


def has_item_after_star(items):
    starred = [isinstance(item, ast.Starred) for item in items]
    return starred != sorted(starred)


def is_unsafe(node):
    match node:
        case ast.ListComp():
            return True
        case ast.List(items, ast.Load()) | ast.Tuple(items, ast.Load()):
            return has_item_after_star(items)
        case ast.Call(ast.Name(name) | ast.Attribute(_, name), [ast.GeneratorExp(), *_]):
            return name in LIST_BUILDING_FUNCTIONS
    return False


def find_unsafe_lines(source):
    return [node.lineno for node in ast.walk(ast.parse(source)) if is_unsafe(node)]


@pytest.mark.parametrize("source", ["[f(x) for x in y]", "(*x, f())", "sorted(f(x) for x in y)"])
def test_unsafe_construct_is_detected(source):
    assert find_unsafe_lines(source) == [1]


def test_kernels_have_no_unsafe_construct():
    paths = list(PACKAGE_DIRECTORY.glob("**/_kernels/**/*.py"))
    assert paths
    lines = {str(path): find_unsafe_lines(path.read_text()) for path in paths}
    assert {name: numbers for name, numbers in lines.items() if numbers} == {}
