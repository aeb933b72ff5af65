"""Compiled kernels of `tfqueues.runners`."""
