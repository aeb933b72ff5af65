"""GRPO on a tiny transformer, in processes or, with --ray, on a Ray cluster.

A rollout worker samples a group of responses to each prompt, two reward workers score them, and
this process trains on complete groups. The model learns to repeat its prompt. One reward worker is
killed halfway through, and the rows that it held go to the other.
"""

import argparse
import multiprocessing
import os
import signal
from contextlib import suppress

import numpy as np

import tfqueues as tfq
from tfqueues.errors import CancelledError, OutOfRangeError

STEP_COUNT, PROMPT_COUNT, GROUP_SIZE = 60, 4, 16
BATCH_SIZE = PROMPT_COUNT * GROUP_SIZE
END_TOKEN, VOCABULARY_SIZE, MAX_LENGTH = 0, 8, 6
CLIP_RANGE = 0.2
DECLARATION = {
    "capacity": 4 * BATCH_SIZE,
    "columns": {
        "prompt": ("int64", (1,)),
        "response": ("int64", (None,)),
        "log_probs": ("float32", (None,)),
        "reward": ("float32", ()),
    },
    "tasks": {
        "score": ["prompt", "response"],
        "train": ["prompt", "response", "log_probs", "reward"],
    },
    "group_size": {"train": GROUP_SIZE},
    "max_staleness": 1,
    "samples_per_version": BATCH_SIZE,
}


def make_model():
    import torch  # The reward workers need neither of these.
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.set_num_threads(1)
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY_SIZE,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        eos_token_id=END_TOKEN,
        pad_token_id=END_TOKEN,
    )
    return LlamaForCausalLM(config)


def compute_log_probs(model, prompts, responses):
    import torch

    logits = model(torch.cat([prompts, responses[:, :-1]], 1)).logits[:, prompts.shape[1] - 1 :]
    return logits.log_softmax(-1).gather(2, responses[..., None])[..., 0]


def run_rollout_worker(store, weights):
    import torch

    model = make_model().requires_grad_(False)
    prompts = torch.arange(1, PROMPT_COUNT + 1).repeat_interleave(GROUP_SIZE)[:, None]
    with suppress(CancelledError):  # The store is closed.
        while True:
            with store.admit_samples(BATCH_SIZE):
                version, state = weights.get(engine="torch")
                model.load_state_dict(state)
                responses = model.generate(
                    prompts,
                    attention_mask=torch.ones_like(prompts),
                    do_sample=True,
                    max_new_tokens=MAX_LENGTH,
                )[:, 1:]
                lengths = ((responses != END_TOKEN).sum(1) + 1).clamp(max=responses.shape[1])
                log_probs = compute_log_probs(model, prompts, responses)
                columns = {
                    "prompt": prompts,
                    "response": tfq.PaddedRows(responses, lengths),
                    "log_probs": tfq.PaddedRows(log_probs, lengths),
                }
                store.put_samples(columns, group=prompts[:, 0], version=version)


def run_reward_worker(store, fatal_version):
    with suppress(OutOfRangeError):
        while True:
            with store.take_samples("score", max_size=GROUP_SIZE) as batch:
                if batch.versions.max() >= fatal_version:
                    os.kill(os.getpid(), signal.SIGKILL)
                rows = zip(batch["prompt"], batch["response"], strict=True)
                rewards = [np.sum(response == prompt) / MAX_LENGTH for prompt, response in rows]
                store.update_samples(batch.keys, {"reward": rewards})


def compute_loss(model, batch):
    import torch

    rewards = batch["reward"].view(-1, GROUP_SIZE)
    advantages = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-4)
    advantages = advantages.view(-1, 1)
    responses, lengths = batch.get_padded("response", END_TOKEN)
    log_probs = compute_log_probs(model, batch["prompt"], responses)
    ratios = torch.exp(log_probs - batch.get_padded("log_probs").values)
    clipped_ratios = ratios.clamp(1 - CLIP_RANGE, 1 + CLIP_RANGE)
    objectives = torch.minimum(ratios * advantages, clipped_ratios * advantages)
    return -objectives[torch.arange(responses.shape[1]) < lengths[:, None]].mean()


def train_model(store, weights):
    import torch

    model, mean_rewards = make_model(), []
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    store.set_version(weights.publish(model.state_dict()))
    for _ in range(STEP_COUNT):
        with store.take_samples(
            "train", BATCH_SIZE, min_size=BATCH_SIZE, engine="torch", timeout=300
        ) as batch:
            optimizer.zero_grad()
            compute_loss(model, batch).backward()
            optimizer.step()
        store.set_version(weights.publish(model.state_dict()))
        mean_rewards.append(batch["reward"].mean().item())
    return mean_rewards


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ray", action="store_true")
    if parser.parse_args().ray:
        import ray

        ray.init()
        store = tfq.remote.on_ray(tfq.SampleStore, **DECLARATION, shards=2)
        weights = tfq.remote.on_ray(tfq.Latest)

        def start_worker(function, *args):
            ray.remote(function).options(num_cpus=0, max_retries=0).remote(*args)
    else:
        store, weights = tfq.share(tfq.SampleStore(**DECLARATION)), tfq.share(tfq.Latest())

        def start_worker(function, *args):
            context = multiprocessing.get_context("spawn")
            context.Process(target=function, args=args, daemon=True).start()

    with store:
        start_worker(run_reward_worker, store, STEP_COUNT // 2)
        start_worker(run_reward_worker, store, np.inf)
        start_worker(run_rollout_worker, store, weights)
        rewards = train_model(store, weights)
    statistics = store.statistics()
    print(f"mean reward: {np.mean(rewards[:5]):.2f} at first, {np.mean(rewards[-5:]):.2f} at last")
    print(f"rows: {statistics.returned} returned by the killed worker, {statistics.stale} stale")


if __name__ == "__main__":
    main()
