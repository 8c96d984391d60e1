import tracemalloc

import numpy as np
import pytest

import opswitch as osw
from examples import logistic_regression as example
from tests.support import BACKENDS, assert_close

COLUMNS = 1_000_000


@pytest.mark.parametrize("settings", BACKENDS)
def test_the_loss_falls_and_matches_scipy(settings):
    data = list(example.batches(COLUMNS, 40))
    ours, theirs = np.zeros((2, COLUMNS, 1), np.float32)
    with osw.config(**settings):
        losses = example.train(ours, data)
    assert_close(np.array(losses), np.array(example.train_with_scipy(theirs, data)))
    assert_close(ours, theirs)
    unseen = next(example.batches(COLUMNS, 1, seed=1))
    assert example.loss(ours, *unseen) < example.loss(np.zeros_like(ours), *unseen) - 0.05


def test_a_step_allocates_nothing_as_long_as_the_columns():
    columns = 50 * COLUMNS
    weights, data = np.zeros((columns, 1), np.float32), list(example.batches(columns, 2))
    example.train(weights, data[:1])
    tracemalloc.start()
    with osw.record() as calls:
        example.train(weights, data[1:])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < columns / 20
    assert (calls[-1].op, calls[-1].backend) == ("sgd_update", "sparse")


def test_the_script_reports_both_versions(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["logistic_regression.py", "--steps", "3"])
    example.main()
    ours, theirs = (
        line.split(":")[1].split(",")[0] for line in capsys.readouterr().out.splitlines()
    )
    assert ours == theirs
