from typing import Any, final

from tfqueues._kernels.storage.layout import Layout
from tfqueues._kernels.storage.memory import MemoryBlock
from tfqueues._kernels.waiting.resource import Resource
from tfqueues._specs.element import ElementSpec
from tfqueues._specs.padding import Padding
from tfqueues._specs.queue_options import QueueOptions

@final
class ReceivedBlock:
    def __new__(cls, block: MemoryBlock) -> ReceivedBlock: ...

@final
class QueueStore(Resource):
    feed_registry: Any
    def __init__(
        self, spec: ElementSpec, padding: Padding, queue_options: QueueOptions
    ) -> None: ...
    @property
    def spec(self) -> ElementSpec: ...
    @property
    def cancelled(self) -> bool: ...
    @property
    def layout(self) -> Layout: ...
    @property
    def order_name(self) -> str: ...
    def set_limits_suspended(self, is_suspended: bool) -> None: ...
    def get_counts(self) -> dict[str, Any]: ...
