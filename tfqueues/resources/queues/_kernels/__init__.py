"""Compiled kernels of `tfqueues.resources.queues`."""
