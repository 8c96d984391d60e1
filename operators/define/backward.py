"""What backward operators share: checking `out_grad`, and computing only what is wanted."""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from opswitch.dispatch.operator import Operator, P, operator
from opswitch.operators.define import checks
from opswitch.operators.define.signatures import attributes_of
from opswitch.registry.facts import Reads, reading
from opswitch.registry.records import BUILT_IN_PRIORITY, Attrs, Function, Prepared
from opswitch.runtime.errors import InvalidOption
from opswitch.storage import Array, Spec, Tensor

# For each output, a function that computes it.
Parts: TypeAlias = Sequence[Callable[[], Array]]
Count: TypeAlias = int | Callable[[Attrs, int], int]


def check_out_grad(out_grad: Spec, result: Spec) -> None:
    checks.numbers(out_grad=out_grad)
    checks.shape("out_grad", out_grad, result.shape, "like the forward result")


def gradient_spec(spec: Spec) -> Spec:
    return Spec(spec.shape, checks.floating(spec.dtype))


def as_gradient(values: Array, of: Array) -> Array:
    return values.astype(checks.floating(of.dtype), copy=False)


class BackwardOperator(Operator[P, Any]):
    """For type checkers: it takes `out_grad`, and then the forward operator's arguments."""

    if TYPE_CHECKING:

        def __call__(self, out_grad: Tensor, *args: P.args, **kwargs: P.kwargs) -> Any: ...  # type: ignore[override]


def operator_for(
    forward: Operator[P, Any], num_outputs: Count = 0, derive: bool = False
) -> Callable[[Function], BackwardOperator[P]]:
    """Register `_backward_<name>`, whose `**attrs` are the attributes of `forward`.

    With `num_outputs`, the function returns `Parts`.
    """

    def register(function: Function) -> Any:
        name, function = f"_backward_{forward.name}", attributes_of(forward)(function)
        if num_outputs:
            return in_parts(name, num_outputs, derive)(function)
        return operator(checks.quiet(function), name=name, derive=derive)

    return register


def in_parts(
    name: str, num_outputs: Count, derive: bool = False
) -> Callable[[Callable[P, Parts]], Operator[P, Any]]:
    """Register a function that returns `Parts`, so that an output can be left uncomputed."""

    def register(parts_of: Callable[P, Parts]) -> Operator[P, Any]:
        @wraps(parts_of)
        def body(*inputs: P.args, **attrs: P.kwargs) -> tuple[Array, ...]:
            return tuple(part() for part in parts_of(*inputs, **attrs))

        op = operator(checks.quiet(body), name=name, num_outputs=num_outputs, derive=derive)
        kernel, priority = partial(_wanted_parts, parts_of), 2 * BUILT_IN_PRIORITY
        op.fcompute(kernel, name="wanted_parts", backend="numpy", prepared=True, priority=priority)
        return op

    return register


def _wanted_parts(parts_of: Callable[..., Parts], *_: Spec | None, **attrs: Any) -> Prepared:
    @checks.quiet
    def run(*arrays: Any) -> None:
        for target, part in zip(arrays[-1], parts_of(*arrays[:-1], **attrs), strict=True):
            if target is not None:
                target[...] = part()

    return Prepared(run, skips_null=True)


def only_wanted(
    op: Operator[..., Any], wanted: Sequence[bool], *inputs: Tensor, **attrs: Any
) -> tuple[Tensor, ...]:
    """Call a backward operator that has one output for each entry of `wanted`."""
    return tuple(op(*inputs, **attrs, req=tuple("write" if w else "null" for w in wanted)))


def layer_output_count(attrs: Attrs, input_count: int) -> int:
    """For the inputs (out_grad, data, weight[, bias]). `no_bias=False` stands in for the bias."""
    return 3 if attrs["no_bias"] is False or (attrs["no_bias"] is None and input_count > 3) else 2


def layer_shape_rule(forward: Callable[..., Spec], bias_axis: int) -> Callable[..., list[Spec]]:
    def rule(out_grad: Spec, data: Spec, weight: Spec, bias: Spec | None, **attrs: Any) -> Any:
        no_bias = attrs.pop("no_bias")
        if no_bias and bias:
            raise InvalidOption("attribute 'no_bias' must not be True when 'bias' is given")
        check_out_grad(out_grad, forward(data, weight, bias, no_bias=None, **attrs))
        if no_bias is False:
            bias = bias or Spec((out_grad.shape[bias_axis],), data.dtype)
        return [gradient_spec(spec) for spec in (data, weight, bias) if spec]

    return rule


def layer_gradient(backward: Operator[..., Any]) -> Callable[..., tuple[Tensor, ...]]:
    @reading(Reads(result=False))
    def gradient(
        dy: Tensor,
        y: Tensor,
        data: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        *,
        wanted: Sequence[bool] = (True, True, True),
        **attrs: Any,
    ) -> tuple[Tensor, ...]:
        if bias is None:
            return *only_wanted(backward, wanted[:2], dy, data, weight, **attrs), None
        return only_wanted(backward, wanted, dy, data, weight, bias, **attrs)

    return gradient


def channel_sums(array: Array, axis: int) -> Array:
    """The sum over all other axes, in float64: a float32 sum drifts along the outer ones."""
    others = tuple(each for each in range(array.ndim) if each != axis % array.ndim)
    total: Array = array.sum(others, np.result_type(array, np.float64))
    return total
