"""Names for the nodes of a graph, by which plans and errors cite a layer."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

current_name: ContextVar[str | None] = ContextVar("opswitch.layer", default=None)


@contextmanager
def layer(name: str) -> Iterator[None]:
    """Give `name` to the calls in the block, if they are being compiled."""
    token = current_name.set(name)
    try:
        yield
    finally:
        current_name.reset(token)
