"""Compiled kernels of `tfqueues.async_`."""
