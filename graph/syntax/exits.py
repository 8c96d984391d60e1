"""Leaving every loop by `break`, so that a loop is one statement after which the next one runs."""

import ast
from collections.abc import Sequence
from typing import Any

from opswitch.graph.syntax.trees import LOOPS, SCOPES, blocks_of, parsed, replaced, walk

#: The variables that hold what the function is about to return, and whether it is.
RESULT, RETURNING = "_opswitch_result", "_opswitch_returning"

_RETURN = f"{RESULT}, {RETURNING} = VALUE, True"


def without_exits(body: Sequence[ast.stmt], in_loop: bool = False) -> list[ast.stmt]:
    """No loop has an `else`, nor a `return` unless a handler or a context manager lies between."""
    return [each for statement in body for each in _statement(statement, in_loop)]


def _statement(node: Any, in_loop: bool) -> list[ast.stmt]:
    if isinstance(node, ast.Return) and in_loop:
        value = node.value or parsed("None", node).value
        return [parsed(_RETURN, node, VALUE=value), parsed("break", node)]
    if isinstance(node, SCOPES) and isinstance(node, ast.stmt):
        return [node]
    if not isinstance(node, LOOPS):
        return [with_blocks(node, lambda block: without_exits(block, in_loop))]
    before, after = list[ast.stmt](), without_exits(node.orelse, in_loop)
    if node.orelse:
        flag = f"_opswitch_broke{node.lineno}"
        before.append(parsed(f"{flag} = False", node))
        node = replaced(node, body=_flagging_breaks(node.body, flag), orelse=[])
        after = [parsed(f"if not {flag}:\n ELSE", node, ELSE=after)]
    returns = _has_return(node) and (in_loop or not has_guarded_return(node))
    if returns:
        before += [] if in_loop else [parsed(f"{RETURNING} = False", node)]
        leave = "break" if in_loop else f"return {RESULT}"
        # Each path then knows the flag again, which a region has made a number of the graph.
        text = f"if {RETURNING}:\n {RETURNING} = True\n {leave}\nelse:\n {RETURNING} = False"
        after.insert(0, parsed(text, node))
    return [*before, replaced(node, body=without_exits(node.body, returns)), *after]


def with_blocks(node: Any, convert: Any) -> Any:
    """The statement with each list of statements under it converted."""
    fields = {k: convert(v) for k in ("body", "orelse", "finalbody") if (v := getattr(node, k, ()))}
    for name in ("handlers", "cases"):
        if parts := getattr(node, name, ()):
            fields[name] = [replaced(each, body=convert(each.body)) for each in parts]
    return replaced(node, **fields) if fields else node


def _flagging_breaks(body: Sequence[ast.stmt], flag: str) -> list[ast.stmt]:
    def flagged(node: Any) -> list[ast.stmt]:
        if isinstance(node, ast.Break):
            return [parsed(f"{flag} = True", node), node]
        if isinstance(node, LOOPS):
            return [replaced(node, orelse=_flagging_breaks(node.orelse, flag))]
        is_closed = isinstance(node, SCOPES)
        return [node if is_closed else with_blocks(node, lambda x: _flagging_breaks(x, flag))]

    return [each for statement in body for each in flagged(statement)]


def _has_return(node: ast.AST) -> bool:
    return any(isinstance(each, ast.Return) for each in walk(node, SCOPES))


def has_guarded_return(node: ast.AST) -> bool:
    """Whether code of a `try` or a `with` could cancel a `return`, or a loop's `break`, in it."""
    guards = (x for x in walk(node, SCOPES) if isinstance(x, ast.Try | ast.TryStar | ast.With))
    return any(map(_has_return, guards))


def leaves_its_block(node: ast.AST, in_loop: bool = False) -> bool:
    if isinstance(node, ast.Return | ast.Yield | ast.YieldFrom | ast.Await):
        return True
    if isinstance(node, ast.Break | ast.Continue):
        return not in_loop
    body = blocks_of(node)[0] if isinstance(node, LOOPS) else ()
    return not isinstance(node, SCOPES) and any(
        leaves_its_block(child, in_loop or child in body) for child in ast.iter_child_nodes(node)
    )
