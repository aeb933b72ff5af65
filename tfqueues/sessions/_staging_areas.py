"""The public staging areas, and the stager that stores their components on a device."""

import math
from typing import Any

import numpy as np

from tfqueues._specs.component import Component
from tfqueues._specs.dtypes import as_dtype
from tfqueues._specs.element import ElementSpec
from tfqueues._specs.shapes import is_shape_compatible
from tfqueues._specs.tensors import is_numeric
from tfqueues.errors import InvalidArgumentError
from tfqueues.resources.staging._areas import MapStagingAreaBase, StagingAreaBase, make_staging_spec
from tfqueues.resources.staging._components import make_limits
from tfqueues.sessions._placement import make_placement
from tfqueues.sessions._transfer.batch_transfer import BatchTransfer
from tfqueues.sessions._transfer.copy_policy import COPY_EVERYTHING

# The other engines' tensors are checked and converted on the host.
_ENGINES_WITH_DEVICE_COPIES = ("torch", "jax")


class EngineDeviceStager:
    """Copies numeric components to a device. Strings and objects stay on the host."""

    def __init__(self, spec: ElementSpec, device: Any, engine: str | None) -> None:
        self._placement = make_placement(device, engine)
        if self._placement.splits_batches:
            raise InvalidArgumentError(f"{spec.display_name}: expected one device, got {device!r}.")
        self._engine = self._placement.engine
        self._components = spec.components
        self._is_numeric = [
            is_numeric(np.empty(0, component.storage_dtype)) for component in spec.components
        ]

    def __str__(self) -> str:
        return f"{', '.join(map(str, self._placement.devices))} of {self._engine.name}"

    def is_on_device(self, index: int) -> bool:
        return self._is_numeric[index]

    def copy_to_device(self, index: int, value: Any) -> tuple[BatchTransfer, int]:
        component, engine = self._components[index], self._engine
        is_tensor = engine.is_tensor(value)
        if (
            is_tensor
            and engine.name in _ENGINES_WITH_DEVICE_COPIES
            and _matches_component(component, value)
        ):
            value = value.detach() if engine.name == "torch" else value
        else:
            value = component.convert(engine.to_host(value) if is_tensor else value)
        transfer = self._placement.send_batch(value, COPY_EVERYTHING)
        transfer.finish()
        return transfer, math.prod(value.shape) * component.dtype.itemsize

    def get_tensor(self, transfer: BatchTransfer, needs_copy: bool, /) -> Any:
        tensor = self._placement.receive_batch(transfer)
        return self._placement.stage_batch(tensor, COPY_EVERYTHING) if needs_copy else tensor


def _make_stager(spec: ElementSpec, device: Any, engine: str | None) -> EngineDeviceStager | None:
    return None if device is None and engine is None else EngineDeviceStager(spec, device, engine)


def _matches_component(component: Component, tensor: Any) -> bool:
    return as_dtype(tensor.dtype) == component.dtype and is_shape_compatible(
        component.shape, tuple(tensor.shape)
    )


class StagingArea(StagingAreaBase):
    """A thread-safe FIFO buffer with `peek` and `clear`, which can store elements on a device.

    Args:
        dtypes: A list with the dtype of each component.
        shapes: A list with the shape of each component. None accepts any shapes.
        names: A list with the name of each component. If passed, elements are dicts.
        shared_name: Areas of this process with the same `shared_name` share their contents.
        capacity: The maximum number of elements. 0 or None means no limit.
        memory_limit: The maximum total size of the elements in bytes. 0 or None means no limit.
        device: The device that stores the numeric components, as a name, a `Device` or an engine's
            device object. If `device` or `engine` is passed, `put` copies those components to the
            device, and reads return the engine's tensors. Otherwise they are NumPy arrays.
        engine: The name of the engine whose tensors are stored. None selects the engine of the
            device object, or else the only imported engine, or else NumPy.
        name: The name in error messages and reports.

    Raises:
        InvalidArgumentError: An argument is invalid, `device` is a list, or the arguments differ
            from those of an existing area with the same `shared_name`.
        NotFoundError: The engine is not installed, or has no such device.
        TypeError: An argument has the wrong type, such as `dtypes` that is not a list.
    """

    def __init__(
        self,
        dtypes: Any,
        shapes: Any = None,
        names: Any = None,
        shared_name: str | None = None,
        capacity: int | None = 0,
        memory_limit: int | None = 0,
        *,
        device: Any = None,
        engine: str | None = None,
        name: str = "staging_area",
    ) -> None:
        spec = make_staging_spec(f"StagingArea {name!r}", dtypes, shapes, names)
        limits = make_limits(spec.display_name, capacity=capacity, memory_limit=memory_limit)
        super().__init__(spec, limits, _make_stager(spec, device, engine), name, shared_name)


class MapStagingArea(MapStagingAreaBase):
    """A thread-safe map from int64 keys to elements, whose components are put and read separately.

    Args:
        dtypes: A list with the dtype of each component.
        shapes: A list with the shape of each component. None accepts any shapes.
        names: A list with the name of each component. If passed, elements are dicts.
        shared_name: Areas of this process with the same `shared_name` share their contents.
        ordered: Whether `get` without a key returns the entry with the smallest key.
        capacity: The maximum number of complete entries. 0 or None means no limit.
        memory_limit: The maximum total size of all entries in bytes. 0 or None means no limit.
        max_incomplete: The maximum number of incomplete entries. 0 or None means no limit.
        device: The device that stores the numeric components, as a name, a `Device` or an engine's
            device object. If `device` or `engine` is passed, `put` copies those components to the
            device, and reads return the engine's tensors. Otherwise they are NumPy arrays.
        engine: The name of the engine whose tensors are stored. None selects the engine of the
            device object, or else the only imported engine, or else NumPy.
        name: The name in error messages and reports.

    Raises:
        InvalidArgumentError: An argument is invalid, `device` is a list, or the arguments differ
            from those of an existing area with the same `shared_name`.
        NotFoundError: The engine is not installed, or has no such device.
        TypeError: An argument has the wrong type, such as `dtypes` that is not a list.
    """

    def __init__(
        self,
        dtypes: Any,
        shapes: Any = None,
        names: Any = None,
        shared_name: str | None = None,
        ordered: bool = False,
        capacity: int | None = 0,
        memory_limit: int | None = 0,
        *,
        max_incomplete: int | None = 0,
        device: Any = None,
        engine: str | None = None,
        name: str = "map_staging_area",
    ) -> None:
        spec = make_staging_spec(f"MapStagingArea {name!r}", dtypes, shapes, names)
        limits = make_limits(
            spec.display_name,
            capacity=capacity,
            memory_limit=memory_limit,
            max_incomplete=max_incomplete,
        )
        stager = _make_stager(spec, device, engine)
        super().__init__(spec, limits, stager, name, shared_name, bool(ordered))
