"""The adapter for PyTorch."""

import functools
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch

from tfqueues._concurrency.cuda_driver import relax_capture_mode
from tfqueues._concurrency.cuda_events import synchronize_event, wait_for_event
from tfqueues._specs.conversion import Array, as_host_array
from tfqueues._specs.tensors import is_numeric, share_with_torch
from tfqueues.sessions._device import CPU, Device
from tfqueues.sessions._engines._base import DeviceCopier, Engine


class TorchCopier(DeviceCopier):
    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self.torch_device = torch.device("cpu" if device == CPU else str(device))

    def put_array(self, array: Array) -> Any:
        return self.move_tensor(share_with_torch(array)) if is_numeric(array) else array

    def move_tensor(self, tensor: Any) -> Any:
        return tensor if tensor.device == self.torch_device else tensor.to(self.torch_device)


@functools.cache
def get_copy_stream(device_index: int) -> Any:
    # The allocator caches memory by stream, so each new stream would have an empty cache.
    # PyTorch reuses 32 streams for each priority, and graphs are captured on those of priority 0.
    return torch.cuda.Stream(device_index, priority=-1)


class CudaCopier(TorchCopier):
    """Copies on a side stream, so that a transfer does not wait for the running step."""

    def move_tensor(self, tensor: Any) -> Any:
        if tensor.is_cuda:  # The work that writes `tensor` is on the current stream.
            return super().move_tensor(tensor)
        with torch.cuda.stream(get_copy_stream(self.device.index)):
            return tensor.to(self.torch_device, non_blocking=True)

    def make_fence(self, tensors: list[Any]) -> Callable[[], object]:
        # A blocking event sleeps instead of spinning, which leaves the core to the producers.
        event = torch.cuda.Event(blocking=True)
        event.record(get_copy_stream(self.device.index))
        return functools.partial(synchronize_event, event)

    def record_event(self) -> Callable[[], object]:
        stream = torch.cuda.current_stream(self.torch_device)
        return functools.partial(wait_for_event, stream.record_event(), stream)

    def record_use(self, tensor: Any) -> None:
        # Otherwise the side stream could reuse this memory while the step still reads it.
        if isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided:
            tensor.record_stream(torch.cuda.current_stream(self.torch_device))


class TorchEngine(Engine):
    name = "torch"

    def list_devices(self) -> list[Device]:
        # In PyTorch 2.6, `current_accelerator` raises if there is no accelerator.
        if not (device_count := torch.accelerator.device_count()):
            return [CPU]
        device_type = torch.accelerator.current_accelerator().type
        return [CPU, *(Device(device_type, index) for index in range(device_count))]

    def get_default_device(self) -> Device:
        return self.find_device(torch.get_default_device())

    def as_device(self, device: Any) -> Device:
        name = str(device) if isinstance(device, torch.device) else device
        if name in ("cuda", "gpu") and torch.cuda.is_available():
            return Device("cuda", torch.cuda.current_device())
        return super().as_device(name)

    def make_copier(self, device: Device) -> DeviceCopier:
        return CudaCopier(device) if device.kind == "cuda" else TorchCopier(device)

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, torch.Tensor)

    def to_host(self, tensor: Any) -> Any:
        array = as_host_array(tensor)
        # `tensor` may be a parameter, which the next step updates in place.
        return array.copy() if tensor.is_cpu else array

    def take_snapshot(self, tensor: Any) -> Any:
        if not tensor.is_cuda or tensor.layout != torch.strided:
            return self.to_host(tensor)
        snapshot = tensor.detach().clone()
        synchronize_event(torch.cuda.current_stream(tensor.device).record_event())
        return snapshot

    def fetch_snapshot(self, tensor: Any) -> Any:
        # The copy blocks this thread, so `tensor` is not freed while the side stream reads it.
        with relax_capture_mode(), torch.cuda.stream(get_copy_stream(tensor.device.index)):
            return self.to_host(tensor)

    def copy_tensor(self, tensor: Any) -> Any:
        # A parameter is a model's state, which a step updates in place.
        if isinstance(tensor, torch.nn.Parameter):
            return tensor
        copy = tensor.clone()
        if copy.requires_grad:
            copy.retain_grad()  # The step may read the gradient of its input.
        return copy

    def get_model_devices(self, model: Any) -> list[Device]:
        if not isinstance(model, torch.nn.Module):
            return []
        tensors = chain(model.parameters(), model.buffers())
        return list(map(self.as_device, dict.fromkeys(tensor.device for tensor in tensors)))


ENGINE = TorchEngine()
