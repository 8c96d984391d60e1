"""The public names of `opswitch`. Each is a promise to every later release."""

from opswitch import ops
from opswitch.dispatch.decision import Decision
from opswitch.dispatch.fallback import reset_warnings
from opswitch.dispatch.hooks import record
from opswitch.dispatch.operator import Operator, operator
from opswitch.dispatch.patterns import Link, Match, fusion
from opswitch.dispatch.queries import infer_storage, invoke, resolve
from opswitch.dispatch.settings import backend, config, reload_flags, set_config
from opswitch.formats.mxnet.model import load_mxnet
from opswitch.formats.mxnet.params import load_params
from opswitch.formats.onnx.entry import load_onnx, save_onnx
from opswitch.graph.calibration.quantize import quantize
from opswitch.graph.compiled import Compiled, compile
from opswitch.graph.gradients.transforms import value_and_grad, vjp
from opswitch.profiling import profile
from opswitch.registry.facts import Int8
from opswitch.registry.hints import Runtime
from opswitch.registry.modes import DispatchMode, StorageQuery
from opswitch.registry.records import Prepared
from opswitch.runtime.errors import FallbackError, OpswitchError, Unsupported
from opswitch.storage import Device, Spec, StorageType, Tensor
from opswitch.storage.casts import constant, to_dense
from opswitch.storage.row_sparse import RowSparse
from opswitch.storage.tensors import stype

__all__ = [
    "Compiled",
    "Decision",
    "Device",
    "DispatchMode",
    "FallbackError",
    "Int8",
    "Link",
    "Match",
    "Operator",
    "OpswitchError",
    "Prepared",
    "RowSparse",
    "Runtime",
    "Spec",
    "StorageQuery",
    "StorageType",
    "Tensor",
    "Unsupported",
    "backend",
    "compile",
    "config",
    "constant",
    "fusion",
    "infer_storage",
    "invoke",
    "load_mxnet",
    "load_onnx",
    "load_params",
    "operator",
    "ops",
    "profile",
    "quantize",
    "record",
    "reload_flags",
    "reset_warnings",
    "resolve",
    "save_onnx",
    "set_config",
    "stype",
    "to_dense",
    "value_and_grad",
    "vjp",
]
