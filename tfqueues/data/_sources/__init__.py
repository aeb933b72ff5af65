"""The source stages that `Dataset` builds on: memory, generators, queues and record files."""
