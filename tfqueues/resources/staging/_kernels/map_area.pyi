from collections.abc import Sequence
from typing import Any, SupportsIndex, TypeAlias, final

from typing_extensions import disjoint_base

from tfqueues._specs.element import ElementSpec
from tfqueues.resources.staging._components import DeviceStager, StagingLimits
from tfqueues.resources.staging._kernels.keyed_store import KeyedStore

_Selection: TypeAlias = Sequence[SupportsIndex] | Sequence[str]

@final
class MapStagingStore(KeyedStore):
    def requeue(self, key: int, indices: Any, values: tuple[Any, ...], serial: int) -> None: ...
    def __init__(
        self,
        spec: ElementSpec,
        limits: StagingLimits,
        device_stager: DeviceStager | None,
        ordered: bool,
    ) -> None: ...
    def load(self, saved_records: Any) -> None: ...
    def clear(self) -> None: ...

@disjoint_base
class MapStagingAreaCore:
    def __init__(self, store: MapStagingStore) -> None: ...
    @property
    def _store(self) -> MapStagingStore: ...
    def put(
        self,
        key: SupportsIndex,
        vals: Any,
        indices: Sequence[SupportsIndex] | None = None,
        timeout: float | None = None,
    ) -> None: ...
    def get(
        self,
        key: SupportsIndex | None = None,
        indices: _Selection | None = None,
        timeout: float | None = None,
    ) -> tuple[int, Any]: ...
    def peek(
        self, key: SupportsIndex, indices: _Selection | None = None, timeout: float | None = None
    ) -> Any: ...
    def size(self) -> int: ...
