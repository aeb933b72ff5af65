from typing import Self, final

from tfqueues._specs.conversion import Array

ARENA_BYTES: int

@final
class Arena:
    def __new__(cls, descriptor: int, is_owner: bool) -> Self: ...
    def allocate(self, nbytes: int) -> Array | None: ...
