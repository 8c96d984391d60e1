"""Our kernels in turns with NumPy's BLAS, whose threads compete with ours for the cores."""

import importlib
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor


def _alternate(first_import: str) -> list:
    # OpenMP reads its settings as it loads, so nothing else is imported before this.
    importlib.import_module(first_import)
    import numpy as np

    import opswitch as osw
    from benchmarks.timing import against_fastest, interleave

    rng = np.random.default_rng(0)
    matrix, values = rng.random((384, 384), np.float32), rng.random(1 << 19, np.float32)
    image = rng.random((1, 64, 40, 40), np.float32)
    weight = osw.constant(rng.random((64, 64, 3, 3), np.float32))
    kernels = {
        "MKL's erf": lambda: osw.ops.erf(values),
        "oneDNN's convolution": lambda: osw.ops.convolution(image, weight),
    }
    rows = []
    for name, ours in kernels.items():
        both = lambda ours=ours: (ours(), matrix @ matrix)  # noqa: E731
        contenders = {"both": both, "ours": ours, "blas": lambda: matrix @ matrix}
        # OpenBLAS's threads spin for about a tenth of a second after their last work.
        times = interleave(contenders, rounds=5, burst=0.04, rest=0.15)
        apart = [one + other for one, other in zip(times["ours"], times["blas"], strict=True)]
        work = f"{name} and `a @ a` in turns, `{first_import}` imported first"
        rows.append(against_fastest(work, {"both": times["both"], "each alone": apart}))
    return rows


def run() -> Iterator[object]:
    for first_import in ("opswitch.ops", "torch"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            yield from fresh.submit(_alternate, first_import).result()
