"""Pipelines from a directory of JPEGs to batches of flipped random crops, on 2 workers.

Each is a context manager that yields a function, which iterates over the batches of one epoch. All
select crops as `RandomResizedCrop` does, and resize them with an antialiased bilinear filter.
"""

import math
import random
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image

WORKER_COUNT = 2
SIZE = 224
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def list_samples(directory):
    paths = sorted(Path(directory).glob("*/*.jpg"))
    return [(str(path), int(path.parent.name)) for path in paths]


def sample_box(height, width):
    """Return the top, left, height and width of a random crop."""
    for _ in range(10):
        area, ratio = height * width * random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
        rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if rows <= height and columns <= width:
            top, left = random.randint(0, height - rows), random.randint(0, width - columns)
            return top, left, rows, columns
    return 0, 0, height, width


@contextmanager
def open_tfqueues(directory, batch_size, cache_bytes=0, normalizes=False):
    from tfqueues.data import normalize_images, read_image_directory

    files = read_image_directory(directory)
    images = files.shuffle(len(files)).decode_images(
        SIZE, "random", flip=True, workers=WORKER_COUNT, cache_bytes=cache_bytes
    )
    batches = images.batch(batch_size)
    if normalizes:
        batches = batches.map(lambda batch: normalize_images(batch, MEAN, STD, channels_first=True))
    yield lambda: (batch["image"] for batch in batches)


class PillowDataset:
    """The Pillow and torch calls of torchvision's `ImageFolder` with a random crop and flip.

    The last transform is `PILToTensor`, or with `normalizes`, `ToTensor` and `Normalize`.
    """

    def __init__(self, directory, normalizes):
        self.samples, self.normalizes = list_samples(directory), normalizes

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        import torch

        path, label = self.samples[index]
        with open(path, "rb") as file:
            image = Image.open(file).convert("RGB")
        top, left, height, width = sample_box(image.height, image.width)
        crop = image.crop((left, top, left + width, top + height))
        crop = crop.resize((SIZE, SIZE), Image.Resampling.BILINEAR)
        if random.random() < 0.5:
            crop = crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        tensor = torch.from_numpy(np.array(crop)).permute(2, 0, 1)
        if self.normalizes:
            mean, std = (torch.tensor(values).view(3, 1, 1) for values in (MEAN, STD))
            tensor = tensor.contiguous().float().div(255).clone().sub_(mean).div_(std)
        return tensor, label


@contextmanager
def open_data_loader(directory, batch_size, normalizes=False):
    from torch.utils.data import DataLoader

    loader = DataLoader(
        PillowDataset(directory, normalizes),
        batch_size,
        shuffle=True,
        num_workers=WORKER_COUNT,
        persistent_workers=True,
    )
    yield lambda: (images for images, _ in loader)


@contextmanager
def open_tf_data(directory, batch_size, antialias=True):
    """Decode only the crop. The boxes are sampled before the timing, which favours tf.data."""
    import tensorflow as tf

    def load_image(path, box, label):
        crop = tf.io.decode_and_crop_jpeg(tf.io.read_file(path), box, channels=3)
        resized = tf.image.resize(crop, (SIZE, SIZE), antialias=antialias)
        return tf.image.random_flip_left_right(tf.cast(resized, tf.uint8)), label

    paths, labels = map(list, zip(*list_samples(directory), strict=True))
    with Image.open(paths[0]) as image:
        boxes = [sample_box(image.height, image.width) for _ in paths]
    dataset = (
        tf.data.Dataset.from_tensor_slices((paths, boxes, labels))
        .shuffle(len(paths))
        .map(load_image, num_parallel_calls=WORKER_COUNT)
        .batch(batch_size)
        .prefetch(2)
    )
    yield lambda: (images for images, _ in dataset)


def has_ffmpeg():
    """Return whether SPDL finds FFmpeg's shared libraries."""
    import spdl.io.utils

    try:
        return bool(spdl.io.utils.get_ffmpeg_versions())
    except RuntimeError:
        return False


@contextmanager
def open_spdl(directory, batch_size):
    """Decode, crop and resize with FFmpeg."""
    import spdl.io
    from spdl.pipeline import PipelineBuilder

    def load_image(sample):
        packets = spdl.io.demux_image(sample[0])
        top, left, height, width = sample_box(packets.height, packets.width)
        filters = (
            f"crop={width}:{height}:{left}:{top},scale={SIZE}:{SIZE}:flags=bilinear,"
            f"{'hflip,' if random.random() < 0.5 else ''}format=pix_fmts=rgb24"
        )
        return spdl.io.decode_packets(packets, filter_desc=filters)

    def load_batch(batch_samples):
        return spdl.io.to_numpy(spdl.io.convert_frames(list(map(load_image, batch_samples))))

    def iterate_batches():
        random.shuffle(samples)
        stages = PipelineBuilder().add_source(samples).aggregate(batch_size)
        pipeline = stages.pipe(load_batch, concurrency=WORKER_COUNT).add_sink(2)
        with (running := pipeline.build(num_threads=WORKER_COUNT)).auto_stop():
            yield from running

    samples = list_samples(directory)
    yield iterate_batches
