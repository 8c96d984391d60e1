"""`Decision`: what runs for a call, and why."""

from collections.abc import Mapping

import attrs

from opswitch.registry.modes import DispatchMode
from opswitch.registry.records import Code
from opswitch.runtime.memory import format_bytes
from opswitch.storage import Device, Spec, StorageType


@attrs.frozen
class Decision:
    """The mode and kernel of one call. `rejected` has a reason for each kernel passed over.

    For a generated kernel, `code.ir()` and `code.assembly()` give its text. A derived operator's
    has the decisions of its `steps`. If one computes on NumPy, the `backend` is "numpy".
    """

    op: str
    mode: DispatchMode
    out_stypes: tuple[StorageType, ...]
    backend: str
    kernel: str
    implementation: str | None
    inputs: tuple[Spec, ...]
    device: Device
    densified_bytes: int
    rejected: Mapping[str, str] = attrs.field(hash=False)
    code: Code | None = attrs.field(default=None, eq=False, repr=False)
    steps: tuple["Decision", ...] = attrs.field(default=(), eq=False, repr=False)

    def __str__(self) -> str:
        outputs = ", ".join(self.out_stypes) or "nothing"
        detail = f" ({self.implementation})" if self.implementation else ""
        lines = [
            f"{self.op}({', '.join(map(str, self.inputs))}) -> {outputs}",
            f"  mode:        {self.mode}",
            f"  backend:     {self.backend}",
            f"  kernel:      {self.kernel}{detail}",
        ]
        if self.densified_bytes:
            lines.append(f"  densifies:   {format_bytes(self.densified_bytes)}")
        lines += [f"  step:        {step.op}, on {step.backend}" for step in self.steps]
        lines += [f"  passed over: {name}: {reason}" for name, reason in self.rejected.items()]
        return "\n".join(lines)
