"""The `Loader`, with its iterator, sampling and state."""
