"""Concat."""

import numpy as np

from opswitch.dispatch.operator import operator
from opswitch.operators import checks
from opswitch.registry.modes import FALLBACK, FCOMPUTE_EX, StorageAnswer, StorageQuery
from opswitch.registry.rules import onednn_rule
from opswitch.registry.samples import Sample, Uniform
from opswitch.storage.errors import InvalidType
from opswitch.storage.kinds import CSR
from opswitch.storage.spec import Spec
from opswitch.storage.tensors import Tensor

__all__ = ["concat"]


@operator(name="Concat")
def concat(*data: Tensor, dim: int = 1, num_args: int | None = None) -> Tensor:
    """Join arrays along the axis `dim`."""
    return np.concatenate(data, axis=dim)


@concat.infer_shape
def concat_shape(*data: Spec, dim: int, num_args: int | None) -> Spec:
    if not data:
        raise InvalidType("input 'data' must be at least one array, got none")
    checks.implied("num_args", num_args, len(data))
    first = data[0]
    axis = checks.axis("dim", dim, first.ndim)
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for position, spec in enumerate(data):
        name = f"data[{position}]"
        checks.rank(name, spec, first.ndim, first.ndim, "like the first")
        checks.shape(
            name, spec, (*before, spec.shape[axis], *after), "like the first but for 'dim'"
        )
    length = sum(spec.shape[axis] for spec in data)
    return Spec((*before, length, *after), np.result_type(*{spec.dtype for spec in data}))


def _sparse_rule(query: StorageQuery) -> StorageAnswer:
    stacks_rows = set(query.stypes) == {CSR} and query.attrs["dim"] in (0, -2)
    return (FCOMPUTE_EX, CSR) if stacks_rows else FALLBACK


concat.infer_storage(onednn_rule(sparse=_sparse_rule))
concat.add_samples(
    Sample((2, 3, 4, 2), (2, 17, 4, 2)),
    Sample((1, 3), (2, 3), (4, 3), dim=0),
    Sample(Uniform((2, 5), stype=CSR), Uniform((4, 5), stype=CSR), dim=0),
)
