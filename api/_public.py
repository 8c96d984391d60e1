"""The public names of `opswitch` that a direct call needs. Each is a promise to later releases."""

from opswitch import ops
from opswitch.dispatch.decision import Decision
from opswitch.dispatch.fallback import reset_warnings
from opswitch.dispatch.hooks import record
from opswitch.dispatch.operator import Operator, operator
from opswitch.dispatch.patterns import Link, Match, fusion
from opswitch.dispatch.queries import infer_storage, invoke, resolve
from opswitch.dispatch.settings import backend, config, reload_flags, set_config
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
    "config",
    "constant",
    "fusion",
    "infer_storage",
    "invoke",
    "operator",
    "ops",
    "profile",
    "record",
    "reload_flags",
    "reset_warnings",
    "resolve",
    "set_config",
    "stype",
    "to_dense",
]
