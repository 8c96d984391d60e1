"""Branches and loops. Each attribute that is a graph arrives as a `Subgraph`.

A trace takes in a branch whose condition is known, and unrolls a short loop of known length. Any
other becomes a region if it can. If not, it waits until the model runs, and then calls its
subgraphs as compiled functions.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opswitch.formats.onnx.nodes.regions import as_region, specs_given_by
from opswitch.formats.onnx.nodes.table import Known, Shaped, reads
from opswitch.formats.onnx.nodes.values import Blocked, as_operand, integer, known
from opswitch.graph.tracing.known import filled
from opswitch.operators.primitives.elementwise import numpy_number
from opswitch.storage import Spec, Tensor
from opswitch.storage.lengths import equal, example, is_free, larger

# The most nodes that unrolling one loop may trace.
_MOST_UNROLLED = 2000
_FIRST_TRIP, _USUAL_TRIPS = np.zeros((), np.int64), 100


class Subgraph(NamedTuple):
    """`run` takes its inputs and gives a tuple. `results` takes them too, and gives Specs."""

    run: Callable[..., tuple[Any, ...]]
    is_traced: bool
    size: int
    output_count: int
    results: Callable[..., Sequence[Spec | None]]

    def is_short(self, trips: int | None) -> bool:
        """Whether its trips can be taken one by one, as they always can while the model runs."""
        is_fixed = trips is not None and not is_free(trips)
        return not self.is_traced or (is_fixed and (trips or 0) * (self.size + 1) <= _MOST_UNROLLED)

    def require_short(self, trips: int | None) -> None:
        if not self.is_short(trips):
            raise Blocked

    def without_trips(self, inputs: Sequence[Any], skipped: int) -> list[Tensor]:
        """Each output but the first `skipped`, stacked no times."""
        specs = [each or Spec((), np.float32) for each in self.results(*inputs)[skipped:]]
        return [np.zeros((0, *each.shape), each.dtype) for each in specs]


def _stacked(rows: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """Each output, with the trips as a new first axis."""
    return [np.stack(as_operand(list(each))) for each in zip(*rows, strict=True)]


@reads("If", folds=False)
def _if(condition: Shaped, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Any, ...]:
    try:
        taken = then_branch if known(condition).item() else else_branch
    except Blocked:
        return as_region(
            lambda fork: (False, (then_branch if fork(condition) else else_branch).run())
        )
    return taken.run()


@reads("Loop", folds=False)
def _loop(trips: Shaped = None, condition: Shaped = None, *state: Any, body: Subgraph) -> Any:
    try:
        return _unrolled(None if trips is None else integer(trips), condition, state, body)
    except Blocked:
        if not body.is_traced or (trips is None and condition is None):
            raise
    is_counted = condition is None
    if body.output_count > 1 + len(state):
        # The scanned outputs need their length in advance, so the loop must not end early.
        if trips is None or not (is_counted or known(condition).item()):
            raise Blocked

        def step(trip: Tensor, *values: Tensor) -> Any:
            goes_on, *results = body.run(trip, np.array(True), *values)
            if not (is_counted or known(goes_on).item()):
                raise Blocked
            return results

        return scanned(step, larger(integer(trips), 0), state)
    most = None if trips is None else as_operand(trips).reshape(())

    def one_pass(fork: Any, trip: Tensor, goes_on: Tensor, *values: Tensor) -> Any:
        if (most is None or fork(trip < most)) and (is_counted or fork(goes_on)):
            return True, [trip + 1, *body.run(trip, goes_on, *values)]
        return False, values

    first = _FIRST_TRIP, np.array(True) if is_counted else condition, *state
    return as_region(one_pass, first, _USUAL_TRIPS)


def _unrolled(trips: int | None, condition: Any, state: Sequence[Any], body: Subgraph) -> Any:
    body.require_short(trips)
    is_counted, rows = condition is None and trips is not None, []
    condition = np.array(True) if condition is None else condition
    for trip in itertools.count() if trips is None else range(trips):
        if not (is_counted or known(condition).item()):
            break
        condition, *results = body.run(np.array(trip, np.int64), condition, *state)
        state = tuple(results[: len(state)])
        rows.append(results[len(state) :])
    if rows or body.output_count == 1 + len(state):
        return *state, *_stacked(rows)
    return *state, *body.without_trips([Spec((), np.int64), condition, *state], 1 + len(state))


def scanned(step: Callable[..., Any], trips: int, state: Sequence[Any]) -> tuple[Tensor, ...]:
    """As a region. `step` takes the trip and the state, and gives the next state and the rows."""
    if not all(hasattr(each, "dtype") for each in state):
        raise Blocked
    specs = specs_given_by(step, [Spec(x.shape, x.dtype) for x in (_FIRST_TRIP, *state)])
    outputs = [filled((trips, *x.shape), np.zeros((), x.dtype), "C") for x in specs[len(state) :]]
    most = numpy_number(value=trips, dtype=_FIRST_TRIP.dtype)

    def one_pass(fork: Any, trip: Tensor, *values: Tensor) -> Any:
        if not fork(trip < most):
            return False, values
        results = step(trip, *values)
        for output, row in zip(outputs, results[len(state) :], strict=True):
            output[trip] = as_operand(row)
        return True, [trip + 1, *results[: len(state)]]

    return *as_region(one_pass, [_FIRST_TRIP, *state], example(trips)), *outputs


@reads("Scan", since=9, folds=False)
def _scan(
    *inputs: Tensor, body: Subgraph, num_scan_inputs: int, scan_input_axes: Any = (),
    scan_input_directions: Any = (), scan_output_axes: Any = (), scan_output_directions: Any = (),
) -> tuple[Tensor, ...]:  # fmt: skip
    state, rows = inputs[: len(inputs) - num_scan_inputs], []
    sequences = [
        np.moveaxis(each, axis, 0)[:: -1 if backward else 1]
        for each, axis, backward in _with_zeros(
            inputs[len(state) :], scan_input_axes, scan_input_directions
        )
    ]
    trips, kept = sequences[0].shape[0], len(state)
    if not all(equal(each.shape[0], trips) for each in sequences):
        raise ValueError("its inputs must have one length along the axes that it scans")
    if body.is_short(trips):
        for trip in range(trips):
            results = body.run(*state, *(each[trip, ...] for each in sequences))
            state = results[:kept]
            rows.append(results[kept:])
        slices = [Spec(each.shape[1:], each.dtype) for each in sequences]
        outputs = _stacked(rows) if rows else body.without_trips([*state, *slices], kept)
    else:

        def step(trip: Tensor, *values: Tensor) -> Any:
            return body.run(*values, *(np.take(each, trip, 0) for each in sequences))

        results = scanned(step, trips, state)
        state, outputs = results[:kept], [*results[kept:]]
    return *state, *(
        np.moveaxis(each[:: -1 if backward else 1], 0, axis)
        for each, axis, backward in _with_zeros(outputs, scan_output_axes, scan_output_directions)
    )


def _with_zeros(values: Sequence[Tensor], *attributes: Sequence[int]) -> Any:
    return zip(values, *(each or [0] * len(values) for each in attributes), strict=True)


@reads("Scan", since=8, folds=False)
def _scan_batches(lengths: Known, *inputs: Tensor, directions: Any = (), **given: Any) -> Any:
    """The first form has a batch axis before the one that it scans."""
    given["body"].require_short(inputs[-1].shape[0] * inputs[-1].shape[1])
    kept, longest, rows = len(inputs) - given["num_scan_inputs"], inputs[-1].shape[1], []
    for item in range(inputs[0].shape[0]):
        length = longest if lengths is None else int(lengths[item])
        parts = [x[item, ...] if at < kept else x[item, :length] for at, x in enumerate(inputs)]
        results = _scan(*parts, scan_input_directions=directions, **given)
        rest = [
            np.pad(x, [(0, longest - length), *[(0, 0)] * (x.ndim - 1)]) for x in results[kept:]
        ]
        rows.append([*results[:kept], *rest])
    return tuple(_stacked(rows))
