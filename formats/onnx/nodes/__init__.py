"""What each standard node computes, as NumPy code and operator calls that a trace can follow."""

from opswitch.formats.onnx.nodes import (  # noqa: F401 - each fills the table
    arithmetic,
    contrib,
    control,
    features,
    indexing,
    layers,
    making,
    predictors,
    quantized,
    reductions,
    replacements,
    sampling,
    sequences,
    shapes,
    signals,
    text,
    windows,
)
