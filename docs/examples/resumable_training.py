"""Train a digit classifier that can be killed at any time. Run it again to resume."""

import argparse
from pathlib import Path

import numpy as np
from digit_images import augment, split_digits

import tfqueues as tfq

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("checkpoint", type=Path)
parser.add_argument("--workers", type=int, default=2)
options = parser.parse_args()

(images, labels), (held_out_images, held_out_labels) = split_digits()
weights = np.zeros((64, 10), np.float32)


def load_example(sample_index):
    index = sample_index % len(images)
    image, label = augment((images[index], labels[index]), np.random.default_rng(sample_index))
    return image.ravel(), label


def train_step(inputs, targets):
    scores = np.exp(inputs @ weights)
    errors = scores / scores.sum(1, keepdims=True) - np.eye(10, dtype=np.float32)[targets]
    weights[:] -= 0.3 * inputs.T @ errors / len(inputs)


saved = {"step": 0, "weights": weights, "stream": None}
if options.checkpoint.exists():
    saved = tfq.load(options.checkpoint)
    print(f"resumed at step {saved['step']}")
weights[:] = saved["weights"]

queue = tfq.RandomShuffleQueue.like(load_example(0), 1024, 512, seed=0, deterministic=True)
with (
    tfq.feed(queue, range(30 * len(images)), load_example, options.workers),
    tfq.Session(train_step) as session,
):
    stream = session.stream(queue.batches(32), state=saved["stream"])
    for step, _ in enumerate(stream, saved["step"] + 1):
        if step % 50 == 0:
            state = {"step": step, "weights": weights, "stream": stream.state_dict()}
            tfq.save(options.checkpoint, state)
            print(f"saved step {step}", flush=True)

predictions = (held_out_images.reshape(-1, 64) @ weights).argmax(1)
print(f"held-out accuracy {np.mean(predictions == held_out_labels):.1%}")
