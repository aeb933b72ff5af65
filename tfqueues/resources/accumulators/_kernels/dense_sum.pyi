from typing import Any, SupportsFloat, SupportsIndex, final

from tfqueues._specs.element import ElementSpec
from tfqueues.resources.accumulators._kernels.store import AccumulatorCore, AccumulatorStore

@final
class DenseAccumulatorStore(AccumulatorStore):
    def __init__(self, spec: ElementSpec, is_mean: bool) -> None: ...

class DenseAccumulatorCore(AccumulatorCore):
    def apply_grad(
        self, grad: Any, local_step: SupportsFloat | None = None, timeout: float | None = None
    ) -> bool: ...
    def take_grad(self, num_required: SupportsIndex, timeout: float | None = None) -> Any: ...
