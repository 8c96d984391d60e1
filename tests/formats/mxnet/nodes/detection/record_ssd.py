"""Records what MXNet 1.9.1 gives for GluonCV's published SSD with drawn weights, into ssd.json.

Run it with a Python that has MXNet, with MXNET_SUBGRAPH_BACKEND=NONE, on the symbol file's path.
"""

import ast
import json
import sys
from pathlib import Path

import numpy as np

ANSWER = Path(__file__).with_name("ssd.json")


def image_and_weights(symbol):
    """Each parameter declares its shape. Anchors are centres and sides, in pixels."""
    random, weights = np.random.RandomState(0), {}
    for node in json.loads(symbol.read_text())["nodes"]:
        if "__shape__" not in node.get("attrs", {}):
            continue
        name, shape = node["name"], ast.literal_eval(node["attrs"]["__shape__"])
        if name.endswith("weight"):
            values = random.uniform(-1, 1, shape) * np.sqrt(5 / np.prod(shape[1:]))
        else:
            values = random.uniform(*((20, 200) if "_anchor_" in name else (-1, 1)), shape)
        weights[name] = np.float32(values)
    return np.float32(random.randn(1, 3, 512, 512)), weights


if __name__ == "__main__":
    import mxnet as mx

    image, weights = image_and_weights(Path(sys.argv[1]))
    arrays = {name: mx.nd.array(each) for name, each in {"data": image, **weights}.items()}
    results = mx.sym.load(sys.argv[1]).bind(mx.cpu(), arrays, grad_req="null").forward()
    rows = np.concatenate([each.asnumpy() for each in results], -1)[0]
    lines = (json.dumps([float(f"{value:.6g}") for value in row]) for row in rows)
    ANSWER.write_text("[\n" + ",\n".join(lines) + "\n]\n")
