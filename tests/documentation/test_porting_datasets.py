"""Each dataset row of docs/porting.md yields the same elements as its TensorFlow op."""

import contextlib
import sqlite3
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support.porting_graphs import call_raw_op, tf, v1
from support.porting_page import (
    ROWS_BY_NAME,
    CheckRegistry,
    list_section_names,
    run_row_code,
)
from support.tensorflow_results import assert_same_values
from threadpoolctl import threadpool_info

import tfqueues as tfq
from tfqueues.data import Dataset

experimental = tf.data.experimental
compared, uncompared = CheckRegistry(), CheckRegistry()
NUMBERS = np.int64([3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5])
DATASET = Dataset.from_tensor_slices(NUMBERS)


def make_tf_dataset():
    return tf.data.Dataset.from_tensor_slices(NUMBERS)


def apply_raw_op(name, dataset, spec=None, /, **arguments):
    """Apply the raw op `name` to `dataset`. `spec` is the output's, if the op changes it."""
    spec = spec or dataset.element_spec
    handle = call_raw_op(
        name,
        input_dataset=experimental.to_variant(dataset),
        output_types=[spec.dtype],
        output_shapes=[spec.shape],
        **arguments,
    )
    return experimental.from_variant(handle, spec)


def assert_same_elements(actual, expected):
    expected = list(expected.as_numpy_iterator())
    assert expected
    assert_same_values(list(actual), expected)


def register_raw_op_check(name, spec=None, /, **arguments):
    @compared.register_for(name)
    def check(run_cell):
        expected = apply_raw_op(name, make_tf_dataset(), spec, **arguments)
        assert_same_elements(run_cell(dataset=DATASET, **arguments), expected)


def register_method_check(name, transform, /, **arguments):
    @compared.register_for(name)
    def check(run_cell):
        assert_same_elements(
            run_cell(dataset=DATASET, **arguments), transform(make_tf_dataset(), **arguments)
        )


register_raw_op_check("auto_shard_dataset", num_workers=3, index=1)
register_raw_op_check("unique_dataset")
register_raw_op_check(
    "sliding_window_dataset",
    tf.TensorSpec([3], tf.int64),
    window_size=3,
    window_shift=4,
    window_stride=2,
)
register_method_check("map_dataset", lambda data, f: data.map(f), f=lambda x: (x, x * x))
register_method_check("take_while_dataset", tf.data.Dataset.take_while, predicate=lambda x: x < 9)
register_method_check(
    "scan_dataset",
    lambda data, initial_state, f: data.scan(initial_state, f),
    initial_state=np.int64(2),
    f=lambda state, x: (state + x, state * x),
)
register_method_check(
    "map_and_batch_dataset",
    lambda data, f, **settings: data.apply(experimental.map_and_batch(f, **settings)),
    f=lambda x: -x,
    batch_size=4,
    drop_remainder=True,
    num_parallel_calls=2,
)
register_method_check(
    "group_by_window_dataset",
    tf.data.Dataset.group_by_window,
    key_func=lambda x: x % 3,
    reduce_func=lambda _, window: window.batch(9),
    window_size_func=lambda key: key + 1,
)
register_method_check(
    "group_by_reducer_dataset",
    lambda data, key_func, **functions: data.apply(
        experimental.group_by_reducer(key_func, experimental.Reducer(**functions))
    ),
    key_func=lambda x: x % 3,
    init_func=lambda key: key,
    reduce_func=lambda state, x: 2 * state + x,
    finalize_func=lambda state: -state,
)


@compared.register_for("assert_next_dataset")
def check_assert_next_dataset(run_cell):
    actual = run_cell(dataset=DATASET, transformations=["take"])
    expected = apply_raw_op(
        "assert_next_dataset", make_tf_dataset(), transformations=["FiniteTake"]
    )
    assert_same_elements(actual.take(3), expected.take(3))
    with pytest.raises(tf.errors.InvalidArgumentError):
        list(expected.skip(3))
    with pytest.raises(tfq.errors.InvalidArgumentError):
        list(actual.skip(3))


@compared.register_for("choose_fastest_branch_dataset")
def check_choose_fastest_branch_dataset(run_cell):
    def branch(handle):
        dataset = experimental.from_variant(handle, tf.TensorSpec([], tf.int64))
        return experimental.to_variant(dataset.batch(2))

    traced = tf.function(branch).get_concrete_function(tf.TensorSpec([], tf.variant))
    settings = {"ratio_numerator": 2, "ratio_denominator": 1, "num_elements_per_branch": 2}
    expected = apply_raw_op(
        "choose_fastest_branch_dataset",
        make_tf_dataset(),
        tf.TensorSpec([None], tf.int64),
        branches=[traced] * 2,
        other_arguments=[],
        other_arguments_lengths=[0, 0],
        **settings,
    )
    actual = run_cell(dataset=DATASET, branches=[lambda data: data.batch(2)] * 2, **settings)
    assert_same_elements(actual, expected)


@compared.register_for("choose_fastest_dataset")
def check_choose_fastest_dataset(run_cell):
    handles = [experimental.to_variant(make_tf_dataset()) for _ in range(2)]
    expected = apply_raw_op(
        "choose_fastest_dataset", make_tf_dataset(), input_datasets=handles, num_experiments=3
    )
    assert_same_elements(run_cell(input_datasets=[DATASET] * 2, num_experiments=3), expected)


@compared.register_for("csv_dataset")
def check_csv_dataset(run_cell):
    pytest.importorskip("pyarrow")
    Path("rows.csv").write_text('n,word,x\n1,"a,b",0.5\n2,c,\n')
    arguments = {"filenames": "rows.csv", "record_defaults": [0, "", -1.0], "header": True}
    assert_same_elements(run_cell(**arguments), experimental.CsvDataset(**arguments))


@compared.register_for("dataset_cardinality")
def check_dataset_cardinality(run_cell):
    for change in lambda d: d.batch(2), lambda d: d.repeat(), lambda d: d.unique():
        assert_same_values(
            run_cell(dataset=change(DATASET)), change(make_tf_dataset()).cardinality()
        )


def serialize_graph(dataset):
    handle = experimental.to_variant(dataset)
    return call_raw_op("dataset_to_graph_v2", input_dataset=handle, external_state_policy=2)


@compared.register_for("dataset_from_graph")
def check_dataset_from_graph(run_cell):
    expected = apply_raw_op(
        "dataset_from_graph",
        make_tf_dataset(),
        graph_def=serialize_graph(make_tf_dataset().skip(2)),
    )
    assert_same_elements(run_cell(serialized=DATASET.skip(2).serialize()), expected)


@compared.register_for("non_serializable_dataset")
def check_non_serializable_dataset(run_cell):
    actual, expected = (
        run_cell(dataset=DATASET),
        apply_raw_op("non_serializable_dataset", make_tf_dataset()),
    )
    assert_same_elements(actual, expected)
    with pytest.raises(tf.errors.OpError):
        serialize_graph(expected)
    with pytest.raises(tfq.errors.FailedPreconditionError):
        actual.serialize()


@compared.register_for("dataset_to_tf_record")
def check_dataset_to_tf_record(run_cell):
    records = [b"one", b"", b"three"]
    run_cell(dataset=Dataset.from_list(records), filename="ours", compression_type="")
    handle = experimental.to_variant(tf.data.Dataset.from_tensor_slices(records))
    call_raw_op(
        "dataset_to_tf_record", input_dataset=handle, filename="theirs", compression_type=""
    )
    assert Path("ours").read_bytes() == Path("theirs").read_bytes()


@compared.register_for("dense_to_sparse_batch_dataset")
def check_dense_to_sparse_batch_dataset(run_cell):
    actual = run_cell(dataset=DATASET.map(np.arange), batch_size=4, row_shape=[9])
    for pair in zip(actual, make_tf_dataset().map(tf.range).sparse_batch(4, [9]), strict=True):
        assert_same_values(*((item.indices, item.values, item.dense_shape) for item in pair))


@compared.register_for("directed_interleave_dataset")
def check_directed_interleave_dataset(run_cell):
    def make_inputs(library):
        return [library.range(start, start + 3) for start in (0, 10, 20)]

    choices, expected = (data.map(lambda x: x % 3) for data in (DATASET, make_tf_dataset()))
    actual = run_cell(datasets=make_inputs(Dataset), selector=choices, stop_on_empty_dataset=False)
    expected = tf.data.Dataset.choose_from_datasets(make_inputs(tf.data.Dataset), expected, False)
    assert_same_elements(actual, expected)


@compared.register_for("ignore_errors_dataset")
def check_ignore_errors_dataset(run_cell):
    actual = run_cell(dataset=DATASET.map(lambda x: np.int64(60 // int(x - 5))))
    assert_same_elements(actual, make_tf_dataset().map(lambda x: 60 // (x - 5)).ignore_errors())


@compared.register_for("iterator_get_device")
def check_iterator_get_device(run_cell):
    iterator = iter(make_tf_dataset())
    device = (
        call_raw_op("iterator_get_device", resource=iterator._iterator_resource).numpy().decode()
    )
    spec = tf.DeviceSpec.from_string(device)
    assert run_cell() == tfq.Device(spec.device_type, spec.device_index)


@uncompared.register_for("lmdb_dataset")
def check_lmdb_dataset(run_cell):
    rows = [(b"a", b"1"), (b"b", b"2")]
    with pytest.importorskip("lmdb").open("rows") as database, database.begin(write=True) as change:
        for row in reversed(rows):
            change.put(*row)
    assert list(run_cell(filenames="rows")) == rows


@compared.register_for("matching_files_dataset")
def check_matching_files_dataset(run_cell):
    for name in "b.txt", "a.txt", "c.csv":
        Path(name).touch()
    patterns = [str(Path.cwd() / "*.txt")]
    handle = call_raw_op("matching_files_dataset", patterns=patterns)
    expected = experimental.from_variant(handle, tf.TensorSpec([], tf.string))
    assert_same_elements(run_cell(patterns=patterns).map(str.encode), expected)


@compared.register_for("parallel_interleave_dataset")
def check_parallel_interleave_dataset(run_cell):
    settings = {"cycle_length": 3, "block_length": 2, "sloppy": False}
    expected = make_tf_dataset().apply(
        experimental.parallel_interleave(tf.data.Dataset.range, **settings)
    )
    assert_same_elements(run_cell(dataset=DATASET, f=Dataset.range, **settings), expected)


@compared.register_for("parse_example_dataset")
def check_parse_example_dataset(run_cell):
    def features(module):
        return {"n": module.FixedLenFeature([], "int64", -1)}

    records = [tfq.records.serialize_example(item) for item in ({"n": 4}, {"m": 1}, {"n": 7})]
    actual = run_cell(dataset=Dataset.from_list(records).batch(2), features=features(tfq.records))
    expected = tf.data.Dataset.from_tensor_slices(records).batch(2)
    assert_same_elements(
        actual, expected.apply(experimental.parse_example_dataset(features(tf.io)))
    )


@compared.register_for("random_dataset")
def check_random_dataset(run_cell):
    actual, expected = (
        next(iter(d.batch(20_000))) for d in (run_cell(seed=1), tf.data.Dataset.random(1))
    )
    assert actual.dtype == expected.numpy().dtype
    deciles = [
        np.quantile(numbers, np.linspace(0, 1, 11)) / 2**32 for numbers in (actual, expected)
    ]
    np.testing.assert_allclose(*deciles, atol=0.02)


@compared.register_for("sampling_dataset")
def check_sampling_dataset(run_cell):
    expected = apply_raw_op(
        "sampling_dataset", tf.data.Dataset.range(20_000), rate=0.3, seed=1, seed2=2
    )
    actual = run_cell(dataset=Dataset.range(20_000), rate=0.3, seed=1)
    (actual,), (expected,) = actual.batch(20_000), expected.batch(20_000)
    assert (len(actual), actual.mean()) == pytest.approx(
        (len(expected), np.mean(expected)), rel=0.05
    )


@compared.register_for("rebatch_dataset")
def check_rebatch_dataset(run_cell):
    spec = tf.TensorSpec([None], tf.int64)
    expected = apply_raw_op(
        "rebatch_dataset", make_tf_dataset().batch(4, True), spec, num_replicas=2
    )
    assert_same_elements(
        run_cell(dataset=DATASET.batch(4, True), batch_size=4, num_replicas=2), expected
    )


@compared.register_for("sleep_dataset")
def check_sleep_dataset(run_cell):
    actual, start = run_cell(dataset=DATASET, sleep_microseconds=2000), time.monotonic()
    list(actual)
    assert time.monotonic() - start >= len(NUMBERS) * 0.002
    assert_same_elements(
        actual, apply_raw_op("sleep_dataset", make_tf_dataset(), sleep_microseconds=2000)
    )


@compared.register_for("snapshot_dataset")
def check_snapshot_dataset(run_cell):
    actual, expected = run_cell(dataset=DATASET, path="ours"), make_tf_dataset().snapshot("theirs")
    for _ in "writing", "reading":
        assert_same_elements(actual, expected)
        assert list(Path("ours").iterdir())


@compared.register_for("sql_dataset")
def check_sql_dataset(run_cell):
    with contextlib.closing(sqlite3.connect("rows.db")) as connection:
        connection.executescript("CREATE TABLE t (n, s); INSERT INTO t VALUES (2, 'b'), (1, 'a')")
    arguments = {
        "driver_name": "sqlite",
        "data_source_name": "rows.db",
        "query": "SELECT * FROM t ORDER BY n",
        "output_types": (tf.int32, tf.string),
    }
    assert_same_elements(run_cell(**arguments), experimental.SqlDataset(**arguments))


def register_statistics_check(name):
    """Register a check of the row `name` together with the other statistics rows."""

    @compared.register_for(name)
    def check(run_cell):
        def step(row, **variables):
            return run_cell(**variables) if row == name else run_row_code(row, **variables)

        aggregator, actual, expected = (
            step("stats_aggregator_handle"),
            DATASET.batch(4),
            make_tf_dataset().batch(4),
        )
        for row, tag in ("bytes_produced_stats_dataset", "size"), ("latency_stats_dataset", "wait"):
            actual, expected = (
                step(row, dataset=actual, tag=tag),
                apply_raw_op(row, expected, tag=tag),
            )
        actual = step("set_stats_aggregator_dataset", dataset=actual, aggregator=aggregator)
        handle = call_raw_op("stats_aggregator_handle", shared_name=name)
        settings = {"stats_aggregator": handle, "tag": "", "counter_prefix": ""}
        assert_same_elements(
            actual, apply_raw_op("set_stats_aggregator_dataset", expected, **settings)
        )
        summary = step("stats_aggregator_summary", aggregator=aggregator)
        values = v1.Summary.FromString(
            call_raw_op("stats_aggregator_summary", iterator=handle).numpy()
        )
        histograms = {value.tag: value.histo for value in values.value}
        assert {tag: item.count for tag, item in summary.items()} == {
            tag: item.num for tag, item in histograms.items()
        }
        size, expected_size = summary["size"], histograms["size"]
        assert (size.total, size.smallest) == (expected_size.sum, expected_size.min)


register_statistics_check("bytes_produced_stats_dataset")
register_statistics_check("latency_stats_dataset")
register_statistics_check("set_stats_aggregator_dataset")
register_statistics_check("stats_aggregator_summary")
register_statistics_check("stats_aggregator_handle")


@uncompared.register_for("stats_aggregator_handle_v2")
def check_stats_aggregator_handle_v2(run_cell):
    aggregator = run_cell()
    list(DATASET.bytes_produced_stats("size").set_stats_aggregator(aggregator))
    assert aggregator.summary()["size"].total == NUMBERS.nbytes


@uncompared.register_for("stats_aggregator_set_summary_writer")
def check_stats_aggregator_set_summary_writer(run_cell):
    aggregator, written = tfq.data.StatsAggregator(), []
    run_cell(aggregator=aggregator, writer=SimpleNamespace(add_scalar=lambda *a: written.append(a)))
    for _ in DATASET.batch(8).bytes_produced_stats("size").set_stats_aggregator(aggregator):
        pass
    assert written == [("size", 64, 1), ("size", 44, 2)]


def assert_one_call_at_a_time(limit, expected):
    lock = threading.Lock()

    def assert_exclusive(x):
        assert lock.acquire(blocking=False)
        time.sleep(0.002)
        lock.release()
        return x

    assert_same_elements(limit(DATASET.map(assert_exclusive, workers=4)), expected)


@compared.register_for("private_thread_pool_dataset")
def check_private_thread_pool_dataset(run_cell):
    expected = apply_raw_op("private_thread_pool_dataset", make_tf_dataset(), num_threads=1)
    assert_one_call_at_a_time(lambda data: run_cell(dataset=data, num_threads=1), expected)


@compared.register_for("max_intra_op_parallelism_dataset")
def check_max_intra_op_parallelism_dataset(run_cell):
    def assert_single_threaded(x):
        assert all(pool["num_threads"] == 1 for pool in threadpool_info())
        return x

    actual = run_cell(dataset=DATASET.map(assert_single_threaded), max_intra_op_parallelism=1)
    expected = apply_raw_op(
        "max_intra_op_parallelism_dataset", make_tf_dataset(), max_intra_op_parallelism=1
    )
    assert_same_elements(actual.take(2), expected.take(2))


def check_thread_pool(make, use):
    handle = call_raw_op(
        "thread_pool_handle", num_threads=1, display_name="pool", shared_name="pool"
    )
    expected = apply_raw_op("thread_pool_dataset", make_tf_dataset(), thread_pool=handle)
    assert_one_call_at_a_time(lambda data: use(dataset=data, pool=make(num_threads=1)), expected)


@compared.register_for("thread_pool_handle")
def check_thread_pool_handle(run_cell):
    check_thread_pool(
        run_cell, lambda **variables: run_row_code("thread_pool_dataset", **variables)
    )


@compared.register_for("thread_pool_dataset")
def check_thread_pool_dataset(run_cell):
    check_thread_pool(lambda **variables: run_row_code("thread_pool_handle", **variables), run_cell)


@compared.register_for("unbatch_dataset")
def check_unbatch_dataset(run_cell):
    assert_same_elements(run_cell(dataset=DATASET.batch(4)), make_tf_dataset().batch(4).unbatch())


@pytest.mark.parametrize("name", list_section_names("Datasets"))
def test_row_matches_tensorflow_op(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (compared if ROWS_BY_NAME[name].is_compared else uncompared).run(name)
