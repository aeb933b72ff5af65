"""A short soak, in which every scenario runs at least twice."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.timeout(300)
def test_short_soak_loses_no_element_and_leaks_no_resource():
    command = [sys.executable, "-m", "soak.run", "--minutes", "0"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])
    assert result.returncode == 0, result.stdout + result.stderr
