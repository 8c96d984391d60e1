"""Native and sparse kernels, attached to the built-in operators by the public decorators."""
