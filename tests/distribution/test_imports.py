"""Importing the package is lazy, independent of order, and loads no ML framework."""

import subprocess
import sys
from pathlib import Path

import pytest
from support.scripts import run_script

import tfqueues as tfq

ENTRY_POINTS = [
    *("FIFOQueue", "feed", "Session", "Loader", "save", "share", "Histogram"),
    *("array_ops.gather", "async_.wrap", "observe.report", "records.RecordInput"),
]


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_entry_point_imports_alone_and_loads_no_framework(name):
    result = run_script(
        f"import sys, tfqueues; tfqueues.{name}\n"
        "assert not {'torch', 'jax', 'tensorflow', 'ray', 'pyarrow'} & set(sys.modules)\n"
        "assert 't' not in sys.abiflags or not sys._is_gil_enabled()"
    )
    assert result.returncode == 0, result.stderr


def test_every_exported_name_exists():
    assert [name for name in dir(tfq) if not hasattr(tfq, name)] == []
    assert not hasattr(tfq, "Queue")


def test_first_call_imports_no_module():
    # Ctrl-C during an import can leave the import lock held, which blocks all other threads.
    result = run_script("""
        import sys, tfqueues as tfq
        queue, latest = tfq.FIFOQueue(1, "int64", [()]), tfq.Latest()
        before = set(sys.modules)
        queue.enqueue(1), queue.dequeue(), latest.publish({"weights": [1.0]}), latest.get()
        assert set(sys.modules) == before, set(sys.modules) - before
    """)
    assert result.returncode == 0, result.stderr


def test_uncompiled_source_raises_descriptive_error():
    # -S excludes the installed package, and -B prevents bytecode files among the sources.
    command = [sys.executable, "-S", "-B", "-c", "import tfqueues._kernels"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert "kernels are not compiled" in result.stderr
