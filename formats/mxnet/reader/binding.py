"""Telling a symbol's inputs from its parameters, and checking the parameters against it."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from opswitch.formats.mxnet.nodes.arrays import as_dtype
from opswitch.formats.mxnet.reader.builder import Builder, Use
from opswitch.formats.mxnet.reader.expectations import Pattern, declared_shape, fits
from opswitch.formats.mxnet.reader.gates import joined_gates
from opswitch.formats.mxnet.reader.input_types import input_types
from opswitch.formats.mxnet.reader.network import Network
from opswitch.formats.mxnet.reader.symbol import Node
from opswitch.operators.define import checks
from opswitch.runtime.errors import InvalidOption, InvalidType, InvalidValue, citing, nearest
from opswitch.storage import Array, Tensor
from opswitch.storage.tensors import as_tensor

# An error lists this many problems, and counts the rest.
_MOST_LISTED = 20

_PARAMETER_NAME = re.compile(r"(weight|bias|gamma|beta|(moving|running)_(mean|var))$")


def bind(
    builder: Builder, params: Sequence[Mapping[str, Tensor]], inputs: Sequence[str] | None
) -> Network:
    stored = _without_prefixes(params)
    stored |= joined_gates(stored, builder.variables)
    if inputs is None:
        inputs = _as_numbered([x for x in builder.variables if _is_input(builder, x, stored)])
    fed = Counter(inputs)
    for name, count in fed.items():
        if name not in builder.variables or count > 1:
            raise InvalidOption(
                f"'inputs' must name variables that the outputs need, each once, got {name!r}."
                f"{nearest(name, builder.variables.keys() - inputs)}"
            )
    needed = {name: builder.uses[name] for name in builder.variables if name not in fed}
    parameters = {
        name: _usable(name, stored[name], uses) for name, uses in needed.items() if name in stored
    }
    problems = []
    if missing := [repr(name) for name in needed if name not in stored]:
        cause = "no .params file was given, so " * (not params)
        problems.append(f"{cause}these parameters are missing: {_listed(missing, ', ')}")
        if unused := [name for name in stored if name not in builder.variables]:
            problems.append(f"{len(unused)} given ones are not used, such as {unused[0]!r}")
    for name, array in parameters.items():
        problems += _misfits(builder.variables[name], array, needed[name])
    if problems:
        raise InvalidValue(_listed(problems, "; "))
    types = input_types(builder, parameters, inputs)
    return Network(types, parameters, builder.operations, builder.heads)


def _as_numbered(inputs: Sequence[str]) -> list[str]:
    """Gluon numbers the inputs as `forward` takes them, and the file lists them by first use."""
    numbers = {x: int(found[1]) for x in inputs if (found := re.fullmatch(r"data(\d{1,9})", x))}
    ordered = iter(sorted(numbers, key=numbers.__getitem__))
    return [next(ordered) if name in numbers else name for name in inputs]


def _without_prefixes(params: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    stored = {}
    for key, array in (item for part in params for item in part.items()):
        if not isinstance(key, str):
            raise InvalidType(f"the keys of 'params' must be names, got {key!r:.60}")
        name = key[4:] if key.startswith(("arg:", "aux:")) else key
        if name in stored:
            raise InvalidValue(f"'params' must have {name!r} once, got it again as {key!r}")
        stored[name] = array
    return stored


def _is_input(builder: Builder, name: str, stored: Mapping[str, Tensor]) -> bool:
    # Some training scripts save their last batch along with the weights.
    if name == "data":
        return True
    if name in stored or builder.uses[name] or _PARAMETER_NAME.search(name):
        return False
    # Gluon marks each parameter like this.
    return not {"__shape__", "__lr_mult__", "__wd_mult__"} <= builder.variables[name].attrs.keys()


def _usable(name: str, given: object, uses: Sequence[Use]) -> Tensor:
    """The parameter, as float32 if it is float16 or a layer's integers: no kernel takes those."""
    with citing(f"parameter {name!r}"):
        array = as_tensor(given)
        checks.real(array=array)
        if array.dtype == np.float16 or (uses and array.dtype.kind != "f"):
            array = as_dtype(array, "float32")
    multiplies = uses and all(use.slot in ("weight", "gamma") for use in uses)
    return _without_vanishing(array) if multiplies and type(array) is np.ndarray else array


def _without_vanishing(weights: Array) -> Array:
    """Zero the weights that decay has left far below the rest.

    They are normal numbers, but the product of two is not, so they fill later layers with
    subnormals, on which some CPUs are a hundred times slower.
    """
    sizes = np.abs(weights)
    floor = min(np.sqrt(np.finfo(weights.dtype).smallest_normal), sizes.max(initial=0) * 2.0**-40)
    vanishing = sizes < floor
    return np.where(vanishing, 0, weights) if vanishing.any() else weights


def _misfits(variable: Node, array: Tensor, uses: Sequence[Use]) -> Iterator[str]:
    if declared := declared_shape(variable):
        uses = [*uses, Use("__shape__", "its variable", [declared])]
    for slot, layer, shapes in uses:
        if not any(fits(array.shape, pattern) for pattern in shapes):
            yield (
                f"parameter {variable.name!r} must have shape {_shown(shapes[0])} as the {slot} of "
                f"{layer}, got {array.shape}"
            )
            return


def _shown(pattern: Pattern) -> str:
    return str(pattern).replace("None", "any")


def _listed(items: Sequence[str], separator: str) -> str:
    more = f" and {len(items) - _MOST_LISTED} more" * (len(items) > _MOST_LISTED)
    return separator.join(items[:_MOST_LISTED]) + more
