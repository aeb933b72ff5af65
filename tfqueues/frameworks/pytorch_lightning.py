"""The callback that resumes loaders exactly under the `Trainer` of `pytorch_lightning`."""

from pytorch_lightning import Callback

from tfqueues.frameworks._lightning_hooks import ResumeHooks
from tfqueues.frameworks._loaders import get_loader_classes

__all__ = ["ResumeCallback"]


class ResumeCallback(ResumeHooks, Callback):  # type: ignore[misc]
    """`tfqueues.frameworks.lightning.ResumeCallback`, for the `pytorch_lightning` package."""


def make_callbacks() -> list[ResumeCallback]:
    """Create the callbacks for Lightning's `callbacks_factory` entry point.

    Returns:
        A `ResumeCallback`, or nothing in a program that has imported no loader.
    """
    return [ResumeCallback()] if get_loader_classes() else []
