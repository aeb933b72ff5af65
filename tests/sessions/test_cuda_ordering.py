"""CUDA streams, graph captures and forks, on a real GPU."""

import asyncio
import os
import threading

import numpy as np
import pytest
from support.waiting import wait_until

import tfqueues as tfq
from tfqueues.sessions._transfer.cuda import get_gpu_count

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not get_gpu_count(), reason="There is no GPU.")]

DELAY_CYCLES = 200_000_000
ROW_SIZE = 1 << 18


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("This build of torch has no CUDA.")
    # Loading a kernel synchronizes the device, which would hide a missing dependency.
    torch.cuda._sleep(1)
    torch.zeros(4, device="cuda").fill_(1).clone().mul(2).sum().item()
    return torch


@pytest.fixture
def side_stream(torch):
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        # The first allocation on a stream also synchronizes the device.
        torch.zeros(4, device="cuda").clone().sum().item()
    return stream


@pytest.fixture
def make_delayed_tensor(torch):
    def make_tensor(value):
        tensor = torch.zeros(4, device="cuda")
        torch.cuda.synchronize()
        torch.cuda._sleep(DELAY_CYCLES)
        return tensor.fill_(value)

    return make_tensor


@pytest.mark.parametrize("prefetch", [0, 2])
def test_stream_waits_for_a_generator_on_another_cuda_stream(
    torch, side_stream, make_delayed_tensor, prefetch
):
    def generate_batches():
        for value in (1, 2):
            with torch.cuda.stream(side_stream):
                tensor = make_delayed_tensor(value)
            torch.cuda.current_stream().wait_stream(side_stream)
            yield tensor

    session = tfq.Session(torch.sum, "cuda:0", "torch", prefetch)
    results = session.stream(generate_batches())
    with torch.cuda.stream(torch.cuda.Stream()):
        assert [float(result) for result in results] == [4, 8]


def test_generator_may_reuse_a_cuda_tensor(torch):
    buffer = torch.zeros(4, device="cuda")
    batches = tfq.prefetch_to_device((buffer.fill_(value) for value in range(6)), "cuda", "torch")
    assert [batch.sum().item() for batch in list(batches)] == [4 * value for value in range(6)]


def test_kept_result_does_not_alias_a_cuda_input(torch):
    buffer = torch.ones(2, 2, device="cuda")
    result = tfq.Session(torch.flatten, "cuda").run(buffer, keep_on_device=True)
    buffer.zero_()
    assert result.tolist() == [1] * 4


@pytest.mark.parametrize("method", ["get", "peek", "state_dict", "map"])
def test_staging_area_waits_for_the_stream_of_the_put(
    torch, side_stream, make_delayed_tensor, method
):
    area, restored = (tfq.StagingArea(["float32"], device="cuda", engine="torch") for _ in range(2))
    keyed_area = tfq.MapStagingArea(["float32"], device="cuda", engine="torch")
    with torch.cuda.stream(side_stream):
        tensor = make_delayed_tensor(3)
        keyed_area.put(1, [tensor], [0]) if method == "map" else area.put([tensor])
    if method == "state_dict":
        restored.load_state_dict(area.state_dict())
    read_element = {
        "get": area.get,
        "peek": lambda: area.peek(0),
        "state_dict": restored.get,
        "map": lambda: keyed_area.get(1)[1],
    }[method]
    assert read_element()[0].sum().item() == 12


@pytest.mark.parametrize("producer", ["feed", "dataset", "loader"])
def test_workers_use_the_cuda_stream_of_their_caller(
    torch, side_stream, make_delayed_tensor, producer
):
    with torch.cuda.stream(side_stream):
        if producer == "feed":
            queue = tfq.FIFOQueue(2, object, [()])
            with tfq.feed(queue, [1, 2], make_delayed_tensor):
                totals = [tensor.sum().item() for tensor in queue]
        elif producer == "dataset":
            dataset = tfq.data.Dataset.range(1, 3).map(
                lambda value: make_delayed_tensor(int(value))
            )
            totals = [tensor.sum().item() for tensor in dataset.prefetch(2)]
        else:
            tensors = [torch.ones(4, device="cuda"), make_delayed_tensor(2)]
            loader = tfq.Loader(tensors, workers=2, processes=False, device="cuda", engine="torch")
            totals = [batch.sum().item() for batch in loader]
    assert totals == [4, 8]


def test_async_session_uses_the_cuda_stream_of_each_call(torch, side_stream, make_delayed_tensor):
    async def compute_totals():
        totals = []
        async with tfq.async_.wrap(tfq.Session(torch.sum, "cuda")) as session:
            for value, stream in enumerate([side_stream, None, side_stream], 1):
                with torch.cuda.stream(stream):
                    totals.append(await session.run(make_delayed_tensor(value)))
        return totals

    assert asyncio.run(compute_totals()) == [4, 8, 12]


@pytest.mark.parametrize("reads_during_capture", [False, True])
def test_staging_does_not_invalidate_a_graph_capture(torch, reads_during_capture):
    is_capturing = threading.Event()
    loaded_indices = []

    def load_row(index):
        if index >= 4:
            is_capturing.wait()
        loaded_indices.append(index)
        return np.full(ROW_SIZE, index, "float32")

    graph, tensor = torch.cuda.CUDAGraph(), torch.ones(4, device="cuda")
    options = {"workers": 1, "processes": False, "device": "cuda", "engine": "torch"}
    with tfq.Loader(range(32), load_row, 4, **options) as loader:
        iterator = iter(loader)
        batches = [next(iterator)]
        with torch.cuda.graph(graph):
            doubled = tensor * 2
            is_capturing.set()
            if reads_during_capture:
                batches += iterator
            else:
                wait_until(lambda: len(loaded_indices) == 12)  # The worker has loaded two batches.
        graph.replay()
        batches += iterator
    assert doubled.tolist() == [2] * 4
    assert torch.cat(batches).mean(1).tolist() == list(range(32))


def test_session_run_can_be_captured(torch):
    session = tfq.Session(lambda x: x * 2, "cuda", "torch", keep_on_device=True)
    graph, tensor = torch.cuda.CUDAGraph(), torch.ones(4, device="cuda")
    with torch.cuda.graph(graph):
        doubled = session.run(tensor)
    tensor.fill_(3)
    graph.replay()
    assert doubled.tolist() == [6] * 4


@pytest.mark.filterwarnings("ignore:.*fork")
def test_parent_and_child_have_independent_slabs_after_fork(torch):
    queue = tfq.FIFOQueue(8, "float32", [(ROW_SIZE,)])
    session = tfq.Session(torch.mean, "cuda")

    def make_batch(value):
        queue.enqueue_many(np.full((4, ROW_SIZE), value, "float32"))
        return queue.dequeue_many(4)

    for value in range(8):
        batch = make_batch(value)
        assert session.run(batch) == value
    read_descriptor, write_descriptor = os.pipe()
    if not (child_pid := os.fork()):
        os.read(read_descriptor, 1)
        os._exit(0 if (batch == 7).all() else 1)
    try:
        batch[:] = 9
        results = [session.run(batch), *(session.run(make_batch(value)) for value in range(10, 18))]
    finally:
        os.write(write_descriptor, b"x")
        exit_code = os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
        os.close(read_descriptor)
        os.close(write_descriptor)
    assert (results, exit_code) == (list(range(9, 18)), 0)
    assert torch.from_numpy(batch).is_pinned()
