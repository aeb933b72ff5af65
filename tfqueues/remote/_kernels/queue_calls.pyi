from collections.abc import Callable
from typing import Any

from tfqueues._specs.padding import Padding
from tfqueues.resources import QueueBase
from tfqueues.resources.queues._kernels.lease import Lease
from tfqueues.resources.queues._kernels.store import QueueStore

def start_leased_dequeue(
    method: Callable[..., Any],
    timeout_index: int,
    queue: QueueBase,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any: ...
def list_serials(lease: Lease) -> list[int]: ...
def count_enqueued(call: object) -> int: ...
def get_padding(store: QueueStore) -> Padding: ...
def count_available(store: QueueStore) -> tuple[int, bool]: ...
