"""Compiled kernels that several features share, written in Cython's pure-Python mode.

A resource's lock is a `cython.critical_section`, which is the GIL itself on builds that have one.
Code under the lock must therefore never release the GIL or run Python code: it calls no Python
function, allocates nothing that the garbage collector tracks, and drops no last reference to a
user's object.
"""

import importlib.util

if str(getattr(importlib.util.find_spec(f"{__name__}.waiting.sleeper"), "origin", "")).endswith(
    ".py"
):
    raise ImportError(
        f"This is tfqueues' source, whose kernels are not compiled: {__path__[0]}. Run Python "
        "outside the clone to use the installed package, or use the clone's .venv after "
        "./dev install."
    )
