"""Loops as textbooks write them. Numba takes the ragged ones as they are."""

import math

import numpy as np


def _random(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def _positive_definite(n):
    return _random(n, n) @ _random(n, n).T + n * np.eye(n)


def lu(a):
    a = a.copy()
    for k in range(len(a) - 1):
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
    return a


def lu_with_pivots(a):
    a, n = a.copy(), len(a)
    order = np.arange(n)
    for k in range(n - 1):
        p = k + np.argmax(np.abs(a[k:, k]))
        if p != k:
            row = a[k].copy()
            a[k] = a[p]
            a[p] = row
            order[k], order[p] = order[p], order[k]
        for i in range(k + 1, n):
            a[i, k] /= a[k, k]
            a[i, k + 1 :] -= a[i, k] * a[k, k + 1 :]
    return a, order


def cholesky(a):
    low = np.zeros_like(a)
    for i in range(len(a)):
        for j in range(i + 1):
            rest = a[i, j] - low[i, :j] @ low[j, :j]
            if i == j:
                low[i, j] = np.sqrt(rest)
            else:
                low[i, j] = rest / low[j, j]
    return low


def cholesky_by_elements(a):
    low = np.zeros(a.shape)
    for i in range(len(a)):
        for j in range(i + 1):
            total = 0.0
            for k in range(j):
                total += low[i, k] * low[j, k]
            low[i, j] = math.sqrt(a[i, i] - total) if i == j else (a[i, j] - total) / low[j, j]
    return low


def forward_substitution(low, b):
    x = np.zeros(len(b))
    for i in range(len(b)):
        x[i] = (b[i] - low[i, :i] @ x[:i]) / low[i, i]
    return x


def back_substitution(high, b):
    x = b.copy()
    for j in range(len(b) - 1, -1, -1):
        x[j] /= high[j, j]
        x[:j] -= x[j] * high[:j, j]
    return x


def gram_schmidt(a):
    a, n = a.copy(), a.shape[1]
    q, r = np.zeros(a.shape), np.zeros((n, n))
    for k in range(n):
        r[k, k] = np.linalg.norm(a[:, k])
        q[:, k] = a[:, k] / r[k, k]
        for j in range(k + 1, n):
            r[k, j] = q[:, k] @ a[:, j]
            a[:, j] -= r[k, j] * q[:, k]
    return q, r


def tridiagonal(below, middle, above, b):
    n = len(b)
    c, d, x = np.zeros(n), np.zeros(n), np.zeros(n)
    c[0], d[0] = above[0] / middle[0], b[0] / middle[0]
    for i in range(1, n):
        pivot = middle[i] - below[i] * c[i - 1]
        c[i] = above[i] / pivot
        d[i] = (b[i] - below[i] * d[i - 1]) / pivot
    x[-1] = d[-1]
    for i in range(n - 2, -1, -1):
        x[i] = d[i] - c[i] * x[i + 1]
    return x


def gauss_seidel(u):
    u = u.copy()
    for i in range(1, u.shape[0] - 1):
        for j in range(1, u.shape[1] - 1):
            u[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])
    return u


def time_warping(a, b):
    cost = np.full((len(a) + 1, len(b) + 1), np.inf)
    cost[0, 0] = 0.0
    for i in range(len(a)):
        for j in range(len(b)):
            cost[i + 1, j + 1] = abs(a[i] - b[j]) + min(cost[i, j], cost[i, j + 1], cost[i + 1, j])
    return cost[-1, -1]


#: For each program, its arguments at a size.
RAGGED = {
    lu: lambda n: [_positive_definite(n)],
    lu_with_pivots: lambda n: [_random(n, n)],
    cholesky: lambda n: [_positive_definite(n)],
    cholesky_by_elements: lambda n: [_positive_definite(n)],
    forward_substitution: lambda n: [np.tril(_positive_definite(3 * n)), _random(3 * n)],
    back_substitution: lambda n: [np.triu(_positive_definite(3 * n)), _random(3 * n)],
    gram_schmidt: lambda n: [_random(2 * n, n)],
    tridiagonal: lambda n: list(_random(4, 50 * n) + np.array([[0], [12], [0], [0]])),
    gauss_seidel: lambda n: [_random(n, n)],
    time_warping: lambda n: [_random(n), _random(n + 3)],
}


def burgers_step(u, viscosity, xp=np):
    left, right = xp.roll(u, 1), xp.roll(u, -1)
    return u + viscosity * (left - 2 * u + right) - 0.05 * u * (right - left)


def burgers(u, viscosity, steps):
    for _ in range(steps):
        u = burgers_step(u, viscosity)
    return (u**2).sum()


def runge_kutta_step(y, rates, xp=np, dt=0.01):
    def slope(y):
        meetings = y[0] * y[1]
        return xp.array(
            [rates[0] * y[0] - rates[1] * meetings, rates[2] * meetings - rates[3] * y[1]]
        )

    k1 = slope(y)
    k2 = slope(y + dt / 2 * k1)
    k3 = slope(y + dt / 2 * k2)
    return y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + slope(y + dt * k3))


def predators(y, rates, steps):
    for _ in range(steps):
        y = runge_kutta_step(y, rates)
    return (y**2).sum()


#: For each simulation, one step of it and its first two arguments.
SIMULATIONS = {
    burgers: (burgers_step, 0.1 * _random(256), np.array(0.2)),
    predators: (runge_kutta_step, np.ones(2), np.array([1.5, 1.0, 1.0, 3.0])),
}


def checked(x):
    """It is here because pytest rewrites the asserts of a test file, away from their source."""
    if (x < 0).any():
        raise ValueError(f"the least is {x.min()}")
    assert x.max() < 5, "too large"
    return np.sqrt(x)
