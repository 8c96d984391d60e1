"""Further layers that published MXNet models use."""

from opswitch.operators.layers.elementwise import (
    broadcast_maximum,
    broadcast_minimum,
    broadcast_power,
    cast,
    dropout,
)
from opswitch.operators.layers.heads import (
    argmax,
    l2_normalization,
    softmax_activation,
    softmax_output,
)
from opswitch.operators.layers.indexing import crop, pad, slice_channel, take
from opswitch.operators.layers.upsampling import up_sampling

__all__ = [
    "argmax",
    "broadcast_maximum",
    "broadcast_minimum",
    "broadcast_power",
    "cast",
    "crop",
    "dropout",
    "l2_normalization",
    "pad",
    "slice_channel",
    "softmax_activation",
    "softmax_output",
    "take",
    "up_sampling",
]
