"""`ReplayBuffer` and `Latest`."""
