"""Continues Lightning Fabric's epoch count after a resume.

Fabric's wrapper passes its own count of iterations to `sampler.set_epoch`, and `fabric.load`
restores only the wrapped loader. A resumed job would repeat the orders of its first epochs.
"""

import inspect
import traceback
from typing import Any

from tfqueues.torch._sampling import list_samplers, set_epochs


def restore_fabric_epoch(loader: Any) -> None:
    """If Fabric is starting the first iteration since a load, set its count from the state."""
    if (state := loader._tracker.loaded_state) is None:
        return
    samplers = list_samplers(loader._index_sampler)
    # The last entry is the dataset's.
    epoch = next((epoch for epoch in state["epochs"][:-1] if epoch is not None), None)
    if epoch is None or (wrapper := _find_calling_wrapper(loader)) is None:
        return
    if state["epoch"] is None and state["has_started"]:
        epoch += 1
    set_epochs(samplers, [epoch] * len(samplers))
    wrapper._num_iter_calls = epoch + 1


def _find_calling_wrapper(loader: Any) -> Any:
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_qualname == "_FabricDataLoader.__iter__":
            wrapper = frame.f_locals["self"]
            return wrapper if wrapper._dataloader is loader else None
    return None
