"""Cast of a sparse array, which keeps its structure."""

from opswitch.operators.checks import DType
from opswitch.operators.layers.elementwise import cast
from opswitch.registry.records import BUILT_IN_PRIORITY
from opswitch.storage.casts import map_buffers
from opswitch.storage.tensors import Tensor, buffers


@cast.fcompute_ex(backend="sparse", stypes=[("csr", "row_sparse")], priority=BUILT_IN_PRIORITY)
def cast_stored_values(data: Tensor, *, dtype: DType) -> Tensor:
    values = buffers(data)[0]
    return map_buffers(data, lambda part: part.astype(dtype) if part is values else part.copy())
