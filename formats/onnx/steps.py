"""A model as the reader holds it: steps over numbered values."""

from collections.abc import Iterable, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

from opswitch.formats.onnx.nodes.table import Rule
from opswitch.runtime.errors import InvalidValue
from opswitch.storage import Spec

Values = dict[int, Any]


class Types(NamedTuple):
    """The type variable of each input and output. Those that share one have one dtype.

    open: the variables of the outputs that can be float16.
    """

    inputs: Sequence[str]
    outputs: Sequence[str]
    open: frozenset[str]


class Step(NamedTuple):
    """One node. An input or output that is left out is None.

    reads: the inputs that are there, and what its subgraphs take from outside.
    labels: the fields of the traced nodes that plans show.
    is_standard: `op_type` has the standard's meaning.
    types: what the standard says of its dtypes.
    """

    op_type: str
    rule: Rule
    attrs: Mapping[str, Any]
    inputs: Sequence[int | None]
    outputs: Sequence[int | None]
    reads: Sequence[int]
    labels: Mapping[str, Any]
    is_standard: bool = False
    types: Types | None = None

    def __str__(self) -> str:
        return f"node {self.labels['name']!r:.200} ({self.op_type:.200})"


class Body(NamedTuple):
    """A graph or a function. `captured` are the values that it reads from the graphs around it.

    `results` are its outputs as the file declares them, with 0 for a length that it leaves open.
    """

    inputs: Sequence[int]
    steps: Sequence[Step]
    outputs: Sequence[int]
    captured: Sequence[int]
    results: Sequence[Spec | None]


def needed_in_order(steps: Sequence[Step], outputs: Iterable[int]) -> list[Step]:
    """The steps that the outputs need. Of two that make one value, the later counts."""
    makers = {value: at for at, step in enumerate(steps) for value in step.outputs}
    sources: dict[int, set[int]] = {}
    pending = [makers[value] for value in outputs if value in makers]
    while pending:
        if (at := pending.pop()) not in sources:
            sources[at] = {makers[value] for value in steps[at].reads if value in makers}
            pending += sources[at]
    # The file's own order is kept if it can be, as exporters write one that needs little memory.
    if all(source < at for at, found in sources.items() for source in found):
        return [steps[at] for at in sorted(sources)]
    try:
        return [steps[at] for at in TopologicalSorter(sources).static_order()]
    except CycleError as error:
        raise InvalidValue(f"{steps[error.args[1][0]]} depends on itself, in a cycle") from None
