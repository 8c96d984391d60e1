"""Recurrent weights that `mxnet.rnn.save_rnn_checkpoint` has stored one gate at a time."""

import re
from collections.abc import Iterable, Mapping
from itertools import count, product, takewhile

import numpy as np

from opswitch.runtime.errors import InvalidValue
from opswitch.storage import Tensor

_GATES = (("_i", "_f", "_c", "_o"), ("_r", "_z", "_o"), ("",))


def joined_gates(stored: Mapping[str, Tensor], wanted: Iterable[str]) -> dict[str, Tensor]:
    """Those of the `wanted` parameters that are stored only in parts."""
    found = {}
    for name in wanted:
        if name not in stored and (parts := _parts(name, stored)):
            if missing := [each for each in parts if each not in stored]:
                raise InvalidValue(f"{name!r} is stored in parts, but {missing[0]!r} is missing")
            arrays = [np.asarray(stored[each]) for each in parts]
            if name.endswith("parameters"):
                arrays = [each.ravel() for each in arrays]
            elif len({each.shape for each in arrays}) > 1 or not arrays[0].ndim:
                raise InvalidValue(f"the parts of {name!r}, {parts}, must have one shape")
            found[name] = np.concatenate(arrays)
    return found


def _parts(name: str, stored: Mapping[str, Tensor]) -> list[str]:
    if unrolled := re.fullmatch(r"(.*[ih]2h)(_weight|_bias)", name):
        stem, kind = unrolled.groups()
        gates = next((each for each in _GATES if stem + each[0] + kind in stored), ())
        return [stem + gate + kind for gate in gates]
    if not name.endswith("parameters"):
        return []
    prefix = name.removesuffix("parameters")

    def has(side: str, layer: int) -> bool:
        return bool(_parts(f"{prefix}{side}{layer}_i2h_weight", stored))

    gates = next((each for each in _GATES if f"{prefix}l0_i2h{each[0]}_weight" in stored), ())
    layers = list(takewhile(lambda layer: has("l", layer), count()))
    order = product(("weight", "bias"), layers, "lr"[: 1 + has("r", 0)], ("i2h", "h2h"), gates)
    return [f"{prefix}{side}{at}_{source}{gate}_{kind}" for kind, at, side, source, gate in order]
