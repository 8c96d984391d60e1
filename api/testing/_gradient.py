"""An operator's gradient against finite differences of its body, in float64."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from opswitch.dispatch.call import call
from opswitch.graph.compile.compiled import compile
from opswitch.graph.gradients.transforms import vjp
from opswitch.storage import DENSE, Array, Tensor
from opswitch.storage.casts import map_buffers, to_dense
from opswitch.storage.tensors import buffers, stype
from opswitch.testing._case import Case, copied
from opswitch.testing._compare import difference, largest
from opswitch.testing._compiled import shapes_are_known

__tracebackhide__ = True

_CULPRIT, _TRACED = "the gradient", "the gradient, inside opswitch.compile,"
_ELEMENTS_PER_INPUT = 64
_JITTER = 1e-3

# By the size of the narrowest float: a step, a longer one to confirm it, and the tolerance.
_PRECISIONS = {8: (1e-6, 1e-4, 1e-4), 4: (2e-3, 1e-2, 2e-2)}


def check_gradient(case: Case, rng: np.random.Generator) -> None:
    case = _widest(case)
    mismatch = _Comparison(case, rng).mismatch()
    # At a tie or a kink any subgradient is right, and such a point is seldom met twice.
    if mismatch and _Comparison(_jittered(case, rng), rng).mismatch():
        case.fail(_CULPRIT, mismatch)
    if shapes_are_known(case) and (mismatch := _Comparison(case, rng).traced_mismatch()):
        case.fail(_TRACED, mismatch)


def _is_float(tensor: Tensor) -> bool:
    return tensor is not None and tensor.dtype.kind == "f"


def _widest(case: Case) -> Case:
    def widen(part: Array) -> Array:
        return part.astype(np.float64) if _is_float(part) else part

    wide = case.with_inputs([map_buffers(x, widen) if _is_float(x) else x for x in case.inputs])
    return wide if wide.is_accepted() else case


def _jittered(case: Case, rng: np.random.Generator) -> Case:
    inputs = case.fresh()
    for values in (buffers(each)[0] for each in inputs if _is_float(each)):
        values += _JITTER * rng.random(values.shape) * np.where(values == 0, 1, values)
    moved = case.with_inputs(inputs)
    return moved if moved.is_accepted() else case


class _Comparison:
    """Both sides differentiate one number: the outputs, weighted at random and summed."""

    def __init__(self, case: Case, rng: np.random.Generator) -> None:
        self.case, self.rng = case, rng
        outputs = case.expected.outputs
        self.weights = [
            np.asarray(rng.standard_normal(each.shape) * np.isfinite(each), each.dtype)
            if _is_float(each)
            else None
            for each in outputs
        ]
        self.positions = [
            position
            for position, each in enumerate(case.inputs)
            if _is_float(each) and position not in case.request.mutated
        ]
        sizes = [each.dtype.itemsize for each in (*case.inputs, *outputs) if _is_float(each)]
        self.precision = _PRECISIONS.get(min([8, *sizes]))

    def mismatch(self) -> str | None:
        if not self.positions or all(each is None for each in self.weights):
            return None
        gradients = self._gradients(self.positions)
        has_poles = not all(np.isfinite(each).all() for each in self.case.expected.outputs)
        for position, gradient in gradients.items():
            name = self.case.input_name(position)
            alone = self._gradients([position]).get(position, np.zeros_like(gradient))
            if problem := difference(self.case, alone, gradient):
                return f"of {name}, when no other is wanted, {problem}"
            for where, direction in self._directions(position):
                claimed = float(np.sum(gradient * direction, where=direction != 0))
                if has_poles and not np.isfinite(claimed):
                    continue
                slope = self._other_slope(position, direction, claimed, largest(gradient))
                if slope is not None:
                    return (
                        f"of {name} is wrong: {where} it gives {claimed:.6g}, "
                        f"and finite differences give {slope:.6g}"
                    )
        return None

    def traced_mismatch(self) -> str | None:
        """A rule that needs real arrays works until the day that someone compiles it."""
        case, positions = self.case, self.positions
        if not positions or all(each is None for each in self.weights):
            return None

        def gradients(inputs: list[Tensor], dy: list[Tensor]) -> Any:
            def forward(*followed: Tensor) -> Any:
                given = dict(enumerate(inputs)) | dict(zip(positions, followed, strict=True))
                return case.op.operator(*given.values(), **case.attrs)

            pullback = vjp(forward, *(inputs[at] for at in positions))[1]
            return pullback(tuple(dy) if case.op.returns_tuple else dy[0])

        expected = gradients(case.fresh(), [*map(copied, self.weights)])
        with case.accusing(_TRACED):
            found = compile(gradients, fullgraph=True)(case.fresh(), [*map(copied, self.weights)])
        for position, ours, wanted in zip(positions, found, expected, strict=True):
            if problem := difference(case, to_dense(ours), to_dense(wanted)):
                return f"of {case.input_name(position)} {problem}"
        return None

    def _gradients(self, positions: Sequence[int]) -> dict[int, Array]:
        """By `vjp`, but without the inputs for which the rule gives None, which claims nothing."""
        case, rule = self.case, self.case.op.gradient
        answers: list[Tensor] = []

        def noting(*arguments: Any, **keywords: Any) -> Any:
            assert rule is not None
            answer = rule(*arguments, **keywords)
            answers.extend(answer if isinstance(answer, tuple | list) else [answer])
            return answer

        def forward(*followed: Tensor) -> Any:
            inputs = case.fresh()
            for position, value in zip(positions, followed, strict=True):
                inputs[position] = value
            return call(
                attrs.evolve(case.op, gradient=rule and functools.wraps(rule)(noting)),
                inputs,
                case.attrs,
            )

        dy = [copied(each) for each in self.weights]
        with case.accusing(_CULPRIT):
            _, pullback = vjp(forward, *(copied(case.inputs[at]) for at in positions))
            found = pullback(tuple(dy) if case.op.returns_tuple else dy[0])
        return {
            position: to_dense(gradient)
            for position, gradient in zip(positions, found, strict=True)
            if not answers or answers[position] is not None
        }

    def _directions(self, position: int) -> Iterator[tuple[str, Array]]:
        """Some elements one by one, then all at once. A sparse input moves its stored ones."""
        given = self.case.inputs[position]
        values = to_dense(given)
        movable = np.isfinite(values) & ((values != 0) | (stype(given) is DENSE))
        for at in self.rng.permutation(np.argwhere(movable))[:_ELEMENTS_PER_INPUT].tolist():
            direction = np.zeros(values.shape)
            direction[tuple(at)] = 1
            yield f"at {at}", direction
        if values.size > _ELEMENTS_PER_INPUT:
            yield "along a random direction", self.rng.uniform(-1, 1, values.shape) * movable

    def _other_slope(
        self, position: int, direction: Array, claimed: float, scale: float
    ) -> float | None:
        """The slope, if the body is smooth here and it is not the one `claimed`."""
        if self.precision is None:
            return None
        short, long, tolerance = self.precision
        behind, ahead, noise = self._slopes(position, direction, short)
        slope = (behind + ahead) / 2
        slack = max(tolerance, self.case.tolerance or 0) * (abs(slope) + scale / 100) + noise
        if not np.isfinite(slope) or abs(slope - claimed) <= slack:
            return None
        # The estimates scatter at a kink, a jump or a pole, and under a body's own rounding.
        confirmed = sum(self._slopes(position, direction, long)[:2]) / 2
        scatter = abs(ahead - behind) + abs(confirmed - slope)
        error = abs(slope - claimed) if np.isfinite(claimed) else abs(slope) + slack
        return slope if 10 * scatter < error else None

    def _slopes(self, position: int, direction: Array, step: float) -> tuple[float, float, float]:
        """The slopes behind and ahead of the point, and how far rounding may move them."""
        inputs, here = list(self.case.inputs), self.case.expected.outputs
        values = to_dense(inputs[position])
        step *= float(np.abs(values[direction != 0]).max(initial=1))
        slopes, noise = [], 0.0
        for signed in (-step, step):
            inputs[position] = np.asarray(values + signed * direction, values.dtype)
            slope = 0.0
            try:
                there = self.case.reference(inputs).outputs
                for weight, new, old in zip(self.weights, there, here, strict=True):
                    if weight is not None:
                        moved = (weight != 0) & (new != old)
                        slope += float(np.sum(weight * (new - old), where=moved)) / signed
                        rounding = np.abs(weight * old) * np.finfo(old.dtype).eps
                        noise += 8 * float(rounding.max(initial=0, where=weight != 0)) / step
            except (ValueError, IndexError):
                slope = np.nan  # The step left the body's domain, or changed an output's shape.
            slopes.append(slope)
        return slopes[0], slopes[1], noise
