from typing import Self, final

from tfqueues.resources.queues._kernels.store import QueueStore

@final
class Lease:
    def __new__(cls, store: QueueStore, copy: bool) -> Self: ...
    def restore(self) -> None: ...

def requeue_records(store: QueueStore, source: QueueStore) -> None: ...
