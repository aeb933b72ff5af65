"""The adapter for JAX."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from tfqueues._specs.conversion import Array
from tfqueues._specs.tensors import check_jax_integer_range, is_numeric, make_aligned_copy
from tfqueues.errors import InvalidArgumentError
from tfqueues.sessions._device import Device
from tfqueues.sessions._engines._base import DeviceCopier, Engine, Step
from tfqueues.sessions._options import ModelOptions


def _get_jax_devices() -> dict[Device, Any]:
    """Map each `Device` to its JAX object. The default device is first."""
    groups = (jax.local_devices(), jax.local_devices(backend="cpu"))
    return {
        Device(jax_device.platform, index): jax_device
        for group in groups
        for index, jax_device in enumerate(group)
    }


class JaxCopier(DeviceCopier):
    """Places arrays on one device, or shards them over several along axis 0."""

    def __init__(self, device: Device, jax_devices: list[Any]) -> None:
        super().__init__(device)
        self._jax_devices = set(jax_devices)
        self._replicated_sharding = self._row_sharding = jax_devices[0]
        if len(jax_devices) > 1:
            mesh = jax.sharding.Mesh(np.array(jax_devices), ("batch",))
            self._replicated_sharding = jax.sharding.NamedSharding(
                mesh, jax.sharding.PartitionSpec()
            )
            self._row_sharding = jax.sharding.NamedSharding(
                mesh, jax.sharding.PartitionSpec("batch")
            )

    def put_array(self, array: Array) -> Any:
        if not is_numeric(array):
            return array
        if not array.dtype.isnative:
            array = make_aligned_copy(array)
        if array.dtype.kind in "iu":
            check_jax_integer_range(array)
        return self._put_on_device(array)

    def move_tensor(self, tensor: Any) -> Any:
        is_on_device = tensor.committed and tensor.devices() == self._jax_devices
        return tensor if is_on_device else self._put_on_device(tensor)

    def _put_on_device(self, value: Any) -> Any:
        is_divisible = value.ndim and value.shape[0] % len(self._jax_devices) == 0
        # On the CPU, `device_put` shares aligned memory as DLPack does, and also accepts bfloat16.
        return jax.device_put(
            value, self._row_sharding if is_divisible else self._replicated_sharding
        )

    def make_fence(self, tensors: list[Any]) -> Callable[[], object]:
        return partial(jax.block_until_ready, tensors)


def _call_on_device(jax_device: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    with jax.default_device(jax_device):
        return fn(*args, **kwargs)


class JaxEngine(Engine):
    name = "jax"
    supports_sharding = True
    has_mutable_inputs = False

    def list_devices(self) -> list[Device]:
        return list(_get_jax_devices())

    def get_default_device(self) -> Device:
        configured_device = jax.config.jax_default_device
        return (
            super().get_default_device()
            if configured_device is None
            else self.find_device(configured_device)
        )

    def as_device(self, device: Any) -> Device:
        matches = (name for name, jax_device in _get_jax_devices().items() if jax_device is device)
        return next(matches, None) or super().as_device(device)

    def make_copiers(self, devices: list[Device]) -> list[DeviceCopier]:
        if len(set(devices)) < len(devices) or len({device.kind for device in devices}) > 1:
            raise InvalidArgumentError(
                f"JAX shards over distinct devices of the same type, "
                f"got {', '.join(map(str, devices))}."
            )
        jax_devices = _get_jax_devices()
        return [JaxCopier(devices[0], [jax_devices[device] for device in devices])]

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, jax.Array)

    def to_host(self, tensor: Any) -> Any:
        is_random_key = jax.dtypes.issubdtype(tensor.dtype, jax.dtypes.extended)
        return tensor if is_random_key else np.asarray(tensor)

    def take_snapshot(self, tensor: Any) -> Any:
        return tensor.copy().block_until_ready()  # A later step may donate `tensor`.

    def copy_tensor(self, tensor: Any) -> Any:
        # On the CPU, `tensor` may share the memory of a NumPy array that is about to change.
        is_on_cpu = any(device.platform == "cpu" for device in tensor.devices())
        return tensor.copy().block_until_ready() if is_on_cpu else tensor.copy()

    def load_step(self, step: Any, device: Device, options: ModelOptions) -> Step:
        fn = self.as_callable(step, options)
        if device == self.get_default_device():
            return Step(fn)
        # A step with no array among its arguments would run on the default device.
        return Step(partial(_call_on_device, _get_jax_devices()[device], fn))


ENGINE = JaxEngine()
