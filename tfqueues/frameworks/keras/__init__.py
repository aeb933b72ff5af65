"""Datasets and loaders as input to Keras 3, on any backend, with a mid-epoch resume."""

from tfqueues.frameworks.keras._adapter import DataAdapter
from tfqueues.frameworks.keras._backup import BackupAndRestore

__all__ = ["BackupAndRestore", "DataAdapter"]
