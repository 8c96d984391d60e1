"""The functions of NumPy, SciPy, Python and the engine that may be called during a trace."""

import functools
import inspect
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from types import BuiltinFunctionType
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib import array_utils, stride_tricks

from opswitch.dispatch import hooks
from opswitch.dispatch.operator import Operator, definition_of
from opswitch.dispatch.queries import invoke
from opswitch.graph.tracing import array_api
from opswitch.graph.tracing.errors import in_engine, refused
from opswitch.graph.tracing.known import KnownArray, applied, traced_among
from opswitch.graph.tracing.lowering.arrays import WITH_EFFECTS
from opswitch.graph.tracing.lowering.matrices import constructed
from opswitch.graph.tracing.lowering.numbers import calculated, is_run_time, kinds_of
from opswitch.graph.tracing.lowering.ragged import in_region
from opswitch.graph.tracing.lowering.special import SPECIAL
from opswitch.graph.tracing.lowering.table import leaves_of
from opswitch.graph.tracing.numpy_calls import numpy_call
from opswitch.graph.tracing.sandbox.classes import plain_class
from opswitch.graph.tracing.sandbox.library import is_transparent
from opswitch.graph.tracing.sandbox.proxies import Foreign, Proxy
from opswitch.graph.tracing.sandbox.script import Place
from opswitch.graph.tracing.scalars import Lowered, Number, computed, is_number, plain
from opswitch.graph.tracing.stand_ins import is_stand_in, operand
from opswitch.runtime.errors import TracingError

if TYPE_CHECKING:
    from opswitch.graph.tracing.sandbox.entering import Sandbox

#: From the sandbox, the place of the function and the call's arguments to its result.
Serve = Callable[..., Any]

# NumPy hands all its other functions to a traced argument, and those read nothing else.
_NUMPY = """array asarray asanyarray ascontiguousarray asfortranarray asarray_chkfinite asmatrix
matrix require zeros ones empty full eye identity tri arange fromiter indices tril_indices
triu_indices diag_indices hanning hamming blackman bartlett kaiser iterable issubdtype isdtype
promote_types broadcast_shapes ndindex ndenumerate poly1d binary_repr"""
_NUMPY_IDS = frozenset(map(id, [
    *(getattr(np, name) for name in _NUMPY.split()), np.fft.fftfreq, np.fft.rfftfreq,
    array_utils.normalize_axis_index, array_utils.normalize_axis_tuple, stride_tricks.as_strided,
]))  # fmt: skip
# Their results follow from their arguments, unless a parameter takes a random generator.
_DETERMINISTIC = re.compile(
    r"numpy\.polynomial|scipy\.(?!sparse\.linalg|linalg\.interpolative|sparse\._matrix_io)"
    r"(constants|fft|integrate|interpolate|linalg|ndimage|signal|sparse|spatial|special)\b"
)
_SPARSE_CLASSES = ("csr_array", "csr_matrix", "coo_array", "coo_matrix")
_ENGINE = re.compile(
    r"opswitch\.(operators\.|storage\.|dispatch\.queries\.|dispatch\.settings\.config$"
    r"|graph\.tracing\.tracer\.labelled$)"
)


def server_of(value: Any) -> Serve | None:
    """How a call of it is traced, if it is one of the functions that are known."""
    if not callable(value):
        return None
    if id(value) in _BY_ID:
        return _BY_ID[id(value)]
    if id(value) in _NUMPY_IDS or type(value) is type(np.sum):
        return None if value in WITH_EFFECTS else _numpy
    if issubclass(type(value), Operator):
        return _operator
    if type(value) is BuiltinFunctionType and value.__module__ == "math":
        return _math
    if type(value) is type(_has_random_parameter):
        return _cached if value.cache_parameters()["maxsize"] != 0 else None
    if not (inspect.isroutine(value) or isinstance(value, type)):
        return None
    random = sys.modules.get("numpy.random")
    if random and value in (random.default_rng, random.RandomState):
        return _seeded
    module = str(getattr(value, "__module__", ""))
    if _ENGINE.match(f"{module}.{getattr(value, '__name__', '')}") and not inspect.ismethod(value):
        return engine
    is_known = _DETERMINISTIC.match(module) or array_api.takes_lazy_arrays(value)
    is_pure = is_known and not inspect.ismethod(value)
    is_method = "." in getattr(value, "__qualname__", "").rpartition("<locals>.")[2]
    return _deterministic if is_pure and not (is_method or _has_random_parameter(value)) else None


@functools.lru_cache(maxsize=1024)
def _has_random_parameter(function: Any) -> bool:
    with suppress(ValueError, TypeError):
        return not {"rng", "qrng", "rvs", "seed", "random_state"}.isdisjoint(
            inspect.signature(function).parameters
        )
    return False


def _numpy(sandbox: "Sandbox", place: Place, /, *args: Any, **kwargs: Any) -> Any:
    return sandbox.as_own(numpy_call(place.value, args, kwargs, sandbox.callback))


def _deterministic(sandbox: "Sandbox", place: Place, /, *args: Any, **kwargs: Any) -> Any:
    """With traced arguments, a function in Python may be followed to the end."""
    function, is_traced = place.value, bool(traced_among(args, kwargs))
    if is_traced and is_transparent(ufunc := inspect.unwrap(function)):
        # With `SCIPY_ARRAY_API=1`, the ufuncs of `scipy.special` are wrapped.
        return ufunc(*args, **kwargs)
    is_special = function.__module__.startswith("scipy.special")
    lowering = SPECIAL.get(function.__name__) if is_special else None
    if function.__name__ in _SPARSE_CLASSES and isinstance(function, type):
        lowering = functools.partial(constructed, function)
    if is_traced and lowering:
        result = applied(None, lowering, args, kwargs)
        if result is not NotImplemented:
            return result
    if is_traced and array_api.takes_lazy_arrays(function):
        result = array_api.lazily(function, args, kwargs)
        if result is not NotImplemented:
            return sandbox.as_own(result)
    if sandbox.is_live:
        return sandbox.call_library(place, *args, **kwargs)
    if is_traced:
        try:
            return sandbox.call_library(place, *args, **kwargs)
        except TracingError:
            raise
        except Exception as error:
            raise refused(sandbox.foreign(place).break_cause) from error
    return sandbox.as_own(applied(None, place.value, args, kwargs))


def _seeded(sandbox: "Sandbox", place: Place, /, seed: Any = None) -> Any:
    is_fixed = all(is_number(plain(each)) for each in leaves_of([seed])) and not sandbox.is_live
    make = functools.partial(_deterministic, sandbox, place) if is_fixed else sandbox.foreign(place)
    return make(seed)


def _math(sandbox: "Sandbox", place: Place, /, *args: Any, **kwargs: Any) -> Any:
    are_unknown = [is_run_time(x) or (isinstance(x, Lowered) and in_region()) for x in args]
    if any(are_unknown) and all(map(kinds_of, args)) and not kwargs:
        return calculated(place.value, *args)
    is_of_numbers = Number in map(type, args) and all(is_number(plain(x)) for x in args)
    if kwargs or not is_of_numbers or not sandbox.keeps_math:
        return place.value(*args, **kwargs)
    return computed(place.value, *args)


def _cached(sandbox: "Sandbox", place: Place, /, *args: Any, **kwargs: Any) -> Any:
    return sandbox.call_cached(place, args, kwargs)


def engine(sandbox: "Sandbox", place: Place, /, *args: Any, **kwargs: Any) -> Any:
    return applied(None, place.value, args, kwargs, written=(), convert=sandbox.attribute)


def _operator(sandbox: "Sandbox", place: Place, /, *args: Any, **kwargs: Any) -> Any:
    op = definition_of(place.value)
    inputs = dict(zip(op.schema.inputs, args, strict=False)) | kwargs
    changed = [inputs.get(x) for x in (op.schema.inputs if callable(op.mutates) else op.mutates)]
    if callable(op.mutates):
        changed = [x for x in changed if type(x) is KnownArray and x.root.is_own]
    for name in kwargs.keys() & op.schema.attributes.keys():
        if type(kwargs[name]) is not Number and isinstance(kwargs[name], hooks.Traced):
            kwargs[name] = sandbox.array_attribute(kwargs[name])
    written = [*changed, *leaves_of([kwargs.get("out")])]
    call = functools.partial(applied, None, place.value, args, kwargs, written, sandbox.attribute)
    return call() if op.built_in else sandbox.call_users_operator(op, call)


def _invoke(sandbox: "Sandbox", _: Place, op: Any, /, *args: Any, **kwargs: Any) -> Any:
    found = in_engine(definition_of, operand(op)).operator
    return _operator(sandbox, Place(found), *args, **kwargs)


def _type(sandbox: "Sandbox", place: Place, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 1:
        return sandbox.foreign(place)(*args, **kwargs)
    return sandbox.fixed(plain_class(args[0]))


def _len(sandbox: "Sandbox", _: Place, value: Any, /) -> Any:
    """Python's own would fix a free length."""
    array = value.as_operand() if type(value) is KnownArray else value
    is_dense = isinstance(array, hooks.Traced) and plain_class(array) is np.ndarray
    return array.shape[0] if is_dense and array.ndim else len(value)


def _hasattr(sandbox: "Sandbox", _: Place, value: Any, name: str, /) -> bool:
    if is_stand_in(value) and not issubclass(type(value), Proxy):
        return hasattr(plain_class(value), name)
    if issubclass(type(value), Foreign):
        return (
            hasattr(value.stands_for, name)
            if name.startswith("__")
            else value.run_with(hasattr, value, name)
        )
    return hasattr(plain_class(value) if type(value) is Number else plain(value), name)


def _isinstance(sandbox: "Sandbox", _: Place, value: Any, classes: Any, /) -> bool:
    if type(value) is Number and len({isinstance(x(), classes) for x in kinds_of(value) or ()}) > 1:
        value.known_class()
    return isinstance(value, classes)


def _callable(sandbox: "Sandbox", _: Place, value: Any, /) -> bool:
    return callable(value.stands_for if issubclass(type(value), Proxy) else value)


def _isscalar(sandbox: "Sandbox", _: Place, element: Any) -> bool:
    if is_stand_in(element):
        return issubclass(plain_class(element), np.generic)
    return np.isscalar(plain(element))


_BY_ID: dict[int, Serve] = {
    id(type): _type, id(len): _len, id(hasattr): _hasattr, id(callable): _callable,
    id(np.isscalar): _isscalar, id(invoke): _invoke, id(isinstance): _isinstance,
}  # fmt: skip
