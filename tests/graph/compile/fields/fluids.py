"""Fluid and diffusion solvers on regular grids."""

import logging
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

log = logging.getLogger(__name__)

GRAVITY = 9.81
CFL = 0.45


def poisson_jacobi(source, h, tol=2e-2, max_iter=500):
    """Relax -laplace(u) = source, with u = 0 on the walls, until the relative change is small."""
    source = np.asarray(source)
    u = np.zeros(source.shape)
    rhs = h**2 * source[1:-1, 1:-1]
    change = np.inf
    iterations = 0
    while change > tol and iterations < max_iter:
        new = np.zeros(source.shape)
        new[1:-1, 1:-1] = 0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] + rhs)
        change = np.abs(new - u).max() / new.max()
        u = new
        iterations += 1
    return u, iterations


@dataclass(frozen=True)
class Cavity:
    dx: float
    dt: float = 1e-3
    rho: float = 1.0
    nu: float = 0.1
    lid_speed: float = 1.0
    pressure_sweeps: int = 15


def cavity_flow(u, v, p, cfg, steps):
    """Advance a lid-driven cavity in place by Chorin's projection."""
    dx, dt = cfg.dx, cfg.dt
    if cfg.nu * dt / dx**2 > 0.25:
        raise ValueError(f"dt={dt} is too large for explicit diffusion")
    inner = np.s_[1:-1, 1:-1]

    def ddx(f):
        return (f[1:-1, 2:] - f[1:-1, :-2]) / (2 * dx)

    def ddy(f):
        return (f[2:, 1:-1] - f[:-2, 1:-1]) / (2 * dx)

    def neighbours(f):
        return f[1:-1, 2:] + f[1:-1, :-2] + f[2:, 1:-1] + f[:-2, 1:-1]

    for _ in range(steps):
        u[-1, :] = cfg.lid_speed
        un, vn = u.copy(), v.copy()
        for field, old in ((u, un), (v, vn)):
            diffusion = cfg.nu * (neighbours(old) - 4 * old[inner]) / dx**2
            field[inner] += dt * (diffusion - un[inner] * ddx(old) - vn[inner] * ddy(old))

        b = cfg.rho / dt * (ddx(u) + ddy(v))
        for _ in range(cfg.pressure_sweeps):
            p[inner] = (neighbours(p) - dx**2 * b) / 4
            p[:, 0] = p[:, 1]
            p[:, -1] = p[:, -2]
            p[0, :] = p[1, :]
            p[-1, :] = 0

        u[inner] -= dt / cfg.rho * ddx(p)
        v[inner] -= dt / cfg.rho * ddy(p)
    return u, v, p


def dam_break(depth, dx, t_end):
    """Solve the shallow water equations between two walls, with Rusanov fluxes."""
    q = np.array([depth, np.zeros_like(depth)])
    t = 0.0
    while t < t_end:
        padded = np.pad(q, ((0, 0), (1, 1)), mode="edge")
        padded[1, [0, -1]] *= -1
        h, hu = padded
        if np.any(h <= 0):
            raise RuntimeError(f"the bed ran dry at t={t:.3f}")
        speed = np.abs(hu / h) + np.sqrt(GRAVITY * h)
        dt = min(CFL * dx / speed.max(), t_end - t)
        flux = np.stack([hu, hu**2 / h + 0.5 * GRAVITY * h**2])
        fastest = np.maximum(speed[:-1], speed[1:])
        faces = 0.5 * (flux[:, :-1] + flux[:, 1:]) - 0.5 * fastest * np.diff(padded, axis=1)
        q -= dt / dx * np.diff(faces, axis=1)
        t += dt
    return {"depth": q[0], "velocity": q[1] / q[0]}


class LatticeBoltzmann:
    """Periodic D2Q9 flow past an obstacle, with BGK collisions."""

    cx = np.array([0, 1, 0, -1, 0, 1, -1, -1, 1])
    cy = np.array([0, 0, 1, 0, -1, 1, 1, -1, -1])
    weights = np.array([4 / 9] + [1 / 9] * 4 + [1 / 36] * 4)
    opposite = np.array([0, 3, 4, 1, 2, 7, 8, 5, 6])

    def __init__(self, obstacle, inflow=0.05, tau=0.8):
        self.obstacle = obstacle
        self.tau = tau
        self.time = 0
        rho = np.ones(obstacle.shape)
        self.f = self.equilibrium(rho, inflow * rho, 0 * rho)

    @property
    def density(self):
        return self.f.sum(axis=0)

    @property
    def velocity(self):
        rho = self.density
        return tuple(np.tensordot(c, self.f, axes=1) / rho for c in (self.cx, self.cy))

    def equilibrium(self, rho, ux, uy):
        feq = np.empty((9, *rho.shape))
        usq = 1.5 * (ux**2 + uy**2)
        for i, (cx, cy, w) in enumerate(zip(self.cx, self.cy, self.weights, strict=True)):
            cu = 3 * (cx * ux + cy * uy)
            feq[i] = w * rho * (1 + cu + 0.5 * cu**2 - usq)
        return feq

    def run(self, steps):
        for _ in range(steps):
            for i in range(9):
                self.f[i] = np.roll(self.f[i], (self.cy[i], self.cx[i]), axis=(0, 1))
            bounced = self.f[:, self.obstacle][self.opposite]
            self.f += (self.equilibrium(self.density, *self.velocity) - self.f) / self.tau
            self.f[:, self.obstacle] = bounced
            self.time += 1
        speed = np.hypot(*self.velocity)
        speed[self.obstacle] = 0.0
        return speed


def conjugate_gradient(matrix, b, x, tol=1e-9):
    r = b - matrix @ x
    direction = r.copy()
    rs = r @ r
    for k in range(len(b)):
        if np.sqrt(rs) < tol * np.linalg.norm(b):
            log.debug("CG converged after %d iterations", k)
            break
        ad = matrix @ direction
        alpha = rs / (direction @ ad)
        x = x + alpha * direction
        r -= alpha * ad
        rs, previous = r @ r, rs
        direction = r + rs / previous * direction
    else:
        raise RuntimeError("CG did not converge")
    return x


def implicit_heat(temperature, fourier_number, steps):
    """Take backward Euler steps of the heat equation on a square plate with cold edges."""
    n, m = temperature.shape
    assert n == m, "the plate must be square"
    second = sp.diags([1.0, -2.0, 1.0], [-1, 0, 1], shape=(n, n))
    system = (sp.identity(n * n) - fourier_number * sp.kronsum(second, second)).tocsr()
    x = temperature.ravel()
    for _ in range(steps):
        x = conjugate_gradient(system, x, x)
    return x.reshape(n, n)
