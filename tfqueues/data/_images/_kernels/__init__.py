"""The compiled pixel copies."""
