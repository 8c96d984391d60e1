"""The programs of `tests/graph/tracing/programs.py`, as a user of JAX writes them.

Each returns its result, if it has one, and then the arrays that the original updates in place.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy import special

jax.config.update("jax_enable_x64", True)


@partial(jax.jit, static_argnames="steps")
def jacobi_1d(A, B, steps):
    def step(_, fields):
        A, B = fields
        B = B.at[1:-1].set((A[:-2] + A[1:-1] + A[2:]) / 3)
        return A.at[1:-1].set((B[:-2] + B[1:-1] + B[2:]) / 3), B

    return lax.fori_loop(0, steps, step, (A, B))


@partial(jax.jit, static_argnames="steps")
def heat_2d(u, rate, steps):
    def step(_, u):
        middle = u[1:-1, 1:-1]
        change = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * middle
        u = u.at[1:-1, 1:-1].set(middle + rate * change)
        u = u.at[0, :].set(u[1, :])
        return u.at[-1, :].set(u[-2, :]).at[:, 0].set(1.0)

    u = lax.fori_loop(0, steps, step, u)
    return jnp.abs(u).max(), u


@partial(jax.jit, static_argnames="steps")
def heat_3d(A, B, steps):
    def sweep(old, new):
        middle = old[1:-1, 1:-1, 1:-1]
        change = (
            (old[2:, 1:-1, 1:-1] - 2 * middle + old[:-2, 1:-1, 1:-1])
            + (old[1:-1, 2:, 1:-1] - 2 * middle + old[1:-1, :-2, 1:-1])
            + (old[1:-1, 1:-1, 2:] - 2 * middle + old[1:-1, 1:-1, :-2])
        )
        return new.at[1:-1, 1:-1, 1:-1].set(middle + 0.125 * change)

    def step(_, fields):
        B = sweep(*fields)
        return sweep(B, fields[0]), B

    return lax.fori_loop(0, steps, step, (A, B))


@jax.jit
def maxwell_2d(ex, ey, hz, source):
    def step(fields, pulse):
        ex, ey, hz = fields
        ey = ey.at[0, :].set(pulse)
        ey = ey.at[1:, :].set(ey[1:, :] - 0.5 * (hz[1:, :] - hz[:-1, :]))
        ex = ex.at[:, 1:].set(ex[:, 1:] - 0.5 * (hz[:, 1:] - hz[:, :-1]))
        curl = ex[:-1, 1:] - ex[:-1, :-1] + ey[1:, :-1] - ey[:-1, :-1]
        return (ex, ey, hz.at[:-1, :-1].set(hz[:-1, :-1] - 0.7 * curl)), None

    (ex, ey, hz), _ = lax.scan(step, (ex, ey, hz), source)
    return 0.5 * jnp.sum(ex**2 + ey**2 + hz**2), ex, ey, hz


@jax.jit
def floyd_warshall(path):
    def through(k, path):
        return jnp.minimum(path, path[:, k, None] + path[None, k, :])

    return lax.fori_loop(0, len(path), through, path)


@jax.jit
def recursive_blur(image, alpha):
    decay = jnp.exp(-alpha)
    gain = (1 - decay) ** 2 / (1 + 2 * alpha * decay - decay**2)

    def step(state, column):
        new = gain * column + 2 * decay * state[0] - decay**2 * state[1]
        return (new, state[0]), new

    columns, start = image.T, (jnp.zeros(len(image)),) * 2
    _, forward = lax.scan(step, start, columns)
    _, backward = lax.scan(step, start, columns[1:-1], reverse=True)
    return (forward + jnp.pad(backward, ((0, 2), (0, 0)))).T


@jax.jit
def black_scholes(spot, strike, years, rate, volatility):
    spread = volatility * jnp.sqrt(years)
    d1 = (jnp.log(spot / strike) + (rate + 0.5 * volatility**2) * years) / spread
    d2 = d1 - spread
    discounted = strike * jnp.exp(-rate * years)
    call = spot * special.ndtr(d1) - discounted * special.ndtr(d2)
    put = 0.5 * (discounted * special.erfc(d2 / 2**0.5) - spot * special.erfc(d1 / 2**0.5))
    return call, put


def _accelerations(position, mass):
    dx, dy, dz = (axis[None, :] - axis[:, None] for axis in position.T)
    squared = dx**2 + dy**2 + dz**2 + 0.1**2
    inv_r3 = jnp.where(squared > 0, squared**-1.5, squared)
    return jnp.hstack([(each * inv_r3) @ mass for each in (dx, dy, dz)])


@partial(jax.jit, static_argnames="steps")
def n_body(position, velocity, mass, dt, steps):
    def step(_, state):
        position, velocity, acceleration = state
        velocity += acceleration * dt / 2
        position += velocity * dt
        acceleration = _accelerations(position, mass)
        return position, velocity + acceleration * dt / 2, acceleration

    velocity -= jnp.mean(mass * velocity, axis=0) / jnp.mean(mass)
    start = position, velocity, _accelerations(position, mass)
    position, velocity, _ = lax.fori_loop(0, steps, step, start)
    return 0.5 * jnp.sum(mass * velocity**2), position, velocity
