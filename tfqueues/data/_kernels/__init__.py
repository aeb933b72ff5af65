"""Compiled kernels of `tfqueues.data`."""
