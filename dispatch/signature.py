"""An operator's signature as `help` shows it: plain types, and the keywords of the engine."""

import inspect
import types
import typing
from inspect import Parameter, Signature
from typing import Any, Literal

from opswitch.registry.records import Definition


class _Spelt(str):
    """An annotation that prints without quotes."""

    def __repr__(self) -> str:
        return str(self)


def public_signature(op: Definition) -> Signature:
    schema = op.schema
    namespace = getattr(inspect.unwrap(op.body), "__globals__", {})
    parameters = []
    for name, parameter in schema.signature.parameters.items():
        annotation = parameter.annotation
        if name not in schema.attributes:
            annotation = _Spelt("Tensor | None" if name in schema.optional else "Tensor")
        elif annotation is not Parameter.empty:
            holder = types.SimpleNamespace(__annotations__={name: annotation})
            hint = typing.get_type_hints(holder, namespace)[name]
            annotation = hint if type(hint) is type else _Spelt(_spell(hint))
        parameters.append(parameter.replace(annotation=annotation))
    parameters += [
        Parameter("out", Parameter.KEYWORD_ONLY, default=None),
        Parameter("req", Parameter.KEYWORD_ONLY, default="write"),
    ]
    result = "tuple[Tensor, ...]" if op.returns_tuple else "Tensor" if op.num_outputs else "None"
    return Signature(parameters, return_annotation=_Spelt(result))


def _spell(hint: Any) -> str:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return " | ".join(dict.fromkeys(map(_spell, arguments)))
    if origin is Literal:
        return f"Literal[{', '.join(map(repr, arguments))}]"
    if origin is not None and any(argument is not Any for argument in arguments):
        return f"{origin.__name__}[{', '.join(map(_spell, arguments))}]"
    if hint is type(None) or hint is Ellipsis:
        return "..." if hint is Ellipsis else "None"
    return str(getattr(hint, "__name__", hint))
