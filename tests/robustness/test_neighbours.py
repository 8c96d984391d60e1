"""Other libraries bring their own OpenMP runtimes, and their own copies of oneDNN and MKL."""

import pytest

from tests.robustness.processes import run_script

OURS = """
    from tests.robustness.workloads import images, verify_all
    verify_all(images(64, 64))
"""
SCIKIT_LEARN = """
    import numpy as np
    from sklearn.cluster import KMeans
    points = np.repeat([[0.0], [10.0]], 1000, axis=0)
    assert sorted(KMeans(2, n_init=1).fit(points).cluster_centers_.ravel().round()) == [0, 10]
"""
PYTORCH = """
    import torch
    ones = torch.ones(2, 16, 64, 64)
    assert (torch.nn.functional.conv2d(ones, torch.ones(16, 16, 3, 3)) == 144).all()
    assert (ones @ ones == 64).all() and not ones.log().any()
"""
ONNX_RUNTIME = """
    import numpy as np, onnxruntime
    from onnxruntime.datasets import get_example
    session = onnxruntime.InferenceSession(get_example("sigmoid.onnx"))
    assert np.allclose(session.run(None, {"x": np.zeros((3, 4, 5), "float32")})[0], 0.5)
"""


@pytest.mark.sweep(one_in=2)
@pytest.mark.onednn
@pytest.mark.mkl
@pytest.mark.parametrize("ours_first", [True, False], ids=["before", "after"])
@pytest.mark.parametrize(
    "neighbour",
    [
        pytest.param(SCIKIT_LEARN, id="scikit-learn"),
        pytest.param(PYTORCH, id="PyTorch", marks=pytest.mark.peers),
        pytest.param(ONNX_RUNTIME, id="ONNX Runtime", marks=pytest.mark.peers),
    ],
)
def test_both_work_in_turns_whichever_is_imported_first(neighbour, ours_first):
    run_script(2 * (OURS + neighbour if ours_first else neighbour + OURS))
