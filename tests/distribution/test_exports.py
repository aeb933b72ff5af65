"""The names that a package exports lazily are the names that type checkers see."""

import ast
import importlib
import inspect

import pytest


@pytest.mark.parametrize("package_name", ["tfqueues", "tfqueues.data", "tfqueues.remote"])
def test_type_checking_imports_match_lazy_exports(package_name):
    package = importlib.import_module(package_name)
    modules_by_name = {
        alias.asname: node.module
        for node in ast.walk(ast.parse(inspect.getsource(package)))
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
        if alias.asname
    }
    assert sorted(modules_by_name) == package.__all__
    for name, module_name in modules_by_name.items():
        assert getattr(importlib.import_module(module_name), name) is getattr(package, name)
