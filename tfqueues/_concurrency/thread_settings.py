"""The engines' thread-local settings, which workers inherit from their caller.

Nothing here imports an engine or initializes CUDA.
"""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from tfqueues._concurrency.cuda_driver import relax_capture_mode

Result = TypeVar("Result")

_JAX_OPTION_NAMES = ("enable_x64", "default_device")


def bind_thread_settings(function: Callable[[], Result]) -> Callable[[], Result]:
    """Return `function`, bound to the calling thread's settings, for another thread to call.

    The settings are JAX's `enable_x64` and `default_device`, and PyTorch's current CUDA device
    and stream. With the same stream, the GPU work of both threads runs in the order of issue.
    """
    jax_overrides, cuda = _get_jax_overrides(), _get_initialized_cuda()
    if cuda is None and not jax_overrides:
        return function
    cuda_stream = None if cuda is None else _get_inheritable_stream(cuda)
    return partial(_call_with_settings, function, jax_overrides, cuda_stream)


def _get_jax_option(name: str) -> Any:
    """Return the JAX option, or None if JAX is not imported or is still being imported."""
    option = getattr(sys.modules.get("jax"), name, None)
    return option if hasattr(option, "get_global") else None


def _get_jax_overrides() -> list[tuple[Any, Any]]:
    """Return each option that this thread overrides, with its value. Others stay global."""
    if "jax" not in sys.modules:
        return []
    return [
        (option, option.value)
        for option in map(_get_jax_option, _JAX_OPTION_NAMES)
        if option is not None and option.value != option.get_global()
    ]


def _get_initialized_cuda() -> Any:
    """Return the module `torch.cuda` if this process has initialized it, else None."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda if cuda is not None and cuda.is_initialized() else None


def _get_inheritable_stream(cuda: Any) -> Any:
    # On a capturing stream, a worker's operations would become part of the caller's graph.
    return cuda.default_stream() if cuda.is_current_stream_capturing() else cuda.current_stream()


def _call_with_settings(
    function: Callable[[], Result], jax_overrides: list[tuple[Any, Any]], cuda_stream: Any
) -> Result:
    with ExitStack() as stack:
        for option, value in jax_overrides:
            stack.enter_context(option(value))
        if cuda_stream is not None:
            stack.enter_context(relax_capture_mode())
            cuda = sys.modules["torch"].cuda
            # This also selects the device and creates its context, so it is skipped if possible.
            # It is not undone: every later call on this thread selects its own stream.
            if cuda.current_stream() != cuda_stream:
                cuda.set_stream(cuda_stream)
        return function()


@dataclass(frozen=True)
class ProcessSettings:
    """The caller's settings for a worker process. None means that the engine is not in use.

    Unpickling applies them, so that they hold for the JAX arrays that are unpickled next.
    """

    jax_enable_x64: bool | None
    cuda_device_index: int | None

    def apply_to_process(self) -> None:
        if self.jax_enable_x64 is not None:
            os.environ["JAX_ENABLE_X64"] = str(self.jax_enable_x64)  # JAX reads it on import.
            if (option := _get_jax_option("enable_x64")) is not None:
                sys.modules["jax"].config.update(option.name, self.jax_enable_x64)
                # A forked worker inherits the override of the thread that forked it.
                option.set_local(self.jax_enable_x64)
        if self.cuda_device_index is not None and (torch := sys.modules.get("torch")):
            # Deferred until the worker initializes CUDA, which most workers never do.
            torch.cuda._lazy_call(partial(_select_cuda_device, self.cuda_device_index))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.apply_to_process()


def get_process_settings() -> ProcessSettings:
    option, cuda = _get_jax_option("enable_x64"), _get_initialized_cuda()
    return ProcessSettings(
        None if option is None else option.value, None if cuda is None else cuda.current_device()
    )


def _select_cuda_device(index: int) -> None:
    cuda = sys.modules["torch"].cuda
    if index < cuda.device_count():  # A Ray worker sees only the GPUs that were assigned to it.
        cuda.set_device(index)
