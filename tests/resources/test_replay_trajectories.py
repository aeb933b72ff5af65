"""`ReplayBuffer` with episodes: shared frames, n-step transitions and sequences."""

import copy
import itertools
import random
import tracemalloc
from collections import namedtuple
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.callers import run_concurrently
from support.scripts import run_in_forked_process

import tfqueues as tfq
from tfqueues.errors import FailedPreconditionError, InvalidArgumentError, ResourceExhaustedError

ROLES = {"actor": "actor", "terminated": "terminated", "truncated": "truncated", "reward": "reward"}
NEXT_OF = {"next_obs": "obs"}
GAMMA = 0.9


class Environment:
    """Makes the steps of one actor, with observations that stack `stack_size` frames on `axis`."""

    def __init__(self, actor, rng, shape=(3, 5), dtype="uint8", stack_size=4, axis=0):
        self.actor, self.rng, self.shape, self.dtype = actor, rng, shape, dtype
        self.stack_size, self.axis = stack_size, axis
        self.reset()

    def make_frame(self):
        return self.rng.integers(0, 256, self.shape, np.uint8).astype(self.dtype)

    def reset(self):
        first_frame = self.make_frame()
        padding = first_frame if self.rng.random() < 0.5 else np.zeros_like(first_frame)
        self.frames = [padding] * (self.stack_size - 1) + [first_frame]

    def make_step(self, end_probability=0.0, replace_probability=0.0):
        observation = np.stack(self.frames, self.axis)
        is_static = self.rng.random() < end_probability
        self.frames = [*self.frames[1:], self.frames[-1] if is_static else self.make_frame()]
        if self.rng.random() < replace_probability:  # The next stack does not overlap this one.
            self.reset()
        terminated, truncated = self.rng.random(2) < end_probability
        step = {
            "obs": observation,
            "action": self.rng.integers(9),
            "reward": np.float32(self.rng.normal()),
            "next_obs": np.stack(self.frames, self.axis),
            "terminated": terminated,
            "truncated": truncated,
            "actor": self.actor,
        }
        if terminated or truncated:
            self.reset()
        return step


def stack_steps(steps):
    return {name: np.array([step[name] for step in steps]) for name in steps[0]}


def make_buffer(capacity, axis=0, **options):
    example = Environment(0, np.random.default_rng(0), axis=axis).make_step()
    options = {**ROLES, "next_of": NEXT_OF, "frame_axes": {"obs": axis}, **options}
    return tfq.ReplayBuffer.like(example, capacity, seed=0, **options)


class ReferenceModel:
    """Keeps every step in full, in a list for each episode."""

    def __init__(self):
        self.positions, self.open_episodes = [], {}

    def add(self, step):
        episode = self.open_episodes.setdefault(step["actor"], [])
        self.positions.append((episode, len(episode)))
        episode.append(step)
        if step["terminated"] or step["truncated"]:
            del self.open_episodes[step["actor"]]

    def get_steps(self, key, count):
        episode, index = self.positions[key]
        return episode[index : index + count]

    def check_elements(self, sample):
        expected = stack_steps([self.get_steps(key, 1)[0] for key in sample.keys])
        np.testing.assert_equal(sample.elements, expected)

    def check_transitions(self, sample, n_steps):
        transitions, discounts = [], []
        for steps in (self.get_steps(key, n_steps) for key in sample.keys):
            last = {name: steps[-1][name] for name in ("next_obs", "terminated", "truncated")}
            reward = sum(GAMMA**index * float(step["reward"]) for index, step in enumerate(steps))
            transitions.append({**steps[0], **last, "reward": reward})
            discounts.append(0 if last["terminated"] else GAMMA ** len(steps))
        expected, actual = stack_steps(transitions), dict(sample.elements)
        assert_allclose(actual.pop("reward"), expected.pop("reward"), rtol=1e-6)
        assert_allclose(sample.discounts, discounts, rtol=1e-6)
        np.testing.assert_equal(actual, expected)

    def check_sequences(self, sample, length):
        sequences = [self.get_steps(key, length) for key in sample.keys]
        mask = np.arange(length) < np.array(list(map(len, sequences)))[:, None]
        assert_array_equal(sample.mask, mask)
        expected = stack_steps([step for steps in sequences for step in steps])
        for name, rows in sample.elements.items():
            assert_array_equal(rows[mask], expected[name])
            assert not rows[~mask].any()


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_buffer_matches_reference_model(seed, tmp_path):
    choices, rng = random.Random(seed), np.random.default_rng(seed)
    layout = {
        "dtype": choices.choice(["uint8", "uint8", "float32"]),
        "stack_size": choices.choice([1, 3, 4, 4]),
        "axis": choices.choice([0, 1, -1, -1]),
        "shape": choices.choice([(3, 5), (9, 9)]),
    }
    actors = [choices.randrange(-(2**63), 2**63) for _ in range(choices.choice([1, 3, 20]))]
    environments = [Environment(actor, rng, **layout) for actor in actors]
    next_of, has_stacks = choices.choice([(NEXT_OF, True)] * 2 + [(NEXT_OF, False), (None, True)])
    frame_axes = {"obs": layout["axis"]} if has_stacks else None
    # An observation of one frame, without a next observation, cannot show a restart.
    detects_restarts = next_of or layout["stack_size"] > 1
    capacity, prioritized = choices.choice([1, 7, 50]), choices.random() < 0.5
    example = Environment(0, rng, **layout).make_step()
    options = {"next_of": next_of, "frame_axes": frame_axes, "prioritized": prioritized}
    roles = {**ROLES, "actor": None} if len(actors) == 1 and detects_restarts else ROLES
    make = partial(tfq.ReplayBuffer.like, example, capacity, seed=seed, **roles, **options)
    buffer, model, priorities = make(), ReferenceModel(), []
    for _ in range(12):
        steps = []
        for environment in choices.choices(environments, k=choices.choice([1, 4, 25])):
            if detects_restarts and choices.random() < 0.05:
                environment.reset()
                model.open_episodes.pop(environment.actor, None)
            steps.append(environment.make_step(0.08, 0.1 if next_of else 0))
            model.add(steps[-1])
        new_priorities = rng.integers(1, 4, len(steps)) if prioritized else [None] * len(steps)
        priorities += list(new_priorities)
        if choices.random() < 0.5:
            buffer.add_many(stack_steps(steps), new_priorities if prioritized else None)
        else:
            list(map(buffer.add, steps, new_priorities))
        if choices.random() < 0.2:
            state, nbytes, buffer = buffer.state_dict(), buffer.statistics().nbytes, make()
            if seed < 8:
                tfq.save(tmp_path / "state", state)
                state = tfq.load(tmp_path / "state")
            buffer.load_state_dict(state)
            # Only the frames of stored steps are kept. The scalar components take 22 bytes.
            row_bytes = 22 + (0 if next_of else example["next_obs"].nbytes)
            assert nbytes == row_bytes * len(buffer) + state["contents"]["frames"][0].nbytes
        length, first_key = choices.choice([1, 3, 8]), max(len(priorities) - capacity, 0)
        model.check_elements(buffer.sample(8, min_size=1))
        if next_of:
            model.check_transitions(buffer.sample_n_step(12, length, GAMMA, min_size=1), length)
        sample = buffer.sample_sequences(8, length, min_size=1)
        model.check_sequences(sample, length)
        assert sample.keys.min() >= first_key
        if prioritized:
            ratios = min(priorities[first_key:]) / np.array(priorities)[sample.keys]
            assert_allclose(sample.weights, ratios ** (0.6 * 0.4), rtol=1e-5)


@pytest.mark.parametrize("stack_size", range(1, 10))
def test_stacks_of_every_size_and_layout_are_restored(stack_size):
    rng = np.random.default_rng(stack_size)
    for dtype, axis in itertools.product(["uint8", "uint16", "float32"], [0, 2, -1]):
        environment = Environment(0, rng, (7, 13, 3), dtype, stack_size, axis)
        steps = [environment.make_step() for _ in range(3)]
        buffer = tfq.ReplayBuffer.like(steps[0], 3, next_of=NEXT_OF, frame_axes={"obs": axis})
        buffer.add_many(stack_steps(steps))
        elements, keys, _ = buffer.sample(4)
        for name, rows in stack_steps([steps[key] for key in keys]).items():
            assert np.array_equal(elements[name], rows)
        saved_frames = buffer.state_dict()["contents"]["frames"][0]
        assert len(saved_frames) <= 5
        assert saved_frames[-1].tobytes() == environment.frames[-1].tobytes()


def test_link_spans_more_steps_than_one_byte_counts():
    buffer = tfq.ReplayBuffer.like((0, False), 1000, actor=0, terminated=1, truncated=1, seed=0)
    buffer.add_many((np.arange(1300) % 400, np.zeros(1300, bool)))
    elements, keys, _, mask = buffer.sample_sequences(50, 3)
    assert_array_equal(mask, keys[:, None] + [0, 400, 800] < 1300)
    assert_array_equal(elements[0], keys[:, None] % 400 * mask)


def test_frames_and_n_step_transitions_match_cpprb():
    cpprb = pytest.importorskip("cpprb")
    environment, buffer = Environment(0, np.random.default_rng(1), axis=-1), make_buffer(99, -1)
    observation = {"shape": (3, 5, 4), "dtype": np.uint8}
    fields = {"obs": observation, "key": {"dtype": int}, "reward": {}, "done": {}}
    frame_peer = cpprb.ReplayBuffer(99, fields, next_of="obs", stack_compress="obs")
    n_step = {"size": 3, "gamma": GAMMA, "rew": "reward", "next": "next_obs"}
    n_step_peer = cpprb.ReplayBuffer(99, {**fields, "next_obs": observation}, Nstep=n_step)
    for episode_length in 9, 5, 20:
        environment.reset()
        for index in range(episode_length):
            step = {**environment.make_step(), "terminated": index == episode_length - 1}
            key = buffer.add(step)
            for peer in frame_peer, n_step_peer:
                peer.add(**step, key=key, done=step["terminated"])
        frame_peer.on_episode_end()
        n_step_peer.on_episode_end()

    expected, sample = frame_peer.get_all_transitions(), buffer.sample(300, min_size=1)
    for name in "obs", "next_obs":
        assert_array_equal(sample.elements[name], expected[name][sample.keys])
    expected = n_step_peer.get_all_transitions()
    assert expected["key"].ravel().tolist() == list(range(34))
    elements, keys, _, discounts = buffer.sample_n_step(300, 3, GAMMA, min_size=1)
    assert_allclose(elements["reward"], expected["reward"][keys, 0], atol=1e-6)
    # cpprb leaves `done` unset if the episode terminates exactly at the last of the 3 steps.
    is_terminal = expected["done"][keys, 0].astype(bool) | np.isin(keys + 2, [8, 13, 33])
    assert_allclose(discounts, GAMMA**3 * ~is_terminal, rtol=1e-6)
    # Past the end of an episode, cpprb's next observation is arbitrary.
    assert_array_equal(elements["next_obs"][~is_terminal], expected["next_obs"][keys][~is_terminal])


def test_trajectories_work_through_every_interface(caller):
    environments = [Environment(actor, np.random.default_rng(actor)) for actor in range(2)]
    steps = [environments[index % 2].make_step(0.1) for index in range(20)]
    buffer, restored, model = make_buffer(16), make_buffer(16), ReferenceModel()
    list(map(model.add, steps))
    caller.call(buffer, "add_many", stack_steps(steps[:-1]))
    caller.call(restored, "load_state_dict", caller.call(buffer, "state_dict"))
    pending = caller.block(buffer := make_buffer(16), "sample_sequences", 1, 2)
    buffer.add(steps[0])
    assert pending.result().mask.tolist() == [[True, False]]
    caller.call(restored, "add", steps[-1])
    model.check_transitions(caller.call(restored, "sample_n_step", 30, 3, GAMMA), 3)
    model.check_sequences(caller.call(restored, "sample_sequences", 30, 4), 4)


@pytest.mark.parametrize("axis", [0, -1])
@run_in_forked_process
def test_atari_transition_takes_one_frame_in_memory_and_in_state(axis):
    rng = np.random.default_rng(0)
    environments = [Environment(actor, rng, (84, 84), axis=axis) for actor in range(2)]
    steps = [environments[index % 2].make_step() for index in range(600)]
    buffer = tfq.ReplayBuffer.like(
        steps[0], 400, **ROLES, next_of=NEXT_OF, frame_axes={"obs": axis}
    )
    tracemalloc.start()  # The constructor may import modules, and allocates no rows.
    list(map(buffer.add, steps))
    traced_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 400 * 7056 < buffer.statistics().nbytes < traced_bytes < 400 * 7056 * 1.15
    assert buffer.state_dict()["contents"]["frames"][0].shape == (408, 7056)
    elements, keys, _ = buffer.sample(200)  # Large enough to be copied by several threads.
    np.testing.assert_equal(elements, stack_steps([steps[key] for key in keys]))


@run_in_forked_process
def test_step_takes_nine_bytes_beside_its_components():
    frames = np.arange(2**16 + 4, dtype=np.int32)
    stacks = np.lib.stride_tricks.sliding_window_view(frames, 4)
    buffer = tfq.ReplayBuffer.like(
        (stacks[0], stacks[1]), 2**16 - 4, next_of={1: 0}, frame_axes={0: 0}
    )
    tracemalloc.start()  # The constructor may import modules, and allocates no rows.
    for start in range(0, 2**16, 256):
        buffer.add_many((stacks[start : start + 256], stacks[start + 1 : start + 257]))
    traced_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert traced_bytes / 2**16 < 4 + 9 + 2  # The rest is unused rows, and constant.


@run_in_forked_process
def test_actors_without_stored_steps_take_no_memory():
    buffer = tfq.ReplayBuffer(8, "int64", [()], actor=0)
    tracemalloc.start()
    for start in range(0, 100_000, 100):
        buffer.add_many(np.arange(start, start + 100))
    traced_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert traced_bytes < 100_000


@pytest.mark.parametrize("position", range(4))
def test_observation_that_differs_in_one_byte_is_kept_and_starts_new_episode(position):
    environment, buffer = Environment(0, np.random.default_rng(0)), make_buffer(4)
    steps = [environment.make_step() for _ in range(2)]
    steps[1]["obs"][position, -1, -1] ^= 1
    buffer.add_many(stack_steps(steps))
    elements, keys, _, discounts = buffer.sample_n_step(20, 2, 0.5, min_size=1)
    np.testing.assert_equal(elements, stack_steps([steps[key] for key in keys]))
    assert (set(keys), set(discounts), buffer.statistics().discontinuities) == ({0, 1}, {0.5}, 1)


Step = namedtuple("Step", ["obs", "next_obs", "reward", "done", "actor"])


def test_nested_observations_may_have_strings_and_varying_shapes():
    def make_observation(time):
        return {"pixels": np.arange(time, time + 3), "tokens": np.ones(time), "text": f"t{time}"}

    steps = [
        Step(make_observation(time), make_observation(time + 1), [1.0], float(time == 3), 7)
        for time in (1, 2, 3)
    ]
    buffer = tfq.ReplayBuffer.like(
        steps[0],
        3,
        shapes=[(3,), (None,), ()] * 2 + [(1,), (), ()],
        **{**ROLES, "terminated": "done", "truncated": "done"},
        next_of=NEXT_OF,
        frame_axes={("next_obs", "pixels"): 0},
        seed=0,
    )
    list(map(buffer.add, steps))
    (elements, keys, *_), lengths = buffer.sample_n_step(20, 2, 0.5, return_lengths=True)
    next_times = np.minimum(keys + 3, 4)
    assert_array_equal(elements.reward, np.array([[1.5], [1.5], [1]])[keys])
    assert_array_equal(elements.next_obs["pixels"], next_times[:, None] + np.arange(3))
    assert elements.next_obs["text"].tolist() == [f"t{time}" for time in next_times]
    assert_array_equal([lengths.obs["tokens"], lengths.next_obs["tokens"]], [keys + 1, next_times])
    (elements, keys, _, mask), lengths = buffer.sample_sequences(20, 2, return_lengths=True)
    assert_array_equal(
        elements.obs["text"], np.array([["t1", "t2"], ["t2", "t3"], ["t3", ""]])[keys]
    )
    assert_array_equal(lengths.obs["tokens"], (keys[:, None] + [1, 2]) * mask)
    assert_array_equal(lengths.obs["tokens"], elements.obs["tokens"].sum(-1))
    assert buffer.sample_sequences(0, 2).elements.obs["pixels"].shape == (0, 2, 3)


def test_loading_ends_open_episodes_if_no_observation_can_show_restart(tmp_path):
    environment = Environment(0, np.random.default_rng(0))
    buffer, restored = (make_buffer(9, next_of=None, frame_axes=None) for _ in range(2))
    buffer.add_many(stack_steps([environment.make_step(), environment.make_step()]))
    tfq.save(tmp_path / "state", buffer.state_dict())
    restored.load_state_dict(tfq.load(tmp_path / "state"))
    restored.add(environment.make_step())
    _, keys, _, mask = restored.sample_sequences(30, 3, min_size=1)
    assert_array_equal(mask.sum(1), np.array([2, 1, 1])[keys])


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda contents: contents["successors"].fill(1),
        lambda contents: contents["successors"].fill(99),
        lambda contents: contents["successors"][:2].fill(2),
        lambda contents: contents.update(successors=np.array([-1])),
        lambda contents: contents.update(frames=[contents["frames"][0][:-1]]),
        lambda contents: contents.update(frames=[contents["frames"][0][:, 1:]]),
        lambda contents: contents.update(frames=[]),
        lambda contents: contents["runs"][0][1][0].fill(-1),
    ],
)
def test_corrupt_state_is_rejected(corrupt):
    environment, buffer = Environment(0, np.random.default_rng(0)), make_buffer(4)
    buffer.add_many(stack_steps([environment.make_step() for _ in range(3)]))
    expected = buffer.state_dict()
    state = copy.deepcopy(expected)
    corrupt(state["contents"])
    with pytest.raises(InvalidArgumentError, match="corrupt"):
        buffer.load_state_dict(state)
    np.testing.assert_equal(buffer.state_dict(), expected)


def test_state_with_other_roles_is_rejected():
    with pytest.raises(InvalidArgumentError, match=r"on axis 0.*on axis None"):
        make_buffer(4).load_state_dict(make_buffer(4, frame_axes=None).state_dict())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"actor": "env"}, "actor names 'env', which is not in"),
        ({"actor": "reward"}, "must name an integer scalar"),
        ({"reward": "action"}, "must name a float32 or float64 scalar"),
        ({"terminated": "obs"}, r"scalar, got uint8\[4, 3, 5\]"),
        ({"terminated": "actor"}, "more than one role"),
        ({"next_of": {"obs": "obs"}}, "more than one role"),
        ({"next_of": {"action": "obs"}}, "dtypes and shapes of 'obs'"),
        ({"frame_axes": {"obs": 3}}, "axis 3, which is out of range"),
        ({"frame_axes": {"obs": 0, "next_obs": 1}}, "differs from that of 'obs'"),
        ({"pad_axes": [0]}, "fixed shape"),
    ],
)
def test_invalid_roles_are_rejected(options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        make_buffer(4, **options)


@pytest.mark.parametrize(
    ("options", "actor_count"),
    [({"next_of": {"obs": "next_obs"}}, 1), ({"frame_axes": {"obs": -1}}, 1), ({"actor": None}, 2)],
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_roles_that_contradict_most_steps_cause_one_warning(options, actor_count):
    rng, buffer = np.random.default_rng(0), make_buffer(50, **options)
    environments = [Environment(actor, rng) for actor in range(actor_count)]
    for index in range(20):
        buffer.add(environments[index % actor_count].make_step())
    with pytest.warns(RuntimeWarning, match="of 20 steps do not continue their episode"):
        buffer.sample(1)
    buffer.sample(1)


def test_invalid_sampling_calls_are_rejected():
    with pytest.raises(FailedPreconditionError, match=r"constructor: actor\.$"):
        make_buffer(4, actor=None, next_of=None, frame_axes=None).sample_sequences(1, 2)
    with pytest.raises(FailedPreconditionError, match="terminated, reward, next_of"):
        tfq.ReplayBuffer.like(0, 4).sample_n_step(1, 2, GAMMA)
    with pytest.raises(FailedPreconditionError, match=r"constructor: next_of\.$"):
        make_buffer(4, next_of=None).sample_n_step(1, 2, GAMMA)
    with pytest.raises(InvalidArgumentError, match=r"gamma must be in \[0, 1\]"):
        make_buffer(4).sample_n_step(1, 2, 1.5)
    with pytest.raises(InvalidArgumentError, match="length must be at least 1"):
        make_buffer(4).sample_sequences(1, 0)
    with pytest.raises(ResourceExhaustedError, match="exceed the limit"):
        make_buffer(4).sample_sequences(2**40, 2**40)


@pytest.mark.usefixtures("frequent_switches")
def test_frames_stay_intact_during_concurrent_eviction_and_loading():
    def make_step(actor, time):
        frames = np.repeat(np.arange(time, time + 4)[:, None] * 2 + actor, 10_000, 1)
        flags = {"terminated": False, "truncated": False}
        return {"obs": frames[:3], "next_obs": frames[1:], "reward": 1.0, "actor": actor, **flags}

    buffer = tfq.ReplayBuffer.like(
        make_step(0, 0), 6, **ROLES, next_of=NEXT_OF, frame_axes={"obs": 0}
    )

    def add_steps(actor):
        for time in range(200):
            buffer.add(make_step(actor, time))

    def sample_steps():
        for index in range(60):
            elements = buffer.sample_n_step(3, 3, 1, min_size=1).elements
            first = elements["obs"][:, :1, :1]
            assert (elements["obs"] == first + 2 * np.arange(3)[:, None]).all()
            step_counts = elements["reward"][:, None, None]
            assert (elements["next_obs"] == elements["obs"] + 2 * step_counts).all()
            if index % 10 == 0:
                buffer.load_state_dict(buffer.state_dict())

    run_concurrently(sample_steps, sample_steps, partial(add_steps, 0), partial(add_steps, 1))
