"""Length bucketing and the request backlog of a `Batcher`."""
