"""The device mask, and the arrays of other libraries."""

import numpy as np
import pytest

import opswitch as osw
from opswitch import Device, Spec, Tensor, ops

CUDA = 2


class OnGpu:
    """Reports a GPU, and fails the test if anything tries to read it."""

    shape, dtype = (2, 3), np.dtype("float32")

    def __dlpack_device__(self):
        return CUDA, 0

    def __dlpack__(self, *arguments, **keywords):
        pytest.fail("the array was copied from the GPU")

    __array__ = __dlpack__


@pytest.fixture
def plus():
    @osw.operator
    def plus(a: Tensor, b: Tensor) -> Tensor:
        return a + b

    return plus


def test_a_gpu_kernel_gets_the_arrays_and_gives_its_result_untouched(plus):
    a, b, result, seen = OnGpu(), OnGpu(), OnGpu(), []
    plus.fcompute(lambda *xs: seen.extend(xs) or result, backend="cuda", device=Device.GPU)
    with osw.record() as calls:
        assert plus(a, b) is result
    assert seen[0] is a and seen[1] is b
    assert (calls[0].backend, calls[0].device) == ("cuda", Device.GPU)


def test_a_gpu_kernel_is_passed_over_on_the_cpu(plus):
    plus.fcompute(lambda a, b: None, name="cuda", device=Device.GPU)
    assert osw.resolve(plus, [1], [2]).rejected == {
        "cuda": "runs on GPU, and the inputs are on CPU"
    }
    assert plus([1], [2]) == 3


def test_a_mask_of_both_devices_serves_both(plus):
    plus.fcompute(lambda a, b: a, backend="any", device=Device.CPU | Device.GPU)
    for given in (np.ones(2), OnGpu(), Spec((2,), "float32", device=Device.GPU)):
        assert osw.resolve(plus, given, given).backend == "any"


def test_a_prepared_gpu_kernel_of_a_built_in_allocates_its_own_result():
    result = OnGpu()

    @ops.softmax.fcompute(prepared=True, device=Device.GPU)
    def on_gpu(data, **attributes):
        assert data == Spec((2, 3), "float32", device=Device.GPU)
        return lambda array, out: result if out is None else None

    assert ops.softmax(OnGpu()) is result


def test_without_a_gpu_kernel_the_error_says_so():
    with pytest.raises(osw.OpswitchError, match="log: no kernel takes these arrays on the GPU"):
        ops.log(OnGpu())


def test_mixed_devices_are_an_error_that_names_each_input(plus):
    plus.fcompute(lambda a, b: a, device=Device.CPU | Device.GPU)
    with pytest.raises(osw.OpswitchError, match="mixed devices .'a' on GPU, 'b' on CPU"):
        plus(OnGpu(), np.ones((2, 3)))


@pytest.mark.parametrize(
    "use",
    [
        osw.to_dense,
        osw.constant,
        lambda x: ops.log(np.ones((2, 3), np.float32), out=x),
        lambda x: osw.testing.check_op(ops.log, x),
    ],
)
def test_nothing_else_copies_from_a_gpu(use):
    with pytest.raises(osw.OpswitchError, match="CPU"):
        use(OnGpu())


@pytest.mark.peers
def test_torch_tensors_go_in_and_are_written_without_a_copy():
    import torch

    @osw.operator(returns_view=True)
    def same(x: Tensor) -> Tensor:
        return x

    tensor = torch.arange(1.0, 13).reshape(3, 4)
    for view in (tensor, tensor.T, tensor[1:, ::2]):
        seen = same(view)
        assert type(seen) is np.ndarray and seen.ctypes.data == view.data_ptr()
        np.testing.assert_array_equal(seen, view.numpy())

    out = torch.zeros(3, 4)
    assert ops.negative(tensor, out=out) is out
    ops.sgd_update(out, tensor, lr=1.0)
    assert torch.equal(out, -2 * tensor)


@pytest.mark.peers
def test_a_torch_tensor_that_numpy_cannot_view_is_refused_with_the_cause():
    import torch

    with pytest.raises(osw.OpswitchError, match="input 'data'.*detach"):
        ops.log(torch.ones(2, requires_grad=True))
    with pytest.raises(osw.OpswitchError, match="input 'data'.*dtype"):
        ops.log(torch.ones(2, dtype=torch.bfloat16))
