"""Records what MXNet 1.9.1's optimizers do into updates.json, which test_optimizers.py reads.

Run it with a Python that has MXNet. Each case is three steps from the same start.
"""

import json
from pathlib import Path

import numpy as np

WEIGHT = np.float32([[0.5, -1.0], [2.0, 0.25], [-0.75, 1.5], [0.125, -2.0]])
# The rows that each step's gradient stores, and their values. One stored row is all zero.
STEPS = [
    ([0, 2], [[1.0, -3.0], [0.5, 0.002]]),
    ([1, 2], [[-2.0, 0.25], [0.0, 0.0]]),
    ([0], [[4.0, 0.75]]),
]
STATE_COUNTS = {"sgd_mom_update": 1, "adam_update": 2, "adagrad_update": 1, "ftrl_update": 2}
CLIPPED = {"rescale_grad": 0.5, "clip_gradient": 0.6}
OPTIONS = {
    "sgd_mom_update": [{}, {"momentum": 0.9, "wd": 0.3, **CLIPPED}],
    "adam_update": [{}, {"beta1": 0.5, "beta2": 0.75, "epsilon": 0.01, "wd": 0.3, **CLIPPED}],
    "adagrad_update": [{}, {"epsilon": 0.1, **CLIPPED}],
    "ftrl_update": [{}, {"lamda1": 0.4, "beta": 0.5, "wd": 0.3, **CLIPPED}],
}


def cases():
    """The operator, the gradient's storage type and the attributes."""
    for name, options in OPTIONS.items():
        for attributes in (*options, {"clip_gradient": 0.0}):
            yield name, "row_sparse", attributes
            # MXNet's AdaGrad takes no dense gradient.
            if name != "adagrad_update":
                yield name, "default", attributes
        if name in ("sgd_mom_update", "adam_update"):
            yield name, "row_sparse", {**options[1], "lazy_update": False}


def record(name, stype, attributes):
    import mxnet as mx

    # MXNet's FTRL is lazy only if its weight and states are row-sparse too.
    kept_as = stype if name == "ftrl_update" else "default"
    weight = mx.nd.array(WEIGHT).tostype(kept_as)
    states = [mx.nd.zeros(WEIGHT.shape, stype=kept_as) for _ in range(STATE_COUNTS[name])]
    for step, (rows, values) in enumerate(STEPS, 1):
        gradient = mx.nd.sparse.row_sparse_array((values, rows), WEIGHT.shape)
        gradient = gradient if stype == "row_sparse" else gradient.tostype(stype)
        update = getattr(mx.nd.sparse, name)
        update(weight, gradient, *states, lr=0.2 / step, out=weight, **attributes)
    return [[float(str(x)) for x in each.asnumpy().ravel()] for each in (weight, *states)]


if __name__ == "__main__":
    lines = ",\n".join(json.dumps(record(*case)) for case in cases())
    Path(__file__).with_name("updates.json").write_text(f"[\n{lines}\n]\n")
