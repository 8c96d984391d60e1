import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import opswitch as osw
from opswitch import Tensor, ops
from opswitch.cli import main
from opswitch.dispatch.call import plan_for
from opswitch.dispatch.operator import definition_of
from opswitch.graph.tuning import timing
from opswitch.graph.tuning.candidates import candidates, signature
from opswitch.graph.tuning.store import machine
from tests.conformance.rows import DATA
from tests.support import assert_close, normal, one_graph, reference

X = normal(4, 4)
WINOGRAD = ["winograd_2x2", "winograd_4x4"]


@pytest.fixture
def ran(monkeypatch):
    """An operator `twice` whose ways to run cost set amounts on a made-up clock. Lists each run."""
    clock, runs = [0.0], []
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock[0]))

    def way(name, seconds, factor=2.0):
        def run(x, out=None):
            clock[0] += seconds
            runs.append(name)
            return np.multiply(x, factor, out=out)

        return run

    @osw.operator
    def twice(x: Tensor) -> Tensor:
        return way("body", 5)(x)

    def declines():
        raise osw.Unsupported("not today")

    offered = {
        "quick": lambda: osw.Prepared(way("quick", 2), implementation="quick"),
        "sloppy": lambda: osw.Prepared(way("sloppy", 1, 2.001), implementation="sloppy"),
        "absent": declines,
    }
    usual = osw.Prepared(way("usual", 4), implementation="usual", candidates=lambda: offered)
    twice.fcompute(lambda x: usual, prepared=True, name="mine")
    twice.fcompute(way("shy", 3), name="shy", slower=lambda x: "thought to be slow")
    return runs


def chosen(tune, x=X):
    fast = one_graph(lambda x: ops.twice(x), tune=tune)
    np.testing.assert_array_equal(fast(x), 2 * x)
    return fast.plan(x).steps[0].decision.implementation


def test_nothing_is_timed_or_written_unless_asked(ran, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert (chosen(False), set(ran), ran.count("usual")) == ("usual", {"body", "usual"}, 1)
    chosen(True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("x", [X, np.zeros_like(X)])
def test_the_fastest_accurate_candidate_of_an_extension_wins(ran, capsys, x):
    assert chosen(True, x) == "quick"
    assert {"sloppy", "shy", "body"} <= set(ran)
    assert not capsys.readouterr().err


def test_progress_shows_on_a_terminal(ran, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    chosen(True)
    assert "Timing candidates" in capsys.readouterr().err


@pytest.mark.parametrize("plans_first", [False, True])
def test_tuning_repeats_no_effect_and_takes_no_random_draw(ran, plans_first):
    seen = []

    @osw.operator(pure=False)
    def noted(x: Tensor) -> Tensor:
        seen.append(x.copy())
        return x + 1

    noted.infer_shape(lambda x: x)

    def step(x, scale):
        return ops.twice(ops.dropout(noted(x * (scale + 1)), training=True))

    np.random.seed(3)
    expected, next_draw = one_graph(step)(X, 2.0), np.random.random()
    seen.clear()
    tuned = one_graph(step, tune=True)
    np.random.seed(3)
    if plans_first:
        tuned.plan(X, 2.0)
    np.testing.assert_array_equal(tuned(X, 2.0), expected)
    np.testing.assert_array_equal(seen, [3 * X])
    assert np.random.random() == next_draw
    assert tuned.plan(X, 2.0).steps[-1].decision.implementation == "quick"


def test_a_step_that_refuses_made_up_draws_runs_untuned(caplog):
    @osw.operator(pure=False)
    def count(x: Tensor) -> Tensor:
        return np.full_like(x, 7)

    @osw.operator
    def whole(x: Tensor) -> Tensor:
        if (x % 1).any():
            raise ValueError("no whole number")
        return x + 1

    count.infer_shape(lambda x: x)
    assert (one_graph(lambda x: whole(count(x)), tune=True)(X) == 8).all()
    assert "no whole number" in caplog.text


def test_tuning_leaves_the_callers_arrays_alone(ran):
    weight = np.ones((4, 4), "f4")
    one_graph(lambda w, x: ops.sgd_update(w, ops.twice(x), lr=1.0), tune=True)(weight, X)
    assert_close(weight, 1 - 2 * X)


def test_saved_choices_are_used_without_timing(ran, tmp_path):
    path = tmp_path / "tuned.json"
    chosen(path)
    path.write_text(path.read_text().replace("\n", "\r\n"), encoding="utf-8-sig")
    ran.clear()
    assert chosen(str(path)) == "quick"
    assert set(ran) == {"body", "quick"}


def test_the_first_stored_version_still_opens(ran, tmp_path):
    step = "twice(Spec((4, 4), 'float32'),) {} mine"
    stored = {"version": 1, "machines": [{"machine": machine(), "choices": {step: "shy"}}]}
    (tmp_path / "tuned.json").write_text(json.dumps(stored))
    chosen(tmp_path / "tuned.json")
    assert ran[-1] == "shy"


def test_stale_choices_are_ignored_with_a_message_and_kept(ran, tmp_path, caplog):
    path = tmp_path / "tuned.json"
    chosen(path)
    stored = json.loads(path.read_text().replace("mine: quick", "mine: sloppy"))
    stored["machines"][0]["machine"]["cpu"] = "an abacus"
    path.write_text(json.dumps(stored))
    assert chosen(path) == "quick"
    assert "stale" in caplog.text and "an abacus" in caplog.text
    assert json.loads(path.read_text())["machines"][:-1] == stored["machines"]


@pytest.mark.parametrize(
    "contents",
    [
        b'{"version": 1, "mach',
        b"\xff\x00\xfe",
        b"[]",
        b'{"version": 2}',
        b"[" * 10**5,
        b'{"version": 1, "machines": [{"machine": {}, "choices": {"a": 1}}]}',
    ],
    ids=range(6),
)
def test_a_damaged_file_is_ignored_with_a_message_and_left_as_it_is(
    ran, tmp_path, caplog, contents
):
    path = tmp_path / "tuned.json"
    path.write_bytes(contents)
    assert chosen(path) == "quick"
    assert f"Ignoring {path}" in caplog.text
    assert path.read_bytes() == contents


@pytest.mark.parametrize("tune", [None, 3, "no/such/folder/tuned.json", "."])
def test_a_wrong_value_is_refused_before_any_timing(tune):
    with pytest.raises(osw.OpswitchError, match="tune must"):
        one_graph(ops.exp, tune=tune)


def test_the_command_tunes_a_checkpoint_for_load_mxnet(tmp_path, capsys, monkeypatch):
    stem, path = DATA / "graphs" / "net_residual", tmp_path / "tuned.json"
    files = f"{stem}-symbol.json", f"{stem}-0000.params"
    with np.load(f"{stem}.npz") as arrays:
        x, expected = arrays["data"], arrays["output0"]
    assert main(["tune", *files, "x".join(map(str, x.shape)), "-o", str(path), "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    model = osw.load_mxnet(*files, tune=path)
    assert_close(model(x)[0], expected)
    assert model.plan(x).to_dict()["steps"] == printed["steps"]
    assert "candidates" not in capsys.readouterr().err


@pytest.mark.sweep
@pytest.mark.onednn
@pytest.mark.parametrize(
    "shape",
    [(1, 16, 8, 8), (3, 5, 6, 7), (2, 32, 1, 4), (4, 64, 56, 56), (6, 33, 12, 21), (2, 1, 9, 4)],
)
@pytest.mark.parametrize("fused", [False, True])
def test_every_candidate_of_a_convolution_agrees_with_the_reference(shape, fused):
    op, attributes = "Convolution", {"pad": 1}
    inputs = [normal(*shape), osw.constant(normal(24, shape[1], 3, 3)), None]
    if fused:
        op, attributes = "_fused_Convolution", {"pad": 1, "act": "relu"}
        inputs[2:] = normal(24), normal(shape[0], 24, *shape[2:]), None
    expected = reference(op, *(x if x is None else x.astype("f8") for x in inputs), **attributes)
    offered = candidates(plan_for(definition_of(op), inputs, attributes))
    assert set(WINOGRAD) < {name.partition(": ")[2] for name in offered}
    for name, make in offered.items():
        (result,), decision = make().execute(inputs)
        assert decision.backend == name.partition("_")[0]
        assert decision.implementation.startswith(name.partition(": ")[2])
        assert_close(result, expected, 4e-6)


@pytest.mark.onednn
@pytest.mark.parametrize(
    ("old", "new"), [("winograd", "winograd_2x2"), ("winograd_2d", "winograd_4x4")]
)
def test_a_stored_winograd_of_onednn_runs_as_the_generated_one(tmp_path, old, new):
    x, w, path = normal(1, 16, 8, 8), osw.constant(normal(16, 16, 3, 3)), tmp_path / "tuned.json"
    step = signature(plan_for(definition_of("Convolution"), [x, w, None], {"pad": 1}))
    entry = {"machine": machine(), "choices": {step: f"onednn_convolution: {old}"}}
    path.write_text(json.dumps({"version": 1, "machines": [entry]}))
    layer = one_graph(lambda x: ops.convolution(x, w, pad=1), tune=path)
    assert_close(layer(x), reference("Convolution", x, w, pad=1), 4e-6)
    assert layer.plan(x).steps[0].decision.implementation == new
    assert json.loads(path.read_text())["machines"] == [entry]


@pytest.mark.onednn
@pytest.mark.parametrize("name", WINOGRAD)
@pytest.mark.parametrize("constant_bias", [False, True])
def test_winograd_follows_its_arrays_as_they_change(name, constant_bias):
    x, out = (normal(2, 10, 8, 16, seed=seed).transpose(0, 3, 1, 2) for seed in (0, 1))
    w, bias = osw.constant(normal(16, 16, 3, 3)), normal(16)
    inputs = [x, w, osw.constant(bias) if constant_bias else bias]
    plan = plan_for(definition_of("Convolution"), inputs, {"pad": 1})
    prepared = candidates(plan)[f"llvm_convolution: {name}"]().prepared
    for _ in range(2):
        prepared.run(*inputs, out)
        assert_close(out, reference("Convolution", *inputs, pad=1), 4e-6)
        x += 1
        if not constant_bias:
            bias += 10


@pytest.mark.onednn
@pytest.mark.parametrize("name", WINOGRAD)
def test_winograd_hands_on_a_nan_that_it_would_spread(name):
    x, w = normal(1, 16, 8, 8), osw.constant(normal(16, 16, 3, 3))
    x[0, 0, 0, 0] = np.nan
    offered = candidates(plan_for(definition_of("Convolution"), [x, w, None], {"pad": 1}))
    (result,), decision = offered[f"llvm_convolution: {name}"]().execute([x, w, None])
    assert (decision.backend, np.isnan(result).sum()) == ("onednn", 4 * 16)


@pytest.mark.onednn
def test_tuning_goes_on_past_a_step_that_hands_its_values_on():
    def faint(x):
        return ops.relu(ops.leaky_relu(ops.leaky_relu(x), act_type="elu"))

    x = normal(64, 64) * np.float32(1e-4)
    with osw.config(llvm=False), osw.record() as calls:
        assert_close(one_graph(faint, tune=True)(x), faint(x))
    assert calls[1].backend == "numpy"
