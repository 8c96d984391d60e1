"""ONNX files to a compiled function, and back. Only `entry.py` loads without `onnx`."""
