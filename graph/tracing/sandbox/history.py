"""What the earlier traces of a function have found, and how the next one is to be made."""

from collections.abc import Callable, Hashable
from typing import Any

import attrs

from opswitch.graph.ir import Node
from opswitch.graph.tracing.captures import Captures
from opswitch.graph.tracing.sandbox.script import Path, Place
from opswitch.runtime.caches import Bounded
from opswitch.storage import Tensor

#: What has had more values, lengths or contents than this is no longer built into a graph.
MOST_VALUES, MOST_LENGTHS, MOST_CONTENTS = 6, 3, 2


@attrs.define
class History:
    """What a function's earlier traces have found, by path.

    frozen: the arrays whose contents are part of the graph, and are checked on each call.
    growing: the lists whose lengths the function changes.
    overwritten: the arrays whose memory it changes, which therefore cannot be frozen.
    owned: the copies that a quantized or saved model keeps.
    unsure_lines: where a shape has turned out to depend on values, or a region has given up.
    """

    frozen: set[Path] = attrs.Factory(set)
    growing: set[Path] = attrs.Factory(set)
    overwritten: set[Path] = attrs.Factory(set)
    owned: dict[Path, Tensor] = attrs.Factory(dict)
    unsure_lines: set[str] = attrs.Factory(set)
    captures: Captures = attrs.Factory(Captures)
    _seen: Bounded[Path, set[Hashable]] = attrs.Factory(lambda: Bounded(1 << 14))

    def count(self, path: Path, value: Hashable) -> int:
        """How many values it has had, with this one, or at least more than any limit."""
        seen: set[Hashable] = self._seen.setdefault(path, set())
        if len(seen) <= MOST_VALUES:
            seen.add(value)
        return len(seen)

    def has_changed_often(self, path: Path) -> bool:
        return len(self._seen.get(path, ())) > MOST_CONTENTS


@attrs.define
class Attempt:
    """How one trace is made.

    dry: arguments may be Specs.
    spec_for: gives the Spec with which an array is traced, or the free length for an integer.
    bakes_numbers: no number has a stand-in.
    guards_comparisons: a comparison of numbers leaves a guard, where it would bake them in.
    frozen: further arrays to freeze.
    inspect: sees each node before it is recorded, with the count of those before it.
    choices: which statements become regions. Without them, none does.
    """

    dry: bool = False
    spec_for: Callable[[Place], Any] = lambda _: None
    bakes_numbers: bool = False
    guards_comparisons: bool = False
    frozen: set[Path] = attrs.Factory(set)
    inspect: Callable[[Node, int], None] | None = None
    choices: Any = None
