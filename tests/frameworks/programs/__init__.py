"""Training programs. They run in other processes, so that pytest imports no framework."""
