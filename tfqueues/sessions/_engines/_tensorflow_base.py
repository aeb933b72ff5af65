"""The device handling that TensorFlow's eager and graph adapters share."""

from typing import Any

import tensorflow as tf

from tfqueues.sessions._device import Device
from tfqueues.sessions._engines._base import Engine


def get_device_name(device: Device) -> str:
    return f"/device:{'GPU' if device.kind == 'cuda' else device.kind.upper()}:{device.index}"


class TensorFlowEngineBase(Engine):
    name = "tensorflow"
    has_mutable_inputs = False

    def list_devices(self) -> list[Device]:
        return [self.as_device(device) for device in tf.config.list_logical_devices()]

    def get_default_device(self) -> Device:
        return max(self.list_devices(), key=lambda device: device.kind == "cuda")

    def as_device(self, device: Any) -> Device:
        if isinstance(device, tf.config.LogicalDevice | tf.config.PhysicalDevice):
            device = device.name.replace("physical_device", "device")
        elif isinstance(device, tf.DeviceSpec):
            device = device.to_string()
        return super().as_device(device)
