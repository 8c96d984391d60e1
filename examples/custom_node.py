"""Supply a custom ONNX node in NumPy, and save the model so that any engine can run it.

python -m examples.custom_node
"""

import tempfile
from pathlib import Path

import numpy as np
import onnx

import opswitch as osw
from opswitch import Tensor

MODEL = """
<ir_version: 10, opset_import: ["" : 21, "com.example" : 1]>
vocoder (float[batch, 256] x, float[256] gain) => (float[batch, 256] y) {
    scaled = Mul(x, gain)
    shaped = com.example.Snake <alpha = 0.5> (scaled)
    y = Tanh(shaped)
}
"""


def snake(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x + np.sin(alpha * x) ** 2 / alpha


def main() -> None:
    # A node runs the operator that has its name.
    osw.operator(snake, name="Snake", derive=True)
    model = osw.load_onnx(onnx.parser.parse_model(MODEL))
    rng = np.random.default_rng(0)
    x, gain = rng.standard_normal((1024, 256), np.float32), rng.random(256, np.float32)
    print("The node and its neighbours are one generated loop:", model.plan(x, gain), sep="\n")

    error = np.abs(model(x, gain) - np.tanh(snake(x * gain, alpha=0.5))).max()
    _, slopes = osw.value_and_grad(lambda gain: model(x, gain).sum())(gain)
    print(f"Largest difference from NumPy: {error:.1e}. The gradient has the shape {slopes.shape}.")

    with tempfile.TemporaryDirectory() as folder:
        osw.save_onnx(model, path := Path(folder, "vocoder.onnx"))
        (function,) = onnx.load(path).functions
    nodes = ", ".join(node.op_type for node in function.node if node.op_type != "Constant")
    print(f"Saved, {function.name} is a function of standard nodes: {nodes}")


if __name__ == "__main__":
    main()
