from collections.abc import Awaitable, Generator, Hashable
from typing import Any, TypeVar, final

from typing_extensions import disjoint_base

from tfqueues.resources.batching._kernels.backlog import Backlog

_ClassT = TypeVar("_ClassT", bound=type[BatcherCore])

@final
class ReplyFuture:
    def __init__(self, loop: Any) -> None: ...
    def __await__(self) -> Generator[Any]: ...
    def wake_caller(self) -> None: ...

@disjoint_base
class BatcherCore:
    _backlog: Backlog
    _skips_checks: bool

def inherit_call_slot(cls: _ClassT) -> _ClassT: ...
def try_submit_request(
    backlog: Backlog, value: Any, key: Hashable, priority: int, timeout: float | None
) -> Awaitable[Any] | None: ...
