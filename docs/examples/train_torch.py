"""Train a convolutional network on handwritten digits with PyTorch, a Loader and a Session."""

import argparse

import numpy as np
import torch
from digit_images import augment, split_digits
from torch import nn

import tfqueues as tfq

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=12)
parser.add_argument("--device", default="cpu")
options = parser.parse_args()

torch.manual_seed(0)
model = nn.Sequential(
    nn.Unflatten(1, (1, 8)),
    nn.Conv2d(1, 32, 3),
    nn.ReLU(),
    nn.Conv2d(32, 32, 3),
    nn.ReLU(),
    nn.Flatten(),
    nn.Linear(32 * 4 * 4, 10),
).to(options.device)
optimizer = torch.optim.Adam(model.parameters(), 3e-3)


def train_step(images, labels):
    loss = nn.functional.cross_entropy(model(images), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


@torch.no_grad()
def count_correct(images, labels):
    return (model(images).argmax(1) == labels).sum()


training, validation = split_digits()
with (
    tfq.Loader(training, augment, 64, workers=2, shuffle=True, seed=0) as training_batches,
    tfq.Loader(validation, batch_size=128) as validation_batches,
    tfq.Session(train_step, options.device, "torch") as train,
    tfq.Session(count_correct, options.device, "torch") as validate,
):
    for epoch in range(options.epochs):
        loss = np.mean(list(train.stream(training_batches)))
        accuracy = sum(validate.stream(validation_batches)) / len(validation[1])
        print(f"epoch {epoch}: loss {loss:.3f}, validation accuracy {accuracy:.1%}")
