"""The table of MXNet's operators.

A rule is a function whose signature has MXNet's inputs, attributes and defaults. A name without one
is that of a built-in operator, whose attributes are MXNet's already, or else of a user's.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from opswitch.operators.define.checks import F
from opswitch.registry.records import Attrs, Function

Count = Callable[[Attrs], int]


class Rule(NamedTuple):
    """The label of a loss head, and most of its attributes, bear only on training."""

    run: Function
    output_count: Count
    is_loss_head: bool


RULES: dict[str, Rule] = {}
#: For each other spelling, the name under which `RULES` or the registry knows the operator.
USUAL_NAMES: dict[str, str] = {}
#: A node with one of these names runs a user's operator of that name, if there is one.
GIVING_WAY: set[str] = set()


def spelled(name: str, *others: str, gives_way: bool = False) -> None:
    USUAL_NAMES.update(dict.fromkeys(others, name))
    GIVING_WAY.update(others if gives_way else ())


def _usual_count(attrs: Attrs) -> int:
    return 3 if attrs.get("output_mean_var") else int(attrs.get("num_outputs", 1))


def reads(
    name: str,
    *others: str,
    outputs: Count = _usual_count,
    is_loss_head: bool = False,
    gives_way: bool = False,
) -> Callable[[F], F]:
    def register(run: F) -> F:
        RULES[name] = Rule(run, outputs, is_loss_head)
        spelled(name, *others, gives_way=gives_way)
        GIVING_WAY.update([name] if gives_way else ())
        return run

    return register


replaceable = partial(reads, gives_way=True)
