"""Arrays whose contents are known, such as `np.zeros(n)`, and the calls that may change that.

NumPy computes with such an array at once, so Python can read it. When a traced value is stored in
it, it becomes a traced value itself, and so do its views.
"""

import copy
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from opswitch.dispatch import hooks
from opswitch.graph.tracing.captures import same_contents
from opswitch.graph.tracing.errors import UNFOLLOWED_STORE, in_engine, refused
from opswitch.graph.tracing.flat import Flat
from opswitch.graph.tracing.lowering.matrices import is_matrix, kind_of
from opswitch.graph.tracing.lowering.numbers import is_run_time
from opswitch.graph.tracing.lowering.parameters import with_out_by_name
from opswitch.graph.tracing.lowering.table import as_kind, leaves_of
from opswitch.graph.tracing.scalars import Lowered, Number, concrete
from opswitch.graph.tracing.stand_ins import (
    CONVERSIONS,
    OPERATORS,
    StandIn,
    array_namespace,
    is_stand_in,
    operand,
)
from opswitch.operators.primitives.elementwise import numpy_astype, numpy_full_like
from opswitch.runtime import sparse
from opswitch.runtime.callers import in_users_code
from opswitch.runtime.scoping import Assigned
from opswitch.storage.lengths import is_free
from opswitch.storage.row_sparse import RowSparse

_IN_PLACE = {f for name, f in OPERATORS.items() if f"__r{name[3:]}" in OPERATORS and name[2] == "i"}
_WRITE_THEIR_FIRST = {
    *_IN_PLACE, operator.setitem, "fill", "put", "sort", "partition", np.copyto, np.putmask,
    np.place, np.put, np.put_along_axis, np.fill_diagonal,
}  # fmt: skip
_ARITHMETIC = {*OPERATORS.values()} - {operator.getitem, operator.contains, round}
# These change the array object, or reach outside the process.
_UNTRACED_METHODS = ("tofile", "dump", "resize", "setflags")


def is_real_array(value: object) -> bool:
    return issubclass(type(value), np.ndarray | RowSparse) or (
        not is_stand_in(value) and sparse.issparse(value)
    )


class KnownArray(StandIn):
    """`array` is real until a traced value is stored in it. Under a tape it may be a graph's value.

    is_own: the function made it, and no other code has seen it.
    base, view: for a view, what it was taken of, and the function that takes it again.
    """

    array: Any
    is_own: bool
    base_array: "KnownArray | None"

    def __init__(
        self,
        array: Any,
        is_own: bool = True,
        base: "KnownArray | None" = None,
        view: Callable[[Any], Any] | None = None,
    ) -> None:
        vars(self).update(array=array, is_own=is_own, base_array=base, _view=view)
        vars(self)["_taken_of"] = base if base is None else base.as_operand()

    @property
    def root(self) -> "KnownArray":
        return self if self.base_array is None else self.base_array.root

    def as_operand(self) -> Any:
        if (
            self.base_array is not None
            and (now := self.base_array.as_operand()) is not self._taken_of
        ):
            vars(self).update(array=in_engine(self._view, now), _taken_of=now)
        return self.array

    def plain_class(self) -> type:
        array = self.as_operand()
        return array.plain_class() if is_stand_in(array) else type(array)

    @property
    def can_be_traced(self) -> bool:
        array = self.array
        return isinstance(array, Lowered) or (
            self.is_own and not is_matrix(array) and array.flags.writeable
        )

    def disown(self) -> None:
        vars(self.root)["is_own"] = False

    def make_traced(self, values: Sequence[Any] = ()) -> None:
        """So that these values, and any of the graph that is being traced, can be stored in it."""
        root = self.root
        array = root.array
        if not isinstance(array, Lowered):
            if not root.can_be_traced:
                _refuse_writes_outside([root])
                raise refused(UNFOLLOWED_STORE)
            array = _as_node(array) if hooks.trace_for(()) else array
        for each in (x.run_time.value if type(x) is Number and x.run_time else x for x in values):
            array = each.lifted(array) if isinstance(each, hooks.Traced) else array  # type: ignore[attr-defined]
        vars(root)["array"] = array

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name == "flat":
            return Flat(self)
        if name in _UNTRACED_METHODS and hooks.trace_for(()):
            raise refused(f"an array's method {name} cannot be traced")
        if not callable(found := getattr(self.as_operand(), name)):
            is_array = is_real_array(found) or isinstance(found, Lowered)
            return _on_known(name, operator.attrgetter(name), self) if is_array else found
        return partial(_on_known, name, partial(_method, name), self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("real", "imag", "flat"):
            getattr(self, name)[...] = value
        elif not self.root.is_own and hooks.trace_for(()):
            raise refused(f"it sets the {name} of an array from outside the function")
        else:
            setattr(self.as_operand(), name, concrete(_operands(value)))
            self.disown()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.as_operand(), dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        return applied(function, function, inputs, kwargs)

    def __array_function__(self, function: Any, _: Any, args: Any, kwargs: Any) -> Any:
        return applied(function, function, args, kwargs)

    def __array_namespace__(self, api_version: str | None = None) -> Any:
        return array_namespace(api_version)

    def __iter__(self) -> Iterator[Any]:
        iter(array := self.as_operand())
        return (operator.getitem(self, at) for at in range(array.shape[0]))

    def __copy__(self, memo: object = None) -> Any:
        return _on_known("copy", copy.deepcopy, self)

    __deepcopy__ = __copy__


def traced_among(args: Any, kwargs: dict[str, Any]) -> list[Any]:
    leaves = leaves_of((args, *kwargs.values()))
    found = [each.as_operand() if type(each) is KnownArray else each for each in leaves]
    return [each for each in found if isinstance(each, Lowered)]


def _method(name: str, array: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(array, name)(*args, **kwargs)


def _on_known(function: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """An operator or a method. A real array's own would not hand a traced operand to the trace."""

    def on_stand_in(array: Any, /, *others: Any, **keywords: Any) -> Any:
        leaves = [*leaves_of((others, *keywords.values()))]
        if is_real_array(array) and (trace := hooks.trace_for(leaves)) and _is_traced(leaves):
            array = as_kind((hooks.trace_for(()) or trace).constant(array), kind_of(array))
        return call(array, *others, **keywords)

    return applied(function, on_stand_in, args, kwargs)


def _is_traced(leaves: Sequence[Any]) -> bool:
    return any(
        isinstance(x, Lowered) or type(x) is Number or is_run_time(x) or _has_free_length(x)
        for x in leaves
    )


def _has_free_length(index: Any) -> bool:
    return any(map(is_free, (index.start, index.stop) if type(index) is slice else [index]))


def _as_node(array: Any) -> Any:
    if array.size and array.flags.forc:
        first = np.asarray(array[(0,) * array.ndim])
        if same_contents(array, np.broadcast_to(first, array.shape)):
            return filled(array.shape, first, "C" if array.flags.c_contiguous else "F")
    return numpy_astype(array)


def zeros(shape: Sequence[int], dtype: Any) -> Any:
    return filled(shape, np.zeros((), dtype))


def filled(shape: Sequence[int], value: Any, order: Any = "C") -> Any:
    """A new array of the graph that is being traced. `value` is an array with its dtype."""
    is_zero = type(value) is np.ndarray and not any(value.tobytes())
    like = np.zeros((), value.dtype)
    return numpy_full_like(
        like, None if is_zero else value, shape=shape, dtype=value.dtype, order=order
    )


def _operands(value: Any, convert: Callable[[Any], Any] = operand) -> Any:
    """For NumPy, lists and tuples of any class become plain ones."""
    kind = type(value)
    if kind is slice:
        return slice(*_operands((value.start, value.stop, value.step), convert))
    if kind in (tuple, list) or (convert is operand and issubclass(kind, tuple | list)):
        return (tuple if issubclass(kind, tuple) else list)([_operands(x, convert) for x in value])
    return convert(value)


def _written(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    is_at = isinstance(getattr(function, "__self__", None), np.ufunc) and function.__name__ == "at"
    first = args[:1] if is_at or function in _WRITE_THEIR_FIRST else ()
    by_position = args[function.nin :] if type(function) is np.ufunc else ()
    out = with_out_by_name(function, tuple(args), kwargs)[1].get("out")
    return [*leaves_of((first, by_position, out))]


def applied(
    function: Any,
    call: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    written: Sequence[Any] | None = None,
    convert: Callable[[Any], Any] = operand,
) -> Any:
    """`call` of the operands, with the arrays that it gives as known ones.

    `function` says what the call means to NumPy. An operator's call gives what it has `written`.
    """
    leaves = [*leaves_of((args, *kwargs.values()))]
    if not in_users_code.get() and KnownArray not in map(type, leaves):
        return call(*args, **kwargs)
    with Assigned(in_users_code, False):
        known = [each for each in leaves if type(each) is KnownArray]
        values = [x.as_operand() if type(x) is KnownArray else x for x in leaves]
        is_traced = written is not None or any(isinstance(each, Lowered) for each in values)
        is_traced = is_traced or _computes_with_a_number(function, values)
        is_traced = is_traced or (bool(known) and any(map(is_run_time, values)))
        is_table = function is operator.getitem and known and not known[0].root.is_own
        is_traced = is_traced or (bool(is_table) and any(map(_has_free_length, values)))
    if not is_traced:
        # NumPy's own errors are those of the plain call, so the function may handle them.
        given, keywords = concrete(_operands(args, convert)), _by_name(kwargs, convert)
        lists = [(each, each.copy()) for each in given if type(each) is list]
        try:
            with Assigned(in_users_code, False):
                result = call(*given, **concrete(keywords))
        except ValueError as error:
            if "read-only" in str(error):
                _refuse_writes_outside(known)
            raise
        if any([*map(id, after)] != [*map(id, before)] for after, before in lists):
            raise refused("a library call changes a list")
    else:
        for target in (
            (_written(function, args, kwargs) if written is None else written) if known else ()
        ):
            if type(target) is KnownArray and (hooks.trace_for(values) or hooks.trace_for(())):
                in_engine(target.make_traced, values)
        # What a traced index gives may be a view, which must see later writes and pass its own on.
        is_indexed = function is operator.getitem and type(args[0]) is KnownArray
        if is_indexed and args[0].root.can_be_traced and hooks.trace_for(()):
            in_engine(args[0].make_traced)
        result = in_engine(call, *_operands(args, convert), **_by_name(kwargs, convert))

    def again(source: KnownArray, array: Any) -> Any:
        def replaced(leaf: Any) -> Any:
            return array if leaf is source else convert(leaf)

        return call(*_operands(args, replaced), **_by_name(kwargs, replaced))

    with Assigned(in_users_code, False):
        return _as_known(result, known, again)


def _refuse_writes_outside(known: Sequence[KnownArray]) -> None:
    """A graph's trace knows the contents of an array from outside by a read-only view."""
    sandbox = getattr(hooks.trace_for(()), "sandbox", None)
    if sandbox and [each for each in known if sandbox.thaw(each.root)]:
        raise refused("it changes an array from outside whose contents are part of the graph")


def _by_name(kwargs: dict[str, Any], convert: Callable[[Any], Any]) -> dict[str, Any]:
    return {name: _operands(each, convert) for name, each in kwargs.items()}


def _computes_with_a_number(function: Any, values: Sequence[Any]) -> bool:
    """A float that changes between calls makes a traced value. An integer may be an index."""
    if function not in _ARITHMETIC and type(function) is not np.ufunc:
        return False
    numbers = [each for each in values if type(each) is Number and each.arithmetic.is_open]
    arrays = [each for each in values if type(each) is np.ndarray and each.dtype.kind in "biufc"]
    is_float = function is not operator.setitem and any(x.dtype.kind == "f" for x in arrays)
    return bool(arrays) and any(is_float or isinstance(x, float | np.floating) for x in numbers)


def _as_known(result: Any, known: list[KnownArray], again: Callable[..., Any]) -> Any:
    if isinstance(result, tuple | list):
        if not any(is_real_array(x) or isinstance(x, Lowered | tuple | list) for x in result):
            return result
        parts = [
            _as_known(each, known, partial(_part, again, at)) for at, each in enumerate(result)
        ]
        return type(result)(parts) if type(result) in (tuple, list) else type(result)(*parts)
    is_real = is_real_array(result)
    if not (is_real or isinstance(result, hooks.Traced)):
        return result
    for each in known:
        if each.as_operand() is result:
            return each
    if is_real:
        for each in known:
            array = each.as_operand()
            if is_real_array(array) and not isinstance(array, np.ndarray):
                # A sparse array may share any of its buffers with what it gives.
                return KnownArray(result, is_own=not _may_share(result, array))
            if is_real_array(array) and _may_share(result, array):
                return KnownArray(result, base=each, view=partial(again, each))
        return KnownArray(result)
    # A tape can follow a store into a graph's value only if that can be replaced by the tape's.
    if (
        result.recorder.level >= hooks.tape_level.get()
        or result.kind
        or not hasattr(type(result), "owner")
    ):
        return result
    for each in known:
        if getattr(each.as_operand(), "owner", None) is result.owner:
            return KnownArray(result, base=each, view=partial(again, each))
    return KnownArray(result) if result.owner is vars(result).get("slot") else result


def _may_share(result: Any, array: Any) -> bool:
    first, second = (
        x if isinstance(x, np.ndarray) else getattr(x, "data", 0) for x in (result, array)
    )
    return bool(np.may_share_memory(first, second))


def _part(again: Callable[..., Any], position: int, *arguments: Any) -> Any:
    return again(*arguments)[position]


def _define(name: str, function: Callable[..., Any]) -> None:
    setattr(KnownArray, name, lambda *args: _on_known(function, function, *args))


def _define_conversion(name: str, function: Callable[..., Any]) -> None:
    def converted(self: KnownArray, *args: Any) -> Any:
        if function in (str, repr, format) and not any(args) and hooks.trace_for(()):
            raise refused("it makes text of an array, as NumPy's print options have it")
        return function(self.as_operand(), *args)

    setattr(KnownArray, name, converted)


for _name, _function in OPERATORS.items():
    _define(_name, _function)
for _name, _function in {**CONVERSIONS, "__index__": operator.index}.items():
    _define_conversion(_name, _function)
