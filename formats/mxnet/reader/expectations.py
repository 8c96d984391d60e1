"""The parameters that a layer needs, and as much of their shapes as is known without an input."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from opswitch.formats.mxnet.nodes.layers import is_channels_last
from opswitch.formats.mxnet.reader.attributes import literal
from opswitch.formats.mxnet.reader.symbol import Node
from opswitch.operators.vision.upsampling import bilinear_kernel
from opswitch.registry.records import Attrs
from opswitch.storage import Shape

# A shape in which None stands for any length.
Pattern: TypeAlias = tuple[int | None, ...]


class Expected(NamedTuple):
    """`parameters` are the inputs after the first, in order, each with the shapes that it may have.

    `channels` is the length of the result's axis 1, where that is known.
    """

    parameters: dict[str, list[Pattern]]
    channels: int | None


def fits(shape: Shape, pattern: Pattern) -> bool:
    return len(shape) == len(pattern) and all(
        wanted in (None, length) for length, wanted in zip(shape, pattern, strict=True)
    )


def declared_shape(variable: Node) -> Pattern | None:
    """A variable's `__shape__`, in which 0 and -1 mark lengths that were not known."""
    lengths = literal(variable.attrs.get("__shape__", "()"))
    if not isinstance(lengths, tuple) or not all(isinstance(each, int) for each in lengths):
        return None
    return tuple(length if length > 0 else None for length in lengths) or None


def _weight_and_bias(attrs: Attrs, weight: Pattern, *bias: Pattern) -> dict[str, list[Pattern]]:
    return {"weight": [weight]} | ({} if attrs["no_bias"] else {"bias": list(bias)})


def _filters(attrs: Attrs, first: int | None, second: int | None) -> Expected:
    kernel, filters = attrs["kernel"], attrs["num_filter"]
    if is_channels_last(attrs["layout"]):
        return Expected(_weight_and_bias(attrs, (first, *kernel, second), (filters,)), None)
    return Expected(_weight_and_bias(attrs, (first, second, *kernel), (filters,)), filters)


def _convolution(attrs: Attrs, channels: int | None) -> Expected:
    return _filters(attrs, attrs["num_filter"], channels and channels // attrs["num_group"])


def _deconvolution(attrs: Attrs, channels: int | None) -> Expected:
    return _filters(attrs, channels, attrs["num_filter"] // attrs["num_group"])


def _fully_connected(attrs: Attrs, channels: int | None) -> Expected:
    hidden = attrs["num_hidden"]
    parameters = _weight_and_bias(attrs, (hidden, None), (hidden,), (hidden, 1))
    return Expected(parameters, hidden if attrs["flatten"] else None)


def _vectors(*names: str) -> Callable[[Attrs, int | None], Expected]:
    def expected(attrs: Attrs, channels: int | None) -> Expected:
        length = channels if attrs.get("axis", 1) == 1 else None
        return Expected({name: [(length,)] for name in names}, channels)

    return expected


def _group_norm(attrs: Attrs, channels: int | None) -> Expected:
    return Expected({name: [(attrs["num_groups"],)] for name in ("gamma", "beta")}, channels)


def _leaky_relu(attrs: Attrs, channels: int | None) -> Expected:
    slopes: list[Pattern] = [(channels,), (1,), *((None,) * rank for rank in range(2, 6))]
    return Expected({"gamma": slopes} if attrs["act_type"] == "prelu" else {}, channels)


def _embedding(attrs: Attrs, channels: int | None) -> Expected:
    return Expected({"weight": [(attrs["input_dim"], attrs["output_dim"])]}, None)


def _up_sampling(attrs: Attrs, channels: int | None) -> Expected:
    if attrs["sample_type"] == "nearest":
        return Expected({}, None)
    filters = attrs["num_filter"] or channels
    return Expected({"weight": [(filters, 1, *bilinear_kernel(attrs["scale"]))]}, filters)


_LAYERS: dict[str, Callable[[Attrs, int | None], Expected]] = {
    "BatchNorm": _vectors("gamma", "beta", "moving_mean", "moving_var"),
    "Convolution": _convolution,
    "Deconvolution": _deconvolution,
    "Embedding": _embedding,
    "FullyConnected": _fully_connected,
    "GroupNorm": _group_norm,
    "InstanceNorm": _vectors("gamma", "beta"),
    "LayerNorm": _vectors("gamma", "beta"),
    "LeakyReLU": _leaky_relu,
    "RNN": lambda attrs, channels: Expected({"parameters": [(None,)]}, None),
    "UpSampling": _up_sampling,
}
_KEEP_CHANNELS = frozenset(
    {"Activation", "Dropout", "LRN", "Pooling", "Pooling_v1", "_copy", "clip", "elemwise_add"}
    | {"relu", "_maximum_scalar", "_minimum_scalar", "_minus_scalar", "_mul_scalar", "_plus_scalar"}
)


def expected_of(op: str, attrs: Attrs, input_channels: list[int | None]) -> Expected:
    if op not in _LAYERS and op not in _KEEP_CHANNELS:
        joins = op == "Concat" and attrs["dim"] == 1 and None not in input_channels
        return Expected({}, sum(filter(None, input_channels)) if joins else None)
    first = None if is_channels_last(attrs.get("layout")) else next(iter(input_channels), None)
    return _LAYERS[op](attrs, first) if op in _LAYERS else Expected({}, first)
