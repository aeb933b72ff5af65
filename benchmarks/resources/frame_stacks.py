"""Replay buffers of frame stacks, with one interface for tfqueues and cpprb."""

import functools
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest

import tfqueues as tfq

# For each kind of frame stack: the shape and dtype of a frame, the frames in a stack, and capacity.
STACK_CASES = {
    "Atari": ((84, 84), np.uint8, 4, 20_000),
    "2 frames of uint8[84, 84]": ((84, 84), np.uint8, 2, 10_000),
    "5 frames of uint8[84, 84]": ((84, 84), np.uint8, 5, 10_000),
    "8 frames of uint8[84, 84]": ((84, 84), np.uint8, 8, 10_000),
    "3 frames of uint8[3, 64, 64]": ((3, 64, 64), np.uint8, 3, 6000),
    "5 frames of float32[24]": ((24,), np.float32, 5, 100_000),
}
EPISODE_LENGTH = 500


@functools.lru_cache(maxsize=4)
def make_episode(case, axis, length=EPISODE_LENGTH):
    """Return the transitions of one episode as a batch, with the frames stacked on `axis`."""
    shape, dtype, stack_size, _ = STACK_CASES[case]
    frames = np.random.default_rng(0).integers(0, 256, (length + 1, *shape), np.uint8).astype(dtype)
    indices = np.maximum(np.arange(length + 1)[:, None] + np.arange(1 - stack_size, 1), 0)
    stacks = np.ascontiguousarray(np.moveaxis(frames[indices], 1, -1 if axis else 1))
    return {
        "obs": stacks[:-1],
        "act": np.ones(length, np.int64),
        "rew": np.ones(length, np.float32),
        "next_obs": stacks[1:],
        "done": np.arange(length) == length - 1,
    }


@functools.lru_cache(maxsize=4)
def make_steps(case, axis, length):
    episode = make_episode(case, axis, length)
    return [{name: rows[index] for name, rows in episode.items()} for index in range(length)]


def make_tfqueues_stack_buffer(case, capacity, prioritized=False, axis=0, length=EPISODE_LENGTH):
    episode, steps = make_episode(case, axis, length), make_steps(case, axis, length)
    buffer = tfq.ReplayBuffer.like(
        steps[0],
        capacity,
        prioritized=prioritized,
        terminated="done",
        reward="rew",
        next_of={"next_obs": "obs"},
        frame_axes={"obs": axis},
    )
    return SimpleNamespace(
        add=lambda: deque(map(buffer.add, steps), maxlen=0),
        add_many=lambda: buffer.add_many(episode),
        sample=buffer.sample,
        sample_n_step=lambda count: buffer.sample_n_step(count, 3, 0.99),
    )


def make_cpprb_stack_buffer(case, capacity, prioritized=False, n_step=False, length=EPISODE_LENGTH):
    """cpprb stacks on the last axis. With `n_step`, it is set up to store both stacks in full."""
    cpprb = pytest.importorskip("cpprb")
    episode, steps = make_episode(case, -1, length), make_steps(case, -1, length)
    fields = {name: {"shape": x.shape or 1, "dtype": x.dtype} for name, x in steps[0].items()}
    if n_step:
        options = {"Nstep": {"size": 3, "gamma": 0.99, "rew": "rew", "next": "next_obs"}}
    else:
        options = {"next_of": "obs", "stack_compress": "obs"}
        del fields["next_obs"]
    buffer = (cpprb.PrioritizedReplayBuffer if prioritized else cpprb.ReplayBuffer)(
        capacity, fields, **options
    )

    def add_steps(batches):
        for batch in batches:
            buffer.add(**batch)
        buffer.on_episode_end()

    return SimpleNamespace(
        add=lambda: add_steps(steps),
        add_many=lambda: add_steps([episode]),
        sample=buffer.sample,
        sample_n_step=buffer.sample,
    )


STACK_IMPLEMENTATIONS = {"tfqueues": make_tfqueues_stack_buffer, "cpprb": make_cpprb_stack_buffer}
