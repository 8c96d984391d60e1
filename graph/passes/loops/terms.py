"""Expressions over arrays, from which a `Loop` is made. Equal ones are one object."""

from collections.abc import Hashable, Sequence
from typing import Any

import attrs
import numpy as np

from opswitch.dispatch.keys import value_key
from opswitch.graph.ir import Slot
from opswitch.operators.checks import DType
from opswitch.operators.formulas import Formula
from opswitch.operators.loop import Loop
from opswitch.operators.loop_functions import Function, Reduce, can_generate, cast, gather
from opswitch.operators.primitives.elementwise import dtype_or_weak
from opswitch.operators.reductions import reduced_shape
from opswitch.runtime.errors import Unsupported
from opswitch.storage import Array, Shape
from opswitch.storage.lengths import example, is_free
from opswitch.storage.spec import broadcast_shapes


@attrs.frozen(eq=False)
class Term:
    """`function` of `operands` or, without one, the `array` as it is read with this shape.

    That may also be a free length.
    """

    dtype: DType
    shape: Shape
    function: Function | None = None
    operands: tuple["Term", ...] = ()
    array: Slot | Array | int | None = None


class Terms:
    """Each method raises `Unsupported` for what no kernel can be generated for."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Term] = {}

    def _once(self, key: Hashable, *fields: Any, **array: Any) -> Term:
        if key not in self._known:
            self._known[key] = Term(*fields, **array)
        return self._known[key]

    def leaf(self, slot: Slot, shape: Shape | None = None, role: Hashable = None) -> Term:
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
        self, function: Function, operands: Sequence[Term], dtype: DType, shape: Shape
    ) -> Term:
        key = function, *operands, dtype, shape
        if key not in self._known and not can_generate(
            function, [x.dtype for x in operands], dtype
        ):
            raise Unsupported(f"{function} cannot be generated")
        return self._once(key, dtype, shape, function, tuple(operands))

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
        return self._applied(function, terms, dtype, broadcast_shapes(*(x.shape for x in terms)))

    def _raised(self, base: Term, exponent: int) -> Term:
        if exponent == 1:
            return base
        halves = self._raised(base, exponent // 2), self._raised(base, exponent - exponent // 2)
        return self.call(np.multiply, halves, base.dtype)

    def cast(self, term: Term, dtype: DType) -> Term:
        is_done = term.dtype == dtype and can_generate(cast, [dtype], dtype)
        return term if is_done else self._applied(cast, [term], dtype, term.shape)

    def gathered(self, table: Slot, indices: Sequence[Term], shape: Shape) -> Term:
        leaf = self.leaf(table, role=len(indices))
        return self._applied(gather, [leaf, *indices], leaf.dtype, shape)

    def reduced(self, ufunc: np.ufunc, term: Term, shape: Shape, axes: Shape, dtype: DType) -> Term:
        kept = reduced_shape(shape, axes, True)
        return self._applied(Reduce(ufunc), [self.spread(term, shape)], dtype, kept)

    def of_formula(self, formula: Formula, inputs: Sequence[Term], shape: Shape) -> Term:
        program, dtype = formula.program, inputs[0].dtype
        values = [*inputs, *(self.number(each, dtype) for each in formula.numbers)]
        for function, operands, _ in program.instructions:
            terms = [values[at] for at in operands]
            if isinstance(function, Reduce):
                values.append(self.reduced(function.ufunc, terms[0], shape, program.axes, dtype))
            else:
                values.append(self.call(function, terms, dtype))
        return values[program.outputs[0]]

    def spread(self, term: Term, shape: Shape) -> Term:
        """A loop has the shape of its inputs, so a term of a smaller one gets a blank input."""
        if term.shape == shape:
            return term
        blank = self._once(value_key(shape), np.dtype(bool), shape, array=np.array(False))
        return self._applied(np.where, [blank, term, term], term.dtype, shape)


def program_of(
    outputs: Sequence[Term], writes: Sequence[tuple[Term, Term]], axes: Shape, keepdims: bool
) -> tuple[Loop, list[Term]]:
    """The loop, and the leaves that are its inputs. Their order follows from the terms alone."""
    ordered: dict[Term, None] = {}
    for term in (*outputs, *(each for pair in writes for each in pair)):
        _after_its_operands(term, ordered)
    leaves = [term for term in ordered if term.function is None]
    computed = [term for term in ordered if term.function is not None]
    numbers = {term: number for number, term in enumerate((*leaves, *computed))}
    loop = Loop(
        len(leaves),
        [(x.function, [numbers[each] for each in x.operands], x.dtype) for x in computed],
        [numbers[term] for term in outputs],
        writes=[(numbers[target], numbers[value]) for target, value in writes],
        axes=axes if any(isinstance(term.function, Reduce) for term in computed) else (),
        keepdims=keepdims,
    )
    return loop, leaves


def _after_its_operands(term: Term, ordered: dict[Term, None]) -> None:
    if term not in ordered:
        for operand in term.operands:
            _after_its_operands(operand, ordered)
        ordered[term] = None
