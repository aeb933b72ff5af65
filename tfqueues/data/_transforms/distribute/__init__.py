"""`distribute`: one global order for any world size, from a fixed number of partitions."""
