"""Dataclasses are nested structures, snapshots are copies, and cyclic values are rejected."""

import array
import dataclasses
import functools
import pickle
from collections import OrderedDict, UserDict, defaultdict, deque, namedtuple
from types import SimpleNamespace

import numpy as np
import pytest

import tfqueues as tfq
from tfqueues._specs.tree import copy_arrays, get_leaves
from tfqueues.data import Dataset
from tfqueues.errors import InvalidArgumentError


@dataclasses.dataclass(frozen=True, slots=True)
class Observation:
    pixels: np.ndarray


@dataclasses.dataclass
class Transition:
    observation: Observation
    reward: float
    doubled_reward: float = dataclasses.field(init=False)
    unset: int = dataclasses.field(init=False, repr=False)

    def __post_init__(self):
        self.doubled_reward = 2 * float(self.reward)
        self.undeclared = -self.reward

    @functools.cached_property
    def pixel_sum(self):
        return self.observation.pixels.sum()


def make_transition(number, size=2):
    return Transition(Observation(np.full(size, number)), float(number))


def assert_transitions(batch, numbers):
    assert (type(batch), type(batch.observation)) == (Transition, Observation)
    assert batch.observation.pixels.tolist() == [[number] * 2 for number in numbers]
    assert batch.reward.tolist() == numbers
    assert batch.doubled_reward.tolist() == [2 * number for number in numbers]
    assert batch.undeclared.tolist() == [-number for number in numbers]


@pytest.mark.parametrize("is_shared", [False, True])
def test_queue_copies_and_batches_dataclasses(is_shared):
    owner = tfq.FIFOQueue.like(make_transition(0), 8)
    queue = pickle.loads(pickle.dumps(tfq.share(owner))) if is_shared else owner
    for number in 1, 2:
        transition = make_transition(number)
        assert transition.pixel_sum == 2 * number
        queue.enqueue(transition)
        transition.observation.pixels[:] = -1
    batch = queue.dequeue_many(2)
    assert_transitions(batch, [1, 2])
    queue.enqueue_many(batch)
    assert queue.dequeue().reward == 1


def test_queue_rejects_dataclass_with_other_fields():
    queue = tfq.FIFOQueue.like(make_transition(0), 8)
    transition = make_transition(1)
    transition.unset = 5
    with pytest.raises(InvalidArgumentError, match=r"got a Transition with the fields .*'unset'"):
        queue.enqueue(transition)


def test_padding_values_may_be_dataclass():
    example = Observation(np.zeros(1, int))
    queue = tfq.PaddingFIFOQueue.like(example, 2, padding_values=Observation(-1))
    queue.enqueue(Observation([1]))
    queue.enqueue(Observation([2, 3]))
    assert queue.dequeue_many(2).pixels.tolist() == [[1, -1], [2, 3]]


def test_replay_buffer_and_latest_copy_dataclasses():
    transition = make_transition(3)
    replay, latest = tfq.ReplayBuffer.like(transition, 4), tfq.Latest()
    replay.add(transition)
    latest.publish(transition)
    transition.observation.pixels[:] = -1
    assert_transitions(replay.sample(1).elements, [3])
    assert latest.get()[1].observation.pixels.tolist() == [3, 3]


@pytest.mark.parametrize(
    "declare",
    [
        lambda example: tfq.FIFOQueue.like(example, 1),
        lambda example: tfq.ReplayBuffer.like(example, 1),
        lambda example: tfq.async_.Batcher(len, 1, example=example),
    ],
)
def test_object_dtype_is_not_inferred_for_mutable_object(declare):
    with pytest.raises(TypeError, match="component 'model': a SimpleNamespace cannot be copied"):
        declare({"model": SimpleNamespace()})


def test_example_declares_object_dtype():
    queue, model = tfq.FIFOQueue.like({"model": object, "step": 0}, 1), SimpleNamespace()
    queue.enqueue({"model": model, "step": 1})
    assert queue.dequeue()["model"] is model


def test_dataset_batches_slices_and_resumes_dataclasses():
    dataset = Dataset.range(4).map(make_transition).batch(4)
    [batch] = dataset
    assert_transitions(batch, [0, 1, 2, 3])
    assert_transitions(next(iter(Dataset.from_tensor_slices(batch).skip(1).batch(2))), [1, 2])
    shuffled = dataset.unbatch().shuffle(4, seed=0).batch(1)
    first, second = iter(shuffled), iter(shuffled)
    next(first)
    second.load_state_dict(first.state_dict())
    for expected, actual in zip(first, second, strict=True):
        assert_transitions(actual, expected.reward.tolist())


def test_dataset_batches_of_dataclasses_may_differ_in_dtype_and_shape():
    values = [np.array([1]), np.array([0.5]), np.array([1.5, 2.5])]
    dataset = Dataset.from_generator(lambda: map(Observation, values)).batch(1)
    assert [batch.pixels.tolist() for batch in dataset] == [[[1]], [[0.5]], [[1.5, 2.5]]]


@pytest.mark.parametrize("returns_list", [False, True])
def test_batcher_copies_dataclass_rows(returns_list):
    output = np.zeros((1, 2))

    def compute(batch):
        output[:] = batch.pixels + 1
        return [Observation(output[0])] if returns_list else Observation(output)

    with tfq.async_.Batcher(compute, 1) as batcher:
        rows = [batcher.call(Observation(np.full(2, number))) for number in (1, 5)]
    assert [row.pixels.tolist() for row in rows] == [[2, 2], [6, 6]]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda leaf: (leaf,),
        lambda leaf: deque([leaf], 3),
        lambda leaf: OrderedDict(key=leaf),
        lambda leaf: defaultdict(list, key=[leaf]),
        lambda leaf: UserDict(key=leaf),
        namedtuple("Single", "leaf"),
        Observation,
    ],
)
@pytest.mark.parametrize("convert", [np.asarray, memoryview, lambda buffer: buffer])
def test_copy_arrays_keeps_types_and_shares_no_buffer(wrap, convert):
    buffer = array.array("i", [1, 2])
    value = wrap(convert(buffer))
    snapshot = copy_arrays(value)
    buffer[0] = 9
    [leaf] = get_leaves(snapshot)
    assert (type(snapshot), type(leaf), list(leaf)) == (type(value), type(convert(buffer)), [1, 2])


def test_copy_arrays_shares_only_immutable_array():
    writable = np.zeros(2)
    view, immutable = np.broadcast_to(writable, 2), np.frombuffer(b"ab", np.uint8)
    assert copy_arrays(immutable) is immutable
    assert not np.shares_memory(copy_arrays(view), writable)


def make_cycle(cls):
    if cls is dict:
        value = {}
        value.update(left=value, right=value)
    elif cls is Transition:
        value = make_transition(0)
        value.observation = value.reward = value
    else:
        value = cls()
        value.extend([value, value])
    return value


def call_batcher(output):
    with tfq.async_.Batcher(lambda _: output, 1) as batcher:
        batcher.call(0)


@pytest.mark.parametrize("cls", [list, deque, dict, Transition])
@pytest.mark.parametrize(
    "consume",
    [
        copy_arrays,
        get_leaves,
        call_batcher,
        lambda value: tfq.FIFOQueue.like(value, 1),
        lambda value: list(Dataset.from_tensor_slices(value)),
        lambda value: list(Dataset.range(2).map(lambda _: value).batch(2)),
    ],
)
def test_cyclic_structure_is_rejected(consume, cls):
    with pytest.raises(InvalidArgumentError):
        consume(make_cycle(cls))


@pytest.mark.parametrize("cls", [list, deque])
@pytest.mark.parametrize("dtype", ["float32", "string", "M8[s]", "S2", np.dtype([("x", "i4")])])
def test_cyclic_array_value_is_rejected(dtype, cls):
    with pytest.raises(InvalidArgumentError, match="contains itself"):
        tfq.FIFOQueue(1, [dtype]).enqueue([make_cycle(cls)])
