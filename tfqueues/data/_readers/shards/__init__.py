"""Readers of Parquet, JSON Lines and tar files, which share one source stage and cursor."""
