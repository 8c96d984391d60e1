"""Random shapes and attributes for any operator.

Most come from varying one of the operator's samples, so a new operator is covered as it lands. An
operator whose shapes must fit together in ways that this rarely hits has a recipe here.
"""

import contextlib
import math
from functools import cache

import attrs
import numpy as np

import opswitch as osw
from opswitch.dispatch.call import plan_for
from opswitch.registry import table
from opswitch.registry.samples import Sample, Uniform
from tests.differential.dice import REFERENCE

_LARGEST = 100_000
_ATTRIBUTE_VALUES = (
    *(None, True, False, 0, 1, 2, 3, -1, -2, 0.0, 0.5, -0.75, 1.5, 1e-3, 6.0),
    *((), (0,), (1,), (-1,), (0, 1), (1, 0), (2, 1), (-1, 0), (0, 2, 1), "float32", "float64"),
)


@cache
def accepted_values(op, name):
    """Values that pass the attribute's type hint."""
    attribute, found = op.schema.attributes[name], []
    for value in (*_ATTRIBUTE_VALUES, *attribute.checker.accepts.split("'")[1::2]):
        with contextlib.suppress(osw.OpswitchError):
            attribute.check(value)
            found.append(value)
    # Without eps, normalising equal values divides one rounding error by another.
    return [value for value in found if value > 0] if name == "eps" else found


def varied_sample(dice, op):
    sample = dice.choice(op.samples)
    shapes = {each.shape for each in sample.inputs if isinstance(each, Uniform)}
    if len(shapes) == 1 and dice.chance(0.5):
        new = {shapes.pop(): dice.shape()}
    else:
        lengths = sorted({length for shape in shapes for length in shape})
        changed = {old: dice.length() for old in lengths if dice.chance(0.5)}
        single = [old for old in lengths if all(shape.count(old) < 2 for shape in shapes)]
        changed |= {old: dice.channels() for old in dice.sample(single, min(len(single), 2))}
        new = {shape: tuple(changed.get(n, n) for n in shape) for shape in shapes}
    attributes = dict(sample.attrs)
    for name in op.schema.attributes:
        if dice.chance(0.25) and accepted_values(op, name):
            attributes[name] = dice.choice(accepted_values(op, name))
    if op.name == "Dropout" and attributes.get("training"):
        # With any other, two calls draw different masks.
        attributes["p"] = dice.pick(0.0, 1.0)
    inputs = [
        attrs.evolve(each, shape=new[each.shape]) if isinstance(each, Uniform) else each
        for each in sample.inputs
    ]
    return Sample(*inputs, **attributes)


def _image(dice, channels):
    ndim = dice.pick(1, 2, 2, 2, 3)
    # oneDNN works through a large image in chunks, with other code.
    longest = (3000, 100, 20) if dice.chance(0.15) else (40, 14, 6)
    sides = [dice.randint(1, longest[ndim - 1]) for _ in range(ndim)]
    return (min(dice.length(), 3), channels, *sides)


def _per_axis(dice, image, *options):
    if dice.chance(0.4):
        return (dice.choice(options),) * (len(image) - 2)
    return tuple(dice.choice(options) for _ in image[2:])


def _convolution(dice, transposed=False):
    if not transposed and dice.chance(0.15):
        # The usual 3x3 layer, for which there are the most implementations.
        image = (dice.pick(1, 2), dice.channels(), dice.randint(1, 14), dice.randint(1, 14))
        filters = dice.channels()
        return Sample(image, (filters, image[1], 3, 3), dice.pick(None, (filters,)), pad=1)
    groups = dice.pick(1, 1, 1, 2, 3, 8, 17)
    reads, makes = (dice.channels() if groups < 3 else dice.pick(1, 1, 1, 2, 4, 8) for _ in "io")
    if dice.chance(0.15):
        groups, reads, makes = dice.randint(2, 70), 1, 1  # Depthwise.
    image = _image(dice, groups * reads)
    kernel = _per_axis(dice, image, 1, 1, 2, 3, 3, 3, 5)
    weight = (groups * reads, makes) if transposed else (groups * makes, reads)
    steps = dice.some(
        stride=[_per_axis(dice, image, 1, 2, 2, 3)],
        dilate=[_per_axis(dice, image, 1, 1, 2, 3)],
        pad=[_per_axis(dice, image, 0, 1, 1, 2, 3)],
    )
    if transposed and "stride" in steps:
        steps["adj"] = tuple(dice.randrange(step) for step in steps["stride"])
    bias = dice.pick(None, (groups * makes,))
    return Sample(image, (*weight, *kernel), bias, num_group=groups, **steps)


def _fully_connected(dice):
    data, flatten, hidden = dice.shape(1, 3), dice.chance(0.5), dice.channels()
    features = math.prod(data[1:]) if flatten else data[-1]
    return Sample(data, (hidden, features), dice.pick(None, (hidden,)), flatten=flatten)


def _fused(dice, layer, recipe):
    sample = recipe(dice)
    result = output_specs(table.find(layer), sample)[0].shape
    act = dice.choice(accepted_values(table.find(f"_fused_{layer}"), "act"))
    addend = [dice.pick(None, result)] if layer == "Convolution" else []
    slopes = result[1:2] if act == "prelu" else None
    bounds = {"alpha": dice.pick(0.0, 0.2, -0.5, 1.5), "beta": dice.pick(1.5, 6.0, math.inf)}
    return Sample(*sample.inputs, *addend, slopes, **sample.attrs, act=act, **bounds)


def _pooling(dice):
    image = _image(dice, dice.channels())
    return Sample(
        image,
        kernel=_per_axis(dice, image, 1, 2, 2, 3, 3, 4, 7),
        pool_type=dice.pick("max", "max", "max", "avg", "avg", "avg", "sum", "lp"),
        p_value=dice.pick(1, 2, 3),
        global_pool=dice.chance(0.15),
        **dice.some(
            stride=[_per_axis(dice, image, 1, 2, 2, 3, 5)],
            pad=[_per_axis(dice, image, 0, 1, 1, 2, 3)],
            pooling_convention=["full", "full", "same"],
            count_include_pad=[False],
        ),
    )


def _batch_norm(dice):
    data = dice.shape(1)
    axis = dice.axis(len(data))
    channel = (data[axis],)
    switches = dice.some(fix_gamma=[True], training=[True], use_global_stats=[False, True])
    numbers = dice.some(eps=[1e-5, 0.1], momentum=[0.0, 0.5, 1.0])
    return Sample(data, *[channel] * 3, Uniform(channel, 0.1, 2), axis=axis, **switches, **numbers)


def _layer_norm(dice):
    data = dice.shape(1, 4)
    axis = dice.axis(len(data))
    return Sample(data, (data[axis],), (data[axis],), axis=axis, **dice.some(eps=[0.1, 1e-3]))


def _lrn(dice):
    numbers = dice.some(alpha=[0.0, 0.5, 3.0], beta=[0.5, 1.0, 2.0, -0.5], knorm=[1.0, 0.01])
    image = dice.length(), dice.channels(), dice.length(), dice.length()
    return Sample(image, nsize=dice.pick(1, 3, 5, 5, 7, 17), **numbers)


def _concat(dice):
    shape = list(dice.shape(1))
    dim = dice.axis(len(shape))

    def piece():
        shape[dim] = dice.pick(dice.length(), dice.length(), dice.channels() % 34)
        return tuple(shape)

    return Sample(*(piece() for _ in range(dice.randint(1, 4))), dim=dim)


def _embedding(dice):
    rows = max(dice.channels(), 1)
    ids = dice.numpy.integers(rows, size=dice.shape(0, 2))
    return Sample(ids, (rows, dice.channels()), input_dim=rows, sparse_grad=dice.chance(0.5))


def _roi_pool(dice):
    """The boxes name two images, so only the other lengths are free."""
    (sample,) = table.find("_roi_pool").samples
    maps = 2, dice.length(), dice.randint(1, 9), dice.randint(1, 9)
    # No corner lands on a half, where a nudge would move the box and so excuse a wrong result.
    scale = dice.pick(0.625, 1.375)
    return Sample(maps, *sample.inputs[1:], size=(dice.randint(1, 4), 3), scale=scale)


def _softmax(dice):
    data = dice.shape(1)
    return Sample(data, axis=dice.axis(len(data)), **dice.some(temperature=[0.01, 1, 2.5, 1e10]))


def _reduction(dice):
    data = dice.shape(1)
    trailing = tuple(range(dice.randrange(len(data)), len(data)))
    scattered = tuple(dice.sample(range(len(data)), dice.randint(0, len(data))))
    axis = dice.pick(None, dice.axis(len(data)), trailing, trailing, scattered)
    return Sample(data, axis=axis, keepdims=dice.chance(0.5), exclude=dice.chance(0.15))


def _broadcast(dice):
    shape = dice.shape(2, 2) if dice.chance(0.5) else dice.shape()

    def part():
        kept = shape[dice.pick(0, 0, dice.randint(0, len(shape))) :]
        return tuple(1 if dice.chance(0.25) else length for length in kept)

    return Sample(part(), part())


RECIPES = {
    "Convolution": _convolution,
    "Deconvolution": lambda dice: _convolution(dice, transposed=True),
    "FullyConnected": _fully_connected,
    "_fused_Convolution": lambda dice: _fused(dice, "Convolution", _convolution),
    "_fused_FullyConnected": lambda dice: _fused(dice, "FullyConnected", _fully_connected),
    "Pooling": _pooling,
    "BatchNorm": _batch_norm,
    "LayerNorm": _layer_norm,
    "LRN": _lrn,
    "Concat": _concat,
    "Embedding": _embedding,
    "_roi_pool": _roi_pool,
    **dict.fromkeys(("softmax", "log_softmax"), _softmax),
    **dict.fromkeys(("sum", "mean", "prod", "max", "min", "norm"), _reduction),
    **{f"broadcast_{name}": _broadcast for name in ("add", "sub", "mul", "div")},
}


def _backward(dice, op, forward):
    """A call of the forward operator, with its inputs matched to the twin's by name."""
    sample = valid_sample(dice, forward)
    result = output_specs(forward, sample)[0].shape
    named = dict(zip(forward.schema.inputs, sample.inputs, strict=False))
    named |= {"out_grad": result, "output": Uniform(result, -1, 1)}
    inputs = [named.get(name) for name in op.schema.inputs]
    return Sample(*inputs, *sample.inputs * bool(op.schema.variadic), **sample.attrs)


def output_specs(op, sample):
    """Raises one of our errors if the operator refuses the call."""

    def spec(given):
        if isinstance(given, Uniform):
            return osw.Spec(given.shape, np.float32, given.stype)
        return None if given is None else osw.Spec(np.shape(given), np.asarray(given).dtype)

    specs, attributes = op.schema.bind([spec(each) for each in sample.inputs], sample.attrs)
    op.schema.runtime_attributes(attributes)
    with osw.config(**REFERENCE):
        return plan_for(op, specs, attributes).request.outputs


def _attempt(dice, op):
    twin = op.name.removeprefix("_backward_")
    if twin != op.name and twin in RECIPES:
        return _backward(dice, op, table.find(twin))
    if op.name in RECIPES and dice.chance(0.85):
        return RECIPES[op.name](dice)
    return varied_sample(dice, op)


def valid_sample(dice, op):
    for _ in range(6):
        with contextlib.suppress(osw.OpswitchError):
            sample = _attempt(dice, op)
            arrays = [*sample.inputs, *output_specs(op, sample)]
            if all(math.prod(getattr(each, "shape", ())) <= _LARGEST for each in arrays):
                return sample
    return dice.choice(op.samples)
