"""A call reduced to what decides it, and what the operator's rules say about it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any

import attrs
import numpy as np

from opswitch.dispatch import fallback, hooks
from opswitch.dispatch.settings import Flags
from opswitch.registry.modes import DispatchMode, StorageQuery
from opswitch.registry.records import Attrs, Definition
from opswitch.registry.rules import dense_rule
from opswitch.runtime.errors import DeviceError, DispatchError, OpswitchError
from opswitch.runtime.locks import lazy
from opswitch.storage import DENSE, Array, Device, Shape, Spec, StorageType
from opswitch.storage.lengths import Fix, example, lengths_in, symbolic_shapes
from opswitch.storage.spec import guessed, require_memory
from opswitch.storage.tensors import as_tensor, spec_of


@contextmanager
def blaming(op: Definition) -> Iterator[None]:
    """Put the operator's name on any of our errors that leaves the block."""
    try:
        yield
    except OpswitchError as error:
        error.blame(op.name)
        raise


def as_outputs(op: Definition, result: Any, count: int, source: str) -> tuple[Any, ...]:
    """What a body, kernel or shape rule returned, as one entry per output."""
    if count == 0:
        return ()
    outputs = tuple(result) if isinstance(result, tuple | list) and op.returns_tuple else (result,)
    if len(outputs) != count or isinstance(outputs[0], tuple):
        got = len(result) if isinstance(result, tuple | list) else 1
        raise DispatchError(f"{source} gave {got} outputs, but num_outputs is {count}")
    return outputs


def apply_storage_rule(
    op: Definition, query: StorageQuery, count: int | None = None
) -> tuple[DispatchMode, tuple[StorageType, ...]]:
    answer: Any = (op.storage_rule or dense_rule)(query)
    count = op.output_count(query.attrs, len(query.stypes)) if count is None else count
    try:
        mode, *stypes = (answer, DENSE) if isinstance(answer, str) else answer
        if len(stypes) == 1:
            stypes = stypes * count if isinstance(stypes[0], str) else list(stypes[0])
        if len(stypes) != count:
            raise ValueError
        mode, out_stypes = DispatchMode(mode), tuple(map(StorageType, stypes))
    except (TypeError, ValueError):
        raise DispatchError(
            "the storage rule must return a DispatchMode, alone or with the storage types of "
            f"{count} outputs, got {answer!r}"
        ) from None
    if mode is DispatchMode.FCOMPUTE and not query.all_dense:
        # FCompute kernels take only dense inputs, so sparse ones must be densified.
        mode = DispatchMode.FALLBACK
    return mode, out_stypes


@attrs.frozen(slots=False, eq=False)
class Request:
    """`specs` has None for an absent input; `attrs` is checked and has no `Runtime` attribute."""

    op: Definition
    specs: tuple[Spec | None, ...]
    attrs: Attrs
    flags: Flags

    @lazy
    def present(self) -> tuple[Spec, ...]:
        return tuple(spec for spec in self.specs if spec is not None)

    @lazy
    def stypes(self) -> tuple[StorageType, ...]:
        return tuple(spec.stype for spec in self.present)

    @lazy
    def all_dense(self) -> bool:
        return all(stype is DENSE for stype in self.stypes)

    @lazy
    def mutated(self) -> tuple[int, ...]:
        return tuple(at for at in self.op.mutated_positions(self.attrs) if self.specs[at])

    @lazy
    def device(self) -> Device:
        if len({spec.device for spec in self.present}) > 1:
            places = ", ".join(
                f"{self.op.schema.input_name(position)!r} on {spec.device.name}"
                for position, spec in enumerate(self.specs)
                if spec
            )
            raise DeviceError(
                f"the inputs are on mixed devices ({places}); nothing is copied silently, "
                "so move them to one device"
            )
        return self.present[0].device if self.present else Device.CPU

    @property
    def query(self) -> StorageQuery:
        attributes = MappingProxyType(self.attrs)
        return StorageQuery(self.stypes, self.device, attributes, self.flags, self.specs)

    @lazy
    def storage(self) -> tuple[DispatchMode, tuple[StorageType, ...]]:
        is_derived = "num_outputs" in self.op.derived_rules
        count = _learn_output_count(self.op, self._shapes) if is_derived else None
        return apply_storage_rule(self.op, self.query, count)

    @lazy
    def _shapes(self) -> Any:
        assert self.op.shape_rule is not None
        return self.op.shape_rule(*self.specs, **self.attrs)

    @lazy
    def declared_outputs(self) -> tuple[Spec, ...] | None:
        """What the shape rule says, or None without one. Built-in rules also refuse bad input."""
        if self.op.shape_rule is None:
            return None
        answer = self._shapes
        specs = as_outputs(self.op, answer, len(self.storage[1]), "the shape rule")
        if not all(isinstance(spec, Spec) for spec in specs):
            raise DispatchError(f"the shape rule must return Specs, got {answer!r}")
        return self._stored(specs)

    @lazy
    def outputs(self) -> tuple[Spec, ...]:
        """The outputs by the shape rule or, without one, by running the body on zeros."""
        if self.declared_outputs is not None:
            return self.declared_outputs
        if not self.storage[1]:
            return ()
        try:
            return self._guessed_outputs() if symbolic_shapes() else self._outputs_on(np.zeros)
        except Exception as error:
            error.add_note(
                f"{self.op.name} has no shape rule, so its body was to run on dense zeros to show "
                f"its shapes. Give it one with @{self.op.body.__name__}.infer_shape."
            )
            raise

    @lazy
    def shapes_depend_on_values(self) -> bool:
        """Whether a body without a shape rule gives other shapes for distinct values than for 0."""
        if self.declared_outputs is not None or not (self.outputs and self.op.pure):
            return False
        try:
            return bool(example(self.outputs) != self._at(example)._outputs_on(_ramp))
        except Exception:
            return False  # Such values may be no valid input.

    def _at(self, fix: Fix) -> "Request":
        return attrs.evolve(self, specs=fix(self.specs), attrs=fix(self.attrs))

    def _guessed_outputs(self) -> tuple[Spec, ...]:
        inputs = [*self.present, *(Spec([each], bool) for each in lengths_in(self.attrs))]
        return guessed(lambda fix: self._at(fix)._outputs_on(np.zeros), inputs)

    def _outputs_on(self, make: Callable[[Shape, Any], Array]) -> tuple[Spec, ...]:
        for spec in self.present:
            if spec.stype is not DENSE and self.storage[0] is DispatchMode.FALLBACK:
                fallback.check_limit(spec.nbytes, f"densifying {spec}", self.flags)
            require_memory(spec)
        arrays = [spec and make(spec.shape, spec.dtype) for spec in self.specs]
        runtime = {
            name: 1 if found.required else found.default
            for name, found in self.op.schema.attributes.items()
            if found.runtime
        }
        with hooks.unwatched(), np.errstate(all="ignore"):
            result = self.op.body(*arrays, **self.attrs, **runtime)
        results = as_outputs(self.op, result, len(self.storage[1]), "the body")
        return self._stored([spec_of(as_tensor(each)) for each in results])

    def _stored(self, specs: Sequence[Spec]) -> tuple[Spec, ...]:
        return tuple(
            Spec(spec.shape, spec.dtype, stype, self.device)
            for spec, stype in zip(specs, self.storage[1], strict=True)
        )


def _learn_output_count(op: Definition, shapes: Any) -> int:
    """A derived operator has as many outputs as its shape rule gives for the call."""
    is_tuple = isinstance(shapes, tuple | list)
    if op.returns_tuple and not is_tuple:
        raise DispatchError("the body must return a tuple for every call, or for none")
    count = len(shapes) if is_tuple else int(shapes is not None)
    op.num_outputs = (lambda *_: count) if is_tuple else count
    return count


def _ramp(shape: Shape, dtype: Any) -> Array:
    return np.resize(np.arange(100).astype(dtype), shape)
