"""The nodes that ONNX Runtime's tools write, in the domain `com.microsoft`."""

from opswitch.formats.onnx.nodes.contrib import (  # noqa: F401 - each fills the table
    activations,
    attention,
    grouped_attention,
    normalization,
    packed,
    products,
    quantized,
    rotary,
)
