"""Dynamic batching of concurrent requests."""
