"""TFRecord files in the page cache, to NumPy batches. `tfrecord` verifies no checksums."""

import importlib.util
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import tfqueues as tfq
from benchmarks.baselines.tfrecord_package import count_in_batches

SHARDS = 4
# The total record count and the batch size.
SIZES = {"small": (120_000, 256), "gzip": (40_000, 256), "100 KB": (1_600, 32)}
WORKLOADS = {
    "TFRecord read, small": ("small", False),
    "TFRecord read + parse, small": ("small", True),
    "TFRecord read + parse, small, gzip": ("gzip", True),
    "TFRecord read, 100 KB": ("100 KB", False),
    "TFRecord read + parse, 100 KB": ("100 KB", True),
}
TARGETS = {"small": (2, 10), "gzip": (None, None), "100 KB": (1, None)}
parametrize_workload = pytest.mark.parametrize("workload", WORKLOADS)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    rng, directory, paths = np.random.default_rng(0), tmp_path_factory.mktemp("records"), {}
    for size, (count, _) in SIZES.items():
        paths[size] = [str(directory / f"{size}-{shard}") for shard in range(SHARDS)]
        max_length = 110_000 if size == "100 KB" else 20
        for path in paths[size]:
            lengths = rng.integers(max_length * 9 // 11, max_length, count // SHARDS).tolist()
            rows = zip(rng.random((len(lengths), 8), np.float32), lengths, strict=True)
            examples = ({"x": x, "label": n % 10, "data": rng.bytes(n)} for x, n in rows)
            tfq.data.write_tfrecord(examples, path, get_compression(size))
    yield paths
    for path in directory.iterdir():
        path.unlink()


def get_compression(size):
    return "GZIP" if size == "gzip" else None


def make_features(library):
    shapes = {"x": ([8], "float32"), "label": ([], "int64"), "data": ([], "string")}
    return {name: library.FixedLenFeature(*spec) for name, spec in shapes.items()}


def measure_epoch(measure_throughput, workload, name, batches, count, target=None, rounds=5):
    parses = WORKLOADS[workload][1]

    def run_round():
        assert sum(len(batch["label"] if parses else batch) for batch in batches()) == count

    measure_throughput(workload, name, lambda: run_round, count, target, rounds)


@parametrize_workload
def test_tfqueues(measure_throughput, files, workload):
    size, parses = WORKLOADS[workload]
    count, batch = SIZES[size]
    dataset = tfq.data.TFRecordDataset(files[size], get_compression(size)).batch(batch)
    if parses:
        dataset = dataset.apply(tfq.data.parse_example_dataset(make_features(tfq.records)))
    measure_epoch(measure_throughput, workload, "tfqueues", lambda: dataset, count, rounds=9)


@parametrize_workload
@pytest.mark.parametrize("tuning", ["in sequence", "prefetched", "interleaved batches"])
def test_tf_data(measure_throughput, files, workload, tuning):
    tf = pytest.importorskip("tensorflow")
    size, parses = WORKLOADS[workload]
    count, batch = SIZES[size]

    def batches(paths):
        dataset = tf.data.TFRecordDataset(paths, get_compression(size), 1 << 18).batch(batch)
        if not parses:
            return dataset
        calls = tf.data.AUTOTUNE if tuning == "prefetched" else None
        return dataset.map(
            lambda records: tf.io.parse_example(records, make_features(tf.io)), calls
        )

    if tuning == "interleaved batches":
        paths = tf.data.Dataset.from_tensor_slices(files[size])
        dataset = paths.interleave(batches, 2, num_parallel_calls=2, deterministic=False)
    else:
        dataset = batches(files[size])
    if tuning != "in sequence":
        dataset = dataset.prefetch(tf.data.AUTOTUNE)
    measure_epoch(
        measure_throughput,
        workload,
        f"tf.data, {tuning}",
        dataset.as_numpy_iterator,
        count,
        TARGETS[size][0],
        3,
    )


@pytest.fixture(scope="module")
def process():
    if not importlib.util.find_spec("tfrecord"):
        pytest.skip("tfrecord is not installed")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


@parametrize_workload
def test_tfrecord_package(measure_throughput, files, process, workload):
    size, parses = WORKLOADS[workload]
    count, batch = SIZES[size]
    arguments = files[size][0], "gzip" if size == "gzip" else None, batch, parses

    def run_round():
        assert process.submit(count_in_batches, *arguments).result() == count // SHARDS

    measure_throughput(
        workload, "tfrecord", lambda: run_round, count // SHARDS, TARGETS[size][1], 3
    )
