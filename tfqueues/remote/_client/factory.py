"""`make_handle`, which selects the handle class for a resource."""

from tfqueues.remote._client.connection import Endpoint
from tfqueues.remote._client.handle import BatcherHandle, Handle, instantiate_handle
from tfqueues.remote._client.queue_handle import QueueHandle
from tfqueues.remote._client.sample_handle import SampleStoreHandle
from tfqueues.remote._protocol import ResourceMetadata


def make_handle(endpoint: Endpoint, metadata: ResourceMetadata) -> Handle:
    """Return a handle of the resource that `metadata` describes."""
    base_class: type[Handle] = Handle
    if metadata.queue is not None:
        base_class = QueueHandle
    elif metadata.is_batcher:
        base_class = BatcherHandle
    elif metadata.sample_schema is not None:
        base_class = SampleStoreHandle
    return instantiate_handle(base_class, endpoint, metadata)
