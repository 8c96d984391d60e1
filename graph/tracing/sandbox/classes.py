"""Copies of classes. They inherit as the originals do, so `super()` and descriptors just work."""

import abc
import typing
from collections import OrderedDict
from functools import lru_cache
from types import BuiltinFunctionType, MemberDescriptorType, SimpleNamespace, WrapperDescriptorType
from typing import TYPE_CHECKING, Any

from opswitch.graph.tracing.sandbox.script import Equal, Place
from opswitch.graph.tracing.scalars import Number, plain
from opswitch.graph.tracing.stand_ins import is_stand_in

if TYPE_CHECKING:
    from opswitch.graph.tracing.sandbox.entering import Sandbox

_BUILT_IN_BASES = (object, dict, list, tuple, set, OrderedDict, SimpleNamespace)
# They add nothing to an object.
_LEFT_OUT: tuple[Any, ...] = (abc.ABC, typing.Generic)
_NOT_COPIED = {
    *("__dict__", "__weakref__", "__slots__", "__slotnames__", "__init_subclass__", "__del__"),
    *("__abstractmethods__", "_abc_impl", "__orig_bases__", "__module__", "__doc__"),
}
# With one of these, other code reads the object in a way that a copy would not see.
_OPAQUE = {
    "__getattribute__",
    "__array__",
    "__array_interface__",
    "__array_function__",
    "__dlpack__",
}
_READ_ALL = ("__dict__", "__reduce_ex__", "__reduce__", "__getstate__")
_IS_IMMUTABLE, _IS_HEAP_TYPE = 1 << 8, 1 << 9


@lru_cache(maxsize=1024)
def can_copy(kind: type) -> bool:
    """Whether it is written in Python, down to one of the plain containers."""

    def is_python(each: type) -> bool:
        own = vars(each)
        is_native = type(own.get("__new__")) is BuiltinFunctionType or any(
            type(x) is WrapperDescriptorType and x.__objclass__ is each for x in own.values()
        )
        is_mutable = each.__flags__ & (_IS_HEAP_TYPE | _IS_IMMUTABLE) == _IS_HEAP_TYPE
        return is_mutable and not is_native and _OPAQUE.isdisjoint(own)

    bases = [each for each in kind.__mro__ if each not in (*_BUILT_IN_BASES, *_LEFT_OUT)]
    return type(kind) in (type, abc.ABCMeta) and bool(bases) and all(map(is_python, bases))


def plain_class(value: Any) -> type:
    """The real class of what the plain call would have in the place of `value`."""
    if is_stand_in(value):
        return value.plain_class()  # type: ignore[no-any-return]
    if type(value) is CopiedClass:
        return type(value.__original__)
    return real_class(value.known_class() if type(value) is Number else type(plain(value)))


def real_class(kind: Any) -> type:
    found: type = kind.__original__ if type(kind) is CopiedClass else kind
    return found


def is_copy(value: object) -> bool:
    return type(type(value)) is CopiedClass


def allocated(kind: Any, *arguments: Any) -> Any:
    """An object of the class for which none of its own code has run."""
    base: Any = next(each for each in kind.__mro__ if each in _BUILT_IN_BASES)
    return base.__new__(kind, *arguments)


class CopiedClass(type):
    __original__: type
    __sandbox__: "Sandbox"

    def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
        original = cls.__original__
        if cls.__sandbox__.makes_outside(original):
            return cls.__sandbox__.foreign(Place(original))(*args, **kwargs)
        return super().__call__(*args, **kwargs)

    def __setattr__(cls, name: str, value: Any) -> None:
        cause = f"it stores in the class {cls.__name__}"
        cls.__sandbox__.run_outside(cause, setattr, cls, name, value)
        super().__setattr__(name, _attribute(cls.__sandbox__, Place(vars(cls.__original__)), name))

    def __delattr__(cls, name: str) -> None:
        cls.__sandbox__.run_outside(f"it stores in the class {cls.__name__}", delattr, cls, name)
        super().__delattr__(name)

    def __getitem__(cls, parameters: Any) -> Any:
        return cls

    def __instancecheck__(cls, instance: Any) -> bool:
        return issubclass(plain_class(instance), cls.__original__)

    def __subclasscheck__(cls, kind: Any) -> bool:
        return issubclass(
            kind.stands_for if is_stand_in(kind) else real_class(kind), cls.__original__
        )


class _Attribute:
    """One of a class. It is read when it is asked for."""

    def __init__(self, sandbox: "Sandbox", attributes: Place, name: str) -> None:
        self._sandbox, self._attributes, self._name = sandbox, attributes, name

    def _entered(self) -> Any:
        sandbox, attributes, name = self._sandbox, self._attributes, self._name
        return sandbox.enter(sandbox.read(attributes.value[name], name, "{}[{}]", attributes, name))

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        found = self._entered()
        if not hasattr(plain_class(found), "__get__"):
            return found
        return type(found).__get__(found, instance, owner)


class _DataAttribute(_Attribute):
    def __set__(self, instance: object, value: Any) -> None:
        type(found := self._entered()).__set__(found, instance, value)

    def __delete__(self, instance: object) -> None:
        type(found := self._entered()).__delete__(found, instance)


def _attribute(sandbox: "Sandbox", attributes: Place, name: str) -> Any:
    if (real := attributes.value[name]) is None and name.startswith("__"):
        return None  # As in `__hash__ = None`.
    kind = _DataAttribute if hasattr(type(real), "__set__") else _Attribute
    return kind(sandbox, attributes, name)


def copied_class(sandbox: "Sandbox", place: Place) -> type:
    original = place.value
    sandbox.require("{}.__bases__ is {}", place, original.__bases__)
    bases = [
        sandbox.enter(sandbox.read(base, at, "{}.__bases__[{}]", place, at))
        for at, base in enumerate(original.__bases__)
        if base not in _LEFT_OUT
    ]
    attributes = sandbox.read(vars(original), None, "{}.__dict__", place)
    sandbox.require("{}.keys() == {}", attributes, Equal(frozenset(attributes.value)))
    namespace = {
        name: _attribute(sandbox, attributes, name)
        for name, each in attributes.value.items()
        if name not in _NOT_COPIED and type(each) is not MemberDescriptorType
    }
    namespace |= {
        name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")
    }
    namespace |= {"__original__": original, "__sandbox__": sandbox, "__slotnames__": []}
    namespace["__getattribute__"] = _get_attribute
    if original.__delattr__ is object.__delattr__:
        namespace["__delattr__"] = _delete_attribute
    if original.__setattr__ is object.__setattr__:
        namespace |= {} if original.__dictoffset__ else {"__setattr__": _set_slot}
    return CopiedClass(original.__name__, tuple(bases), namespace)


def _get_attribute(self: Any, name: str) -> Any:
    attributes = object.__getattribute__(self, "__dict__")
    if namespace := type(self).__sandbox__.namespaces.get(id(attributes)):
        if name in _READ_ALL:
            namespace.load_all()
        elif name != "__class__":
            namespace.load(name)
    return object.__getattribute__(self, name)


def _set_slot(self: Any, name: str, value: Any) -> None:
    original = type(self).__original__
    if not (original.__dictoffset__ or hasattr(getattr(original, name, None), "__set__")):
        raise AttributeError(f"{original.__name__!r} object has no attribute {name!r}")
    object.__setattr__(self, name, value)


def _delete_attribute(self: Any, name: str) -> None:
    attributes = object.__getattribute__(self, "__dict__")
    if namespace := type(self).__sandbox__.namespaces.get(id(attributes)):
        namespace.load(name)
    object.__delattr__(self, name)
