"""The storage rule and the sparse kernel of a derived operator."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from opswitch.graph.derivation.body import body_of
from opswitch.graph.derivation.stored import OnStored
from opswitch.registry.modes import FALLBACK, FCOMPUTE, FCOMPUTE_EX, StorageAnswer, StorageQuery
from opswitch.registry.records import Attrs, Definition
from opswitch.runtime.errors import OpswitchError, Unsupported
from opswitch.storage import DENSE, Spec, StorageType, Tensor


def storage_rule(op: Definition, query: StorageQuery) -> StorageAnswer:
    if query.all_dense:
        return FCOMPUTE
    try:
        return FCOMPUTE_EX, _result_stypes(op, query)
    except Unsupported:
        return FALLBACK


def why_dense(op: Definition, query: StorageQuery) -> str | None:
    try:
        _result_stypes(op, query)
    except Unsupported as why:
        return str(why)
    return None


def _result_stypes(op: Definition, query: StorageQuery) -> list[StorageType]:
    if query.all_dense:
        raise Unsupported("the inputs are dense")
    body_of(op).needs_values = True
    # A storage rule gets no `Runtime` attributes. Examples stand in, as a default may be 0.
    examples = {name: op.schema.attributes[name].example for name in op.schema.runtime}
    for specs in [query.specs] if query.specs else _made_up(op, query.stypes):
        try:
            work, arguments = _work(op, specs, {**examples, **query.attrs})
        except Unsupported:
            raise
        except (OpswitchError, ArithmeticError, LookupError, TypeError, ValueError):
            continue  # The shape rule reports what is wrong with a real call.
        work.require_zeros(arguments, is_trial=True)
        return [each.stype for each in work.results]
    raise Unsupported("the body takes only some shapes")


def _made_up(op: Definition, stypes: Sequence[StorageType]) -> Iterator[list[Spec | None]]:
    """For a query without a call. The dense inputs are matrices, or else vectors."""
    absent = [None] * (len(op.schema.inputs) - len(stypes))
    for dtype in (np.float64, np.int64):
        for dense in ((3, 3), (3,)):
            yield [*(Spec(dense if x is DENSE else (3, 3), dtype, x) for x in stypes), *absent]


def _work(op: Definition, inputs: Sequence[Any], attributes: Attrs) -> tuple[OnStored, list[Any]]:
    body = body_of(op)
    recording = body.traced(inputs, attributes)
    if recording.results.has_stores:
        raise Unsupported("the body changes something outside")
    if not recording.graph.outputs:
        raise Unsupported("the body returns nothing")
    arguments = [*inputs, *body.attributes(attributes), *body.outside(recording)]
    return OnStored.of(recording.graph, arguments), arguments


def on_stored_values(op: Definition, /, *inputs: Tensor, **attributes: Any) -> Any:
    work, arguments = _work(op, inputs, attributes)
    results = work.run(arguments)
    return tuple(results) if op.returns_tuple else results[0]
