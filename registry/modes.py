"""Dispatch modes, and the question that a storage rule answers."""

from collections.abc import Callable, Mapping, Sequence
from enum import StrEnum
from typing import Any, Protocol, TypeAlias

import attrs

from opswitch.storage import Device, StorageType


class DispatchMode(StrEnum):
    """Which family of kernels runs a call."""

    FCOMPUTE = "FCompute"
    FCOMPUTE_EX = "FComputeEx"
    FALLBACK = "Fallback"


class BackendFlags(Protocol):
    """Each setting is an attribute. That of a backend, such as `onednn`, says whether it is on."""

    @property
    def switched_off(self) -> frozenset[str]: ...
    def __getattr__(self, name: str) -> Any: ...


@attrs.frozen
class StorageQuery:
    """What a storage rule sees. A rule should need no more, so that a mode holds at every size.

    specs: those of a call's inputs, if there is a call. A derived rule traces the body with them.
    """

    stypes: tuple[StorageType, ...]
    device: Device
    attrs: Mapping[str, Any]
    flags: BackendFlags
    specs: Sequence[Any] = ()

    @property
    def all_dense(self) -> bool:
        return all(stype is StorageType.DEFAULT for stype in self.stypes)


# A bare mode means dense outputs, and one storage type stands for all outputs.
StorageAnswer: TypeAlias = DispatchMode | tuple[DispatchMode, StorageType | Sequence[StorageType]]
StorageRule: TypeAlias = Callable[[StorageQuery], StorageAnswer]

FCOMPUTE, FCOMPUTE_EX = DispatchMode.FCOMPUTE, DispatchMode.FCOMPUTE_EX
FALLBACK = DispatchMode.FALLBACK
