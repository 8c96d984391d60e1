"""The linear models, support vector machines and forests of `ai.onnx.ml`.

`onnx.reference` rounds their coefficients to the input's dtype, and drops some of their attributes.
Where the standard is silent, they follow ONNX Runtime, for which exporters write them.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from opswitch.formats.onnx.nodes.forests import Forest, in_older_form
from opswitch.formats.onnx.nodes.table import gathered, in_dtype, replaces
from opswitch.formats.onnx.nodes.values import Withheld, is_static
from opswitch.operators.arrays.reductions import argmax
from opswitch.operators.arrays.unary import erfinv
from opswitch.operators.nn.activation import activation
from opswitch.operators.nn.softmax import softmax
from opswitch.operators.primitives.calls import NumPyCall, Operand, numpy_call
from opswitch.storage import Array, Spec, Tensor
from opswitch.storage.spec import require_memory

_TRANSFORMS: dict[str, Any] = {
    "NONE": lambda x: x,
    "LOGISTIC": lambda x: activation(x, act_type="sigmoid"),
    "SOFTMAX": softmax,
    "SOFTMAX_ZERO": lambda x: softmax(np.where(np.abs(x) > 1e-7, x, -np.inf)),
    "PROBIT": lambda x: 2**0.5 * erfinv(2 * x - 1),
}


def _rows(x: Tensor) -> Tensor:
    if x.ndim not in (1, 2):
        raise ValueError(f"its input must be one row of features or several, got shape {x.shape}")
    return np.atleast_2d(x if x.dtype == np.float64 else in_dtype(x, np.float32))


def _transformed(scores: Tensor, post_transform: str, dtype: Any = np.float32) -> Tensor:
    return in_dtype(_TRANSFORMS[post_transform](scores), dtype)


def _regressed(scores: Tensor, post_transform: str, dtype: Any = np.float32) -> Tensor:
    """A single target takes no transform but PROBIT."""
    is_plain = scores.shape[1] == 1 and post_transform in _TRANSFORMS.keys() - {"PROBIT"}
    return _transformed(scores, "NONE" if is_plain else post_transform, dtype)


def _labelled(labels: Array, winners: Tensor) -> Any:
    if labels.dtype.kind != "U":
        return gathered(labels, winners)
    withheld = Withheld(tuple(labels.tolist()), winners)
    return withheld.labels() if is_static(winners) else withheld


def _linear(x: Tensor, coefficients: Any, intercepts: Any) -> Tensor:
    weights = np.array(coefficients, x.dtype).reshape(-1, x.shape[1]).T
    return x @ weights + np.array(intercepts or 0, x.dtype)


@replaces("LinearRegressor")
def _linear_regressor(
    x: Tensor, *, coefficients: Any, intercepts: Any = (), targets: int = 1,
    post_transform: str = "NONE",
) -> Tensor:  # fmt: skip
    scores = _linear(_rows(x), coefficients, intercepts)
    if scores.shape[1] != targets:
        raise ValueError(f"{len(coefficients)} coefficients do not fit {targets} targets")
    return _regressed(scores, post_transform)


@replaces("LinearClassifier")
def _linear_classifier(
    x: Tensor, *, coefficients: Any, intercepts: Any = (), classlabels_ints: Any = (),
    classlabels_strings: Any = (), multi_class: int = 0, post_transform: str = "NONE",
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`multi_class` tells how it was trained. `post_transform` says all that follows from that."""
    scores, labels = _linear(_rows(x), coefficients, intercepts), classlabels_ints
    labels = np.array(labels or classlabels_strings or range(max(scores.shape[1], 2)))
    if scores.shape[1] > 1:
        return _labelled(labels, argmax(scores, axis=1)), _transformed(scores, post_transform)
    winners = (scores[:, 0] > 0).astype(np.int64)
    if len(labels) != 2:
        return winners, _regressed(scores, post_transform)
    return _labelled(labels, winners), _both_classes(scores, post_transform, is_chance=True)


def _both_classes(scores: Tensor, post_transform: str, is_chance: bool) -> Tensor:
    """From the score of the second class alone."""
    is_chance &= post_transform in ("NONE", "PROBIT")
    return _transformed(np.hstack([1 - scores if is_chance else -scores, scores]), post_transform)


def _kernel(
    x: Tensor, count: int, support_vectors: Any = (), kernel_type: str = "LINEAR",
    kernel_params: Any = (0, 0, 0),
) -> Tensor:  # fmt: skip
    """Of each row with each of `count` support vectors. A machine without any is a linear model."""
    if not count:
        return x
    vectors = np.array(support_vectors, x.dtype).reshape(count, x.shape[1])
    gamma, offset, degree = kernel_params
    kernels: dict[str, Callable[[], Tensor]] = {
        "LINEAR": lambda: x @ vectors.T,
        "POLY": lambda: (gamma * (x @ vectors.T) + offset) ** degree,
        "SIGMOID": lambda: np.tanh(gamma * (x @ vectors.T) + offset),
        "RBF": lambda: np.exp(-gamma * np.square(x[:, None] - vectors).sum(2)),
    }
    return kernels[kernel_type]()


@replaces("SVMRegressor")
def _svm_regressor(
    x: Tensor, *, coefficients: Any, rho: Any, n_supports: int = 0, one_class: int = 0,
    post_transform: str = "NONE", **kernel: Any,
) -> Tensor:  # fmt: skip
    scores = _linear(_kernel(_rows(x), n_supports, **kernel), coefficients, rho[:1])
    if one_class:
        scores = np.where(scores > 0, np.float32(1), np.float32(-1))
    return _regressed(scores, post_transform)


@replaces("SVMClassifier")
def _svm_classifier(
    x: Tensor, *, coefficients: Any, rho: Any, classlabels_ints: Any = (),
    classlabels_strings: Any = (), vectors_per_class: Any = (), prob_a: Any = (), prob_b: Any = (),
    post_transform: str = "NONE", **kernel: Any,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Each pair of classes has a score, which is a vote for the first if it is positive."""
    labels = np.array(classlabels_ints or classlabels_strings)
    x = _kernel(_rows(x), sum(vectors_per_class), **kernel)
    if not sum(vectors_per_class):
        scores = _linear(x, coefficients, rho)
        return _labelled(labels, argmax(scores, axis=1)), _transformed(scores, post_transform)
    require_memory(Spec((len(labels) ** 2, x.shape[1]), np.float64))
    classes = np.arange(len(labels))
    first, second = (each[:, None] for each in np.triu_indices(len(labels), 1))
    owners, table = (
        np.repeat(classes, vectors_per_class),
        np.reshape(coefficients, (-1, x.shape[1])),
    )
    weights = (owners == first) * table[second[:, 0] - 1] + (owners == second) * table[first[:, 0]]
    scores = _linear(x, weights, rho)
    votes = np.where(scores[..., None] > 0, first == classes, second == classes).sum(1)
    winners = _labelled(labels, argmax(votes, axis=1))
    if prob_a:
        odds = -(scores * np.array(prob_a, x.dtype) + np.array(prob_b, x.dtype))
        pairwise = np.clip(activation(odds, act_type="sigmoid"), 1e-7, 1 - 1e-7)
        call = NumPyCall(_coupled, (Operand(0), len(labels)), {})
        result = Spec((x.shape[0], len(labels)), x.dtype)
        (scores,) = numpy_call(pairwise, calls=[call], results=[result])
    elif len(labels) == 2:
        return winners, _both_classes(scores, post_transform, is_chance=False)
    return winners, _transformed(scores, post_transform)


def _coupled(pairwise: Array, count: int) -> Array:
    """The chances of `count` classes from those of their pairs (Wu, Lin and Weng, 2004, method 2).

    It stops where LIBSVM does, which is early enough to show in the third digit.
    """
    beats, (first, second) = np.zeros((len(pairwise), count, count)), np.triu_indices(count, 1)
    beats[:, first, second], beats[:, second, first] = pairwise, 1 - pairwise
    form = np.eye(count) * np.square(beats).sum(1)[:, None] - beats * beats.mT
    chances = np.full((len(pairwise), count), 1 / count)

    def residuals() -> Array:
        slopes = np.vecdot(form, chances[:, None])
        found: Array = slopes - np.vecdot(slopes, chances)[:, None]
        return found

    for _ in range(100):
        if not (is_open := np.abs(residuals()).max(1) >= 0.005 / count).any():
            break
        for at in range(count):
            chances[:, at] -= is_open * residuals()[:, at] / form[:, at, at]
            chances /= chances.sum(1, keepdims=True)
    return chances.astype(pairwise.dtype)


@replaces("TreeEnsembleRegressor")
def _forest_regressor(
    x: Tensor, *, n_targets: int, aggregate_function: str = "SUM", post_transform: str = "NONE",
    **given: Any,
) -> Tensor:  # fmt: skip
    scores = Forest(given, "target", n_targets, aggregate_function).scores(_rows(x))
    return _regressed(scores, post_transform)


@replaces("TreeEnsemble")
def _forest(
    x: Tensor, *, n_targets: int = 0, aggregate_function: int = 1, post_transform: int = 0,
    **given: Any,
) -> Tensor:  # fmt: skip
    aggregate = ("AVERAGE", "SUM", "MIN", "MAX")[aggregate_function]
    transform = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")[post_transform]
    width = n_targets or max(given["leaf_targetids"]) + 1
    scores = Forest(in_older_form(given), "target", width, aggregate).scores(_rows(x))
    return _regressed(scores, transform, x.dtype)


@replaces("TreeEnsembleClassifier")
def _forest_classifier(
    x: Tensor, *, classlabels_int64s: Any = (), classlabels_strings: Any = (),
    post_transform: str = "NONE", **given: Any,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    labels = np.array(classlabels_int64s or classlabels_strings)
    forest = Forest(given, "class", len(labels))
    scores = forest.scores(_rows(x))
    if len(labels) > 2 or len(forest.scored) > 1:
        return _labelled(labels, argmax(scores, axis=1)), _transformed(scores, post_transform)
    score, is_chance = scores[:, forest.scored], bool(forest.weights.min() >= 0)
    winners = (score[:, 0] > (0.5 if is_chance else 0)).astype(np.int64)
    if len(labels) == 1:
        return winners, _regressed(scores, post_transform)
    if forest.scored[0] or forest.base.size > 1:
        return _labelled(labels, winners), _transformed(scores, post_transform)
    # With two classes, exporters store the second class's score under the first class.
    return _labelled(labels, winners), _both_classes(score, post_transform, is_chance)
