"""Compiled kernels of `tfqueues.resources.replay`."""
