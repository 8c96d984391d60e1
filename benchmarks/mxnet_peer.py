"""Runs in MXNet's own environment: `mxnet_peer.py CHECKPOINT_PREFIX INPUT.npy OUTPUT.npy`.

It saves its output, and then answers each count on standard input with the seconds per call.
"""

import sys
import time

import mxnet
import numpy as np

prefix, input_path, output_path = sys.argv[1:]
images = np.load(input_path)
symbol, parameters, statistics = mxnet.model.load_checkpoint(prefix, 0)
fused = symbol.get_backend_symbol("MKLDNN")
executor = fused.simple_bind(mxnet.cpu(), grad_req="null", data=images.shape)
executor.copy_params_from(parameters, statistics, allow_extra_params=True)


def forward() -> np.ndarray:
    return executor.forward(data=images)[0].asnumpy()


np.save(output_path, forward())
for line in sys.stdin:
    forward()
    start = time.perf_counter()
    for _ in range(int(line)):
        forward()
    print((time.perf_counter() - start) / int(line), flush=True)
