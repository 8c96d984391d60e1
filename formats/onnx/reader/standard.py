"""Standard nodes that have no rule here: by their function bodies, or on `onnx.reference`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from onnx import FunctionProto, NodeProto, TypeProto, defs, helper, shape_inference

from opswitch.dispatch.hooks import Traced
from opswitch.formats.onnx.nodes.table import Rule, rule_of
from opswitch.formats.onnx.nodes.values import known
from opswitch.formats.onnx.reader.body import Body, every_operation
from opswitch.formats.onnx.reader.declared import declared
from opswitch.operators.primitives.foreign import foreign
from opswitch.runtime.errors import InvalidValue
from opswitch.storage import Spec, Tensor
from opswitch.storage.lengths import lengths_in


def _type_of(value: Any, with_lengths: bool) -> TypeProto:
    if value is None or (type(value) is list and not value):
        return TypeProto()
    if type(value) is list:
        return helper.make_sequence_type_proto(_type_of(value[0], False))
    shape = [int(length) if with_lengths else None for length in value.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), shape)


def _with_defaults(node: NodeProto, schema: defs.OpSchema) -> NodeProto:
    copy, given = NodeProto.FromString(node.SerializeToString()), {x.name for x in node.attribute}
    defaults = (x.default_value for name, x in schema.attributes.items() if name not in given)
    copy.attribute.extend(each for each in defaults if each.name)
    return copy


class StandardFunction:
    """A body may depend on the types of the inputs, so it is asked for when those are known."""

    def __init__(
        self,
        node: NodeProto,
        schema: defs.OpSchema,
        parse: Callable[[FunctionProto, NodeProto, Sequence[bool]], Body],
    ) -> None:
        self._node, self._schema = _with_defaults(node, schema), schema
        self._parse = parse
        self._bodies: dict[tuple[bytes, ...], Body | None] = {}

    def rule(self) -> Rule:
        return rule_of(self._run)._replace(converters=[lambda value: value] * len(self._node.input))

    def _run(self, *inputs: Any, run_body: Callable[..., tuple[Any, ...]]) -> tuple[Any, ...]:
        inputs += (None,) * (len(self._node.input) - len(inputs))
        for with_lengths in (False, True):
            types = tuple(_type_of(each, with_lengths).SerializeToString() for each in inputs)
            if types not in self._bodies:
                self._bodies[types] = self._body(types, [each is not None for each in inputs])
            if body := self._bodies[types]:
                return run_body(body, {}, *(x for x in inputs if x is not None))
        raise InvalidValue("the standard has no function body for these inputs and attributes")

    def _body(self, types: Sequence[bytes], given: Sequence[bool]) -> Body | None:
        schema: Any = self._schema
        if schema.has_function:
            found = schema.get_function_with_opset_version(max(schema.function_opset_versions))
        else:
            try:
                found = schema.get_context_dependent_function_with_opset_version(
                    max(schema.context_dependent_function_opset_versions),
                    self._node.SerializeToString(),
                    types,
                )
            except Exception as error:
                raise InvalidValue(str(error)) from None
        function = FunctionProto.FromString(found)
        return self._parse(function, self._node, given) if function.node else None


class Reference(NamedTuple):
    """A serialized node, which runs on `onnx.reference`."""

    node: bytes
    opsets: tuple[tuple[str, int], ...]


def _evaluated(reference: Reference, *inputs: Tensor) -> Any:
    """`inputs` are those that are there."""
    node, evaluator = _evaluator(reference)
    try:
        return evaluator.run(None, dict(zip(filter(None, node.input), inputs, strict=True)))
    except Exception as error:
        raise InvalidValue(f"onnx.reference failed on {node.op_type}: {error}") from error


@cache
def _evaluator(reference: Reference) -> tuple[NodeProto, Any]:
    # It takes as long to import as all the rest of `onnx`.
    from onnx.reference import ReferenceEvaluator

    node = NodeProto.FromString(reference.node)
    inputs, outputs = (
        [helper.make_empty_tensor_value_info(name) for name in dict.fromkeys(names) if name]
        for names in (node.input, node.output)
    )
    graph = helper.make_graph([node], "node", inputs, outputs)
    return node, ReferenceEvaluator(graph, opsets=dict(reference.opsets))


def reference_rule(
    node: NodeProto, schema: defs.OpSchema, opsets: Mapping[str, int]
) -> Rule | None:
    reference = Reference(node.SerializeToString(), tuple({"": 1, **opsets}.items()))
    try:
        _evaluator(reference)
    except Exception:
        return None
    # It is not folded, so that plans show that it runs.
    return rule_of(partial(_on_reference, reference, schema), folds=False)


def nodes_on_reference(body: Body) -> Iterator[tuple[str, str]]:
    """The name and the operator of each, with those of the subgraphs."""
    for operation in every_operation(body):
        if getattr(operation.rule.run, "func", None) is _on_reference:
            yield operation.labels["name"], operation.op_type


def _on_reference(reference: Reference, schema: defs.OpSchema, /, *inputs: Tensor) -> Any:
    node, present = _evaluator(reference)[0], [each for each in inputs if each is not None]
    results = _inferred(node, schema, present)
    if results is None:
        present = known(present)
        results = [Spec((0,), np.float32) for name in node.output if name]
    why = f"the ONNX node {node.op_type} has no operator here, so it runs on onnx.reference"
    found = iter(foreign(*present, run=partial(_evaluated, reference), why=why, results=results))
    return tuple(next(found) if name else None for name in node.output)


def _inferred(node: NodeProto, schema: defs.OpSchema, inputs: Sequence[Tensor]) -> Any:
    """The results' Specs, if a trace needs them and they follow from those of the inputs."""
    if not any(isinstance(x, Traced) for x in inputs) or lengths_in([x.shape for x in inputs]):
        return None
    types = {x: _type_of(y, True) for x, y in zip(filter(None, node.input), inputs, strict=True)}
    try:
        found = shape_inference.infer_node_outputs(schema, node, types)
        results = [declared(helper.make_value_info(x, found[x])) for x in node.output if x]
    except Exception:
        return None
    specs = [each.spec({}) for each in results]
    return specs if all(specs) else None
