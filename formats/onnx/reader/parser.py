"""From a model's graphs and functions to `Body`s."""

import itertools
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, checker, defs, helper

from opswitch.formats.onnx import annotations, nodes  # noqa: F401 - fills the table
from opswitch.formats.onnx.nodes.table import Rule, rule_for, rule_of
from opswitch.formats.onnx.reader import custom, halves, notes, qdq, version_1
from opswitch.formats.onnx.reader.body import Body, Operation, every_operation, needed_in_order
from opswitch.formats.onnx.reader.declared import declared
from opswitch.formats.onnx.reader.interpreter import Interpreter
from opswitch.formats.onnx.reader.standard import StandardFunction, reference_rule
from opswitch.formats.onnx.tensors import Stored
from opswitch.runtime.errors import InvalidValue, LimitError, UnknownOperator, citing
from opswitch.storage import Array
from opswitch.storage.casts import constant

OLDEST_OPSET, MAX_NODES, MAX_DEPTH = 7, 200_000, 32
_UNKNOWN = rule_of(lambda: None)


class Scope(NamedTuple):
    """What the nodes of one graph or function see. `bound` are the attributes of the call."""

    names: ChainMap[str, int | None]
    opsets: Mapping[str, int]
    bound: Mapping[str, AttributeProto]
    depth: int = 0
    labels: Mapping[str, Any] = {}

    def find(self, name: str) -> int | None:
        if name and name not in self.names:
            raise InvalidValue(f"it reads {name!r:.200}, which no node, input or initializer gives")
        return self.names[name] if name else None


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    opsets = {_domain(each.domain): each.version for each in imports}
    if not 0 < opsets.get("", 1) <= defs.onnx_opset_version():
        raise InvalidValue(
            f"it uses opset {opsets['']}, and onnx {onnx.__version__} knows those up to "
            f"{defs.onnx_opset_version()}; upgrade that package"
        )
    return opsets


class Parser:
    """Numbers every value of one model, and puts each weight among the interpreter's constants."""

    def __init__(self, stored: Stored, model: onnx.ModelProto, interpreter: Interpreter) -> None:
        self._stored, self._interpreter = stored, interpreter
        self._functions = {(_domain(f.domain), f.name, f.overload): f for f in model.functions}
        self._is_annotated = annotations.is_annotated(model)
        self._numbers, self._node_count = itertools.count(), 0
        self._inputs = set[int | None]()
        self.scope = Scope(ChainMap(), _opsets(model.opset_import), {})

    def graph(self, graph: GraphProto, scope: Scope, outputs: Sequence[str] = ()) -> Body:
        """The graph's names go into `scope`. An input with an initializer is not among `inputs`."""
        for tensor in graph.initializer:
            self._define(scope, tensor.name, self._stored.array(tensor))
        for sparse in graph.sparse_initializer:
            self._define(scope, sparse.values.name, self._stored.densified(sparse))
        weights = set(scope.names.maps[0])
        inputs = [self._define(scope, x.name) for x in graph.input if x.name not in weights]
        self._inputs.update(scope.names[each.name] for each in graph.input)
        operations = self._operations(graph.node, scope)
        results = [] if outputs else [declared(each).spec_if_empty() for each in graph.output]
        return self._body(
            inputs, operations, outputs or [x.name for x in graph.output], scope, results
        )

    def standard_function(self, function: FunctionProto, node: NodeProto, given: Any) -> Body:
        """`given` says of each input of the node whether it is there."""
        opsets = {"": defs.onnx_opset_version(), **_opsets(function.opset_import)}
        scope = Scope(ChainMap(), opsets, {each.name: each for each in node.attribute})
        scope.names.update(dict.fromkeys(function.input))
        present = [name for name, is_given in zip(function.input, given, strict=False) if is_given]
        scope.names.update({name: next(self._numbers) for name in present})
        inputs: Any = [scope.names[name] for name in present]
        operations, self._node_count = self._operations(function.node, scope), 0
        wanted = [x if y else "" for x, y in zip(function.output, node.output, strict=False)]
        return self._body(inputs, operations, wanted, scope, [])

    def _body(
        self,
        inputs: list[int],
        operations: list[Operation],
        names: Sequence[str],
        scope: Scope,
        results: Any,
    ) -> Body:
        with citing("an output"):
            outputs: Any = [*map(scope.find, names)]
        operations = qdq.joined(operations, self._fixed_weight, self._numbers)
        operations = needed_in_order(operations, outputs)
        own = {*inputs, *(value for operation in operations for value in operation.outputs), None}
        read = dict.fromkeys(
            [*(value for operation in operations for value in operation.reads), *outputs]
        )
        return Body(inputs, operations, outputs, [x for x in read if x not in own], results)

    def _fixed_weight(self, number: int | None) -> Any:
        """None for any other value, such as an initializer that a call may replace."""
        is_fixed = number is not None and number not in self._inputs
        return self._interpreter.constants.get(number) if is_fixed else None  # type: ignore[arg-type]

    def _define(self, scope: Scope, name: str, array: Array | None = None) -> int:
        if name in scope.names.maps[0]:
            raise InvalidValue(f"the value {name!r:.200} is defined twice")
        number = scope.names[name] = next(self._numbers)
        if array is not None:
            self._interpreter.constants[number] = array
        return number

    def _operations(self, listed: Sequence[NodeProto], scope: Scope) -> list[Operation]:
        self._node_count += len(listed)
        if self._node_count > MAX_NODES or scope.depth > MAX_DEPTH:
            raise LimitError(
                f"with its functions written out, a model may have {MAX_NODES:,} nodes, nested "
                f"{MAX_DEPTH} deep. A function must not call itself"
            )
        outputs = [[self._define(scope, x) if x else None for x in node.output] for node in listed]
        operations: list[Operation] = []
        for node, made in zip(listed, outputs, strict=True):
            name = node.name or next(filter(None, node.output), "")
            if not all(type(text) is str for text in (name, node.op_type, node.domain)):
                raise InvalidValue(f"the name or operator of node {name!r:.200} is not UTF-8 text")
            with citing(f"node {name!r:.200} ({node.op_type:.200})"):
                labelled = scope._replace(labels={"name": name, **scope.labels})
                operations += self._node(_with_attributes(node, scope.bound), made, labelled)
                if self._is_annotated and not scope.depth:
                    operations += notes.operations_in(node, scope.find)
        return operations

    def _node(
        self, node: NodeProto, outputs: list[int | None], scope: Scope
    ) -> Iterator[Operation]:
        domain, inputs = _domain(node.domain), [*map(scope.find, node.input)]
        while inputs and inputs[-1] is None:
            inputs.pop()
        function = self._functions.get((domain, node.op_type, node.overload))
        if function is not None and not custom.overrides_function(node):
            yield from self._inlined(function, node, inputs, outputs, scope)
            return
        attrs = {each.name: self._attribute(each, scope) for each in node.attribute}
        if (domain, node.op_type) == ("", "Constant"):
            if len(outputs) != 1 or outputs[0] is None:
                raise InvalidValue("it must have one output")
            self._interpreter.constants[outputs[0]] = _constant(attrs)
            return
        _check(node, schema := _schema(node, scope.opsets), scope)
        rule, is_standard = _own_rule(node, inputs, attrs, schema, scope), True
        if rule is None:
            (rule, attrs), is_standard = self._other_rule(node, attrs, schema, scope), False
        inner = [value for each in attrs.values() if type(each) is Body for value in each.captured]
        reads = [value for value in (*inputs, *inner) if value is not None]
        # A user's operator gets its inputs as they are.
        is_typed = is_standard or "run_body" in rule.signature.parameters
        types = halves.types_of(node, schema) if is_typed else None
        yield Operation(
            node.op_type, rule, attrs, inputs, outputs, reads, scope.labels, is_standard, types,
            domain,
        )  # fmt: skip

    def _other_rule(
        self, node: NodeProto, attrs: Any, schema: Any, scope: Scope
    ) -> tuple[Rule, Any]:
        if node.domain == annotations.DOMAIN and node.op_type in version_1.RULES:
            return version_1.RULES[node.op_type], attrs
        # ONNX Runtime has names that our operators also have, with other meanings.
        is_defined = schema is not None or node.domain.startswith("com.microsoft")
        if custom.is_registered(node.op_type, by_a_user=is_defined):
            return custom.rule_and_attributes(node, attrs)
        if schema and (schema.has_function or schema.has_context_dependent_function):
            return StandardFunction(node, schema, self.standard_function).rule(), {}
        rule = schema and reference_rule(node, schema, scope.opsets)
        return (rule, {}) if rule else (_UNKNOWN, attrs)

    def _inlined(
        self, function: FunctionProto, node: NodeProto, inputs: Any, outputs: Any, scope: Scope
    ) -> Iterator[Operation]:
        if len(inputs) > len(function.input) or len(outputs) > len(function.output):
            raise InvalidValue("it has more inputs or outputs than its function")
        names = ChainMap(dict(itertools.zip_longest(function.input, inputs)))
        bound = {each.name: each for each in (*function.attribute_proto, *node.attribute)}
        labels = (
            {**scope.labels, "members": (node.op_type,)}
            if node.domain == annotations.DOMAIN
            else {}
        )
        opsets = {**scope.opsets, **_opsets(function.opset_import)}
        inner = Scope(names, opsets, bound, scope.depth + 1, labels)
        yield from self._operations(function.node, inner)
        identity: Any = rule_for("Identity", 1)
        for name, output in zip(function.output, outputs, strict=False):
            made: Any = [inner.find(name)]
            yield Operation("Identity", identity, {}, made, [output], made, scope.labels, True)

    def _attribute(self, attribute: AttributeProto, scope: Scope) -> Any:
        if attribute.type == AttributeProto.GRAPH:
            inner = Scope(scope.names.new_child(), scope.opsets, scope.bound, scope.depth + 1)
            return self.graph(attribute.g, inner)
        try:
            value = helper.get_attribute_value(attribute)
        except ValueError as error:
            raise InvalidValue(f"attribute {attribute.name!r:.200}: {error}") from None
        if attribute.type in (AttributeProto.INTS, AttributeProto.FLOATS):
            return tuple(value)
        return tuple(map(self._plain, value)) if type(value) is list else self._plain(value)

    def _plain(self, value: Any) -> Any:
        if isinstance(value, onnx.TensorProto):
            return self._stored.array(value)
        if isinstance(value, onnx.SparseTensorProto):
            return self._stored.densified(value)
        if type(value) is bytes:
            return value.decode(errors="replace")
        # This is a copy, as a part of the parsed file would keep the whole file in memory.
        return value if type(value) in (int, float) else None


def _own_rule(
    node: NodeProto, inputs: Any, attrs: MutableMapping[str, Any], schema: Any, scope: Scope
) -> Rule | None:
    """`attrs` gains what the rule takes beside the node's own attributes."""
    domain = _domain(node.domain)
    name = node.op_type if schema or not domain else f"{domain}.{node.op_type}"
    rule = rule_for(name, scope.opsets.get(domain, 1))
    is_contributed = not schema and bool(domain or not defs.has(node.op_type))
    if rule is None or not (is_contributed or rule.fits(len(inputs), attrs)):
        return None
    is_too_new = not (schema or is_contributed)
    if rule.gives_way and (is_too_new or custom.is_registered(node.op_type, by_a_user=True)):
        return None
    if "outputs" in rule.signature.parameters:
        attrs["outputs"] = max(at for at, name in enumerate(("_", *node.output)) if name)
    if isinstance(seed := attrs.get("seed"), int | float):
        attrs["seed"] = np.random.RandomState(hash(seed) % 2**32)
    return rule._replace(refusal=rule.objection(inputs, attrs)) if is_contributed else rule


def _with_attributes(node: NodeProto, bound: Mapping[str, AttributeProto]) -> NodeProto:
    """The node of a function, with the call's attributes in place of those that refer to them."""
    if not any(each.ref_attr_name for each in node.attribute):
        return node
    copy = NodeProto.FromString(node.SerializeToString())
    del copy.attribute[:]
    for each in node.attribute:
        if not each.ref_attr_name or each.ref_attr_name in bound:
            copy.attribute.append(bound[each.ref_attr_name] if each.ref_attr_name else each)
            copy.attribute[-1].name = each.name
    return copy


def _schema(node: NodeProto, opsets: Mapping[str, int]) -> defs.OpSchema | None:
    domain = _domain(node.domain)
    version = min(max(opsets.get(domain, 0), 0), 2**31 - 1)
    return (
        defs.get_schema(node.op_type, version, domain)
        if defs.has(node.op_type, version, domain)
        else None
    )


def _check(node: NodeProto, schema: defs.OpSchema | None, scope: Scope) -> None:
    """Have `onnx` check a standard node's inputs and attributes."""
    if schema is None:
        if not _domain(node.domain) and "" not in scope.opsets:
            raise InvalidValue("it is a standard node, and the model names no standard opset")
        return
    if not schema.domain and scope.opsets[""] < OLDEST_OPSET:
        oldest = _schema(node, {"": OLDEST_OPSET})
        if oldest is None or oldest.since_version != schema.since_version:
            raise InvalidValue(
                f"it has the form of opset {scope.opsets['']}, and those from {OLDEST_OPSET} are "
                "read. onnx.version_converter can bring the model up to date"
            )
    if not (schema.deprecated or any(each.HasField("g") for each in node.attribute)):
        context = checker.C.CheckerContext()
        context.ir_version = onnx.IR_VERSION
        context.opset_imports = {node.domain: schema.since_version}
        try:
            checker.check_node(node, context)
        except (checker.ValidationError, ValueError) as error:
            raise InvalidValue(f"{str(error).partition('==> Context')[0].strip():.1000}") from None


def _constant(attrs: Mapping[str, Any]) -> Array:
    dtypes = {"float": np.float32, "int": np.int64, "string": object}
    for name, value in attrs.items():
        if name in ("value", "sparse_value") and type(value) is np.ndarray:
            return value
        dtype = dtypes.get(str(name).removeprefix("value_").removesuffix("s"))
        if dtype and type(next(iter(np.ravel(value).tolist()), 0)) in (int, float):
            return constant(np.array(value, dtype))  # type: ignore[no-any-return]
    raise InvalidValue(f"it must have a value of numbers, got the attributes {list(attrs)}")


def refuse_unknown(body: Body) -> None:
    unknown: dict[tuple[str, str], Operation] = {}
    for operation in every_operation(body):
        if operation.rule is _UNKNOWN:
            unknown.setdefault((operation.domain, operation.op_type), operation)
        elif operation.rule.refusal:
            raise InvalidValue(f"{operation}: {operation.rule.refusal}")
    if unknown:
        raise UnknownOperator(custom.how_to_register(list(unknown.values())))
