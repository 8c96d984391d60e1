"""Every pass, in the order in which it is applied. Each takes a `Graph` and gives one."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

from opswitch.graph.ir import Graph
from opswitch.graph.passes.folding import ConstantFolding
from opswitch.graph.passes.fusion import fuse
from opswitch.graph.passes.loops.fusion import fuse_loops
from opswitch.graph.passes.regions.scripts import with_scripts
from opswitch.graph.passes.regions.trimming import trim_regions
from opswitch.graph.passes.writes import settle_writes
from opswitch.graph.tracing.function import in_float32

Pass = Callable[[Graph], Graph]


class Quantizer(Protocol):
    """The pass that makes a fused graph int8. It finds its values' ranges by way of the trace."""

    def __call__(self, graph: Graph, traced: Graph) -> Graph: ...


class Pipeline:
    """The passes of one compiled function. Its programs share the constants that these make.

    Only one that `owns` its weights folds calls of users' operators, which may read other state.
    """

    def __init__(self, quantizer: Quantizer | None = None, owns: bool = True) -> None:
        self.quantizer, self.fold = quantizer, ConstantFolding(folds_users=owns)

    def in_float32(self, for_int8: bool) -> list[Pass]:
        return [
            trim_regions,
            settle_writes,
            self.fold,
            partial(fuse, quantized=for_int8),
            self.fold,
        ]

    def __call__(self, traced: Graph) -> Graph:
        if self.quantizer is None or in_float32.get():
            return applied(self.in_float32(for_int8=False), traced)
        lower = partial(self.quantizer, traced=traced)
        return applied([*self.in_float32(for_int8=True), lower], traced)

    def for_saving(self, traced: Graph) -> Graph:
        """A float32 graph stays unfused, so that it keeps its gradients when it is loaded."""
        return self(traced) if self.quantizer else self.fold(settle_writes(traced))

    def for_running(self, traced: Graph, is_tuned: bool = False) -> Graph:
        """Loops have no gradient, so they come last and only in a graph that is to be run."""
        return with_scripts(fuse_loops(self(traced), is_tuned=is_tuned))


def applied(passes: list[Pass], graph: Graph) -> Graph:
    for each in passes:
        graph = each(graph)
    return graph
