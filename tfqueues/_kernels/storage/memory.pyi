from typing import final

import numpy as np
from numpy.typing import NDArray

from tfqueues._kernels.storage.free_lists import FreeList

@final
class MemoryBlock:
    def get_pages(self) -> tuple[NDArray[np.uint8], int, int] | None: ...
    def prevent_reuse(self) -> None: ...

@final
class BlockPool(FreeList):
    def __init__(self, lock: object) -> None: ...
