"""One-line functions that NumPy and JAX spell alike.

A formula is source text, which is also its name in a test. `xp` is the array module, `sp` the
special functions, and the arguments are those of `INPUTS` that it mentions.
"""

import numpy as np

# Shape, least and greatest value.
INPUTS = {
    "x": ((3, 4), -2, 2),
    "y": ((3, 4), -2, 2),
    "v": ((4,), -2, 2),
    "w": ((4,), -2, 2),
    "s": ((), 0.5, 2),
    "p": ((3, 4), 0.5, 2.5),
    "q": ((4,), 0.5, 2.5),
    "u": ((3, 4), 0.15, 0.85),
    "m": ((4, 4), -1, 1),
    "t": ((2, 3, 4), -1, 1),
}
CONSTANTS = {
    "rows": np.array([2, 0, 2, -1]),
    "columns": np.array([1, 3, 1, 0]),
    "picks": np.array([[0, 0], [3, 1], [2, 2]]),
    "mask": np.arange(12).reshape(3, 4) % 3 != 1,
    # Added to `m`, it keeps the matrix far from singular.
    "ridge": 3 * np.eye(4),
}


def _each(form, names):
    return [form.format(name) for name in names.split()]


def _lines(text):
    return [line.strip() for line in text.strip().splitlines()]


ELEMENTWISE = [
    *_each("xp.{}(x)", "negative positive absolute fabs square conjugate exp exp2 expm1"),
    *_each("xp.{}(x)", "sin cos sinh cosh tanh arctan arcsinh deg2rad rad2deg degrees radians"),
    *_each("x * xp.{}(x)", "sign floor ceil trunc rint"),
    *_each("xp.{}(p)", "sqrt reciprocal log log2 log10 log1p"),
    *_each("xp.{}(u)", "tan arcsin arccos arctanh"),
    *_each("xp.{}(x, v)", "add subtract multiply maximum minimum fmax fmin copysign"),
    *_each("xp.{}(x, v)", "arctan2 hypot logaddexp logaddexp2"),
    *_each("xp.{}(x, q)", "divide remainder fmod"),
    *_each("xp.{}(p, v)", "power float_power"),
    *_each("sp.{}(x)", "erf erfc expit ndtr log_ndtr i0 i1 i0e i1e"),
    *_each("sp.{}(p)", "gammaln gamma digamma entr"),
    *_each("sp.{}(u)", "erfinv logit ndtri"),
    *_each("sp.{}(p, q)", "xlogy xlog1py betaln rel_entr"),
    *_lines("""
        xp.arccosh(1 + p)
        xp.cbrt(p) + xp.cbrt(-q)
        xp.ldexp(x, columns)
        xp.modf(x)[0]
        x * xp.heaviside(y, 0.5)
        x * (y // q)
        x**2 + x**3 + p**-1 + p**0.5 + 2**x + x**0
        s * x / (s + p) - 1 / s
        xp.where(x > 0, x * y, v)
        xp.where(mask, 0.0, x)
        xp.clip(x, -0.5, 1.0)
        xp.clip(x, -q, p)
    """),
]
REDUCTIONS = [
    *_each("xp.{}(x)", "sum mean prod max min var std linalg.norm cumsum"),
    *_each("xp.{}(t, axis=1)", "sum mean prod max min var std linalg.norm cumsum cumprod"),
    *_each("t.{}(axis=(0, -1), keepdims=True)", "sum prod max std"),
    *_lines("""
        xp.var(x, axis=0, ddof=1)
        xp.sum(x, axis=1, where=mask)
        xp.prod(x * mask, axis=1)
        xp.cumprod(x * mask, axis=1)
        xp.linalg.norm(v, 1) + xp.linalg.norm(w, 3) + xp.linalg.norm(q, xp.inf)
        xp.add.reduce(x, axis=1)
        xp.add.accumulate(x, axis=1)
        xp.multiply.outer(v, w)
        xp.diff(x, axis=1)
    """),
]
MOVES = _lines("""
    x[1]
    x[1, -2]
    t[::-1, None, 1:, ::2]
    t[..., 0]
    x[rows]
    x[rows, columns]
    x[rows[:, None], columns]
    t[1, :, columns]
    x[mask]
    xp.take(x, columns, axis=1)
    xp.take_along_axis(x, picks, axis=1)
    t.transpose(2, 0, 1).reshape(4, 6)
    xp.moveaxis(t, 0, -1).ravel()
    xp.flip(x, 1) * x
    xp.broadcast_to(v, (2, 3, 4))
    xp.concatenate([x, y, x], axis=1)
    xp.stack([v, w], axis=-1)
    xp.vstack([x, v])
    xp.hstack([v, s])
    xp.split(x, 2, axis=1)[1]
    xp.pad(x, ((1, 0), (2, 1)))
    xp.pad(x, 2, mode="edge")
    xp.pad(x, 2, mode="reflect")
    xp.pad(x, 2, mode="wrap")
    xp.roll(x, 5)
    xp.roll(x, -1, axis=1)
    xp.tile(x, (2, 1, 2))
    xp.repeat(x, 2, axis=0)
    xp.repeat(v, columns)
    xp.sort(x, axis=0)
    xp.sort(x, axis=None)
    xp.tril(x)
    xp.triu(t, 1)
    xp.diag(v, 1)
    xp.diag(m, -1)
    xp.diagonal(t, axis1=2, axis2=0)
    xp.trace(m)
""")
PRODUCTS = _lines("""
    xp.dot(v, w)
    xp.dot(x, v)
    xp.dot(t, m)
    xp.dot(x, t.mT)
    xp.dot(s, x)
    v @ m
    x @ x.T
    t @ m
    t @ v
    t[:, None] @ t.mT
    xp.outer(x, v)
    xp.vecdot(x, v)
    xp.tensordot(t, x)
    xp.tensordot(t, y, axes=(1, 0))
    xp.einsum("ij,kj->ik", x, y)
    xp.einsum("ij,jk", x, m)
    xp.einsum("ii->i", m)
    xp.einsum("ii", m)
    xp.einsum("ii,ji->j", m, x)
    xp.einsum("ijk->j", t)
    xp.einsum("ij,k->i", x, v)
    xp.einsum("i,ij,j", v, m, w)
    xp.einsum("...j,...j->...", t, x)
    xp.einsum("b...,b...->...", t, t)
    xp.linalg.solve(m + ridge, v)
    xp.linalg.solve(m + ridge, x.T)
    xp.linalg.inv(m + ridge)
    xp.linalg.det(m)
    xp.linalg.det(t[:, :, :3])
""")
FORMULAS = [*ELEMENTWISE, *REDUCTIONS, *MOVES, *PRODUCTS]


def _parameters(formula):
    mentioned = compile(formula, formula, "eval").co_names
    return [name for name in INPUTS if name in mentioned]


def arguments(formula):
    rng = np.random.default_rng(0)
    drawn = {name: rng.uniform(low, high, shape) for name, (shape, low, high) in INPUTS.items()}
    return [np.asarray(drawn[name]) for name in _parameters(formula)]


def loss(formula, xp, sp):
    """One number, to which each element of the formula's result adds in its own way.

    It is curved, so that the second derivative of a linear formula passes through its gradient.
    """
    source = f"lambda {', '.join(_parameters(formula))}: {formula}"
    function = eval(source, {"xp": xp, "sp": sp, **CONSTANTS})

    def weighted(*given):
        result = function(*given)
        weights = np.random.default_rng(1).uniform(0.5, 1.5, result.shape)
        return xp.sum((result + 0.125 * result * result) * weights)

    return weighted
