"""Tracing, gradients, fusion, quantization, memory planning and MXNet checkpoints."""
