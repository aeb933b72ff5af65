"""Write handwritten digits as PNGs to sharded TFRecord files, and train PyTorch from those."""

import argparse
import io
import tempfile

import numpy as np
import torch
from digit_images import split_digits
from PIL import Image
from torch import nn

import tfqueues as tfq
from tfqueues.records import FixedLenFeature

SHARD_COUNT = 4
FEATURES = {"png": FixedLenFeature([], "string"), "label": FixedLenFeature([], "int64")}


def encode_example(image, label):
    png = io.BytesIO()
    Image.fromarray(np.uint8(255 * image)).save(png, "PNG")
    return {"png": png.getvalue(), "label": label}


def decode_example(example):
    return np.float32(Image.open(io.BytesIO(example["png"]))) / 255, example["label"]


def write_shards(prefix, images_and_labels):
    digits = tfq.data.Dataset.from_tensor_slices(images_and_labels)
    for index in range(SHARD_COUNT):
        path = f"{prefix}-{index:05}-of-{SHARD_COUNT:05}.tfrecord"
        tfq.data.write_tfrecord(digits.shard(SHARD_COUNT, index).map(encode_example), path)


def read_shards(prefix):
    files = tfq.data.list_files(f"{prefix}-*.tfrecord", seed=0)
    records = tfq.data.TFRecordDataset(files, num_parallel_reads=2).shuffle(512, seed=0)
    examples = records.apply(tfq.data.parse_example_dataset(FEATURES))
    return examples.map(decode_example).batch(64).prefetch(2)


def train(directory, epochs):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)

    def train_step(images, labels):
        loss = nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    training, validation = read_shards(f"{directory}/train"), read_shards(f"{directory}/validation")
    with (
        tfq.Session(train_step, engine="torch") as step,
        tfq.Session(
            lambda images, labels: model(images).argmax(1) == labels, engine="torch"
        ) as validate,
    ):
        for epoch in range(epochs):
            loss = np.mean(list(step.stream(training)))
            accuracy = np.concatenate(list(validate.stream(validation))).mean()
            print(f"epoch {epoch}: loss {loss:.3f}, validation accuracy {accuracy:.1%}")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=10)
options = parser.parse_args()
with tempfile.TemporaryDirectory() as directory:
    for name, split in zip(["train", "validation"], split_digits(), strict=True):
        write_shards(f"{directory}/{name}", split)
    train(directory, options.epochs)
