"""The adapter for TensorFlow graphs: a `tf.compat.v1.Session` or a GraphDef."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf import text_format
from tensorflow.python.ops.session_ops import TensorHandle

from tfqueues._specs.tree import get_leaves, map_leaves
from tfqueues.errors import InvalidArgumentError
from tfqueues.sessions._device import Device
from tfqueues.sessions._engines._base import DeviceCopier, Step
from tfqueues.sessions._engines._tensorflow_base import TensorFlowEngineBase, get_device_name
from tfqueues.sessions._model_files import as_model_path, translate_load_errors
from tfqueues.sessions._options import ModelOptions, bind_inputs


def _read_graph_def(path: Path) -> Any:
    graph_def = tf.compat.v1.GraphDef()
    if path.suffix.lower() == ".pbtxt":
        text_format.Parse(path.read_text(encoding="utf-8-sig"), graph_def)
    else:
        graph_def.ParseFromString(path.read_bytes())
    return graph_def


def _import_graph(graph_def: Any, device: Device) -> Any:
    if not graph_def.node:
        raise InvalidArgumentError("The graph has no nodes.")
    with tf.Graph().as_default() as graph, tf.device(get_device_name(device)):
        tf.graph_util.import_graph_def(graph_def, name="")
    return graph


def _get_graph_element(graph: Any, name: Any) -> Any:
    """Resolve `name`. The name of an operation with one output selects that output."""
    if not isinstance(name, str):
        return name
    try:
        element = graph.as_graph_element(name)
    except (KeyError, ValueError) as error:
        raise InvalidArgumentError(error.args[0]) from None
    return (
        element.outputs[0]
        if isinstance(element, tf.Operation) and len(element.outputs) == 1
        else element
    )


class GraphStep(Step):
    def __init__(self, graph: Any, session: Any, options: ModelOptions) -> None:
        """If `session` is None, the step creates a session and closes it in `close`."""
        self._graph = graph
        self._feeds = options.feeds
        for name in get_leaves(options.feeds):
            _get_graph_element(graph, name)
        self._fetches = map_leaves(lambda name: _get_graph_element(graph, name), options.fetches)
        self._handle_ops: Any = None
        self._owns_session = session is None
        if session is None:
            # Some operations, such as those on strings, exist only for the CPU.
            config = tf.compat.v1.ConfigProto(allow_soft_placement=True)
            session = tf.compat.v1.Session(graph=graph, config=config)
        self._session = session

    def call(self, args: Sequence[Any], kwargs: dict[Any, Any], keep_on_device: bool) -> Any:
        if self._fetches is None:
            raise InvalidArgumentError("Pass fetches= to the Session to select the outputs.")
        if keep_on_device and self._handle_ops is None:
            with self._graph.as_default():
                self._handle_ops = map_leaves(_make_handle_op, self._fetches)
        inputs = bind_inputs(self._feeds, args, kwargs)
        feed_dict = {_get_graph_element(self._graph, name): value for name, value in inputs.items()}
        return self._session.run(self._handle_ops if keep_on_device else self._fetches, feed_dict)

    def get_graph_session(self) -> Any:
        return self._session

    def close(self) -> None:
        if self._owns_session:
            self._session.close()


def _make_handle_op(fetch: Any) -> Any:
    if not isinstance(fetch, tf.Tensor | tf.Variable):
        return fetch
    return tf.compat.v1.get_session_handle(tf.convert_to_tensor(fetch))


class GraphEngine(TensorFlowEngineBase):
    def make_copier(self, device: Device) -> DeviceCopier:
        copier = DeviceCopier(device)
        copier.has_device_memory = False  # A graph accepts host arrays, and copies them in its run.
        return copier

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, TensorHandle)

    def to_host(self, tensor: Any) -> Any:
        return tensor.eval()

    def copy_tensor(self, tensor: Any) -> Any:
        return tensor  # The value of a handle never changes.

    def get_model_devices(self, model: Any) -> list[Device]:
        if not hasattr(model, "list_devices"):
            return []
        available = [self.as_device(device.name) for device in model.list_devices()]
        default = max(available, key=lambda device: device.kind == "cuda")
        names = {operation.device for operation in model.graph.get_operations()}
        specs = map(tf.DeviceSpec.from_string, sorted(names))
        return [
            Device(spec.device_type, spec.device_index or 0) if spec.device_type else default
            for spec in specs
        ]

    def load_step(self, step: Any, device: Device, options: ModelOptions) -> Step:
        options.check_supported("a TensorFlow graph", "feeds", "fetches")
        if (path := as_model_path(step)) is not None:
            with translate_load_errors(path, "a GraphDef"):
                graph = _import_graph(_read_graph_def(path), device)
            return GraphStep(graph, None, options)
        if isinstance(step, tf.compat.v1.GraphDef):
            return GraphStep(_import_graph(step, device), None, options)
        return GraphStep(step.graph, step, options)
