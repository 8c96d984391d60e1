"""Runs in MXNet's own environment: `mxnet_peer.py SYMBOL PARAMS INPUTS.npz OUTPUTS.npz`.

If PARAMS does not exist, it draws weights and saves them there. It saves its outputs, and then
answers each count on standard input with the seconds per call.
"""

import os
import sys
import time

import mxnet
import numpy as np

symbol_path, params_path, inputs_path, outputs_path = sys.argv[1:]
inputs = dict(np.load(inputs_path))
symbol = mxnet.sym.load(symbol_path)
if os.environ["MXNET_SUBGRAPH_BACKEND"] != "NONE":
    symbol = symbol.get_backend_symbol(os.environ["MXNET_SUBGRAPH_BACKEND"])
shapes = {name: array.shape for name, array in inputs.items()}
# A language model's label has the shape of its data, which MXNet cannot infer.
inferred = symbol.infer_shape_partial(**shapes)[0]
shapes |= {
    name: shapes["data"]
    for name, shape in zip(symbol.list_arguments(), inferred, strict=True)
    if name.endswith("label") and not shape
}
executor = symbol.simple_bind(mxnet.cpu(), grad_req="null", **shapes)
arrays = {k: x for k, x in (executor.arg_dict | executor.aux_dict).items() if k not in shapes}


def drawn(name: str, shape: tuple[int, ...]) -> np.ndarray:
    values = np.random.standard_normal(shape)
    if "anchor" in name or name.endswith(("gamma", "var")):
        return np.abs(values) + 0.5
    return values / (np.sqrt(np.prod(shape[1:])) if len(shape) > 1 else 10)


if not os.path.exists(params_path):
    np.random.seed(0)
    mxnet.nd.save(params_path, {k: mxnet.nd.array(drawn(k, x.shape)) for k, x in arrays.items()})
for key, stored in mxnet.nd.load(params_path).items():
    if (name := key.rpartition(":")[2]) in arrays:
        arrays[name][:] = stored


def forward() -> list[np.ndarray]:
    return [each.asnumpy() for each in executor.forward(**inputs)]


np.savez(outputs_path, *forward())
for line in sys.stdin:
    forward()
    start = time.perf_counter()
    for _ in range(int(line)):
        forward()
    print((time.perf_counter() - start) / int(line), flush=True)
