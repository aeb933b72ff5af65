"""Compiled kernels of `tfqueues.resources.arrays`."""
