"""`Pullback`: from the gradient of a result, as a caller gives it, to those of the arguments."""

from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np

from opswitch.dispatch.hooks import described, trace_for
from opswitch.graph.gradients.backward import Gradients, ValueId, in_dtype, usable
from opswitch.graph.gradients.leaves import Followed, description, is_array, spec_of_leaf
from opswitch.graph.gradients.saved import memory_owners
from opswitch.graph.gradients.tape import Tape
from opswitch.graph.tracing import trees
from opswitch.graph.tracing.errors import in_engine
from opswitch.graph.tracing.known import zeros
from opswitch.graph.tracing.trees import unflatten
from opswitch.graph.tracing.values import Value
from opswitch.operators.arrays.casting import cast
from opswitch.runtime import sparse
from opswitch.runtime.dynamo import is_in_dynamo, outside_dynamo
from opswitch.runtime.errors import InvalidOption, InvalidType, InvalidValue, citing
from opswitch.storage import CSR, DENSE, Spec, Tensor
from opswitch.storage.casts import map_buffers
from opswitch.storage.row_sparse import RowSparse
from opswitch.storage.tensors import buffers


class Pullback:
    """Takes the gradient of the result, and returns a tuple with that of each argument."""

    def __init__(
        self,
        tape: Tape,
        arguments: list[Followed | None],
        structure: trees.Structure,
        result: Any,
        visible: list[Any],
    ) -> None:
        self._tape, self._arguments, self._structure = tape, arguments, structure
        self._result, self._visible = result, visible

    def __call__(self, dy: Any) -> tuple[Any, ...]:
        if is_in_dynamo():
            return outside_dynamo(self, (dy,), {})  # type: ignore[no-any-return]
        if dy is None:
            raise InvalidType(
                f"'dy' must be like the result, {description(self._result)}, got None"
            )
        return in_engine(self.pull, dy, consume=False)

    def arrived(self, dy: Any, consume: bool) -> tuple[list[Tensor | None], list[Tensor]]:
        """What reaches each argument's leaf, and the arrays that others can see."""
        tape, seeds = self._tape, self._seeds("dy", self._result, dy)
        # Nothing else can see what a consumed tape saved, and holding it would keep its memory.
        taken = [seed for _, seed in seeds] + [*self._visible, *(() if consume else tape.saved)]
        gradients = Gradients()
        for node, seed in seeds:
            gradients.add(node, seed)
        found = tape.pull(gradients, consume)
        return [leaf and found.get(leaf.node) for leaf in self._arguments], taken

    def pull(self, dy: Any, consume: bool) -> tuple[Any, ...]:
        found, taken = self.arrived(dy, consume)
        gradients = [
            _zeros(leaf.spec) if leaf and gradient is None else gradient
            for leaf, gradient in zip(self._arguments, found, strict=True)
        ]
        return tuple(unflatten(self._structure, _unshared(gradients, taken)))

    def _seeds(self, name: str, result: Any, dy: Any) -> list[tuple[ValueId, Tensor]]:
        """Each followed part of the result with its part of `dy`, in which None means zero."""
        if dy is None:
            return []
        if trees.is_record(result) and not isinstance(result, dict | list):
            result, dy = (
                trees.contents(result)[0],
                trees.contents(dy)[0] if type(dy) is type(result) else dy,
            )
        if isinstance(result, dict):
            keys, fits = list(result), isinstance(dy, dict) and dy.keys() == result.keys()
        elif isinstance(result, tuple | list | deque):
            keys = list(range(len(result)))
            fits = isinstance(dy, tuple | list | deque) and len(dy) == len(result)
        else:
            is_followed = type(result) is Followed
            seed = _checked_seed(name, result, dy) if is_followed or is_array(result) else None
            # Integers and masks are flat, whatever they were computed from.
            return [(result.node, seed)] if is_followed and result.spec.dtype.kind in "fc" else []
        if not fits:
            raise InvalidOption(
                f"{name!r} must be {description(result)}, as the result, got {description(dy)}"
            )
        return [s for key in keys for s in self._seeds(f"{name}[{key!r}]", result[key], dy[key])]


def _checked_seed(name: str, result: Tensor, dy: Any) -> Tensor:
    with citing(repr(name)):
        seed = usable(dy)
    got, wanted = described(seed), spec_of_leaf(result)
    if got.shape != wanted.shape:
        raise InvalidValue(
            f"{name!r} must have the shape of the result, {wanted.shape}, got {got.shape}"
        )
    if got.dtype.kind == "c":
        raise InvalidType(f"{name!r} must have a real dtype, got {got.dtype}")
    return in_dtype(seed, wanted.dtype) if wanted.dtype.kind == "f" else seed


def _zeros(spec: Spec) -> Tensor:
    if spec.stype is DENSE:
        return (zeros if trace_for(()) else np.zeros)(spec.shape, spec.dtype)
    if spec.stype is CSR:
        return sparse.csr_array((spec.shape[0], spec.shape[1]), dtype=spec.dtype)
    return RowSparse(np.zeros((0, *spec.shape[1:]), spec.dtype), [], spec.shape)


def _unshared(gradients: Iterable[Tensor], taken: Iterable[Any]) -> list[Tensor]:
    """The gradients, each writable and in memory of its own, so that the caller may change them."""
    used = set[int]().union(*map(memory_owners, taken))
    results = []
    for gradient in gradients:
        owners = memory_owners(gradient)
        if isinstance(gradient, Value):
            if gradient.kind or owners & used:
                gradient = cast(gradient, dtype=gradient.dtype)
        elif (parts := buffers(gradient)) and (owners & used or not parts[0].flags.writeable):
            gradient = map_buffers(gradient, lambda part: part.copy("K"))
        used |= owners
        results.append(gradient)
    return results
