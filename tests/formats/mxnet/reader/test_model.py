import pickle

import numpy as np
import pytest

import opswitch as osw
from opswitch import Tensor, ops
from tests.formats.mxnet.writer import Graph, classifier, save_params
from tests.support import assert_close, normal, stored_as

IMAGES = normal(2, 2, 4, 4)
PARAMS = classifier()[1]


@pytest.fixture
def symbol(tmp_path):
    return classifier()[0].save(tmp_path)


def features(images):
    maps = ops.convolution(images, PARAMS["conv_weight"], PARAMS["conv_bias"])
    statistics = [PARAMS[f"bn_{each}"] for each in ("gamma", "beta", "moving_mean", "moving_var")]
    maps = ops.relu(ops.batch_norm(maps, *statistics, fix_gamma=True))
    return ops.pooling(maps, kernel=2, pool_type="avg")


def probabilities(images):
    return ops.softmax(
        ops.fully_connected(features(images), PARAMS["fc_weight"], PARAMS["fc_bias"])
    )


def test_parameters_come_from_files_or_dicts_with_or_without_prefixes(symbol, tmp_path):
    aux = {name: array for name, array in PARAMS.items() if "moving" in name}
    arg = {name: array for name, array in PARAMS.items() if name not in aux}
    prefixed = {f"{'aux' if name in aux else 'arg'}:{name}": PARAMS[name] for name in PARAMS}
    path = save_params(tmp_path, prefixed | {"arg:data": IMAGES * 0, "arg:unused": IMAGES})
    for params in (path, str(path), osw.load_params(path), PARAMS, (arg, aux)):
        model = osw.load_mxnet(str(symbol), params)
        assert model.input_names == ("data",)
        assert_close(model(data=IMAGES), probabilities(IMAGES))


def test_a_model_keeps_its_own_copy_of_the_parameters(symbol):
    params = classifier()[1]
    model = osw.load_mxnet(symbol, params)
    params["fc_weight"][0] = 99
    assert_close(model(IMAGES), probabilities(IMAGES))


@pytest.mark.onednn
def test_a_model_fuses_under_its_own_node_names_also_after_pickling(symbol):
    model = pickle.loads(pickle.dumps(osw.load_mxnet(symbol, PARAMS)))
    assert_close(model(IMAGES), probabilities(IMAGES))
    with osw.config(prefer="onednn"):
        plan = model.plan(IMAGES)
    assert plan.steps[0].ops == ("Convolution", "BatchNorm", "Activation")
    assert plan.steps[0].decision.backend == "onednn"
    assert "pool " in str(plan)


def test_a_pickled_model_still_names_its_file(symbol):
    model = pickle.loads(pickle.dumps(osw.load_mxnet(symbol, PARAMS)))
    assert {step.source for step in model.plan(IMAGES).steps} == {str(symbol)}


def test_gradients_reach_the_input_of_a_model(symbol):
    dy = normal(2, 3)
    (gradient,) = osw.vjp(osw.load_mxnet(symbol, PARAMS), IMAGES)[1](dy)
    assert_close(gradient, osw.vjp(probabilities, IMAGES)[1](dy)[0])


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float64"])
def test_an_input_is_cast_to_the_dtype_of_the_parameters_before_any_arithmetic(dtype, tmp_path):
    graph = Graph().add("_minus_scalar", "centred", "data", scalar=2)
    graph.add("FullyConnected", "fc", "centred", "w", num_hidden=1, no_bias=True)
    result = osw.load_mxnet(graph.save(tmp_path), {"w": np.ones((1, 3), "f4")})(
        np.ones((1, 3), dtype)
    )
    np.testing.assert_array_equal(result, np.float32([[-3]]), strict=True)


@pytest.mark.parametrize("stype", ["csr", "row_sparse"])
def test_a_sparse_input_is_cast_without_being_densified(stype, tmp_path):
    graph = (
        Graph().add("_mul_scalar", "twice", "data", scalar=2).add("elemwise_mul", "y", "twice", "w")
    )
    model = osw.load_mxnet(graph.save(tmp_path), {"w": np.ones((3, 3), np.float32)})
    with osw.config(fallback="error"):
        result = model(stored_as(np.eye(3), stype))
    assert (osw.stype(result), result.dtype) == (stype, np.float32)
    assert_close(result, 2 * np.eye(3))


def test_an_input_declared_as_integers_keeps_large_values(tmp_path):
    graph = Graph().add("null", "ids", __dtype__=6).add("_copy", "same", "ids")
    assert osw.load_mxnet(graph.save(tmp_path))(np.array([2**40 + 1])) == 2**40 + 1


def test_a_float16_model_computes_in_float32(tmp_path):
    graph = Graph().add("Cast", "half", "data", dtype="float16")
    graph.add("FullyConnected", "fc", "half", "w", "b", num_hidden=1)
    params = {"w": np.full((1, 2), 60000, np.float16), "b": np.ones(1, np.float16)}
    result = osw.load_mxnet(graph.save(tmp_path), params)(np.ones((1, 2), np.float32))
    np.testing.assert_array_equal(result, np.float32([[120001]]), strict=True)


@pytest.mark.parametrize("name", ["pool", "pool_output", ["pool_output0"]])
def test_an_inner_node_as_the_output_needs_no_later_parameters(name, symbol):
    early = {key: array for key, array in PARAMS.items() if not key.startswith("fc")}
    assert_close(osw.load_mxnet(symbol, early, outputs=name)(IMAGES), features(IMAGES))


def test_inputs_are_in_mxnets_order_unless_named(tmp_path):
    path = Graph().add("null", "b").add("elemwise_sub", "y", "a.0", "b").save(tmp_path, "y", "b")
    assert osw.load_mxnet(path).input_names == ("a.0", "b")
    model = osw.load_mxnet(path, {"b": np.zeros(1)}, inputs=["b", "a.0"])
    assert model(np.ones(1), **{"a.0": np.full(1, 5.0)}) == (4, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outputs": "pol"}, "Did you mean 'pool'"),
        ({"outputs": "bn_output1"}, "output 1 of node 'bn'"),
        ({"outputs": []}, "'outputs' must be a name or a list of names"),
        ({"inputs": "dat"}, "Did you mean 'data'"),
        ({"inputs": ["data", "data"]}, "each once"),
        ({"params": None}, "no .params file was given.*'conv_weight'"),
        ({"params": "absent.params"}, "absent.params': there is no such file"),
        ({"params": PARAMS | {"arg:fc_bias": 0}}, "'fc_bias' once"),
        ({"params": PARAMS | {"fc_bias": "text"}}, "parameter 'fc_bias': expected an array"),
    ],
)
def test_a_wrong_argument_is_named(options, message, symbol):
    with pytest.raises(osw.OpswitchError, match=message):
        osw.load_mxnet(symbol, **{"params": PARAMS} | options)


@pytest.mark.parametrize("name", PARAMS)
def test_a_missing_or_misshapen_parameter_is_refused_at_load(name, symbol):
    others = {key: array for key, array in PARAMS.items() if key != name}
    with pytest.raises(osw.OpswitchError, match=f"missing: '{name}'$"):
        osw.load_mxnet(symbol, others)
    with pytest.raises(osw.OpswitchError, match=rf"'{name}' must have shape \(.* got \(2,"):
        osw.load_mxnet(symbol, others | {name: PARAMS[name][:2]})


def test_all_problems_with_parameters_come_in_one_error(tmp_path):
    graph = Graph().add("null", "scale", __shape__=(1, 0), __lr_mult__=1, __wd_mult__=1)
    graph.add("null", "shift", __shape__=(2, 0)).add("add_n", "y", "x", "scale", "my_bias", "shift")
    with pytest.raises(osw.OpswitchError, match=r"'scale', 'my_bias'; .*'shift' .*\(2, any\)"):
        osw.load_mxnet(graph.save(tmp_path), {"shift": normal(3, 1)})


def test_an_input_that_does_not_fit_cites_the_node_and_its_parameters(symbol):
    with pytest.raises(osw.OpswitchError, match="node 'fc' .*weight='fc_weight'.*FullyConnected"):
        osw.load_mxnet(symbol, PARAMS)(normal(1, 2, 5, 5))


def test_unknown_operators_are_listed_together_and_may_be_cut_off_or_registered(tmp_path):
    graph = Graph().add("relu", "a", "data").add("Shift", "b", "a", by="(1, 2)", twice=1)
    path = graph.add("Custom", "c", "b", op_type="halve").add("halve", "d", "c").save(tmp_path)
    with pytest.raises(osw.OpswitchError, match=r"'Shift' \(first at node 'b'\), 'halve' .*'c'"):
        osw.load_mxnet(path)
    assert osw.load_mxnet(path, outputs="a")(np.float32([-2, 2])).tolist() == [0, 2]

    @osw.operator(name="Shift")
    def shift(x: Tensor, *, by: tuple[int, ...], twice: bool = False):
        return x + np.array(by, x.dtype) * (1 + twice)

    @osw.operator
    def halve(x: Tensor):
        return x / 2

    assert osw.load_mxnet(path)(np.float32([-2, 2])).tolist() == [0.5, 1.5]


def test_whatever_only_the_label_needs_is_ignored(tmp_path):
    graph = Graph().add("AssignTargets", "targets", "boxes", "box_weight")
    model = osw.load_mxnet(graph.add("SoftmaxOutput", "y", "data", "targets").save(tmp_path))
    assert model.input_names == ("data",)


def test_an_output_that_is_a_parameter_or_an_input_is_the_callers_to_change(tmp_path):
    path = Graph().add("Dropout", "x", "data").add("_copy", "y", "w").save(tmp_path, "x", "y")
    model, data = osw.load_mxnet(path, {"w": np.ones(2)}), np.ones(2)
    model(data)[1][:] = 7
    np.testing.assert_array_equal(model(data), np.ones((2, 2)))


@pytest.mark.parametrize(("largest", "expected"), [(1.0, 0.0), (1e-20, 1e-25)])
def test_weights_vanish_only_if_they_are_tiny_beside_the_rest(largest, expected, tmp_path):
    graph = Graph().add("FullyConnected", "fc", "data", "w", num_hidden=2, no_bias=True)
    model = osw.load_mxnet(graph.save(tmp_path), {"w": np.float32([[largest], [1e-25]])})
    np.testing.assert_allclose(model(np.ones((1, 1))), [[largest, expected]], rtol=1e-6)


@pytest.mark.parametrize(
    ("op", "attrs", "expected"),
    [
        ("_zeros", {"shape": 2, "ctx": ""}, np.float32([0, 0])),
        ("_ones", {"shape": (1, 2), "dtype": "int32"}, np.int32([[1, 1]])),
        ("_full", {"shape": (1,), "value": 2.5}, np.float32([2.5])),
        ("_arange", {"start": 2, "stop": None, "infer_range": False}, np.float32([0, 1])),
        ("_arange", {"start": 3, "stop": 0, "step": -2, "repeat": 2}, np.float32([3, 3, 1, 1])),
    ],
)
def test_a_node_without_inputs_gives_its_constant(op, attrs, expected, tmp_path):
    model = osw.load_mxnet(Graph().add(op, "made", **attrs).save(tmp_path))
    np.testing.assert_array_equal(model(), expected, strict=True)
