"""A replacement for PyTorch's `DataLoader`. Importing this package imports PyTorch."""

from tfqueues.torch._data_loader import DataLoader

__all__ = ["DataLoader"]
