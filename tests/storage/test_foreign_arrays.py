"""Arrays whose meaning is not all in their buffer."""

import numpy as np
import pytest
from scipy.sparse import csr_array

import opswitch as osw
from opswitch import ops
from opswitch.storage.tensors import as_tensor
from tests.support import one_graph

MASKED = np.ma.array([[1.0, 2.0]], mask=[[False, True]])


class GivesMasked:
    def __array__(self, dtype=None, copy=None):
        return MASKED


def with_masked_data():
    matrix = csr_array(np.ones((1, 2)))
    matrix.data = MASKED[0]
    return matrix


@pytest.mark.parametrize(
    "make",
    [lambda: MASKED, GivesMasked, with_masked_data, lambda: osw.RowSparse(MASKED, [0], (3, 2))],
)
def test_a_mask_is_never_dropped(make):
    with pytest.raises(osw.OpswitchError, match="would lose its mask"):
        ops.sum(make())


class Lengths(np.ndarray):
    """Like astropy's quantities."""

    unit = "km"


class Wrapped:
    """Like pint's quantities, which hand every other attribute on to their numbers."""

    units = "km"

    def __init__(self, numbers):
        self.numbers = numbers

    def __array__(self, dtype=None, copy=None):
        return self.numbers

    def __getitem__(self, key):
        return Wrapped(self.numbers[key])

    def __getattr__(self, name):
        return getattr(self.numbers, name)


class Table:
    """Like a data frame, whose columns are attributes too."""

    def __array__(self, dtype=None, copy=None):
        return np.ones(2)

    def __getattr__(self, name):
        if name != "unit":
            raise AttributeError(name)
        return np.ones(2)


@pytest.mark.parametrize(
    "use",
    [
        lambda x: ops.broadcast_add(np.ones(2), x),
        lambda x: ops.negative(np.ones(2), out=x),
        lambda x: ops.negative([x[0, ...]]),
        lambda x: osw.quantize(lambda x: x + 1, [x]),
        lambda x: one_graph(lambda y: ops.broadcast_add(y, x))(np.ones(2)),
        lambda x: osw.RowSparse(x, [0, 1], (3,)),
        osw.constant,
    ],
)
@pytest.mark.parametrize("make", [lambda x: x.view(Lengths), Wrapped])
def test_units_are_never_dropped(make, use):
    with pytest.raises(osw.OpswitchError, match="would lose its units .km.; .* strip those"):
        use(make(np.ones(2)))


def test_a_column_named_unit_is_no_unit():
    assert ops.negative(Table()).tolist() == [-1, -1]


class OldTensor:
    """Like a PyTorch tensor from which DLPack gives a read-only view, as NumPy 2.0's does."""

    def __init__(self, memory, negated=False):
        self.memory, self.negated = memory, negated

    def __dlpack__(self, **_):
        return self.memory.__dlpack__()

    def __dlpack_device__(self):
        return self.memory.__dlpack_device__()

    def numpy(self):
        return self.memory

    def is_neg(self):
        return self.negated

    def is_conj(self):
        return False

    def resolve_conj(self):
        return self

    def resolve_neg(self):
        return OldTensor(-self.memory) if self.negated else self


def test_a_tensor_can_be_written_whatever_dlpack_says():
    out = OldTensor(np.zeros(2))
    assert ops.negative(OldTensor(np.ones(2), negated=True), out=out) is out
    assert out.memory.tolist() == [1, 1]


class NewScalar(np.float32):
    """Like the scalars of NumPy 2.6, which give read-only views through DLPack."""

    def __dlpack__(self, **options):
        return np.broadcast_to(np.float32(self), ()).__dlpack__(**options)

    def __dlpack_device__(self):
        return np.empty(0).__dlpack_device__()


@pytest.mark.parametrize("kind", [np.float32, NewScalar])
def test_a_scalar_is_a_number_whether_or_not_it_offers_dlpack(kind):
    assert as_tensor(kind(2)).flags.writeable
    with pytest.raises(TypeError, match="must be an ndarray"):
        ops.negative(np.ones((), "f4"), out=kind(2))
    _, pullback = osw.vjp(lambda x, scale: x * scale, np.ones(2, "f4"), kind(2))
    dx, d_scale = pullback(np.ones(2, "f4"))
    assert dx.tolist() == [2, 2] and d_scale is None


@pytest.mark.peers
def test_pytorchs_negative_and_conjugate_bits_count():
    import torch

    z = torch.tensor([1 + 2j, 3 - 4j])
    assert ops.relu(z.conj().imag).tolist() == [0, 4]
    assert one_graph(ops.relu)(z.conj().imag).tolist() == [0, 4]
    assert ops.transpose(z.conj()).tolist() == [1 - 2j, 3 + 4j]
    with pytest.raises(osw.OpswitchError, match="negated or conjugated view"):
        ops.relu(np.ones(2, np.float32), out=z.conj().imag)


def add_one(x):
    x += 1


@pytest.mark.peers
@pytest.mark.parametrize(
    "write",
    [
        lambda x: ops.negative(np.ones(3, "f4"), out=x),
        lambda x: ops.negative(np.ones(3, "f4"), out=x, req="add"),
        lambda x: ops.negative(np.ones(2, "f4"), out=x[1:]),
        lambda x: ops.sgd_update(x, np.ones(3, "f4"), lr=1.0),
        osw.compile(add_one),
        one_graph(lambda x: ops.relu(x, out=x)),
    ],
)
def test_autograd_learns_of_a_write_into_a_tensor_that_it_saved(write):
    import torch

    weight, saved = torch.ones(3, requires_grad=True), torch.ones(3)
    total = (weight * saved).sum()
    osw.resolve(ops.negative, saved, out=saved)
    ops.negative(saved, out=saved, req="null")
    total.backward(retain_graph=True)
    assert weight.grad.tolist() == [1, 1, 1]
    write(saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()
