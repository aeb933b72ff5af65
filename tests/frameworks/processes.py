"""Running a program in a process that has imported the frameworks, or on ranks forked from it."""

import datetime
import gc
import importlib
import logging
import multiprocessing
import os
import sys
import tempfile
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from importlib.machinery import PathFinder
from multiprocessing.connection import wait

from support.waiting import TIMEOUT_SECONDS

JOB_TIMEOUT_SECONDS = 6 * TIMEOUT_SECONDS
# The frameworks import these if they are installed, which takes seconds.
OPTIONAL_PACKAGES = {"torch", "jax", "tensorflow", "datasets", "matplotlib", "pandas", "sklearn"}
# The adapters must work without it.
OPTIONAL_PACKAGES.add("torchdata")
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    # Frameworks check that these are set. The ranks use a file store, and never open this port.
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "TF_CPP_MIN_LOG_LEVEL": "3",
}


class ProgramServer:
    """A process that imports the modules `program_names` of `frameworks.programs`."""

    def __init__(self, backend, program_names):
        self._executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._startup = self._executor.submit(set_up_server, backend, program_names)

    def call(self, function_name, **arguments):
        """Return the result of the function `"module.function"`, called in the server."""
        self._startup.result()
        return self._executor.submit(call_program, function_name, arguments).result()

    def run_job(self, function_name, world_size, directory, arguments):
        """Call a function with `directory` on new ranks, and return the result of each rank."""
        arguments = {"directory": directory, **arguments}
        self._startup.result()
        return self._executor.submit(fork_ranks, function_name, world_size, arguments).result()

    def close(self):
        self._executor.shutdown()


def hide_packages(names):
    """Make imports behave as if the packages `names` were not installed."""

    class FilteringFinder(PathFinder):
        @classmethod
        def find_spec(cls, name, path=None, target=None):
            return None if name in names else super().find_spec(name, path, target)

        @classmethod
        def find_distributions(cls, context):
            return [] if context.name in names else super().find_distributions(context)

    sys.meta_path[sys.meta_path.index(PathFinder)] = FilteringFinder


def set_up_server(backend, program_names):
    os.environ.update(ENVIRONMENT, KERAS_BACKEND=backend)
    multiprocessing.set_start_method("fork", force=True)
    hide_packages(OPTIONAL_PACKAGES - {backend})
    logging.disable(logging.WARNING)
    gc.disable()
    for name in program_names:
        importlib.import_module(f"frameworks.programs.{name}")
    gc.freeze()
    gc.enable()
    warnings.simplefilter("ignore")


def call_program(function_name, arguments):
    module_name, _, name = function_name.partition(".")
    return getattr(importlib.import_module(f"frameworks.programs.{module_name}"), name)(**arguments)


def fork_ranks(function_name, world_size, arguments):
    processes, ranks_by_connection, results = [], {}, [None] * world_size
    with tempfile.TemporaryDirectory() as store_directory:
        for rank in range(world_size):
            receiver, sender = multiprocessing.Pipe(duplex=False)
            job = rank, world_size, store_directory, function_name, arguments, sender
            processes.append(multiprocessing.Process(target=run_rank, args=job))
            processes[-1].start()
            sender.close()
            ranks_by_connection[receiver] = rank
        try:
            while ranks_by_connection:
                connections = wait(ranks_by_connection, JOB_TIMEOUT_SECONDS)
                assert connections, f"Ranks {list(ranks_by_connection.values())} timed out."
                rank = ranks_by_connection.pop(connections[0])
                results[rank], error = connections[0].recv()
                assert error is None, f"Rank {rank} failed:\n{error}"
        finally:
            for process in processes:
                process.kill()
                process.join()
    return results


def run_rank(rank, world_size, store_directory, function_name, arguments, connection):
    import torch.distributed

    try:
        if world_size > 1:
            os.environ.update(dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)))
            os.environ.update(dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(world_size)))
            torch.distributed.init_process_group(
                "gloo",
                f"file://{store_directory}/store",
                datetime.timedelta(seconds=JOB_TIMEOUT_SECONDS),
                world_size,
                rank,
            )
        connection.send((call_program(function_name, arguments), None))
    except Exception:
        connection.send((None, traceback.format_exc()))
    # The other ranks may still need this one's sockets. The server kills all ranks together.
    multiprocessing.parent_process().join()
