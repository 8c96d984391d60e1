"""Saves the files in this folder. Run it at 11e87ab, the release that wrote version 1."""

import json
from functools import partial
from pathlib import Path

import numpy as np

import opswitch as osw
from opswitch import ops

HERE = Path(__file__).parent
rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def arrays(x, image):
    ids = np.array([2, 0, 7])
    return [
        ops.elemwise_div(ops.relu(x), ops.plus_scalar(ops.square(x), scalar=1)),
        ops.broadcast_maximum(x, ops.mean(x, axis=0)) + ops.maximum_scalar(x, scalar=0),
        ops.broadcast_power(ops.abs(x) + 1, ops.clip(x, a_min=-1, a_max=1)),
        ops.prod(x, axis=1) + ops.max(x, axis=1) + ops.norm(x, axis=1) + ops.sum(x, axis=1),
        ops.gamma(ops.sigmoid(x)) + ops.erfinv(ops.tanh(x) / 2) + ops.rsqrt(ops.exp(x)),
        ops.concat(ops.transpose(x), ops.reshape(x, shape=(4, -1)), dim=0),
        ops.take(ops.slice_axis(x, axis=1, begin=1, end=3), ids, mode="wrap"),
        ops.cast(x, dtype="float64") * x,
        ops.flatten(ops.pad(image, mode="reflect", pad_width=(0, 0, 0, 0, 1, 1, 2, 0))),
        ops.crop(ops.up_sampling(image, scale=2, sample_type="nearest"), h_w=(3, 3)),
        ops.bilinear_resize(image, height=5, width=3),
        ops.layer_norm(x, ops.sum(x, axis=0), ops.min(x, axis=0)),
    ]


def gradients(x, image):
    def total(x, image):
        return sum(ops.sum(ops.sin(each)) for each in arrays(x, image))

    return osw.vjp(total, x, image)[1](np.ones(()))


def own_nodes(x, gamma, scores, label):
    """These gradients had no standard form, LayerNorm's only with a free width."""
    y, of_norm = osw.vjp(ops.layer_norm, x, gamma, gamma)
    loss, of_loss = osw.vjp(partial(ops.softmax_output, label=label, normalization="valid"), scores)
    return *of_norm(y), *of_loss(loss)


FILTERS = [normal(8, 3, 3, 3) / 5, normal(8, 8, 3, 3) / 8, normal(8, 8, 1, 1) / 3]
DENSE, SLOPES, BIAS = normal(5, 64) / 8, normal(8) / 4, normal(8)


def convolutional(x):
    x = ops.relu(ops.convolution(x, FILTERS[0], BIAS, pad=1))
    y = np.maximum(ops.convolution(x, FILTERS[1], pad=1) + x, 0)
    z = ops.leaky_relu(ops.convolution(y, FILTERS[2]), SLOPES, act_type="prelu")
    joined = ops.concat(ops.clip(ops.convolution(y, FILTERS[2]), a_min=-1, a_max=6), z)
    pooled = ops.pooling(joined, kernel=3, stride=3, pool_type="max")
    return [ops.tanh(ops.fully_connected(ops.flatten(pooled), DENSE))]


if __name__ == "__main__":
    small, images = [normal(3, 4), normal(1, 2, 3, 4)], [normal(2, 3, 6, 6) for _ in range(5)]
    labelled = normal(3, 4), np.float32([1, -1, 3])
    models = {
        "arrays": (osw.compile(arrays), small),
        "gradients": (osw.compile(gradients), small),
        "int8": (osw.quantize(convolutional, images[1:]), images[:1]),
        "own_nodes": (osw.compile(own_nodes), [small[0], normal(4), *labelled]),
    }
    free = [osw.Spec(("rows", "width"), "f4"), osw.Spec(("width",), "f4"), *labelled]
    answers, steps = {}, {}
    for name, (model, inputs) in models.items():
        osw.save_onnx(model, HERE / f"{name}.onnx", *(free if name == "own_nodes" else inputs))
        loaded = osw.load_onnx(HERE / f"{name}.onnx")
        results = loaded(*inputs)
        results = results if isinstance(results, tuple | list) else [results]
        answers |= {f"{name} input {at}": each for at, each in enumerate(inputs)}
        answers |= {f"{name} output {at}": each for at, each in enumerate(results)}
        ran = [step.decision.op for step in loaded.plan(*inputs).steps]
        steps[name] = [each for each in ran if each.startswith("_int8")]
    np.savez_compressed(HERE / "answers.npz", **answers)
    (HERE / "int8_steps.json").write_text(json.dumps(steps) + "\n")
