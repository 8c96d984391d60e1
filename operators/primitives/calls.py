"""The primitives that run any other NumPy function as one step."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from opswitch.operators.define.decompositions import decomposition_of
from opswitch.operators.define.registration import primitive
from opswitch.registry.samples import Sample
from opswitch.storage import Array, Spec, Tensor
from opswitch.storage.lengths import Length, replaced

_LIKE_UFUNCS = (np.round, np.around, np.fix, np.nan_to_num, np.sinc, np.isclose, np.i0)


@attrs.frozen
class Operand:
    """Stands for the input at `position` or, counting on from the inputs, a call's result."""

    position: int
    is_scalar: bool = False


class NumPyCall(NamedTuple):
    """`function` is a name for a method of the first argument. Arguments may hold `Operand`s."""

    function: Callable[..., Any] | str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    @property
    def name(self) -> str:
        function = self.function
        owner = getattr(function, "__self__", None)
        name = function if isinstance(function, str) else function.__name__.strip("_")
        return f"{owner.__name__}.{name}" if isinstance(owner, np.ufunc) else name

    @property
    def reads_layout(self) -> bool:
        """Whether its outcome depends on the order of an array's axes in memory."""
        if self.function not in (np.ravel, "flatten", np.reshape, "reshape"):
            return False
        orders = [x.upper() for x in (*self.args, *self.kwargs.values()) if type(x) is str]
        return "A" in orders or "K" in orders or self.kwargs.get("copy") is False

    @property
    def is_elementwise(self) -> bool:
        function, given = self.function, (*self.args, *self.kwargs.values())
        is_ufunc = isinstance(function, np.ufunc) and not function.signature
        are_single = not any(isinstance(each, list | tuple | range | np.ndarray) for each in given)
        return (is_ufunc or function in _LIKE_UFUNCS) and are_single

    def decomposed(self, finite_floats: bool = False) -> "NumPyCall | None":
        """The same call of the function's decomposition, if it has one."""
        function, args, kwargs = self
        if isinstance(owner := getattr(function, "__self__", None), np.ufunc):
            function, args = f"ufunc.{self.name.partition('.')[2]}", (owner, *args)
        found = decomposition_of(function, finite_floats)
        return found and NumPyCall(found, args, kwargs)

    def with_lengths(self, convert: Callable[[Length], Any]) -> "NumPyCall":
        return NumPyCall(self.function, *replaced(convert, (self.args, dict(self.kwargs))))

    def arguments(self, values: Sequence[Any]) -> tuple[Any, Any]:
        kwargs = {name: _filled(values, each) for name, each in self.kwargs.items()}
        return _filled(values, self.args), kwargs


def _filled(values: Sequence[Any], argument: Any) -> Any:
    kind = type(argument)
    if kind is Operand:
        return values[argument.position][()] if argument.is_scalar else values[argument.position]
    return kind([_filled(values, each) for each in argument]) if kind in (tuple, list) else argument


def evaluated(calls: Sequence[NumPyCall], inputs: Sequence[Any]) -> Any:
    """What the last call returns."""
    values = list(inputs)
    for call in calls:
        args, kwargs = call.arguments(values)
        if isinstance(call.function, str):
            values.append(getattr(args[0], call.function)(*args[1:], **kwargs))
        else:
            values.append(call.function(*args, **kwargs))
    return values[-1]


@attrs.frozen
class Calls:
    """Calls as a function of their inputs, which can be the argument of another call."""

    calls: Sequence[NumPyCall]

    def __call__(self, *inputs: Any) -> Any:
        return evaluated(self.calls, inputs)


def _output_count(attributes: Mapping[str, Any], _: int) -> int:
    return len(attributes["results"])


def _sample(function: Callable[..., Any], shape: tuple[int, ...]) -> Sample:
    calls = [NumPyCall(function, (Operand(0),), {})]
    return Sample(np.arange(6.0).reshape(2, 3), calls=calls, results=[Spec(shape, "float64")])


@primitive(_sample(np.sort, (2, 3)), name="_numpy", num_outputs=_output_count, guesses_shapes=True)
def numpy_call(*inputs: Tensor, calls: Sequence[NumPyCall], results: Sequence[Spec]) -> Any:
    """The arrays that the last of `calls` returns, which are to be as `results` says."""
    found = _arrays_in(evaluated(calls, inputs))
    return tuple(each if _is_own(each, inputs) else each.copy("K") for each in found)


def _arrays_in(result: Any) -> tuple[Array, ...]:
    import optree  # Only traced code gets here, and other programs start sooner without it.

    return tuple(map(np.asarray, optree.tree_leaves(result)))


def _is_own(result: Array, inputs: Sequence[Array]) -> bool:
    """A later step may put its own result in this one's place."""
    return result.flags.writeable and not any(np.may_share_memory(result, x) for x in inputs)


@primitive(
    _sample(np.diagonal, (2,)),
    name="_numpy_view",
    num_outputs=_output_count,
    returns_view=True,
    guesses_shapes=True,
)
def numpy_view_call(*inputs: Tensor, calls: Sequence[NumPyCall], results: Sequence[Spec]) -> Any:
    """The same for calls that return views of the first input."""
    return _arrays_in(evaluated(calls, inputs))


@primitive(
    Sample((3, 3), calls=[NumPyCall(np.fill_diagonal, (Operand(0), 1.5), {})]),
    name="_numpy_write",
    mutates=["target"],
    num_outputs=0,
)
def numpy_write_call(target: Tensor, *inputs: Tensor, calls: Sequence[NumPyCall]) -> None:
    """The same for calls that change the first input."""
    evaluated(calls, (target, *inputs))


numpy_write_call.infer_shape(lambda *_, calls: ())
for _op in (numpy_call, numpy_view_call):
    _op.infer_shape(lambda *_, calls, results: results)
