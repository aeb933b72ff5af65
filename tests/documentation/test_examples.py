"""The training examples in docs/examples converge."""

import importlib.util
import re
import runpy
import sys

import pytest
from support.http_server import EXAMPLES_DIRECTORY
from support.scripts import run_script
from threadpoolctl import threadpool_limits


def skip_unless_installed(*packages):
    """Skip the test if a package is missing, without spending the time to import it."""
    for package in packages:
        if not importlib.util.find_spec(package):
            pytest.skip(f"{package} is not installed")


def parse_accuracies(output):
    return [float(percentage) for percentage in re.findall(r"([\d.]+)%", output)]


def parse_mean_steps(output):
    return [float(step_count) for step_count in re.findall(r"training: (\S+)", output)]


@pytest.fixture(autouse=True)
def single_blas_thread(monkeypatch):
    """BLAS and OpenMP threads busy-wait, which is very slow if other tests occupy the cores."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    with threadpool_limits(1):
        yield


@pytest.fixture
def run_example(monkeypatch, capsys):
    """A function that runs an example and returns its output.

    The example runs in this process, since importing its libraries takes longer than training.
    """
    monkeypatch.syspath_prepend(EXAMPLES_DIRECTORY)

    def run(file_name, *arguments):
        monkeypatch.setattr(sys, "argv", [file_name, *arguments])
        runpy.run_path(str(EXAMPLES_DIRECTORY / file_name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_digits_accuracy_is_independent_of_worker_count(run_example):
    [first] = parse_accuracies(run_example("digits.py", "--workers", "1"))
    [second] = parse_accuracies(run_example("digits.py", "--workers", "3"))
    assert first == second > 96


@pytest.mark.parametrize(("engine", "epochs"), [("torch", "6"), ("jax", "18")])
def test_training_improves_accuracy(run_example, engine, epochs):
    skip_unless_installed(engine)
    first, *_, last = parse_accuracies(run_example(f"train_{engine}.py", "--epochs", epochs))
    assert first < 95 < last


def test_training_from_records_does_not_import_tensorflow():
    skip_unless_installed("torch")
    script = """
        import runpy, sys
        sys.modules.update(dict.fromkeys(["tensorflow", "keras", "google.protobuf"]))
        sys.argv += ["--epochs", "6"]
        runpy.run_path("train_from_records.py", run_name="__main__")
    """
    result = run_script(script, cwd=EXAMPLES_DIRECTORY)
    assert result.returncode == 0, result.stderr
    first, *_, last = parse_accuracies(result.stdout)
    assert first < 94 < last


def test_image_classifier_learns_from_directory(run_example):
    skip_unless_installed("torch", "simplejpeg", "cykooz_resizer")
    first, *_, last = parse_accuracies(run_example("classify_images.py", "--epochs", "3"))
    assert max(first, 92) < last


def test_cartpole_learns_with_worker_processes(run_example):
    skip_unless_installed("gymnasium")
    before, after = parse_mean_steps(run_example("cartpole.py"))
    assert before < 20 < 100 < after
