"""Persistent caching of a pipeline's output."""
