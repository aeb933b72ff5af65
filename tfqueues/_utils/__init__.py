"""General utilities that do not depend on element specs."""
