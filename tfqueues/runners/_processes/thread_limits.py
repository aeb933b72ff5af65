"""Sizes the BLAS, OpenMP and PyTorch thread pools of a worker process.

The default is one thread, because the workers provide the parallelism, and a thread pool in each
would oversubscribe the cores. The user's environment variables override that default.
"""

import functools
import os
import sys
from typing import Any

import threadpoolctl

_OPENMP_VARIABLE = "OMP_NUM_THREADS"
_VARIABLES_BY_LIBRARY = {
    "openmp": _OPENMP_VARIABLE,
    "openblas": "OPENBLAS_NUM_THREADS",
    "mkl": "MKL_NUM_THREADS",
    "numexpr": "NUMEXPR_NUM_THREADS",
}
# Differs from the current process ID if this module was inherited through `fork`.
_IMPORTING_PID = os.getpid()


def get_thread_count_variables() -> dict[str, str]:
    """Return the environment variables for a worker. Unset ones follow `OMP_NUM_THREADS`."""
    default = str(_parse_thread_count(os.environ.get(_OPENMP_VARIABLE, "")))
    return {name: os.environ.get(name) or default for name in _VARIABLES_BY_LIBRARY.values()}


def find_thread_pools() -> Any:
    """Return the `ThreadpoolController` of the loaded libraries.

    The search takes milliseconds, so call this before a fork, and the child reuses the result.
    """
    return _make_controller(len(sys.modules))


@functools.lru_cache(1)
def _make_controller(module_count: int) -> Any:
    """`module_count` is the cache key, as only imports add libraries."""
    return threadpoolctl.ThreadpoolController()


def limit_thread_pools(variables: dict[str, str]) -> None:
    """Apply `variables` to the libraries that this process has loaded, and to later ones."""
    os.environ.update(variables)
    # After a fork, an inherited OpenMP runtime can deadlock if it uses more than one thread.
    is_forked = os.getpid() != _IMPORTING_PID
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1 if is_forked else _parse_thread_count(variables[_OPENMP_VARIABLE]))
    for library in find_thread_pools().lib_controllers:
        name = _VARIABLES_BY_LIBRARY.get(library.internal_api, _OPENMP_VARIABLE)
        may_deadlock = is_forked and getattr(library, "threading_layer", None) != "pthreads"
        library.set_num_threads(1 if may_deadlock else _parse_thread_count(variables[name]))
        # That restarts OpenBLAS's threads after a fork, and each spins for 0.1 s. Its fork handler
        # stops them with this function, and they start again when they are needed.
        if is_forked and (stop_threads := getattr(library.dynlib, "blas_thread_shutdown_", None)):
            stop_threads()


def _parse_thread_count(value: str) -> int:
    """Return the first count in a list such as "4,2", or 1 if `value` is not valid."""
    first_count = value.partition(",")[0].strip()
    return max(1, int(first_count)) if first_count.isdecimal() else 1
