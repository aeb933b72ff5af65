"""The adapter for TensorFlow's eager functions, modules and SavedModels."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from tfqueues._specs.conversion import Array, as_host_array
from tfqueues._specs.tensors import (
    is_numeric,
    share_with_tensorflow,
)
from tfqueues._specs.tree import get_leaves
from tfqueues.errors import InvalidArgumentError, NotFoundError
from tfqueues.sessions._device import Device
from tfqueues.sessions._engines._base import DeviceCopier, Engine, Step
from tfqueues.sessions._engines._tensorflow_base import TensorFlowEngineBase, get_device_name
from tfqueues.sessions._engines._tensorflow_graph import GraphEngine
from tfqueues.sessions._model_files import (
    SAVED_MODEL_FILE_NAMES,
    as_model_path,
    translate_load_errors,
)
from tfqueues.sessions._options import ModelOptions, bind_inputs, check_names


class TensorFlowCopier(DeviceCopier):
    def put_array(self, array: Array) -> Any:
        if is_numeric(array):
            return self.move_tensor(share_with_tensorflow(array))
        if array.dtype.kind in "OSUT" and all(isinstance(item, str | bytes) for item in array.flat):
            return tf.constant(array.astype(object), tf.string)
        return array

    def move_tensor(self, tensor: Any) -> Any:
        name = get_device_name(self.device)
        if isinstance(tensor, tf.Variable) or tensor.device.endswith(name):
            return tensor
        # An eager copy between devices is synchronous, so no fence is needed.
        with tf.device(name):
            return tf.identity(tensor)


class FunctionStep(Step):
    def __init__(self, fn: Callable[..., Any], device: Device) -> None:
        super().__init__(fn)
        self._device_name = get_device_name(device)

    def call(self, args: Sequence[Any], kwargs: dict[Any, Any], keep_on_device: bool) -> Any:
        with tf.device(self._device_name):
            return self.fn(*args, **kwargs)


class SavedModelSignature:
    """A SavedModel's entry point, which accepts only keyword arguments."""

    def __init__(self, model: Any, options: ModelOptions) -> None:
        name = "serving_default" if options.signature is None else options.signature
        check_names([name], list(model.signatures), "signature")
        self._model = model  # A signature does not keep its variables alive.
        self._fn = model.signatures[name]
        inputs = list(self._fn.structured_input_signature[1])
        self._feeds = options.feeds
        if options.feeds is not None:
            check_names(get_leaves(options.feeds), inputs, "input")
        elif len(inputs) == 1:  # Multiple inputs have no defined order.
            self._feeds = inputs

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._fn(**bind_inputs(self._feeds, args, kwargs))


def _is_saved_model(path: Path) -> bool:
    return path.is_dir() or path.name in SAVED_MODEL_FILE_NAMES


def _load_saved_model(path: Path, device: Device) -> Any:
    directory = path if path.is_dir() else path.parent
    if not any((directory / name).exists() for name in SAVED_MODEL_FILE_NAMES):
        raise NotFoundError(f"The directory {path} is not a SavedModel: no saved_model.pb found.")
    with translate_load_errors(path, "a SavedModel"), tf.device(get_device_name(device)):
        return tf.saved_model.load(str(directory))


class TensorFlowEngine(TensorFlowEngineBase):
    def make_copier(self, device: Device) -> DeviceCopier:
        if not tf.executing_eagerly():
            raise InvalidArgumentError(
                "Eager execution is disabled, "
                "so the step must be a tf.compat.v1.Session or a GraphDef."
            )
        return TensorFlowCopier(device)

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, tf.Tensor | tf.Variable)

    def to_host(self, tensor: Any) -> Any:
        return as_host_array(tf.convert_to_tensor(tensor))

    def take_snapshot(self, tensor: Any) -> Any:
        return tf.convert_to_tensor(tensor)  # Unlike a variable, a tensor is immutable.

    def copy_tensor(self, tensor: Any) -> Any:
        with tf.device(tensor.device):
            return tf.raw_ops.DeepCopy(x=tensor)

    def select_variant(self, step: Any) -> Engine:
        path = as_model_path(step)
        is_graph = isinstance(step, tf.compat.v1.GraphDef) or hasattr(step, "partial_run_setup")
        return GraphEngine() if is_graph or (path and not _is_saved_model(path)) else self

    def get_model_devices(self, model: Any) -> list[Device]:
        variables = model.variables if isinstance(model, tf.Module) else ()
        return [
            self.as_device(variable.device)
            for variable in variables
            if getattr(variable, "device", "")
        ]

    def load_step(self, step: Any, device: Device, options: ModelOptions) -> Step:
        if (path := as_model_path(step)) is not None:
            step = _load_saved_model(path, device)
        if getattr(step, "signatures", None):
            options.check_supported("a SavedModel", "feeds", "signature")
            return FunctionStep(SavedModelSignature(step, options), device)
        return FunctionStep(self.as_callable(step, options), device)


ENGINE = TensorFlowEngine()
