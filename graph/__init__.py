"""A function as a graph: tracing, gradients, passes, execution, tuning and quantization."""
