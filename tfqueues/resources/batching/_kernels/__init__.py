"""Compiled kernels of `tfqueues.resources.batching`."""
