"""The built-in operators, in snake_case. Any other registered name or alias works here too."""

from importlib import import_module as _import_module
from importlib.util import find_spec as _find_spec
from typing import TYPE_CHECKING

from opswitch.operators.activation import *
from opswitch.operators.backward import *
from opswitch.operators.binary import *
from opswitch.operators.casting import *
from opswitch.operators.concat import *
from opswitch.operators.convolution import *
from opswitch.operators.dot import *
from opswitch.operators.fully_connected import *
from opswitch.operators.fused import *
from opswitch.operators.int8 import *
from opswitch.operators.layer_norm import *
from opswitch.operators.layers import *
from opswitch.operators.normalization import *
from opswitch.operators.optimizers import *
from opswitch.operators.pooling import *
from opswitch.operators.reductions import *
from opswitch.operators.reshaping import *
from opswitch.operators.scalar import *
from opswitch.operators.slicing import *
from opswitch.operators.softmax import *
from opswitch.operators.unary import *
from opswitch.registry import table as _table

# Without the kernels the operators are slower and still right.
if _find_spec("opswitch.kernels"):
    _import_module("opswitch.kernels.attach")

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        return _table.find(name).operator
