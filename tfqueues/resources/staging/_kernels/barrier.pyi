from collections.abc import Sequence
from typing import Any, SupportsIndex, final

from typing_extensions import disjoint_base

from tfqueues._specs.conversion import Array
from tfqueues._specs.element import ElementSpec
from tfqueues.resources.staging._components import BarrierBatch, StagingLimits
from tfqueues.resources.staging._kernels.keyed_store import KeyedStore

@final
class BarrierStore(KeyedStore):
    def __init__(self, spec: ElementSpec, limits: StagingLimits) -> None: ...
    def get_insert_state(self) -> tuple[Any, ...]: ...
    def load(self, saved_records: Any, insert_state: Any) -> None: ...
    def close_to_new_keys(self) -> None: ...

@disjoint_base
class BarrierCore:
    def __init__(self, store: BarrierStore) -> None: ...
    @property
    def _store(self) -> BarrierStore: ...
    def insert_many(
        self, component_index: SupportsIndex, keys: Sequence[str | bytes] | Array, values: Any
    ) -> None: ...
    def take_many(
        self,
        num_elements: SupportsIndex,
        allow_small_batch: bool = False,
        timeout: float | None = None,
    ) -> BarrierBatch: ...
    def ready_size(self) -> int: ...
