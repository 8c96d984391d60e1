"""Names for the nodes of a graph, by which plans and errors cite a layer."""

from contextvars import ContextVar

from opswitch.dispatch.scoping import Assigned

current_name: ContextVar[str | None] = ContextVar("opswitch.layer", default=None)


def layer(name: str) -> Assigned[str | None]:
    """Give `name` to the calls in the block, if they are being compiled."""
    return Assigned(current_name, name)
