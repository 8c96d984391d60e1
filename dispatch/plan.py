"""`Plan`: a decision with its prepared kernel, ready to run on arrays."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any

import numpy as np

from opswitch.dispatch import fallback
from opswitch.dispatch.decision import Decision
from opswitch.dispatch.request import Request, as_outputs
from opswitch.dispatch.resolution import Choice, choose
from opswitch.registry.modes import FALLBACK, FCOMPUTE
from opswitch.storage import layout
from opswitch.storage.casts import cast
from opswitch.storage.errors import DispatchError, Unsupported
from opswitch.storage.kinds import DENSE, Device, StorageType
from opswitch.storage.layout import Array, Order
from opswitch.storage.locks import lazy
from opswitch.storage.magnitude import is_moderate
from opswitch.storage.memory import require_memory
from opswitch.storage.tensors import Tensor, as_tensor, stype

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
        self._successor: tuple[str, Plan] | None = None
        self._admitted = False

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
            return self._next(str(why)).execute(inputs, None, runtime)

    def package(self, outputs: Sequence[Tensor]) -> Any:
        if self.request.op.returns_tuple:
            return tuple(outputs)
        return outputs[0] if outputs else None

    def admit(self) -> None:
        """Refuse the call if it is past a limit, before anything is allocated."""
        request = self.request
        if self.decision.mode is FALLBACK:
            fallback.admit(self.decision, request.flags)
        if self._admitted or request.device is not Device.CPU:
            return
        for spec in self._declared or ():
            if spec.stype is DENSE or self.kernel.mode is FCOMPUTE:
                if request.stypes and DENSE not in request.stypes and not request.op.explicit_cast:
                    fallback.check_limit(spec.nbytes, "the dense result", request.flags)
                if not request.op.returns_view:
                    require_memory(spec)
        self._admitted = True

    def _next(self, reason: str) -> "Plan":
        successor = self._successor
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
            return self._finish(self.kernel.function(*inputs, **self.request.attrs, **runtime))
        if not trusted:
            self._check_values(inputs)
        if self._allocators is None:
            return self._finish(self.prepared.run(*inputs, None, **runtime))
        outputs = [
            self._output(position, targets[position] if targets else None)
            for position in range(len(self._allocators))
        ]
        self.prepared.run(*inputs, self.package(outputs), **runtime)
        return tuple(
            None if output is None else cast(output, wanted)
            for output, wanted in zip(outputs, self.decision.out_stypes, strict=True)
        )

    def _check_values(self, inputs: Sequence[Tensor]) -> None:
        for position in self.prepared.needs_moderate if self.prepared else ():
            if inputs[position] is not None and not is_moderate(inputs[position]):
                name = self.request.op.schema.input_name(position)
                raise Unsupported(f"{name!r} holds NaN, infinite or huge values")

    @lazy
    def _allocators(self) -> list[Callable[[], Array]] | None:
        """None where the engine cannot make the outputs, so that the kernel returns its own."""
        sparse = self.kernel.mode is not FCOMPUTE and set(self.decision.out_stypes) - {DENSE}
        if sparse or self.request.device is not Device.CPU:
            return None
        return [
            layout.allocator(spec.shape, spec.dtype, order)
            for spec, order in zip(self.request.outputs, self.orders, strict=True)
        ]

    def _output(self, position: int, target: Array | None) -> Array | None:
        assert self._allocators is not None and self.prepared is not None
        if target is UNWANTED:
            if self.prepared.skips_null:
                return None
        elif target is not None and target.dtype == self.request.outputs[position].dtype:
            flags = target.transpose(self.orders[position]).flags
            if flags.c_contiguous and flags.aligned:
                return target
        return self._allocators[position]()

    def _finish(self, result: Any) -> tuple[Tensor, ...]:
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
        # Built-in kernels give canonical results, and checking them again would cost a pass.
        return output if self.kernel.backend == "sparse" and wanted != DENSE else as_tensor(output)

    @lazy
    def direct(self) -> Callable[..., Any] | None:
        """A short way to `execute` a call on dense inputs that only makes one dense result."""
        decision, request = self.decision, self.request
        one_dense = decision.out_stypes == (DENSE,) and not request.op.returns_tuple
        if decision.mode is FALLBACK or request.mutated or not one_dense:
            return None
        self.admit()
        return self._short_prepared() if self.prepared else self._short_plain()

    def _short_plain(self) -> Callable[..., Any]:
        attributes, ndarray = self.request.attrs, np.ndarray
        kernel = partial(self.kernel.function, **attributes) if attributes else self.kernel.function

        def direct(*inputs: Tensor) -> Tensor:
            try:
                result = kernel(*inputs)
            except Unsupported as why:
                return self._next(str(why)).execute(inputs)[0][0]
            return result if type(result) is ndarray else self._finish(result)[0]

        return direct

    def _short_prepared(self) -> Callable[..., Any]:
        assert self._allocators is not None and self.prepared is not None
        allocate, run, guarded = (
            self._allocators[0],
            self.prepared.run,
            self.prepared.needs_moderate,
        )

        def direct(*inputs: Tensor) -> Tensor:
            try:
                if guarded:
                    self._check_values(inputs)
                out = allocate()
                run(*inputs, out)
            except Unsupported as why:
                return self._next(str(why)).execute(inputs)[0][0]
            return out

        return direct
