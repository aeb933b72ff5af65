"""Checkpoint files, which store a nested structure of arrays and plain values."""

from tfqueues.checkpoints._files import load, save

__all__ = ["load", "save"]
