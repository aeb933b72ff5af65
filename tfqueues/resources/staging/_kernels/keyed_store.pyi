from collections.abc import Callable
from typing import Any, TypeVar

from typing_extensions import disjoint_base

from tfqueues.resources.staging._kernels.store import StagingStore

_Result = TypeVar("_Result")

@disjoint_base
class KeyedStore(StagingStore):
    def list_incomplete(self) -> list[tuple[Any, float, list[int]]]: ...
    def expire(
        self, seconds: float, create_result: Callable[[Any, float, dict[int, Any]], _Result]
    ) -> list[_Result]: ...
