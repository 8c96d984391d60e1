"""A checkpoint as a function of operator calls."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from opswitch.dispatch.hooks import Traced
from opswitch.formats.mxnet.nodes.arrays import as_dtype
from opswitch.graph.tracing.tracer import labelled
from opswitch.operators.define import checks
from opswitch.registry.records import Function
from opswitch.runtime.errors import InvalidType, citing
from opswitch.storage import Tensor
from opswitch.storage.casts import constant
from opswitch.storage.constants import array_of, handle_of
from opswitch.storage.tensors import as_tensor

# A variable's name, or an operation's position and the number of one of its results.
Source = str | tuple[int, int]


class Operation(NamedTuple):
    """`citation` names the node and its variables, for errors."""

    name: str
    op: str
    run: Function
    attrs: Mapping[str, Any]
    inputs: tuple[Source, ...]
    citation: str


class InputType(NamedTuple):
    """An input is cast to `dtype` or, without one, to float32 unless it is a float already.

    It stays as it is if all the inputs in `whole_with` are integers of 32 bits or more.
    """

    dtype: checks.DType | None
    whole_with: tuple[str, ...] = ()


class Network:
    """Runs the operations in order on its inputs. A plan gives `source` as where they come from."""

    source = "a checkpoint"

    def __init__(
        self,
        inputs: Mapping[str, InputType],
        parameters: Mapping[str, Tensor],
        operations: Sequence[Operation],
        heads: Sequence[Source],
    ) -> None:
        self.input_names = tuple(inputs)
        self._inputs, self._operations, self._heads = inputs, operations, heads
        self._parameters = {name: constant(array_of(each)) for name, each in parameters.items()}

    def __call__(self, /, *inputs: Tensor) -> Tensor:
        if len(inputs) != len(self._inputs):
            raise InvalidType(f"the model takes the inputs {self.input_names}, got {len(inputs)}")
        values: dict[Source, Tensor] = dict(self._parameters.items())
        for name, given in zip(self._inputs, inputs, strict=True):
            with citing(f"input {name!r}"):
                values[name] = given if isinstance(given, Traced) else as_tensor(given)
        whole = {name for name in self._inputs if _is_wide_integer(values[name].dtype)}
        for name, (dtype, whole_with) in self._inputs.items():
            if not (whole_with and whole.issuperset(whole_with)):
                with citing(f"input {name!r}"), labelled(name=name, source=self.source):
                    values[name] = as_dtype(values[name], dtype or _float_for(values[name].dtype))
        for position, operation in enumerate(self._operations):
            with citing(operation.citation), labelled(name=operation.name, source=self.source):
                results = operation.run(
                    *(values[source] for source in operation.inputs), **operation.attrs
                )
            before = self._before_reshaping(operation)
            if before and values[before].shape == results.shape:
                # Attention is fused only if no other step lies between its products.
                results = values[before]
            for number, result in enumerate(results if isinstance(results, tuple) else (results,)):
                values[position, number] = result
        outputs = tuple(values[source] for source in self._heads)
        return outputs if len(outputs) > 1 else outputs[0]

    def _before_reshaping(self, operation: Operation) -> Source | None:
        """What the first of two reshapes in a row reads, if the operation is the second."""
        if operation.op != "Reshape" or isinstance(source := operation.inputs[0], str):
            return None
        earlier = self._operations[source[0]]
        return earlier.inputs[0] if earlier.op == "Reshape" else None

    def __reduce__(self) -> tuple[Any, ...]:
        handles = {name: handle_of(array) for name, array in self._parameters.items()}
        arguments = self._inputs, handles, self._operations, self._heads
        return Network, arguments, {"source": self.source}


def _float_for(dtype: checks.DType) -> checks.DType | str:
    return dtype if dtype.kind == "f" else "float32"


def _is_wide_integer(dtype: checks.DType) -> bool:
    # Narrower ones are pixels or masks, which users mean as floats.
    return dtype.kind in "iu" and dtype.itemsize >= 4
