"""Run a convolution and a log on the native backends, from an installed copy."""

import platform
import sys

import numpy as np

import opswitch as osw
from opswitch import ops

assert osw.__file__.startswith(sys.prefix), osw.__file__
with osw.config(prefer="mkl"), osw.record() as calls:
    sums = ops.convolution(np.ones((1, 16, 8, 8), "float32"), np.ones((16, 16, 3, 3), "float32"))
    logs = ops.log(sums)
np.testing.assert_allclose(logs, np.full((1, 16, 6, 6), np.log(144)), rtol=1e-6)
backends = [call.backend for call in calls]
assert backends == (["onednn", "mkl"] if platform.machine() == "x86_64" else ["numpy"] * 2), calls
print("Convolution and log ran on", " and ".join(backends))
