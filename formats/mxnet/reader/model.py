"""A checkpoint as a compiled function."""

import os
from collections.abc import Mapping, Sequence

from opswitch.formats.files import FilePath, Names, listed_names
from opswitch.formats.mxnet.reader.binding import bind
from opswitch.formats.mxnet.reader.builder import Builder, named_outputs
from opswitch.formats.mxnet.reader.network import Network
from opswitch.formats.mxnet.reader.params import load_params
from opswitch.formats.mxnet.reader.symbol import read_symbol
from opswitch.formats.mxnet.reader.vocabulary import for_inference
from opswitch.graph.compile.compiled import Compiled, as_model
from opswitch.graph.tuning.tuner import Tune
from opswitch.runtime.errors import citing
from opswitch.storage import Tensor

Part = FilePath | Mapping[str, Tensor]
Params = Part | Sequence[Part] | None


def load_mxnet(
    symbol: FilePath,
    params: Params = None,
    *,
    inputs: Names = None,
    outputs: Names = None,
    tune: Tune = False,
) -> Compiled:
    """Load an MXNet checkpoint for inference, as a compiled function.

    symbol: the path of the `-symbol.json` file.
    params: the path of the `.params` file, or arrays by name, with or without `arg:` and `aux:`.
        A list of several of these is merged.
    inputs: the variables that each call supplies, in order. Default: those that are no parameters.
    outputs: the nodes to return in place of the model's own outputs, such as "fc1" or "fc1_output".
    tune: as for `compile`.
    """
    return as_model(load_network(symbol, params, inputs, outputs), tune)


def load_network(
    symbol: FilePath, params: Params = None, inputs: Names = None, outputs: Names = None
) -> Network:
    input_names, output_names = listed_names("inputs", inputs), listed_names("outputs", outputs)
    nodes, heads = read_symbol(symbol)
    place = f"symbol file '{os.fsdecode(symbol)}'"
    with citing(place):
        nodes = list(map(for_inference, nodes))
        builder = Builder(nodes, named_outputs(nodes, output_names) if output_names else heads)
    parts = () if params is None else params if isinstance(params, list | tuple) else (params,)
    arrays = [part if isinstance(part, Mapping) else load_params(part) for part in parts]
    with citing(place):
        network = bind(builder, arrays, input_names)
    network.source = os.fsdecode(symbol)
    return network
