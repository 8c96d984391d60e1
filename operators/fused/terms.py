"""Expressions over arrays, from which a `Loop` is made. Equal ones are one object."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.mixins import NDArrayOperatorsMixin

from opswitch.dispatch.keys import value_key
from opswitch.operators.define.axes import Axes, reduced_shape
from opswitch.operators.define.checks import DType
from opswitch.operators.define.decompositions import decomposition_of
from opswitch.operators.fused.loop import Loop
from opswitch.operators.fused.loop_functions import (
    Accumulate,
    Function,
    Position,
    Reduce,
    Scatter,
    can_generate,
    cast,
    gather,
)
from opswitch.operators.primitives.elementwise import dtype_or_weak
from opswitch.runtime.errors import Unsupported
from opswitch.storage import Shape, Spec
from opswitch.storage.lengths import example, is_free
from opswitch.storage.spec import broadcast_shapes


@attrs.frozen(eq=False)
class Term:
    """`function` of `operands`, or else a leaf: the `array` as it is read with this shape.

    That is a graph's slot, a number as an array without axes, or a free length.
    """

    dtype: DType
    shape: Shape
    function: Function | None = None
    operands: tuple["Term", ...] = ()
    array: Any = None
    axes: Axes = ()


class Terms:
    """Each method raises `Unsupported` for what no kernel can be generated for."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Term] = {}

    def _once(self, key: Hashable, *fields: Any, **named: Any) -> Term:
        if key not in self._known:
            self._known[key] = Term(*fields, **named)
        return self._known[key]

    def leaf(self, slot: Any, shape: Shape | None = None, role: Hashable = None) -> Term:
        """`shape` may differ from the slot's in axes of length 1."""
        shape = slot.spec.shape if shape is None else shape
        return self._once((slot, shape, role), slot.spec.dtype, shape, array=slot)

    def number(self, value: Any, dtype: DType) -> Term:
        if is_free(value):
            return self._once((dtype, value_key(value)), dtype, (), array=value)
        try:
            with np.errstate(all="ignore"):
                array = np.array(value, dtype)
        except (OverflowError, TypeError, ValueError):
            raise Unsupported(f"{value} is no {dtype}") from None
        return self._once((dtype, array.tobytes()), dtype, (), array=array)

    def _applied(
        self,
        function: Function,
        operands: Sequence[Term],
        dtype: DType,
        shape: Shape,
        axes: Axes = (),
    ) -> Term:
        key = function, *operands, dtype, shape, axes
        if key not in self._known and not can_generate(
            function, [x.dtype for x in operands], dtype
        ):
            raise Unsupported(f"{function} cannot be generated")
        return self._once(key, dtype, shape, function, tuple(operands), axes=axes)

    def call(self, function: Function, operands: Sequence[Any], dtype: DType | None) -> Term:
        """Numbers among the operands are converted as NumPy would. A ufunc needs no `dtype`."""
        if isinstance(function, np.ufunc):
            try:
                *dtypes, own = function.resolve_dtypes(
                    (*map(dtype_or_weak, example([*operands])), None)
                )
            except TypeError as error:
                raise Unsupported(str(error)) from None
            dtype = own if dtype is None else dtype
        assert dtype is not None
        if not isinstance(function, np.ufunc):
            dtypes = [dtype] * len(operands)
        terms = [
            each if type(each) is Term else self.number(each, to)
            for each, to in zip(operands, dtypes, strict=True)
        ]
        exponent = terms[-1].array if function is np.power else None
        if isinstance(exponent, np.ndarray) and exponent in (1, 2, 3, 4) and dtype.kind != "b":
            return self._raised(self.cast(terms[0], dtype), int(exponent))
        shape = broadcast_shapes(*(x.shape for x in terms))
        try:
            return self._applied(function, terms, dtype, shape)
        except Unsupported:
            # NumPy's integer functions raise errors that no decomposition has.
            if dtype.kind != "f" or not (decomposition := decomposition_of(function)):
                raise
        return self.of(decomposition, *map(self.cast, terms, dtypes))[0]

    def of(self, body: Callable[..., Any], /, *operands: Term | None, **attrs: Any) -> list[Term]:
        """What NumPy code makes of these terms. It returns one array or a tuple."""
        try:
            found = body(*(each and Symbol(self, each) for each in operands), **attrs)
        except TypeError as error:
            raise Unsupported(str(error)) from None
        return [each.term for each in (found if type(found) is tuple else [found])]

    def _raised(self, base: Term, exponent: int) -> Term:
        if exponent == 1:
            return base
        halves = self._raised(base, exponent // 2), self._raised(base, exponent - exponent // 2)
        return self.call(np.multiply, halves, base.dtype)

    def cast(self, term: Term, dtype: DType) -> Term:
        is_done = term.dtype == dtype and can_generate(cast, [dtype], dtype)
        return term if is_done else self._applied(cast, [term], dtype, term.shape)

    def gathered(self, table: Term, indices: Sequence[Term], shape: Shape) -> Term:
        return self._applied(gather, [table, *indices], table.dtype, shape)

    def reduced(self, ufunc: np.ufunc, term: Term, shape: Shape, axes: Shape, dtype: DType) -> Term:
        kept = reduced_shape(shape, axes, True)
        return self._applied(Reduce(ufunc), [self.spread(term, shape)], dtype, kept, axes)

    def along(
        self, function: Accumulate | Position, term: Term, shape: Shape, axis: int, dtype: DType
    ) -> Term:
        own = shape if type(function) is Accumulate else reduced_shape(shape, (axis,), True)
        return self._applied(function, [self.spread(term, shape)], dtype, own, (axis,))

    def scattered(self, scatter: Scatter, table: Term, operands: Sequence[Term]) -> Term:
        """`ufunc.at` rounds after it has combined, and a loop before. Integers must not differ."""
        ufunc, dtype, given = scatter.ufunc, table.dtype, operands[-1].dtype
        wraps = ufunc in (np.add, np.subtract) and np.result_type(dtype, given).kind in "iu"
        is_exact = np.can_cast(given, dtype) or (wraps and dtype.kind in "iu")
        if ufunc and not (is_exact or dtype.kind == "f"):
            raise Unsupported(f"{given} cannot be combined with {dtype}")
        if ufunc and ufunc.__name__.startswith("bitwise") and dtype.kind == "f":
            raise Unsupported(f"{ufunc.__name__} takes no floats")
        if ufunc is np.subtract and dtype.kind == "b":
            raise Unsupported("bools cannot be subtracted")
        shape = broadcast_shapes(table.shape[len(operands) - 1 :], *(x.shape for x in operands))
        return self._applied(scatter, [table, *operands], dtype, shape)

    def spread(self, term: Term, shape: Shape) -> Term:
        """A loop has the shape of its inputs, so a term of a smaller one gets a blank input."""
        if term.shape == shape:
            return term
        blank = self._once(value_key(shape), np.dtype(bool), shape, array=np.array(False))
        return self._applied(np.where, [blank, term, term], term.dtype, shape)


class Symbol(NDArrayOperatorsMixin):
    """A term as NumPy code sees it. It takes ufuncs, `ufunc.reduce`, `np.where` and `np.clip`."""

    def __init__(self, terms: Terms, term: Term) -> None:
        self.terms, self.term = terms, term
        self.shape, self.ndim, self.dtype = term.shape, len(term.shape), term.dtype

    def astype(self, dtype: Any, copy: bool = True) -> "Symbol":
        return Symbol(self.terms, self.terms.cast(self.term, np.dtype(dtype)))

    def gathered(self, *indices: "Symbol") -> "Symbol":
        return Symbol(self.terms, self.terms.gathered(self.term, _terms_in(indices), ()))

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> "Symbol":
        if method != "reduce":
            return Symbol(self.terms, self.terms.call(ufunc, _terms_in(operands), None))
        axes = normalize_axis_tuple(options["axis"], self.ndim)
        term = self.terms.reduced(ufunc, self.term, self.shape, axes, self.dtype)
        return Symbol(self.terms, term)

    def __array_function__(self, function: Any, _: Any, operands: Any, __: Any) -> "Symbol":
        values = operands[function is np.where :]
        dtype = np.result_type(*(getattr(each, "dtype", each) for each in values))
        return Symbol(self.terms, self.terms.call(function, _terms_in(operands), dtype))


def _terms_in(operands: Sequence[Any]) -> list[Any]:
    return [each.term if type(each) is Symbol else each for each in operands]


class Formula(NamedTuple):
    """The program takes the inputs, and then the numbers: arrays without axes, or free lengths."""

    program: Loop
    numbers: Sequence[Any]


def formula(body: Callable[..., Any], *inputs: Spec, keepdims: bool = True) -> Formula:
    """NumPy code as the program of a loop, for a kernel that is to be generated."""
    leaves = [Term(each.dtype, each.shape) for each in inputs]
    program, read = program_of(Terms().of(body, *leaves), inputs=leaves, keepdims=keepdims)
    return Formula(program, [each.array for each in read[len(leaves) :]])


def axes_of(terms: Sequence[Term]) -> Axes:
    """Those that are reduced on the way to these terms."""
    return next((term.axes for term in _in_order(terms) if term.axes), ())


def program_of(
    outputs: Sequence[Term],
    writes: Sequence[tuple[Term, Term]] = (),
    inputs: Sequence[Term] = (),
    keepdims: bool = True,
) -> tuple[Loop, list[Term]]:
    """The loop, and the leaves that it reads: `inputs`, and the rest in the order of their use."""
    ordered = _in_order([*inputs, *outputs, *(each for pair in writes for each in pair)])
    leaves = [term for term in ordered if term.function is None]
    computed = [term for term in ordered if term.function is not None]
    numbers = {term: number for number, term in enumerate((*leaves, *computed))}
    loop = Loop(
        len(leaves),
        [(x.function, [numbers[each] for each in x.operands], x.dtype) for x in computed],
        [numbers[term] for term in outputs],
        writes=[(numbers[target], numbers[value]) for target, value in writes],
        axes=next((term.axes for term in computed if term.axes), ()),
        keepdims=keepdims,
    )
    return loop, leaves


def _in_order(terms: Sequence[Term]) -> list[Term]:
    """Each after its operands, depth first, so that equal expressions give equal programs."""
    ordered: dict[Term, None] = {}

    def visit(term: Term) -> None:
        if term not in ordered:
            for operand in term.operands:
                visit(operand)
            ordered[term] = None

    for term in terms:
        visit(term)
    return list(ordered)
