"""Arrays with a length that the file leaves for MXNet to infer, such as an initial state's batch.

That length is 1 until the array meets one that has its real length, and is stretched to fit it.
"""

from collections.abc import Sequence

from opswitch.formats.mxnet.nodes.arrays import as_dtype
from opswitch.formats.mxnet.nodes.shapes import arange_like
from opswitch.formats.mxnet.reader.network import Operation, Source
from opswitch.operators.primitives.indexing import numpy_broadcast
from opswitch.registry.records import Attrs
from opswitch.runtime.errors import InvalidValue
from opswitch.storage import Tensor

# The operators whose inputs agree in shape, and the axes in which they need not.
_OWN_AXES: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("elemwise_add", "elemwise_sub", "elemwise_mul", "elemwise_div"), ()),
    **dict.fromkeys(("add_n", "stack", "where"), ()),
    "RNN": (0, 2),
}


def _stretched(data: Tensor, like: Tensor, *, own_axes: Sequence[int]) -> Tensor:
    if data.ndim != like.ndim:
        return data
    shape = [
        other if length == 1 and not {axis, axis - data.ndim} & {*own_axes} else length
        for axis, (length, other) in enumerate(zip(data.shape, like.shape, strict=True))
    ]
    return numpy_broadcast(data, shape=shape)


def _continued(first: Tensor, like: Tensor, *, step: float, repeat: int) -> Tensor:
    return first + arange_like(as_dtype(like, first.dtype), step=step, repeat=repeat, axis=0)


class Unsized:
    """Follows such arrays through `operations`, and adds the operations that stretch them."""

    def __init__(self, operations: list[Operation]) -> None:
        self._operations = operations
        # For each operation that gives such an array, the one that left its length open.
        self._origins: dict[int, Operation] = {}

    def origin(self, source: Source) -> Operation | None:
        return None if isinstance(source, str) else self._origins.get(source[0])

    def append(self, operation: Operation, parameter_count: int) -> None:
        """The operation's inputs after the first start with this many parameters."""
        data = [*operation.inputs[:1], *operation.inputs[1 + parameter_count :]]
        sized = [source for source in data if not self.origin(source)]
        origins = [origin for source in data if (origin := self.origin(source))]
        own_axes = (
            (operation.attrs["dim"],) if operation.op == "Concat" else _OWN_AXES.get(operation.op)
        )
        if sized and own_axes is not None:
            inputs = [self._fitted(source, sized[-1], own_axes) for source in operation.inputs]
            operation = operation._replace(inputs=tuple(inputs))
        elif ranges := [origin for origin in origins if origin.op == "_arange"]:
            raise not_inferred(ranges[0])
        elif not sized and (origins or _leaves_a_length_open(operation.op, operation.attrs)):
            self._origins[len(self._operations)] = origins[0] if origins else operation
        self._operations.append(operation)

    def _fitted(self, source: Source, like: Source, own_axes: Sequence[int]) -> Source:
        if (origin := self.origin(source)) is None:
            return source
        operation = origin._replace(op="broadcast_like", inputs=(source, like))
        if origin.op == "_arange":
            attrs = {name: origin.attrs[name] for name in ("step", "repeat")}
            self._operations.append(operation._replace(run=_continued, attrs=attrs))
        else:
            self._operations.append(
                operation._replace(run=_stretched, attrs={"own_axes": own_axes})
            )
        return len(self._operations) - 1, 0


def _leaves_a_length_open(op: str, attrs: Attrs) -> bool:
    if op == "_arange":
        return attrs["infer_range"] and attrs["stop"] is None
    return op in ("_zeros", "_ones", "_full") and min(attrs["shape"], default=1) < 1


def not_inferred(origin: Operation) -> InvalidValue:
    return InvalidValue(
        f"{origin.citation} ({origin.op}) leaves a length open, and nothing here shows what it is"
    )
