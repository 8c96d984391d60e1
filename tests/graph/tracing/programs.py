"""Programs as their fields write them, with no thought for a tracer."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special


def kmeans(X, centers, steps):
    for _ in range(steps):
        distances = ((X[:, None, :] - centers[None, :, :]) ** 2).sum(axis=2)
        labels = np.argmin(distances, axis=1)
        centers = np.stack([X[labels == j].mean(axis=0) for j in range(len(centers))])
    return centers, labels


def jacobi_1d(A, B, steps):
    for _ in range(steps):
        B[1:-1] = (A[:-2] + A[1:-1] + A[2:]) / 3
        A[1:-1] = (B[:-2] + B[1:-1] + B[2:]) / 3


def heat_2d(u, rate, steps):
    for _ in range(steps):
        u[1:-1, 1:-1] += rate * (
            u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
        )
        u[0, :] = u[1, :]
        u[-1, :] = u[-2, :]
        u[:, 0] = 1.0
    return np.abs(u).max()


def heat_3d(A, B, steps):
    for _ in range(steps):
        for old, new in ((A, B), (B, A)):
            middle = old[1:-1, 1:-1, 1:-1]
            new[1:-1, 1:-1, 1:-1] = middle + 0.125 * (
                (old[2:, 1:-1, 1:-1] - 2 * middle + old[:-2, 1:-1, 1:-1])
                + (old[1:-1, 2:, 1:-1] - 2 * middle + old[1:-1, :-2, 1:-1])
                + (old[1:-1, 1:-1, 2:] - 2 * middle + old[1:-1, 1:-1, :-2])
            )


def maxwell_2d(ex, ey, hz, source):
    for t in range(len(source)):
        ey[0, :] = source[t]
        ey[1:, :] -= 0.5 * (hz[1:, :] - hz[:-1, :])
        ex[:, 1:] -= 0.5 * (hz[:, 1:] - hz[:, :-1])
        hz[:-1, :-1] -= 0.7 * (ex[:-1, 1:] - ex[:-1, :-1] + ey[1:, :-1] - ey[:-1, :-1])
    return 0.5 * np.sum(ex**2 + ey**2 + hz**2)


def floyd_warshall(path):
    for k in range(path.shape[0]):
        path[:] = np.minimum(path, np.add.outer(path[:, k], path[k, :]))


def recursive_blur(image, alpha):
    decay = np.exp(-alpha)
    gain = (1 - decay) ** 2 / (1 + 2 * alpha * decay - decay**2)
    b1, b2 = 2 * decay, -(decay**2)

    forward = np.empty_like(image)
    forward[:, 0] = gain * image[:, 0]
    forward[:, 1] = gain * image[:, 1] + b1 * forward[:, 0]
    for j in range(2, image.shape[1]):
        forward[:, j] = gain * image[:, j] + b1 * forward[:, j - 1] + b2 * forward[:, j - 2]

    backward = np.zeros_like(image)
    for j in range(image.shape[1] - 3, -1, -1):
        backward[:, j] = gain * image[:, j + 1] + b1 * backward[:, j + 1] + b2 * backward[:, j + 2]
    return forward + backward


def gemver(alpha, beta, A, u1, v1, u2, v2, w, x, y, z):
    A += np.outer(u1, v1) + np.outer(u2, v2)
    x += beta * y @ A + z
    w += alpha * A @ x


def conjugate_gradient(A, b, x, steps):
    r = b - A @ x
    p = r.copy()
    old = r @ r
    for _ in range(steps):
        Ap = A @ p
        alpha = old / np.dot(p, Ap)
        x += alpha * p
        r -= alpha * Ap
        new = r @ r
        p = r + (new / old) * p
        old = new
    return np.linalg.norm(r)


def black_scholes(spot, strike, years, rate, volatility):
    spread = volatility * np.sqrt(years)
    d1 = (np.log(spot / strike) + (rate + 0.5 * volatility**2) * years) / spread
    d2 = d1 - spread
    discounted = strike * np.exp(-rate * years)
    call = spot * special.ndtr(d1) - discounted * special.ndtr(d2)
    put = 0.5 * (discounted * special.erfc(d2 / np.sqrt(2)) - spot * special.erfc(d1 / np.sqrt(2)))
    return call, put


def accelerations(position, mass, softening):
    x, y, z = position[:, 0:1], position[:, 1:2], position[:, 2:3]
    dx, dy, dz = x.T - x, y.T - y, z.T - z
    inv_r3 = dx**2 + dy**2 + dz**2 + softening**2
    inv_r3[inv_r3 > 0] = inv_r3[inv_r3 > 0] ** -1.5
    return np.hstack(((dx * inv_r3) @ mass, (dy * inv_r3) @ mass, (dz * inv_r3) @ mass))


def n_body(position, velocity, mass, dt, steps):
    velocity -= np.mean(mass * velocity, axis=0) / np.mean(mass)
    acceleration = accelerations(position, mass, 0.1)
    for _ in range(steps):
        velocity += acceleration * dt / 2
        position += velocity * dt
        acceleration = accelerations(position, mass, 0.1)
        velocity += acceleration * dt / 2
    return 0.5 * np.sum(mass * velocity**2)


def gelu(x):
    return 0.5 * x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))


def softmax(x):
    e = np.exp(x - np.max(x, axis=-1, keepdims=True))
    return e / np.sum(e, axis=-1, keepdims=True)


def layer_norm(x, g, b, eps=1e-5):
    mean, variance = np.mean(x, axis=-1, keepdims=True), np.var(x, axis=-1, keepdims=True)
    return g * (x - mean) / np.sqrt(variance + eps) + b


def linear(x, w, b):
    return x @ w + b


def attention(x, qkv, out, heads):
    q, k, v = (np.split(part, heads, axis=-1) for part in np.split(linear(x, **qkv), 3, axis=-1))
    mask = (1 - np.tri(x.shape[0], dtype=x.dtype)) * -1e10
    mixed = [
        softmax(qi @ ki.T / qi.shape[-1] ** 0.5 + mask) @ vi
        for qi, ki, vi in zip(q, k, v, strict=True)
    ]
    return linear(np.hstack(mixed), **out)


def transformer(weights, tokens, heads):
    x = weights["tokens"][tokens] + weights["positions"][: len(tokens)]
    for block in weights["blocks"]:
        x = x + attention(layer_norm(x, **block["norms"][0]), **block["attention"], heads=heads)
        up, down = block["mlp"]
        x = x + linear(gelu(linear(layer_norm(x, **block["norms"][1]), **up)), **down)
    return layer_norm(x, **weights["norm"]) @ weights["tokens"].T


def _clusters(rng, points, features, k, steps):
    # Each starts from a point of its own cluster, so that none is ever empty.
    X = rng.normal(0, 4, (k, features))[np.arange(points) % k] + rng.normal(size=(points, features))
    return X, X[:k].copy(), steps


def _fields(count):
    return lambda rng, shape, *rest: (*(rng.random(shape) for _ in range(count)), *rest)


def _waves(rng, shape, steps):
    return *_fields(3)(rng, shape), np.sin(0.3 * np.arange(steps))


def _roads(rng, n):
    path = np.where(rng.random((n, n)) < 0.3, rng.integers(1, 20, (n, n)), 999).astype(np.int32)
    np.fill_diagonal(path, 0)
    return (path,)


def _vectors(rng, n):
    return 1.5, 1.2, rng.random((n, n)) / n, *(rng.normal(size=n) / n**0.5 for _ in range(8))


def _system(rng, n, steps):
    noise = rng.normal(size=(n, n)) / n**0.5
    return noise + noise.T + 4 * np.eye(n), rng.normal(size=n), np.zeros(n), steps


def _options(rng, n):
    return rng.uniform(10, 50, n), rng.uniform(10, 50, n), rng.uniform(0.5, 2, n), 0.03, 0.3


def _bodies(rng, n, steps):
    return *rng.normal(size=(2, n, 3)), rng.uniform(1, 2, (n, 1)) / n, 0.01, steps


def _model(rng, vocabulary, length, width, heads, depth):
    def normal(*shape):
        return (rng.normal(size=shape) / shape[0] ** 0.5).astype(np.float32)

    def dense(inputs, outputs):
        return {"w": normal(inputs, outputs), "b": normal(outputs)}

    def norm():
        return {"g": 1 + normal(width), "b": normal(width)}

    def block():
        return {
            "norms": [norm(), norm()],
            "attention": {"qkv": dense(width, 3 * width), "out": dense(width, width)},
            "mlp": [dense(width, 4 * width), dense(4 * width, width)],
        }

    weights = {
        "tokens": normal(vocabulary, width),
        "positions": normal(2 * length, width),
        "blocks": [block() for _ in range(depth)],
        "norm": norm(),
    }
    return weights, rng.integers(vocabulary, size=length), heads


class Program(NamedTuple):
    function: Callable
    make: Callable
    small: tuple
    large: tuple
    differentiable: bool = True

    def arguments(self, size, seed=0):
        """Fresh arguments, at the size "small" or "large"."""
        sizes = {"small": self.small, "large": self.large}
        return self.make(np.random.default_rng(seed), *sizes[size])


PROGRAMS = {
    program.function.__name__: program
    for program in [
        Program(kmeans, _clusters, (40, 3, 4, 3), (20_000, 8, 8, 4)),
        Program(jacobi_1d, _fields(2), (17, 4), (400_000, 20)),
        Program(heat_2d, _fields(1), ((7, 9), 0.2, 4), ((600, 600), 0.2, 20)),
        Program(heat_3d, _fields(2), ((5, 6, 7), 2), ((64, 64, 64), 8)),
        Program(maxwell_2d, _waves, ((6, 8), 4), ((400, 500), 20)),
        Program(floyd_warshall, _roads, (11,), (400,), differentiable=False),
        Program(recursive_blur, _fields(1), ((5, 9), 0.25), ((4000, 250), 0.25)),
        Program(gemver, _vectors, (7,), (1500,)),
        Program(conjugate_gradient, _system, (12, 3), (1500, 20)),
        Program(black_scholes, _options, (33,), (500_000,)),
        Program(n_body, _bodies, (6, 2), (500, 4)),
        Program(transformer, _model, (11, 6, 8, 2, 2), (1000, 256, 256, 4, 2)),
    ]
}
