"""The code blocks of docs/frameworks.md run as one self-checking script."""

import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.frameworks

PAGE_PATH = Path(__file__).parents[2] / "docs" / "frameworks.md"


def test_code_blocks_run(run_job):
    blocks = re.findall(r"^```py\n(.*?)^```", PAGE_PATH.read_text(), re.DOTALL | re.MULTILINE)
    [names] = run_job("script.run_source", 1, source="\n".join(blocks))
    assert {"trainer", "fabric", "accelerator", "history"} <= set(names)
