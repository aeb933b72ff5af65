"""Train a small NumPy classifier on scikit-learn's handwritten digits, fed by producer threads."""

import argparse
import itertools
import time

import numpy as np
from digit_images import split_digits
from tqdm import tqdm

import tfqueues as tfq

BATCH_SIZE = 64


class Classifier:
    """One hidden layer, trained by gradient descent on the cross-entropy."""

    def __init__(self, rng, hidden=128):
        self.hidden_weights = rng.normal(0, 64**-0.5, (64, hidden)).astype(np.float32)
        self.output_weights = rng.normal(0, hidden**-0.5, (hidden, 10)).astype(np.float32)
        self.bias = np.zeros(hidden, np.float32)

    def forward(self, images):
        hidden = np.maximum(images.reshape(-1, 64) @ self.hidden_weights + self.bias, 0)
        return hidden, hidden @ self.output_weights

    def step(self, images, labels, learning_rate):
        hidden, logits = self.forward(images)
        error = np.exp(logits - logits.max(1, keepdims=True))
        error /= error.sum(1, keepdims=True)
        error[np.arange(len(labels)), labels] -= 1
        error *= learning_rate / len(labels)
        hidden_error = (error @ self.output_weights.T) * (hidden > 0)
        self.output_weights -= hidden.T @ error
        self.hidden_weights -= images.reshape(-1, 64).T @ hidden_error
        self.bias -= hidden_error.sum(0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()

    (images, labels), (validation_images, validation_labels) = split_digits()
    padded_images = np.pad(images, [(0, 0), (1, 1), (1, 1)])

    def augment(sample):
        """Shift the image by up to a pixel, and change its contrast."""
        index, (top, left), contrast = sample
        return contrast * padded_images[index, top : top + 8, left : left + 8], labels[index]

    def make_epoch_samples(epoch):
        rng = np.random.default_rng(epoch)
        shifts = rng.choice(3, (len(images), 2), p=[0.1, 0.8, 0.1]).tolist()
        return zip(itertools.count(), shifts, rng.uniform(0.7, 1.3, len(images)).tolist())

    samples = itertools.chain.from_iterable(map(make_epoch_samples, range(options.epochs)))
    image_count = options.epochs * len(images)
    model = Classifier(np.random.default_rng(0))
    queue = tfq.RandomShuffleQueue.like(
        (images[0], labels[0]), capacity=2048, min_after_dequeue=1024, seed=0, deterministic=True
    )

    start_time = time.perf_counter()
    with (
        tfq.feed(queue, samples, augment, options.workers),
        tqdm(total=image_count, unit=" images") as progress,
    ):
        for step, (batch_images, batch_labels) in enumerate(queue.batches(BATCH_SIZE)):
            learning_rate = 0.5 * (1 - step * BATCH_SIZE / image_count)
            model.step(batch_images, batch_labels, learning_rate)
            progress.update(len(batch_labels))
    seconds = time.perf_counter() - start_time

    accuracy = np.mean(model.forward(validation_images)[1].argmax(1) == validation_labels)
    print(f"held-out accuracy: {accuracy:.1%} of {len(validation_labels)} digits")
    print(f"throughput: {image_count / seconds:,.0f} images/s")


if __name__ == "__main__":
    main()
