"""Choosing the kernel for a request."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from opswitch.dispatch.decision import Decision
from opswitch.dispatch.request import Request
from opswitch.registry import backends
from opswitch.registry.modes import FALLBACK, FCOMPUTE, FCOMPUTE_EX, DispatchMode
from opswitch.registry.records import Kernel, Prepared
from opswitch.runtime.errors import DeviceError, DispatchError, Unsupported
from opswitch.storage import DENSE, Device, Spec


class Choice(NamedTuple):
    decision: Decision
    kernel: Kernel
    prepared: Prepared | None


def choose(request: Request, refused: Mapping[str, str]) -> Choice:
    """The first kernel that takes the request, apart from those that have `refused` it."""
    return _Search(request, refused).run()


class _Search:
    def __init__(self, request: Request, refused: Mapping[str, str]) -> None:
        self.request = request
        self.refused = refused
        self.rejected: dict[str, str] = {}

    def run(self) -> Choice:
        request = self.request
        mode = request.storage[0]
        aware = [kernel for kernel in request.op.kernels if kernel.mode is FCOMPUTE_EX]
        dense = [kernel for kernel in request.op.kernels if kernel.mode is FCOMPUTE]
        if mode is not FCOMPUTE_EX:
            for kernel in aware:
                reason = self._misfit(kernel) or (kernel.explain and kernel.explain(request.query))
                self.rejected[kernel.name] = reason or f"the storage rule chose {mode}"
            choice = self._first(dense, mode)
        elif request.all_dense:
            choice = self._first(aware + dense, mode)
        else:
            # A slow sparse kernel still beats densifying.
            choice = (
                self._first(aware, mode)
                or self._first(aware, mode, even_if_slower=True)
                or self._first(dense, FALLBACK)
            )
        if choice is None:
            reasons = "".join(f"\n  {name}: {why}" for name, why in self.rejected.items())
            if request.device is not Device.CPU:
                raise DeviceError(
                    f"no kernel takes these arrays on the {request.device.name}, and nothing is "
                    f"copied silently; move them to the CPU or register a kernel.{reasons}"
                )
            inputs = ", ".join(map(str, request.present))
            raise DispatchError(f"no kernel takes ({inputs}).{reasons}")
        return choice

    def _first(
        self, kernels: Sequence[Kernel], mode: DispatchMode, even_if_slower: bool = False
    ) -> Choice | None:
        prefer = self.request.flags.prefer
        for kernel in sorted(kernels, key=lambda each: each.backend != prefer):
            try:
                prepared = self._prepare(kernel, even_if_slower or kernel.backend == prefer)
            except Unsupported as why:
                self.rejected[kernel.name] = str(why)
                continue
            self.rejected.pop(kernel.name, None)
            for outranked in kernels[: kernels.index(kernel)]:
                if outranked.name not in self.rejected:
                    self.rejected[outranked.name] = f"prefer={prefer!r} puts that backend first"
            return Choice(self._decision(kernel, mode, prepared), kernel, prepared)
        return None

    def _misfit(self, kernel: Kernel) -> str | None:
        request = self.request
        if request.device not in kernel.device:
            return f"runs on {kernel.device.name}, and the inputs are on {request.device.name}"
        if kernel.mode is FCOMPUTE_EX and not kernel.takes(request.stypes):
            return f"does not take the storage types ({', '.join(request.stypes)})"
        if kernel.mode is FCOMPUTE:
            for position in request.mutated:
                if (spec := request.specs[position]) and spec.stype is not DENSE:
                    name = request.op.schema.input_name(position)
                    return f"{name!r} is changed in place, so it cannot be densified"
        return self.refused.get(kernel.name) or backends.why_not(kernel.backend, request.flags)

    def _prepare(self, kernel: Kernel, even_if_slower: bool) -> Prepared | None:
        specs, attributes = self.request.specs, self.request.attrs
        if kernel.mode is FCOMPUTE:
            specs = tuple(spec and _densified(spec) for spec in specs)
        reason = self._misfit(kernel)
        for objection in (kernel.unless, None if even_if_slower else kernel.slower):
            reason = reason or (objection(*specs, **attributes) if objection else None)
        if reason:
            raise Unsupported(reason)
        if not kernel.prepared:
            return None
        made = kernel.function(*specs, **attributes)
        if not isinstance(made, Prepared) and not callable(made):
            raise DispatchError(
                f"the prepared kernel {kernel.name} must return run(*inputs, out), got {made!r}"
            )
        prepared = made if isinstance(made, Prepared) else Prepared(made)
        if prepared.slower and not even_if_slower:
            raise Unsupported(prepared.slower)
        return prepared

    def _decision(self, kernel: Kernel, mode: DispatchMode, prepared: Prepared | None) -> Decision:
        request = self.request
        sparse = [spec for spec in request.present if spec.stype is not DENSE]
        backend, name = kernel.backend, kernel.name
        if prepared and prepared.on_numpy:
            self.rejected[name], backend, name = prepared.on_numpy, "numpy", f"{name}_in_part"
        return Decision(
            op=request.op.name,
            mode=mode,
            out_stypes=request.storage[1],
            backend=backend,
            kernel=name,
            implementation=prepared.implementation if prepared else None,
            inputs=request.present,
            device=request.device,
            densified_bytes=sum(spec.nbytes for spec in sparse) if mode is FALLBACK else 0,
            rejected=self.rejected,
            steps=prepared.steps if prepared else (),
        )


def _densified(spec: Spec) -> Spec:
    return spec if spec.stype is DENSE else Spec(spec.shape, spec.dtype)
