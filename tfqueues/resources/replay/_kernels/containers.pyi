from collections.abc import Container
from typing import final

from tfqueues._kernels.storage.layout import Layout

@final
class RowArray:
    def __init__(self, row_bytes: int, expected_count: int) -> None: ...

@final
class PackedRing:
    def __init__(
        self, layout: Layout, capacity: int, omitted_indices: Container[int], trailer_bytes: int
    ) -> None: ...

@final
class SumTree: ...
