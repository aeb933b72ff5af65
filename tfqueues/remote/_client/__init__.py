"""The client side of a shared resource: handles, their connections and writers."""
