"""`TensorArray` and `Stack`."""
