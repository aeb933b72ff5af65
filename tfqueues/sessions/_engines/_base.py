"""The base classes of an engine adapter, which are also the adapter for NumPy."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from tfqueues._specs.conversion import Array
from tfqueues.errors import InvalidArgumentError, NotFoundError
from tfqueues.sessions._device import CPU, Device, parse_device
from tfqueues.sessions._options import ModelOptions


class DeviceCopier:
    """Places arrays on one device. All methods except `record_use` may run on a prefetch thread.

    Attributes:
        has_device_memory: Whether a tensor is independent of the host array once its fence has
            returned. Otherwise the tensor may share the array's memory.
    """

    def __init__(self, device: Device) -> None:
        self.device = device
        self.has_device_memory = device.kind != "cpu"

    def put_array(self, array: Array) -> Any:
        """Start to convert `array` to a tensor. Return `array` if no tensor can hold its dtype."""
        return array

    def move_tensor(self, tensor: Any) -> Any:
        """Start to move one of the engine's tensors to the device."""
        return tensor

    def make_fence(self, tensors: list[Any]) -> Callable[[], object]:
        """Return a function that blocks until the copies to `tensors` have read host memory."""
        return lambda: None

    def record_event(self) -> Callable[[], object]:
        """Return a function that orders its caller after the device work issued so far.

        This is for tensors that were on the device already, and that another thread will use.
        """
        return lambda: None

    def record_use(self, tensor: Any) -> None:
        """Keep the memory of `tensor` allocated until the calling thread's device work ends."""


class Step:
    """A loaded step, which is called with staged tensors."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn = fn

    def call(self, args: Sequence[Any], kwargs: dict[Any, Any], keep_on_device: bool) -> Any:
        return self.fn(*args, **kwargs)

    def get_graph_session(self) -> Any:
        """Return the `tf.compat.v1.Session` that executes partial runs."""
        raise InvalidArgumentError(
            "Partial runs need a step that is a tf.compat.v1.Session or a GraphDef."
        )

    def close(self) -> None:
        """Release the objects that loading created. Objects from the caller stay open."""


class Engine:
    """Adapter for one engine's devices, tensors and models.

    Attributes:
        name: The value of the `engine` argument that selects this adapter.
        supports_sharding: Whether one call of a step runs on several devices.
        has_mutable_inputs: Whether a step may update its inputs in place. If so, inputs share the
            caller's memory, and results are checked for aliasing. The other engines assume that
            inputs never change, and receive copies.
    """

    name = "numpy"
    supports_sharding = False
    has_mutable_inputs = True

    def list_devices(self) -> list[Device]:
        return [CPU]

    def get_default_device(self) -> Device:
        return self.list_devices()[0]

    def as_device(self, device: Any) -> Device:
        """Convert a device name, or the engine's own device object, to a `Device`."""
        if not isinstance(device, str):
            raise TypeError(f"{device!r} is not a device of the {self.name} engine.")
        return parse_device(device)

    def find_device(self, device: Any) -> Device:
        """Convert `device` to a `Device`. Raise `NotFoundError` if the engine cannot use it."""
        requested = device if isinstance(device, Device) else self.as_device(device)
        if requested not in (available := self.list_devices()):
            hint = " Pass engine= to select another engine." if self.name == "numpy" else ""
            raise NotFoundError(
                f"The {self.name} engine has no device {requested}; "
                f"available devices: {', '.join(map(str, available))}.{hint}"
            )
        return requested

    def make_copiers(self, devices: list[Device]) -> list[DeviceCopier]:
        return [self.make_copier(device) for device in devices]

    def make_copier(self, device: Device) -> DeviceCopier:
        return DeviceCopier(device)

    def is_tensor(self, value: object) -> bool:
        """Return whether `value` is one of the engine's tensors. A NumPy array never is."""
        return False

    def to_host(self, tensor: Any) -> Any:
        """Convert one of the engine's tensors to NumPy values that no later step modifies."""
        return tensor

    def take_snapshot(self, tensor: Any) -> Any:
        """Return a value that no later step modifies, on the device if possible.

        If it is one of the engine's tensors, `fetch_snapshot` converts it.
        """
        return self.to_host(tensor)

    def fetch_snapshot(self, tensor: Any) -> Any:
        """As `to_host` for a result of `take_snapshot`, without waiting for a later step."""
        return self.to_host(tensor)

    def copy_tensor(self, tensor: Any) -> Any:
        """Return a copy of one of the engine's tensors, on the same device."""
        raise NotImplementedError

    def select_variant(self, step: Any) -> "Engine":
        """Return the variant of this adapter that runs `step`."""
        return self

    def get_model_devices(self, model: Any) -> list[Device]:
        """Return the devices that hold the state of `model`. If none does, it runs on any."""
        return []

    def load_step(self, step: Any, device: Device, options: ModelOptions) -> Step:
        return Step(self.as_callable(step, options))

    def as_callable(self, step: Any, options: ModelOptions) -> Callable[..., Any]:
        """Return `step` after checking that it is a synchronous callable with no model options."""
        if not callable(step):
            raise TypeError(f"The {self.name} engine needs a callable step, got {step!r}.")
        if inspect.iscoroutinefunction(step):
            raise TypeError(
                f"step must not be an `async def`, got {step!r}. "
                "To await a synchronous step, use tfqueues.async_.wrap(session)."
            )
        options.check_supported("a callable step")
        fn: Callable[..., Any] = step
        return fn
