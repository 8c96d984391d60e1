"""All that follows a linear layer's sums, as one `Loop`.

The fused operators' bodies apply it in NumPy, oneDNN matches it to post-ops, and the generator
expands it.
"""

from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import attrs
import numpy as np

from opswitch.operators.define import checks
from opswitch.operators.fused.loop import Loop
from opswitch.operators.fused.loop_functions import NotFinite
from opswitch.operators.nn.nonlinearities import NONLINEARITIES
from opswitch.registry.records import Attrs
from opswitch.storage import Array, Shape


@attrs.frozen
class Activate:
    """`alpha` is the slope of "leaky" and "elu". `alpha` and `beta` are the range of "clip"."""

    kind: str
    # 0.0 and -0.0 are equal, and must not share a program.
    alpha: float = attrs.field(eq=repr)
    beta: float = attrs.field(eq=repr)

    def __call__(self, x: Any, slopes: Any = None) -> Any:
        if self.kind == "clip":
            return np.clip(x, self.alpha, self.beta)
        slope = self.alpha if slopes is None else slopes
        return NONLINEARITIES[self.kind].function(checks.widened(x), slope)


@attrs.frozen
class Store:
    """Multiply by the factor, if there is one, and round to the nearest 8-bit integer."""

    dtype: str

    def __call__(self, x: Array, factor: Array | None = None) -> Array:
        scaled = x if factor is None else x * factor
        if self.dtype == "float32":
            return scaled
        if not np.isfinite(x).all() or np.isnan(scaled).any():
            raise NotFinite(
                f"{self.dtype} cannot hold NaN or an infinity; the values must be finite"
            )
        limits = np.iinfo(self.dtype)
        stored: Array = np.rint(np.clip(scaled, limits.min, limits.max)).astype(self.dtype)
        return stored


class Epilogue(NamedTuple):
    """The program's first input is the sums, and the others are the layer's inputs in `names`.

    Each instruction takes the value before it, and at most one of those inputs.
    """

    program: Loop
    names: tuple[str, ...]

    def steps(self) -> list[tuple[Any, str | None]]:
        """Each instruction's function, and the name of the input that it takes."""
        return [
            (function, self.names[operands[1] - 1] if operands[1:] else None)
            for function, operands, _ in self.program.instructions
        ]


def epilogue_of(inputs: Mapping[str, Any], attributes: Attrs) -> Epilogue:
    """For those of a layer's inputs, by name, that are still to be applied and are not None."""
    present = frozenset(name for name, value in inputs.items() if value is not None)
    act = attributes.get("act") and Activate(*map(attributes.get, ("act", "alpha", "beta")))  # type: ignore[arg-type]
    return _epilogue(present, act, attributes.get("dtype"))


@lru_cache(maxsize=256)
def _epilogue(present: Collection[str], act: Activate | None, stored_as: str | None) -> Epilogue:
    arithmetic = (np.multiply, "scale"), (np.add, "bias"), (np.add, "addend")
    steps: list[tuple[Any, str]] = [(f, name) for f, name in arithmetic if name in present]
    steps += [(act, "slopes")] if act else []
    steps += [(Store(stored_as), "factor")] if stored_as else []
    names = tuple(name for _, name in steps if name in present)
    latest, instructions = 0, []
    for number, (function, name) in enumerate(steps, 1 + len(names)):
        operands = (latest, 1 + names.index(name)) if name in present else (latest,)
        instructions.append((function, operands, np.float32))
        latest = number
    return Epilogue(Loop(1 + len(names), instructions, [latest]), names)


def lined_up(name: str, shape: Shape, axis: int, ndim: int) -> Shape:
    """The shape in which an input broadcasts against sums that have their channels along `axis`."""
    after = ndim - 1 - (1 if name == "slopes" else axis % ndim)
    return shape if name == "addend" else (shape[0], *[1] * after)


def applied(sums: Array, axis: int, inputs: Mapping[str, Any], attributes: Attrs) -> Array:
    """The epilogue in NumPy, in the dtype of `sums` until it is stored."""
    values = sums
    for function, name in epilogue_of(inputs, attributes).steps():
        given = (
            [inputs[name].reshape(lined_up(name, inputs[name].shape, axis, sums.ndim))]
            if name
            else []
        )
        values = function(values, *given)
    return values.astype(attributes.get("dtype", sums.dtype), copy=False)
