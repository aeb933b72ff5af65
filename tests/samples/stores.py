"""Sample stores for tests: the usual declaration, and shards that need no Ray actors."""

from support.waiting import TIMEOUT_SECONDS

import tfqueues as tfq
from tfqueues.remote._client.handle import instantiate_handle
from tfqueues.remote._ray._sample_shards import ShardedSampleStoreHandle
from tfqueues.remote._ray._shards import ShardedEndpoint

COLUMNS = {"response": ("int64", (None,)), "reward": ("float32", ())}
TASKS = {"score": ["response"], "train": ["response", "reward"]}


def make_store(capacity=64, group_size=2, tasks=TASKS, **options):
    sizes = group_size and {"train": group_size}
    return tfq.SampleStore(capacity, COLUMNS, tasks, group_size=sizes, **options)


def make_train_store(capacity=64, group_size=2, **options):
    """Return a store whose only task is "train", which reads "response"."""
    return make_store(capacity, group_size, {"train": ["response"]}, **options)


def combine_store_shards(handles):
    endpoint = ShardedEndpoint(
        [handle._endpoint for handle in handles], [handle._token for handle in handles]
    )
    store = instantiate_handle(ShardedSampleStoreHandle, endpoint, handles[0]._metadata)
    store._retained_resource = handles
    return store


def make_responses(*numbers):
    """Return a response of one token for each number."""
    return {"response": [[number] for number in numbers]}


def get_numbers(batch):
    return [int(row[0]) for row in batch["response"]]


def take_numbers(store, task="train", *args, **kwargs):
    """Take and finish the ready rows, and return their first tokens."""
    with store.take_samples(task, *args, **{"timeout": TIMEOUT_SECONDS, **kwargs}) as batch:
        return get_numbers(batch)


def score_all(store):
    with store.take_samples("score", timeout=TIMEOUT_SECONDS) as batch:
        store.update_samples(batch.keys, {"reward": get_numbers(batch)})
