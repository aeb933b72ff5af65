"""The example in docs/examples that trains on Ray."""

import re
import subprocess
import sys

import pytest
from support.http_server import EXAMPLES_DIRECTORY


def test_cartpole_learns_on_ray(cluster, monkeypatch):
    pytest.importorskip("gymnasium")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    command = [sys.executable, EXAMPLES_DIRECTORY / "cartpole.py", "--ray"]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    before, after = map(float, re.findall(r"training: (\S+)", output))
    assert before < 20 < 100 < after
