"""Programs in the style of their fields, written with no thought for a compiler.

Each maker in `PROGRAMS` returns a fresh `(function, arguments)` pair, equal on every call. Some
functions write to their arguments or their instance, so a repeated call is valid but may give
another answer. Results are arrays and scalars, or tuples, lists, dicts and dataclasses of them.
Compare an array relative to its largest element, since many hold values that cancel to near zero.
"""

import numpy as np
from numpy.random import default_rng
from scipy import sparse

from tests.graph.compile.fields import clustering, finance, fluids, images, networks, particles

PROGRAMS = {}


def program(maker):
    PROGRAMS[maker.__name__] = maker
    return maker


def bump(n, width):
    y, x = np.ogrid[0 : 1 : n * 1j, 0 : 1 : n * 1j]
    return np.exp(-((x - 0.4) ** 2 + (y - 0.55) ** 2) / width**2)


def photo(rows, cols):
    y, x = np.indices((rows, cols))
    scene = 0.2 + 0.4 * ((x // 24 + y // 32) % 2) + 0.1 * np.sin(x / 17)
    return (scene[..., None] + 0.15 * default_rng(0).random((rows, cols, 3))).astype(np.float32)


def blobs(n, dims, k, spread):
    rng = default_rng(1)
    centres = rng.normal(scale=spread, size=(k, dims))
    labels = rng.integers(k, size=n)
    return centres[labels] + rng.normal(size=(n, dims)), labels


def random_graph(n, edges):
    rng = default_rng(2)
    rows, cols = rng.integers(n, size=(2, edges))
    return sparse.csr_matrix((rng.uniform(1, 10, edges), (rows, cols)), shape=(n, n))


def daily_returns(days):
    return 4e-4 + 0.008 * default_rng(3).standard_t(6, days)


@program
def poisson_jacobi():
    return fluids.poisson_jacobi, (bump(400, 0.05), 1 / 399, 0.028)


@program
def cavity_flow():
    u, v, p = (np.zeros((41, 41)) for _ in range(3))
    return fluids.cavity_flow, (u, v, p, fluids.Cavity(dx=1 / 40), 25)


@program
def dam_break():
    return fluids.dam_break, (np.where(np.arange(200) < 80, 2.0, 1.0), 0.05, 0.8)


@program
def lattice_boltzmann():
    y, x = np.indices((50, 120))
    return fluids.LatticeBoltzmann((x - 30) ** 2 + (y - 24) ** 2 < 49).run, (15,)


@program
def implicit_heat():
    return fluids.implicit_heat, (100 * bump(64, 0.2), 0.5, 5)


@program
def nbody_leapfrog():
    rng = default_rng(4)
    pos, vel = rng.normal(size=(2, 128, 3))
    return particles.nbody_leapfrog, (pos, 0.3 * vel, rng.uniform(0.5, 1.5, 128) / 128, 0.01, 10)


@program
def lennard_jones():
    rng = default_rng(5)
    lattice = 1.15 * (np.indices((5, 5, 5)).reshape(3, -1).T + 0.5)
    pos = lattice + rng.normal(scale=0.02, size=lattice.shape)
    return particles.LennardJones(pos, rng.normal(scale=0.4, size=pos.shape), 5.75).advance, (10,)


@program
def particle_in_cell():
    rng = default_rng(6)
    length = 4 * np.pi
    x = rng.uniform(0, length, 40_000)
    return particles.particle_in_cell, (x, rng.normal(size=x.size) + 0.1 * np.sin(x / 2), length)


@program
def seir_epidemic():
    return particles.seir_epidemic, ([99_900.0, 80.0, 20.0, 0.0], 160)


@program
def adaptive_rk23():
    return particles.adaptive_rk23, (
        lambda t, y: np.array([y[1], -0.3 * y[1] - np.sin(y[0])]),
        np.array([2.0, 0.1]),
        15.0,
    )


@program
def harris_response():
    return images.harris_response, ((255 * photo(480, 640)).astype(np.uint8),)


@program
def bilateral_filter():
    return images.bilateral_filter, (photo(256, 256)[..., 1],)


@program
def log_mel_spectrogram():
    t = np.arange(48_000) / 16_000
    audio = np.sin(2 * np.pi * (200 + 400 * t) * t) + 0.05 * default_rng(7).normal(size=t.size)
    return images.log_mel_spectrogram, (audio, 16_000)


@program
def echo_canceller():
    rng = default_rng(8)
    far = rng.normal(size=1024)
    echo = np.convolve(far, rng.normal(size=24) * 0.8 ** np.arange(24))[: far.size]
    return images.EchoCanceller(), (far, echo + 0.01 * rng.normal(size=far.size))


@program
def mlp_epoch():
    x, y = blobs(1000, 64, 10, 0.3)
    return networks.Classifier(64, 128, 10).train_epoch, (x.astype(np.float32), y)


@program
def adamw_step():
    rng = default_rng(9)
    shapes = {"fc1.weight": (784, 512), "fc1.bias": (512,), "fc2.weight": (512, 10)}
    params = {name: networks.glorot(rng, *shape) for name, shape in shapes.items()}
    grads = {name: networks.glorot(rng, *shape) for name, shape in shapes.items()}
    return networks.AdamW(params).step, (grads,)


@program
def transformer_logits():
    rng = default_rng(10)
    shapes = {"qkv": (128, 384), "out": (128, 128), "up": (128, 512), "down": (512, 128)}
    model = {
        "embedding": networks.glorot(rng, 500, 128),
        "position": networks.glorot(rng, 128, 128),
        "blocks": [
            {name: networks.glorot(rng, *shape) for name, shape in shapes.items()} for _ in range(2)
        ],
    }
    return networks.transformer_logits, (rng.integers(500, size=(4, 64)), model)


@program
def lstm_forward():
    rng = default_rng(11)
    x = rng.standard_normal((50, 16, 32), dtype=np.float32)
    weights = [networks.glorot(rng, *shape) for shape in [(32, 256), (64, 256), (256,)]]
    return networks.lstm_forward, (x, rng.integers(20, 46, size=16), *weights)


@program
def conv_block():
    rng = default_rng(12)
    return networks.ConvBlock(rng, 8, 32), (rng.standard_normal((16, 8, 32, 32), dtype=np.float32),)


@program
def kmeans():
    return clustering.KMeans(5).fit_predict, (blobs(2000, 8, 5, 4.0)[0],)


@program
def gaussian_mixture():
    x, labels = blobs(1500, 4, 3, 2.5)
    return clustering.gaussian_mixture, (x, np.array([x[labels == k][0] for k in range(3)]))


@program
def pagerank():
    return clustering.pagerank, (random_graph(20_000, 100_000),)


@program
def floyd_warshall():
    graph = random_graph(150, 400).tocoo()
    return clustering.floyd_warshall, (150, np.column_stack([graph.row, graph.col]), graph.data)


@program
def dijkstra():
    return clustering.dijkstra, (random_graph(1000, 6000), 0)


@program
def implied_volatility():
    strike, expiry = np.linspace(80, 125, 120), np.linspace(0.25, 2, 48)[:, None]
    smile = 0.22 + 0.5 * np.log(strike / 100) ** 2
    quotes, _ = finance.black_scholes(100.0, strike, expiry, 0.02, smile)
    quotes[default_rng(13).random(quotes.shape) < 0.03] = np.nan
    return finance.implied_volatility, (quotes, 100.0, strike, expiry)


@program
def asian_monte_carlo():
    return finance.asian_monte_carlo, (finance.Option(102.0, 1.0), 100.0, 0.03, 0.25)


@program
def american_binomial():
    return finance.american_binomial, (
        finance.Option(105.0, 1.0, finance.Side.PUT),
        100.0,
        0.04,
        0.3,
    )


@program
def garch_likelihood():
    return finance.garch_likelihood, (np.array([2e-6, 0.04, 0.08, 0.9]), daily_returns(2520))


@program
def logistic_regression():
    rng = default_rng(14)
    x = rng.normal(size=(5000, 12))
    y = rng.random(5000) < 1 / (1 + np.exp(0.5 - x @ rng.normal(scale=0.3, size=12)))
    x[rng.random(x.shape) < 0.02] = np.nan
    return finance.logistic_regression, (x, y)


@program
def bootstrap_sharpe():
    return finance.bootstrap_interval, (
        daily_returns(756),
        lambda r: np.sqrt(finance.TRADING_DAYS) * r.mean() / r.std(ddof=1),
    )
