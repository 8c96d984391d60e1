"""Particle codes and integrators of ordinary differential equations."""

import itertools
import math
from collections import namedtuple
from dataclasses import dataclass, field

import numpy as np

SETTINGS = {"G": 1.0, "softening": 0.3}

Trajectory = namedtuple("Trajectory", "t y")


def accelerations(pos, mass):
    delta = pos[np.newaxis, :, :] - pos[:, np.newaxis, :]
    inv_r3 = (np.sum(delta**2, axis=-1) + SETTINGS["softening"] ** 2) ** -1.5
    np.fill_diagonal(inv_r3, 0.0)
    return SETTINGS["G"] * np.einsum("ijk,ij,j->ik", delta, inv_r3, mass)


def nbody_leapfrog(pos, vel, mass, dt, steps):
    pos, vel = np.array(pos, dtype=float), np.array(vel, dtype=float)
    vel -= np.average(vel, axis=0, weights=mass)
    kinetic = np.zeros(steps)
    acc = accelerations(pos, mass)
    for step in range(steps):
        vel += 0.5 * dt * acc
        pos += dt * vel
        acc = accelerations(pos, mass)
        vel += 0.5 * dt * acc
        kinetic[step] = 0.5 * np.sum(mass[:, None] * vel**2)
    return pos, vel, kinetic


@dataclass
class LennardJones:
    """Molecular dynamics in a periodic box, in reduced units, with a Langevin thermostat."""

    pos: np.ndarray
    vel: np.ndarray
    box: float
    temperature: float = 0.2
    friction: float = 1.0
    cutoff: float = 2.5
    dt: float = 0.004
    seed: int = 0
    energies: list = field(default_factory=list)

    def __post_init__(self):
        self.rng = np.random.default_rng(self.seed)

    def forces(self):
        i, j = np.triu_indices(len(self.pos), k=1)
        d = self.pos[i] - self.pos[j]
        d -= self.box * np.round(d / self.box)
        r2 = (d * d).sum(axis=1)
        near = r2 < self.cutoff**2
        inv6 = 1.0 / r2[near] ** 3
        pair = (24 * inv6 * (2 * inv6 - 1) / r2[near])[:, None] * d[near]
        total = np.zeros_like(self.pos)
        np.add.at(total, i[near], pair)
        np.subtract.at(total, j[near], pair)
        return total, float(np.sum(4 * inv6 * (inv6 - 1)))

    def advance(self, steps):
        damping = math.exp(-self.friction * self.dt)
        kick = math.sqrt((1 - damping**2) * self.temperature)
        for _ in range(steps):
            force, potential = self.forces()
            self.vel += self.dt * force
            self.vel = damping * self.vel + kick * self.rng.standard_normal(self.vel.shape)
            self.pos = (self.pos + self.dt * self.vel) % self.box
            self.energies.append(potential + 0.5 * np.sum(self.vel**2))
        return self.pos, np.mean(self.energies[-steps:])


def particle_in_cell(x, v, length, cells=128, dt=0.1, steps=12):
    """Push the electrons of a periodic plasma in place, and return the field energy per step."""
    dx = length / cells
    k = 2 * np.pi * np.fft.rfftfreq(cells, d=dx)
    energy = []
    for _ in range(steps):
        cell = np.floor(x / dx).astype(int)
        frac = x / dx - cell
        left, right = cell % cells, (cell + 1) % cells
        density = np.bincount(left, weights=1 - frac, minlength=cells)
        density += np.bincount(right, weights=frac, minlength=cells)
        charge = np.fft.rfft(1 - density * cells / x.size)
        spectrum = np.zeros_like(charge)
        spectrum[1:] = charge[1:] / (1j * k[1:])
        e = np.fft.irfft(spectrum, n=cells)
        v -= dt * ((1 - frac) * e[left] + frac * e[right])
        x += dt * v
        np.mod(x, length, out=x)
        energy.append(0.5 * dx * np.dot(e, e))
    return np.array(energy)


def rk4(rhs, y, t, dt):
    while True:
        yield t, y
        k1 = rhs(t, y)
        k2 = rhs(t + dt / 2, y + dt / 2 * k1)
        k3 = rhs(t + dt / 2, y + dt / 2 * k2)
        k4 = rhs(t + dt, y + dt * k3)
        t, y = t + dt, y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)


def seir_epidemic(initial, days, *, beta=0.5, incubation=5.0, recovery=7.0):
    def rhs(t, y):
        s, e, i, _ = y
        infections = beta * (1 + 0.2 * math.cos(2 * math.pi * t / 365)) * s * i / y.sum()
        onsets, recoveries = e / incubation, i / recovery
        return np.array([-infections, infections - onsets, onsets - recoveries, recoveries])

    states = rk4(rhs, np.asarray(initial, dtype=float), 0.0, 0.5)
    times, values = zip(*itertools.islice(states, 2 * days + 1), strict=True)
    return Trajectory(np.array(times), np.vstack(values))


def adaptive_rk23(rhs, y0, t_end, tol=1e-5):
    """Integrate with the Bogacki-Shampine pair, and count the rejected steps."""
    y = np.atleast_1d(y0).astype(float)
    t, h, rejected = 0.0, 0.5, 0
    k1 = rhs(t, y)
    while t_end - t > 1e-9:
        h = min(h, t_end - t)
        k2 = rhs(t + h / 2, y + h / 2 * k1)
        k3 = rhs(t + 3 * h / 4, y + 3 * h / 4 * k2)
        trial = y + h * (2 * k1 + 3 * k2 + 4 * k3) / 9
        k4 = rhs(t + h, trial)
        estimate = h * (-5 * k1 / 72 + k2 / 12 + k3 / 9 - k4 / 8)
        error = np.sqrt(np.mean((estimate / (tol * (1 + np.abs(y)))) ** 2))
        if not np.isfinite(error):
            raise FloatingPointError(f"the solution blew up at t={t}")
        if error <= 1:
            t, y, k1 = t + h, trial, k4
        else:
            rejected += 1
        h *= min(4.0, max(0.2, 0.9 * error ** (-1 / 3)))
    return y, rejected
