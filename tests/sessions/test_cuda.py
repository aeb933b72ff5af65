"""Sessions on a real GPU."""

import asyncio

import numpy as np
import pytest
from support.http_server import run_example_for_accuracies
from support.waiting import wait_until

import tfqueues as tfq
from tfqueues.sessions._transfer.cuda import PINNED_MEMORY, get_gpu_count

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not get_gpu_count(), reason="There is no GPU.")]

ROW_SIZE = 1 << 20
BATCH_COUNT = 40


def import_gpu_engine(engine_name):
    module = pytest.importorskip(engine_name)
    if tfq.Device("cuda") not in tfq.list_devices(engine_name):
        pytest.skip(f"This build of {engine_name} has no CUDA.")
    return module


def make_row(value):
    return np.full(ROW_SIZE, value, "float32")


def stream_numbered_batches(session):
    queue = tfq.FIFOQueue(8, "float32", [(ROW_SIZE,)])
    with tfq.feed(queue, range(4 * BATCH_COUNT), lambda index: make_row(index // 4)), session:
        return list(session.stream(queue.batches(4)))


@pytest.mark.parametrize("engine_name", ["torch", "jax", "tensorflow", "onnxruntime"])
def test_batches_reach_the_gpu_intact(engine_name):
    import_gpu_engine(engine_name)
    results = stream_numbered_batches(tfq.Session(lambda batch: batch, "cuda", engine_name))
    assert [(batch.min(), batch.max()) for batch in results] == [
        (index, index) for index in range(BATCH_COUNT)
    ]


def test_slab_is_pinned_until_it_is_freed():
    torch = import_gpu_engine("torch")
    initial_bytes, queue = PINNED_MEMORY.pinned_bytes, tfq.FIFOQueue(4, "float32", [(ROW_SIZE,)])
    queue.enqueue_many(np.ones((4, ROW_SIZE), "float32"))
    batch = queue.dequeue_many(4)
    assert tfq.Session(torch.mean, "cuda").run(batch) == 1
    assert torch.from_numpy(batch).is_pinned()
    queue.close()
    del batch
    assert PINNED_MEMORY.pinned_bytes <= initial_bytes


@pytest.mark.parametrize("delayed_work", ["copies", "steps"])
def test_memory_is_not_reused_while_a_delayed_cuda_stream_reads_it(delayed_work):
    torch = import_gpu_engine("torch")
    from tfqueues.sessions._engines._torch import get_copy_stream

    def step(batch):
        with torch.cuda.stream(get_copy_stream(0) if delayed_work == "copies" else None):
            torch.cuda._sleep(20_000_000)
        return torch.stack([batch.min(), batch.max()])

    results = stream_numbered_batches(tfq.Session(step, "cuda:0", "torch", keep_on_device=True))
    assert [result.tolist() for result in results] == [
        [index, index] for index in range(BATCH_COUNT)
    ]


@pytest.mark.parametrize("engine_name", ["torch", "jax"])
def test_source_may_reuse_its_buffer(engine_name):
    import_gpu_engine(engine_name)

    def generate_batches(buffer):
        for index in range(BATCH_COUNT):
            buffer[:] = index
            yield buffer

    batches = generate_batches(np.empty(4 * ROW_SIZE, "float32"))
    staged = list(tfq.prefetch_to_device(batches, "cuda", engine_name))
    assert [(batch.min().item(), batch.max().item()) for batch in staged] == [
        (index, index) for index in range(BATCH_COUNT)
    ]


@pytest.mark.parametrize("engine_name", ["torch", "jax"])
def test_staging_area_stores_a_copy_on_the_gpu(engine_name):
    import_gpu_engine(engine_name)
    area = tfq.StagingArea(["float32"], device="cuda", engine=engine_name)
    buffer = make_row(0)
    for index in range(8):
        buffer[:] = index
        area.put([buffer])
    area.put(area.get())
    restored = tfq.StagingArea(["float32"], device="cuda", engine=engine_name)
    restored.load_state_dict(area.state_dict())
    tensors = [restored.get()[0] for _ in range(8)]
    assert all("cuda" in str(tensor.device) for tensor in tensors)
    assert [tensor.mean().item() for tensor in tensors] == [*range(1, 8), 0]


@pytest.mark.parametrize("processes", [False, True])
def test_loader_yields_gpu_batches_and_resumes(processes):
    import_gpu_engine("torch").zeros(1, device="cuda")

    def make_loader():
        options = {"workers": 2, "processes": processes, "device": "cuda", "engine": "torch"}
        return tfq.Loader(
            range(40), lambda index: np.full(ROW_SIZE, index, "float32"), 4, **options
        )

    with make_loader() as first, make_loader() as second:
        batches = [next(iterator := iter(first)), next(iterator)]
        second.load_state_dict(first.state_dict())
        batches += second
    assert all(batch.is_cuda for batch in batches)
    assert [row for batch in batches for row in batch.mean(1).tolist()] == list(range(40))


def test_batcher_runs_a_gpu_session():
    torch = import_gpu_engine("torch")

    async def send_requests():
        with tfq.Session(torch.neg, "cuda") as session:
            async with tfq.async_.Batcher(session, 16) as batcher:
                return await asyncio.gather(*(batcher(np.float32(index)) for index in range(100)))

    assert asyncio.run(send_requests()) == [-index for index in range(100)]


def make_buffer_reusing_step(engine_name, module):
    """Return a step that negates its batch, and invalidates the result of the previous call."""
    if engine_name == "torch":
        buffer = module.zeros(1, 8, device="cuda")
        return lambda batch: module.neg(batch, out=buffer)
    if engine_name == "tensorflow":
        variable = module.Variable(module.zeros((1, 8)))
        return lambda batch: variable.assign(-batch)
    results = [module.numpy.zeros((1, 8))]

    def replace_result(batch):
        results.pop().delete()
        results.append(-batch)
        return results[0]

    return replace_result


@pytest.mark.parametrize("engine_name", ["torch", "jax", "tensorflow"])
def test_batcher_copies_result_to_host_after_next_step_has_run(engine_name, monkeypatch):
    step = make_buffer_reusing_step(engine_name, import_gpu_engine(engine_name))
    with tfq.Session(step, "cuda", engine_name) as session:
        engine = session._placement.engine
        fetch_snapshot = engine.fetch_snapshot

        def fetch_after_both_steps(tensor):
            wait_until(lambda: session.statistics().runs == 2)
            return fetch_snapshot(tensor)

        monkeypatch.setattr(engine, "fetch_snapshot", fetch_after_both_steps)
        requests = np.arange(16, dtype="float32").reshape(2, 8)
        with tfq.async_.Batcher(session, 1) as batcher:
            np.testing.assert_array_equal(batcher.call_many(requests), -requests)


@pytest.mark.parametrize("engine_name", ["torch", "jax"])
def test_training_example_reaches_expected_accuracy(engine_name):
    import_gpu_engine(engine_name)
    assert run_example_for_accuracies(f"train_{engine_name}.py", "--device", "cuda")[-1] > 95
