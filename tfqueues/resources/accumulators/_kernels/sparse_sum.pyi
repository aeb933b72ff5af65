from typing import Any, SupportsFloat, SupportsIndex, final

from numpy.typing import ArrayLike

from tfqueues._specs.component import Component
from tfqueues.resources.accumulators._gradients import IndexedSlices, SparseGradient
from tfqueues.resources.accumulators._kernels.store import AccumulatorCore, AccumulatorStore

@final
class SparseAccumulatorStore(AccumulatorStore):
    def __init__(self, component: Component, is_mean: bool) -> None: ...

class SparseAccumulatorCore(AccumulatorCore):
    def apply_grad(
        self,
        grad_indices: ArrayLike,
        grad_values: ArrayLike,
        grad_shape: Any = None,
        local_step: SupportsFloat | None = None,
        timeout: float | None = None,
    ) -> bool: ...
    def apply_indexed_slices_grad(
        self, grad: Any, local_step: SupportsFloat | None = None, timeout: float | None = None
    ) -> bool: ...
    def take_grad(
        self, num_required: SupportsIndex, timeout: float | None = None
    ) -> SparseGradient: ...
    def take_indexed_slices_grad(
        self, num_required: SupportsIndex, timeout: float | None = None
    ) -> IndexedSlices: ...
