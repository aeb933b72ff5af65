"""Compiled kernels of `tfqueues.resources.staging`."""
