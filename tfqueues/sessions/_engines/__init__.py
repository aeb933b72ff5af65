"""The engine adapters. Each adapter is imported, with its engine, on first use."""

import importlib
import sys

from tfqueues.errors import InvalidArgumentError, NotFoundError
from tfqueues.sessions._device import CPU, Device
from tfqueues.sessions._engines._base import Engine
from tfqueues.sessions._transfer.cuda import get_gpu_count

ENGINE_NAMES = ("numpy", "torch", "jax", "tensorflow", "onnxruntime")


def load_engine(name: str) -> Engine:
    """Import the engine called `name`, and return its adapter."""
    if name not in ENGINE_NAMES:
        raise InvalidArgumentError(
            f"engine must be one of {', '.join(ENGINE_NAMES)}; got {name!r}."
        )
    if name == "numpy":
        return Engine()
    try:
        engine: Engine = importlib.import_module(f"{__name__}._{name}").ENGINE
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        raise NotFoundError(f"{name} is not installed: pip install 'tfqueues[{name}]'.") from error
    return engine


def list_devices(engine: str | None = None) -> list[Device]:
    """List the devices that an engine can use.

    Args:
        engine: `"numpy"`, `"torch"`, `"jax"`, `"tensorflow"` or `"onnxruntime"`, which is
            imported if necessary. None imports no engine.

    Returns:
        The engine's devices. If `engine` is None, a sorted list of the CPU, the CUDA driver's
        GPUs, and the devices of every engine that is already imported.

    Raises:
        InvalidArgumentError: `engine` is not the name of an engine.
        NotFoundError: The engine is not installed.
    """
    if engine is not None:
        return load_engine(engine).list_devices()
    devices = {CPU, *(Device("cuda", index) for index in range(get_gpu_count()))}
    for name in filter(sys.modules.get, ENGINE_NAMES):
        devices.update(load_engine(name).list_devices())
    return sorted(devices)
