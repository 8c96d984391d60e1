"""Calls of differentiable functions with their options, over the inputs of `formulas.py`."""


def _lines(text):
    return [line.strip() for line in text.strip().splitlines()]


def _all(form, **choices):
    found = [form]
    for name, values in choices.items():
        found = [each.replace(f"<{name}>", value) for each in found for value in values.split("|")]
    return found


LAYOUTS = [
    *_all(
        "<array>.<method>",
        array="t|t.T|t.transpose(1, 0, 2)|x.T[::2]|(t.T * 2)|xp.broadcast_to(x.T, (2, 4, 3))",
        method="ravel('K')|ravel(order='A')|flatten('K')|flatten('A')|reshape(2, -1, order='A')",
    ),
    *_lines("""
        xp.reshape(t, (4, 6), order="F")
        xp.ravel(a=t.T, order="k")
        x.astype(float, order="F", copy=False).ravel("K")
        xp.copy(t.T).ravel("K")
    """),
]
SEQUENCES = [
    *_all(
        "xp.<function>(<pair>, <mode>)",
        function="convolve|correlate",
        pair="v[:2], x.ravel()|v[:3], w|v, w|x.ravel(), v|x.ravel()[:7], v[:3]|v, x.ravel()[:7]",
        mode="'same'|'full'|'valid'",
    ),
    *_lines("""
        xp.convolve(s, v)
        xp.correlate(v[:2], w, 1)
        xp.interp(x, xp.cumsum(q) - 3, w)
        xp.interp(3 * x, xp.cumsum(q) - 3, w, s, right=2 * s)
        xp.interp(x, q, w, period=1.3)
        xp.interp(x, [0.1], w[:1])
        xp.interp(s, q[:1], w[:1])
        xp.trapezoid(t, dx=y[:2], axis=1)
        xp.trapezoid(m, dx=x, axis=0)
        xp.trapezoid(t, x)
        xp.trapezoid(t, v[:3], axis=1)
        xp.trapezoid([1.0, 2, 4, 3], v)
        xp.polyval(v, x) + xp.polyval([s, 2.0], x) + xp.polyval(v, 0.5)
        xp.linspace(v, w, 5, False, axis=1)
        xp.linspace(s, w, 3, retstep=True)[1]
        xp.cumsum(a=t, axis=-2)
        xp.cumprod(t[0], dtype=float)
        xp.diff(x, 2, 0, prepend=s, append=y)
        xp.sinc(x) + xp.i0(x)
    """),
]
STATISTICS = [
    *_all(
        "xp.<function>(x, <options>)",
        function="sum|prod|mean|var|std|nansum|nanmean|nanvar|nanstd",
        options="1, where=mask|1, None, None|axis=(0, 1), keepdims=True",
    ),
    *_all("xp.<function>(x, 1, initial=s)", function="sum|prod|max|min|nanmax|logaddexp.reduce"),
    *_all(
        "xp.<function>.<method>",
        function="logaddexp|hypot|fmax|multiply",
        method="reduce(x[:1])|reduce(x, 1, initial=0.5, where=mask)|accumulate(x, axis=-1)",
    ),
    *_lines("""
        xp.var(x, 1, None, None, 1, True)
        xp.std(x, axis=1, mean=y[:, :1], correction=1)
        xp.nanstd(xp.where(mask, x, xp.nan), 1, ddof=1)
        xp.max(x, 1, where=mask, initial=-0.5)
        xp.ptp(t, (0, 2), keepdims=True)
        xp.median(t, (0, 2), keepdims=True)
        xp.median(x, 0, None, False, True)
        xp.sort(t, 1, "stable")
        xp.average(t, 2, q)
        xp.average(t, (2, 1), p.T)
        xp.stack(xp.average(x, 1, q, True, keepdims=True))
        xp.nan_to_num(xp.where(mask, x, xp.nan), nan=s)
        xp.nan_to_num(xp.where(mask, x, xp.inf), True, 0, s)
        xp.linalg.norm(t, -1.5, 1, True) + xp.linalg.norm(t, "fro", (0, 2))[:, None]
        xp.linalg.vector_norm(t, axis=(0, 1), ord=3)
    """),
]
MOVES = [
    *_all("xp.pad(x, pad_width=(1, 5), mode='<mode>')", mode="edge|reflect|symmetric|wrap"),
    *_lines("""
        xp.pad(x, 1, "reflect", reflect_type="even")
        xp.pad(x, (1, 2), constant_values=((1, 2), (3, 4)))
        xp.pad(x, 1, constant_values=s)
        xp.compress([True, False, True], x, axis=0)
        xp.extract(mask, x)
        x.compress([True, False, True], 1)
        xp.take(x, 5 * columns, mode="wrap")
        xp.take(x, 5 * columns, 1, mode="clip")
        xp.delete(arr=x, obj=[0, 2], axis=1)
        xp.resize(x.T, (5, 5))
        xp.roll(t, (1, 2), (0, 2))
        xp.rot90(t, 3, (2, 0))
        xp.diagflat(x[:2], -1)
        xp.fft.fftshift(x, axes=0)
        xp.lib.stride_tricks.sliding_window_view(t, (2, 2), (2, 1))
        xp.block([[[v]], [[w]]])
        xp.block([x[:1], s])
    """),
]
ALGEBRA = [
    *_all(
        "<call>",
        call="xp.linalg.eigh(m, <side>)[0]|xp.linalg.eigh(m, <side>)[1] ** 2"
        "|xp.linalg.eigvalsh(t[:, :, :3], UPLO=<side>)",
        side="'U'|'L'|'u'",
    ),
    *_all("xp.linalg.cholesky(m + ridge, upper=<upper>)", upper="True|False"),
    *_all("xp.linalg.matrix_power(m + ridge / 2, <n>)", n="-2|0|1|5"),
    *_lines("""
        xp.linalg.det(m * [1, 1, 0, 1] + xp.outer(v, [0, 0, 0, 1]))
        xp.linalg.slogdet(a=t[:, :, :3])[1]
        xp.linalg.solve(b=v, a=m + ridge)
        xp.linalg.solve(t[:, :, :3] + ridge[:3, :3], x)
        xp.linalg.multi_dot([v, m, x.T, y, w])
        xp.linalg.trace(t, offset=1, dtype=float)
        xp.trace(t, -1, 2, 0, float)
        xp.einsum(x, [0, 27], t, [..., 0, 27], [27, ...])
        xp.einsum(x, [30, 1], m, [1, 2])
        xp.einsum("ij,kj", x, y, dtype=float, order="F", optimize="greedy")
        xp.einsum("ij,ij->j", x[:1], y)
        xp.cross(x, y, axis=0)
        xp.cross(x, m[:, :3], 0, 1, 0)
        xp.linalg.cross(x.T, v[:3])
        xp.vecdot(x, y, axis=0, keepdims=True)
        xp.kron(v, t[0, :2])
        xp.inner(t, x)
        xp.inner(s, x)
        xp.vdot(x.T, y.T)
        xp.add(x, v, order="F") * xp.exp(x, casting="unsafe")
        xp.matmul(x, m, dtype=float)
        xp.divmod(x, q)[1]
    """),
]
OPTIONS = [*LAYOUTS, *SEQUENCES, *STATISTICS, *MOVES, *ALGEBRA]
