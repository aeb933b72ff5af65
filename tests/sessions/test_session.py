"""Engine-independent behavior of sessions: arguments, streams and their cleanup."""

import collections
import dataclasses
import itertools
import threading
import weakref

import numpy as np
import pytest
from support.callers import ThreadCaller
from support.queues import make_int_queue
from support.scripts import run_script
from support.waiting import count_waiters, list_worker_threads, wait_until

import tfqueues as tfq
from tfqueues import errors
from tfqueues._kernels.waiting.resource import list_waiters

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Wrapper:
    content: object


def identity(value):
    return value


def has_waiters(semaphore):
    return bool(list_waiters(semaphore))


def test_numpy_session_imports_no_engine_or_event_loop():
    result = run_script("""
        import sys, numpy as np, tfqueues as tfq
        assert tfq.Session(np.sum).run(np.ones(3)) == 3
        assert tfq.Device("cpu") in tfq.list_devices()
        assert type(next(tfq.prefetch_to_device([np.ones(3)], "cpu"))) is np.ndarray
        try:
            tfq.prefetch_to_device([], "cuda")
        except ValueError as error:
            print(error)
        heavy_modules = {"torch", "jax", "tensorflow", "onnxruntime", "anyio", "asyncio"}
        assert not heavy_modules & sys.modules.keys()
    """)
    assert result.returncode == 0, result.stderr
    assert "Pass engine=" in result.stdout


def test_batch_is_unpacked_into_arguments():
    session = tfq.Session(lambda a, b=0: a - b)
    batches = [5, (5, 1), [5, 2], {"b": 3, "a": 5}, Pair(5, 4)]
    assert list(session.stream(batches)) == list(map(session.run, batches)) == [5, 4, 3, 2, 1]


def test_staging_preserves_nested_structure():
    batch = {"a": Pair(1, [2, Wrapper(3)]), "b": collections.UserDict(c=None)}
    (staged,) = tfq.prefetch_to_device([batch], engine="numpy")
    assert staged == batch
    assert (type(staged["a"]), type(staged["b"])) == (Pair, dict)


@pytest.mark.parametrize(
    ("options", "error_type", "message"),
    [
        ({"device": "cuda"}, errors.NotFoundError, "no device cuda:0; available devices: cpu:0"),
        ({"device": "cpu:x"}, ValueError, "not a device name"),
        ({"device": 0}, TypeError, "not a device"),
        ({"device": []}, ValueError, "empty"),
        ({"engine": "mxnet"}, ValueError, "engine must be one of"),
        ({"prefetch": -1}, ValueError, "prefetch"),
        ({"fetches": "y"}, ValueError, "fetches= is not supported"),
        ({"step": None}, TypeError, "callable"),
        ({"step": [abs], "device": ["cpu", "cpu"]}, ValueError, "1 steps for 2 devices"),
        ({"step": "absent.onnx"}, errors.NotFoundError, "absent.onnx does not exist"),
        ({"step": __file__}, ValueError, "ends in none of"),
    ],
)
def test_invalid_arguments_are_rejected(options, error_type, message):
    with pytest.raises(error_type, match=message):
        tfq.Session(**{"step": identity} | options)


def test_prefetch_to_device_validates_arguments_eagerly():
    with pytest.raises(TypeError, match="not iterable"):
        tfq.prefetch_to_device(3, engine="numpy")
    with pytest.raises(ValueError, match="prefetch"):
        tfq.prefetch_to_device([], engine="numpy", prefetch=-1)


@pytest.mark.parametrize("prefetch", [0, 1, 3])
def test_stream_reads_exactly_prefetch_batches_in_advance(prefetch):
    read_items = []
    source = (read_items.append(index) or index for index in itertools.count())
    with tfq.Session(lambda index: threading.current_thread(), prefetch=prefetch) as session:
        stream = session.stream(source)
        assert next(stream) is threading.current_thread()
        assert len(list_worker_threads()) == bool(prefetch)
        if prefetch:
            wait_until(
                lambda: len(read_items) > prefetch and has_waiters(stream._prefetcher._buffer_slots)
            )
    assert len(read_items) == 1 + prefetch


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("error", [KeyError("x"), errors.OutOfRangeError(), SystemExit()])
def test_source_error_is_raised_unwrapped_after_earlier_batches(prefetch, error):
    def generate_batches():
        yield from range(3)
        raise error

    stream = tfq.Session(identity, prefetch=prefetch).stream(generate_batches())
    assert list(itertools.islice(stream, 3)) == [0, 1, 2]
    with pytest.raises(type(error)) as error_info:
        next(stream)
    assert error_info.value is error
    assert (list(stream), list_worker_threads()) == ([], [])


def test_step_error_keeps_its_type_and_ends_the_stream():
    session = tfq.Session(lambda index: 1 // index)
    stream = session.stream(itertools.count())
    with pytest.raises(ZeroDivisionError):
        next(stream)
    assert list_worker_threads() == []
    assert session.run(1) == 1


def test_stop_iteration_in_step_becomes_runtime_error():
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(tfq.Session(lambda index: next(iter(()))).stream([1]))


def test_early_exit_from_queue_stream_loses_no_element():
    queue = make_int_queue(10, *range(10))
    for batch in tfq.Session(identity).stream(queue.batches(2)):
        assert (batch.tolist(), list_worker_threads()) == ([0, 1], [])
        break
    assert len(queue) == 8


def test_generator_may_reuse_its_buffer():
    buffer = np.zeros(4)

    def generate_batches():
        for index in range(3):
            buffer[:] = index
            yield buffer

    stream = tfq.Session(np.sum, prefetch=4).stream(generate_batches())
    wait_until(lambda: not list_worker_threads())
    assert list(stream) == [0, 4, 8]


def test_numpy_step_reads_in_memory_batches_without_a_copy():
    array = np.zeros(4)
    session = tfq.Session(lambda batch: batch is array)
    results = session.run(array), *session.stream([array]), *session.stream(iter([array]))
    assert results == (True, True, True)


@pytest.mark.parametrize("action", ["close", "drop", "session"])
def test_stopping_a_stream_ends_its_thread_blocked_on_a_queue(action):
    queue, batches = make_int_queue(4, 1), []

    def generate_batches():
        for batch in queue.batches(1):
            batches.append(weakref.ref(batch))
            yield batch + queue.dequeue()

    session = tfq.Session(identity)
    stream = session.stream(generate_batches())
    wait_until(lambda: count_waiters(queue))
    if action == "drop":
        del stream
    else:
        (stream if action == "close" else session).close()
    assert (list_worker_threads(), count_waiters(queue), queue.is_closed()) == ([], 0, False)
    assert [batch() for batch in batches] == [None]


def test_closing_a_session_cancels_a_blocked_consumer():
    session = tfq.Session(identity)
    stream = session.stream(index for index in make_int_queue(1))
    pending = ThreadCaller().start(stream, "__next__")
    wait_until(lambda: stream._prefetcher.has_waiting_consumer())
    session.close()
    with pytest.raises(errors.CancelledError, match="session was closed"):
        pending.result()
    with pytest.raises(errors.FailedPreconditionError, match="closed"):
        session.run(1)


def test_rows_are_split_over_devices():
    session = tfq.Session(lambda x, scale: (x * scale).tolist(), ["cpu"] * 3)
    assert session.run((np.arange(4), 2)) == [[0, 2], [4], [6]]
    assert list(session.stream([(np.arange(2), 1)])) == [[[0], [1]]]
    assert tfq.Session([np.min, np.max], ["cpu", "cpu"]).run(np.arange(4)) == [0, 3]
    with pytest.raises(ValueError, match=r"same number of rows, got \[2, 3\]"):
        session.run((np.ones(2), np.ones(3)))


def test_partial_run_requires_a_graph():
    with pytest.raises(ValueError, match="Partial runs need"):
        tfq.Session(identity).partial_run_setup([])


@pytest.mark.parametrize("source", ["dataset", "sampler", "DataLoader"])
def test_loader_runs_user_code_in_the_thread_of_the_step(source):
    def make_values():
        for _ in range(3):
            calls.append(("load", threading.get_ident()))
            yield 0

    calls, values = [], make_values()
    if source == "dataset":
        loader = tfq.Loader(range(3), lambda _: next(values))
    elif source == "sampler":
        loader = tfq.Loader([0], sampler=values, workers=1, processes=False)
    else:
        data = pytest.importorskip("torch.utils.data")
        loader = data.DataLoader(range(3), collate_fn=lambda _: next(values))
    with tfq.Session(lambda _: calls.append(("step", threading.get_ident()))) as session:
        assert len(list(session.stream(loader))) == 3
    assert {thread_id for _, thread_id in calls} == {threading.get_ident()}
    if source != "sampler":
        assert [name for name, _ in calls] == ["load", "step"] * 3
