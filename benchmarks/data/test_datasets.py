"""Complete epochs over datasets, to NumPy batches, against tuned tf.data and Grain."""

import bisect
import multiprocessing
from functools import partial

import numpy as np
import pytest

from benchmarks.harness.map_functions import (
    discard_heavy_elements,
    make_heavy_element,
    make_light_element,
)
from tfqueues.data import Dataset

tf = pytest.importorskip("tensorflow")
grain = pytest.importorskip("grain")

AUTOTUNE = tf.data.AUTOTUNE
BATCH_SIZE = 64
WORKERS = 2
ROUNDS = 3
# Grain's threads only slow down work that holds the GIL.
NO_THREADS = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
parametrize_library = pytest.mark.parametrize("library", ["tfqueues", "tf.data", "Grain"])


def measure_epoch(measure_throughput, workload, name, batches, count, target=2):
    """Measure an epoch of `batches()`. The last component of each batch must be a vector."""

    def run_round():
        assert sum(len(batch[-1]) for batch in batches()) == count

    measure_throughput(workload, name, lambda: run_round, count, target, ROUNDS)


class RowSource:
    def __init__(self, values, labels):
        self.values, self.labels = values, labels

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.values[index], self.labels[index]


@parametrize_library
@pytest.mark.parametrize(
    ("shape", "count"), [((32,), 100_000), ((64, 64, 3), 4000)], ids=["small", "large"]
)
def test_slices_shuffle_batch(measure_throughput, library, shape, count):
    count //= 5 if library == "Grain" and count > 10_000 else 1
    arrays = np.ones((count, *shape), np.float32), np.arange(count)
    workload = f"slices, shuffle, batch of float32{list(shape)}"
    if library == "tfqueues":
        data = Dataset.from_tensor_slices(arrays).shuffle(10_000).batch(BATCH_SIZE)
        measure_epoch(measure_throughput, workload, library, data.as_numpy_iterator, count)
    elif library == "Grain":
        data = grain.MapDataset.source(RowSource(*arrays)).shuffle(seed=0).batch(BATCH_SIZE)
        measure_epoch(
            measure_throughput, workload, library, lambda: data.to_iter_dataset(NO_THREADS), count
        )
    else:
        data = tf.data.Dataset.from_tensor_slices(arrays).shuffle(10_000).batch(BATCH_SIZE)
        measure_epoch(
            measure_throughput, workload, library, data.prefetch(AUTOTUNE).as_numpy_iterator, count
        )


@pytest.mark.parametrize(
    ("shape", "count"), [((32,), 100_000), ((64, 64, 3), 4000)], ids=["small", "large"]
)
def test_tf_data_gathering_by_index(measure_throughput, shape, count):
    arrays = tf.ones((count, *shape)), tf.range(count)
    data = tf.data.Dataset.range(count).shuffle(10_000).batch(BATCH_SIZE)
    data = data.map(lambda i: tuple(tf.gather(a, i) for a in arrays), AUTOTUNE).prefetch(AUTOTUNE)
    workload = f"slices, shuffle, batch of float32{list(shape)}"
    measure_epoch(
        measure_throughput, workload, "tf.data, gathering by index", data.as_numpy_iterator, count
    )


MAPS = {"light": (make_light_element, 20_000), "heavy": (make_heavy_element, 8000)}


@pytest.mark.parametrize("name", MAPS)
def test_map_tfqueues(measure_throughput, name):
    fn, count = MAPS[name]
    data = (
        Dataset.range(count)
        .map(fn, workers=WORKERS, processes=fn is make_heavy_element)
        .batch(BATCH_SIZE)
    )
    measure_epoch(
        measure_throughput,
        f"parallel map, {name} Python",
        "tfqueues",
        data.as_numpy_iterator,
        count,
    )


@pytest.mark.filterwarnings("ignore:os.fork")
def test_map_with_no_pipeline(measure_throughput):
    """Measure the upper bound: processes that are already running and return no data."""
    count = MAPS["heavy"][1]
    with multiprocessing.get_context("spawn").Pool(WORKERS) as pool:
        run_round = partial(pool.map, discard_heavy_elements, [count // WORKERS] * WORKERS)
        name = f"{WORKERS} processes with no pipeline"
        measure_throughput(
            "parallel map, heavy Python", name, lambda: run_round, count, rounds=ROUNDS
        )


@pytest.mark.parametrize("name", MAPS)
def test_map_tf_data(measure_throughput, name):
    fn, count = MAPS[name][0], MAPS[name][1] // 8
    data = tf.data.Dataset.range(count).map(
        lambda index: tuple(tf.numpy_function(fn, [index], [tf.float32, tf.int64], False)), AUTOTUNE
    )
    data = data.batch(BATCH_SIZE).prefetch(AUTOTUNE)
    measure_epoch(
        measure_throughput, f"parallel map, {name} Python", "tf.data", data.as_numpy_iterator, count
    )


@pytest.mark.parametrize(("name", "processes"), [("light", 0), ("heavy", 0), ("heavy", WORKERS)])
def test_map_grain(measure_throughput, name, processes):
    fn, count = MAPS[name]
    data = grain.MapDataset.range(count).map(fn).batch(BATCH_SIZE).to_iter_dataset(NO_THREADS)
    if processes:
        pytest.importorskip("absl.flags").FLAGS.mark_as_parsed()
        data = data.mp_prefetch(grain.MultiprocessingOptions(processes, per_worker_buffer_size=8))
    label = f"Grain, {processes} processes" if processes else "Grain"
    measure_epoch(measure_throughput, f"parallel map, {name} Python", label, lambda: data, count)


@parametrize_library
def test_bucketing(measure_throughput, library):
    count, boundaries = 5000 if library == "tf.data" else 20_000, [32, 64, 128, 256]
    sizes = [BATCH_SIZE] * (len(boundaries) + 1)
    lengths = np.random.default_rng(0).integers(1, 512, count)
    tokens, labels = [np.ones(length, np.int32) for length in lengths], np.arange(count)
    if library == "tfqueues":
        data = Dataset.from_tensor_slices((tokens, labels))
        data = data.bucket_by_sequence_length(lambda ids, _: len(ids), boundaries, sizes)
        batches = data.as_numpy_iterator
    elif library == "tf.data":
        ragged = tf.RaggedTensor.from_row_lengths(np.concatenate(tokens), lengths)
        # The map makes rows dense, and the cache excludes that cost from the timed epochs.
        data = tf.data.Dataset.from_tensor_slices((ragged, labels)).map(lambda *row: row).cache()
        data = data.bucket_by_sequence_length(lambda ids, _: tf.size(ids), boundaries, sizes)
        batches = data.prefetch(AUTOTUNE).as_numpy_iterator
    else:
        source = grain.MapDataset.source(RowSource(tokens, labels))

        def batches():
            return bucket_elements(source.to_iter_dataset(NO_THREADS), boundaries)

    measure_epoch(measure_throughput, "bucketing of token sequences", library, batches, count)


def bucket_elements(elements, boundaries):
    """Yield padded batches by length bucket, as Grain's users must: Grain has no bucketing."""

    def pad_rows(rows):
        batch = np.zeros((len(rows), max(len(ids) for ids, _ in rows)), np.int32)
        for row, (ids, _) in zip(batch, rows, strict=True):
            row[: len(ids)] = ids
        return batch, np.array([label for _, label in rows])

    buckets = [[] for _ in range(len(boundaries) + 1)]
    for element in elements:
        rows = buckets[bisect.bisect_right(boundaries, len(element[0]))]
        rows.append(element)
        if len(rows) == BATCH_SIZE:
            yield pad_rows(rows)
            rows.clear()
    yield from map(pad_rows, filter(None, buckets))
