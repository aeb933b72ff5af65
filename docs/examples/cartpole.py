"""An actor-learner loop on CartPole, in processes or, with --ray, on a Ray cluster.

Actors step environments, and ask one shared policy for their actions, which it computes in
batches. The learner takes their trajectories from a queue, and publishes new weights.
"""

import argparse
import itertools
from contextlib import ExitStack
from functools import partial

import gymnasium as gym
import numpy as np

import tfqueues as tfq

ACTOR_COUNT, ENVIRONMENT_COUNT, STEP_COUNT = 2, 32, 48
DISCOUNT = 0.95
# Scales the positions and velocities of the cart and the pole to similar magnitudes.
SCALE = np.array([1, 1, 10, 1], np.float32)


def compute_right_probability(weights, observations):
    return 1 / (1 + np.exp(-(observations * SCALE) @ weights))


def run_policy(latest, observations):
    return compute_right_probability(latest.get()[1], observations)


class Actor:
    """Each worker gets its own copy, and so its own environments."""

    def __init__(self, policy):
        self.policy, self.environments = policy, None

    def __call__(self, seed):
        rng = np.random.default_rng(seed)
        if self.environments is None:
            self.environments = gym.make_vec("CartPole-v1", ENVIRONMENT_COUNT)
            self.observations, _ = self.environments.reset(seed=seed)
        steps = []
        for _ in range(STEP_COUNT):
            probabilities = self.policy.call(self.observations)
            actions = (rng.random(ENVIRONMENT_COUNT) < probabilities).astype(np.int64)
            next_observations, _, terminated, _, _ = self.environments.step(actions)
            steps.append((self.observations, actions, probabilities, terminated))
            self.observations = next_observations
        return tuple(map(np.array, zip(*steps, strict=True)))


def update_weights(weights, observations, actions, probabilities, terminated):
    """Take a policy-gradient step. Array axes are trajectory, step and environment."""
    cost = terminated.astype(float)
    for step in reversed(range(STEP_COUNT - 1)):
        cost[:, step] = np.maximum(cost[:, step], DISCOUNT * cost[:, step + 1])
    advantage = cost.mean(axis=(0, 2), keepdims=True) - cost
    current = compute_right_probability(weights, observations)
    # Importance weights correct for the older policy that the actors used.
    ratio = np.where(actions, current / probabilities, (1 - current) / (1 - probabilities + 1e-9))
    ratio = np.minimum(ratio, 1)
    gradient = np.tensordot(ratio * advantage * (actions - current), observations * SCALE, 3)
    return weights + 0.5 * gradient / (np.linalg.norm(gradient) + 1e-9)


def evaluate_policy(weights):
    environment, step_count = gym.make("CartPole-v1"), 0
    for episode in range(10):
        observations, done = environment.reset(seed=episode)[0], False
        while not done:
            action = int(compute_right_probability(weights, observations) > 0.5)
            observations, _, terminated, truncated, _ = environment.step(action)
            step_count, done = step_count + 1, terminated or truncated
    return step_count / 10


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ray", action="store_true")
    with ExitStack() as stack:
        if parser.parse_args().ray:
            import ray

            ray.init()
            processes, latest = tfq.remote.RayWorkers(), tfq.remote.on_ray(tfq.Latest)
            policy = tfq.remote.on_ray(tfq.async_.Batcher, partial(run_policy, latest), ACTOR_COUNT)
        else:
            processes, latest = True, tfq.Latest()
            batcher = tfq.async_.Batcher(partial(run_policy, latest), ACTOR_COUNT)
            policy = tfq.share(stack.enter_context(batcher))
        latest.publish(weights := np.zeros(4))
        print(f"mean steps before training: {evaluate_policy(weights)}")

        shape = STEP_COUNT, ENVIRONMENT_COUNT
        dtypes, shapes = ["float32", "int64", "float64", "bool"], [(*shape, 4), *[shape] * 3]
        trajectories = tfq.FIFOQueue(ACTOR_COUNT, dtypes, shapes)
        seeds, actor = itertools.count(), Actor(policy)
        with tfq.feed(trajectories, seeds, actor, ACTOR_COUNT, ordered=False, processes=processes):
            for batch in itertools.islice(trajectories.batches(ACTOR_COUNT), 20):
                latest.publish(weights := update_weights(weights, *batch))
        print(f"mean steps after training: {evaluate_policy(weights)}")


if __name__ == "__main__":
    main()
