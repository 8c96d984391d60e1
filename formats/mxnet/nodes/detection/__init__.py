"""MXNet's detection operators. The names without a prefix are from before it included them."""

from opswitch.formats.mxnet.nodes.detection import (  # noqa: F401 - each fills the table
    boxes,
    deformable,
    multibox,
    proposals,
    regions,
)
