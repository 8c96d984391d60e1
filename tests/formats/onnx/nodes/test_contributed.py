"""The float nodes of ONNX Runtime's own domain."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

import opswitch as osw
from opswitch.runtime.errors import InvalidValue, UnknownOperator
from tests.formats.onnx.models import as_tuple, on_onnx_runtime, parsed
from tests.support import assert_close

peers = pytest.mark.peers
_random = np.random.default_rng()


@pytest.fixture(autouse=True)
def _same_draws():
    _random.bit_generator.state = np.random.PCG64(0).state


def normal(*shape):
    """Arrays of one shape must differ here, or a mix-up of keys and values would not show."""
    return _random.standard_normal(shape, np.float32)


class Weight(np.ndarray):
    """An input that goes into the file."""


def weight(*shape):
    return normal(*shape).view(Weight)


def fed(inputs):
    return [x for x in inputs if x is not None and type(x) is not Weight]


def model_of(op_type, *inputs, outputs="y", domain="com.microsoft", **attributes):
    """None is an input that is left out, and so is an output named `_`."""
    names = ["" if x is None else f"x{at}" for at, x in enumerate(inputs)]
    given = [(name, x) for name, x in zip(names, inputs, strict=True) if name]
    results = [name.strip("_") for name in outputs.split()]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, "it", domain=domain, **attributes)],
        "g",
        [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim
            )
            for name, x in given
            if type(x) is not Weight
        ],
        [helper.make_empty_tensor_value_info(name) for name in results if name],
        [numpy_helper.from_array(x, name) for name, x in given if type(x) is Weight],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets)


def run(op_type, *inputs, **options):
    with osw.config(fallback="error"):
        return as_tuple(osw.load_onnx(model_of(op_type, *inputs, **options))(*fed(inputs)))


def assert_same(results, expected):
    for ours, theirs in zip(results, expected, strict=True):
        assert ours.dtype == theirs.dtype
        assert_close(ours, theirs, 2e-3 if ours.dtype == np.float16 else 1e-4)


def agrees(op_type, *inputs, **options):
    expected = on_onnx_runtime(model_of(op_type, *inputs, **options), *fed(inputs))
    assert_same(run(op_type, *inputs, **options), expected)


def halved(*inputs):
    return [x.astype(np.float16) if x is not None and x.dtype == "f" else x for x in inputs]


@peers
def test_gelus():
    x, bias = 3 * normal(2, 3, 8), weight(8)
    agrees("Gelu", x)
    agrees("BiasGelu", x, bias)
    agrees("FastGelu", x)
    agrees("FastGelu", x, bias)
    agrees("FastGelu", *halved(x, bias))
    agrees("QuickGelu", x)
    agrees("QuickGelu", x, alpha=1.0)


@peers
@pytest.mark.parametrize(
    ("a", "b", "options"),
    [
        ((2, 3, 4), (4, 5), {"alpha": 0.5}),
        ((2, 4, 3), (5, 4), {"transA": 1, "transB": 1}),
        ((4,), (2, 5, 4), {"transA": 1, "transB": 1}),
        ((3, 2, 6, 4), (2, 6, 4, 5), {"transBatchA": 1}),
        (
            (4, 2, 6, 3),
            (5, 2, 6, 4),
            {"transA": 1, "transBatchA": 1, "transB": 1, "transBatchB": 1},
        ),
    ],
)
def test_fused_matmul(a, b, options):
    agrees("FusedMatMul", normal(*a), normal(*b), **options)
    agrees("FusedMatMul", normal(*a), weight(*b), **options)


@peers
@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        *((name, {}) for name in ("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign")),
        *((name, {"alpha": 0.3}) for name in ("LeakyRelu", "Elu", "ThresholdedRelu")),
        ("HardSigmoid", {"alpha": 0.3, "beta": 0.4}),
        ("Selu", {"alpha": 1.5, "gamma": 1.1}),
    ],
)
def test_fused_gemm(activation, parameters):
    options = {f"activation_{name}": value for name, value in parameters.items()}
    options |= {"activation": activation, "alpha": 0.5, "beta": 2.0, "transB": 1}
    agrees("FusedGemm", normal(3, 4), weight(5, 4), weight(5), **options)


@peers
@pytest.mark.parametrize(
    ("activation", "parameters"),
    [("Relu", None), ("LeakyRelu", [0.2]), ("Clip", [-1.0, 2.0]), ("HardSigmoid", [0.3, 0.4])],
)
def test_fused_conv(activation, parameters):
    inputs = normal(2, 4, 6, 6), weight(6, 2, 3, 3), weight(6)
    options = {"activation": activation, "activation_params": parameters, "group": 2}
    agrees("FusedConv", *inputs, pads=[1, 0, 1, 2], strides=[2, 1], **options)
    agrees("FusedConv", *inputs, normal(2, 6, 4, 4), **options)


@peers
@pytest.mark.parametrize("cast", [lambda *x: x, halved], ids=["float32", "float16"])
@pytest.mark.parametrize("outputs", ["y", "y _ _ total", "y mean factor total"])
def test_layer_norms_with_a_skip(cast, outputs):
    x, skip, row = cast(normal(2, 3, 8), normal(2, 3, 8), normal(3, 8))
    gamma, beta, bias = cast(weight(8), weight(8), weight(8))
    agrees("SkipLayerNormalization", x, skip, gamma, beta, bias, outputs=outputs, epsilon=0.1)
    agrees("SkipLayerNormalization", x, row, gamma, outputs=outputs)
    agrees("SkipSimplifiedLayerNormalization", x, skip, gamma, bias, outputs=outputs, epsilon=0.1)
    agrees("SkipSimplifiedLayerNormalization", row, row, gamma, outputs=outputs)


@peers
def test_simplified_layer_norm():
    x, name = normal(2, 3, 8), "SimplifiedLayerNormalization"
    agrees(name, x, weight(8), domain="", outputs="y factor", epsilon=0.1, stash_type=1)
    agrees(name, x, weight(3, 8), domain="", axis=1)
    agrees(name, *halved(x, weight(8)), domain="", outputs="y factor")


@peers
def test_embed_layer_norm():
    ids, mask = np.int32([[1, 6, 2], [5, 0, 3]]), np.int32([[1, 1, 0], [0, 0, 1]])
    words, places, segments = map(weight, (7, 9, 2), (8, 8, 8))
    tables, vectors = (words, places, segments), (weight(8), weight(8))
    name, outputs = "EmbedLayerNormalization", "y counts total"
    agrees(name, ids, ids % 2, *tables, *vectors, mask, outputs=outputs, epsilon=0.1)
    agrees(name, ids, None, words, places, None, *vectors, outputs=outputs)
    agrees(name, ids, ids % 2, *tables, *vectors, None, ids[:1] + 2, mask_index_type=0)
    agrees(name, *halved(ids, ids % 2, *tables, *vectors, mask, ids), outputs=outputs)


def masks(count, total):
    """For two sequences. Some leave a query no key to see."""
    return {
        "none": None,
        "ends": np.int32([total, 2]),
        "ends and starts": np.int32([total, total - 1, 1, 2]),
        "offsets": np.int32([total, 2, 0, count, 2 * count, 0, total, total + 2]),
        "keys": np.int32([np.arange(total) > 0, np.arange(total) < 2]),
        "pairs": np.int32(normal(2, count, total) > 0),
    }


@peers
@pytest.mark.parametrize("mask", masks(3, 3))
@pytest.mark.parametrize("unidirectional", [0, 1])
def test_attention(mask, unidirectional):
    x, options = normal(2, 3, 6), {"num_heads": 2, "unidirectional": unidirectional}
    agrees("Attention", x, weight(6, 24), weight(24), masks(3, 3)[mask], **options)
    rest = masks(3, 3)[mask], None, normal(1, 2, 3, 3)
    agrees("Attention", x, weight(6, 24), weight(24), *rest, **options)
    for count in (1, 3):
        rest = masks(count, count + 4)[mask], normal(2, 2, 2, 4, 4)
        inputs = x[:, :count], weight(6, 24), weight(24), *rest
        agrees("Attention", *inputs, outputs="y present", mask_filter_value=-3.0, **options)


@peers
def test_attention_of_unusual_sizes():
    x, packed = normal(2, 3, 6), (weight(6, 24), weight(24))
    agrees("Attention", x, *packed, num_heads=2, qkv_hidden_sizes=[6, 6, 12], scale=0.1)
    agrees("Attention", x, *packed, np.int32([[1], [0]]), num_heads=2, mask_filter_value=-1e30)
    agrees("Attention", x, *packed, None, normal(2, 2, 2, 0, 4), num_heads=2, outputs="y present")
    agrees("Attention", *halved(x, *packed, np.int32([3, 2])), num_heads=2)


@peers
@pytest.mark.parametrize("mask", ["none", "ends", "offsets", "keys", "pairs"])
@pytest.mark.parametrize("unidirectional", [0, 1])
def test_multi_head_attention(mask, unidirectional):
    name, options = "MultiHeadAttention", {"num_heads": 2, "unidirectional": unidirectional}
    query, key, value = normal(2, 3, 8), normal(2, 5, 8), normal(2, 5, 12)
    agrees(name, query, key, value, weight(28), masks(3, 5)[mask], normal(2, 1, 3, 5), **options)
    cached = normal(2, 2, 5, 4), normal(2, 2, 5, 4)
    agrees(name, query, *cached, weight(24), masks(3, 5)[mask], scale=0.3, **options)
    for count in (1, 3):
        inputs = *normal(3, 2, count, 8), None, masks(count, count + 5)[mask], None, *cached
        agrees(name, *inputs, outputs="y keys values", mask_filter_value=-3.0, **options)


def test_forms_that_onnx_runtime_has_only_on_a_gpu():
    packed, bias = normal(2, 3, 2, 3, 4), weight(24)
    query, key, value = (packed[:, :, :, at].reshape(2, 3, 8) for at in range(3))
    expected = run("MultiHeadAttention", query, key, value, bias, num_heads=2)
    assert_same(run("MultiHeadAttention", packed, None, None, bias, num_heads=2), expected)
    pairs = packed[:, :, :, 1:]
    assert_same(run("MultiHeadAttention", query, pairs, None, bias, num_heads=2), expected)
    inputs, past = (query, weight(8, 24), bias), normal(2, 2, 2, 2, 4)
    mask = np.int32(normal(2, 1, 7, 7) > 0)
    expected = run("Attention", *inputs, mask[:, 0, 2:5, :5], past, num_heads=2)
    assert_same(run("Attention", *inputs, mask, past, num_heads=2), expected)


@peers
@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("positions", [np.array([2]), np.array([[0, 4, 2], [8, 1, 1]])])
def test_rotary_embedding(interleaved, positions):
    x, tables, name = normal(2, 3, 16), (weight(9, 4), weight(9, 4)), "RotaryEmbedding"
    agrees(name, x, positions, *tables, interleaved=interleaved, scale=1.0)
    agrees(name, *halved(normal(2, 2, 3, 8), positions, *tables), interleaved=interleaved)
    partly = {"num_heads": 2, "rotary_embedding_dim": 4, "interleaved": interleaved}
    agrees(name, x, positions, weight(9, 2), weight(9, 2), **partly)


def grouped_inputs(count, room, lengths, is_packed=False):
    """Four heads of 16 in two groups. The cache has `room` tokens, and zeros where it is unused."""
    batch, lengths = len(lengths), np.int32(lengths)
    parts = [normal(batch, count, width) for width in (64, 32, 32)]
    parts = [np.concatenate(parts, -1), None, None] if is_packed else parts
    is_used = np.arange(room or 0)[:, None] < (lengths - count)[:, None, None, None]
    past = [None] * 2 if room is None else normal(2, batch, 2, room, 16) * is_used
    total = np.array(max(*lengths, count), np.int32).view(Weight)
    return *parts, *past, lengths - 1, total


GROUPS = {"num_heads": 4, "kv_num_heads": 2, "outputs": "y keys values"}
STEPS = {
    "no cache": (5, None, [5, 5]),
    "prompt": (5, 0, [5, 5]),
    "prompt in a buffer": (5, 9, [5, 5]),
    "token": (1, 6, [7, 4]),
    "token in a buffer": (1, 9, [7, 4]),
    "later prompt": (3, 4, [7]),
    "later prompt in a buffer": (3, 9, [7]),
}


@peers
@pytest.mark.parametrize("step", STEPS)
def test_group_query_attention(step):
    name, tables = "GroupQueryAttention", (weight(9, 8), weight(9, 8))
    inputs, packed = grouped_inputs(*STEPS[step]), grouped_inputs(*STEPS[step], is_packed=True)
    agrees(name, *inputs, **GROUPS, scale=0.2, softcap=1.5, smooth_softmax=1)
    agrees(name, *packed, *tables, **GROUPS, do_rotary=1, local_window_size=3)
    agrees(name, *halved(*inputs, *tables), **GROUPS, do_rotary=1, rotary_interleaved=1)
    batch, count = inputs[0].shape[:2]
    positions = np.arange(batch * count).reshape(batch, count) * 2 % 9
    rest = positions, normal(1, 4, count, int(inputs[-1])), weight(4)
    agrees(name, *inputs, *tables, *rest, **GROUPS, do_rotary=1, softcap=1.5)


@peers
def test_prompts_with_padding_agree_on_their_tokens():
    inputs = *grouped_inputs(5, 0, [5, 3]), weight(9, 8), weight(9, 8)
    proto = model_of("GroupQueryAttention", *inputs, **GROUPS, do_rotary=1)
    results, expected = osw.load_onnx(proto)(*fed(inputs)), on_onnx_runtime(proto, *fed(inputs))
    for at, length in enumerate([5, 3]):
        assert_same(*([x[at, ..., :length, :] for x in each] for each in (results, expected)))


def decoder():
    """One layer of a Llama, as onnxruntime-genai writes it."""
    text = """
    g (int64[b, n] ids, int64[b, t] mask, float[b, 2, p, 16] keys, float[b, 2, p, 16] values)
        => (float[b, n, 64] y, float[b, 2, q, 16] new_keys, float[b, 2, q, 16] new_values) {
        counts = ReduceSum(mask, axis) last = Sub(counts, one) lengths = Cast <to = 6> (last)
        shape = Shape(mask) length = Gather(shape, one) total = Cast <to = 6> (length)
        x = Gather(table, ids) normal = SimplifiedLayerNormalization(x, gamma)
        packed = MatMul(normal, w)
        mixed, new_keys, new_values = com.microsoft.GroupQueryAttention
            <num_heads = 4, kv_num_heads = 2, do_rotary = 1>
            (packed, , , keys, values, lengths, total, cos, sin)
        y = com.microsoft.SkipSimplifiedLayerNormalization(mixed, x, gamma)
    }"""
    shapes = {"table": (50, 64), "gamma": (64,), "w": (64, 128), "cos": (99, 8), "sin": (99, 8)}
    weights = {name: normal(*shape) / 2 for name, shape in shapes.items()}
    model = parsed(text, axis=[1], one=1, **weights)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


def generation(model, room, counts):
    """The inputs and results of each call."""
    cache, total = np.zeros((2, 2, 2, room, 16), "f"), 0
    for count in counts:
        total += count
        ids = np.arange(total, total + 2 * count).reshape(2, count) % 50
        inputs = ids, np.ones((2, total), np.int64), *cache
        with osw.config(fallback="error"):
            _, *cache = results = model(*inputs)
        yield inputs, results


@peers
@pytest.mark.parametrize("room", [0, 16])
def test_a_decoder_agrees_before_and_after_saving(room, path):
    model = osw.load_onnx(proto := decoder())
    osw.save_onnx(model, path)
    for inputs, results in generation(model, room, [4, 1, 1, 1]):
        assert_same(results, on_onnx_runtime(proto, *inputs))
        assert_same(results, on_onnx_runtime(path, *inputs))


@pytest.mark.parametrize("room", [0, 40])
def test_the_steps_of_a_decoder_share_traces(room):
    model = osw.load_onnx(decoder())
    for prompt in (5, 7):
        list(generation(model, room, [prompt, 1, 1, 1]))
    traces = model.trace_count
    *_, (inputs, _) = generation(model, room, [11, *[1] * 9])
    assert model.trace_count == traces
    assert not model.plan(*inputs).rest


@peers
def test_a_total_length_that_is_an_input_runs_in_stages():
    *inputs, total = grouped_inputs(1, 6, [7, 4])
    agrees("GroupQueryAttention", *inputs, np.array(total), **GROUPS)


def test_a_sequence_longer_than_the_total_is_an_error():
    *inputs, lengths, total = grouped_inputs(1, 6, [7, 4])
    with pytest.raises(IndexError, match="index 7"):
        run("GroupQueryAttention", *inputs, lengths + 1, total, **GROUPS)


@pytest.mark.parametrize("op_type", ["Attention", "MultiHeadAttention"])
def test_a_past_that_grows_shares_traces_and_can_be_saved(op_type, path):
    packed = weight(8, 24), weight(24)

    def step(count, past):
        x, mask, cache = normal(2, count, 8), np.ones((2, count + past), "i"), (2, 2, past, 4)
        if op_type == "Attention":
            return x, *packed, mask, normal(2, *cache)
        return x, x, x, None, mask, None, *normal(2, *cache)

    proto = model_of(op_type, *step(1, 1), outputs="y present", num_heads=2, unidirectional=1)
    model = osw.load_onnx(proto)
    for past in range(2, 9):
        model(*fed(step(1, past)))
    assert model.trace_count == 2
    examples = fed(step(5, 7))
    names = {5: "n", 7: "past", 12: "total"}
    specs = [osw.Spec([names.get(n, n) for n in x.shape], x.dtype) for x in examples]
    osw.save_onnx(model, path, *specs)
    for inputs in (fed(step(3, 0)), fed(step(1, 3))):
        assert_same(osw.load_onnx(path)(*inputs), model(*inputs))


@pytest.mark.parametrize("unidirectional", [0, 1])
def test_attention_is_one_kernel_at_every_length(unidirectional, path):
    inputs = normal(2, 64, 64), weight(64, 192), weight(192), np.int32([64, 9])
    model = osw.load_onnx(
        model_of("Attention", *inputs, num_heads=2, unidirectional=unidirectional)
    )
    x, mask = fed(inputs)
    (fused,) = (step for step in model.plan(x, mask).steps if "softmax" in step.ops)
    assert (fused.ops.count("batch_dot"), fused.decision.backend) == (2, "llvm")
    for length in (60, 50):
        model(x[:, :length].copy(), mask)
    traces = model.trace_count
    result = model(x[:, :41].copy(), mask)
    assert model.trace_count == traces
    osw.save_onnx(model, path, osw.Spec((2, "n", 64), "float32"), mask)
    assert_close(osw.load_onnx(path)(x[:, :41], mask), result)


X, HEADS = np.ones((1, 2, 8), "f"), {"num_heads": 2}


@pytest.mark.parametrize(
    ("op_type", "inputs", "options", "clue"),
    [
        ("Gelu", [X], {"approximate": "tanh"}, "approximate"),
        ("Gelu", [X, X], {}, "too many"),
        ("FusedGemm", [X, X], {"activation": "Mish"}, "activation = 'Mish'"),
        ("Attention", [X, X], {}, "num_heads"),
        ("Attention", [X, X], {**HEADS, "do_rotary": 1}, "do_rotary = 1"),
        ("Attention", [X, X, *[None] * 4, X], HEADS, "'past_sequence_length'"),
        ("MultiHeadAttention", [X, *[None] * 8, X], HEADS, "'cache_indirection'"),
        ("MultiHeadAttention", [X, X, X], {**HEADS, "outputs": "y _ _ qk"}, "outputs = 4"),
        ("GroupQueryAttention", [X] * 7, {**GROUPS, "k_quant_type": "PER_TENSOR"}, "k_quant_type"),
        ("GroupQueryAttention", [X] * 7 + [None] * 7 + [X], GROUPS, "'q_norm_weight'"),
    ],
)
def test_what_is_not_implemented_is_refused_on_loading(op_type, inputs, options, clue):
    with pytest.raises(InvalidValue, match=rf"node 'it' \({op_type}\): .*{clue}"):
        osw.load_onnx(model_of(op_type, *inputs, **options))


def test_a_model_can_end_before_a_refused_node():
    model = model_of("Gelu", X, approximate="tanh")
    assert_close(osw.load_onnx(model, outputs=["x0"])(X), X)


@pytest.mark.parametrize("op_type", ["Pad", "softmax", "Trilu"])
def test_a_namesake_in_another_domain_is_unknown(op_type):
    with pytest.raises(UnknownOperator, match=f"'{op_type}' .* of the domain 'com.microsoft'"):
        osw.load_onnx(model_of(op_type, X))


@pytest.mark.parametrize(
    ("op_type", "domain"),
    [
        ("Attention", "com.microsoft"),
        ("SimplifiedLayerNormalization", ""),
        ("softmax", "com.microsoft"),
    ],
)
def test_a_users_operator_comes_first(op_type, domain):
    @osw.operator(name=op_type, derive=True)
    def own(x: osw.Tensor, *, gain: float) -> osw.Tensor:
        return gain * x

    assert_close(run(op_type, X, domain=domain, gain=2.0)[0], 2 * X)
