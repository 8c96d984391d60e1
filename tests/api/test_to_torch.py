"""Operators and compiled functions inside PyTorch."""

import copy
import io

import numpy as np
import pytest

import opswitch as osw
from opswitch import Tensor, ops
from tests.graph.derivation.irregular import calls
from tests.support import assert_close, run_python

pytestmark = pytest.mark.peers


@pytest.fixture(autouse=True)
def _torch():
    global torch
    import torch

    torch.manual_seed(0)
    torch.compiler.reset()


def leaf(*shape, dtype="float64"):
    return torch.randn(*shape, dtype=getattr(torch, dtype), requires_grad=True)


@pytest.fixture
def swish():
    @osw.operator(derive=True)
    def swish(x: Tensor, weight: Tensor | None = None, *, beta: float = 1.0) -> Tensor:
        y = x / (1 + np.exp(-beta * x))
        return y if weight is None else y * weight

    return osw.to_torch(swish)


def their_swish(x, weight=1.0, beta=1.0):
    return x * torch.sigmoid(beta * x) * weight


def assert_same(ours, theirs, inputs, tolerance=1e-9):
    ours, theirs = ((x,) if torch.is_tensor(x) else x for x in (ours, theirs))
    seeds = [torch.randn(each.shape, dtype=each.dtype) for each in theirs]
    found, wanted = ([*x, *torch.autograd.grad(x, inputs, seeds)] for x in (ours, theirs))
    for mine, other in zip(found, wanted, strict=True):
        assert mine.dtype == other.dtype
        assert_close(mine.detach().numpy(), other.detach().numpy(), tolerance)


def assert_checks_pass(gate, *args, **kwargs):
    torch.library.opcheck(gate, args, kwargs)
    assert torch.autograd.gradcheck(lambda *x: gate(*x, **kwargs), args)
    assert torch.autograd.gradgradcheck(lambda *x: gate(*x, **kwargs), args)


def compiled_with_graphs(fn, **options):
    graphs = []

    def backend(module, _):
        graphs.append([str(x.target) for x in module.graph.nodes if x.op == "call_function"])
        return module

    return torch.compile(fn, backend=backend, **options), graphs


def test_a_large_call_and_its_gradient_run_as_generated_code(swish):
    x, w = leaf(300, 400), leaf(400)
    with osw.record() as forward:
        y = swish(x, w, beta=2.0)
    with osw.record() as backward:
        assert_same(y, their_swish(x, w, 2.0), (x, w))
    assert [(x.op, x.backend) for x in forward] == [("swish", "llvm")]
    assert "llvm" in {each.backend for each in backward}


def test_pytorchs_own_checks_pass(swish):
    assert_checks_pass(swish, leaf(3, 4))
    assert_checks_pass(swish, leaf(3, 4), leaf(4), beta=2.0)
    assert_checks_pass(swish, leaf(3, 4).detach(), leaf(4))


def test_they_pass_for_a_function_with_several_results():
    @osw.compile
    def several(x, w, scale=2.0, *, axis=0):
        return np.tanh(x @ w) * scale, x, x, x[::-1].T, (x * x).sum(), x.argmax(axis)

    gate = osw.to_torch(several)
    assert_checks_pass(gate, leaf(3, 4), leaf(4, 2), 3.0, axis=1)
    assert gate(leaf(3, 4), leaf(4, 2))[-1].dtype == torch.int64


@pytest.mark.parametrize("name", ["segment_sum", "edge_softmax", "rotary_pairs", "selective_scan"])
def test_irregular_operators_have_their_gradients(name):
    call = calls(0.004)[name]
    tensors = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in call.inputs]
    gate = osw.to_torch(op := call.operator())
    y, pullback = osw.vjp(op, *call.inputs, **call.attributes)
    for run in (gate, torch.compile(gate, backend="aot_eager", fullgraph=True, dynamic=True)):
        (gradient,) = torch.autograd.grad(
            run(*tensors, **call.attributes), tensors[0], torch.tensor(y)
        )
        assert_close(gradient.numpy(), pullback(y)[0], 1e-5)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.transpose(1, 3),
        lambda x: x[:, ::2, 1:],
        lambda x: x[:1].expand(5, -1, -1, -1),
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x[:0],
        lambda x: x[0, 0, 0, 0],
    ],
)
def test_any_strides(swish, view):
    x = leaf(2, 3, 4, 5)
    assert_same(swish(view(x)), their_swish(view(x)), x)
    torch.library.opcheck(swish, (view(x).detach().requires_grad_(),))


def test_a_layer_keeps_channels_last():
    convolution, w = osw.to_torch(ops.convolution), leaf(8, 3, 3, 3, dtype="float32")
    x = leaf(2, 3, 9, 9, dtype="float32")
    for form in (torch.contiguous_format, torch.channels_last):
        for stride in (2, (2, 2), [2, 2]):
            y = convolution(x.contiguous(memory_format=form), w, stride=stride)
            assert y.is_contiguous(memory_format=form)
            assert_same(y, torch.conv2d(x, w, stride=2), (x, w), 1e-5)


def test_arguments_that_no_schema_describes():
    @osw.compile
    def mixed(layers, x, rate, mode=None, *more):
        for layer in layers:
            x = x @ layer["w"] + layer["b"]
        return (np.tanh(x) if mode == "tanh" else x) * rate + sum(more)

    gate, (w, b, x) = osw.to_torch(mixed), (given := (leaf(4, 4), leaf(4), leaf(3, 4)))
    layers = [{"w": w, "b": b}] * 2
    for run in (gate, torch.compile(gate, backend="aot_eager", fullgraph=True)):
        for rate in (0.5, 0.25, float("inf") ** 0, 3):
            found = run(layers, x, rate, "tanh", b, b)
            assert_same(found, torch.tanh((x @ w + b) @ w + b) * rate + 2 * b, given)
    assert torch.autograd.gradgradcheck(
        lambda w, b, x: gate([{"w": w, "b": b}], x, 2, "tanh"), given
    )


def test_built_ins_by_name_with_any_number_of_inputs_and_by_keyword(swish):
    x, y = leaf(2, 3), leaf(2, 3)
    assert_same(osw.to_torch("concat")(x, y, x, dim=0), torch.cat([x, y, x]), (x, y))
    assert_same(osw.to_torch("sum")(x, axis=None, keepdims=True), x.sum().reshape(1, 1), x)
    assert_same(swish(weight=y, x=x), their_swish(x, y), (x, y))
    assert osw.to_torch("cast")(x, dtype=torch.float32).dtype == torch.float32


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
def test_without_autograd(swish, mode):
    x = leaf(5)
    with getattr(torch, mode)():
        y = swish(x * 1, x**0)
    assert not y.requires_grad and torch.allclose(y, their_swish(x))


def test_a_write_to_a_saved_tensor_is_noticed(swish):
    y = swish(x := leaf(5) * 1)
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_loop_has_its_gradients():
    def recurrence(xp, x):
        state = x[0]
        for row in range(len(x)):
            state = xp.tanh(state + x[row])
        return state

    gate, x = osw.to_torch(osw.compile(lambda x: recurrence(np, x))), leaf(20, 2)
    assert_same(gate(x), recurrence(torch, x), x)
    assert torch.autograd.gradgradcheck(gate, (x,))


def test_the_gradient_follows_what_the_function_reads():
    settings = {"power": 2}
    gate, x = osw.to_torch(osw.compile(lambda x: x ** settings["power"])), leaf(3)
    for settings["power"] in (2, 3):
        assert_same(gate(x), x ** settings["power"], x)


def in_a_function(body):
    op = osw.operator(body, derive=True)
    return osw.compile(lambda x: op(x) + 0)


@pytest.mark.parametrize("make", [osw.compile, osw.operator(derive=True), in_a_function])
@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_change_outside_before_the_backward_pass_is_noticed(make, backend):
    scales, settings = np.ones(3), {"rate": 2.0, "odd": True}

    def scaled(x):
        return (np.sin(x) if settings["odd"] else np.cos(x)) * scales * settings["rate"]

    gate, x = osw.to_torch(make(scaled)), leaf(3)
    if backend:
        gate = torch.compile(gate, backend=backend, fullgraph=True)
    for change in (
        lambda: scales.fill(3),
        lambda: settings.update(rate=5.0),
        lambda: settings.update(odd=False),
    ):
        before = gate(x)
        change()
        after = gate(x)
        with pytest.raises(osw.OpswitchError, match="has changed since its call"):
            before.sum().backward()
        wanted = (x.sin() if settings["odd"] else x.cos()) * 3 * settings["rate"]
        assert_same(after, wanted, x)


def test_a_change_outside_is_noticed_after_a_call_that_had_no_gradient():
    settings = {"prints": True, "rate": 2.0}

    def scaled(x):
        if settings["prints"]:
            print(x)
        return x * settings["rate"]

    gate, x = osw.to_torch(osw.compile(scaled)), leaf(3)
    gate(x)
    settings["prints"] = False
    result = gate(x)
    settings["rate"] = 5.0
    with pytest.raises(osw.OpswitchError, match="has changed since its call"):
        result.sum().backward()


def test_it_has_its_gradient_in_a_branch_of_a_graph(swish):
    def branching(x):
        return torch.cond(x.sum() > 0, lambda x: swish(x, beta=2.0), torch.sin, (x,))

    run, x = torch.compile(branching, backend="aot_eager", fullgraph=True), leaf(3, 4)
    assert_same(run(x.abs()), their_swish(x.abs(), beta=2.0), x)


def test_a_parameter_that_the_function_closes_over_is_refused():
    weight = leaf(3)
    with pytest.raises(osw.OpswitchError, match="pass it as an argument"):
        osw.to_torch(osw.compile(lambda x: weight + torch.tensor(x)))(torch.ones(3))


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")
def test_sparse_tensors_stay_sparse_and_have_gradients_at_their_places():
    @osw.operator(derive=True)
    def weighted(s, row):
        return np.tanh(s) * row

    dense = (torch.randn(6, 5) * (torch.rand(6, 5) < 0.4)).double().requires_grad_()
    s, row, h = dense.detach().to_sparse_csr().requires_grad_(), leaf(5), leaf(5, 3)
    with osw.config(fallback="error"):
        y = osw.to_torch(weighted)(s, row)
        found = torch.autograd.grad(osw.to_torch(ops.dot)(y, h).square().sum(), (s, row, h))
    wanted = torch.autograd.grad((dense.tanh() * row @ h).square().sum(), (dense, row, h))
    assert y.layout == found[0].layout == torch.sparse_csr
    for mine, other in zip(found, (wanted[0] * (dense != 0), *wanted[1:]), strict=True):
        assert_close(mine.to_dense().numpy(), other.numpy(), 1e-9)


def test_an_operator_that_writes_a_buffer():
    @osw.operator(mutates=("mean",), num_outputs=0)
    def track(mean: Tensor, x: Tensor, *, rate: osw.Runtime[float]) -> None:
        mean += rate * (x - mean)

    gate, mean = osw.to_torch(track), torch.zeros(3)
    gate(mean, torch.ones(3), rate=0.5)
    assert mean.tolist() == [0.5] * 3
    torch.library.opcheck(gate, (mean, torch.ones(3)), {"rate": 0.5})
    with pytest.raises(osw.OpswitchError, match="has no gradient"):
        gate(mean, leaf(3, dtype="float32"), rate=0.5)


@pytest.mark.parametrize("dynamic", [None, True])
def test_it_is_one_node_for_all_lengths(swish, dynamic):
    run, graphs = compiled_with_graphs(
        lambda x: swish(x, beta=2.0), fullgraph=True, dynamic=dynamic
    )
    for rows in range(3, 15):
        assert_same(run(x := leaf(rows, 20)), their_swish(x, beta=2.0), x)
    assert len(graphs) == (1 if dynamic else 2)
    assert all(len(nodes) == 1 and nodes[0].startswith("opswitch.swish") for nodes in graphs)


def test_a_results_lengths_follow_from_symbolic_ones():
    def paired(x, ids, *, count: int):
        total = np.zeros((count, x.shape[1]), x.dtype)
        np.add.at(total, ids, x)
        return np.concatenate([x[1:], x[::2]]), total if len(x) < 9 else total[1:]

    gate = osw.to_torch(osw.compile(paired))

    def shapes(x, ids):
        return [torch.ones(each.shape) for each in gate(x, ids, count=x.shape[0] + 20)]

    run, graphs = compiled_with_graphs(shapes, fullgraph=True, dynamic=True)
    for rows in range(4, 14):
        x, ids = torch.ones(rows, 3), torch.arange(rows)
        wanted = paired(x.numpy(), ids.numpy(), count=rows + 20)
        assert [each.shape for each in run(x, ids)] == [each.shape for each in wanted]
    assert len(graphs) == 2


def test_a_backward_pass_on_real_tensors_is_recorded(swish):
    from torch.fx.experimental.proxy_tensor import make_fx

    def slopes(x):
        return torch.autograd.grad(swish(x).sum(), x)[0]

    assert torch.allclose(make_fx(slopes)(leaf(3))(x := leaf(3)), slopes(x))


def test_inductor_runs_it_between_its_own_kernels(swish):
    w = leaf(6, dtype="float32")
    run = torch.compile(lambda x: swish(x.sin().T, w).cos(), fullgraph=True, dynamic=True)
    for columns in (5, 9):
        x = leaf(6, columns, dtype="float32")
        assert_same(run(x), their_swish(x.sin().T, w).cos(), (x, w), 1e-5)


def test_a_direct_call_is_a_graph_break():
    doubled = osw.compile(lambda x: np.asarray(x) * 2, fullgraph=True)
    slopes = osw.value_and_grad(lambda x: (x * x).sum())

    def model(x):
        y = doubled(ops.relu(ops.plus_scalar(x.sin(), scalar=0.5)))
        return torch.from_numpy(slopes(osw.invoke("tanh", y))[1]).cos()

    run, graphs = compiled_with_graphs(model)
    for length in range(3, 16):
        x = torch.randn(length)
        with osw.record() as ran:
            assert torch.allclose(run(x), (2 * torch.tanh(2 * torch.relu(x.sin() + 0.5))).cos())
        assert [each.op for each in ran[:2]] == ["_plus_scalar", "relu"]
    assert graphs and not any("maximum" in node or "tanh" in node for x in graphs for node in x)


def test_a_direct_call_points_here_if_a_gradient_would_be_lost():
    for run in (ops.relu, torch.compile(ops.relu, backend="eager")):
        with pytest.raises(osw.OpswitchError, match="osw.to_torch"):
            run(leaf(3))


def test_what_it_cannot_do_is_an_error(swish):
    with pytest.raises(osw.OpswitchError, match="no kernels for torch.bfloat16"):
        swish(leaf(3, dtype="bfloat16"))
    with pytest.raises(osw.OpswitchError, match="forward-mode"):
        torch.func.jvp(swish, (torch.ones(3),), (torch.ones(3),))
    tangent = torch.compile(lambda x: torch.func.jvp(swish, (x,), (x,)), backend="aot_eager")
    with pytest.raises(osw.OpswitchError, match="forward-mode"):
        tangent(torch.ones(3))
    with torch.autograd.forward_ad.dual_level(), pytest.raises(osw.OpswitchError, match="forward-"):
        swish(torch.autograd.forward_ad.make_dual(torch.ones(3), torch.ones(3)))
    with pytest.raises(osw.OpswitchError, match="must be a CSR matrix"):
        swish(torch.eye(3).to_sparse())
    with pytest.raises(osw.OpswitchError, match="use osw.compile first"):
        osw.to_torch(np.tanh)
    with pytest.raises(osw.OpswitchError, match="must return an array"):
        osw.to_torch(osw.compile(lambda x: {"y": x}))(leaf(3))
    with pytest.raises(ValueError, match="read-only"):
        osw.to_torch(osw.compile(lambda x: np.add(x, 1, out=x)))(leaf(3))


def test_a_gradient_that_could_be_wrong_is_an_error():
    counts, rng = [0], np.random.default_rng(0)

    def counted(x):
        counts[0] += 1
        return x * 2

    for fn, cause in (
        (osw.operator(lambda x: x * 2, name="no_gradient"), "no_gradient.* has no gradient"),
        (osw.compile(lambda x: ops.dropout(x, p=0.5, training=True)), "it is random"),
        (osw.compile(counted), "changes something outside"),
        (osw.compile(lambda x: x * rng.random(3)), "one graph"),
    ):
        y = osw.to_torch(fn)(leaf(3))
        with pytest.raises(osw.OpswitchError, match=cause):
            y.sum().backward()
    assert counts == [1]


def test_a_module_trains_and_is_copied_and_pickled():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4))
    model.gate = osw.to_torch(ops.softmax)
    x, optimizer = torch.randn(8, 4), torch.optim.Adam(model.parameters(), 0.1)
    for _ in range(30):
        optimizer.zero_grad()
        (loss := -model.gate(model(x))[:, 0].log().mean()).backward()
        optimizer.step()
    assert loss < 0.1
    torch.save(model, file := io.BytesIO())
    for other in (
        copy.deepcopy(model),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
    ):
        assert torch.equal(other.gate(other(x)), model.gate(model(x)))


WORKERS = """
import numpy as np, torch
import opswitch as osw

@osw.operator(derive=True)
def soft(x): return np.tanh(x) * 2 + 1

class Rows(torch.utils.data.Dataset):
    def __init__(self):
        self.gates = osw.to_torch(soft), osw.to_torch(osw.compile(np.negative))
    def __len__(self): return 4
    def __getitem__(self, at):
        return self.gates[1](self.gates[0](torch.full((200_000,), float(at))))

if __name__ == "__main__":
    rows = Rows()
    wanted = torch.stack([rows[at] for at in range(4)])
    for method in ("fork", "spawn"):
        loader = torch.utils.data.DataLoader(rows, 2, num_workers=2, multiprocessing_context=method)
        assert torch.allclose(torch.cat([*loader]), wanted)
    print(wanted[0, 0].item())
"""


def test_in_the_workers_of_a_data_loader(tmp_path):
    (script := tmp_path / "train.py").write_text(WORKERS)
    printed = run_python(f"import runpy; runpy.run_path({str(script)!r}, run_name='__main__')")
    assert printed.stdout.strip() == "-1.0"
