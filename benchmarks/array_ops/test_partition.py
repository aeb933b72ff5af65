"""Partitioning and stitching of one million rows of 16 floats, with random partition IDs."""

from functools import partial

import numpy as np
import pytest

import tfqueues as tfq

ROWS = 1_000_000
parametrize_partition_count = pytest.mark.parametrize("count", [2, 10])


def make_operands(count):
    rng = np.random.default_rng(0)
    return rng.random((ROWS, 16), "f4"), rng.integers(0, count, ROWS, "i4")


def partition_with_numpy(data, ids, count):
    order = ids.astype("u1").argsort(kind="stable")  # A radix sort.
    return np.split(data.take(order, axis=0), np.bincount(ids, minlength=count).cumsum()[:-1])


def stitch_with_numpy(indices, data):
    merged = np.zeros((max(row_indices.max() for row_indices in indices) + 1, 16), "f4")
    for row_indices, rows in zip(indices, data, strict=True):
        merged.view("V64")[:, 0][row_indices] = rows.view("V64")[
            :, 0
        ]  # Copies each row as one item.
    return merged


@parametrize_partition_count
@pytest.mark.parametrize("implementation", ["tfqueues", "TensorFlow", "NumPy"])
def test_partition(measure_throughput, implementation, count):
    data, ids = make_operands(count)
    partition = tfq.dynamic_partition if implementation == "tfqueues" else partition_with_numpy
    if implementation == "TensorFlow":
        tf = pytest.importorskip("tensorflow")
        partition, data, ids = tf.dynamic_partition, tf.constant(data), tf.constant(ids)
    measure_throughput(
        f"partition in {count}",
        implementation,
        lambda: partial(partition, data, ids, count),
        ROWS,
        2,
    )


@parametrize_partition_count
@pytest.mark.parametrize(
    "implementation", ["tfqueues", "TensorFlow", "TensorFlow, parallel", "NumPy"]
)
def test_stitch(measure_throughput, implementation, count):
    data, ids = make_operands(count)
    indices = tfq.dynamic_partition(np.arange(ROWS, dtype="i4"), ids, count)
    parts = tfq.dynamic_partition(data, ids, count)
    stitch = tfq.dynamic_stitch if implementation == "tfqueues" else stitch_with_numpy
    if implementation.startswith("TensorFlow"):
        tf = pytest.importorskip("tensorflow")
        stitch = (
            tf.dynamic_stitch
            if implementation == "TensorFlow"
            else tf.raw_ops.ParallelDynamicStitch
        )
        indices, parts = list(map(tf.constant, indices)), list(map(tf.constant, parts))
    measure_throughput(
        f"stitch of {count}",
        implementation,
        lambda: partial(stitch, indices=indices, data=parts),
        ROWS,
        2,
    )
