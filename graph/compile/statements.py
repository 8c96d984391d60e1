"""A function rewritten so that any run of its statements can be handed to a graph.

The *driver* is the function itself, with a test before each statement: has a graph just done this?
Each statement is also a function of its own, which shares the driver's variables through cells. To
a trace those cells are like any others, so a run of statements needs no arguments and no results.
"""

import ast
import inspect
import re
from collections.abc import Iterable, Sequence
from types import CodeType
from typing import Any

import attrs

from opswitch.graph.compile.flattening import Flattener
from opswitch.graph.syntax.exits import leaves_its_block, with_blocks, without_exits
from opswitch.graph.syntax.liveness import Liveness, Names
from opswitch.graph.syntax.marking import READ_THE_FRAME, Marker
from opswitch.graph.syntax.source import Source, codes_in, compiled_like, renamed
from opswitch.graph.syntax.trees import (
    LOOPS,
    SCOPES,
    bound_by,
    parameters_of,
    parsed,
    replaced,
    seen_by_others,
)
from opswitch.graph.tracing.control.marks import Hooks

#: The driver's free variable that holds its `Parts`.
HOOKS = "_opswitch"
#: The driver's function whose closure has the cells.
HOLDER = "_opswitch_statements"

# A loop goes on as written if nothing was compiled in this many iterations.
_TRIED_ITERATIONS = 3

_GUARDED = """
if _opswitch_skip:
    _opswitch_skip -= 1
elif _opswitch_starts[{0}] and (_opswitch_skip := _opswitch.run({0}, _opswitch_statements)):
    _opswitch_skip -= 1
else:
    STATEMENT
"""
_BEFORE_LOOP = "_opswitch_on{0}, _opswitch_n{0}, _opswitch_m{0} = True, 0, _opswitch.tally[0]"
_ITERATION = """
if _opswitch_on{0}:
    _opswitch_n{0} += 1
    _opswitch_on{0} = _opswitch_n{0} < {1} or _opswitch.tally[0] != _opswitch_m{0}
    IN_PARTS
else:
    AS_WRITTEN
"""


@attrs.define
class Statement:
    """`end` is the number of the first one after it that no run can include.

    live: the variables that may be read after it.
    code: that of its own function, or None if it leaves its block, as `return` does.
    marked: the same with its loops and branches marked, once a trace has asked for that.
    blocks: the numbers of the statements in each block under it.
    """

    node: ast.stmt
    live: Names
    end: int = 0
    code: CodeType | None = None
    marked: CodeType | None = None
    blocks: list[range] = attrs.Factory(list)
    binds: set[str] = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        self.binds = bound_by(self.node)


class _Normalizer(ast.NodeTransformer):
    """Removes what could not stand in a function of its own, or in two places."""

    def __init__(self, first_parameter: str | None) -> None:
        self.declared: dict[type, set[str]] = {ast.Global: set(), ast.Nonlocal: set()}
        self._first = first_parameter

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, SCOPES):
            return node
        if isinstance(node, ast.Global | ast.Nonlocal):
            self.declared[type(node)].update(node.names)
            return ast.copy_location(ast.Pass(), node)
        if isinstance(node, ast.AnnAssign):
            made = ast.Assign([node.target], node.value) if node.value else ast.Pass()
            node = ast.copy_location(made, node)
        is_super = isinstance(node, ast.Call) and getattr(node.func, "id", "") == "super"
        if is_super and self._first and not getattr(node, "args", ()):
            return parsed(f"super(__class__, {self._first})", node).value
        return self.generic_visit(node)


def _following_calls(node: Any, number: int) -> Any:
    """In which a helper that has a break is split in turn."""
    if isinstance(node, list):
        return [_following_calls(each, number) for each in node]
    if not isinstance(node, ast.AST) or isinstance(node, (*SCOPES[:-1], ast.Name, ast.Constant)):
        return node
    blocks = (
        ("body", "orelse", "finalbody", "handlers", "cases") if isinstance(node, ast.stmt) else ()
    )
    fields = {k: _following_calls(v, number) for k, v in ast.iter_fields(node) if k not in blocks}
    if isinstance(node, ast.Call):
        fields["func"] = parsed(f"{HOOKS}.callee({number}, F)", node.func, F=fields["func"]).value
    return replaced(node, **fields)


class Rewritten:
    """`driver` is None if the function cannot be split. `top` numbers its outermost block."""

    def __init__(self, code: CodeType, source: Source) -> None:
        self.statements: list[Statement] = []
        self.driver: CodeType | None = None
        if not READ_THE_FRAME.isdisjoint(code.co_names) or code.co_flags & inspect.CO_COROUTINE:
            return
        node, parameters = source.node, code.co_varnames[: code.co_argcount]
        normalizer = _Normalizer(
            parameters[0] if parameters and "__class__" in code.co_freevars else None
        )
        whole = ast.Module(without_exits(normalizer.visit(ast.Module(source.body, [])).body), [])
        self._code, self._source = code, source
        self._declared = normalizer.declared
        self._shared = seen_by_others(whole).union(*self._declared.values(), code.co_freevars)
        assigned = {x.target.id for x in ast.walk(whole) if isinstance(x, ast.NamedExpr)}
        names = bound_by(whole) | parameters_of(node)
        if any(name.startswith("__") for name in names):
            return
        rebound = {name for x in ast.walk(whole) if isinstance(x, ast.Nonlocal) for name in x.names}
        self._flattener = Flattener(names.difference(assigned, rebound, *self._declared.values()))
        self.top, driver = self._block(whole.body, frozenset(), frozenset())
        self._compile(driver)

    def unread_after(self, run: range) -> set[str]:
        """The variables whose values, as this run leaves them, nothing can read."""
        bound = set[str]().union(*(self.statements[number].binds for number in run))
        return bound - self.statements[run[-1]].live - self._shared

    def marked(self, number: int) -> CodeType:
        statement, marker = self.statements[number], Marker(self._code.co_filename)
        if statement.marked is None:
            assert statement.code is not None
            variables = {*statement.code.co_freevars}
            body = marker.function_body([statement.node], variables, self._shared, statement.live)
            function = self._function(number, body)
            made = compiled_like(statement.code, self._source, function)
            statement.marked = marker.linked(made, Hooks)
        return statement.marked

    def _block(
        self, body: Iterable[ast.stmt], live: Names, in_handlers: Names
    ) -> tuple[range, list[ast.stmt]]:
        """`live` are the variables that may be read after it, however it is left."""
        nodes = [each for statement in body for each in self._flattener.statement(statement)]
        numbers = range(len(self.statements), len(self.statements) + len(nodes))
        liveness = Liveness(nodes, live, in_handlers)
        self.statements += [Statement(node, liveness.after[node]) for node in nodes]
        end, driver = numbers.stop, list[ast.stmt]()
        for number in reversed(numbers):
            statement = self.statements[number]
            statement.end = end = number if leaves_its_block(statement.node) else end
        for number, node in zip(numbers, nodes, strict=True):
            inside = liveness.inside(node, live, in_handlers)
            made = self._in_parts(number, _following_calls(node, number), inside)
            is_fixed = self.statements[number].end == number
            driver += made if is_fixed else [parsed(_GUARDED.format(number), node, STATEMENT=made)]
        return numbers, driver

    def _in_parts(self, number: int, node: Any, inside: tuple[Names, Names]) -> list[ast.stmt]:
        def block(body: Sequence[ast.stmt]) -> list[ast.stmt]:
            numbers, driver = self._block(body, *inside)
            self.statements[number].blocks.append(numbers)
            return driver

        if type(node) in SCOPES:
            return [node]
        if isinstance(node, ast.While):
            test = self.statements[number].node.test  # type: ignore[attr-defined]
            leave = parsed("if TEST: pass\nelse: break", test, TEST=test)
            node = replaced(node, test=parsed("True", test).value, body=[leave, *node.body])
        made = with_blocks(node, block)
        if not isinstance(node, LOOPS):
            return [made]
        text = _ITERATION.format(number, _TRIED_ITERATIONS)
        body = [parsed(text, node, IN_PARTS=made.body, AS_WRITTEN=node.body)]
        return [parsed(_BEFORE_LOOP.format(number), node), replaced(made, body=body)]

    def _declarations(self, kind: str, names: Iterable[str], place: ast.AST) -> list[ast.stmt]:
        return [parsed(f"{kind} {name}", place) for name in sorted(names)]

    def _function(self, number: int, body: Sequence[ast.stmt]) -> Any:
        statement, globals_ = self.statements[number], self._declared[ast.Global]
        declarations = [
            *self._declarations("global", globals_, statement.node),
            *self._declarations("nonlocal", statement.binds - globals_, statement.node),
        ]
        return parsed(
            f"def _opswitch_s{number}():\n BODY", statement.node, BODY=[*declarations, *body]
        )

    def _compile(self, body: list[ast.stmt]) -> None:
        code, node, declared = self._code, self._source.node, self._declared
        functions = [
            self._function(number, [each.node])
            for number, each in enumerate(self.statements)
            if each.end > number
        ]
        prelude = [
            *self._declarations("global", declared[ast.Global], node),
            *self._declarations("nonlocal", declared[ast.Nonlocal], node),
            parsed(f"def {HOLDER}():\n BODY", node, BODY=functions),
            parsed(f"_opswitch_skip, _opswitch_starts = 0, {HOOKS}.starts", node),
        ]
        made = parsed("def _opswitch_driver():\n BODY", node, BODY=[*prelude, *body])
        self.driver = compiled_like(code, self._source, replaced(made, args=node.args), [HOOKS])
        for each in codes_in(self.driver):
            if found := re.fullmatch(r"_opswitch_s(\d+)", each.co_name):
                self.statements[int(found[1])].code = renamed(each, each.co_qualname, code)
