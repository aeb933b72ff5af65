from typing import final

from tfqueues._specs.component import Component
from tfqueues._specs.conversion import Array

@final
class Column:
    def __init__(
        self, component: Component, fill: Array, pad_multiple: int, lock: object
    ) -> None: ...
    @property
    def component(self) -> Component: ...
    def as_array(self, value: object) -> Array: ...
