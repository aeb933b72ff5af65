"""Dense and sparse gradient accumulators."""
