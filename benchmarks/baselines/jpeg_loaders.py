"""One JPEG workload for each loader. A loader yields a function that iterates over an epoch.

As a script, this module runs one loader with PyTorch imported, as in a training job, so that its
memory can be measured.
"""

import multiprocessing
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

BATCH_SIZE = 64
CROP_SIZE = 224


def load_image(path):
    rng = np.random.default_rng()
    with Image.open(path) as image:
        side = rng.uniform(0.5, 1) * min(image.size)
        left, top = rng.uniform(0, np.subtract(image.size, side))
        box = left, top, left + side, top + side
        crop = image.resize((CROP_SIZE, CROP_SIZE), Image.Resampling.BILINEAR, box)
    if rng.random() < 0.5:
        crop = crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return np.asarray(crop), len(path)


def load_images(paths):
    return None, [load_image(path)[1] for path in paths]


class JpegDataset:
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return load_image(self.paths[index])


@contextmanager
def open_tfqueues(paths, workers, processes):
    import tfqueues as tfq

    with tfq.Loader(
        JpegDataset(paths), batch_size=BATCH_SIZE, workers=workers, processes=processes
    ) as loader:
        yield loader.__iter__


@contextmanager
def open_process_pool(paths, workers):
    with multiprocessing.get_context("spawn").Pool(workers) as pool:
        yield lambda: pool.map(load_images, [paths[n::workers] for n in range(workers)])


@contextmanager
def open_data_loader(paths, workers):
    from torch.utils.data import DataLoader

    yield DataLoader(
        JpegDataset(paths), BATCH_SIZE, num_workers=workers, persistent_workers=True
    ).__iter__


@contextmanager
def open_spdl(paths, workers, by_batch=False):
    from spdl.pipeline import PipelineBuilder

    def stack_rows(rows):
        return [np.array(column) for column in zip(*rows, strict=True)]

    def iterate_batches():
        stages = PipelineBuilder().add_source(paths)
        if by_batch:
            stages.aggregate(BATCH_SIZE).pipe(
                lambda batch_paths: stack_rows(map(load_image, batch_paths)), concurrency=workers
            )
        else:
            stages.pipe(load_image, concurrency=workers).aggregate(BATCH_SIZE).pipe(stack_rows)
        pipeline = stages.add_sink(2).build(num_threads=workers + 1)
        with pipeline.auto_stop():
            yield from pipeline

    yield iterate_batches


@contextmanager
def open_grain(paths, workers, processes):
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    options = grain.ReadOptions(0, 0) if processes else grain.ReadOptions(workers, 2 * BATCH_SIZE)
    dataset = (
        grain.MapDataset.source(paths)
        .repeat()
        .map(load_image)
        .to_iter_dataset(options)
        .batch(BATCH_SIZE)
    )
    if processes:
        dataset = dataset.mp_prefetch(grain.MultiprocessingOptions(workers, 1))
    # The dataset is infinite, because each new iterator would restart Grain's processes.
    iterator = iter(dataset)
    yield lambda: (next(iterator) for _ in range(len(paths) // BATCH_SIZE))
    iterator.close()


LOADERS = {
    "tfqueues": partial(open_tfqueues, workers=2, processes=True),
    "2 processes with no queue": partial(open_process_pool, workers=2),
    "tfqueues on threads": partial(open_tfqueues, workers=2, processes=False),
    "DataLoader, 2 workers": partial(open_data_loader, workers=2),
    "DataLoader, 3 workers": partial(open_data_loader, workers=3),
    "SPDL, 2 threads": partial(open_spdl, workers=2),
    "SPDL, 2 threads, by batch": partial(open_spdl, workers=2, by_batch=True),
    "Grain, 4 threads": partial(open_grain, workers=4, processes=False),
    "Grain, 2 processes": partial(open_grain, workers=2, processes=True),
}


def list_paths(directory):
    return sorted(map(str, Path(directory).iterdir()))


if __name__ == "__main__":
    import torch  # noqa: F401

    with LOADERS[sys.argv[1]](list_paths(sys.argv[2])) as iterate_batches:
        for _ in range(2):
            for _ in iterate_batches():
                pass
