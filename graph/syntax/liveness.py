"""Which variables may still be read at each statement, before they are assigned again."""

import ast
from collections.abc import Sequence, Set
from typing import Any, NamedTuple

from opswitch.graph.syntax.trees import LOOPS, blocks_of, reads

Names = frozenset[str]

_NONE: Names = frozenset()


class _Jumps(NamedTuple):
    """What is live where `break` and `continue` lead, and in the handlers around a statement."""

    after_loop: Names
    at_head: Names
    in_handlers: Names


class Liveness:
    """`after` has the names for each statement, and `at_head` those for each pass of a loop."""

    def __init__(
        self, body: Sequence[ast.stmt], at_end: Set[str] = _NONE, in_handlers: Names = _NONE
    ) -> None:
        """`at_end` is live however the body is left."""
        self.after: dict[ast.stmt, Names] = {}
        self.at_head: dict[ast.stmt, Names] = {}
        live = frozenset(at_end)
        self._block(body, live, _Jumps(live, live, in_handlers))

    def inside(self, node: ast.stmt, at_end: Names, in_handlers: Names) -> tuple[Names, Names]:
        """The same two arguments for a block under one of the body's statements."""
        live = self.after[node] | at_end | self.at_head.get(node, _NONE)
        return (
            (live, in_handlers) if isinstance(node, (ast.If, *LOOPS)) else (live | _read(node),) * 2
        )

    def _block(self, body: Sequence[ast.stmt], live: Names, jumps: _Jumps) -> Names:
        for node in reversed(body):
            self.after[node] = live = live | jumps.in_handlers
            live = self._before(node, live, jumps) | jumps.in_handlers
        return live

    def _before(self, node: Any, after: Names, jumps: _Jumps) -> Names:
        if isinstance(node, ast.Break | ast.Continue):
            return jumps.after_loop if isinstance(node, ast.Break) else jumps.at_head
        if isinstance(node, ast.Assign):
            return after.difference(*map(_assigned, node.targets)) | _read(node)
        if isinstance(node, ast.If):
            return _read(node.test).union(
                *(self._block(each, after, jumps) for each in (node.body, node.orelse))
            )
        if isinstance(node, LOOPS):
            return self._loop(node, after, jumps)
        # An error may lead from anywhere in a `try` or a `with` to anywhere else, or past it.
        anywhere = after | _read(node)
        if blocks := blocks_of(node):
            anywhere |= jumps.after_loop | jumps.at_head
        for each in blocks:
            self._block(each, anywhere, jumps._replace(in_handlers=anywhere))
        return anywhere

    def _loop(self, node: Any, after: Names, jumps: _Jumps) -> Names:
        is_for = isinstance(node, ast.For)
        head = self._block(node.orelse, after, jumps) | _read(node.target if is_for else node.test)
        while True:
            body = self._block(node.body, head, jumps._replace(after_loop=after, at_head=head))
            if (body := body - _assigned(node.target) if is_for else body) <= head:
                self.at_head[node] = head
                return head | _read(node.iter) if is_for else head
            head |= body


def _read(node: ast.AST) -> Names:
    return frozenset(each.id for each in reads(node))


def _assigned(target: ast.AST) -> Names:
    if isinstance(target, ast.Tuple | ast.List):
        return _NONE.union(*map(_assigned, target.elts))
    return frozenset([target.id]) if isinstance(target, ast.Name) else _NONE
