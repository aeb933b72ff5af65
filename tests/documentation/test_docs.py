"""The code blocks and links of each page work. A page's blocks run as one self-checking script."""

import importlib.util
import re
from pathlib import Path

import pytest
from support.scripts import run_script

ROOT_DIRECTORY = Path(__file__).parents[2]
PAGES = [ROOT_DIRECTORY / "README.md", *sorted(ROOT_DIRECTORY.glob("docs/**/*.md"))]


def read_code_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(read_code_blocks, PAGES)), ids=lambda page: page.name)
def test_code_blocks_run(page):
    script = "\n".join(read_code_blocks(page))
    if "import torch" in script and not importlib.util.find_spec("torch"):
        pytest.skip("PyTorch is not installed")
    result = run_script(script)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
