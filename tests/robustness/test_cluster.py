"""Dask on loopback, and the pickles that it relies on."""

import subprocess
import sys

import pytest

from tests.robustness.processes import ROOT, run_script

NOTEBOOK = """
    import pickle, cloudpickle, numpy as np, opswitch as osw

    @osw.operator
    def scale(x, *, by: "np.float32 | float" = 2.0):
        return x * by

    @scale.gradient
    def _(dy, y, x, *, by):
        return (scale(dy, by=by),)
"""


@pytest.mark.full
def test_the_example_runs_a_checkpoint_and_a_users_operator_on_worker_processes():
    command = [sys.executable, "-m", "examples.cluster", "--count", "40"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert "2 workers gave scores of shape (40, 16)" in done.stdout


def test_a_notebooks_operator_reaches_a_worker_whole_and_so_do_later_changes():
    cells = """
    from distributed import Client, LocalCluster
    from opswitch.registry import table
    assert pickle.loads(pickle.dumps(scale)) is pickle.loads(cloudpickle.dumps(scale)) is scale
    x = np.ones(1)

    def use():
        return scale(x, by=3.0).item(), osw.vjp(scale, x)[1](x)[0].item(), table.generation

    local = {"host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=1, **local) as cluster, Client(cluster) as client:
        assert client.submit(scale, x).result() == 2
        first = client.submit(use, pure=False).result()
        assert first[:2] == (3, 2)
        assert client.submit(use, pure=False).result() == first, "it was registered again"
        assert pickle.loads(client.submit(cloudpickle.dumps, scale).result()) is scale
        scale.fcompute(lambda x, by: x * by + 10)
        assert client.submit(osw.compile(scale), x).result() == 12
    """
    run_script(NOTEBOOK + cells)
