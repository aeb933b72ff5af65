"""The GRPO example learns although a reward worker is killed, in processes and on Ray."""

import importlib.util
import re
import subprocess
import sys

import pytest
from support.http_server import EXAMPLES_DIRECTORY

pytestmark = [
    pytest.mark.frameworks,
    pytest.mark.timeout(600),
    pytest.mark.skipif(
        not all(map(importlib.util.find_spec, ["torch", "transformers"])),
        reason="torch or transformers is not installed",
    ),
]


def check_example(*flags):
    command = [sys.executable, EXAMPLES_DIRECTORY / "grpo.py", *flags]
    result = subprocess.run(command, capture_output=True, text=True, timeout=500)
    assert result.returncode == 0, result.stderr
    first, last = re.search(r"(\S+) at first, (\S+) at last", result.stdout).groups()
    assert float(first) < 0.25 < 0.6 < float(last), result.stdout
    assert int(re.search(r"(\d+) returned", result.stdout)[1]) > 0


def test_reward_rises_in_processes():
    check_example()


def test_reward_rises_on_ray(cluster):
    check_example("--ray")
