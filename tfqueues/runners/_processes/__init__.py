"""Worker processes for feeds, loaders and datasets."""
