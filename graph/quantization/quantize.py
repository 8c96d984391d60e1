"""`quantize`: a compiled function whose convolutions and FullyConnected layers run in int8."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from opswitch.graph.compile.compiled import Compiled, owning
from opswitch.graph.quantization.lowering import to_int8
from opswitch.graph.quantization.naming import Calibration
from opswitch.graph.quantization.observers import observe
from opswitch.graph.quantization.sensitivity import fragile_values
from opswitch.runtime.errors import InvalidOption, InvalidType, nearest


def quantize(
    model: Callable[..., Any], batches: Iterable[Any], *, exclude: Iterable[str] = ()
) -> Compiled:
    """A copy of `model` that runs its convolutions and FullyConnected layers in int8.

    `model` is a compiled function, a loaded checkpoint or a function of operator calls. It is run
    on `batches`, each an array or a tuple or dict of inputs, to learn the range of its values.
    Later values outside those ranges saturate. `exclude` names steps, as `plan` prints them, that
    stay float32.
    """
    if not callable(model):
        raise InvalidType(f"quantize: 'model' must be a function or a loaded model, got {model!r}")
    names = list(exclude) if np.iterable(exclude) and not isinstance(exclude, str) else [exclude]
    if not all(isinstance(name, str) for name in names):
        raise InvalidOption(f"quantize: 'exclude' must hold names of layers, got {exclude!r}")
    excluded = frozenset(map(str, names))
    function, tune = owning(model)
    observer = observe(function, batches)
    if unknown := sorted(excluded - observer.node_names):
        raise InvalidOption(
            f"quantize: 'exclude' must hold names that plan() prints, got {unknown[0]!r}."
            + nearest(unknown[0], observer.node_names)
        )
    calibration = Calibration(list(observer.weights), observer.observed, {}, excluded)
    fragile = fragile_values(function, calibration, observer.examples)
    return Compiled(
        function, tune, partial(to_int8, calibration=calibration._replace(fragile=fragile))
    )
