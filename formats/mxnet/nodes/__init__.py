"""What each of MXNet's nodes computes, as operator calls."""

from opswitch.formats.mxnet.nodes import (  # noqa: F401 - each fills the table
    arrays,
    attention,
    detection,
    elementwise,
    integers,
    layers,
    selection,
    sequences,
    shapes,
    statistics,
)
