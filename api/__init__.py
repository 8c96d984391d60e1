"""opswitch: an operator registry and dispatch engine for NumPy and SciPy arrays.

`opswitch.ops` holds the built-in operators, `opswitch.operator` registers a new one, and
`opswitch.resolve` says what a call would run and why.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from opswitch._startup import read_environment as _read_environment
from opswitch.runtime import openmp as _openmp  # noqa: F401 - prepares for forks
from opswitch.runtime.errors import nearest as _nearest

__version__ = "0.1.0"

# All else loads on first use, so that the pytest plugin, which every test run on the machine
# imports, does not bring in NumPy and SciPy.
_read_environment()

# The public names that a direct call does not need, by the module that has each.
_LATER = {
    **dict.fromkeys(("Compiled", "compile"), "graph.compile.compiled"),
    **dict.fromkeys(("value_and_grad", "vjp"), "graph.gradients.transforms"),
    **dict.fromkeys(("load_onnx", "save_onnx"), "formats.onnx.entry"),
    "load_mxnet": "formats.mxnet.reader.model",
    "load_params": "formats.mxnet.reader.params",
    "quantize": "graph.quantization.quantize",
    "to_torch": "pytorch",
}

if TYPE_CHECKING:
    from opswitch import testing as testing
    from opswitch._public import *  # noqa: F403
    from opswitch.formats.mxnet.reader.model import load_mxnet as load_mxnet
    from opswitch.formats.mxnet.reader.params import load_params as load_params
    from opswitch.formats.onnx.entry import load_onnx as load_onnx
    from opswitch.formats.onnx.entry import save_onnx as save_onnx
    from opswitch.graph.compile.compiled import Compiled as Compiled
    from opswitch.graph.compile.compiled import compile as compile
    from opswitch.graph.gradients.transforms import value_and_grad as value_and_grad
    from opswitch.graph.gradients.transforms import vjp as vjp
    from opswitch.graph.quantization.quantize import quantize as quantize
    from opswitch.pytorch import to_torch as to_torch
else:

    def __getattr__(name: str) -> object:
        if name in ("ops", "testing"):
            return _import_module(f"opswitch.{name}")
        if name == "__all__" or not name.startswith("_"):
            public = _import_module("opswitch._public")
            globals().update({each: getattr(public, each) for each in public.__all__})
            globals()["__all__"] = sorted([*public.__all__, *_LATER])
        if name in _LATER:
            globals()[name] = getattr(_import_module(f"opswitch.{_LATER[name]}"), name)
        if name not in globals():
            suggestion = _nearest(name, globals().get("__all__", ()))
            raise AttributeError(f"module 'opswitch' has no attribute {name!r}.{suggestion}")
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), "testing", "__version__"]
