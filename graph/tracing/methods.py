"""ndarray's operators, methods and protocols, each as the call of a NumPy function."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from opswitch.graph.tracing.errors import binding, refused
from opswitch.graph.tracing.flat import Flat
from opswitch.graph.tracing.scalars import Lowered, plain
from opswitch.graph.tracing.stand_ins import BINARY, COMPARISONS, UNARY, array_namespace
from opswitch.runtime.callers import in_users_code
from opswitch.runtime.errors import TracingError

# Each is the NumPy function of the same name, with the same parameters.
_AS_FUNCTIONS = """argmax argmin argpartition argsort cumprod cumsum diagonal dot max mean min
nonzero prod ravel repeat round searchsorted squeeze std sum swapaxes take trace var"""
# These mean something else to a matrix, or in place, so the lowering is told the method's name.
_BY_NAME = "astype compress copy fill flatten partition reshape sort transpose view"

_BRANCH = "it branches on a traced value. Choose with np.where, np.maximum or a mask"
_NUMBER = "it makes a Python number of a traced value. Keep it as an array"
_INTEGER = "it uses a traced value as a length, a count or an end of a slice. Use a mask"
_ARRAY = (
    "it hands a traced value to code that needs a real array. Register that step as an operator"
)
_TEXT = "it makes text of a traced value"


class _NoSuchAttribute(TracingError, AttributeError):
    pass


class ArrayMethods(Lowered):
    """What stands in for an array, as NumPy code sees it."""

    kind: type | None = None

    def lower(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Record a call of a NumPy function, or of the method of `args[0]` that has this name."""
        raise NotImplementedError

    def description(self) -> str:
        raise NotImplementedError

    def contents(self, converted_to: type) -> Any:
        """The real array, if there is one and handing it out as that type loses no gradient."""
        return None

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return self.lower(
            ufunc if method == "__call__" else getattr(ufunc, method), *inputs, **kwargs
        )

    def __array_function__(self, function: Any, _: Any, args: Any, kwargs: Any) -> Any:
        return self.lower(function, *args, **kwargs)

    def __array_namespace__(self, api_version: str | None = None) -> Any:
        return array_namespace(api_version)

    def __getitem__(self, index: Any) -> Any:
        return self.lower(operator.getitem, self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        self.lower(operator.setitem, self, index, value)

    def __iter__(self) -> Iterator[Any]:
        return (self[position] for position in range(len(self)))

    def __len__(self) -> int:
        if not self.shape:
            raise TracingError("an array without axes has no len(), and cannot be iterated over")
        return int(self.shape[0])

    def __contains__(self, value: Any) -> bool:
        return bool((self == value).any())

    def __copy__(self) -> Any:
        return self.copy("K")

    def __deepcopy__(self, memo: object) -> Any:
        return self.copy("K")

    T = property(lambda self: self.transpose())
    mT = property(np.matrix_transpose)
    real = property(np.real, lambda self, value: np.copyto(self.real, value, "unsafe"))
    imag = property(np.imag, lambda self, value: np.copyto(self.imag, value, "unsafe"))
    flat = property(lambda self: Flat(self), lambda self, value: Flat(self).__setitem__(..., value))
    itemsize = property(lambda self: self.dtype.itemsize)
    nbytes = property(lambda self: self.size * self.dtype.itemsize)
    device = "cpu"

    def choose(self, *choices: Any, out: Any = None, mode: Any = "raise") -> Any:
        return self.lower(
            np.choose, self, choices[0] if len(choices) == 1 else choices, out=out, mode=mode
        )

    def clip(self, min: Any = None, max: Any = None, out: Any = None, **options: Any) -> Any:
        return self.lower(np.clip, self, min, max, out=out, **options)

    def put(self, indices: Any, values: Any, mode: Any = "raise") -> None:
        self.lower(np.put, self, indices, values, mode)

    def conjugate(self, out: Any = None, /) -> Any:
        """Unlike the ufunc, it gives a real array itself, and keeps bools."""
        if self.dtype.kind == "c":
            return self.lower(np.conjugate, self, out=out)
        if out is not None:
            self.lower(np.copyto, out, self)
        return self if out is None else out

    conj = conjugate

    def to_device(self, device: Any, /, *, stream: Any = None) -> Any:
        np.empty(0).to_device(device, stream=stream)
        return self

    def _converted(self, convert: Any, cause: str) -> Any:
        if (array := self.contents(convert)) is None:
            # NumPy tries whether a value is an integer, and goes on if it is not.
            is_tried = convert is int and not in_users_code.get()
            raise TracingError(cause) if is_tried else refused(cause)
        return array

    def truth(self) -> bool | None:
        """What a region's current path takes it for, if there is one."""
        return None

    def __bool__(self) -> bool:
        if (answer := self.truth()) is not None:
            return answer
        return bool(self._converted(bool, _BRANCH))

    def __index__(self) -> int:
        if self.dtype.kind not in "iu" or self.ndim:
            raise TypeError("only integer scalar arrays can be converted to a scalar index")
        return operator.index(self._converted(int, _INTEGER))

    def _number(self, convert: Any) -> Any:
        return self._converted(convert, _NUMBER)

    def __int__(self) -> int:
        return int(self._number(int))

    def __float__(self) -> float:
        return float(self._number(float))

    def __complex__(self) -> complex:
        return complex(self._number(complex))

    def __round__(self, digits: int | None = None) -> Any:
        return round(self._number(int)[()]) if digits is None else self.round(digits)

    def __format__(self, spec: str) -> str:
        return format(self._shown(), spec) if spec or in_users_code.get() else self.description()

    def __str__(self) -> str:
        return str(self._shown()) if in_users_code.get() else self.description()

    def __repr__(self) -> str:
        return repr(self._shown()) if in_users_code.get() else self.description()

    def _shown(self) -> Any:
        array = self._converted(str, _TEXT)
        return array[()] if self.kind is np.generic else array

    def __hash__(self) -> int:
        return hash(self._number(str)[()]) if self.kind is np.generic else id(self)

    def item(self, *index: Any) -> Any:
        return self._number(float).item(*index)

    def tolist(self) -> Any:
        return self._number(float).tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self._converted(np.ndarray, _ARRAY), dtype, copy=copy)

    def __getattr__(self, name: str) -> Any:
        error = _NoSuchAttribute(
            f"a traced value has no {name!r}. Use NumPy's functions, or register the step that "
            "needs it as an operator"
        )
        is_missed = in_users_code.get() and not name.startswith("__")
        raise binding(error) if is_missed and hasattr(self.plain_class(), name) else error


def _operator(ufunc: np.ufunc, symbol: str, form: str = "") -> Callable[..., Any]:
    def method(self: ArrayMethods, *others: Any) -> Any:
        if any(not _takes_part(plain(other)) for other in others):
            is_comparison = ufunc in (np.equal, np.not_equal) and self.ndim
            return (
                np.full_like(self, ufunc is np.not_equal, bool) if is_comparison else NotImplemented
            )
        operands = (*others, self) if form == "r" else (self, *others)
        # A scalar cannot be changed, so `s += 1` only binds the name anew.
        keywords = {"out": self} if form == "i" and self.kind is not np.generic else {}
        return self.lower(getattr(operator, symbol, ufunc), *operands, **keywords)

    return method


def _takes_part(other: Any) -> bool:
    return (
        not (other is None or isinstance(other, str))
        and getattr(type(other), "__array_ufunc__", True) is not None
    )


def _method(function: Any) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: self.lower(function, self, *args, **kwargs)


def _logical(function: Any, ufunc: np.ufunc) -> Callable[..., Any]:
    """Unlike their functions, the methods `any` and `all` take a dtype in older NumPy."""
    try:
        np.zeros(0).any(dtype=bool)  # type: ignore[call-overload]
    except TypeError:
        return _method(function)

    def method(
        self: ArrayMethods, axis: Any = None, dtype: Any = None, out: Any = None,
        keepdims: Any = False, **options: Any,
    ) -> Any:  # fmt: skip
        if dtype is not None:
            options["dtype"] = dtype
        if keepdims is not False:
            options["keepdims"] = keepdims
        called = function if dtype is None else ufunc.reduce
        return self.lower(called, self, axis=axis, out=out, **options)

    return method


for _name, _ufunc in (BINARY | {"divmod": np.divmod}).items():
    # `*` and `**` are not always their ufuncs.
    _symbol = _name if _name in ("mul", "pow") else ""
    for _form in ("", "r", "i"):
        setattr(ArrayMethods, f"__{_form}{_name}__", _operator(_ufunc, _symbol, _form))
for _name, _ufunc in (COMPARISONS | UNARY).items():
    setattr(ArrayMethods, f"__{_name}__", _operator(_ufunc, ""))
for _name, _ufunc in {"any": np.logical_or, "all": np.logical_and}.items():
    setattr(ArrayMethods, _name, _logical(getattr(np, _name), _ufunc))
for _name in _AS_FUNCTIONS.split():
    setattr(ArrayMethods, _name, _method(getattr(np, _name)))
for _name in _BY_NAME.split():
    setattr(ArrayMethods, _name, _method(_name))
