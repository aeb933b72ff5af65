"""The adapter for ONNX Runtime."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from tfqueues._specs.conversion import Array
from tfqueues._specs.tensors import is_numeric, make_aligned_copy
from tfqueues._specs.tree import get_leaves, map_leaves
from tfqueues.errors import UnavailableError
from tfqueues.sessions._device import CPU, Device
from tfqueues.sessions._engines._base import DeviceCopier, Engine, Step
from tfqueues.sessions._model_files import as_model_path, translate_load_errors
from tfqueues.sessions._options import ModelOptions, bind_inputs, check_names
from tfqueues.sessions._transfer.cuda import get_gpu_count

_CUDA_PROVIDER = "CUDAExecutionProvider"
_ONNX_BFLOAT16 = 16


def _as_text(item: Any) -> Any:
    return item.decode() if isinstance(item, bytes) else item


class OnnxCopier(DeviceCopier):
    def put_array(self, array: Array) -> Any:
        if array.dtype.kind in "OSUT":
            # ONNX Runtime would convert bytes with `repr`.
            return np.fromiter(map(_as_text, array.flat), object, array.size).reshape(array.shape)
        if not is_numeric(array):
            return array
        if not (array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative):
            array = make_aligned_copy(array)
        if array.dtype.name == "bfloat16":  # The run copies this tensor to the device.
            host_array = make_aligned_copy(array) if self.has_device_memory else array
            return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(
                host_array.view("u2"), _ONNX_BFLOAT16
            )
        return ort.OrtValue.ortvalue_from_numpy(array, self.device.kind, self.device.index)


class OnnxStep(Step):
    def __init__(self, model: Any, device: Device, options: ModelOptions) -> None:
        options.check_supported("an ONNX model", "feeds", "fetches")
        self._model, self._device = model, device
        inputs = [node.name for node in model.get_inputs()]
        outputs = [node.name for node in model.get_outputs()]
        self._feeds = inputs if options.feeds is None else options.feeds
        self._fetches = options.fetches
        if options.fetches is None:
            self._fetches = outputs[0] if len(outputs) == 1 else {name: name for name in outputs}
        self._output_names = list(dict.fromkeys(get_leaves(self._fetches)))
        optional_inputs = [node.name for node in model.get_overridable_initializers()]
        check_names(get_leaves(self._feeds), inputs + optional_inputs, "input")
        check_names(self._output_names, outputs, "output")

    def call(self, args: Sequence[Any], kwargs: dict[Any, Any], keep_on_device: bool) -> Any:
        inputs = bind_inputs(self._feeds, args, kwargs)
        values = (
            self._run_with_binding(inputs)
            if keep_on_device
            else self._model.run(self._output_names, inputs)
        )
        return map_leaves(dict(zip(self._output_names, values, strict=True)).get, self._fetches)

    def _run_with_binding(self, inputs: dict[str, Any]) -> Any:
        """Run with an I/O binding, because `run` always copies its outputs to the host."""
        binding = self._model.io_binding()
        for name, value in inputs.items():
            if isinstance(value, ort.OrtValue):
                binding.bind_ortvalue_input(name, value)
            else:
                binding.bind_cpu_input(name, np.asarray(value))
        for name in self._output_names:
            binding.bind_output(name, self._device.kind, self._device.index)
        self._model.run_with_iobinding(binding)
        binding.synchronize_outputs()
        # Outputs reference the binding, whose inputs would keep all earlier outputs alive.
        binding.clear_binding_inputs()
        return binding.get_outputs()


class OnnxEngine(Engine):
    name = "onnxruntime"
    has_mutable_inputs = False

    def list_devices(self) -> list[Device]:
        count = get_gpu_count() if _CUDA_PROVIDER in ort.get_available_providers() else 0
        return [CPU, *(Device("cuda", index) for index in range(count))]

    def make_copier(self, device: Device) -> DeviceCopier:
        return OnnxCopier(device)

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, ort.OrtValue)

    def to_host(self, tensor: Any) -> Any:
        array = tensor.numpy()
        # On the CPU, `array` is a view of `tensor`, which may be the caller's input.
        return array if array.flags.owndata else array.copy()

    def copy_tensor(self, tensor: Any) -> Any:
        _, device_index = tensor.__dlpack_device__()
        device_type = tensor.device_name().lower()
        return ort.OrtValue.ortvalue_from_numpy(self.to_host(tensor), device_type, device_index)

    def get_model_devices(self, model: Any) -> list[Device]:
        if not isinstance(model, ort.InferenceSession):
            return []
        if _CUDA_PROVIDER not in model.get_providers():
            return [CPU]
        return [
            Device("cuda", int(model.get_provider_options()[_CUDA_PROVIDER].get("device_id", 0)))
        ]

    def load_step(self, step: Any, device: Device, options: ModelOptions) -> Step:
        if (path := as_model_path(step)) is not None:
            step = self._load_model(path, device)
        if isinstance(step, ort.InferenceSession):
            return OnnxStep(step, device, options)
        return super().load_step(step, device, options)

    def _load_model(self, path: Path, device: Device) -> Any:
        provider = (
            "CPUExecutionProvider"
            if device == CPU
            else (_CUDA_PROVIDER, {"device_id": device.index})
        )
        with translate_load_errors(path, "an ONNX model"):
            model = ort.InferenceSession(path, providers=[provider])
        if self.get_model_devices(model) != [device]:
            raise UnavailableError(
                f"ONNX Runtime could not start {_CUDA_PROVIDER} on {device} for {path}, "
                f"and fell back to {model.get_providers()[0]}. See its log for the cause."
            )
        model.disable_fallback()  # Otherwise a failed run would also fall back to the CPU.
        return model


ENGINE = OnnxEngine()
