"""Train a PyTorch classifier on a directory of images, with random crops and a cache.

The directory contains `train` and `validation`, each with one subdirectory for each class. Without
a directory, the script writes handwritten digits as JPEG files, and trains on those.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from digit_images import split_digits
from PIL import Image
from torch import nn

import tfqueues as tfq
from tfqueues.data import normalize_images, read_image_directory


def write_digits(directory):
    for name, (images, labels) in zip(["train", "validation"], split_digits(), strict=True):
        for index, (image, label) in enumerate(zip(images, labels, strict=True)):
            path = Path(directory, name, str(label), f"{index}.jpg")
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.uint8(255 * image)).resize((32, 32)).save(path)


def make_model(class_count):
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(4),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, class_count),
    )


def train(directory, size, epochs, device):
    training_files = read_image_directory(f"{directory}/train")
    training = (
        training_files.shuffle(len(training_files), seed=0)
        .decode_images(size, "random", scale=(0.7, 1), seed=0, cache_bytes=2e9)
        .batch(64)
    )
    validation_files = read_image_directory(
        f"{directory}/validation", classes=training_files.classes
    )
    validation = validation_files.decode_images(size).batch(128)

    torch.manual_seed(0)
    model = make_model(len(training_files.classes)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)

    def predict(batch):
        return model(normalize_images(batch["image"], mean=0.5, std=0.25))

    for epoch in range(epochs):
        for batch in tfq.prefetch_to_device(training, device, "torch"):
            loss = nn.functional.cross_entropy(predict(batch), batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        with torch.no_grad():
            correct_count = sum(
                (predict(batch).argmax(1) == batch["label"]).sum()
                for batch in tfq.prefetch_to_device(validation, device, "torch")
            )
        print(f"epoch {epoch}: validation accuracy {correct_count / len(validation_files):.1%}")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("directory", nargs="?", help="a path or an fsspec URL")
parser.add_argument("--size", type=int, default=16)
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--device", default="cpu")
options = parser.parse_args()
with tempfile.TemporaryDirectory() as digits_directory:
    if options.directory is None:
        write_digits(digits_directory)
    train(options.directory or digits_directory, options.size, options.epochs, options.device)
