"""A call's results without their values, for `torch.compile`, which may leave lengths symbolic."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import optimization_hint

from opswitch.graph.tracing.recording import Call
from opswitch.pytorch.calls import Flat
from opswitch.pytorch.tensors import TORCH_DTYPES, dtype_of, memory_format
from opswitch.runtime.errors import InvalidType
from opswitch.storage import CSR, Spec
from opswitch.storage.lengths import example, is_free
from opswitch.storage.symbolic import SymbolicShapes

_SYMBOLIC: dict[Any, Any] = {min: torch.sym_min, max: torch.sym_max}


def empty_results(
    flat: Flat, tensors: Sequence[torch.Tensor], numbers: Sequence[Any]
) -> list[torch.Tensor]:
    if flat.pulls:
        wanted = [tensors[at] for at in flat.pulls[-1].wanted]
        described = [(each.shape, each.dtype) for each in wanted]
    else:
        described = _traced(flat, tensors, numbers)
    return [
        torch.empty(
            shape, dtype=dtype, device=tensors[0].device,
            memory_format=memory_format(len(shape), tensors),
        )
        for shape, dtype in described
    ]  # fmt: skip


def _traced(
    flat: Flat, tensors: Sequence[torch.Tensor], numbers: Sequence[Any]
) -> list[tuple[Any, torch.dtype]]:
    """PyTorch's symbols become free lengths, and the trace's guards become PyTorch's."""
    symbols: dict[int, torch.SymInt] = {}
    for each in (*(n for tensor in tensors for n in tensor.shape), *numbers):
        # A length of 1 broadcasts and one of 0 leaves nothing to do, so neither is ever free.
        if isinstance(each, torch.SymInt) and optimization_hint(each) > 1:
            bool(symbols.setdefault(optimization_hint(each), each) == each)
    shapes = SymbolicShapes([*symbols])
    free = dict(zip(symbols, shapes.lengths, strict=True))

    def ours(number: Any) -> Any:
        if isinstance(number, torch.SymInt):
            return free.get(optimization_hint(number)) or int(number)
        return float(number) if isinstance(number, torch.SymFloat) else number

    with shapes.in_use():
        specs = [Spec([*map(ours, each.shape)], dtype_of(each.dtype)) for each in tensors]
        given = [*map(ours, numbers)]
        by_path: Any = {("args", 1, at): each for at, each in enumerate(given) if is_free(each)}
        call = Call(flat.traced.fn, (specs, example(given)), {}, dry=True)
        results = flat.traced.traced_anew(call, lambda x: by_path.get(x.path))[0].described()
    theirs = shapes.at([*symbols.values()], _SYMBOLIC)
    for guard in shapes.guards.values():
        bool(guard.holds(theirs))
    if any(getattr(each, "stype", None) is CSR for each in results):
        raise InvalidType("a graph of PyTorch's cannot hold a sparse result")
    return [(theirs(tuple(each.shape)), TORCH_DTYPES[each.dtype]) for each in results]
