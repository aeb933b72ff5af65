from collections.abc import Callable, Hashable
from typing import Any, final

from typing_extensions import disjoint_base

from tfqueues._specs.element import ElementSpec
from tfqueues._specs.padding import Padding
from tfqueues.resources.batching._options import BatchOptions

AMBIGUOUS_FIELDS_ADVICE: str

@disjoint_base
class RequestToken:
    inputs: Any
    key: Hashable
    deadline: float
    @property
    def format(self) -> RequestFormat: ...
    @property
    def length(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def serial(self) -> int: ...
    @property
    def is_finished(self) -> bool: ...

@final
class RequestFormat:
    def __init__(
        self, spec: ElementSpec, padding: Padding, options: BatchOptions, has_shared_length: bool
    ) -> None: ...
    @property
    def has_length(self) -> bool: ...
    def get_padded_length(self, size: int) -> int: ...
    def get_max_rows(self, size: int) -> int: ...
    def gather_batch(self, tokens: list[Any]) -> Any: ...
    def gather_lengths(self, tokens: list[Any]) -> Any: ...

@final
class FormatTable:
    def __init__(
        self,
        infer_format: Callable[[Any], RequestFormat],
        declared_format: RequestFormat | None,
        padded_axes: tuple[int, ...],
        axes_by_field: dict[Any, tuple[int, ...]],
    ) -> None: ...
    def declare_format(self, example: Any) -> None: ...
