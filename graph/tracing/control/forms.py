"""How the values that a variable can have in a region become arrays of the graph, and back."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import attrs
import numpy as np

from opswitch.dispatch.keys import value_key
from opswitch.graph.tracing.control.snapshot import MISSING, Unrollable
from opswitch.graph.tracing.known import KnownArray, zeros
from opswitch.graph.tracing.lowering import numbers
from opswitch.graph.tracing.lowering.numbers import Scalar, kinds_of, storage_of
from opswitch.graph.tracing.sandbox import library
from opswitch.graph.tracing.sandbox.classes import allocated
from opswitch.graph.tracing.scalars import Number
from opswitch.graph.tracing.values import Value
from opswitch.storage import Spec, Tensor
from opswitch.storage.lengths import Length, is_ragged

_FLAG, _KIND, TAG = Spec((), bool), Spec((), np.int8), Spec((), np.int32)


class Context(Protocol):
    """The region, as far as a form needs it."""

    site: Any
    #: By the id of what stands for a variable that may not have been assigned: whether it has.
    flags: dict[int, Tensor]

    def is_earlier(self, value: Any) -> bool:
        """Whether the object was there before the region."""

    def tagged(self, value: Any) -> tuple[Tensor, Tensor]:
        """An array's contents, and its tag."""

    def array(self, contents: Tensor, tag: Tensor) -> Any: ...


@attrs.frozen
class Same:
    """It always has one value, so it needs no array."""

    key: object
    value: Any = attrs.field(eq=False)

    def specs(self) -> list[Spec]:
        return []

    def flattened(self, value: Any, context: Context) -> list[Tensor]:
        return []

    def rebuilt(self, parts: Iterator[Tensor], context: Context) -> Any:
        return self.value


@attrs.frozen
class OfNumber:
    kinds: frozenset[type]
    bits: int = numbers.ALL_BITS

    def specs(self) -> list[Spec]:
        dtype: Any = storage_of(self.kinds)
        return [Spec((), dtype), *[_KIND] * (len(self.kinds) > 1)]

    def flattened(self, value: Any, context: Context) -> list[Tensor]:
        scalar = numbers.scalar_of(value)
        contents = numbers.converted(scalar.value, self.specs()[0].dtype)
        return [contents, scalar.kind_tag()] if len(self.kinds) > 1 else [contents]

    def rebuilt(self, parts: Iterator[Tensor], context: Context) -> Any:
        value, tag = next(parts), next(parts) if len(self.kinds) > 1 else None
        return numbers.number_of(
            Scalar(value, self.kinds, tag, self.bits, frozenset([context.site]))
        )


@attrs.frozen
class OfArray:
    spec: Spec

    def specs(self) -> list[Spec]:
        return [self.spec, TAG]

    def flattened(self, value: Any, context: Context) -> list[Tensor]:
        return [*context.tagged(value)]

    def rebuilt(self, parts: Iterator[Tensor], context: Context) -> Any:
        return context.array(next(parts), next(parts))


@attrs.frozen
class OfParts:
    """A tuple, or a list or a dict that is made anew."""

    kind: type
    keys: tuple[Any, ...]
    parts: tuple["Form", ...]

    def specs(self) -> list[Spec]:
        return [spec for part in self.parts for spec in part.specs()]

    def flattened(self, value: Any, context: Context) -> list[Tensor]:
        pairs = zip(self.parts, _items(value), strict=True)
        return [x for part, item in pairs for x in part.flattened(item, context)]

    def rebuilt(self, parts: Iterator[Tensor], context: Context) -> Any:
        items = [part.rebuilt(parts, context) for part in self.parts]
        if self.kind is dict:
            return dict(zip(self.keys, items, strict=True))
        return items if self.kind is list else allocated(self.kind, items)


@attrs.frozen
class OnceAssigned:
    """Until it is assigned, it holds zeros in the place of what it had, and nothing reads it."""

    form: "Form"
    before: Any = attrs.field(eq=False)

    def specs(self) -> list[Spec]:
        return [_FLAG, *self.form.specs()]

    def flattened(self, value: Any, context: Context) -> list[Tensor]:
        if value is MISSING or value is self.before:
            return [_zeros(spec) for spec in self.specs()]
        flag = context.flags.get(id(value), np.True_)
        return [flag, *self.form.flattened(value, context)]

    def rebuilt(self, parts: Iterator[Tensor], context: Context) -> Any:
        flag, value = next(parts), self.form.rebuilt(parts, context)
        context.flags[id(value)] = flag
        return value


Form = Same | OfNumber | OfArray | OfParts | OnceAssigned


def _zeros(spec: Spec) -> Tensor:
    return zeros(spec.shape, spec.dtype) if spec.ndim else spec.dtype.type(0)


def _items(value: Any) -> list[Any]:
    if type(value) is dict:
        return [*value.values()]
    return [*(value if type(value) is list else tuple.__iter__(value))]


def _spec_of(value: Any) -> Spec | None:
    is_array = type(value) is KnownArray or isinstance(value, Value)
    if not (is_array and value.plain_class() is np.ndarray and value.dtype.kind in "biufc"):
        return None
    return None if any(map(is_ragged, value.shape)) else Spec(value.shape, value.dtype)


def _key(value: Any, context: Context) -> object:
    """Equal for values of which either would do, anywhere."""
    if library.is_value(value):
        return value_key(value), type(value)
    is_known = type(value) in (Number, Length) and not numbers.is_run_time(value)
    return (id(value),) if is_known or value is MISSING or context.is_earlier(value) else None


def form_of(values: Sequence[Any], context: Context, name: str, varies: bool = False) -> Form:
    """One that holds all these values. If it `varies`, even equal numbers are carried."""
    first, keys = values[0], Counter(_key(each, context) for each in values)
    kinds = [*map(kinds_of, values)]
    if len(keys) == 1 and None not in keys and not (varies and all(kinds)):
        return Same(next(iter(keys)), first)
    if all(kinds) and storage_of(union := frozenset().union(*filter(None, kinds))):
        return OfNumber(union)
    specs = [*map(_spec_of, values)]
    if specs[0] and all(each == specs[0] for each in specs):
        return OfArray(specs[0])
    kind: Any = type(first)
    is_tuple = kind is tuple or (issubclass(kind, tuple) and not getattr(first, "__dict__", None))
    if (is_tuple or kind in (list, dict)) and all(type(each) is kind for each in values):
        shapes = {tuple(each) if kind is dict else len(_items(each)) for each in values}
        # A container that is given on as it is would have to stay the same object.
        if len(shapes) == 1 and (is_tuple or not any(map(context.is_earlier, values[1:]))):
            columns = zip(*map(_items, values), strict=True)
            parts = tuple([form_of(each, context, name) for each in columns])
            return OfParts(kind, tuple(first) if kind is dict else (), parts)
    raise Unrollable(f"the type or the shape of {name} depends on the path", may_settle=True)
