"""No public object crashes the interpreter, however it was constructed."""

import subprocess
import sys

import pytest

import tfqueues as tfq
from contract import construction_sweep


def test_no_public_class_crashes_the_interpreter(tmp_path):
    command = [sys.executable, construction_sweep.__file__]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, check=False)
    assert result.returncode == 0, result.stdout[-200:] + result.stderr
    assert result.stdout.endswith("done\n")


def test_second_init_leaves_queue_unchanged():
    queue = tfq.FIFOQueue(4, ["int64", "int64"], [(), ()])
    with pytest.raises(TypeError, match="initialized only once"):
        queue.__init__(9, "float32", [(3,)])
    with queue.reserve() as slot:
        slot[1] = 7
    assert (queue.capacity, queue.dequeue()) == (4, [0, 7])
