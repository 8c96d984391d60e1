"""A convolution or inner product with its sum and activation as post-ops of one primitive."""

from collections.abc import Callable
from functools import partial
from typing import Any

import attrs
import numpy as np

from opswitch.kernels.onednn.convolution import cannot_overflow, prepare_convolution
from opswitch.kernels.onednn.costs import convolution_cost, matrix_cost
from opswitch.kernels.onednn.inner_product import prepare_inner_product
from opswitch.kernels.onednn.kernel import adapted, onednn_kernel
from opswitch.kernels.onednn.post_ops import PostOps, post_ops_of
from opswitch.operators.fused.linear import fused_convolution, fused_fully_connected
from opswitch.operators.nn.convolution import convolution_window
from opswitch.registry.records import Prepared
from opswitch.runtime.errors import Unsupported
from opswitch.storage import Array, Spec

ADDEND = 3


def adding_in_place(prepared: Prepared, addend: int = ADDEND) -> Prepared:
    """The sum post-op adds to what `out` holds, so the addend goes there unless it is `out`."""
    inner_run, inner_bind = prepared.run, prepared.bind

    def run(*arrays: Array) -> None:
        if arrays[-1] is not arrays[addend]:
            np.copyto(arrays[-1], arrays[addend])
        inner_run(*arrays)

    def bind(*arrays: Array) -> Callable[[], object]:
        in_place = arrays[-1] is arrays[addend]
        return inner_bind(*arrays) if inner_bind and in_place else partial(run, *arrays)

    return attrs.evolve(prepared, run=run, bind=bind, overwrites=addend)


def _guarded(prepared: Prepared, steps: PostOps, input_count: int) -> Prepared:
    # From moderate inputs no NaN or infinity can reach an activation that would mishandle it.
    if steps.exact_specials:
        return prepared
    return adapted(prepared, partial(attrs.evolve, needs_moderate=tuple(range(input_count))))


@onednn_kernel(fused_convolution, tolerates=cannot_overflow, cost=convolution_cost)
def _convolution(*specs: Any, **given: Any) -> Prepared:
    data, weight, bias, addend, _ = specs
    window = convolution_window(data.shape, weight.shape, **given)
    steps = post_ops_of(
        fused_convolution, specs, (data.shape[0], weight.shape[0], *window.positions), given
    )
    prepared = prepare_convolution(
        data, weight, bias, window, given["num_group"], False, steps.chain, steps.operands
    )
    return _guarded(adapted(prepared, adding_in_place) if addend else prepared, steps, 5)


@onednn_kernel(fused_fully_connected, tolerates=cannot_overflow, cost=matrix_cost)
def _fully_connected(
    data: Spec, weight: Spec, bias: Spec | None, slopes: Spec | None, **given: Any
) -> Prepared:
    if slopes and not given["flatten"] and data.ndim != 2:
        raise Unsupported("PReLU's channels are not the hidden units")
    steps = post_ops_of(
        fused_fully_connected, (data, weight, bias, slopes), (1, weight.shape[0]), given
    )
    prepared = prepare_inner_product(
        data, weight, bias, given["flatten"], steps.chain, steps.operands
    )
    return _guarded(prepared, steps, 4)
