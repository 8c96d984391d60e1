"""From a compiled function to an ONNX file."""
