"""The operator that stands for one which only another library implements."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opswitch.operators.define.registration import primitive
from opswitch.registry.modes import FALLBACK
from opswitch.registry.samples import Sample
from opswitch.storage import Spec, Tensor


@primitive(
    Sample((2, 3), run=np.modf, why="it is an example", results=[Spec((2, 3), "float32")] * 2),
    num_outputs=lambda attrs, _: len(attrs["results"]),
    why_foreign=lambda attrs: attrs["why"],
)
def _foreign(
    *inputs: Tensor, run: Callable[..., Sequence[Any]], why: str, results: Sequence[Spec]
) -> Tensor:
    """`run(*inputs)`, which is always a fallback. `why` goes into the warning or the refusal."""
    pairs = zip(run(*inputs), results, strict=True)
    return tuple(np.array(each, spec.dtype if spec.size else None) for each, spec in pairs)


foreign = _foreign
foreign.infer_storage(lambda query: FALLBACK)
foreign.infer_shape(lambda *_, run, why, results: results)
