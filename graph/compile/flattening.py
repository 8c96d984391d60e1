"""Taking statements apart, so that a break in one leaves the rest of it to be compiled.

`y = float(np.abs(a - b).max())` becomes one statement for each call and each argument. They run in
the order in which Python would evaluate them.
"""

import ast
from collections.abc import Set
from copy import copy
from typing import Any

from opswitch.graph.syntax.trees import has, parsed, replaced

TEMPORARY = "_opswitch_t"
# The operands of each kind of expression that evaluates all of them, from left to right.
_OPERANDS: dict[type, tuple[str, ...]] = {
    ast.BinOp: ("left", "right"),
    ast.UnaryOp: ("operand",),
    ast.Compare: ("left", "comparators"),
    ast.Tuple: ("elts",),
    ast.List: ("elts",),
    ast.Attribute: ("value",),
    ast.Subscript: ("value", "slice"),
    ast.Call: ("func", "args", "keywords"),
    ast.keyword: ("value",),
    ast.Yield: ("value",),
}


class Flattener:
    """`stable` are the variables that nothing can bind anew while an expression is evaluated."""

    def __init__(self, stable: Set[str]) -> None:
        self._stable, self._count = stable, 0
        self._before: list[ast.stmt] = []

    def statement(self, node: ast.stmt) -> list[ast.stmt]:
        self._before = []
        if isinstance(node, ast.Assign):
            is_simple = all(type(each) is ast.Name for each in node.targets)
            node = replaced(node, value=(self._flat if is_simple else self._kept)(node.value))
        elif isinstance(node, ast.AugAssign):
            node = self._augmented(node)
        elif isinstance(node, ast.Expr):
            node = replaced(node, value=self._flat(node.value))
        elif isinstance(node, ast.Return) and node.value:
            node = replaced(node, value=self._kept(node.value))
        elif isinstance(node, ast.If | ast.Assert):
            node = replaced(node, test=self._kept(node.test))
        return [*self._before, node]

    def _augmented(self, node: ast.AugAssign) -> ast.stmt:
        target = node.target
        if isinstance(target, ast.Name) and self._is_stable(target):
            return replaced(node, value=self._kept(node.value))  # type: ignore[no-any-return]
        index = getattr(target, "slice", None)
        inside = [*ast.walk(index)] if index else []
        if any(not self._is_stable(x) for x in inside if isinstance(x, ast.Name | ast.Call)):
            return node
        last = target
        if not isinstance(target, ast.Name) and not self._is_stable(target.value):
            owner = self._temporary(self._flat(target.value))
            target, last = (
                replaced(target, value=x) for x in (_name(owner, node), _taken(owner, node))
            )
        old = self._temporary(replaced(target, ctx=ast.Load()))
        value = self._kept(node.value)
        self._before.append(replaced(node, target=_name(old, node, ast.Store()), value=value))
        return ast.copy_location(ast.Assign([last], _taken(old, node)), node)

    def _is_stable(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Name):
            return node.id in self._stable
        return isinstance(node, ast.Constant | ast.Lambda) or _is_taken(node)

    def _temporary(self, value: ast.expr) -> str:
        self._count += 1
        name = f"{TEMPORARY}{self._count}"
        self._before.append(
            ast.copy_location(ast.Assign([_name(name, value, ast.Store())], value), value)
        )
        return name

    def _kept(self, node: ast.expr) -> ast.expr:
        """The expression, evaluated now."""
        if self._is_stable(node) or has(node, ast.Yield, ast.YieldFrom):
            return node
        return _taken(self._temporary(self._flat(node)), node)

    def _flat(self, node: Any) -> Any:
        """The expression, with the operands that may be or lead to a break evaluated before it."""
        slots = _slots(node)
        if not slots:
            return node
        operands = [
            getattr(node, name) if at is None else getattr(node, name)[at] for name, at in slots
        ]
        is_call = isinstance(node, ast.Call | ast.Yield)
        last = max(
            (
                at
                for at, x in enumerate(operands)
                if _comes_apart(x, is_call and slots[at][0] != "func")
            ),
            default=-1,
        )
        node = replaced(
            node, **{name: copy(getattr(node, name)) for name, at in slots if at is not None}
        )
        for position, ((name, at), operand) in enumerate(
            zip(slots, operands[: last + 1], strict=False)
        ):
            made = self._operand(operand, name, position < last, is_call)
            if at is None:
                setattr(node, name, made)
            else:
                getattr(node, name)[at] = made
        return node

    def _operand(self, node: Any, role: str, is_followed: bool, of_call: bool) -> Any:
        if isinstance(node, ast.keyword):
            return replaced(node, value=self._operand(node.value, "args", is_followed, of_call))
        if role == "func" and isinstance(node, ast.Attribute):
            # A bound method is looked up late. Its object is what has to be there.
            return node if _is_dotted(node) else replaced(node, value=self._kept(node.value))
        if role == "func" and isinstance(node, ast.Name):
            return node
        is_whole = is_followed or of_call or _may_break(node)
        return self._kept(node) if is_whole else self._flat(node)


def _slots(node: Any) -> list[tuple[str, int | None]]:
    """Where its operands are, if each of them can be evaluated ahead."""
    if isinstance(node, ast.Compare) and len(node.ops) > 1:
        return []
    found: list[tuple[str, int | None]] = []
    for name in _OPERANDS.get(type(node), ()):
        value = getattr(node, name)
        for at, each in enumerate(value) if isinstance(value, list) else [(None, value)]:
            if isinstance(each, ast.Starred) or getattr(each, "arg", "") is None or each is None:
                return []
            if name == "slice" and has(each, ast.Slice, ast.Starred):
                return found
            found.append((name, at))
    return found


def _may_break(node: ast.AST) -> bool:
    """A call may not be traceable, an index may keep changing, and a matrix may be sparse."""
    is_indexed = isinstance(node, ast.Subscript) and has(node.slice, ast.Name)
    is_product = isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult)
    return is_indexed or is_product or isinstance(node, ast.Call)


def _comes_apart(node: ast.AST, is_argument: bool) -> bool:
    node = node.value if isinstance(node, ast.keyword) else node
    if is_argument and isinstance(node, ast.BinOp | ast.Compare):
        return True
    inside = (
        getattr(node, name) if at is None else getattr(node, name)[at] for name, at in _slots(node)
    )
    return _may_break(node) or any(_comes_apart(each, False) for each in inside)


def _is_dotted(node: ast.AST) -> bool:
    return isinstance(node, ast.Name) or (
        isinstance(node, ast.Attribute) and _is_dotted(node.value)
    )


def _name(name: str, place: ast.AST, context: ast.expr_context | None = None) -> ast.Name:
    return ast.copy_location(ast.Name(name, context or ast.Load()), place)


def _taken(name: str, place: ast.AST) -> ast.expr:
    """Its value, of which it then lets go, so that NumPy can reuse the memory of a temporary."""
    return parsed(f"({name}, {name} := None)[0]", place).value  # type: ignore[no-any-return]


def _is_taken(node: ast.AST) -> bool:
    first = getattr(getattr(node, "value", None), "elts", [None])[:1]
    return any(isinstance(each, ast.Name) and each.id.startswith(TEMPORARY) for each in first)
