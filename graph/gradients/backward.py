"""The backward pass: applying each noted call's rule, and adding up what arrives."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import attrs
import numpy as np

from opswitch.dispatch import hooks
from opswitch.dispatch.hooks import described
from opswitch.dispatch.request import blaming
from opswitch.graph.gradients.moves import memory_order, sources_of
from opswitch.graph.gradients.postponed import (
    Postponed,
    added,
    formed,
    in_structure,
)
from opswitch.graph.tracing.errors import add_line
from opswitch.graph.tracing.known import zeros
from opswitch.graph.tracing.lowering.subscripts import combine_at
from opswitch.graph.tracing.lowering.table import leaves_of
from opswitch.graph.tracing.sandbox.following import followed
from opswitch.graph.tracing.stand_ins import operand
from opswitch.graph.tracing.tracer import labelled
from opswitch.operators.arrays.casting import cast, cast_storage
from opswitch.operators.arrays.reductions import summed_for
from opswitch.operators.numpy.derivatives import no_gradient
from opswitch.operators.primitives.control import region
from opswitch.operators.primitives.elementwise import (
    densified,
    numpy_elementwise,
    numpy_full_like,
)
from opswitch.operators.primitives.indexing import ARRAY, Placed, index_of
from opswitch.operators.primitives.structure import from_parts
from opswitch.registry.records import Definition, Function
from opswitch.runtime import sparse
from opswitch.runtime.errors import DispatchError, GradientError
from opswitch.storage import CSR, DENSE, Tensor
from opswitch.storage.casts import map_buffers, to_dense
from opswitch.storage.row_sparse import RowSparse
from opswitch.storage.tensors import as_tensor, buffers, stype

# The number of a value on a tape. An array gets a new one each time that it is written.
ValueId: TypeAlias = int


@attrs.define(eq=False)
class Entry:
    """One call. It holds no `Taped` value of its own tape, which would close a reference cycle.

    A write has the sources (the array that owns the memory, the value), and `views` leads from
    that array to its target.
    """

    op: Definition
    inputs: list[Tensor]
    sources: list[ValueId | None]
    attrs: Mapping[str, Any]
    outputs: list[Tensor]
    nodes: list[ValueId]
    line: str
    views: Sequence["View"] | None = None
    # What was changed in place since the call, and by which operator.
    spoiled: str | None = None


class View(NamedTuple):
    """The call that made a view, and which of its outputs that is."""

    entry: Entry
    position: int


def usable(value: Any) -> Tensor:
    """Whatever an operator accepts as an input, as something with a shape and a dtype."""
    known = (value := operand(value)) is None or isinstance(value, hooks.Traced | RowSparse)
    return value if known or sparse.is_csr_array(value) else as_tensor(value)


def in_dtype(value: Tensor, dtype: np.dtype[Any]) -> Tensor:
    if described(value).dtype == dtype:
        return value
    if isinstance(value, hooks.Traced):
        return cast(value, dtype=dtype)
    if dtype == np.float16 and sparse.is_csr_array(value):
        value = to_dense(value)  # SciPy has no float16 arrays.
    values = buffers(value)[0]
    return map_buffers(value, lambda part: part.astype(dtype) if part is values else part)


def _traces(value: Any) -> set[hooks.Trace]:
    """Those that see what is done with this value."""
    found = set()
    while isinstance(value, hooks.Traced):
        found.add(value.recorder)
        value = getattr(value, "primal", None)
    return found


class Gradients:
    """What has arrived at each value so far."""

    def __init__(self) -> None:
        self.found: dict[ValueId, Tensor] = {}
        # One array may be the gradient of several values. These are not, so they can be written.
        self._private: set[ValueId] = set()

    def add(self, node: ValueId, gradient: Tensor) -> None:
        earlier = self.found.get(node)
        self.found[node] = found = gradient if earlier is None else added(earlier, gradient)
        if earlier is not None and type(found) is not Postponed and stype(found) is DENSE:
            self._private.add(node)

    def adopt(self, node: ValueId, total: Tensor) -> None:
        """An array in which the node's gradient may be added up."""
        self.found[node] = total
        self._private.add(node)

    def hand_on(self, node: ValueId, earlier: ValueId | None) -> None:
        """The gradient of an array that has been written is now that of its earlier contents."""
        total = self.found.pop(node)
        if earlier is not None:
            (self.add if earlier in self.found else self.adopt)(earlier, total)

    def place(self, node: ValueId, part: Placed, array: Tensor) -> None:
        """Add to a part of the gradient of `array`, without touching the rest."""
        values = in_dtype(part.values, array.dtype)
        total = self.writable(node, array, (values, part.at))
        if part.may_repeat:
            # On real arrays too, the primitive has a faster kernel than NumPy's.
            combine_at(np.add, total, part.at, values)
        else:
            total[part.at] += values

    def writable(self, node: ValueId, like: Tensor, others: Any) -> Tensor:
        """The node's gradient as a dense array of its own, into which `others` can be written."""
        total = self.found.get(node)
        # An array that a trace does not see cannot take that trace's values.
        unseen = [x for x in leaves_of(others) if not _traces(x) <= _traces(total)]
        if node not in self._private or unseen:
            seen_by_most = max([like, *unseen], key=lambda each: len(_traces(each)))
            options = {"shape": like.shape, "dtype": like.dtype, "order": "C"}
            total = numpy_full_like(seen_by_most if unseen else like, total, **options)
        self._private.add(node)
        self.found[node] = total
        return total

    def form(self, nodes: Iterable[ValueId | None]) -> None:
        self.found |= {x: formed(self.found[x]) for x in nodes if x is not None and x in self.found}

    def step_back(self, entry: Entry) -> None:
        if not any(node in self.found for node in entry.nodes):
            return
        with blaming(entry.op), labelled(source=entry.line):
            if entry.spoiled:
                raise GradientError(
                    f"{entry.spoiled} between the forward pass and the pullback, so the gradient "
                    "would be wrong; call the pullback first, or change a copy"
                )
            try:
                if entry.op.operator is region and entry.op.gradient:
                    self.form((*entry.nodes, *entry.sources))
                    entry.op.gradient(self, entry)
                else:
                    (self._apply if entry.views is None else self._undo_write)(entry)
            except GradientError as error:
                add_line(error, entry.line)
                raise

    def _apply(self, entry: Entry) -> None:
        arrived = [self.found.pop(node, None) for node in entry.nodes]
        for position, source in enumerate(entry.sources):
            if source is not None and stype(entry.inputs[position]) is CSR and _is_ours(entry.op):
                self.add(source, _postponed(entry, arrived, [position]))
                entry = _wanting(entry, [at for at in _wanted(entry) if at != position])
        if not (wanted := _wanted(entry)):
            return
        results: Sequence[Any]
        if Postponed not in map(type, arrived) or not _is_ours(entry.op):
            results = _by_rule(entry, [*map(formed, arrived)])
        elif entry.op.operator is from_parts:
            results = _by_rule(entry, [in_structure(*arrived, *entry.inputs, **entry.attrs)])
        else:
            found = dict(zip(wanted, _postponed(entry, arrived, wanted).sampled(), strict=True))
            results = [*map(found.get, range(len(entry.inputs)))]
        for position, (source, result) in enumerate(zip(entry.sources, results, strict=False)):
            if source is not None and isinstance(result, Placed):
                self.place(source, result, entry.inputs[position])
            elif source is not None and result is not None:
                self.add(source, _checked_result(entry, position, usable(result)))

    def _undo_write(self, entry: Entry) -> None:
        """The part that was written goes to the value, and the rest to the array as it was."""
        (before, source), (node,) = entry.sources, entry.nodes
        assert before is not None and entry.views is not None
        _, value, *indices = entry.inputs
        total = self.writable(node, self.found[node], indices)
        taken = _through(total, entry.views, lambda part: _taken(part, indices, **entry.attrs))
        self.hand_on(node, before)
        if source is not None:
            if value.ndim > taken.ndim:
                taken = taken.reshape((1,) * (value.ndim - taken.ndim) + taken.shape)
            self.add(source, in_dtype(summed_for(value, usable(taken)), value.dtype))


def _is_ours(op: Definition) -> bool:
    """Whether its gradient is sure to be the same for sparse arrays and their dense forms."""
    return op.built_in or "gradient" in op.derived_rules


def _wanted(entry: Entry) -> list[int]:
    return [at for at, source in enumerate(entry.sources) if source is not None]


def _wanting(entry: Entry, wanted: Sequence[int]) -> Entry:
    sources = [source if at in wanted else None for at, source in enumerate(entry.sources)]
    return attrs.evolve(entry, sources=sources)


def _postponed(entry: Entry, arrived: Sequence[Any], wanted: Sequence[int]) -> Postponed:
    """The gradients of these inputs."""
    bare, inputs, outputs = _wanting(entry, wanted), len(entry.inputs), len(entry.outputs)
    bare.inputs = bare.outputs = []

    def gradients(*given: Tensor) -> list[Tensor]:
        whole = attrs.evolve(bare, inputs=[*given[:inputs]], outputs=[*given[inputs:][:outputs]])
        results = _by_rule(whole, given[inputs + outputs :])
        return [_as_array(whole, at, results[at]) for at in wanted]

    return Postponed.of(gradients, [*entry.inputs, *entry.outputs, *arrived])


def _as_array(entry: Entry, position: int, result: Any) -> Tensor:
    value = entry.inputs[position]
    if result is not None and not isinstance(result, Placed):
        return _checked_result(entry, position, usable(result))
    total = zeros(value.shape, value.dtype)
    if result is not None:
        np.add.at(total, result.at, result.values)
    return total


def _through(array: Tensor, views: Sequence[View], change: Callable[[Tensor], Tensor]) -> Tensor:
    """Change the part of `array` that these views lead to."""
    if not views:
        return change(array)
    (entry, position), *rest = views
    if entry.op.primitive and memory_order(entry.attrs):
        # The view followed the layout of the value, which its gradient does not have.
        at = sources_of(entry.outputs[position], entry.inputs, entry.attrs) - 1
        flat = array.flatten()
        part = flat[at]
        result = _through(part, rest, change)
        flat[at] = part
        array[...] = flat.reshape(array.shape)
        return result
    if entry.op.may_copy:
        part = array.copy().reshape(entry.outputs[position].shape)
        result = _through(part, rest, change)
        array[...] = part.reshape(array.shape)
        return result
    part = entry.op.operator(array, *entry.inputs[1:], **entry.attrs)
    return _through(part[position] if entry.op.returns_tuple else part, rest, change)


def _taken(gradient: Tensor, indices: list[Tensor], key: Any, function: Any) -> Tensor:
    index = index_of(key, indices)
    taken = gradient[index] if ARRAY in key else gradient[index].copy()
    if function is not None:
        if function not in (np.add, np.subtract):
            raise GradientError(no_gradient(f"{function.__name__}.at"))
        return taken if function is np.add else -taken
    gradient[index] = 0
    if ARRAY not in key:
        return taken
    # Where an index repeats, only the last of its values was kept.
    order = np.arange(taken.size).reshape(taken.shape)
    latest = np.zeros_like(gradient, np.int64)
    latest[index] = order
    return np.where(latest[index] == order, taken, 0)


def _by_rule(entry: Entry, arrived: Sequence[Tensor]) -> Sequence[Tensor]:
    op = entry.op
    if op.gradient is None:
        raise GradientError(_how_to_add_a_gradient(op))
    keywords = dict(entry.attrs)
    if _takes_wanted(op.gradient) and "wanted" not in keywords:
        keywords["wanted"] = tuple(source is not None for source in entry.sources)
    dy = list(arrived)
    # A derived rule skips the unused outputs, which may have no gradient.
    if "gradient" not in op.derived_rules:
        dy = [
            np.zeros(output.shape, output.dtype) if found is None and output is not None else found
            for found, output in zip(arrived, entry.outputs, strict=True)
        ]
    if op.primitive and op.operator not in (numpy_elementwise, from_parts):
        dy = [*map(densified, dy)]
    dy_and_y = (tuple(dy), tuple(entry.outputs)) if op.returns_tuple else (dy[0], entry.outputs[0])
    results = followed(op.gradient)(*dy_and_y, *entry.inputs, **keywords)
    results = results if isinstance(results, tuple | list) else (results,)
    left_out = entry.inputs[len(results) :]
    if len(results) > len(entry.inputs) or any(value is not None for value in left_out):
        raise DispatchError(
            f"the gradient must return a tuple of {len(entry.inputs)}, an array or None for each "
            f"input, got {len(results)}"
        )
    return results


def _checked_result(entry: Entry, position: int, gradient: Tensor) -> Tensor:
    value = entry.inputs[position]
    if entry.op.built_in and gradient.shape != value.shape:
        # No built-in rule undoes broadcasting by itself.
        gradient = summed_for(value, gradient)
    if tuple(gradient.shape) != tuple(value.shape):
        raise DispatchError(
            f"the gradient of input {entry.op.schema.input_name(position)!r} must have its shape, "
            f"{value.shape}, got {gradient.shape}"
        )
    if stype(value) is DENSE and stype(gradient) is CSR and _is_ours(entry.op):
        gradient = cast_storage(gradient, stype=DENSE)
    return gradient if gradient.dtype == value.dtype else in_dtype(gradient, value.dtype)


@lru_cache(maxsize=1024)
def _takes_wanted(rule: Function) -> bool:
    parameter = inspect.signature(rule).parameters.get("wanted")
    return parameter is not None and parameter.kind is parameter.KEYWORD_ONLY


def _how_to_add_a_gradient(op: Definition) -> str:
    schema, name = op.schema, op.body.__name__
    parameters = ["dy", "y", *schema.inputs]
    if schema.variadic or schema.attributes:
        parameters += [f"*{schema.variadic or ''}", *schema.attributes]
    return (
        "the operator has no gradient. Add one, written in NumPy or operator calls:\n\n"
        f"    @{name}.gradient\n"
        f"    def {name}_gradient({', '.join(parameters)}):\n"
        "        return (...,)  # an array or None for each input"
    )
