from collections.abc import Callable
from typing import Any, final

from typing_extensions import disjoint_base

from tfqueues._kernels.waiting.resource import Call, NonBlockingTimeout
from tfqueues._specs.conversion import Array
from tfqueues.resources.batching._kernels.backlog import Backlog
from tfqueues.resources.batching._kernels.formats import RequestToken

@disjoint_base
class Request(RequestToken):
    wake: Callable[[], object] | None
    def __init__(self, backlog: Backlog, loop: object, timeout: float | None) -> None: ...
    def submit(
        self, value: Any, key: Any, priority: int, timeout: NonBlockingTimeout | None
    ) -> Call | None: ...
    def submit_and_wait(
        self, value: Any, key: Any, priority: int, timeout: float | None
    ) -> Any: ...
    def is_completed(self) -> bool: ...
    def wake_caller(self) -> None: ...
    def withdraw(self) -> None: ...
    def get_response(self) -> Any: ...

@final
class RequestList(Request):
    def __init__(
        self, backlog: Backlog, loop: object, timeout: float | None, returns_exceptions: bool
    ) -> None: ...

@final
class SharedOutput:
    def __init__(self, array: Array) -> None: ...

@final
class ResponseDispatcher:
    def __init__(self, schedule: Callable[..., bool]) -> None: ...
    def complete_requests(
        self,
        requests: list[Any],
        values: list[Any] | SharedOutput | None,
        error: BaseException | None,
    ) -> None: ...

def wait_blocking(call: Any) -> Any: ...
def copy_rows(array: Array) -> list[Any]: ...
