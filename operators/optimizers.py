"""Updates of weights in place.

Each is an element-wise *rule*, from a weight, its gradient and its states to the new weight and
states. The body, the lazy update of some rows and the generated kernels all apply that one rule.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Annotated, Any

import numpy as np

from opswitch.dispatch.operator import Operator, P, operator
from opswitch.operators.define import checks
from opswitch.operators.define.checks import Finite, Fraction, NotNegative
from opswitch.registry.hints import Must, Runtime
from opswitch.registry.modes import FCOMPUTE_EX, DispatchMode, StorageQuery
from opswitch.registry.records import BUILT_IN_PRIORITY, Function
from opswitch.registry.rules import dense_rule
from opswitch.registry.samples import Sample, Uniform
from opswitch.registry.schema import Schema
from opswitch.runtime.errors import InvalidValue
from opswitch.storage import CSR, DENSE, ROW_SPARSE, Array, Spec, Tensor
from opswitch.storage.row_sparse import RowSparse, find_rows, take_rows

Rule = Callable[P, tuple[Tensor, ...]]

#: The rule of each update.
RULES: dict[Operator[..., None], Function] = {}

# An update of every row goes in blocks of this many elements, so that its temporaries stay small.
_BLOCK = 1 << 16


def _update(*samples: Sample) -> Callable[[Rule[P]], Operator[P, None]]:
    def register(rule: Rule[P]) -> Operator[P, None]:
        weight, _, *states = Schema(rule).inputs
        names, applied = (weight, *states), _in_float32_or_more(rule)

        @wraps(rule)
        def body(*inputs: P.args, **attrs: P.kwargs) -> None:
            weight, _, *states = inputs
            require_apart(names, [weight, *states])
            _assign([weight, *states], ..., applied(*inputs, **attrs))

        op = operator(body, mutates=names, num_outputs=0, derive=True)
        RULES[op] = rule
        op.infer_shape(partial(_shape, names))
        op.infer_storage(_storage)
        # Not in kernels/, because it is no mere speed-up: a densified gradient moves every row.
        op.fcompute_ex(
            partial(_update_rows, applied, names),
            name=f"sparse_{op.name}",
            backend="sparse",
            stypes=[(DENSE, ROW_SPARSE), ROW_SPARSE, (DENSE, ROW_SPARSE)][: len(names) + 1],
            priority=BUILT_IN_PRIORITY,
        )
        op.add_samples(*samples)
        return op

    return register


def _in_float32_or_more(rule: Function) -> Function:
    """In float16, epsilon and most squares of gradients would be 0."""
    return checks.quiet(lambda *inputs, **attrs: rule(*map(checks.widened, inputs), **attrs))


def require_apart(names: Sequence[str], targets: Sequence[Tensor]) -> None:
    arrays = [(name, x) for name, x in zip(names, targets, strict=True) if type(x) is np.ndarray]
    for (name, array), (other_name, other) in itertools.combinations(arrays, 2):
        if np.shares_memory(array, other):
            raise InvalidValue(
                f"{name!r} and {other_name!r} are both changed in place, and they share memory; "
                "give each an array of its own"
            )


def _assign(targets: Sequence[Tensor], index: Any, values: Sequence[Tensor]) -> None:
    for target, value in zip(targets, values, strict=True):
        target[index] = value


def _update_rows(
    rule: Function,
    names: Sequence[str],
    weight: Tensor,
    grad: RowSparse,
    *states: Tensor,
    **attrs: Any,
) -> None:
    """All that can be refused comes before the first write."""
    found = list(map(partial(_stored_rows, grad.indices), names, (weight, *states)))
    targets = [array for array, _ in found]
    require_apart(names, targets)
    first, *others = [take_rows(array, rows) for array, rows in found]
    new = rule(first, grad.values, *others, **attrs)
    if not attrs.get("lazy_update", True) and (states or attrs["wd"]):
        _require_same_rows(names, [weight, *states])
        _without_gradient(partial(rule, **attrs), targets)
    for (array, rows), values in zip(found, new, strict=True):
        array[rows] = values


def _stored_rows(rows: Array, name: str, array: Tensor) -> tuple[Array, Array]:
    """The array's values, and where among them these rows are."""
    if not isinstance(array, RowSparse):
        return array, rows
    places, stored = find_rows(array, rows)
    if not stored.all():
        raise InvalidValue(
            f"a row_sparse {name!r} is changed in place, so it must store every row of 'grad', "
            f"and it lacks row {rows[~stored][0]}; store that row, or use a dense one"
        )
    return array.values, places


def _require_same_rows(names: Sequence[str], arrays: Sequence[Tensor]) -> None:
    weight, *states = arrays
    for name, state in zip(names[1:], states, strict=True):
        if isinstance(state, RowSparse):
            is_same = np.array_equal(state.indices, weight.indices)
        else:
            is_same = not isinstance(weight, RowSparse) or len(weight.indices) == len(state)
        if not is_same:
            raise InvalidValue(
                f"with lazy_update=False, {name!r} must store the same rows as {names[0]!r}"
            )


def _without_gradient(rule: Function, targets: Sequence[Array]) -> None:
    weight = targets[0]
    step = max(_BLOCK // max(weight[:1].size, 1), 1)
    for start in range(0, len(weight), step):
        first, *others = block = [each[start : start + step] for each in targets]
        _assign(block, ..., rule(first, np.zeros((), weight.dtype), *others))


def _storage(query: StorageQuery) -> DispatchMode:
    weight, grad, *states = query.stypes
    states_fit = set(states) <= {weight} or set(states) == {DENSE}
    is_by_rows = grad is ROW_SPARSE and weight is not CSR and states_fit
    return FCOMPUTE_EX if is_by_rows else dense_rule(query)


def _shape(names: Sequence[str], weight: Spec, grad: Spec, *states: Spec, **_: Any) -> tuple[()]:
    for name, spec in zip(names, (weight, *states), strict=True):
        checks.floats(**{name: spec})
        checks.shape(name, spec, weight.shape, "like 'weight'")
    checks.numbers(grad=grad)
    checks.shape("grad", grad, weight.shape, "like 'weight'")
    return ()


def _scaled(grad: Tensor, factor: float) -> Tensor:
    return grad if factor == 1 and grad.dtype.kind == "f" else factor * grad


def _clipped(grad: Tensor, bound: float) -> Tensor:
    return np.clip(grad, -bound, bound) if bound >= 0 else grad


def _samples(*states: Uniform, **attrs: Any) -> list[Sample]:
    clipped = {"rescale_grad": 0.5, "clip_gradient": 0.4, **attrs}
    rows = Uniform((6, 3), stype="row_sparse")
    return [
        Sample((6, 3), (6, 3), *states, lr=0.1, **clipped),
        Sample((6, 3), rows, *states, lr=0.1),
    ]


_ANY, _SQUARES = Uniform((6, 3)), Uniform((6, 3), 0.1, 2)
_ALL_ROWS = (6, 3), Uniform((6, 3), stype="row_sparse")


@_update(*_samples(wd=0.2), Sample(*_ALL_ROWS, lr=0.1, wd=0.2, lazy_update=False))
def sgd_update(
    weight: Tensor,
    grad: Tensor,
    *,
    lr: Runtime[float],
    wd: float = 0.0,
    rescale_grad: float = 1.0,
    clip_gradient: float = -1.0,
    lazy_update: bool = True,
) -> tuple[Tensor]:
    """`weight -= lr * (rescale_grad * grad + wd * weight)`, in place.

    The rescaled gradient is first clipped to `clip_gradient`, unless that is negative. A row-sparse
    gradient touches only its rows; with `lazy_update=False` the others decay by `wd` too.
    """
    if clip_gradient >= 0:
        step = lr * _clipped(rescale_grad * grad, clip_gradient)
    else:
        step = (lr * rescale_grad) * grad
    return ((weight * (1 - lr * wd) if wd else weight) - step,)


@_update(
    *_samples(_ANY, momentum=0.9, wd=0.2),
    Sample(*_ALL_ROWS, _ANY, lr=0.1, momentum=0.9, lazy_update=False),
)
def sgd_mom_update(
    weight: Tensor,
    grad: Tensor,
    mom: Tensor,
    *,
    lr: Runtime[Finite],
    momentum: Finite = 0.0,
    wd: Finite = 0.0,
    rescale_grad: Finite = 1.0,
    clip_gradient: float = -1.0,
    lazy_update: bool = True,
) -> tuple[Tensor, Tensor]:
    """`mom = momentum * mom - lr * (grad + wd * weight)`, and then `weight += mom`, in place.

    The gradient is rescaled and clipped as in `sgd_update`. A row-sparse one touches only its
    rows, unless `lazy_update=False`.
    """
    grad = _clipped(_scaled(grad, rescale_grad), clip_gradient)
    mom = momentum * mom - lr * (grad + wd * weight if wd else grad)
    return weight + mom, mom


@_update(
    *_samples(_ANY, _SQUARES, wd=0.2), Sample(*_ALL_ROWS, _ANY, _SQUARES, lr=0.1, lazy_update=False)
)
def adam_update(
    weight: Tensor,
    grad: Tensor,
    mean: Tensor,
    var: Tensor,
    *,
    lr: Runtime[Finite],
    beta1: Fraction = 0.9,
    beta2: Fraction = 0.999,
    epsilon: NotNegative = 1e-8,
    wd: Finite = 0.0,
    rescale_grad: Finite = 1.0,
    clip_gradient: float = -1.0,
    lazy_update: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:
    """One step of Adam, in place: `weight -= lr * mean / (sqrt(var) + epsilon)`.

    `mean` and `var` first move toward the gradient and its square. That gradient is
    `rescale_grad * grad + wd * weight`, clipped. To correct the bias at step t, counted from 1,
    multiply `lr` by `sqrt(1 - beta2**t) / (1 - beta1**t)`. A row-sparse gradient touches only its
    rows, unless `lazy_update=False`.
    """
    grad = _scaled(grad, rescale_grad)
    grad = _clipped(grad + wd * weight if wd else grad, clip_gradient)
    mean = beta1 * mean + (1 - beta1) * grad
    var = beta2 * var + (1 - beta2) * grad * grad
    return weight - lr * mean / (np.sqrt(var) + epsilon), mean, var


@_update(*_samples(_SQUARES))
def adagrad_update(
    weight: Tensor,
    grad: Tensor,
    history: Tensor,
    *,
    lr: Runtime[Finite],
    epsilon: NotNegative = 1e-7,
    wd: Annotated[float, Must("0, as AdaGrad has no weight decay", lambda wd: wd == 0)] = 0.0,
    rescale_grad: Finite = 1.0,
    clip_gradient: float = -1.0,
) -> tuple[Tensor, Tensor]:
    """`history += grad**2`, and then `weight -= lr * grad / sqrt(history + epsilon)`, in place.

    The gradient is rescaled and clipped as in `sgd_update`. A row-sparse one touches only its rows.
    """
    grad = _clipped(_scaled(grad, rescale_grad), clip_gradient)
    history = history + grad * grad
    return weight - lr * grad / np.sqrt(history + epsilon), history


@_update(*_samples(_ANY, _SQUARES, lamda1=0.5, wd=0.2))
def ftrl_update(
    weight: Tensor,
    grad: Tensor,
    z: Tensor,
    n: Tensor,
    *,
    lr: Runtime[Annotated[Finite, Must("above 0", lambda lr: lr > 0)]],
    lamda1: NotNegative = 0.01,
    beta: Finite = 1.0,
    wd: Finite = 0.0,
    rescale_grad: Finite = 1.0,
    clip_gradient: float = -1.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """One step of FTRL-Proximal, in place. A weight becomes 0 where `abs(z) <= lamda1`.

    `n` sums the squares of the gradients, which are rescaled and clipped as in `sgd_update`. A
    row-sparse gradient touches only its rows.
    """
    grad = _clipped(_scaled(grad, rescale_grad), clip_gradient)
    root = np.sqrt(total := n + grad * grad)
    z = z + (grad - (root - np.sqrt(n)) * weight / lr)
    shrunk = (np.sign(z) * lamda1 - z) / ((beta + root) / lr + wd)
    return np.where(np.abs(z) <= lamda1, 0, shrunk), z, total
