"""Operations on `Loader` and `DataLoader` that import neither of them."""

import sys
from typing import Any

_LOADER_CLASS_NAMES = {"tfqueues.torch": "DataLoader", "tfqueues.data._loader.loader": "Loader"}


def get_loader_classes() -> tuple[type, ...]:
    """Return the loader classes of this package that the program has imported."""
    names = _LOADER_CLASS_NAMES.items()
    return tuple(getattr(sys.modules[key], name) for key, name in names if key in sys.modules)


def set_sampler_epoch(loader: Any, epoch: int) -> None:
    """Call `set_epoch` on each sampler of `loader` that has this method."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    samplers = getattr(loader, "sampler", None), getattr(batch_sampler, "sampler", None)
    for sampler in batch_sampler, *samplers:
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)  # type: ignore[union-attr]
