from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

object_validator: ContextVar[Callable[[object], object]]

@final
class ScatteredRows:
    def __init__(self, parts: list[NDArray[Any]], shape: tuple[int, ...]) -> None: ...
    @property
    def parts(self) -> list[NDArray[Any]]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
