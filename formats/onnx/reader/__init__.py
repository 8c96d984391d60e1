"""From an ONNX file to a function that `compile` can trace."""
