"""The kernels that are built on a matrix product: layers, attention and recurrences."""
