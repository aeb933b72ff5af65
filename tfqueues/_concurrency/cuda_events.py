"""Orders a CUDA stream that reads PyTorch tensors after the stream that wrote them."""

import sys
import weakref
from typing import Any

from tfqueues._concurrency.cuda_driver import relax_capture_mode


def synchronize_event(event: Any) -> None:
    with relax_capture_mode():
        event.synchronize()


def wait_for_event(event: Any, producer_stream: Any) -> None:
    """Make the later work of the current stream wait for `event`."""
    cuda = sys.modules["torch"].cuda
    consumer_stream = cuda.current_stream(producer_stream.device)
    if consumer_stream == producer_stream:
        return
    if cuda.is_current_stream_capturing():  # A graph cannot depend on an earlier event.
        synchronize_event(event)
    else:
        consumer_stream.wait_event(event)


class CudaEventRegistry:
    """Keeps an event for each CUDA tensor that a resource has stored by reference.

    Attributes:
        events: By the `id` of a live tensor, its latest event on each stream that stored it.
    """

    def __init__(self) -> None:
        self.events: dict[int, dict[Any, Any]] = {}

    def record_events(self, tensors: list[Any]) -> None:
        """Record that the work that writes `tensors` has been issued to the current streams."""
        torch = sys.modules["torch"]
        cuda_tensors = [tensor for tensor in tensors if tensor.is_cuda]
        # An event that is recorded during a capture would be part of the graph.
        if (
            not (cuda_tensors and torch.cuda.is_initialized())
            or torch.cuda.is_current_stream_capturing()
        ):
            return
        events_by_device: dict[int, dict[Any, Any]] = {}
        for tensor in cuda_tensors:
            if (device_index := tensor.get_device()) not in events_by_device:
                stream = torch.cuda.current_stream(device_index)
                events_by_device[device_index] = {stream: stream.record_event()}
            if id(tensor) not in self.events:
                weakref.finalize(tensor, self.events.pop, id(tensor), None).atexit = False
            self.events.setdefault(id(tensor), {}).update(events_by_device[device_index])

    def wait_for_events(self, tensors: list[Any]) -> None:
        """Make `tensors` safe to use on the current streams."""
        torch = sys.modules["torch"]
        if not torch.cuda.is_initialized():  # The process was forked.
            return
        current_streams: dict[int, Any] = {}
        producer_streams: dict[Any, Any] = {}
        for tensor in tensors:
            for stream, event in self.events.get(id(tensor), {}).copy().items():
                if (device_index := stream.device_index) not in current_streams:
                    current_streams[device_index] = torch.cuda.current_stream(device_index)
                if stream == current_streams[device_index]:
                    continue
                producer_streams[event] = stream
                # Otherwise `stream` could reuse the memory while the consumer still reads it.
                if tensor.is_cuda and tensor.layout == torch.strided:
                    tensor.record_stream(current_streams[device_index])
        for event, stream in producer_streams.items():
            wait_for_event(event, stream)
