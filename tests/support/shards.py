"""Sharded queues whose shards are any handles, so that their tests need no Ray actors."""

from tfqueues.remote._client.handle import instantiate_handle
from tfqueues.remote._ray._shards import ShardedEndpoint, ShardedQueueHandle


def combine_shards(handles):
    endpoint = ShardedEndpoint(
        [handle._endpoint for handle in handles], [handle._token for handle in handles]
    )
    queue = instantiate_handle(ShardedQueueHandle, endpoint, handles[0]._metadata)
    queue._retained_resource = handles
    return queue
