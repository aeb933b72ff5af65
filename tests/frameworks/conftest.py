"""One process for each set of frameworks, which imports them once and runs the programs."""

import importlib.util

import pytest

from frameworks.processes import ProgramServer

# For each Keras backend: the packages that its process needs, and the programs that it preloads.
PACKAGE_NAMES = {
    "torch": ["torch", "accelerate", "keras", "lightning", "transformers"],
    "jax": ["jax", "keras"],
    "tensorflow": ["tensorflow", "keras"],
}
PROGRAM_NAMES = {
    "torch": ["accelerate_loop", "fabric_loop", "hf_trainer", "keras_fit", "lightning_trainer"],
    "jax": ["keras_dataset"],
    "tensorflow": ["keras_dataset"],
}


@pytest.fixture(scope="session")
def get_server():
    """Start all servers at once, and return a function that finds the server of a Keras backend."""
    servers = {
        backend: ProgramServer(backend, PROGRAM_NAMES[backend])
        for backend, package_names in PACKAGE_NAMES.items()
        if all(map(importlib.util.find_spec, package_names))
    }

    def get_server(backend):
        if backend not in servers:
            pytest.skip(f"One of {PACKAGE_NAMES[backend]} is not installed")
        return servers[backend]

    yield get_server
    for server in servers.values():
        server.close()


@pytest.fixture
def run_job(get_server, tmp_path):
    """Return a function that runs a program on gloo ranks, and returns the result of each."""

    def run_job(function_name, world_size=2, **arguments):
        return get_server("torch").run_job(function_name, world_size, tmp_path, arguments)

    return run_job
