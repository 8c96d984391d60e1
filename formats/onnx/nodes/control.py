"""Branches and loops. Each attribute that is a graph arrives as a `Subgraph`.

A trace takes in a branch whose condition is known, and unrolls a short loop of known length. Any
other waits until the model runs, and then calls its subgraphs as compiled functions.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opswitch.formats.onnx.nodes.table import Int, Known, Shaped, reads
from opswitch.formats.onnx.nodes.values import Blocked, as_operand, known
from opswitch.storage import Spec, Tensor
from opswitch.storage.lengths import is_free

# The most nodes that unrolling one loop may trace.
_MOST_UNROLLED = 2000


class Subgraph(NamedTuple):
    """`run` takes its inputs and gives a tuple. `results` takes them too, and gives Specs."""

    run: Callable[..., tuple[Any, ...]]
    is_traced: bool
    size: int
    output_count: int
    results: Callable[..., Sequence[Spec | None]]

    def require_short(self, trips: int | None) -> None:
        if self.is_traced and (
            trips is None or is_free(trips) or trips * (self.size + 1) > _MOST_UNROLLED
        ):
            raise Blocked

    def without_trips(self, inputs: Sequence[Any], skipped: int) -> list[Tensor]:
        """Each output but the first `skipped`, stacked no times."""
        specs = [each or Spec((), np.float32) for each in self.results(*inputs)[skipped:]]
        return [np.zeros((0, *each.shape), each.dtype) for each in specs]


def _stacked(rows: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """Each output, with the trips as a new first axis."""
    return [np.stack(as_operand(list(each))) for each in zip(*rows, strict=True)]


@reads("If", folds=False)
def _if(condition: Known, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Any, ...]:
    return (then_branch if condition.item() else else_branch).run()


@reads("Loop", folds=False)
def _loop(trips: Int = None, condition: Shaped = None, *state: Any, body: Subgraph) -> Any:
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


@reads("Scan", since=9, folds=False)
def _scan(
    *inputs: Tensor, body: Subgraph, num_scan_inputs: int, scan_input_axes: Any = (),
    scan_input_directions: Any = (), scan_output_axes: Any = (), scan_output_directions: Any = (),
) -> tuple[Tensor, ...]:  # fmt: skip
    state, rows = inputs[: len(inputs) - num_scan_inputs], []
    scanned = [
        np.moveaxis(each, axis, 0)[:: -1 if backward else 1]
        for each, axis, backward in _with_zeros(
            inputs[len(state) :], scan_input_axes, scan_input_directions
        )
    ]
    body.require_short(scanned[0].shape[0])
    if any(each.shape[0] != scanned[0].shape[0] for each in scanned):
        raise ValueError("its inputs must have one length along the axes that it scans")
    for trip in range(scanned[0].shape[0]):
        results = body.run(*state, *(each[trip, ...] for each in scanned))
        state = results[: len(state)]
        rows.append(results[len(state) :])
    slices = [Spec(each.shape[1:], each.dtype) for each in scanned]
    outputs = _stacked(rows) if rows else body.without_trips([*state, *slices], len(state))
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
    for example in range(inputs[0].shape[0]):
        length = longest if lengths is None else int(lengths[example])
        parts = [
            x[example, ...] if at < kept else x[example, :length] for at, x in enumerate(inputs)
        ]
        results = _scan(*parts, scan_input_directions=directions, **given)
        rest = [
            np.pad(x, [(0, longest - length), *[(0, 0)] * (x.ndim - 1)]) for x in results[kept:]
        ]
        rows.append([*results[:kept], *rest])
    return tuple(_stacked(rows))
