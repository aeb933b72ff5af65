"""Workers run with the JAX settings of their caller. test_cuda_ordering.py covers CUDA."""

import asyncio

import numpy as np
import pytest

import tfqueues as tfq

jax = pytest.importorskip("jax")

# float32 cannot represent this value.
TIMESTAMP = 1_700_000_001.0
TIMESTAMPS = [np.float64(TIMESTAMP)] * 2


def convert_with_jax(value):
    return np.asarray(jax.numpy.asarray(value), "float64")


def run_feed():
    queue = tfq.FIFOQueue(2, "float64", [()])
    with tfq.feed(queue, TIMESTAMPS, convert_with_jax, 2):
        return list(queue)


def run_batcher():
    with tfq.async_.Batcher(convert_with_jax, 2) as batcher:
        return list(map(batcher.call, TIMESTAMPS))


async def run_async_stream():
    async with tfq.async_.wrap(tfq.Session(lambda x: x, engine="jax")) as session:
        return [result async for result in session.stream(TIMESTAMPS)]


def run_dataset():
    dataset = tfq.data.Dataset.from_tensor_slices(np.array(TIMESTAMPS))
    return list(dataset.map(convert_with_jax, workers=2).map(convert_with_jax).prefetch(2))


PIPELINES = {
    "feed": run_feed,
    "batcher": run_batcher,
    "dataset": run_dataset,
    "stream": lambda: list(tfq.Session(lambda x: x, engine="jax").stream(TIMESTAMPS)),
    "async stream": lambda: asyncio.run(run_async_stream()),
}


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_threads_inherit_enable_x64(pipeline):
    with jax.enable_x64(True):
        assert list(map(float, PIPELINES[pipeline]())) == [TIMESTAMP] * 2


@pytest.mark.parametrize("processes", [False, True])
def test_reused_loader_workers_follow_each_epoch(processes):
    def convert_item(value):
        return np.asarray(jax.dtypes.canonicalize_dtype(float).type(value), "float64")

    with tfq.Loader(TIMESTAMPS, convert_item, 2, workers=1, processes=processes) as loader:
        for enable_x64 in (True, False, True):
            with jax.enable_x64(enable_x64):
                (batch,) = loader
            assert batch.tolist() == [TIMESTAMP if enable_x64 else TIMESTAMP - 1] * 2


def test_async_session_follows_each_call():
    async def collect_dtypes():
        async with tfq.async_.wrap(tfq.Session(lambda x: x, engine="jax")) as session:
            with jax.enable_x64(True):
                first = await session.run(np.ones(1))
            return first.dtype, (await session.run(np.ones(1))).dtype

    assert asyncio.run(collect_dtypes()) == (np.float64, np.float32)
