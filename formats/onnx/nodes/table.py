"""The table of standard nodes.

A rule takes a node's inputs by position and its attributes by name, so one parameter serves an
attribute that later became an input. Its defaults are the standard's. The hints `Ints`, `Int` and
`Known` ask for an input's contents, and `Shaped` says that only its shape and dtype are read. The
parameter `outputs` gets the number of outputs that the node lists.

No schema checks a node of ONNX Runtime's, so its rule's signature does. There a `Literal` lists the
values of an attribute that are implemented, and the hint `None` marks an input that is not.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, get_args, get_origin

import numpy as np
from onnx import TensorProto, helper

from opswitch.dispatch.hooks import Traced
from opswitch.formats.onnx.nodes.values import as_operand, integer, integers, known
from opswitch.operators.define.checks import DType
from opswitch.operators.primitives.elementwise import numpy_astype
from opswitch.operators.primitives.indexing import (
    ARRAY,
    WHOLE,
    numpy_broadcast,
    numpy_gather,
    numpy_view,
)
from opswitch.runtime.errors import InvalidType
from opswitch.storage import Spec, Tensor
from opswitch.storage.lengths import lengths_in
from opswitch.storage.spec import require_memory

F = TypeVar("F", bound=Callable[..., Any])

Ints = Annotated[Any, integers]
Int = Annotated[Any, integer]
Known = Annotated[Any, known]
Shaped = Annotated[Any, lambda value: value]


class Rule(NamedTuple):
    """`folds` is False for a node that must be traced even if its inputs are all known.

    A rule that `gives_way` does so to a user's operator of the node's name. One with a `refusal`
    cannot run its node, for that reason.
    """

    run: Callable[..., Any]
    signature: inspect.Signature
    converters: Sequence[Callable[[Any], Any]]
    since: int = 1
    folds: bool = True
    gives_way: bool = False
    refusal: str | None = None

    def fits(self, input_count: int, attributes: Mapping[str, Any]) -> bool:
        try:
            self.signature.bind(*[None] * input_count, **attributes)
        except TypeError:
            return False
        return True

    def objection(self, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> str | None:
        try:
            given = self.signature.bind(*inputs, **attributes).arguments
        except TypeError as error:
            return f"its inputs and attributes are not those that are implemented: {error}"
        for name, value in given.items():
            hint = self.signature.parameters[name].annotation
            if hint is None and value is not None:
                return f"its input {name!r} is not implemented"
            if get_origin(hint) is Literal and value not in get_args(hint):
                listed = ", ".join(map(repr, get_args(hint)))
                return f"{name} = {value!r:.200} is not implemented, only {listed}"
        return None

    def __call__(self, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> Any:
        converters = [*self.converters, *[as_operand] * len(inputs)]
        given = [x if x is None else to(x) for x, to in zip(inputs, converters, strict=False)]
        if given and type(given[0]) is np.ndarray and lengths_in(given[1:]):
            # NumPy would fix the lengths, where a traced array leaves them free.
            given[0] = numpy_view(given[0], key=(...,))
        return self.run(*given, **attributes)


def rule_of(run: Callable[..., Any], since: int = 1, folds: bool = True) -> Rule:
    signature = inspect.signature(run)
    inputs = [x for x in signature.parameters.values() if x.kind <= x.POSITIONAL_OR_KEYWORD]
    converters = [getattr(each.annotation, "__metadata__", [as_operand])[0] for each in inputs]
    return Rule(run, signature, converters, since, folds)


_RULES: defaultdict[str, list[Rule]] = defaultdict(list)


def reads(
    *op_types: str, since: int = 1, folds: bool = True, gives_way: bool = False
) -> Callable[[F], F]:
    def register(run: F) -> F:
        for op_type in op_types:
            _RULES[op_type].append(rule_of(run, since, folds)._replace(gives_way=gives_way))
        return run

    return register


#: For a rule in place of the standard's function body, or of `onnx.reference`.
replaces = partial(reads, gives_way=True)


def contributed(*op_types: str) -> Callable[[F], F]:
    """For nodes of ONNX Runtime's own domain."""
    return replaces(*(f"com.microsoft.{each}" for each in op_types))


def rule_for(op_type: str, opset: int) -> Rule | None:
    rules = [each for each in _RULES.get(op_type, ()) if each.since <= opset]
    return max(rules, key=lambda each: each.since, default=None)


def standard(op_type: str) -> Callable[..., Any]:
    """The function of a standard node's newest rule."""
    return max(_RULES[op_type], key=lambda each: each.since).run


@cache
def dtype_of(code: int) -> DType:
    """The NumPy dtype of an ONNX element type."""
    name = TensorProto.DataType.Name(code) if code in TensorProto.DataType.values() else code
    dtype = helper.tensor_dtype_to_np_dtype(code) if code and name != code else np.dtype(object)
    if dtype.type.__module__ != "numpy" or dtype.kind not in "biufc":
        raise InvalidType(f"the element type {name} is not supported, as NumPy has no such numbers")
    return dtype


def same_dtype(*operands: Tensor) -> None:
    if len(dtypes := {each.dtype for each in operands if each is not None}) > 1:
        raise InvalidType(f"its inputs must have one dtype, got {sorted(map(str, dtypes))}")


def in_dtype(value: Tensor, dtype: Any) -> Tensor:
    return value if value.dtype == dtype else value.astype(dtype)


def broadcast(value: Tensor, shape: Sequence[int]) -> Tensor:
    require_memory(Spec(shape, value.dtype))
    if lengths_in(shape):
        return numpy_broadcast(value, shape=shape)
    return value if value.shape == tuple(shape) else np.broadcast_to(value, shape)


def gathered(data: Tensor, *indices: Tensor, axis: int = 0) -> Tensor:
    """Indexing by arrays, from `axis` on. NumPy's own cannot index a constant by a traced array."""
    return numpy_gather(data, *indices, key=(*[WHOLE] * axis, *[ARRAY] * len(indices), ...))


def copy_for(data: Tensor, *written: Tensor) -> Tensor:
    """A copy of `data` into which these can be written."""
    copy = numpy_astype(data)
    for each in written:
        copy = each.lifted(copy) if isinstance(each, Traced) else copy  # type: ignore[attr-defined]
    return copy
