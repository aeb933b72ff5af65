"""Each adapter against its real engine, on the CPU."""

import re
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support.scripts import run_script

import tfqueues as tfq
from tfqueues import errors

MATRIX = np.arange(6, dtype="float32").reshape(2, 3)
ADDRESS_GETTERS = {
    "torch": lambda tensor: tensor.data_ptr(),
    "jax": lambda tensor: tensor.unsafe_buffer_pointer(),
    "tensorflow": lambda tensor: np.from_dlpack(tensor).ctypes.data,
    "onnxruntime": lambda tensor: tensor.data_ptr(),
}
IRREGULAR_ARRAYS = {
    "misaligned": np.arange(65, dtype="float32")[1:],
    "odd address": np.frombuffer(bytearray(17), "float32", offset=1),
    "reversed": MATRIX[::-1, ::-1],
    "transposed": MATRIX.T,
    "field": np.ones(3, "i1,f4")["f1"],
    "read-only": np.broadcast_to(np.float32(3), (2, 3)),
    "swapped": MATRIX.astype(">f4"),
    "bfloat16": MATRIX.astype(ml_dtypes.bfloat16),
    "0-d bfloat16": np.array(2, ml_dtypes.bfloat16),
    "0-d": np.array(2, "int32"),
    "scalar": np.float32(2),
    "empty": np.zeros((0, 3), "float32"),
}


@pytest.fixture(params=ADDRESS_GETTERS)
def engine(request):
    pytest.importorskip(request.param)
    return request.param


def make_import_fixture(name):
    return pytest.fixture(lambda: pytest.importorskip(name))


torch, jax, tf, ort = map(make_import_fixture, ADDRESS_GETTERS)


def test_queue_batch_is_staged_without_a_copy(engine):
    queue = tfq.FIFOQueue(1, "float32", [(1024,)])
    with queue.reserve() as slot:
        slot[0] = np.ones(1024, "float32")
        address = slot[0].ctypes.data
    queue.close()
    (staged,) = tfq.prefetch_to_device(queue.batches(1), "cpu", engine)
    assert ADDRESS_GETTERS[engine](staged) == address


@pytest.mark.parametrize("name", IRREGULAR_ARRAYS)
@pytest.mark.parametrize("engine", ["torch", "jax", "tensorflow"], indirect=True)
def test_irregular_array_is_staged_intact(engine, name):
    array = IRREGULAR_ARRAYS[name]
    result = tfq.Session(lambda x: x + x, "cpu", engine).run(array)
    assert (type(result), result.shape) == (np.ndarray, array.shape)
    assert result.dtype.name == array.dtype.name
    assert result.tolist() == (array + array).tolist()


def test_strings_objects_and_numbers_reach_the_step(engine):
    batch = (np.array(["a", "b"], object), np.array([{}, None]), 3)
    strings, objects, number = tfq.Session(lambda *args: args, "cpu", engine).run(batch)
    assert strings.tolist() == ([b"a", b"b"] if engine == "tensorflow" else ["a", "b"])
    assert (objects.tolist(), number) == ([{}, None], 3)


def test_device_result_is_accepted_as_input(engine):
    session = tfq.Session(lambda x: {"y": [x]}, "cpu", engine, keep_on_device=True)
    (device_result,) = session.run(MATRIX)["y"]
    assert not isinstance(device_result, np.ndarray)
    assert type(session.run(device_result)["y"][0]) is type(device_result)
    assert session.run(device_result, keep_on_device=False)["y"][0].tolist() == MATRIX.tolist()


def test_missing_device_raises_not_found(engine):
    assert tfq.Device("cpu") in tfq.list_devices(engine)
    with pytest.raises(errors.NotFoundError, match=f"{engine} engine has no device cuda:99"):
        tfq.Session(abs, "cuda:99", engine)


def test_engine_is_detected_from_step_or_device(torch, jax, tf):
    model = torch.nn.Linear(3, 1)

    def call_model(x):
        return model(x)

    class Trainer:
        def __init__(self):
            self.model = model

        def __call__(self, x):
            return self.model(x)

    steps = {
        "torch": [
            model,
            model.forward,
            partial(model),
            torch.relu,
            lambda x: call_model(x),
            Trainer(),
        ],
        "jax": [jax.jit(abs), jax.grad(lambda x: x), lambda x: jax.numpy.sin(x)],
        "tensorflow": [tf.function(abs), lambda x: [tf.abs(row) for row in x]],
        "numpy": [abs, np.sum, lambda x: x.torch],
    }
    for name, examples in steps.items():
        assert [tfq.Session(step).engine for step in examples] == [name] * len(examples)
    devices = [torch.device("cpu"), jax.devices("cpu")[0], tf.config.list_logical_devices()[0]]
    assert [tfq.Session(abs, device).engine for device in devices] == list(ADDRESS_GETTERS)[:3]
    with pytest.raises(ValueError, match=r"uses jax and torch\. Pass engine="):
        tfq.Session(lambda x: jax.numpy.sin(model(x)))
    with pytest.raises(ValueError, match="Pass engine="):
        tfq.prefetch_to_device([], "cpu")


def test_torch_results_do_not_alias_parameters(torch):
    weight = torch.nn.Parameter(torch.zeros(1))

    def step(x):
        weight.add_(x)
        return weight

    with torch.no_grad():  # The step raises unless `no_grad` applies on its thread.
        results = list(tfq.Session(step).stream([np.ones(1, "float32")] * 3))
    assert np.concatenate(results).tolist() == [1, 2, 3]


def test_torch_does_not_write_to_read_only_memory(torch):
    array = np.frombuffer(bytes(8), "float32")
    assert tfq.Session(torch.Tensor.cos_, engine="torch").run(array).tolist() == [1, 1]
    assert array.tolist() == [0, 0]


def test_torch_lists_the_cpu_when_current_accelerator_raises(torch, monkeypatch):
    def raise_as_in_version_2_6():
        raise RuntimeError("Cannot access accelerator device when none is available.")

    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", raise_as_in_version_2_6)
    assert tfq.list_devices("torch") == [tfq.Device("cpu")]


def test_module_on_another_device_is_rejected(torch):
    with pytest.raises(ValueError, match="model is on meta:0, not on cpu:0"):
        tfq.Session(torch.nn.Linear(1, 1, device="meta"), "cpu")


def test_hugging_face_output_becomes_a_dict(torch):
    outputs = pytest.importorskip("transformers.modeling_outputs")
    result = tfq.Session(lambda x: outputs.BaseModelOutput(x), engine="torch").run(MATRIX)
    assert (type(result), type(result["last_hidden_state"])) == (dict, np.ndarray)


def test_jax_rejects_integers_that_would_overflow(jax):
    session = tfq.Session(jax.jit(abs))
    assert session.run(np.array([-5])).tolist() == [5]
    with pytest.raises(ValueError, match="2147483648 is out of range for int32"):
        session.run(np.array([1, 2**31]))


def test_jax_shards_over_virtual_devices(jax):
    result = run_script("""
        import jax, numpy as np, tfqueues as tfq
        jax.config.update("jax_num_cpu_devices", 4)
        devices = [device for device in tfq.list_devices("jax") if device.kind == "cpu"]
        session = tfq.Session(jax.jit(lambda x, k: x * k), devices, keep_on_device=True)
        even, odd = session.stream([(np.arange(n), np.int32(2)) for n in (8, 3)])
        assert [s.data.tolist() for s in even.addressable_shards] == [
            [0, 2], [4, 6], [8, 10], [12, 14]
        ]
        assert [s.data.tolist() for s in odd.addressable_shards] == [[0, 2, 4]] * 4
        assert session.run((even, 2), keep_on_device=False).tolist() == list(range(0, 32, 4))
        session = tfq.Session(jax.jit(lambda n: n + 1), "cpu:2", keep_on_device=True)
        assert session.run(1).devices() == session.run(even).devices() == {jax.devices("cpu")[2]}
    """)
    assert result.returncode == 0, result.stderr


def test_saved_model_loads_from_path(tf, tmp_path):
    model, spec = tf.Module(), tf.TensorSpec([None, 3])
    model.scale = tf.Variable(2.0)
    scaled = tf.function(lambda x: {"y": x * model.scale}).get_concrete_function(spec)
    minus = tf.function(lambda a, b: {"y": a - b}).get_concrete_function(spec, spec)
    tf.saved_model.save(model, str(tmp_path), {"serving_default": scaled, "minus": minus})
    assert tfq.Session(tmp_path).run(MATRIX)["y"].tolist() == (2 * MATRIX).tolist()
    session = tfq.Session(tmp_path / "saved_model.pb", signature="minus", feeds=["b", "a"])
    assert session.run((MATRIX, 3 * MATRIX))["y"].tolist() == (2 * MATRIX).tolist()
    with pytest.raises(ValueError, match="Pass feeds="):
        tfq.Session(tmp_path, signature="minus").run((MATRIX, MATRIX))
    with pytest.raises(ValueError, match="no signature 'plus'"):
        tfq.Session(tmp_path, signature="plus")
    with pytest.raises(errors.NotFoundError, match=r"no saved_model\.pb"):
        tfq.Session(tmp_path / "variables")


@pytest.fixture
def graph(tf):
    with tf.Graph().as_default() as graph:
        a, b = (tf.compat.v1.placeholder("float32", name=name) for name in "ab")
        tf.add(tf.multiply(a, 2.0, name="double"), b, name="sum")
    return graph


@pytest.mark.parametrize("file_format", ["binary", "text", "text from Windows"])
def test_graph_def_loads_from_path(graph, tmp_path, file_format):
    path = tmp_path / ("graph.pb" if file_format == "binary" else "graph.pbtxt")
    if file_format == "binary":
        path.write_bytes(graph.as_graph_def().SerializeToString())
    else:
        windows = {"encoding": "utf-8-sig", "newline": "\r\n"} if "Windows" in file_format else {}
        path.write_text(str(graph.as_graph_def()), **windows)
    with tfq.Session(path, feeds=["a", "b:0"], fetches={"y": "sum"}) as session:
        assert [result["y"].tolist() for result in session.stream([(MATRIX, MATRIX)])] == [
            (3 * MATRIX).tolist()
        ]
    with pytest.raises(ValueError, match="'absent'"):
        tfq.Session(path, fetches="absent")


def test_v1_session_supports_handles_and_partial_runs(tf, graph):
    a, b, double, total = (
        graph.get_tensor_by_name(f"{name}:0") for name in ["a", "b", "double", "sum"]
    )
    with tf.compat.v1.Session(graph=graph) as graph_session:
        with tfq.Session(graph_session, feeds={"x": a}, fetches=double) as session:
            device_result = session.run({"x": MATRIX}, keep_on_device=True)
            assert device_result.eval().tolist() == (2 * MATRIX).tolist()
            assert session.run({"x": device_result}).tolist() == (4 * MATRIX).tolist()
            handle = session.partial_run_setup([double, total], [a, b])
            assert session.partial_run(handle, double, {a: 2}) == 4
            assert session.partial_run(handle, total, {b: 1}) == 5
        assert tfq.Session(lambda x: graph_session.run(double, {a: x})).run(np.float32(1)) == 2


def write_onnx_model(path, element_type, *nodes):
    helper = pytest.importorskip("onnx.helper")
    inputs = dict.fromkeys(name for _, names, _ in nodes for name in names)
    graph = helper.make_graph(
        [helper.make_node(op, list(names), [output]) for op, names, output in nodes],
        "graph",
        [helper.make_tensor_value_info(name, element_type, None) for name in inputs],
        [helper.make_tensor_value_info(output, element_type, None) for *_, output in nodes],
    )
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 19)])
    path.write_bytes(model.SerializeToString())
    return path


def test_onnx_model_binds_inputs_and_outputs(ort, tmp_path):
    path = write_onnx_model(
        tmp_path / "m.onnx", 1, ("Add", "ab", "sum"), ("Sub", "ab", "difference")
    )
    outputs = tfq.Session(ort.InferenceSession(path)).run({"b": MATRIX, "a": 3 * MATRIX})
    assert {name: y.sum() for name, y in outputs.items()} == {"sum": 60, "difference": 30}
    session = tfq.Session(str(path), fetches="sum")
    device_result = session.run((MATRIX, MATRIX), keep_on_device=True)
    device_result = session.run((device_result, MATRIX), keep_on_device=True)
    assert isinstance(device_result, ort.OrtValue)
    assert session.run((device_result, MATRIX)).tolist() == (4 * MATRIX).tolist()
    for array in IRREGULAR_ARRAYS.values():
        if array.dtype.name == "float32":
            assert session.run((array, array)).tolist() == (array + array).tolist()
    with pytest.raises(ValueError, match="the batch has 1 values"):
        session.run(MATRIX)
    with pytest.raises(ValueError, match="no output 'product'"):
        tfq.Session(path, fetches="product")


def test_onnx_runtime_decodes_bytes_as_text(ort, tmp_path):
    session = tfq.Session(write_onnx_model(tmp_path / "m.onnx", 8, ("Identity", "a", "b")))
    assert session.run(np.array(["é".encode()], object)).tolist() == ["é"]


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_onnx_runtime_cpu_fallback_raises_unavailable(ort, tmp_path):
    from tfqueues.sessions._engines._onnxruntime import ENGINE

    if "CUDAExecutionProvider" in ort.get_available_providers():
        pytest.skip("This build has the provider.")
    path = write_onnx_model(tmp_path / "m.onnx", 1, ("Neg", "a", "b"))
    with pytest.raises(errors.UnavailableError, match="fell back to CPUExecutionProvider"):
        ENGINE._load_model(path, tfq.Device("cuda"))


@pytest.mark.parametrize("name", ["m.onnx", "m.pb", "m.pbtxt", "saved_model.pb"])
@pytest.mark.parametrize(("content", "cause"), [(b"", "empty"), (b"\n\x09cut", "could not be")])
def test_corrupt_model_error_names_the_path(tmp_path, name, content, cause):
    pytest.importorskip("onnxruntime" if name == "m.onnx" else "tensorflow")
    (path := tmp_path / name).write_bytes(content)
    with pytest.raises(errors.DataLossError, match=f"{re.escape(str(path))} .*{cause}"):
        tfq.Session(path)


def test_documented_engine_examples_run(torch, jax, tf, ort, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/sessions.md").read_text()
    monkeypatch.chdir(tmp_path)
    write_onnx_model(tmp_path / "model.onnx", 1, ("Add", "ab", "sum"))
    blocks = re.findall(r"^```py\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    assert blocks
    exec("\n".join(blocks), {"np": np, "tfq": tfq})
