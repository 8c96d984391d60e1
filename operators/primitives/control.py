"""The primitives of loops and branches."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from opswitch.operators.define.registration import primitive
from opswitch.registry.samples import Sample
from opswitch.runtime.errors import OpswitchError
from opswitch.storage import Array, Spec, Tensor


class Abandoned(OpswitchError, IndexError, ValueError):
    """A graph has met a case that it does not hold. `source` is the line of the step."""

    source = ""

    def __init__(self, *message: str) -> None:
        super().__init__(
            *message or ["an index is out of range, or the values lead to another error"]
        )


class Body(Protocol):
    """What a region does. `written` has the positions of the inputs that it changes in place."""

    @property
    def results(self) -> Sequence[Spec]: ...

    @property
    def written(self) -> Sequence[int]: ...

    def run(self, inputs: Sequence[Tensor]) -> Sequence[Array]: ...


class _Signs:
    """The body of the sample."""

    results, written = (Spec((3,), bool),), ()

    def run(self, inputs: Sequence[Tensor]) -> Sequence[Array]:
        return [inputs[0] > 0]


def _written(attributes: Mapping[str, Any]) -> list[str]:
    return [f"inputs[{at}]" for at in attributes["body"].written]


@primitive(
    Sample((3,), body=_Signs()),
    name="_region",
    num_outputs=lambda attributes, _: len(attributes["body"].results),
    mutates=_written,
    takes_overlaps=True,
    pure=False,
)
def region(*inputs: Tensor, body: Any, script: Any = None) -> Any:
    """A loop or a branch. `script` is the same work, in the form from which code is generated."""
    return tuple(body.run(inputs))


region.infer_shape(lambda *_, body, script: tuple(body.results))


@primitive(Sample(np.array(True)), name="_require", num_outputs=0)
def require(condition: Tensor) -> None:
    """Give up, unless the condition holds."""
    if not condition:
        raise Abandoned


@primitive(Sample(np.array(2), length=2), name="_bind", num_outputs=0)
def bind_length(count: Tensor, *, length: Any) -> None:
    """In a region, the ragged `length` has the value of `count` from here on."""
    if count < 0:
        raise Abandoned


@primitive(Sample((3,)), name="_push", num_outputs=0)
def push(data: Tensor) -> None:
    """In a region, put a copy on the stack from which the reverse of a loop takes it."""


@primitive(Sample(shape=(3,), dtype="float32"), name="_pop", pure=False)
def pop(*, shape: Sequence[int], dtype: np.dtype[Any]) -> Tensor:
    """In a region, the array on top of the stack. Elsewhere there is no stack, and it is zeros."""
    return np.zeros(shape, dtype)


pop.infer_shape(lambda shape, dtype: Spec(shape, dtype))
for _op in (require, bind_length, push):
    _op.infer_shape(lambda *_, **__: ())

#: These have no effect that outlasts a run of their graph, apart from a region's writes.
CONTROL = frozenset([region, require, bind_length, push, pop])
