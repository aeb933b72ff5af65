"""Compiled kernels of `tfqueues.remote`."""
