"""A CUDA tensor that is stored as an object is complete on whichever stream reads it."""

import gc
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

import tfqueues as tfq
from tfqueues._kernels.storage.cuda_tensors import find_instances
from tfqueues.sessions._transfer.cuda import get_gpu_count

DELAY_CYCLES = 200_000_000


@dataclass(slots=True)
class Sample:
    label: int
    image: object


def as_object_array(value):
    return np.fromiter([value], object)


# Each pair nests a tensor in an object, and gets it back.
NESTINGS = {
    "tensor": (lambda tensor: tensor, lambda value: value),
    "dict": (lambda tensor: {"a": 1, "b": [2, (tensor,)]}, lambda value: value["b"][1][0]),
    "slots": (lambda tensor: Sample(1, tensor), lambda value: value.image),
    "attribute": (lambda tensor: SimpleNamespace(image=tensor), lambda value: value.image),
    "array": (lambda tensor: [as_object_array(tensor)], lambda value: value[0][0]),
}


class Target:
    pass


@pytest.mark.parametrize("nesting", NESTINGS)
def test_nested_instance_is_found_beside_a_cycle(nesting):
    target, cycle = Target(), []
    cycle += [cycle] * 50
    value = [cycle, list(range(1000)), NESTINGS[nesting][0](target)]
    assert find_instances(value, Target) == [target]


def test_instance_is_found_in_each_row_of_a_batch():
    targets = [Target() for _ in range(1000)]
    batch = np.fromiter(({"image": target} for target in targets), object)
    assert find_instances(batch, Target) == targets


@pytest.fixture
def torch():
    if not get_gpu_count():
        pytest.skip("There is no GPU.")
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("This build of torch has no CUDA.")
    return torch


@pytest.fixture
def streams(torch):
    """The default stream and two others. A first kernel or allocation synchronizes the device."""
    streams = torch.cuda.default_stream(), torch.cuda.Stream(), torch.cuda.Stream()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(1)
            torch.zeros(4, device="cuda").fill_(1).clone().sum().item()
    return streams


def make_delayed_tensor(torch):
    tensor = torch.zeros(4, device="cuda")
    torch.cuda.synchronize()
    torch.cuda._sleep(DELAY_CYCLES)
    return tensor.fill_(3)


@pytest.mark.cuda
@pytest.mark.parametrize(("producer", "consumer"), [(0, 1), (1, 0), (1, 2)])
@pytest.mark.parametrize("nesting", NESTINGS)
def test_dequeue_waits_for_the_stream_of_the_enqueue(torch, streams, nesting, producer, consumer):
    nest_tensor, get_tensor = NESTINGS[nesting]
    queue = tfq.FIFOQueue(1, object, [()])
    with torch.cuda.stream(streams[producer]):
        queue.enqueue([nest_tensor(make_delayed_tensor(torch))])
    with torch.cuda.stream(streams[consumer]):
        assert get_tensor(queue.dequeue()).sum().item() == 12


@pytest.mark.cuda
@pytest.mark.parametrize("method", ["batch", "get", "peek", "map", "barrier"])
def test_read_waits_for_the_stream_of_the_put(torch, streams, method):
    queue, barrier = tfq.FIFOQueue(1, object, [()]), tfq.Barrier([object], [()])
    area, keyed_area = tfq.StagingArea([object], [()]), tfq.MapStagingArea([object], [()])
    put_tensor, read_tensor = {
        "batch": (lambda x: queue.enqueue_many(as_object_array(x)), lambda: queue.dequeue_many(1)),
        "get": (lambda x: area.put([x]), area.get),
        "peek": (lambda x: area.put([x]), lambda: area.peek(0)),
        "map": (lambda x: keyed_area.put(1, [x], [0]), lambda: keyed_area.get(1)[1]),
        "barrier": (
            lambda x: barrier.insert_many(0, ["key"], as_object_array(x)),
            lambda: barrier.take_many(1).values[0],
        ),
    }[method]
    with torch.cuda.stream(streams[1]):
        put_tensor(make_delayed_tensor(torch))
    assert read_tensor()[0].sum().item() == 12


@pytest.mark.cuda
def test_producer_does_not_reuse_memory_that_the_consumer_still_reads(torch, streams):
    queue = tfq.FIFOQueue(1, object, [()])
    with torch.cuda.stream(streams[1]):
        queue.enqueue(torch.zeros(4, device="cuda").fill_(3))
    with torch.cuda.stream(streams[2]):
        tensor = queue.dequeue()
        torch.cuda._sleep(DELAY_CYCLES)
        total = tensor.sum()
    del tensor
    with torch.cuda.stream(streams[1]):
        new_tensors = [torch.zeros(4, device="cuda") for _ in range(8)]
    torch.cuda.synchronize()
    assert (total.item(), sum(new_tensors).sum().item()) == (12, 0)


@pytest.mark.cuda
def test_tensor_can_cross_a_queue_during_a_graph_capture(torch, streams):
    queue, graph = tfq.FIFOQueue(1, object, [()]), torch.cuda.CUDAGraph()
    with torch.cuda.stream(streams[1]):
        queue.enqueue(make_delayed_tensor(torch))
    with torch.cuda.graph(graph):
        tensor = queue.dequeue()
        queue.enqueue(tensor.sum())
    graph.replay()
    assert queue.dequeue().item() == 12


@pytest.mark.cuda
def test_event_is_freed_with_its_tensor(torch):
    def count_events():
        return sum(type(value) is torch.cuda.Event for value in gc.get_objects())

    queue, initial_count = tfq.FIFOQueue(1, object, [()]), count_events()
    for _ in range(10):
        queue.enqueue(torch.zeros(4, device="cuda"))
        queue.dequeue()
    assert count_events() <= initial_count
