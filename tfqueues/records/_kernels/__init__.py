"""Compiled kernels of `tfqueues.records`."""
