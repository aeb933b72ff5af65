"""The server side of a shared resource, which runs in the owner process."""
