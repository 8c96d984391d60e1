"""Matching a layer's epilogue to oneDNN's post-ops."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opswitch.dispatch.operator import Operator, definition_of
from opswitch.kernels.onednn.activations import activation_chain
from opswitch.kernels.onednn.declarations import Arg, C
from opswitch.kernels.onednn.memory import MemoryDesc, strided
from opswitch.kernels.onednn.operands import Operand, read
from opswitch.kernels.onednn.primitive import PostOp, post_op_role
from opswitch.operators.fused.epilogues import Activate, Store, epilogue_of
from opswitch.registry.records import Attrs
from opswitch.storage import Shape, Spec
from opswitch.storage.layout import channels_last

_PER_CHANNEL = 1 << 1
#: Adds to what the result's memory holds already.
SUM = PostOp("sum", (1.0, 0, C.data_type_undef))


class PostOps:
    """Post-ops on a channels-last `result`, with the arrays that they read."""

    def __init__(self, result: Shape) -> None:
        self.chain: list[PostOp] = []
        self.operands: dict[int, Operand] = {}
        #: Whether NaN and infinities come out as from the reference body.
        self.exact_specials = True
        self._per_channel = strided((1, result[1], *[1] * (len(result) - 2)))

    def add(self, source: int, spec: Spec) -> None:
        order = channels_last(spec.ndim)
        desc = strided(spec.shape, order, spec.dtype)
        self._append(PostOp("binary", (C.binary_add, desc)), read(source, spec, order), desc)

    def multiply(self, source: int, spec: Spec) -> None:
        desc = self._per_channel
        self._append(PostOp("binary", (C.binary_mul, desc)), read(source, spec), desc)

    def prelu(self, source: int, spec: Spec) -> None:
        step, self.exact_specials = PostOp("prelu", (_PER_CHANNEL,)), False
        self._append(step, read(source, spec), self._per_channel, Arg.WEIGHTS)

    def activate(self, kind: str, alpha: float, beta: float) -> None:
        chain = activation_chain(kind, alpha, beta)
        self.chain += chain.post_ops
        # Layers built on gemm apply post-ops with scalar code, whose sigmoid turns NaN into 0.
        self.exact_specials &= chain.exact_specials and kind != "sigmoid"

    def _append(
        self, step: PostOp, operand: Operand, desc: MemoryDesc, role: Arg = Arg.SRC_1
    ) -> None:
        self.operands[post_op_role(len(self.chain), role)] = operand._replace(desc=desc)
        self.chain.append(step)


def post_ops_of(
    layer: Operator[..., Any], specs: Sequence[Any], result: Shape, attributes: Attrs
) -> PostOps:
    """The primitive applies the scale and the bias itself, and stores the result in its dtype."""
    names, steps = definition_of(layer).schema.inputs, PostOps(result)
    inputs = dict(zip(names, specs, strict=False)) | {"scale": None, "bias": None}
    stored_as = attributes.get("dtype", "float32")
    for function, name in epilogue_of(inputs, attributes).steps():
        operand: Any = name and (names.index(name), inputs[name])
        match function:
            case np.add if operand[1].dtype == stored_as:
                steps.chain.append(SUM)
            case np.add:
                steps.add(*operand)
            case Activate("prelu"):
                steps.prelu(*operand)
            case Activate("relu") if stored_as == "uint8" and not inputs["factor"]:
                pass  # Saturating to uint8 is a ReLU already.
            case Activate(kind, alpha, beta):
                steps.activate(kind, alpha, beta)
            case Store() if operand:
                steps.multiply(*operand)
    return steps
