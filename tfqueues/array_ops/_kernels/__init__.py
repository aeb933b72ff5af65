"""Compiled kernels of `tfqueues.array_ops`."""
