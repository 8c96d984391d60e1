"""Concat."""

from itertools import accumulate

from opswitch.kernels.onednn.costs import pass_cost
from opswitch.kernels.onednn.declarations import Arg
from opswitch.kernels.onednn.gradients import Output, separately
from opswitch.kernels.onednn.kernel import launch, onednn_kernel, require_size
from opswitch.kernels.onednn.library import create
from opswitch.kernels.onednn.memory import MemoryDesc, dims, strided
from opswitch.kernels.onednn.operands import read, written
from opswitch.kernels.onednn.primitive import Descriptor
from opswitch.operators.arrays.concat import backward_concat, concat
from opswitch.registry.records import Prepared
from opswitch.runtime.errors import Unsupported
from opswitch.storage import Spec
from opswitch.storage.layout import row_major

# The roles of further inputs would run into those of other arguments.
_MAX_INPUTS = 1023


@onednn_kernel(concat, cost=pass_cost)
def _concat(*data: Spec, dim: int, num_args: int | None) -> Prepared:
    if data[0].ndim > 6 or len(data) > _MAX_INPUTS:
        raise Unsupported(f"takes up to {_MAX_INPUTS} inputs of up to 6 dimensions")
    axis, order = dim % data[0].ndim, max(data, key=lambda spec: spec.size).order
    shape = list(data[0].shape)
    shape[axis] = sum(spec.shape[axis] for spec in data)
    require_size(tuple(shape))
    sources = [strided(spec.shape, order) for spec in data]
    descriptor = Descriptor("concat", strided(tuple(shape), order), len(data), axis, sources)
    operands = {Arg.MULTIPLE_SRC + at: read(at, spec, order) for at, spec in enumerate(data)}
    return launch(descriptor, {**operands, Arg.DST: written(order)}, order)


def _has_gaps(out_grad: Spec, *data: Spec, **_: object) -> str | None:
    whole = out_grad.is_contiguous(out_grad.order)
    return None if whole else "it would first copy 'out_grad', which does not fill one block"


@onednn_kernel(backward_concat, slower=_has_gaps)
def _backward_concat(out_grad: Spec, *data: Spec, dim: int, num_args: int | None) -> Prepared:
    if out_grad.ndim > 6:
        raise Unsupported("takes up to 6 dimensions")
    axis, order = dim % out_grad.ndim, out_grad.order
    whole = strided(out_grad.shape, order)

    def piece(spec: Spec, start: int) -> Output:
        corner = [start if each == axis else 0 for each in row_major(spec.ndim)]
        place = whole.handle, dims(spec.shape), dims(corner)
        source = MemoryDesc(create("memory_desc", "memory_desc_create_submemory", *place))
        target = strided(spec.shape, order)
        descriptor = Descriptor("reorder", source, target)
        operands = {
            Arg.SRC: read(0, out_grad, order)._replace(desc=source),
            Arg.DST: written(order)._replace(desc=target),
        }
        return Output(
            lambda: launch(descriptor, operands, order).run, order, descriptor.implementation
        )

    starts = accumulate((spec.shape[axis] for spec in data), initial=0)
    return separately(list(map(piece, data, starts)))
