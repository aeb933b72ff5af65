from collections.abc import Callable, Iterator
from typing import Any, Self, final

from tfqueues._specs.conversion import Array

@final
class SequencePacker:
    def __new__(
        cls,
        length: int,
        buffer_size: int,
        field: str,
        has_labels: bool,
        pad_id: int,
        eos_id: int | None,
        convert_document: Callable[[Any], tuple[Array, Array | None]],
    ) -> Self: ...
    @property
    def row_count(self) -> int: ...
    def add_documents(self, documents: Iterator[Any], row_limit: int, tag: object) -> int: ...
    def flush(self) -> None: ...
    def take_rows(self, count: int, tags: list[Any]) -> dict[str, Array]: ...
    def save(self) -> tuple[Array, Array | None, Array, Array]: ...
    def load(
        self, tokens: Array, labels: Array | None, lengths: Array, row_sizes: Array
    ) -> None: ...
