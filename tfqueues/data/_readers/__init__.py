"""The public readers of files and databases. Unlike `_sources`, they build on `Dataset`."""
