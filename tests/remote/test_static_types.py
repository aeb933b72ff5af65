"""The types that mypy infers for handles, async proxies and `Batcher` in a user's program."""

import subprocess
import sys
from pathlib import Path

import pytest

import tfqueues as tfq
from tfqueues._specs.methods import get_method_specs

PROJECT_DIRECTORY = Path(__file__).parents[2]

# In strict mode an unused `type: ignore` is an error, so each one asserts that mypy rejects a line.
USER_PROGRAM = """
from typing import Any, assert_type, cast

import numpy as np
from numpy.typing import NDArray

import tfqueues as tfq
from tfqueues.async_ import AsyncQueue, Batcher, BatcherStatistics, wrap
from tfqueues.remote import QueueHandle, Writer, find_on_ray, on_ray, remove_from_ray, shards_of


def use_handles(queue: tfq.FIFOQueue, latest: tfq.Latest) -> None:
    handle = tfq.share(queue)
    assert_type(handle, QueueHandle)
    assert_type(tfq.share(wrap(queue)), QueueHandle)
    assert_type(handle.size(), int)
    assert_type(handle.writer(), Writer)
    handle.deqeue()  # type: ignore[attr-defined]
    handle.dequeue(timeot=1)  # type: ignore[call-arg]
    tfq.feed(handle, range(3))
    assert_type(tfq.share(latest).get(), tuple[int, Any])
    tfq.share(latest).writer()  # type: ignore[attr-defined]


def use_ray() -> None:
    queue = on_ray(tfq.FIFOQueue, 4, "int64", shards=2)
    assert_type(queue, QueueHandle)
    assert_type(on_ray(tfq.FIFOQueue.like, 0, 4), QueueHandle)
    assert_type(shards_of(queue), list[QueueHandle])
    assert_type(on_ray(tfq.Latest).publish(1), int)
    assert_type(on_ray(Batcher, abs, 2).statistics(), BatcherStatistics)
    found_queue = find_on_ray("queue")
    assert_type(found_queue, QueueHandle)
    find_on_ray("queue").deqeue()  # type: ignore[attr-defined]
    remove_from_ray(cast(tfq.Latest, find_on_ray("weights")))


async def use_proxies(
    queue: tfq.FIFOQueue, latest: tfq.Latest, barrier: tfq.Barrier, array: tfq.TensorArray
) -> None:
    assert_type(wrap(wrap(queue)), AsyncQueue)
    await wrap(queue).deqeue()  # type: ignore[attr-defined]
    await wrap(barrier).take_many(1, timeout=1.0)
    await wrap(barrier).take_mny(1)  # type: ignore[attr-defined]
    assert_type(await wrap(array).write(0, 1.0), tfq.TensorArray)
    assert_type(await wrap(tfq.share(latest)).get(), tuple[int, Any])
    async with wrap(tfq.share(queue)) as proxy, proxy.writer() as writer:
        assert_type(await proxy.size(), int)
        await proxy.deqeue()  # type: ignore[attr-defined]
        await writer.flush()
    wrap([])  # type: ignore[call-overload]


async def use_batchers() -> None:
    def classify(batch: Any) -> list[str]:
        raise NotImplementedError

    async def embed(batch: Any) -> NDArray[np.float32]:
        raise NotImplementedError

    async with Batcher(classify, 8) as batcher:
        assert_type(await batcher(1), str)
        assert_type(tfq.share(batcher).call(1), str)
        assert_type(await wrap(tfq.share(batcher))(1), str)
        tfq.share(batcher).cal(1)  # type: ignore[attr-defined]
    assert_type(await Batcher(embed, 8, pad=True)(1), NDArray[np.float32])
    Batcher(lambda batch: batch * 2, 8).cal(1)  # type: ignore[attr-defined]
    tfq.share(Batcher(np.negative, 8)).cal(1)  # type: ignore[attr-defined]
    Batcher(tfq.Session(abs), 8).cal(1)  # type: ignore[attr-defined]
    annotated: Batcher[dict[str, float]] = Batcher(lambda batch: {"score": batch}, 8)
    assert_type(annotated.call(1), dict[str, float])
"""


def generate_member_accesses():
    """Yield a function for each resource class that accesses every member of its proxies."""
    for class_name in tfq.__all__:
        resource_class = getattr(tfq, class_name)
        if hasattr(resource_class, "is_closed"):
            yield f"def access_{class_name}(resource: tfq.{class_name}) -> None:"
            for name in get_method_specs(resource_class):
                if not name.startswith("_"):
                    yield f"    wrap(resource).{name}, wrap(tfq.share(resource)).{name}"


def test_user_program_has_precise_types(tmp_path):
    pytest.importorskip("mypy")
    program_path = tmp_path / "user_program.py"
    program_path.write_text("\n".join([USER_PROGRAM, *generate_member_accesses()]))
    # The project's configuration applies, so the run shares its cache with the lint step.
    command = [sys.executable, "-m", "mypy", str(program_path)]
    result = subprocess.run(command, cwd=PROJECT_DIRECTORY, capture_output=True, text=True)
    assert result.returncode in (0, 1), result.stdout + result.stderr
    assert "1 source file" in result.stdout, result.stderr
    assert [line for line in result.stdout.splitlines() if program_path.name in line] == []
