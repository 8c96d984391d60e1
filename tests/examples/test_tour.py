import subprocess
import sys
from pathlib import Path


def test_the_tour_shows_a_gradient_a_sparse_result_a_time_and_one_warning():
    done = subprocess.run(
        [sys.executable, "-m", "examples.tour"],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "gradient = [1. 0. 0. 1.]" in done.stdout
    assert "1,000,000 stored values" in done.stdout
    assert "times the speed" in done.stdout
    assert done.stdout.count("Fallback in tour_shrink") == 1
