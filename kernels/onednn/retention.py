"""Bounding the code that oneDNN never frees.

Version 3.2 keeps each `brg` convolution kernel until the process ends. Equal kernels are shared,
but one with an element-wise post-op equals no other, so every new shape costs 30 KiB or more.
"""

from collections.abc import Hashable, Sequence
from functools import lru_cache

from opswitch.kernels.onednn.library import PRIMITIVE_CACHE, onednn

# Enough for about 40 input sizes of ResNet-50. Later ones get the next implementation.
MAX_RETAINED = 1024
# The first version that is known to free them.
_FREES_SINCE = (3, 13)


@lru_cache(maxsize=PRIMITIVE_CACHE)
def _note(description: Hashable) -> None:
    """Misses about when oneDNN's own cache does, which is when it generates code."""


def is_retained(implementation: str) -> bool:
    return implementation.startswith("brg")


def is_past_the_budget(
    implementation: str, arguments: Hashable, post_ops: Sequence[tuple[str, Hashable]]
) -> bool:
    """Count this convolution if it would be kept for ever, and say whether too many have been."""
    frees = tuple(map(int, onednn().version.split("."))) >= _FREES_SINCE
    if frees or not is_retained(implementation) or "eltwise" not in dict(post_ops):
        return False
    _note((arguments, *post_ops))
    return _note.cache_info().misses > MAX_RETAINED
