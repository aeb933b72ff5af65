"""The language-model example is killed on 2 gloo ranks, and resumes on 3 with the same losses."""

import importlib.util
import os
import re

import pytest
from support.http_server import EXAMPLES_DIRECTORY
from support.scripts import run_script

pytestmark = [
    pytest.mark.frameworks,
    pytest.mark.skipif(
        not all(map(importlib.util.find_spec, ["torch", "pyarrow"])), reason="Requires torch."
    ),
]

# The ranks are forked, so that torch is imported once.
LAUNCHER = """
    import multiprocessing, os, runpy, signal, sys
    import torch._dynamo
    from tfqueues.data._transforms.distribute import merge

    merge.PEER_TIMEOUT_SECONDS = 1000  # The job hangs unless the ranks communicate.

    def run_rank(directory, world_size, rank, last_step):
        def print_and_kill(line, flush):
            print(f"{world_size} ranks, {line}", flush=True)
            if line.startswith(f"step {last_step}:"):
                os.kill(os.getpid(), signal.SIGKILL)

        os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size))
        sys.argv[1:] = [directory, f"--init-method=file://{os.getcwd()}/store-{world_size}"]
        runpy.run_path(os.environ["EXAMPLE"], {"print": print_and_kill}, "__main__")

    for directory, world_size, last_step in ("a", 1, None), ("b", 2, 25), ("b", 3, None):
        processes = [
            multiprocessing.get_context("fork").Process(
                target=run_rank, args=(directory, world_size, rank, last_step), daemon=True
            )
            for rank in range(world_size)
        ]
        for process in processes:
            process.start()
        for process in processes:
            process.join(40)
        assert {process.exitcode for process in processes} == ({-9, 1} if last_step else {0})
"""


def test_killed_job_resumes_on_another_world_size(tmp_path):
    environment = {
        "EXAMPLE": str(EXAMPLES_DIRECTORY / "pretrain_language_model.py"),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    result = run_script(LAUNCHER, cwd=tmp_path, env=os.environ | environment)
    assert result.returncode == 0, result.stderr
    losses = {1: {}, 2: {}, 3: {}}
    for world_size, step, loss in re.findall(r"(\d) ranks, step (\d+): loss (\S+)", result.stdout):
        losses[int(world_size)][int(step)] = float(loss)
    assert (max(losses[2]), min(losses[3])) == (25, 21)
    assert losses[2] | losses[3] == pytest.approx(losses[1], abs=1e-3)
    assert losses[1][len(losses[1])] < losses[1][1] / 4
