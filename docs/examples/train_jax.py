"""Train a small network on handwritten digits with JAX, from Loaders that fill the device."""

import argparse

import jax
import jax.numpy as jnp
from digit_images import augment, split_digits

import tfqueues as tfq

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=40)
parser.add_argument("--device", default="cpu")
options = parser.parse_args()


def compute_logits(weights, images):
    return jax.nn.relu(images.reshape(-1, 64) @ weights[0]) @ weights[1]


def compute_loss(weights, images, labels):
    log_probabilities = jax.nn.log_softmax(compute_logits(weights, images))
    return -jnp.take_along_axis(log_probabilities, labels[:, None], 1).mean()


@jax.jit
def train_step(weights, images, labels):
    loss, gradients = jax.value_and_grad(compute_loss)(weights, images, labels)
    return jax.tree.map(lambda weight, gradient: weight - 0.5 * gradient, weights, gradients), loss


@jax.jit
def count_correct(weights, images, labels):
    return (compute_logits(weights, images).argmax(1) == labels).sum()


keys = jax.random.split(jax.random.key(0))
weights = [jax.random.normal(keys[0], (64, 128)) / 8, jax.random.normal(keys[1], (128, 10)) / 11]
training, validation = split_digits()
placement = {"device": options.device, "engine": "jax"}
with (
    tfq.Loader(training, augment, 64, shuffle=True, seed=0, drop_last=True, **placement) as batches,
    tfq.Loader(validation, batch_size=150, **placement) as validation_batches,
    # The weights stay on the device from one run to the next.
    tfq.Session(train_step, options.device, keep_on_device=True) as train,
):
    for epoch in range(options.epochs):
        for images, labels in batches:
            weights, loss = train.run((weights, images, labels))
        correct = sum(count_correct(weights, *batch) for batch in validation_batches)
        accuracy = correct / len(validation[1])
        print(f"epoch {epoch}: loss {loss:.3f}, validation accuracy {accuracy:.1%}")
