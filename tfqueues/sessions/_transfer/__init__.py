"""Transfers of batches between host memory and devices."""
