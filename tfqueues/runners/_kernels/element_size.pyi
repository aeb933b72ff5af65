from collections.abc import Callable, Iterator
from typing import Any

from tfqueues.resources.queues._kernels.packing import Packer

def estimate_bytes(elements: list[Any]) -> float: ...
def extend_within(results: list[Any], items: Iterator[Any], max_bytes: float) -> None: ...
def map_within(
    results: list[Any],
    fn: Callable[..., Any],
    elements: Iterator[Any],
    max_bytes: float,
    copy_result: Callable[[Any], Any] | None,
) -> None: ...
def pack_within(
    packer: Packer,
    fn: Callable[[Any], Any],
    items: list[Any],
    many: bool,
    deadline: float,
    max_bytes: int,
) -> tuple[int, BaseException | None]: ...
