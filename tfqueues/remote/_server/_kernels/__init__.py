"""The compiled parts of the server."""
