"""A model as the reader holds it: operations over numbered values."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from opswitch.formats.onnx.nodes.table import Rule
from opswitch.formats.ordering import needed, running_order
from opswitch.storage import Spec

Values = dict[int, Any]


class Types(NamedTuple):
    """The type variable of each input and output. Those that share one have one dtype.

    open: the variables of the outputs that can be float16.
    """

    inputs: Sequence[str]
    outputs: Sequence[str]
    open: frozenset[str]


class Operation(NamedTuple):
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
    domain: str = ""

    def __str__(self) -> str:
        return f"node {self.labels['name']!r:.200} ({self.op_type:.200})"


class Body(NamedTuple):
    """A graph or a function. `captured` are the values that it reads from the graphs around it.

    `results` are its outputs as the file declares them, with 0 for a length that it leaves open.
    """

    inputs: Sequence[int]
    operations: Sequence[Operation]
    outputs: Sequence[int]
    captured: Sequence[int]
    results: Sequence[Spec | None]


def every_operation(body: Body) -> Iterator[Operation]:
    """With those of its subgraphs."""
    for operation in body.operations:
        yield operation
        for inner in (each for each in operation.attrs.values() if type(each) is Body):
            yield from every_operation(inner)


def needed_in_order(operations: Sequence[Operation], outputs: Iterable[int]) -> list[Operation]:
    """The operations that the outputs need. Of two that make one value, the later counts."""
    makers = {value: at for at, operation in enumerate(operations) for value in operation.outputs}

    def makers_of(values: Iterable[int]) -> list[int]:
        return [makers[value] for value in values if value in makers]

    sources = needed(makers_of(outputs), lambda at: makers_of(operations[at].reads))
    return [operations[at] for at in running_order(sources, lambda at: str(operations[at]))]
