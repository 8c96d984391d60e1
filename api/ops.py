"""The built-in operators, in snake_case. Any other registered name or alias works here too."""

from importlib import import_module as _import_module
from importlib.util import find_spec as _find_spec
from pkgutil import iter_modules as _iter_modules
from typing import TYPE_CHECKING

from opswitch.registry import plugins as _plugins
from opswitch.registry import table as _table
from opswitch.runtime import locks as _locks

# These import llvmlite, which takes longer than all the rest.
_ON_FIRST_USE = (".codegen", ".ir", ".compiler")


def _import_all(name: str) -> None:
    for module in _iter_modules(getattr(_import_module(name), "__path__", []), f"{name}."):
        if not module.name.endswith(_ON_FIRST_USE):
            _import_all(module.name)


_import_module("opswitch.graph.derivation.registration")
# Without the kernels the operators are slower and still right. No native library loads yet.
for _package in filter(_find_spec, ("opswitch.operators", "opswitch.kernels")):
    _import_all(_package)

if TYPE_CHECKING:
    from typing import Any as _Any

    from opswitch.dispatch.operator import Operator as _Operator
    from opswitch.operators.arrays.binary import *
    from opswitch.operators.arrays.casting import *
    from opswitch.operators.arrays.concat import *
    from opswitch.operators.arrays.dot import *
    from opswitch.operators.arrays.embedding import *
    from opswitch.operators.arrays.indexing import *
    from opswitch.operators.arrays.power import *
    from opswitch.operators.arrays.reductions import *
    from opswitch.operators.arrays.repeating import *
    from opswitch.operators.arrays.reshaping import *
    from opswitch.operators.arrays.scalar import *
    from opswitch.operators.arrays.slicing import *
    from opswitch.operators.arrays.unary import *
    from opswitch.operators.fused.loop import _loop as _loop
    from opswitch.operators.fused.loop_layers import _attention as _attention
    from opswitch.operators.fused.loop_layers import _int8_layer_loop as _int8_layer_loop
    from opswitch.operators.fused.loop_layers import _layer_loop as _layer_loop
    from opswitch.operators.nn.activation import *
    from opswitch.operators.nn.batch_norm import *
    from opswitch.operators.nn.convolution import *
    from opswitch.operators.nn.dropout import *
    from opswitch.operators.nn.fully_connected import *
    from opswitch.operators.nn.losses import *
    from opswitch.operators.nn.normalization import *
    from opswitch.operators.nn.pooling import *
    from opswitch.operators.nn.recurrent import _recurrent as _recurrent
    from opswitch.operators.nn.softmax import *
    from opswitch.operators.nn.softmax_output import *
    from opswitch.operators.optimizers import *
    from opswitch.operators.primitives.combining import _combined as _combined
    from opswitch.operators.primitives.ordering import _top_positions as _top_positions
    from opswitch.operators.vision.boxes import _match as _match
    from opswitch.operators.vision.boxes import _suppress as _suppress
    from opswitch.operators.vision.interpolation import _resize as _resize
    from opswitch.operators.vision.regions import _roi_align as _roi_align
    from opswitch.operators.vision.regions import _roi_pool as _roi_pool
    from opswitch.operators.vision.resizing import *
    from opswitch.operators.vision.upsampling import *

    # A plugin's operators are known only when it has loaded.
    def __getattr__(name: str) -> _Operator[..., _Any]: ...
else:
    _looked_up: set[str] = set()

    def __getattr__(name: str) -> object:
        if name == "__all__":
            return [each for each in __dir__() if not each.startswith("_")]
        if name.startswith("__"):
            raise AttributeError(name)
        # A plugin may be asking for the operator that it extends, half way through its import.
        _plugins.load(skip_half_imported=_table.built_in(name) is not None)
        with _locks.tables:
            globals()[name] = found = _table.as_it_stands(name).operator
            _looked_up.add(name)
        return found

    def __dir__() -> list[str]:
        # The engine's own operators are not for calling by hand.
        listed = (each for each in _table.built_ins() if not each.primitive)
        names = (each.operator.__name__ for each in listed)
        return [x for x in names if not x.startswith(("fused_", "fold_", "int8_", "packed_"))]

    def _forget_lookups() -> None:
        """A user's operator may have taken one of the names."""
        while _looked_up:
            globals().pop(_looked_up.pop(), None)

    _table.on_change.append(_forget_lookups)
