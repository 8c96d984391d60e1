"""Walking and building syntax trees."""

import ast
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda, ast.GeneratorExp)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp)
LOOPS = (ast.For, ast.While)
_LOCATION = ("lineno", "col_offset", "end_lineno", "end_col_offset")
# They run through a generator expression before they return.
_CONSUMERS = ("sum", "min", "max", "any", "all", "list", "tuple", "sorted")


def walk(node: ast.AST, stop: tuple[type, ...]) -> Iterator[ast.AST]:
    """The node and those under it, but not what lies under a node of the kinds in `stop`."""
    yield node
    for child in () if isinstance(node, stop) else ast.iter_child_nodes(node):
        yield from walk(child, stop)


def has(node: ast.AST, *kinds: type) -> bool:
    return any(isinstance(each, kinds) for each in ast.walk(node))


@lru_cache(maxsize=4096)
def _template(text: str) -> ast.stmt:
    return ast.parse(text).body[0]


def parsed(text: str, place: ast.AST, **parts: Any) -> Any:
    """The statement in `text`, with these expressions and lists of statements for their names."""
    location = {name: getattr(place, name) for name in _LOCATION}

    def filled(node: Any) -> Any:
        if type(node) is list:
            made = [filled(each) for each in node]
            return [x for each in made for x in (each if type(each) is list else [each])]
        if not isinstance(node, ast.AST):
            return node
        name = node.value if type(node) is ast.Expr else node
        if type(name) is ast.Name and name.id in parts:
            return parts[name.id] or ast.Pass(**location)
        fields = {key: filled(value) for key, value in ast.iter_fields(node)}
        return type(node)(**fields, **(location if hasattr(node, "lineno") else {}))

    return filled(_template(text))


def replaced(node: Any, **fields: Any) -> Any:
    made = ast.AST.__new__(type(node))
    vars(made).update(vars(node), **fields)
    return made


def bound_by(node: ast.AST) -> set[str]:
    found = set()
    for each in walk(node, SCOPES + COMPREHENSIONS):
        if isinstance(each, ast.Name):
            found |= set() if isinstance(each.ctx, ast.Load) else {each.id}
        elif isinstance(each, ast.alias):
            found.add(each.asname or each.name.partition(".")[0])
        elif isinstance(each, (*COMPREHENSIONS, ast.GeneratorExp)):
            found |= {x.target.id for x in ast.walk(each) if isinstance(x, ast.NamedExpr)}
        elif type(name := getattr(each, "name", None) or getattr(each, "rest", None)) is str:
            found.add(name)
    return found


def reads(node: ast.AST) -> list[ast.Name]:
    found = []
    for each in ast.walk(node):
        if isinstance(each, ast.Name) and not isinstance(each.ctx, ast.Store):
            found.append(each)
        elif isinstance(each, ast.AugAssign) and isinstance(each.target, ast.Name):
            found.append(each.target)
    return found


def blocks_of(node: Any) -> list[list[ast.stmt]]:
    """The lists of statements right under a statement, other than a function's or a class's."""
    if isinstance(node, SCOPES):
        return []
    parts = [*getattr(node, "handlers", ()), *getattr(node, "cases", ())]
    own = [getattr(node, name, None) for name in ("body", "orelse", "finalbody")]
    return [each for each in (*own, *(part.body for part in parts)) if each]


def seen_by_others(body: ast.AST) -> set[str]:
    """The names that an inner function may read later, or that numexpr may find in a text."""
    calls = [each for each in ast.walk(body) if isinstance(each, ast.Call)]
    spent = [x for call in calls if getattr(call.func, "id", "") in _CONSUMERS for x in call.args]
    scopes = [
        each
        for each in ast.walk(body)
        if isinstance(each, SCOPES) and not (isinstance(each, ast.GeneratorExp) and each in spent)
    ]
    names = {x.id for scope in scopes for x in ast.walk(scope) if isinstance(x, ast.Name)}
    given = [x for each in calls for x in each.args]
    texts = [x.value for x in given if isinstance(x, ast.Constant) and type(x.value) is str]
    return names.union(*(re.findall(r"\w+", text) for text in texts))


def parameters_of(function: ast.FunctionDef | ast.Lambda) -> set[str]:
    return {each.arg for each in ast.iter_child_nodes(function.args) if isinstance(each, ast.arg)}
