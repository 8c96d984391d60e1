"""`Plan`: a decision with its prepared kernel, ready to run on arrays."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any

import attrs
import numpy as np

from opswitch.dispatch import fallback
from opswitch.dispatch.decision import Decision
from opswitch.dispatch.request import Request, as_outputs
from opswitch.dispatch.resolution import Choice, choose
from opswitch.registry import backends
from opswitch.registry.modes import FALLBACK, FCOMPUTE
from opswitch.runtime.errors import DispatchError, Unsupported
from opswitch.runtime.locks import lazy
from opswitch.runtime.pool import recycled_bytes
from opswitch.storage import DENSE, Array, Device, Order, StorageType, Tensor, layout
from opswitch.storage.casts import cast
from opswitch.storage.magnitude import is_moderate
from opswitch.storage.spec import require_memory
from opswitch.storage.tensors import as_tensor, stype

NOTHING: Mapping[str, Any] = MappingProxyType({})

# In `targets`: the caller does not want this output.
UNWANTED: Any = object()


class Plan:
    """Runs calls that match one request. It holds no array and serves many threads at once."""

    def __init__(
        self, request: Request, refused: Mapping[str, str] = NOTHING, choice: Choice | None = None
    ) -> None:
        self.request = request
        self._refused = refused
        self._declared = request.declared_outputs
        self.decision, self.kernel, self.prepared = choice or choose(request, refused)
        if self.prepared and self.prepared.code:
            self.decision = attrs.evolve(self.decision, code=self.prepared.code)
        self._successor: tuple[str, Plan] | None = None
        self._admitted = False
        #: The bare kernel, once a call has shown that there is nothing else to do.
        self.direct: Callable[..., Any] | None = None

    @lazy
    def orders(self) -> Sequence[Order]:
        """The memory order in which a prepared kernel writes each output."""
        declared = self.prepared and self.prepared.orders
        return declared or [layout.row_major(spec.ndim) for spec in self.request.outputs]

    def execute(
        self,
        inputs: Sequence[Tensor],
        targets: Sequence[Array | None] | None = None,
        runtime: Mapping[str, Any] = NOTHING,
        trusted: bool = False,
    ) -> tuple[tuple[Tensor, ...], Decision]:
        """The outputs, and the decision that really ran.

        `targets` offers an array for each output. It must not overlap an input that the kernel
        cannot overwrite, and is used only if the kernel writes that layout: the caller checks
        whether the output *is* its target. `trusted` inputs are known to be moderate.
        """
        try:
            return self._compute(inputs, targets, runtime, trusted), self.decision
        except Unsupported as why:
            return self.successor(why).execute(inputs, None, runtime)

    def package(self, outputs: Sequence[Tensor]) -> Any:
        if self.request.op.returns_tuple:
            return tuple(outputs)
        return outputs[0] if outputs else None

    def admit(self) -> None:
        """Refuse the call if it is past a limit, before anything is allocated."""
        request = self.request
        if request.op.why_foreign:
            fallback.admit_foreign(request.op.why_foreign(request.attrs), request.flags)
        if self.decision.mode is FALLBACK and not (request.op.why_foreign and request.all_dense):
            fallback.admit(self.decision, request.flags)
        if self._admitted or request.device is not Device.CPU:
            return
        for spec in self._declared or ():
            if spec.stype is DENSE or self.kernel.mode is FCOMPUTE:
                if request.stypes and DENSE not in request.stypes and not request.op.explicit_cast:
                    fallback.check_limit(spec.nbytes, "the dense result", request.flags)
                if not request.op.returns_view:
                    require_memory(spec)
        self._admitted, self.direct = True, self._bare_kernel()

    def successor(self, why: Unsupported) -> "Plan":
        """The plan with the next kernel, for a call that this one has handed on."""
        reason, successor = str(why), self._successor
        if successor is None or successor[0] != reason:
            plan = Plan(self.request, {**self._refused, self.kernel.name: reason})
            successor = self._successor = reason, plan
        return successor[1]

    def _compute(
        self,
        inputs: Sequence[Tensor],
        targets: Sequence[Array | None] | None,
        runtime: Mapping[str, Any],
        trusted: bool,
    ) -> tuple[Tensor, ...]:
        self.admit()
        if self.decision.mode is FALLBACK:
            inputs = [None if tensor is None else cast(tensor, DENSE) for tensor in inputs]
        if self.prepared is None:
            return self.finish(self.kernel.function(*inputs, **self.request.attrs, **runtime))
        for position, name in () if trusted else self._checked_inputs:
            _require_moderate(inputs[position], name)
        if self._allocators is None:
            return self.finish(self.prepared.run(*inputs, None, **runtime))
        outputs = [
            self._output(position, targets[position] if targets else None)
            for position in range(len(self._allocators))
        ]
        self.prepared.run(*inputs, self.package(outputs), **runtime)
        return tuple(
            None if output is None else cast(output, wanted)
            for output, wanted in zip(outputs, self.decision.out_stypes, strict=True)
        )

    @lazy
    def _checked_inputs(self) -> list[tuple[int, str]]:
        request, guarded = self.request, self.prepared.needs_moderate if self.prepared else ()
        return [(at, request.op.schema.input_name(at)) for at in guarded if request.specs[at]]

    @lazy
    def _allocators(self) -> list[Callable[[], Array]] | None:
        """None where the engine cannot make the outputs, so that the kernel returns its own."""
        sparse = self.kernel.mode is not FCOMPUTE and set(self.decision.out_stypes) - {DENSE}
        if sparse or self.request.device is not Device.CPU:
            return None
        return [
            layout.allocator(spec.shape, spec.dtype, order, recycled_bytes)
            for spec, order in zip(self.request.outputs, self.orders, strict=True)
        ]

    def _output(self, position: int, target: Array | None) -> Array | None:
        assert self._allocators is not None and self.prepared is not None
        if target is UNWANTED:
            if self.prepared.skips_null:
                return None
        elif target is not None and target.dtype == self.request.outputs[position].dtype:
            flags = target.transpose(self.orders[position]).flags
            if flags.c_contiguous and flags.aligned and not self.prepared.may_fail:
                return target
        return self._allocators[position]()

    def finish(self, result: Any) -> tuple[Tensor, ...]:
        """What a kernel returned, as outputs of the promised storage types."""
        wanted = self.decision.out_stypes
        outputs = as_outputs(self.request.op, result, len(wanted), f"kernel {self.kernel.name}")
        return tuple(map(self._stored, outputs, wanted))

    def _stored(self, output: Any, wanted: StorageType) -> Tensor:
        if output is None:
            raise DispatchError(f"kernel {self.kernel.name} returned None in place of an array")
        if self.request.device is not Device.CPU:
            return output
        if self.kernel.mode is FCOMPUTE:
            return cast(as_tensor(output), wanted)
        if stype(output) is not wanted:
            raise DispatchError(
                f"kernel {self.kernel.name} returned a {stype(output)} array, "
                f"but the storage rule promised {wanted}"
            )
        is_canonical = wanted is not DENSE and backends.find(self.kernel.backend).canonical
        return output if is_canonical else as_tensor(output)

    def _bare_kernel(self) -> Callable[..., Any] | None:
        """None unless the call takes dense inputs and only makes one dense result.

        A kernel that checks indices may take and make CSR arrays too.
        """
        decision, request, op = self.decision, self.request, self.request.op
        one_dense = decision.out_stypes == (DENSE,) and not op.returns_tuple
        is_plain = self.kernel.checks_indices or (request.all_dense and one_dense)
        if decision.mode is FALLBACK or request.mutated or not is_plain:
            return None
        if self.prepared is None:
            kernel = self.kernel.function
            if request.attrs:
                return partial(kernel, **request.attrs)
            call = kernel is op.body and op.as_primitive and op.as_primitive(*request.specs)
            if call and type(call.attrs.get("function")) is np.ufunc and not call.attrs["numbers"]:
                # The body's own frame would be a twentieth of a small call.
                return call.attrs["function"]  # type: ignore[no-any-return]
            return kernel
        if self._allocators is None:
            return partial(self.prepared.run, out=None)
        allocate, run, checked = self._allocators[0], self.prepared.run, self._checked_inputs

        def direct(*inputs: Tensor) -> Array:
            for position, name in checked:
                _require_moderate(inputs[position], name)
            out = allocate()
            run(*inputs, out)
            return out

        return direct


def _require_moderate(array: Array, name: str) -> None:
    if not is_moderate(array):
        raise Unsupported(f"{name!r} holds NaN, infinite or huge values")
