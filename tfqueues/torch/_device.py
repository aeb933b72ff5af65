"""Pins the batches of a `DataLoader`, and copies them to a device."""

import copy
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch.utils.data._utils.pin_memory import pin_memory

from tfqueues._concurrency.cuda_events import wait_for_event
from tfqueues.runners._batches.segments import BatchSegment, ConsumerView
from tfqueues.sessions._engines._torch import get_copy_stream
from tfqueues.sessions._transfer.cuda import PINNED_MEMORY, CudaContext, get_cuda_context
from tfqueues.sessions._transfer.host_arrays import find_memory_block


def _list_active_contexts() -> list[CudaContext]:
    indices = filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count()))
    return list(filter(None, map(get_cuda_context, indices)))


class _DeferredRelease:
    """The `on_release` of one pinned segment, which a copy on any stream may still be reading."""

    def __init__(self, released: deque["weakref.ref[BatchSegment]"]) -> None:
        self._released, self._make_reference = released, weakref.ref
        self.contexts: list[CudaContext] = []

    def __call__(self, segment: BatchSegment) -> None:
        self._released.append(self._make_reference(segment))

    def __del__(self) -> None:
        for context in self.contexts:  # The segment is about to be unpinned and unmapped.
            context.synchronize()


class SegmentPinner:
    """Pins the workers' segments in place, and returns them once no GPU can be reading them."""

    def __init__(self, context: CudaContext) -> None:
        self._context = context
        self._active_contexts = [context]
        self._released: deque[weakref.ref[BatchSegment]] = deque()
        self._fences: deque[tuple[list[Callable[[], bool]], list[Any]]] = deque()

    def pin_buffers(self, buffers: list[Any]) -> None:
        for buffer in buffers:
            if isinstance(view := find_memory_block(buffer), ConsumerView):
                if view.segment.on_release is None:
                    view.segment.on_release = release = _DeferredRelease(self._released)
                    release.contexts = self._active_contexts
                PINNED_MEMORY.pin_shared_array(buffer, self._context)

    def recycle_segments(self) -> None:
        if self._released and not torch.cuda.is_current_stream_capturing():
            references = [self._released.popleft() for _ in range(len(self._released))]
            self._active_contexts[:] = _list_active_contexts()
            fences = [context.record_event() for context in self._active_contexts]
            self._fences.append((fences, references))
        while self._fences and all(has_finished() for has_finished in self._fences[0][0]):
            for reference in self._fences.popleft()[1]:
                if (segment := reference()) is not None:
                    segment.mark.value = False


def _map_tensors(move: Callable[[Any], Any], value: Any) -> Any:
    """Apply `move` to each tensor, and to each object other than a mapping that has `to`."""
    if isinstance(value, torch.Tensor):
        return move(value)
    if isinstance(value, Mapping):
        items = {key: _map_tensors(move, item) for key, item in value.items()}
        if not isinstance(value, MutableMapping):
            return type(value)(items)  # type: ignore[call-arg]
        result = copy.copy(value)
        for key, item in items.items():
            result[key] = item
        return result
    if callable(getattr(type(value), "to", None)):
        return move(value)
    if isinstance(value, list | tuple):
        moved = [_map_tensors(move, item) for item in value]
        return type(value)(*moved) if hasattr(value, "_fields") else type(value)(moved)
    if hasattr(type(value), "__dataclass_fields__"):
        result = copy.copy(value)
        for name in value.__dataclass_fields__:
            if hasattr(value, name):
                object.__setattr__(result, name, _map_tensors(move, getattr(value, name)))
        return result
    return value


class StagedBatch:
    """A batch whose copies to a GPU may still be running."""

    def __init__(self, batch: Any, tensors: list[Any], stream: Any) -> None:
        self._batch, self._tensors, self._stream = batch, tensors, stream
        self._event = stream.record_event()

    def finish(self) -> Any:
        """Make the current stream wait for the copies, and return the batch."""
        wait_for_event(self._event, self._stream)
        current_stream = torch.cuda.current_stream(self._stream.device)
        for tensor in self._tensors:  # Otherwise the copy stream could reuse its memory too soon.
            tensor.record_stream(current_stream)
        return self._batch


class BatchStager:
    """Implements the `pin_memory` and `device` arguments.

    Attributes:
        pinner: Pins shared memory in place, if the GPU driver allows that.
    """

    def __init__(self, pins_memory: bool, device: Any) -> None:
        self._device = None if device is None else torch.device(device)
        self._stream = self.pinner = None
        if self._device is not None and self._device.type == "cuda":
            if self._device.index is None:
                self._device = torch.device("cuda", torch.cuda.current_device())
            self._stream, pins_memory = get_copy_stream(self._device.index), True
        self._pins_memory = pins_memory and _can_pin_memory()
        if self._pins_memory and torch.version.cuda and torch.cuda.is_available():
            index = (
                torch.cuda.current_device() if self._stream is None else self._stream.device_index
            )
            if (context := get_cuda_context(index)) and context.can_record_event:
                self.pinner = SegmentPinner(context)

    @property
    def is_needed(self) -> bool:
        return self._pins_memory or self._device is not None

    def start_staging(self, batch: Any) -> Any:
        """Return the pinned or moved batch, or a `StagedBatch`."""
        if self._device is None:
            return pin_memory(batch)
        if self._stream is None:
            return _map_tensors(lambda value: value.to(self._device), batch)
        tensors = []

        def move(value: Any) -> Any:
            if not (type(value) is torch.Tensor and value.is_cpu and value.layout is torch.strided):
                return value.to(self._device)
            with torch.cuda.stream(self._stream):
                tensors.append(_pin_tensor(value).to(self._device, non_blocking=True))
            return tensors[-1]

        return StagedBatch(_map_tensors(move, batch), tensors, self._stream)


def _pin_tensor(tensor: Any) -> Any:
    """Return `tensor` in pinned memory. `pin_memory` rejects an expanded tensor."""
    return tensor.contiguous().pin_memory() if 0 in tensor.stride() else tensor.pin_memory()


def _can_pin_memory() -> bool:
    if not torch.accelerator.is_available():
        reason = "no accelerator is found"
    elif torch.accelerator.current_accelerator().type == "mps":
        reason = "not supported on MPS"
    else:
        return True
    warnings.warn(
        f"'pin_memory' argument is set as true but {reason}, so it is ignored.", stacklevel=2
    )
    return False
