from collections.abc import Callable
from typing import Any

from tfqueues.resources.queues._kernels.store import QueueStore

def try_enqueue_and_acknowledge(
    store: QueueStore, element: Any, acknowledge: Callable[[], object]
) -> bool: ...
