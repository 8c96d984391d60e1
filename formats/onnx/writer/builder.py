"""Collecting the nodes of one ONNX graph or function."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from opswitch.formats.onnx.tensors import placeholder
from opswitch.formats.onnx.writer.uses import Use
from opswitch.operators.define.checks import DType
from opswitch.storage import Array, Shape, Spec
from opswitch.storage.lengths import Length, lengths_in

F = TypeVar("F", bound=Callable[..., Any])

OPSET, IR_VERSION = 21, 10


class NoForm(Exception):
    """The standard has no nodes for this call."""


class Wire(NamedTuple):
    """A value of the ONNX graph."""

    name: str
    spec: Spec

    @property
    def dtype(self) -> DType:
        return self.spec.dtype

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def ndim(self) -> int:
        return self.spec.ndim


def element_type(dtype: Any) -> int:
    if np.dtype(dtype).char in "gG":
        raise NoForm(f"ONNX has no {np.dtype(dtype)}")
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def is_always_empty(shape: Sequence[Any]) -> bool:
    """A free length that happens to be 0 does not count."""
    return any(type(length) is not Length and length == 0 for length in shape)


class Builder:
    """`weights` become initializers. In a function, which has none, they are Constant nodes.

    `use` is that of the result of the call that is being written.
    """

    def __init__(self, inputs: Sequence[Wire], taken: Sequence[str], is_function: bool) -> None:
        self.nodes: list[NodeProto] = []
        self.initializers: list[TensorProto] = []
        self.weights: list[Array] = []
        self.use = Use()
        self._is_function, self._taken = is_function, {*taken, *(x.name for x in inputs)}
        self._numbers, self._made = itertools.count(), dict[object, str]()
        self._axes = {
            length.terms: (each.name, axis)
            for each in reversed(inputs)
            for axis, given in enumerate(each.shape)
            for length in lengths_in(given)
        }

    def _name(self, stem: str) -> str:
        names = (f"{stem.lower()}_{number}" for number in self._numbers)
        return next(name for name in names if name not in self._taken)

    def nodes_for(
        self, op_type: str, count: int, inputs: Sequence[Any], /, **attrs: Any
    ) -> list[str]:
        """An input is a name, a `Wire`, an array, or None if it is left out."""
        names = [x if type(x) is str else "" if x is None else self._operand(x) for x in inputs]
        while names and not names[-1]:
            names.pop()
        outputs = [self._name(op_type) for _ in range(count)]
        given = {name: value for name, value in attrs.items() if not _is_empty(value)}
        self.nodes.append(helper.make_node(op_type, names, outputs, outputs[0], **given))
        return outputs

    def __call__(self, op_type: str, /, *inputs: Any, **attrs: Any) -> str:
        return self.nodes_for(op_type, 1, inputs, **attrs)[0]

    def keep_first(self, count: int) -> None:
        """Drop the later nodes."""
        dropped = {name for node in self.nodes[count:] for name in node.output}
        self._made = {key: name for key, name in self._made.items() if name not in dropped}
        del self.nodes[count:]

    def formal(self, spec: Spec) -> Wire:
        """An input of a subgraph."""
        return Wire(self._name("carried"), spec)

    def subgraph(
        self, inputs: Sequence[Wire], write: Callable[[], list[Wire]]
    ) -> tuple[GraphProto, list[Wire]]:
        """Of the nodes that `write` adds, with its outputs."""
        start = len(self.nodes)
        outputs = [each._replace(name=self("Identity", each)) for each in write()]
        takes, gives = ([*map(_declared, side)] for side in (inputs, outputs))
        graph = helper.make_graph(self.nodes[start:], self._name("graph"), takes, gives)
        self.keep_first(start)
        return graph, outputs

    def bind(self, length: Length, count: Wire) -> None:
        """A ragged length has this value from here on."""
        self._made[length.terms] = self.reshape(self.cast(count, np.int64), [1])

    def _operand(self, value: Wire | Array) -> str:
        if isinstance(value, Wire):
            return value.name
        array = np.asarray(value)
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._made:
            self._made[key] = self("Constant", value=numpy_helper.from_array(array))
        return self._made[key]

    def weight(self, array: Array) -> str:
        if self._is_function:
            return self._operand(array)
        tensor = TensorProto(name=self._name("weight"), dims=array.shape)
        tensor.data_type = element_type(array.dtype)
        placeholder(tensor, len(self.weights))
        self.initializers.append(tensor)
        self.weights.append(array)
        return tensor.name

    def contents(self, wire: Wire) -> Array | None:
        """The array, if the wire is an initializer."""
        pairs = zip(self.initializers, self.weights, strict=True)
        return next((array for tensor, array in pairs if tensor.name == wire.name), None)

    def cast(self, value: Any, dtype: Any) -> Any:
        """A `Wire`, a number or a free length as an input of this dtype."""
        if type(value) is Length:
            value = Wire(self("Squeeze", self._length(value)), Spec((), np.int64))
        if not isinstance(value, Wire):
            with np.errstate(all="ignore"):
                return None if value is None else np.asarray(value).astype(dtype)
        if value.dtype == dtype:
            return value
        return Wire(self("Cast", value, to=element_type(dtype)), Spec(value.shape, dtype))

    def lengths(self, values: Sequence[Any]) -> Any:
        """A vector of int64."""
        if Length not in map(type, values):
            return np.array(values, np.int64)
        parts = [*map(self._length, values)]
        return parts[0] if len(parts) == 1 else self("Concat", *parts, axis=0)

    def reshape(self, value: Any, shape: Sequence[int]) -> str:
        return self("Reshape", value, self.lengths(shape), allowzero=None if -1 in shape else 1)

    def flatten(self, value: Wire) -> str:
        """As a matrix with the same first axis. Not every engine's Flatten takes no rows."""
        columns: Any = math.prod(value.shape[1:])
        is_fixed = type(columns) is not Length and columns > 0
        return self.reshape(value, [-1 if is_fixed else value.shape[0], columns])

    def expand(self, value: Any, shape: Sequence[int]) -> str:
        return self("Expand", value, self.lengths(shape))

    def transpose(self, value: Any, order: Sequence[int]) -> Any:
        is_needed = list(order) != sorted(order)
        return self("Transpose", value, perm=list(order)) if is_needed else value

    def _length(self, length: Any) -> Any:
        """A vector of one element."""
        if type(length) is not Length:
            return np.array([length], np.int64)
        if length.terms not in self._made:
            self._made[length.terms] = self._computed(length)
        return self._made[length.terms]

    def _computed(self, length: Length) -> str:
        if length.terms in self._axes:
            name, axis = self._axes[length.terms]
            return self("Shape", name, start=axis, end=axis + 1)
        ((atoms, factor), *others), shapes = length.terms, length.shapes
        first = Length(shapes, ((atoms[:1], 1),))
        if others:
            rest = length - (head := Length(shapes, length.terms[-1:]))  # type: ignore[operator]
            return self("Add", self._length(head), self._length(rest))
        if len(atoms) > 1 or factor != 1:
            others_of_it = Length(shapes, ((atoms[1:], factor),)) if atoms[1:] else factor
            return self("Mul", self._length(first), self._length(others_of_it))
        function, operands, *_ = shapes.atoms[atoms[0]]
        if function is None:
            raise NoForm("it needs a length that its inputs do not have")
        a, b = map(self._length, operands)
        if function is operator.floordiv:
            if type(operands[1]) is Length:
                # A length of 0 belongs to an empty array, for which any quotient will do.
                b = self("Where", self("Equal", b, self._length(0)), self._length(1), b)
            return self("Div", self("Sub", a, self("Mod", a, b)), b)
        return self("Min" if function is min else "Max", a, b)


def _declared(wire: Wire) -> Any:
    shape = [length if type(length) is int else None for length in wire.shape]
    return helper.make_tensor_value_info(wire.name, element_type(wire.dtype), shape)


def _is_empty(attribute: Any) -> bool:
    return attribute is None or (type(attribute) in (tuple, list) and not attribute)


#: By operator. A rule takes the builder, the Spec of the result (a list if there are several), and
#: the call's inputs and attributes. It gives what the builder takes as an input, or a list.
RULES: dict[Any, Callable[..., Any]] = {}


def writes(*operators: Any) -> Callable[[F], F]:
    def register(rule: F) -> F:
        RULES.update(dict.fromkeys(operators, rule))
        return rule

    return register


class Rewritten(NamedTuple):
    """What a rule may give in place of nodes: NumPy code that is to be traced and written."""

    function: Callable[..., Any]
    operands: Sequence[Any]


def fixed_ints(values: Any) -> list[int]:
    """An attribute cannot follow a free length, so this fixes any."""
    return [*map(int, values)]
