"""The programs of `tests/graph/tracing/programs.py`, as a user of Numba writes them.

They are left undecorated, to be compiled both with and without `parallel=True`.
"""

import math

import numpy as np
from numba import prange


def jacobi_1d(A, B, steps):
    for _ in range(steps):
        for i in prange(len(A) - 2):
            B[i + 1] = (A[i] + A[i + 1] + A[i + 2]) / 3
        for i in prange(len(A) - 2):
            A[i + 1] = (B[i] + B[i + 1] + B[i + 2]) / 3


def heat_2d(u, rate, steps):
    rows, columns = u.shape
    old, new = u, u.copy()
    for _ in range(steps):
        for i in prange(1, rows - 1):
            for j in range(1, columns - 1):
                around = old[i + 1, j] + old[i - 1, j] + old[i, j + 1] + old[i, j - 1]
                new[i, j] = old[i, j] + rate * (around - 4 * old[i, j])
        for j in range(columns):
            new[0, j], new[-1, j] = new[1, j], new[-2, j]
        for i in range(rows):
            new[i, 0] = 1.0
        old, new = new, old
    largest = 0.0
    for i in range(rows):
        for j in range(columns):
            u[i, j] = old[i, j]
            largest = max(largest, abs(u[i, j]))
    return largest


def heat_3d(A, B, steps):
    old, new = A, B
    for _ in range(2 * steps):
        for i in prange(1, A.shape[0] - 1):
            for j in range(1, A.shape[1] - 1):
                for k in range(1, A.shape[2] - 1):
                    middle = old[i, j, k]
                    new[i, j, k] = middle + 0.125 * (
                        (old[i + 1, j, k] - 2 * middle + old[i - 1, j, k])
                        + (old[i, j + 1, k] - 2 * middle + old[i, j - 1, k])
                        + (old[i, j, k + 1] - 2 * middle + old[i, j, k - 1])
                    )
        old, new = new, old


def maxwell_2d(ex, ey, hz, source):
    rows, columns = hz.shape
    for pulse in source:
        for j in range(columns):
            ey[0, j] = pulse
        for i in prange(rows):
            if i > 0:
                for j in range(columns):
                    ey[i, j] -= 0.5 * (hz[i, j] - hz[i - 1, j])
            for j in range(1, columns):
                ex[i, j] -= 0.5 * (hz[i, j] - hz[i, j - 1])
        for i in prange(rows - 1):
            for j in range(columns - 1):
                hz[i, j] -= 0.7 * (ex[i, j + 1] - ex[i, j] + ey[i + 1, j] - ey[i, j])
    energy = 0.0
    for i in prange(rows):
        for j in range(columns):
            energy += ex[i, j] ** 2 + ey[i, j] ** 2 + hz[i, j] ** 2
    return 0.5 * energy


def floyd_warshall(path):
    for k in range(len(path)):
        onward = path[k].copy()
        for i in prange(len(path)):
            first_leg = path[i, k]
            for j in range(len(path)):
                path[i, j] = min(path[i, j], np.int32(first_leg + onward[j]))


def recursive_blur(image, alpha):
    decay = math.exp(-alpha)
    gain = (1 - decay) ** 2 / (1 + 2 * alpha * decay - decay**2)
    b1, b2 = 2 * decay, -(decay**2)
    result = np.empty_like(image)
    for i in prange(image.shape[0]):
        last = before = 0.0
        for j in range(image.shape[1]):
            last, before = gain * image[i, j] + b1 * last + b2 * before, last
            result[i, j] = last
        last = before = 0.0
        for j in range(image.shape[1] - 3, -1, -1):
            last, before = gain * image[i, j + 1] + b1 * last + b2 * before, last
            result[i, j] += last
    return result


def black_scholes(spot, strike, years, rate, volatility):
    call, put, root = np.empty_like(spot), np.empty_like(spot), math.sqrt(2)
    for i in prange(len(spot)):
        spread = volatility * math.sqrt(years[i])
        d1 = (math.log(spot[i] / strike[i]) + (rate + 0.5 * volatility**2) * years[i]) / spread
        d2 = d1 - spread
        discounted = strike[i] * math.exp(-rate * years[i])
        call[i] = 0.5 * (spot[i] * math.erfc(-d1 / root) - discounted * math.erfc(-d2 / root))
        put[i] = 0.5 * (discounted * math.erfc(d2 / root) - spot[i] * math.erfc(d1 / root))
    return call, put


def n_body(position, velocity, mass, dt, steps):
    count = len(mass)
    for axis in range(3):
        momentum = total = 0.0
        for i in range(count):
            momentum += mass[i, 0] * velocity[i, axis]
            total += mass[i, 0]
        for i in range(count):
            velocity[i, axis] -= momentum / total
    for step in range(steps + 1):
        # The half kicks that end one step and begin the next use the same forces.
        kick = dt if 0 < step < steps else dt / 2
        for i in prange(count):
            ax = ay = az = 0.0
            for j in range(count):
                dx = position[j, 0] - position[i, 0]
                dy = position[j, 1] - position[i, 1]
                dz = position[j, 2] - position[i, 2]
                squared = dx**2 + dy**2 + dz**2 + 0.1**2
                pull = mass[j, 0] * squared**-1.5
                ax, ay, az = ax + dx * pull, ay + dy * pull, az + dz * pull
            velocity[i, 0] += ax * kick
            velocity[i, 1] += ay * kick
            velocity[i, 2] += az * kick
        for i in range(count if step < steps else 0):
            for axis in range(3):
                position[i, axis] += velocity[i, axis] * dt
    energy = 0.0
    for i in range(count):
        for axis in range(3):
            energy += mass[i, 0] * velocity[i, axis] ** 2
    return 0.5 * energy
