"""List the operators, plugins' included, or describe one with its attributes, rules and kernels."""

import inspect
import math
import textwrap
from argparse import ArgumentParser, Namespace
from typing import Any

from opswitch._tables import aligned
from opswitch.cli import Report
from opswitch.cli._storage import served
from opswitch.dispatch.settings import current_flags
from opswitch.registry import backends, table
from opswitch.registry.records import Definition, Kernel
from opswitch.registry.schema import Attribute
from opswitch.storage import Device


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="an operator's name or alias")


def run(arguments: Namespace) -> Report:
    if arguments.name is not None:
        return _described(table.find(arguments.name))
    listed = [_summary(op) for op in table.definitions()]
    rows = [(op["name"], ", ".join(op["aliases"]), ", ".join(op["backends"])) for op in listed]
    return Report({"operators": listed}, aligned([("operator", "aliases", "backends"), *rows]))


def _summary(op: Definition) -> dict[str, Any]:
    return {
        "name": op.name,
        "aliases": list(op.aliases),
        "backends": list(dict.fromkeys(kernel.backend for kernel in op.kernels)),
        "doc": inspect.cleandoc(op.body.__doc__ or ""),
    }


def _attribute(attribute: Attribute) -> dict[str, Any]:
    return {
        "name": attribute.name,
        "accepts": attribute.checker.accepts,
        "default": None if attribute.required else repr(attribute.default),
        "required": attribute.required,
        "runtime": attribute.runtime,
    }


def _kernel(kernel: Kernel) -> dict[str, Any]:
    return {
        "name": kernel.name,
        "backend": kernel.backend,
        "mode": kernel.mode,
        "devices": [device.name for device in Device if device in kernel.device],
        "stypes": [sorted(entry) for entry in kernel.stypes] if kernel.stypes else None,
        "priority": float(kernel.priority) if math.isfinite(kernel.priority) else None,
        "unavailable": backends.why_not(kernel.backend, current_flags()),
    }


def _described(op: Definition) -> Report:
    schema, combinations = op.schema, served(op)
    rules = {"storage": op.storage_rule, "shape": op.shape_rule, "gradient": op.gradient}
    data = {
        **_summary(op),
        "signature": f"{op.operator.__name__}{inspect.signature(op.operator)}",
        "defined_at": op.place,
        "inputs": [*schema.inputs, *([f"*{schema.variadic}"] if schema.variadic else [])],
        "attributes": [_attribute(each) for each in schema.attributes.values()],
        "mutates": "depends on the attributes" if callable(op.mutates) else list(op.mutates),
        "returns_view": op.returns_view,
        "rules": {name: rule and table.place_of(rule) for name, rule in rules.items()},
        "storage": [each._asdict() for each in combinations],
        "kernels": [_kernel(each) for each in op.kernels],
    }
    sections: dict[str, list[tuple[Any, ...]]] = {
        "Attributes": [
            (
                each["name"],
                "required" if each["required"] else f"= {each['default']}",
                each["accepts"] + ", passed on each call" * each["runtime"],
            )
            for each in data["attributes"]
        ],
        "Rules": [(name, place or "none") for name, place in data["rules"].items()],
        "Storage types (the others fall back)": [
            (each, each.mode, "" if each.always else "for some attributes") for each in combinations
        ],
        "Kernels, by priority": [
            (
                each["name"],
                each["backend"],
                each["mode"],
                "|".join(each["devices"]),
                ", ".join(map("|".join, each["stypes"] or ())),
                each["unavailable"] or "",
            )
            for each in data["kernels"]
        ],
    }
    title = op.name + (f" (also {', '.join(op.aliases)})" if op.aliases else "")
    parts = [f"{title}, defined at {op.place}\n{data['signature']}", data["doc"]]
    parts += [
        f"{heading}\n{textwrap.indent(aligned(rows), '  ')}"
        for heading, rows in sections.items()
        if rows
    ]
    return Report(data, "\n\n".join(filter(None, parts)))
