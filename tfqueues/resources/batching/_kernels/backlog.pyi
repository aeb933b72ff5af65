from collections.abc import Hashable
from typing import Any, final

from tfqueues._kernels.waiting.resource import Call, NonBlockingTimeout, Resource
from tfqueues.resources.batching._kernels.formats import FormatTable, RequestToken

@final
class Backlog(Resource):
    estimate_expiry: float
    seconds_per_work: float
    overhead_seconds: float
    batch_seconds: float
    busy_until: float
    max_work: int
    def __init__(
        self,
        display_name: str,
        formats: FormatTable,
        max_size: int,
        max_wait: float,
        capacity: int | None = None,
        rejects_when_full: bool = False,
        preprocesses: bool = False,
    ) -> None: ...
    def get_counts(self) -> dict[str, Any]: ...
    def submit(
        self,
        token: RequestToken,
        value: Any,
        key: Hashable,
        priority: int,
        timeout: NonBlockingTimeout | None,
    ) -> Call | None: ...
    def submit_many(
        self,
        tokens: list[Any],
        values: list[Any],
        keys: list[Hashable],
        priority: int,
        timeout: NonBlockingTimeout | None,
    ) -> Call | None: ...
    def withdraw(self, token: RequestToken) -> int: ...
    @property
    def interrupt_count(self) -> int: ...
    def take(
        self, timeout: float | None, interrupt_count: int = 0
    ) -> tuple[list[Any], list[Any]]: ...
    def take_available(self, max_count: int) -> tuple[list[Any], list[Any]]: ...
    def take_raw(self) -> Any: ...
    def add_preprocessed(self, token: RequestToken, value: Any) -> None: ...
    def add_output_count(self, count: int) -> None: ...
    def interrupt(self) -> None: ...
    def list_queued(self) -> list[Any]: ...
    def is_due(self) -> bool: ...
    def close(self) -> None: ...
