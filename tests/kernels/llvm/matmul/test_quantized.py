"""Generated products of 8-bit integers and of packed weights, in the tiles of every CPU."""

import itertools

import attrs
import numpy as np
import pytest
from llvmlite import binding

import opswitch as osw
from opswitch.dispatch import cache
from opswitch.kernels.llvm.jit.variant import Tile
from opswitch.kernels.llvm.matmul import tiling
from opswitch.kernels.llvm.matmul.codegen import tiles
from opswitch.storage.layout import channels_last, copy_in_order
from tests.support import assert_close, integers, normal, reference, run_on


@pytest.fixture(params=[(16, False), (32, False), (32, True), (64, True)], ids=str)
def any_cpu(request, monkeypatch):
    """LLVM splits wide vectors, and a CPU without VNNI gets its arithmetic written out."""
    size, has_vnni = request.param
    pretended = attrs.evolve(tiling.llvm(), register_bytes=size, has_vnni=has_vnni)
    monkeypatch.setattr(tiling, "llvm", lambda: pretended)
    cache.clear()
    yield
    cache.clear()


def assert_exact(op, *inputs, **attributes):
    found, expected = (
        run_on("llvm", op, *inputs, **attributes),
        reference(op, *inputs, **attributes),
    )
    np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.sweep
@pytest.mark.parametrize(("dtype", "zero"), [("u1", None), ("u1", 200), ("i1", None), ("i1", -77)])
def test_a_dense_layer_is_exact_at_the_edges_of_its_blocks(any_cpu, dtype, zero):
    zero = zero and np.array(zero, dtype)
    for rows, (features, hidden) in itertools.product((1, 9, 101), ((1, 1), (1601, 64), (35, 256))):
        x, weight = integers(dtype, rows, features), integers("i1", hidden, features)
        assert_exact("_int8_FullyConnectedSums", x, weight // 2, zero)
        found = run_on("llvm", "_int8_FullyConnectedSums", x, weight, zero)
        assert (found == (x.astype(int) - (zero or 0)) @ weight.T.astype(int)).all()


@pytest.mark.parametrize(
    "pair", [(127, 127), (64, 64), (64, 65), (-128, 0), (-128, -1), (127, -128)]
)
def test_the_largest_products_do_not_saturate(any_cpu, pair):
    x, weight = np.full((3, 4096), 255, "u1"), np.int8([pair * 2048])
    found = run_on("llvm", "_int8_FullyConnectedSums", x, weight)
    assert found.tolist() == [[255 * sum(pair) * 2048]] * 3
    # Of an odd count of channels, neighbours may belong to two taps.
    x, weight = np.full((1, 3, 2), 255, "u1"), np.int8([[[0, pair[1]], [0, 0], [pair[0], 0]]])
    assert run_on("llvm", "_int8_ConvolutionSums", x, weight).item() == 255 * sum(pair)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("image", "filters", "attributes"),
    [
        ((2, 3, 23, 19), (64, 3, 9, 9), {"stride": 2, "pad": 3}),
        ((1, 70, 5, 9), (64, 70, 3, 3), {"pad": 1}),
        ((2, 37, 9, 12), (37, 1, 3, 3), {"pad": 2, "num_group": 37}),
        ((2, 15, 140), (192, 5, 5), {"dilate": 3, "pad": 20, "num_group": 3}),
    ],
)
def test_a_convolution_pads_with_its_zero_point_in_either_layout(
    any_cpu, image, filters, attributes
):
    x, weight, zero = integers("i1", *image), integers("i1", *filters), np.array(-100, "i1")
    for data, divisor in itertools.product((x, copy_in_order(x, channels_last(x.ndim))), (1, 2)):
        assert_exact("_int8_ConvolutionSums", data, weight // divisor, zero, **attributes)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", ["u1", "i1"])
def test_a_calibrated_layer_runs_on_the_same_tiles(any_cpu, dtype):
    scale, half = np.full(64, 2.0**-10, "f4"), np.full(64, 0.5, "f4")
    layer = integers(dtype, 7, 50), integers("i1", 64, 50), scale, 6 * half, half
    assert_exact("_int8_FullyConnected", *layer, act="relu", dtype="uint8")


@pytest.mark.sweep
@pytest.mark.parametrize(("bits", "zeros"), [(4, None), (4, "u1"), (8, "f4"), (2, None)])
def test_packed_weights_give_the_product_of_their_floats(any_cpu, bits, zeros):
    for features, block in ((32, 32), (832, 64), (416, 256)):
        blocks = -(-features // block)
        weight, scales = integers("u1", 60, blocks, block * bits // 8), normal(60, blocks)
        zero = zeros and (integers("u1", 60, blocks) >> 8 - bits).astype(zeros)
        for x in (normal(1, features), normal(features, 2).T, normal(2, 53, features)):
            found = run_on("llvm", "_packed_FullyConnected", x, weight, scales, zero, bits=bits)
            inputs = x.astype("f8"), weight, scales, zero
            assert_close(found, reference("_packed_FullyConnected", *inputs, bits=bits), 3e-6)


def test_the_lowest_bits_of_a_byte_are_the_first_weight():
    weight, x = np.uint8([[[0x21, 0xF0, 0, 0]]]), np.eye(8, dtype="f4")
    found = run_on("llvm", "_packed_FullyConnected", x, weight, np.float32([[0.5]]))
    assert found.ravel().tolist() == [-3.5, -3, -4, 3.5, -4, -4, -4, -4]


def test_constant_weights_are_packed_again_for_other_scales():
    x, weight = normal(3, 32), osw.constant(integers("u1", 8, 1, 16))
    for scales in (normal(8, 1), normal(8, 1, seed=1)):
        for given in (scales, osw.constant(scales)):
            call = "_packed_FullyConnected", x, weight, given
            assert_close(run_on("llvm", *call), reference(*call), 3e-6)


@pytest.mark.parametrize(
    ("tile", "cpu", "instruction"),
    [
        (Tile(6, 4, 16, "quads"), "znver4", "vpdpbusd"),
        (Tile(6, 2, 8, "quads"), "alderlake", "vpdpbusd"),
        (Tile(6, 4, 16, "narrow"), "skylake-avx512", "vpmaddubsw"),
        (Tile(4, 2, 4, "narrow"), "x86-64-v2", "pmaddubsw"),
    ],
)
def test_another_cpu_gets_its_own_instruction(monkeypatch, tile, cpu, instruction):
    monkeypatch.setattr(tiles, "has_instruction", lambda *_: True)
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple("x86_64-linux-gnu").create_target_machine(cpu)
    with binding.parse_assembly(str(tiles.generate(tile))) as module:
        module.verify()
        assert machine.emit_assembly(module).count(instruction) == (tile.rows + 3) * tile.vectors


def test_constant_weights_are_packed_again_for_other_features():
    weight, scales = osw.constant(integers("u1", 40, 1, 64)), osw.constant(normal(40, 1))
    for features in (96, 32):
        call = "_packed_FullyConnected", normal(3, features), weight, scales
        assert_close(run_on("llvm", *call), reference(*call), 3e-6)


def test_a_deconvolution_is_packed_again_where_its_target_gives_another_padding():
    weight = osw.constant(normal(4, 8, 4, 4))
    for side in (7, 8, 9):
        call, attributes = ("Deconvolution", normal(1, 4, side, side), weight), {"target_shape": 12}
        found = run_on("llvm", *call, stride=2, **attributes)
        assert_close(found, reference(*call, stride=2, **attributes), 3e-6)
