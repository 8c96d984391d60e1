"""The public names of `opswitch`. Each is a promise to every later release."""

from opswitch import ops
from opswitch.dispatch.decision import Decision
from opswitch.dispatch.fallback import reset_warnings
from opswitch.dispatch.hooks import record
from opswitch.dispatch.operator import Operator, operator
from opswitch.dispatch.queries import infer_storage, invoke, resolve
from opswitch.dispatch.settings import config, reload_flags, set_config
from opswitch.graph.compiled import Compiled, compile
from opswitch.graph.fusion.patterns import Link, Match, fusion
from opswitch.graph.gradients import value_and_grad, vjp
from opswitch.graph.mxnet.model import load_mxnet
from opswitch.graph.mxnet.params import load_params
from opswitch.graph.quantization.quantized import quantize
from opswitch.profiling import profile
from opswitch.registry.hints import Runtime
from opswitch.registry.modes import DispatchMode, StorageQuery
from opswitch.registry.records import Prepared
from opswitch.storage.casts import constant, to_dense
from opswitch.storage.errors import FallbackError, OpswitchError, Unsupported
from opswitch.storage.kinds import Device, StorageType
from opswitch.storage.row_sparse import RowSparse
from opswitch.storage.spec import Spec
from opswitch.storage.tensors import Tensor, stype

__all__ = [
    "Compiled",
    "Decision",
    "Device",
    "DispatchMode",
    "FallbackError",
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
    "compile",
    "config",
    "constant",
    "fusion",
    "infer_storage",
    "invoke",
    "load_mxnet",
    "load_params",
    "operator",
    "ops",
    "profile",
    "quantize",
    "record",
    "reload_flags",
    "reset_warnings",
    "resolve",
    "set_config",
    "stype",
    "to_dense",
    "value_and_grad",
    "vjp",
]
