"""The callback that resumes loaders exactly under the `Trainer` of `lightning.pytorch`."""

from lightning.pytorch import Callback

from tfqueues.frameworks._lightning_hooks import ResumeHooks
from tfqueues.frameworks._loaders import get_loader_classes

__all__ = ["ResumeCallback"]


class ResumeCallback(ResumeHooks, Callback):  # type: ignore[misc]
    """Stores the position of each rank's `DataLoader` or `Loader` in checkpoints, and restores it.

    It also restores the global random generators of Python, NumPy and PyTorch's CPU. A `Trainer`
    adds this callback by itself if the program has imported either loader by then.
    """


def make_callbacks() -> list[ResumeCallback]:
    """Create the callbacks for Lightning's `callbacks_factory` entry point.

    Returns:
        A `ResumeCallback`, or nothing in a program that has imported no loader.
    """
    return [ResumeCallback()] if get_loader_classes() else []
