"""Compiled kernels of `tfqueues.resources.accumulators`."""
