"""A copy of a function in which a trace can run each loop and each branch as often as it needs.

    for candidate in HOOKS.enter(site, lambda: (the, variables), iterable):
        with candidate:
            for item in candidate:      # For a loop. Any other statement stands here as it is.
                ...

Unless the trace makes a region of the statement, that runs once, as it would have.
"""

import ast
import dis
import inspect
import re
from collections.abc import Iterable, Sequence, Set
from functools import lru_cache
from types import CodeType
from typing import Any, Literal

import attrs

from opswitch.graph.syntax.exits import (
    has_guarded_return,
    leaves_its_block,
    with_blocks,
    without_exits,
)
from opswitch.graph.syntax.liveness import Liveness, Names
from opswitch.graph.syntax.source import codes_in, compiled_like, source_of
from opswitch.graph.syntax.trees import (
    LOOPS,
    SCOPES,
    bound_by,
    parameters_of,
    parsed,
    replaced,
    seen_by_others,
    walk,
)
from opswitch.runtime.caches import Bounded

#: With these a function would see the variables that are added to it.
READ_THE_FRAME = frozenset(
    ["locals", "vars", "dir", "eval", "exec", "breakpoint", "_getframe", "currentframe"]
)

_PLACEHOLDER = "<opswitch control {}>"
_MARKED = """
for _opswitch_c{0} in HOOKS.enter(SITE, lambda: [{1}], ITERABLE):
    with _opswitch_c{0}:
        BODY
"""
# The built-in functions that would ask a traced value for a real number, or for real truth.
_HOOKED = ("float", "int", "min", "max")
_COUNTED = ("range", "enumerate", "zip", "reversed")
_JUMPS_BACK = {number for name, number in dis.opmap.items() if "BACKWARD" in name or "FOR_" in name}
_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_MOST_KEPT = 1024
_CHOICES = (ast.If, ast.IfExp, ast.BoolOp, ast.Assert, ast.Match)


@attrs.frozen(eq=False)
class Site:
    """One statement that could become a region. Its names are those of the function's variables.

    read_first: those that a pass of a loop may read before it assigns them.
    """

    source: str
    kind: Literal["for", "while", "once"]
    read_first: Names
    at_head: Names
    after: Names


class Marker:
    """`variables` are the function's own and its free ones, and `shared` those that others see."""

    def __init__(self, path: str) -> None:
        self._path = path
        self.sites: list[Site] = []

    def function_body(
        self,
        body: Sequence[ast.stmt],
        variables: Set[str],
        shared: Set[str],
        live: Names = frozenset(),
    ) -> list[ast.stmt]:
        whole = ast.Module(list(body), [])
        if _returns_from_a_branch(whole):
            last = parsed("return", body[-1])
            body = [parsed("for _opswitch_once in (0,):\n BODY", body[0], BODY=[*body, last])]
        body = without_exits(body)
        whole = ast.Module(body, [])
        names = {*variables, *bound_by(whole)} - _declared(whole, ast.Global)
        shared = {*shared, *seen_by_others(whole), *_declared(whole, ast.Nonlocal)}
        return _Function(self, Liveness(body, live), names, frozenset(shared)).block(body)

    def site(self, node: ast.stmt, *fields: Any) -> int:
        self.sites.append(Site(f"{self._path}:{node.lineno}", *fields))
        return len(self.sites) - 1

    def linked(self, code: CodeType, hooks: object) -> CodeType:
        """With the hooks and the sites in the place of the texts that stood for them."""

        def filled(constant: Any) -> Any:
            if type(constant) is CodeType:
                return self.linked(constant, hooks)
            found = type(constant) is str and re.fullmatch(_PLACEHOLDER.format(r"(\d*)"), constant)
            return constant if not found else self.sites[int(found[1])] if found[1] else hooks

        return code.replace(co_consts=tuple(map(filled, code.co_consts)))


class _Function:
    def __init__(
        self, marker: Marker, liveness: Liveness, variables: Set[str], shared: Names
    ) -> None:
        self._marker, self._variables, self._shared = marker, variables, shared
        self._liveness = liveness

    def block(self, body: Iterable[ast.stmt]) -> list[ast.stmt]:
        return [each for statement in body for each in self._statement(statement)]

    def _statement(self, node: Any) -> list[ast.stmt]:
        if isinstance(node, ast.FunctionDef) and can_mark(node):
            names = parameters_of(node)
            outer = self._variables - names - bound_by(ast.Module(node.body, []))
            outer |= _declared(node, ast.Nonlocal)
            return [
                replaced(node, body=self._marker.function_body(node.body, names | outer, outer))
            ]
        if isinstance(node, SCOPES) and isinstance(node, ast.stmt):
            return [node]
        made = with_blocks(_with_hooks(node), self.block)
        if isinstance(node, ast.Raise):
            return [_hook("HOOKS.raising()", node), made]
        if isinstance(node, ast.Assert) and node.msg:
            made = replaced(made, msg=_hook("HOOKS.raising() or X", node, X=node.msg).value)
        is_candidate = isinstance(node, LOOPS) or _chooses(node)
        return [self._marked(node, made) if is_candidate and not leaves_its_block(node) else made]

    def _marked(self, node: Any, made: Any) -> Any:
        kind: Any = {ast.For: "for", ast.While: "while"}.get(type(node), "once")
        first = frozenset[str]() if kind == "once" else Liveness([node]).at_head[node]
        live = first, self._liveness.at_head.get(node, first), self._liveness.after[node]
        number = self._marker.site(node, kind, *(each | self._shared for each in live))
        iterable = _counting(node.iter) if kind == "for" else parsed("None", node).value
        candidate = parsed(f"_opswitch_c{number}", node).value
        if kind == "for":
            made = replaced(made, iter=candidate)
        elif kind == "while":
            test = parsed("if not TEST: break", node.test, TEST=made.test)
            made = parsed(
                "for _opswitch_pass in X:\n BODY", node, X=candidate, BODY=[test, *made.body]
            )
        used = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)} | bound_by(node)
        text = _MARKED.format(number, ", ".join(sorted(used & self._variables)))
        site = _constant(_PLACEHOLDER.format(number), node)
        return _hook(text, node, SITE=site, ITERABLE=iterable, BODY=[made])


_marked: Bounded[tuple[CodeType, str], CodeType] = Bounded(_MOST_KEPT)
_originals: Bounded[CodeType, CodeType] = Bounded(4 * _MOST_KEPT)


def marked(code: CodeType, namespace: dict[str, object], hooks: object) -> CodeType:
    """The code itself, if it has no source or cannot be marked."""
    if (found := _marked.find(key := (code, code.co_filename))) is not None:
        return found
    found, source = code, None if code.co_flags & _ASYNC else source_of(code, namespace)
    if source and can_mark(node := source.node):
        marker, free = Marker(code.co_filename), {*code.co_freevars}
        variables = {*parameters_of(node), *code.co_cellvars, *free}
        body = marker.function_body(source.body, variables, free)
        found = marker.linked(compiled_like(code, source, replaced(node, body=body)), hooks)
        inner = [(each.co_name, each.co_firstlineno, each.co_freevars) for each in codes_in(code)]
        for each in codes_in(found):
            if inner.count(place := (each.co_name, each.co_firstlineno, each.co_freevars)) == 1:
                _originals[each] = [*codes_in(code)][inner.index(place)]
    _marked[key] = found
    return found


def unmarked(code: CodeType) -> CodeType:
    """For a function that a marked one has made, and that outlives the trace."""
    return _originals.find(code) or code


@lru_cache(maxsize=4096)
def has_loop(code: CodeType) -> bool:
    return any(not _JUMPS_BACK.isdisjoint(each.co_code[::2]) for each in codes_in(code))


def can_mark(function: ast.AST) -> bool:
    """Python changes private names, and some functions would see the added variables."""
    names = {getattr(x, "id", None) or getattr(x, "arg", "") or "" for x in ast.walk(function)}
    is_private = any(name.startswith("__") and not name.endswith("__") for name in names)
    names |= {getattr(each, "attr", "") for each in ast.walk(function)}
    return not is_private and names.isdisjoint(READ_THE_FRAME)


def _constant(text: str, place: ast.AST) -> ast.expr:
    return ast.copy_location(ast.Constant(text), place)


def _hook(text: str, place: ast.AST, **parts: Any) -> Any:
    return parsed(text, place, HOOKS=_constant(_PLACEHOLDER.format(""), place), **parts)


def _is_call_of(node: ast.AST, names: Sequence[str]) -> bool:
    return isinstance(node, ast.Call) and getattr(node.func, "id", "") in names


def _with_hooks(node: Any) -> Any:
    """Its own expressions, in which a built-in function may take numbers that are traced."""
    if isinstance(node, list):
        return [x if isinstance(x, ast.stmt) else _with_hooks(x) for x in node]
    if not isinstance(node, ast.AST) or isinstance(node, ast.Name | ast.Constant):
        return node
    made: Any = replaced(node, **{name: _with_hooks(each) for name, each in ast.iter_fields(node)})
    if isinstance(node, ast.Call) and _is_call_of(node, _HOOKED):
        made.func = _hook("HOOKS.built_in(F)", node.func, F=node.func).value
    return made


def _counting(node: Any) -> Any:
    """What a loop runs over, as something that can be indexed where that is possible."""
    if not _is_call_of(node, _COUNTED):
        return _with_hooks(node)
    function = _hook("HOOKS.counting(F)", node.func, F=node.func).value
    arguments = [*map(_counting, node.args)]
    return replaced(node, func=function, args=arguments, keywords=_with_hooks(node.keywords))


def _chooses(node: ast.stmt) -> bool:
    """Whether it asks for the truth of a value, other than in a statement under it."""
    own = [node, *(x for x in ast.iter_child_nodes(node) if isinstance(x, ast.expr))]
    return isinstance(node, _CHOICES) or any(
        isinstance(each, _CHOICES) or (isinstance(each, ast.Compare) and len(each.ops) > 1)
        for part in own[1:]
        for each in ast.walk(part)
    )


def _returns_from_a_branch(body: ast.Module) -> bool:
    branches = (x for x in walk(body, SCOPES) if isinstance(x, (ast.If, *LOOPS)))
    returns = any(isinstance(x, ast.Return) for each in branches for x in walk(each, SCOPES))
    returns = returns or any(isinstance(x, ast.Return) and _chooses(x) for x in body.body)
    yields = any(isinstance(x, ast.Yield | ast.YieldFrom) for x in walk(body, SCOPES))
    return returns and not (yields or has_guarded_return(body))


def _declared(node: ast.AST, kind: type) -> set[str]:
    statements = [x for each in ast.iter_child_nodes(node) for x in walk(each, SCOPES)]
    return {name for each in statements if isinstance(each, kind) for name in each.names}  # type: ignore[attr-defined]
