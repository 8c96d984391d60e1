"""The built-in operators, in snake_case. Any other registered name or alias works here too."""

from importlib import import_module as _import_module
from importlib.util import find_spec as _find_spec
from pkgutil import iter_modules as _iter_modules
from typing import TYPE_CHECKING

from opswitch.graph.attached import derive_built_ins as _derive_built_ins
from opswitch.registry import table as _table

# These import llvmlite, which takes longer than all the rest.
_ON_FIRST_USE = ("opswitch.kernels.llvm.codegen", "opswitch.kernels.llvm.math")


def _import_all(name: str) -> None:
    for module in _iter_modules(getattr(_import_module(name), "__path__", []), f"{name}."):
        if module.name not in _ON_FIRST_USE:
            _import_all(module.name)


# Without the kernels the operators are slower and still right. No native library loads yet.
for _package in filter(_find_spec, ("opswitch.operators", "opswitch.kernels")):
    _import_all(_package)
_derive_built_ins()

if TYPE_CHECKING:
    from opswitch.operators.activation import *
    from opswitch.operators.batch_norm import *
    from opswitch.operators.binary import *
    from opswitch.operators.boxes import _match as _match
    from opswitch.operators.boxes import _roi_align as _roi_align
    from opswitch.operators.boxes import _roi_pool as _roi_pool
    from opswitch.operators.boxes import _suppress as _suppress
    from opswitch.operators.casting import *
    from opswitch.operators.concat import *
    from opswitch.operators.convolution import *
    from opswitch.operators.dot import *
    from opswitch.operators.dropout import *
    from opswitch.operators.embedding import *
    from opswitch.operators.fully_connected import *
    from opswitch.operators.indexing import *
    from opswitch.operators.interpolation import _resize as _resize
    from opswitch.operators.loop import _loop as _loop
    from opswitch.operators.loop_layers import _attention as _attention
    from opswitch.operators.loop_layers import _layer_loop as _layer_loop
    from opswitch.operators.losses import *
    from opswitch.operators.normalization import *
    from opswitch.operators.optimizers import *
    from opswitch.operators.ordering import _top_positions as _top_positions
    from opswitch.operators.pooling import *
    from opswitch.operators.power import *
    from opswitch.operators.recurrent import _recurrent as _recurrent
    from opswitch.operators.reduction_gradients import *
    from opswitch.operators.reductions import *
    from opswitch.operators.repeating import *
    from opswitch.operators.reshaping import *
    from opswitch.operators.resizing import *
    from opswitch.operators.scalar import *
    from opswitch.operators.slicing import *
    from opswitch.operators.softmax import *
    from opswitch.operators.softmax_output import *
    from opswitch.operators.unary import *
    from opswitch.operators.upsampling import *
else:
    # A name that users may take is looked up on each use, so that theirs wins.
    globals().update(
        (each.operator.__name__, each.operator)
        for each in _table.built_ins.values()
        if not (each.yields_name or each.name.startswith(("_fused", "_fold", "_int8")))
    )

    def __getattr__(name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        return _table.find(name).operator

    def __dir__() -> list[str]:
        # The tracer's own operators are not for calling by hand.
        listed = (each for each in _table.built_ins.values() if not each.primitive)
        return [*globals(), *(each.operator.__name__ for each in listed)]
