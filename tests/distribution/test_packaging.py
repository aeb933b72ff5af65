"""Each way to install the committed project works in a new environment, outside the checkout.

Two builds cover the three ways, because the wheel is built from the sdist.
"""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
pytestmark = [
    pytest.mark.packaging,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not (ROOT / ".git").exists(), reason="not a git checkout"),
]

PROGRAM = """
import asyncio, tfqueues as tfq
queue = tfq.FIFOQueue.like({"x": 0}, 2)
with tfq.feed(queue, range(5), lambda x: {"x": x}):
    print(asyncio.run(tfq.async_.wrap(queue).dequeue_many(5))["x"].sum(), tfq.__file__)
"""


def run_command(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def assert_installs_and_runs(directory, *pip_arguments):
    run_command(sys.executable, "-m", "venv", "env", cwd=directory)
    python = directory / "env/bin/python"
    run_command(python, "-m", "pip", "install", *pip_arguments, cwd=directory)
    total, path = run_command(python, "-c", PROGRAM, cwd=directory).split()
    assert total == "10"
    assert Path(path).is_relative_to(directory)


@pytest.fixture(scope="module")
def wheel_path(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("dist")
    # Without --sdist and --wheel, `build` makes the sdist and then builds the wheel from it.
    command = sys.executable, "-m", "build", "--outdir", output_directory, ROOT
    run_command(*command, cwd=output_directory)
    assert len(list(output_directory.glob("*.tar.gz"))) == 1
    return next(output_directory.glob("*.whl"))


def test_wheel_built_from_sdist_installs_and_runs(wheel_path, tmp_path):
    assert_installs_and_runs(tmp_path, wheel_path)


def test_git_url_installs_and_runs(tmp_path):
    # The wheel has covered the optimized build.
    unoptimized = "--config-settings=setup-args=-Doptimization=0"
    assert_installs_and_runs(tmp_path, f"git+{ROOT.as_uri()}", unoptimized)


def test_wheel_is_typed_and_has_no_kernel_sources(wheel_path):
    with zipfile.ZipFile(wheel_path) as wheel:
        names = wheel.namelist()
    assert {"tfqueues/py.typed", "tfqueues/resources/queues/_kernels/queue.pyi"} <= set(names)
    sources = {Path(name).name for name in names if "_kernels" in name and name.endswith(".py")}
    assert sources == {"__init__.py"}
    assert not [name for name in names if "__pycache__" in name]
