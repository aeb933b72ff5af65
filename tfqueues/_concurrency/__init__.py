"""Cancellable threads and the executor that runs them."""
