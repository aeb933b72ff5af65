from typing import final

from tfqueues._kernels.storage.column import Column
from tfqueues._kernels.waiting.resource import BroadcastResource
from tfqueues._specs.component import Component
from tfqueues._specs.conversion import Array

@final
class ElementShapes:
    def __init__(self, common_shape: tuple[int, ...] | None) -> None: ...
    @property
    def common_shape(self) -> tuple[int, ...] | None: ...

@final
class TensorArrayStore(BroadcastResource):
    def __init__(
        self,
        component: Component,
        zero: Array,
        size: int,
        is_dynamic: bool,
        clear_after_read: bool,
        infer_shape: bool,
    ) -> None: ...
    @property
    def column(self) -> Column: ...
    @property
    def shapes(self) -> ElementShapes: ...
    @property
    def shape_prefix(self) -> tuple[int, ...]: ...
    @property
    def size(self) -> int: ...
    @property
    def stored_count(self) -> int: ...
    @property
    def is_dynamic(self) -> bool: ...
    def create_gradient(
        self, component: Component, shape_prefix: tuple[int, ...]
    ) -> TensorArrayStore: ...
    def register_gradient(self, source: str, gradient: TensorArrayStore) -> TensorArrayStore: ...
    def count_blocked_readers(self) -> int: ...
