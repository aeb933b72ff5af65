"""The state that all methods of `Dataset` share."""

from collections.abc import Callable
from typing import Any

from tfqueues.data._pipeline.stage import Stage

Function = Callable[..., Any]


class DatasetBase:
    """Holds the last stage of a pipeline."""

    def __init__(self, stage: Stage) -> None:
        if not isinstance(stage, Stage):
            raise TypeError("Create a Dataset with a source, such as Dataset.from_tensor_slices.")
        self.stage = stage
