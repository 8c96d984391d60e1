"""Registering the built-in operators that are newer than the first release."""

from collections.abc import Callable
from typing import Protocol, Unpack

from opswitch.dispatch.operator import Operator, OperatorOptions, P, definition_of, operator
from opswitch.registry.samples import Sample
from opswitch.storage import Tensor


class Register(Protocol):
    def __call__(self, body: Callable[P, Tensor], /) -> Operator[P, Tensor]: ...


def newer(*samples: Sample, **options: Unpack[OperatorOptions]) -> Register:
    """Like `operator`, for one whose name users may have taken already."""

    def register(body: Callable[P, Tensor]) -> Operator[P, Tensor]:
        op = operator(body, **options)
        definition_of(op).yields_name = True
        op.add_samples(*samples)
        return op

    return register


def composite(*samples: Sample, **options: Unpack[OperatorOptions]) -> Register:
    """For another spelling of operator calls. A trace records those calls in its place."""

    def register(body: Callable[P, Tensor]) -> Operator[P, Tensor]:
        options["derive"] = True
        op = newer(*samples, **options)(body)
        definition_of(op).inlined = always
        return op

    return register


def always(*_: object) -> bool:
    return True


def primitive(*samples: Sample, **options: Unpack[OperatorOptions]) -> Register:
    """For one of the few operators in which traced NumPy code is recorded."""

    def register(body: Callable[P, Tensor]) -> Operator[P, Tensor]:
        op = newer(*samples, **options)(body)
        definition_of(op).primitive = True
        return op

    return register
