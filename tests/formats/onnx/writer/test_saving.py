import numpy as np
import onnx
import pytest

import opswitch as osw
from opswitch import Spec, Tensor, ops
from tests import sweeps
from tests.conformance.test_graph_rows import ROWS, load
from tests.differential.calls import OPERATORS
from tests.formats.onnx.models import as_tuple, loaded, on_onnx_runtime, steps_of
from tests.formats.onnx.reader.test_reading import CLASSIFIER, WEIGHTS
from tests.formats.onnx.reader.test_stages import branch, branched
from tests.graph.quantization.test_quantize import operators_of
from tests.graph.tracing import programs
from tests.support import assert_close, normal, one_graph

W, B = normal(6, 5), normal(5)


def from_standard_nodes(path, *inputs):
    model = onnx.load(path)
    del model.metadata_props[:]
    return as_tuple(osw.load_onnx(model)(*inputs))


@pytest.fixture(
    params=[from_standard_nodes, pytest.param(on_onnx_runtime, marks=pytest.mark.peers)]
)
def engine(request):
    """Runs a file without the notes that give our own plan back."""
    return request.param


def saved(model, path, *examples):
    osw.save_onnx(model, path, *examples)
    onnx.checker.check_model(path, full_check=True)
    return osw.load_onnx(path)


def assert_kept(model, path, engine, inputs, tolerance=1e-4):
    expected = as_tuple(model(*inputs))
    for ours, theirs, wanted in zip(
        as_tuple(osw.load_onnx(path)(*inputs)), engine(path, *inputs), expected, strict=True
    ):
        assert ours.dtype == theirs.dtype == wanted.dtype
        assert_close(ours, np.asarray(wanted), 1e-5)
        assert_close(theirs, np.asarray(wanted), tolerance)


def with_free_batch(x):
    return Spec(("batch", *x.shape[1:]), x.dtype)


@pytest.mark.sweep(one_in=4)
@pytest.mark.parametrize("quantized", [False, True], ids=["float32", "int8"])
@pytest.mark.parametrize("name", [name for name in ROWS if name != "net_sparse"])
def test_a_checkpoint_keeps_its_values_and_its_plan_at_any_batch_size(
    name, quantized, path, engine
):
    model, named, _ = load(name)
    inputs = [named[each] for each in model.input_names]
    model = osw.quantize(model, [tuple(inputs)]) if quantized else model
    again = saved(model, path, *map(with_free_batch, inputs))
    assert again.input_names == model.input_names
    assert not {node.domain for node in onnx.load(path).graph.node} - {""}
    for given in ([np.concatenate([x, x[::-1], x[:1]]) for x in inputs], inputs):
        # A value that lies halfway between two steps of 8 bits may round either way.
        assert_kept(model, path, engine, given, 0.03 if quantized else 1e-4)
        for pair in zip(as_tuple(again(*given)), as_tuple(model(*given)), strict=True):
            np.testing.assert_array_equal(*pair)
    assert steps_of(again.plan(*inputs)) == steps_of(model.plan(*inputs))


def test_sparse_weights_are_written_dense(path, engine):
    model, named, expected = load("net_sparse")
    inputs = [named[each] for each in model.input_names]
    saved(model, path, *inputs)
    assert_close(engine(path, *inputs)[0], expected[0])


def test_int8_is_written_as_quantize_and_dequantize_nodes_with_8_bit_weights(path):
    x = normal(4, 3, 8, 8)
    again = saved(osw.quantize(loaded(CLASSIFIER, **WEIGHTS), [x]), path)
    graph = onnx.load(path).graph
    assert {"QuantizeLinear", "DequantizeLinear"} <= {node.op_type for node in graph.node}
    assert {x.data_type for x in graph.initializer if len(x.dims) > 1} == {onnx.TensorProto.INT8}
    assert "_int8_Convolution" in operators_of(again, x)


NO_STANDARD_FORM = {
    *(
        "_backward_BatchNorm",
        "_backward_Convolution",
        "_backward_Deconvolution",
        "_backward_Pooling",
    ),
    *("_backward_reduce", "_int8_statistics", "_sparse_retain", "erfinv", "gamma"),
    "gammaln",
}


def test_every_built_in_operator_is_written(path, engine, subtests):
    made_for_running = "_loop", "_layer_loop", "_int8_layer_loop", "_attention", "_foreign"
    for op in (each for each in OPERATORS if each.name not in made_for_running):
        for sample in sweeps.sample(op.samples, 1, op.name):
            arrays = sample.arrays(np.random.default_rng(0))
            inputs = [each for each in arrays if each is not None]
            is_dense = all(osw.stype(each) == "default" for each in inputs)
            if not is_dense or op.mutated_positions(op.schema.static_attributes(sample.attrs)):
                continue

            def call(*given, op=op.operator, arrays=arrays, attrs=sample.attrs):
                rest = iter(given)
                return op(*(x if x is None else next(rest) for x in arrays), **attrs)

            with subtests.test(f"{op.name} {sample}"), osw.config(fallback="ignore"):
                again, expected = saved(one_graph(call), path, *inputs), as_tuple(call(*inputs))
                is_standard = not any(node.domain for node in onnx.load(path).graph.node)
                assert is_standard or op.name in NO_STANDARD_FORM
                for results in (
                    [as_tuple(again(*inputs)), engine(path, *inputs)] if is_standard else []
                ):
                    for pair in zip(results, expected, strict=True):
                        assert_close(*pair)


def stencil(u):
    u = u.copy()
    u[1:-1, ::2] += 0.25 * (u[2:] - u[:-2])[:, ::2]
    u[u < 0] *= 0.5
    row = u[-1]
    u[:, 0] = 7
    return u, row


def attention(x):
    q, k = np.split(x.reshape(x.shape[0], 2, 3).transpose(1, 0, 2), 2)
    scores = np.tril(q @ k.mT) / np.sqrt(q.shape[-1])
    return programs.softmax(scores) @ k


FUNCTIONS = {
    "layer": lambda x: programs.gelu(programs.layer_norm(x @ W, B, B)),
    "statistics": lambda x: (x.sum(0) / x.shape[0], x.var(0, ddof=0), x.max(), (x > 0).any(1)),
    "lengths": lambda x: (
        x.reshape(-1, 3)[x.shape[0] :],
        x[: x.shape[0] // 2],
        x * x.shape[0] ** 0.5,
    ),
    "slices": lambda x: (x[:4], x[-3:], x[::-2], x[None, -1, [0, 2]], np.concatenate([x, x[1:]])),
    "steps": lambda x: (np.cumsum(x, 0), np.sort(x, 0), x.argmin(0), np.einsum("ij,kj", x, x)),
    "moves": lambda x: (np.repeat(x, 2, 0), np.tile(x, (3, 1)), np.pad(x, 1), np.take(x, [1], 1)),
    "formulas": lambda x: (
        np.log1p(x * x),
        np.expm1(x),
        np.hypot(x, 2),
        x // 0.3,
        np.arctan2(x, -1),
    ),
    "gradient": lambda x: osw.value_and_grad(lambda x: np.tanh(x @ W).mean())(x),
    "writes": stencil,
    "attention": attention,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_numpy_code_holds_at_any_value_of_a_free_length(name, path, engine):
    saved(one_graph(FUNCTIONS[name]), path, Spec(("n", 6), "float32"))
    for length in (1, 2, 6, 7, 50):
        assert_kept(FUNCTIONS[name], path, engine, [normal(length, 6)])


def test_images_may_have_any_size(path, engine):
    w = normal(4, 3, 3, 3)

    def network(x):
        maps = ops.pooling(
            ops.convolution(x, w, stride=2), kernel=3, stride=2, pooling_convention="full"
        )
        wide = ops.pooling(
            maps, kernel=2, stride=3, pad=1, pool_type="avg", pooling_convention="full"
        )
        return ops.up_sampling(maps, scale=2, sample_type="nearest"), ops.deconvolution(
            wide, w, stride=2
        )

    saved(one_graph(network), path, Spec(("n", 3, "height", "width"), "float32"))
    for shape in ((1, 3, 7, 8), (2, 3, 20, 33), (1, 3, 64, 11)):
        assert_kept(network, path, engine, [normal(*shape)])


def test_the_file_names_inputs_outputs_and_free_lengths(path):
    def step(state, x, *, rate):
        return {"state": state["h"] + rate * x, "rows": x.shape[0], "same": x, "nothing": None}

    spec = Spec(("batch", 2), "float32")
    osw.save_onnx(one_graph(step), path, {"h": spec}, spec, rate=0.5)
    again, x = osw.load_onnx(path), np.float32([[2, 4]])
    assert (again.input_names, again.output_names) == (("state.h", "x"), ("state", "rows", "same"))
    assert [each.tolist() for each in again(x, x)] == [[[3, 6]], 1, [[2, 4]]]
    dims = onnx.load(path).graph.output[0].type.tensor_type.shape.dim
    assert [each.dim_param or each.dim_value for each in dims] == ["batch", 2]


def test_a_check_of_a_length_leaves_it_free(path):
    def checked(x):
        assert x.shape[0] <= 16
        return x - x[0]

    assert saved(one_graph(checked), path, Spec(("n", "m"), "float32"))(normal(3, 2)).shape == (
        3,
        2,
    )


def test_a_compiled_method_is_saved_with_its_objects_arrays_as_weights(path):
    class Layer:
        def __init__(self):
            self.w = W

        @one_graph
        def forward(self, x):
            return x @ self.w

    again = saved(Layer().forward, path, Spec(("n", 6), "float32"))
    assert_close(again(x=normal(3, 6)), normal(3, 6) @ W)


def branches(x):
    return x + 1 if x.shape[0] != 100 else x


def changes(x):
    x += 1
    return x


@pytest.mark.parametrize(
    ("function", "clue"),
    [
        (lambda x: x / sum(range(len(x))), r"'n' cannot be left free(?s:.*)x / sum"),
        (lambda x: x + np.arange(x.shape[0])[:, None], "'n' cannot be left free"),
        (lambda x: np.squeeze(x), "'n' cannot be left free"),
        (branches, r"where it is 100(?s:.*)x.shape\[0\] != 100"),
        (changes, r"changes an argument(?s:.*)x \+= 1"),
        (lambda x: np.linalg.inv(x.T @ x), r"no node for inv(?s:.*)np.linalg.inv"),
        (lambda x: x[x > 0].sum(), "depends on values"),
        (lambda x: (x, "text"), "returns 'text'"),
    ],
)
def test_what_cannot_be_saved_is_refused_with_its_line(function, clue, path):
    with pytest.raises(osw.OpswitchError, match=clue):
        osw.save_onnx(one_graph(function), path, Spec(("n", 2), "float32"))
    assert not list(path.parent.iterdir())


def test_the_file_has_the_weights_of_the_moment(path):
    w = W.copy()
    model, x = one_graph(lambda x: x @ w / len(x)), normal(2, 6)
    model(x)
    w *= 3
    again, expected = saved(model, path, with_free_batch(x)), x @ w / 2
    w[...] = 0
    assert_close(again(x), expected)


def test_a_model_with_branches_is_written_as_it_was_read(path, engine):
    saved(branch(), path, Spec(("rows", 3), "float32"))
    for x in (np.abs(normal(4, 3)), -np.abs(normal(2, 3))):
        assert_close(engine(path, x)[0], branched(x))
    with pytest.raises(osw.OpswitchError, match=r"'x' must be float32\[n, 3\]"):
        osw.save_onnx(branch(), path, Spec(("rows", "columns"), "float32"))


def register_swish(factor=1):
    @osw.operator(derive=True, replace=True)
    def swish(x: Tensor, *, beta: float = 1.0) -> Tensor:
        return factor * x / (1 + np.exp(-beta * x))

    return swish


class TestUsersOperators:
    def test_a_derived_one_is_a_function_that_any_engine_runs(self, path, engine):
        swish = register_swish()
        model = one_graph(lambda x: swish(swish(swish(x @ W), beta=2.0)) + 1)
        again = saved(model, path, Spec(("n", 6), "float32"))
        assert [each.name for each in onnx.load(path).functions] == ["swish", "swish_2"]
        for x in (normal(1, 6), normal(30_000, 6)):
            assert_kept(model, path, engine, [x])
            assert steps_of(again.plan(x)) == steps_of(model.plan(x))

    def test_the_file_keeps_its_meaning_when_the_operator_changes(self, path):
        swish, x = register_swish(), normal(4)
        saved(one_graph(lambda x: swish(x)), path, x)
        register_swish(factor=2)
        assert_close(osw.load_onnx(path)(x), x / (1 + np.exp(-x)))

    def test_a_function_can_use_the_lengths_of_its_inputs(self, path, engine):
        paired = osw.operator(
            lambda x: x.reshape(-1, 2).sum(1) / x.shape[0], name="paired", derive=True
        )
        saved(one_graph(lambda x: paired(x[1:])), path, Spec(("n", 6), "float32"))
        assert_kept(lambda x: paired(x[1:]), path, engine, [normal(4, 6)])

    def test_any_other_is_a_node_in_our_domain(self, path):
        @osw.operator
        def ranked(x: Tensor, *, gain: float, order: tuple[int, ...], flip: bool = False) -> Tensor:
            return gain * np.asarray(x)[:, order].argsort(0)[:: -1 if flip else 1]

        model = one_graph(lambda x: ranked(x, gain=0.1, order=(1, 0), flip=True) + 1)
        saved(model, path, Spec(("n", 6), "float32"))
        (node,) = (each for each in onnx.load(path).graph.node if each.domain)
        assert (node.domain, node.op_type) == ("opswitch", "ranked")
        assert_kept(model, path, from_standard_nodes, [normal(9, 6)], 0)
