"""The dtype to which each input of a checkpoint is cast.

MXNet infers it: most operators give all their inputs and outputs one dtype. So an input must be a
float if it meets a float parameter or a layer, and may otherwise be integers.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence

import numpy as np

from opswitch.formats.mxnet.reader.builder import Builder
from opswitch.formats.mxnet.reader.network import InputType, Operation, Source
from opswitch.formats.mxnet.reader.params import DTYPES
from opswitch.formats.ordering import needed
from opswitch.storage import Tensor

_DECLARED = {str(flag): np.dtype(code) for flag, code in enumerate(DTYPES)}
_NEED_FLOATS = frozenset(
    {"Activation", "L2Normalization", "LRN", "LeakyReLU", "LogisticRegressionOutput", "Pooling"}
    | {"Pooling_v1", "SoftmaxActivation", "SoftmaxOutput", "batch_dot", "dot", "hard_sigmoid"}
    | {"_contrib_AdaptiveAvgPooling2D", "_contrib_BilinearResize2D", "log_softmax", "softmax"}
    | {"RNN", "_contrib_div_sqrt_dim", "_linalg_gemm", "_linalg_gemm2", "WarpCTC", "softmin"}
    | {"_image_normalize", "moments"}
)
# For operators that read an input as indices or for its shape: the input whose dtype they give.
_TYPED_BY = {"Embedding": 1, "take": 0, "Crop": 0}
_TYPED_BY |= dict.fromkeys(("broadcast_like", "reshape_like", "slice_like"), 0)
_TYPED_BY |= dict.fromkeys(("batch_take", "gather_nd", "pick", "scatter_nd"), 0) | {"where": 1}
_TYPED_BY |= dict.fromkeys(("SequenceLast", "SequenceMask", "SequenceReverse", "softmax"), 0)
_INDICES_AT = {"Embedding": 0, "take": 1, "batch_take": 1, "gather_nd": 1, "one_hot": 0, "pick": 1}
# The dtype of their result is not that of an input.
_RETYPE = frozenset(
    {"Cast", "amp_multicast", "argsort", "one_hot", "shape_array", "size_array"}
    | {"_image_to_tensor"}
)


def _origin(source: Source) -> Hashable:
    """A variable's name or an operation's position. An operation's results share one dtype."""
    return source if isinstance(source, str) else source[0]


def _typed_by(operation: Operation) -> Sequence[Source]:
    if operation.op in _TYPED_BY:
        return operation.inputs[_TYPED_BY[operation.op] :][:1]
    return () if operation.op in _RETYPE else operation.inputs


def _gives_floats(operation: Operation) -> bool:
    is_users = not getattr(operation.run, "func", operation.run).__module__.startswith("opswitch.")
    makes_floats = not _typed_by(operation) and "float" in str(operation.attrs.get("dtype"))
    return is_users or makes_floats or operation.op in _NEED_FLOATS


def _groups(operations: Sequence[Operation], inputs: Sequence[str]) -> Iterator[set[Hashable]]:
    """The variables and operations that share a dtype with an input."""
    neighbours: dict[Hashable, list[Hashable]] = defaultdict(list)
    for position, operation in enumerate(operations):
        for origin in map(_origin, _typed_by(operation)):
            neighbours[position].append(origin)
            neighbours[origin].append(position)
    left = set[Hashable](inputs)
    while left:
        group = set(needed([left.pop()], neighbours.__getitem__))
        left -= group
        yield group


def input_types(
    builder: Builder, parameters: Mapping[str, Tensor], inputs: Sequence[str]
) -> dict[str, InputType]:
    floats = {name: array.dtype for name, array in parameters.items() if array.dtype.kind == "f"}
    usual = min(floats.values(), key=lambda dtype: dtype.itemsize, default=None)
    forcing = {
        *floats,
        *(at for at, operation in enumerate(builder.operations) if _gives_floats(operation)),
    }
    indices = {
        _origin(source)
        for operation in builder.operations
        for at, source in enumerate(operation.inputs)
        if at == _INDICES_AT.get(operation.op)
    }
    found = {}
    for group in _groups(builder.operations, inputs):
        names = tuple(name for name in inputs if name in group)
        is_free, is_indices = group.isdisjoint(forcing), not group.isdisjoint(indices)
        for name in names:
            declared = _DECLARED.get(builder.variables[name].attrs.get("__dtype__", ""))
            if declared is not None and declared.kind != "f":
                found[name] = InputType(declared)
            elif is_free and is_indices:
                # Gluon declares float32 for indices too, which cannot hold every one.
                found[name] = InputType(None, names)
            else:
                found[name] = InputType(usual, names if is_free and declared is None else ())
    return {name: found[name] for name in inputs}
