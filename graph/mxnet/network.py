"""A checkpoint as a function of operator calls."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from opswitch.dispatch.hooks import Traced
from opswitch.graph import names
from opswitch.graph.mxnet.arrays import as_dtype
from opswitch.graph.mxnet.files import citing
from opswitch.operators import checks
from opswitch.registry.records import Function
from opswitch.storage.casts import constant
from opswitch.storage.errors import InvalidType
from opswitch.storage.tensors import Tensor, as_tensor

# A variable's name, or a step's position and the number of one of its results.
Source = str | tuple[int, int]


class Step(NamedTuple):
    """`citation` names the node and its variables, for errors."""

    name: str
    run: Function
    attrs: Mapping[str, Any]
    inputs: tuple[Source, ...]
    citation: str


class Network:
    """Runs the steps in order on its inputs, each of which it first casts to `inputs[name]`."""

    def __init__(
        self,
        inputs: Mapping[str, checks.DType | None],
        parameters: Mapping[str, Tensor],
        steps: Sequence[Step],
        heads: Sequence[Source],
    ) -> None:
        self.input_names = tuple(inputs)
        self._inputs, self._steps, self._heads = inputs, steps, heads
        self._parameters = {name: constant(array) for name, array in parameters.items()}

    def __call__(self, /, *inputs: Tensor) -> Tensor:
        if len(inputs) != len(self._inputs):
            raise InvalidType(f"the model takes the inputs {self.input_names}, got {len(inputs)}")
        values: dict[Source, Tensor] = dict(self._parameters.items())
        for (name, dtype), given in zip(self._inputs.items(), inputs, strict=True):
            with citing(f"input {name!r}"), names.layer(name):
                array: Tensor = given if isinstance(given, Traced) else as_tensor(given)
                values[name] = as_dtype(array, dtype or _float_for(array.dtype))
        for position, step in enumerate(self._steps):
            with citing(step.citation), names.layer(step.name):
                results = step.run(*(values[source] for source in step.inputs), **step.attrs)
            for number, result in enumerate(results if isinstance(results, tuple) else (results,)):
                values[position, number] = result
        outputs = tuple(values[source] for source in self._heads)
        return outputs if len(outputs) > 1 else outputs[0]

    def __reduce__(self) -> tuple[Any, ...]:
        # Through the constructor, since a constant comes out of a pickle as an ordinary array.
        return Network, (self._inputs, self._parameters, self._steps, self._heads)


def _float_for(dtype: checks.DType) -> checks.DType | str:
    return dtype if dtype.kind == "f" else "float32"
