"""No result of a session shares memory with its caller's input."""

import asyncio
import os
from collections import OrderedDict
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

import tfqueues as tfq
from tfqueues._specs.tensors import make_aligned_copy
from tfqueues.errors import FailedPreconditionError, InvalidArgumentError

ENGINES = ["numpy", "torch", "jax", "tensorflow", "onnxruntime"]


@pytest.fixture(params=ENGINES)
def engine(request):
    pytest.importorskip(request.param)
    return request.param


def make_buffer(buffer_type="aligned"):
    """Return an array of ones whose memory every engine can share."""
    if buffer_type == "aligned":
        return make_aligned_copy(np.ones((2, 1024), "float32"))
    queue = tfq.FIFOQueue(2, "float32", [(1024,)])
    queue.enqueue_many(np.ones((2, 1024), "float32"))
    return queue.dequeue_many(2)


def get_maximum(tensor):
    return float(np.asarray(tensor.numpy() if hasattr(tensor, "numpy") else tensor).max())


def run_async(session, batch):
    async def run_batch():
        async with tfq.async_.wrap(session) as async_session:
            return await async_session.run(batch)

    return asyncio.run(run_batch())


ENTRY_POINTS = {
    "run": lambda session, batch: session.run(batch),
    "list": lambda session, batch: next(session.stream([batch])),
    "generator": lambda session, batch: next(session.stream(item for item in [batch])),
    "async": run_async,
    "prefetch_to_device": lambda session, batch: next(
        tfq.prefetch_to_device([batch], "cpu", session.engine)
    ),
}


@pytest.mark.parametrize("buffer_type", ["aligned", "dequeued"])
@pytest.mark.parametrize("keep_on_device", [False, True])
def test_identity_result_is_unchanged_by_input_reuse(engine, keep_on_device, buffer_type):
    maxima = {}
    for name, call in ENTRY_POINTS.items():
        buffer = make_buffer(buffer_type)
        result = call(
            tfq.Session(lambda x: x, "cpu", engine, keep_on_device=keep_on_device), buffer
        )
        buffer[...] = 7
        maxima[name] = get_maximum(result)
    assert maxima == dict.fromkeys(ENTRY_POINTS, 1)


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("buffer_type", ["aligned", "dequeued", "read-only view"])
def test_generator_may_reuse_any_array(engine, buffer_type, prefetch):
    def generate_batches():
        buffer = make_buffer("aligned" if buffer_type == "read-only view" else buffer_type)
        view = buffer.view()
        view.flags.writeable = buffer_type != "read-only view"
        for value in range(4):
            buffer[...] = value
            yield view

    staged = tfq.prefetch_to_device(generate_batches(), "cpu", engine, prefetch)
    results = tfq.Session(lambda x: x, "cpu", engine, prefetch).stream(generate_batches())
    assert list(map(get_maximum, [*staged, *results])) == [0, 1, 2, 3] * 2


@pytest.mark.parametrize("engine", ENGINES[1:], indirect=True)
def test_generator_may_reuse_a_tensor(engine):
    module, buffer = pytest.importorskip(engine), make_buffer()
    share_array = {
        "torch": lambda: module.from_numpy(buffer),
        "jax": lambda: module.device_put(buffer, module.devices("cpu")[0]),
        "tensorflow": lambda: module.experimental.dlpack.from_dlpack(buffer.__dlpack__()),
        "onnxruntime": lambda: module.OrtValue.ortvalue_from_numpy(buffer),
    }[engine]

    def generate_batches():
        for value in range(4):
            buffer[...] = value
            yield share_array()

    staged = list(tfq.prefetch_to_device(generate_batches(), "cpu", engine))
    assert list(map(get_maximum, staged)) == [0, 1, 2, 3]


def test_host_result_does_not_alias_an_input_tensor(engine):
    session = tfq.Session(lambda x: x, "cpu", engine)
    tensor = session.run(make_buffer(), keep_on_device=True)
    result = session.run(tensor)
    if result.flags.writeable:
        result[...] = 7
    assert get_maximum(tensor) == 1


@dataclass(frozen=True)
class Sample:
    image: object
    name: str = "sample"


def test_dataclass_is_a_nested_structure(engine):
    buffer, types = make_buffer(), []
    session = tfq.Session(lambda sample: types.append(type(sample.image)) or sample, "cpu", engine)
    result = session.run(Sample(buffer))
    buffer[...] = 7
    assert (type(result), result.name, result.image.max()) == (Sample, "sample", 1)
    assert (types == [np.ndarray]) == (engine == "numpy")


def test_views_inside_other_objects_are_copied():
    pandas = pytest.importorskip("pandas")
    buffer, records, marker = np.ones((2, 2)), np.ones(2, "f4,f4"), object()

    def step(x, rows):
        frame = pandas.DataFrame(x, copy=False)
        return SimpleNamespace(row=x[0]), frame, memoryview(x), rows[0], x[::-1].T, marker

    namespace, frame, view, record, transposed, returned_marker = tfq.Session(step).run(
        (buffer, records)
    )
    buffer[...], records[...] = 7, (7, 7)
    assert [np.max(array) for array in (namespace.row, frame.values, view, transposed)] == [1] * 4
    assert (record.tolist(), returned_marker) == ((1, 1), marker)


def test_torch_views_are_copied_and_keep_their_gradient():
    torch = pytest.importorskip("torch")
    tensor = torch.ones(2, 2, requires_grad=True)
    session = tfq.Session(lambda x: (x[1], x.detach().numpy()), keep_on_device=True, engine="torch")
    row, array = session.run(tensor)
    row.sum().backward()
    tensor.data.fill_(7)
    assert (row.tolist(), array.max(), tensor.grad.tolist()) == ([1, 1], 1, [[0, 0], [1, 1]])


@pytest.mark.parametrize("returns_input", [False, True])
def test_device_result_preserves_container_types(returns_input):
    torch = pytest.importorskip("torch")
    buffer, scale = np.ones(2, "float32"), torch.ones(2, requires_grad=True)

    def step(x):
        return OrderedDict(
            policy=torch.distributions.Normal(x if returns_input else x * 1, scale * 2)
        )

    result = tfq.Session(step, engine="torch", keep_on_device=True).run(buffer)
    buffer[...] = 7
    result["policy"].scale.sum().backward()
    assert type(result) is OrderedDict
    assert (result["policy"].loc.tolist(), scale.grad.tolist()) == ([1, 1], [2, 2])


def test_sparse_torch_tensor_passes_through():
    torch = pytest.importorskip("torch")
    sparse = torch.eye(2).to_sparse()
    result = tfq.Session(lambda x: x, engine="torch", keep_on_device=True).run(sparse)
    sparse.mul_(7)
    assert result.to_dense().tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize("engine", ["numpy", "torch"], indirect=True)
def test_step_may_update_its_input_in_place(engine):
    def step(weights):
        weights += 1
        return weights

    weights, session = np.zeros(2, "float32"), tfq.Session(step, "cpu", engine)
    results = [session.run(weights) for _ in range(2)]
    assert [array.tolist() for array in (*results, weights)] == [[1, 1], [2, 2], [2, 2]]


def test_tensorflow_graph_results_do_not_alias_feeds():
    tf = pytest.importorskip("tensorflow")
    with tf.Graph().as_default() as graph:
        source = tf.compat.v1.placeholder("float32")
        flat = tf.reshape(source, [-1])
    buffer = make_buffer()
    with tf.compat.v1.Session(graph=graph) as graph_session:
        session = tfq.Session(graph_session, feeds=source, fetches=flat)
        result, handle = session.run(buffer), session.run(buffer, keep_on_device=True)
        partial_result = session.partial_run(
            session.partial_run_setup(flat, source), flat, {source: buffer}
        )
        buffer[...] = 7
        assert [array.max() for array in (result, handle.eval(), partial_result)] == [1, 1, 1]


def test_cyclic_batch_is_rejected():
    batch = []
    batch.append(batch)
    with pytest.raises(InvalidArgumentError, match="contains itself"):
        tfq.Session(len).run(batch)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_inherited_session_raises():
    session = tfq.Session(np.sum)
    async_session = tfq.async_.wrap(session)
    calls = [
        lambda: session.run(np.ones(1)),
        lambda: session.stream([]),
        lambda: session.partial_run_setup([]),
        session.statistics,
        session.close,
        lambda: asyncio.run(async_session.run(np.ones(1))),
    ]
    if not (child_pid := os.fork()):
        error_count = 0
        try:
            for call in calls:
                with pytest.raises(FailedPreconditionError, match="inherited through a fork"):
                    call()
                error_count += 1
        finally:
            os._exit(error_count)
    assert os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1]) == len(calls)
    assert session.run(np.ones(2)) == 2
