"""The syntax tree of a function, if its file still holds the code that is running, and back."""

import __future__

import ast
import linecache
import warnings
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import CellType, CodeType, FunctionType
from typing import NamedTuple

from opswitch.graph.syntax.trees import parsed, replaced

_FUTURE_FLAGS = __future__.annotations.compiler_flag


class Source(NamedTuple):
    """`class_name` is that of the innermost class around it, by which private names are mangled."""

    node: ast.FunctionDef | ast.Lambda
    class_name: str | None
    flags: int

    @property
    def body(self) -> list[ast.stmt]:
        body = self.node.body
        return body if isinstance(body, list) else [parsed("return X", body, X=body)]


def cells_of(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if type(each) is CodeType:
            yield from codes_in(each)


@lru_cache(maxsize=8)
def _compiled(text: str, path: str, flags: int, statement: int | None) -> frozenset[CodeType]:
    body = ast.parse(text, path).body
    module = ast.Module(body if statement is None else [body[statement]], [])
    flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    return frozenset(codes_in(compile(module, path, "exec", flags, dont_inherit=True)))


def source_of(code: CodeType, namespace: dict[str, object]) -> Source | None:
    """The lines that were read earlier may be the right ones, or else those on disk now."""
    if (found := _source_of(code, namespace)) is None:
        linecache.checkcache(code.co_filename)
    return found or _source_of(code, namespace)


def _source_of(code: CodeType, namespace: dict[str, object]) -> Source | None:
    path, flags = code.co_filename, code.co_flags & _FUTURE_FLAGS
    text = "".join(linecache.getlines(path, namespace))
    try:
        with warnings.catch_warnings(action="ignore"):
            for position, statement in enumerate(ast.parse(text, path).body):
                for node, class_name in _functions(statement, None):
                    # A notebook compiles each statement of a cell alone, which can change the code.
                    if _is_at(node, code) and any(
                        code in _compiled(text, path, flags, each) for each in (None, position)
                    ):
                        return Source(node, class_name, flags)
    except (SyntaxError, ValueError):
        pass
    return None


def _functions(
    node: ast.AST, class_name: str | None
) -> Iterator[tuple[ast.FunctionDef | ast.Lambda, str | None]]:
    """Inner ones come first."""
    for child in ast.iter_child_nodes(node):
        is_in_class = isinstance(node, ast.ClassDef) and child in node.body
        yield from _functions(child, node.name if is_in_class else class_name)  # type: ignore[attr-defined]
    if isinstance(node, ast.FunctionDef | ast.Lambda):
        yield node, class_name


def _is_at(node: ast.FunctionDef | ast.Lambda, code: CodeType) -> bool:
    if isinstance(node, ast.FunctionDef):
        first = min([node.lineno, *(each.lineno for each in node.decorator_list)])
        return (node.name, first) == (code.co_name, code.co_firstlineno)
    if ("<lambda>", node.lineno) != (code.co_name, code.co_firstlineno):
        return False
    # Several may share a line, so the instructions must come from this one's columns.
    start, end = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
    spans = [((a, c), (b, d)) for a, b, c, d in code.co_positions() if c is not None and (c or d)]
    return bool(spans) and all(start <= first and last <= end for first, last in spans)


def compiled_like(
    code: CodeType, source: Source, function: ast.FunctionDef, more_free: Iterable[str] = ()
) -> CodeType:
    """The code of `function`, with the free variables, the class and the name that `code` has.

    A function that is made of it gets its defaults from the original.
    """
    node, name = source.node, "_opswitch_function"
    for each in ast.walk(function.args):
        if isinstance(each, ast.arg):
            each.annotation = None
    bare = replaced(function.args, defaults=[], kw_defaults=[None] * len(function.args.kwonlyargs))
    made = replaced(parsed(f"def {name}():\n BODY", node, BODY=function.body), args=bare)
    if source.class_name:
        made = parsed(f"class {source.class_name}:\n BODY", node, BODY=[made])
    # The class is a local of the outer function, but its name must be looked up as before.
    free = {*more_free, *code.co_freevars} - {"__class__"}
    outer = [parsed(f"global {each}", node) for each in {source.class_name or name} - free]
    made = parsed(f"def _opswitch_outer({', '.join(free)}):\n BODY", node, BODY=[*outer, made])
    module = compile(
        ast.Module([made], []), code.co_filename, "exec", source.flags, dont_inherit=True
    )
    found = next(each for each in codes_in(module) if each.co_name == name)
    return renamed(found, found.co_qualname, code)


def renamed(code: CodeType, prefix: str, original: CodeType) -> CodeType:
    """So that tracebacks, and the functions that it defines, have the user's own names."""
    constants = [renamed(x, prefix, original) if type(x) is CodeType else x for x in code.co_consts]
    return code.replace(
        co_name=original.co_name if code.co_qualname == prefix else code.co_name,
        co_qualname=code.co_qualname.replace(prefix, original.co_qualname, 1),
        co_consts=tuple(constants),
    )
