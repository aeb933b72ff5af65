"""Each runtime row of docs/porting.md behaves like its TensorFlow counterpart."""

import json
import pickle
from contextlib import contextmanager
from pathlib import Path

import anyio
import numpy as np
import pytest
from support.porting_graphs import open_session, tf, v1
from support.porting_page import ROWS_BY_NAME, CheckRegistry, list_section_names
from support.queues import make_int_queue
from support.tensorflow_results import assert_same_values

import tfqueues as tfq

compared, uncompared = CheckRegistry(), CheckRegistry()
X = np.float32([[1, -2, 3], [4, 5, -6]])
RECORDS = [b"one", b"", b"three"]
ENDPOINTS = {"feeds": ["a:0", "b:0"], "fetches": ["double:0", "total:0"]}
FEED_DICT = {"a:0": X, "b:0": X[0]}
VALUES = tuple(FEED_DICT.values())


@compared.register_for("tf.errors")
def check_errors(run_cell):
    def get_codes(module):
        return {name: code for name, code in vars(module).items() if type(code) is int}

    actual = run_cell()
    assert get_codes(actual) == get_codes(tf.errors)
    for name in dir(tf.errors):
        if name.endswith("Error") and name not in ("OpError", "OperatorNotAllowedInGraphError"):
            assert (
                getattr(actual, name).error_code
                == getattr(tf.errors, name)(None, None, "").error_code
            )


@compared.register_for("tf.constant")
def check_constant(run_cell):
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    for value, dtype in ([1, 2], np.uint8), ([0.1, 300.7], bfloat16), ([b"a\0", b""], object):
        assert_same_values(run_cell(value=value, dtype=dtype), tf.constant(value, dtype))


@compared.register_for("tf.experimental.dlpack")
def check_dlpack(run_cell):
    capsule = tf.experimental.dlpack.to_dlpack(tf.constant(X))
    assert_same_values(run_cell(tensor=tf.constant(X)), tf.experimental.dlpack.from_dlpack(capsule))


@compared.register_for("tf.nest.flatten")
def check_flatten(run_cell):
    structure = {"z": (1, [2, None]), "a": {"y": "text", "x": 4}}
    assert run_cell(structure=structure) == tf.nest.flatten(structure)


@compared.register_for("tf.nest.assert_same_structure")
def check_same_structure(run_cell):
    a, b = {"x": (1, None), "y": 2}, {"y": "two", "x": (3, 4)}
    tf.nest.assert_same_structure(a, b)
    run_cell(a=a, b=b)
    for b in {"x": (1,), "y": 2}, {"x": [1, 2], "y": 2}, {"x": (1, 2), "z": 2}:
        with pytest.raises((ValueError, TypeError), match="same nested structure"):
            tf.nest.assert_same_structure(a, b)
        with pytest.raises(AssertionError):
            run_cell(a=a, b=b)


@contextmanager
def open_arithmetic_session():
    with open_session() as sess:
        a, b = (v1.placeholder("float32", name=name) for name in "ab")
        tf.add(tf.multiply(a, 2.0, name="double"), b, name="total")
        yield sess


@compared.register_for("tf.compat.v1.Session.run")
def check_session_run(run_cell):
    with open_arithmetic_session() as sess:
        assert_same_values(
            run_cell(sess=sess, values=VALUES, **ENDPOINTS),
            sess.run(ENDPOINTS["fetches"], FEED_DICT),
        )


@compared.register_for("tf.compat.v1.Session.make_callable")
def check_make_callable(run_cell):
    with open_arithmetic_session() as sess:
        expected = sess.make_callable(ENDPOINTS["fetches"], ENDPOINTS["feeds"])(*VALUES)
        assert_same_values(run_cell(sess=sess, **ENDPOINTS)(VALUES), expected)


@compared.register_for("tf.compat.v1.Session.partial_run")
def check_partial_run(run_cell):
    with open_arithmetic_session() as sess:
        expected = sess.partial_run(sess.partial_run_setup(**ENDPOINTS), "double:0", {"a:0": X})
        actual = run_cell(
            session=tfq.Session(sess), fetch="double:0", feed_dict={"a:0": X}, **ENDPOINTS
        )
        assert_same_values(actual, expected)


@uncompared.register_for("tf.compat.v1.Session.reset")
def check_reset(run_cell):
    with tfq.container("porting"):
        queue = make_int_queue(5, 1, shared_name="scores")
        run_cell(name="porting")
        assert queue.is_closed()
        assert len(make_int_queue(5, shared_name="scores")) == 0


@compared.register_for("tf.compat.v1.get_session_handle")
def check_handles(run_cell):
    with open_arithmetic_session() as sess:
        handle = v1.get_session_handle(sess.graph.get_tensor_by_name("total:0"))
        expected = sess.run(handle, FEED_DICT)
        actual = run_cell(
            session=tfq.Session(sess, feeds=ENDPOINTS["feeds"], fetches="total"), values=VALUES
        )
        assert_same_values(actual.eval(), expected.eval())


@compared.register_for("tf.config.list_logical_devices")
def check_devices(run_cell):
    specs = [tf.DeviceSpec.from_string(item.name) for item in tf.config.list_logical_devices()]
    assert sorted(run_cell()) == sorted(tfq.Device(s.device_type, s.device_index) for s in specs)


@compared.register_for("tf.compat.v1.RunOptions")
def check_timeouts(run_cell):
    with open_session() as sess, pytest.raises(tf.errors.DeadlineExceededError):
        sess.run(v1.FIFOQueue(1, "int64").dequeue(), options=v1.RunOptions(timeout_in_ms=10))
    with pytest.raises(tfq.errors.DeadlineExceededError):
        run_cell(queue=make_int_queue(1), timeout_in_ms=10)


@compared.register_for("tf.train.Coordinator")
def check_coordinator(run_cell):
    for coord in run_cell(), tf.train.Coordinator():
        assert not coord.should_stop()
        with coord.stop_on_exception():
            raise KeyError("lost")
        assert coord.should_stop()
        with pytest.raises(KeyError, match="lost"):
            coord.join([])


@uncompared.register_for("tf.experimental.async_scope")
def check_awaiting(run_cell):
    async def main():
        queue = run_cell(queue=make_int_queue(1))
        with anyio.move_on_after(0.01) as scope:
            await queue.dequeue()
        await queue.enqueue(7)
        return scope.cancelled_caught, await queue.dequeue()

    assert anyio.run(main) == (True, 7)


@uncompared.register_for("tf.distribute.Server")
def check_sharing(run_cell):
    queue = make_int_queue(2)
    pickle.loads(pickle.dumps(run_cell(queue=queue))).enqueue(7)
    assert queue.dequeue(timeout=0) == 7


@uncompared.register_for("TFE_MonitoringNewCounter0")
def check_counters(run_cell):
    queue = make_int_queue(5, 1, 2, 3)
    queue.dequeue_many(2)
    statistics = run_cell(queue=queue)
    assert (statistics.enqueued, statistics.size, statistics.batch_sizes.total) == (3, 1, 2)


@uncompared.register_for("TFE_MonitoringNewSampler0")
def check_prometheus(run_cell):
    pytest.importorskip("prometheus_client")
    queue = make_int_queue(5, 1, 2, 3, name="exported")
    (sizes,) = (family for family in run_cell().collect() if family.name == "tfqueues_size")
    assert [s.value for s in sizes.samples if "exported" in s.labels["part"]] == [len(queue)]


@uncompared.register_for("tf.profiler.experimental.Profile")
def check_tracing(run_cell):
    with run_cell(path="trace.json"), pytest.raises(TimeoutError):
        make_int_queue(1, name="traced").dequeue(timeout=0.01)
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert any("traced" in event["name"] for event in events)


@uncompared.register_for("StatSummarizer")
def check_report(run_cell):
    queue = make_int_queue(5, 1, 2, name="reported")
    (reading,) = (item for item in run_cell().readings if "reported" in item.title)
    assert reading.statistics.size == len(queue)


def write_records(writer):
    with writer:
        for record in RECORDS:
            writer.write(record)


@compared.register_for("tf.io.TFRecordWriter")
def check_record_writer(run_cell):
    write_records(run_cell(path="ours", options=None))
    write_records(tf.io.TFRecordWriter("theirs"))
    assert Path("ours").read_bytes() == Path("theirs").read_bytes()


@compared.register_for("tf.compat.v1.io.tf_record_iterator")
def check_record_reader(run_cell):
    write_records(tf.io.TFRecordWriter("records", "GZIP"))
    expected = list(v1.io.tf_record_iterator("records", "GZIP"))
    assert list(run_cell(path="records", options="GZIP")) == expected == RECORDS


@compared.register_for("tf.io.gfile.glob")
def check_glob(run_cell):
    for name in "b.txt", "a.txt", "c.csv":
        Path(name).touch()
    pattern = str(Path.cwd() / "*.txt")
    assert run_cell(pattern=pattern) == sorted(tf.io.gfile.glob(pattern))


@compared.register_for("tf.io.gfile.GFile")
def check_files(run_cell):
    Path("file").write_bytes(b"contents")
    uri = f"file://{Path.cwd()}/file"
    with run_cell(uri=uri) as actual, tf.io.gfile.GFile(uri, "rb") as expected:
        assert actual.read() == expected.read()


@compared.register_for("tf.graph_util.import_graph_def")
def check_graph_def(run_cell):
    with open_arithmetic_session() as sess:
        Path("graph.pb").write_bytes(sess.graph_def.SerializeToString())
    with open_session() as sess:
        tf.graph_util.import_graph_def(
            v1.GraphDef.FromString(Path("graph.pb").read_bytes()), name=""
        )
        expected = sess.run(ENDPOINTS["fetches"], FEED_DICT)
    assert_same_values(run_cell(path="graph.pb", values=VALUES, **ENDPOINTS), expected)


def save_scaling_model():
    model = tf.Module()
    model.scale = tf.Variable(3.0)
    serve = tf.function(lambda x: {"y": x * model.scale})
    tf.saved_model.save(model, "model", serve.get_concrete_function(tf.TensorSpec(X.shape)))
    return "model"


@compared.register_for("tf.saved_model.load")
def check_saved_model(run_cell):
    loaded = tf.saved_model.load(directory := save_scaling_model())
    assert_same_values(
        run_cell(directory=directory, x=X), loaded.signatures["serving_default"](tf.constant(X))
    )


@compared.register_for("tf.compat.v1.train.Saver")
def check_checkpoint(run_cell):
    with open_session() as sess:
        x, scale = v1.placeholder("float32"), v1.Variable(3.0)
        y, saver = x * scale, v1.train.Saver()
        sess.run(scale.initializer)
        expected, path = sess.run(y, {x: X}), saver.save(sess, "./model")
        sess.run(scale.assign(0.0))
        assert_same_values(
            run_cell(saver=saver, sess=sess, path=path, feeds=[x], fetches=y, values=X), expected
        )


@compared.register_for("tf.function", "tf.while_loop", "tf.GradientTape")
def check_engines_step(run_cell, jit_compile=False):
    @tf.function(jit_compile=jit_compile, autograph=False)
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            (_, y) = tf.while_loop(
                lambda i, _: i < 2, lambda i, y: (i + 1, y * x), (0, x), maximum_iterations=2
            )
        return tape.gradient(y, x)

    assert_same_values(run_cell(step=step, batch=X), step(tf.constant(X)))


@compared.register_for("tf.xla")
def check_compiled_step(run_cell):
    check_engines_step(run_cell, jit_compile=True)


@compared.register_for("tf.lite.TFLiteConverter")
def check_lite(run_cell):
    converted = tf.lite.TFLiteConverter.from_saved_model(save_scaling_model()).convert()
    interpreter = tf.lite.Interpreter(model_content=converted)
    expected = interpreter.get_signature_runner()(x=X)
    assert_same_values(run_cell(interpreter=interpreter, batch={"x": X}), expected)


@pytest.mark.filterwarnings("ignore:.*tf.lite.Interpreter is deprecated")
@pytest.mark.parametrize("name", list_section_names("Runtime"))
def test_row_matches_tensorflow(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (compared if ROWS_BY_NAME[name].is_compared else uncompared).run(name)
