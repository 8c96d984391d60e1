"""`save_onnx`."""

import importlib.metadata
import re
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import partial
from typing import Any

import numpy as np
from onnx import FunctionProto, ModelProto, helper

from opswitch.dispatch.hooks import described
from opswitch.formats.files import FilePath
from opswitch.formats.onnx import annotations
from opswitch.formats.onnx.reader.model import Model
from opswitch.formats.onnx.tensors import Stored
from opswitch.formats.onnx.writer.builder import IR_VERSION, Builder, Wire, element_type
from opswitch.formats.onnx.writer.calls import opsets
from opswitch.formats.onnx.writer.files import checked_target, store
from opswitch.formats.onnx.writer.graphs import GraphWriter
from opswitch.formats.onnx.writer.lengths import for_all_lengths
from opswitch.graph.compile.compiled import Compiled, Unfinished, owning, pipeline_of
from opswitch.graph.compile.pipeline import Pipeline
from opswitch.graph.ir import Argument
from opswitch.graph.tracing import trees
from opswitch.graph.tracing.arguments import is_array
from opswitch.graph.tracing.function import TracedFunction
from opswitch.graph.tracing.recording import Call, Recording
from opswitch.operators.primitives.elementwise import NUMBER
from opswitch.runtime.errors import InvalidType, InvalidValue, OpswitchError, TracingError
from opswitch.storage import Spec
from opswitch.storage.lengths import Length
from opswitch.storage.tensors import as_tensor


def save(model: Any, path: FilePath, examples: tuple[Any, ...], named: dict[str, Any]) -> None:
    if not isinstance(model.func if isinstance(model, partial) else model, Compiled):
        raise InvalidType(
            f"save_onnx takes a compiled function, got {type(model).__name__}; see opswitch.compile"
        )
    target, function, pipeline = checked_target(path), owning(model)[0], pipeline_of(model)
    loaded = function.fn if type(function.fn) is Model else None
    if loaded and not (examples or named):
        examples = loaded.examples()
    args, kwargs = function.parameters.checked(examples, named)
    if loaded:
        # The file must keep the branches that the examples' flags do not choose.
        args = args[: len(loaded.input_names)]
    given, structure = trees.flatten((args, kwargs))
    # Each example is an object of its own, by which the trace's leaves are told apart.
    given = [
        x.view() if isinstance(x, np.ndarray) else copy(x) if is_array(x) else x for x in given
    ]
    leaves = [*map(_described, given)]

    def written(function: TracedFunction) -> Stored:
        trace = partial(_traced, function, given, structure)
        make = partial(_written, function, pipeline, trace, _input_names(function, structure))
        return for_all_lengths(leaves, make, trace)

    try:
        # Unrolled loops come first: their steps keep their notes, and engines fuse them.
        stored = written(function)
    except OpswitchError:
        if pipeline.quantizer or (loaded and not loaded.is_whole):
            raise
        stored = None
    if stored is None and loaded:
        stored = _as_it_was_read(loaded, leaves)
    store(stored or written(TracedFunction(function.fn, function.mode, has_regions=True)), target)


def _described(leaf: Any) -> Any:
    if not is_array(leaf):
        return leaf
    spec = leaf if isinstance(leaf, Spec) else described(as_tensor(leaf))
    if spec.dtype.char in "gG":
        raise InvalidType(f"ONNX has no {spec.dtype}")
    return Spec(spec.shape, spec.dtype, spec.stype)


def _traced(
    function: TracedFunction, given: list[Any], structure: trees.Structure, leaves: list[Any]
) -> tuple[Recording, list[Any]]:
    """The trace at these Specs, and its arguments, with each array's position among the leaves."""
    positions = {id(each): at for at, each in enumerate(given) if is_array(each)}
    call = Call(function.fn, *trees.unflatten(structure, given))._replace(dry=True)
    specs = {key: leaves[at] for key, at in positions.items()}
    recording, match = function.traced_anew(call, lambda place: specs.get(id(place.value)))
    arrays = match.form.arrays
    return recording, [positions[id(x)] if at in arrays else x for at, x in enumerate(match.given)]


def _written(
    function: TracedFunction, pipeline: Pipeline, trace: Callable[..., tuple[Recording, list[Any]]],
    names: list[str], leaves: list[Any], lengths: list[str],
) -> Stored:  # fmt: skip
    with function.lock():
        recording, arguments = trace(leaves)
        specs = [copy(slot.spec) for slot in recording.graph.outputs]
        if type(returned := recording.described(specs)) is Unfinished:
            raise TracingError(
                "its shapes or branches depend on values, so it cannot be saved in int8"
            )
        graph = pipeline.for_saving(recording.graph)
    wires = [Wire(k, x) if isinstance(x, Spec) else x for k, x in zip(names, leaves, strict=True)]
    inputs = [each for each in wires if isinstance(each, Wire)]
    given = [wires[x] if at in recording.form.arrays else x for at, x in enumerate(arguments)]
    results = _named_results(function, returned, [each.name for each in inputs])
    w, functions = Builder(inputs, list(results), is_function=False), list[FunctionProto]()
    writer = GraphWriter(w, graph, functions, annotates=True)
    arrays, outputs = dict(zip(map(id, specs), writer.write(given), strict=False)), []
    for name, result in results.items():
        wire = arrays[id(result)] if isinstance(result, Spec) else writer.as_wire(result)
        w.nodes.append(helper.make_node("Identity", [wire.name], [name], name))
        outputs.append(wire._replace(name=name))
    takes, gives = ([_value_info(each, lengths) for each in side] for side in (inputs, outputs))
    nodes = _needed(w.nodes, list(results))
    model = helper.make_model(
        helper.make_graph(nodes, str(function), takes, gives, w.initializers),
        ir_version=IR_VERSION, opset_imports=opsets(w.nodes), functions=functions,
        producer_name="opswitch", producer_version=importlib.metadata.version("opswitch"),
    )  # fmt: skip
    read = {name for node in model.graph.node for name in annotations.names_read_by(node)}
    unused = [at for at, each in enumerate(model.graph.initializer) if each.name not in read]
    for at in reversed(unused):
        del model.graph.initializer[at]
    annotations.stamp(model, has_notes=True)
    return Stored(model.SerializeToString(), w.weights)


def _needed(nodes: Sequence[Any], outputs: Sequence[str]) -> list[Any]:
    """A node in our own domain stays, as its operator may have effects."""
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if node.domain or node.metadata_props or not wanted.isdisjoint(node.output):
            wanted.update(annotations.names_read_by(node))
            kept.append(node)
    return kept[::-1]


def _input_names(function: TracedFunction, structure: trees.Structure) -> list[str]:
    """A parameter's name, and then the keys that lead into it."""
    names, found = function.parameters.names, []
    for path in trees.paths(structure):
        is_keyword, first, *rest = _keys(path)
        at = -1 if is_keyword == "1" else int(first)
        found.append(
            ".".join([first if at < 0 else names[at] if at < len(names) else f"input{at}", *rest])
        )
    return found


def _keys(path: str) -> list[str]:
    return [each.strip("'\"") for each in re.findall(r"\[(.*?)\](?=\[|$)", path)]


def _named_results(function: TracedFunction, returned: Any, inputs: list[str]) -> dict[str, Any]:
    leaves, structure = trees.flatten(returned)
    paths = [".".join(_keys(path)) for path in trees.paths(structure)]
    names = getattr(function.fn, "output_names", None) or paths
    if len(names) != len(leaves) or len(set(inputs)) < len(inputs):
        raise TracingError("each array that an ONNX model takes or gives needs a name of its own")
    found: dict[str, Any] = {}
    for name, leaf in zip(names, leaves, strict=True):
        name = f"output{name}" if names is paths and (not name or name[0].isdigit()) else name
        while name in inputs or name in found:
            name += "_out"
        if isinstance(leaf, Spec | Argument | NUMBER):
            found[name] = leaf
        elif leaf is not None:
            raise InvalidType(f"an ONNX model gives arrays, and the function returns {leaf!r:.60}")
    if not found:
        raise InvalidType("an ONNX model gives arrays, and the function returns none")
    return found


def _value_info(wire: Wire, lengths: Sequence[str]) -> Any:
    def declared(length: Any) -> int | str | None:
        if type(length) is not Length:
            return int(length)
        by_terms = dict(zip((each.terms for each in length.shapes.lengths), lengths, strict=True))
        return by_terms.get(length.terms)

    shape = [*map(declared, wire.shape)]
    return helper.make_tensor_value_info(wire.name, element_type(wire.dtype), shape)


def _as_it_was_read(loaded: Model, leaves: Sequence[Any]) -> Stored:
    """The nodes of the file that the model came from, for inputs like these."""
    model: ModelProto = loaded.stored.model()
    by_name: Mapping[str, Any] = {each.name: each for each in model.graph.input}
    for name, leaf in zip(loaded.input_names, leaves, strict=False):
        found = loaded.inputs[name][0]
        if found.is_sequence or found.is_optional or len(leaves) != len(loaded.input_names):
            break
        if found.checked(leaf) is not leaf:
            raise InvalidValue(f"input {name!r} must be {found}, got {leaf}")
        by_name[name].CopyFrom(helper.make_tensor_value_info(name, found.element_type, leaf.shape))
    annotations.stamp(model, has_notes=False)
    return Stored(model.SerializeToString(), loaded.stored.arrays)
