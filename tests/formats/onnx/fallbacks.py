"""A model with a node that only `onnx.reference` runs."""

from tests.formats.onnx.models import parsed


def on_the_reference(before="x = Identity(given)"):
    """It gives minus half of `x`."""
    model = parsed(
        f"""g (float[n] given) => (float[n] y) <float rate = {{0.5}}, int64 count = {{0}}> {{
        {before}
        half, speed = ai.onnx.preview.training.Momentum
            <alpha = 0.0, beta = 1.0, norm_coefficient = 0.0, mode = "standard">
            (rate, count, x, x, x)
        y = Neg(half) }}"""
    )
    model.opset_import.add(domain="ai.onnx.preview.training", version=1)
    return model
