"""Every pass, in the order in which it is applied. Each takes a `Graph` and gives one."""

from collections.abc import Callable
from functools import partial

from opswitch.graph.ir import Graph
from opswitch.graph.passes.folding import Folder
from opswitch.graph.passes.fusion import fuse
from opswitch.graph.passes.int8.lowering import to_int8
from opswitch.graph.passes.int8.naming import Calibration
from opswitch.graph.passes.loops.fusion import fuse_loops
from opswitch.graph.passes.spelling import as_written, respell
from opswitch.graph.tracing.function import in_float32

Pass = Callable[[Graph], Graph]


class Pipeline:
    """The passes of one compiled function. Its programs share the constants that these make."""

    def __init__(self, calibration: Calibration | None = None) -> None:
        self.calibration, self.fold = calibration, Folder()

    def in_float32(self, for_int8: bool) -> list[Pass]:
        return [respell, self.fold, partial(fuse, quantized=for_int8), self.fold]

    def __call__(self, traced: Graph) -> Graph:
        if self.calibration is None or in_float32.get():
            return applied(self.in_float32(for_int8=False), traced)
        lower = partial(to_int8, traced=traced, calibration=self.calibration)
        return applied([*self.in_float32(for_int8=True), lower], traced)

    def for_saving(self, traced: Graph) -> Graph:
        """A float32 graph stays unfused, so that it keeps its gradients when it is loaded."""
        return as_written(self(traced) if self.calibration else self.fold(respell(traced)), traced)

    def for_running(self, traced: Graph, is_tuned: bool = False) -> Graph:
        """Loops have no gradient, so they come last and only in a graph that is to be run."""
        return fuse_loops(self(traced), is_tuned=is_tuned)


def applied(passes: list[Pass], graph: Graph) -> Graph:
    for each in passes:
        graph = each(graph)
    return graph
