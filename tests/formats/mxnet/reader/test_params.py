import struct
import tracemalloc

import numpy as np
import pytest
from scipy.sparse import csr_array

import opswitch as osw
from opswitch.formats.mxnet.reader import params
from tests.formats.mxnet.writer import (
    DTYPES,
    MAGIC,
    dense_header,
    params_bytes,
    save_params,
    shape_bytes,
    sparse_bytes,
)
from tests.support import normal, stored_as

SPARSE = np.float32([[0, 1, 0], [0, 0, 0], [2, 0, 3]])
ONE = np.ones(1, np.float32)


@pytest.mark.parametrize("version", [0, 1, 2, 3])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_is_read_in_every_encoding(dtype, version, tmp_path):
    stored = {"arg:w": np.arange(6).reshape(2, 3).astype(dtype), "aux:größe": np.ones(1, dtype)}
    loaded = osw.load_params(str(save_params(tmp_path, stored, version)))
    assert list(loaded) == list(stored)
    for name, array in loaded.items():
        np.testing.assert_array_equal(array, stored[name], strict=True)
        assert array.flags.writeable and array.flags.aligned


@pytest.mark.parametrize("shape", [(), (2,)])
def test_bfloat16_comes_as_float32(shape, tmp_path):
    values = np.full(shape, -1.5, np.float32)
    stored = dense_header(shape, 12, 3) + values.reshape(-1).view(np.uint16)[1::2].tobytes()
    loaded = osw.load_params(save_params(tmp_path, {"w": stored}))
    np.testing.assert_array_equal(loaded["w"], values, strict=True)


def test_scalars_and_empty_arrays_are_kept_and_arrays_without_a_shape_left_out(tmp_path):
    stored = {
        "legacy": shape_bytes(()),
        "undefined": struct.pack("<Iii", MAGIC[2], -1, -1),
        "unknown": struct.pack("<Ii", MAGIC[3], 0) + shape_bytes((2, -1)),
        "scalar": np.array(True),
        "empty": np.ones((0, 3), np.float32),
    }
    loaded = osw.load_params(save_params(tmp_path, stored, 3))
    assert {name: array.shape for name, array in loaded.items()} == {"scalar": (), "empty": (0, 3)}


def test_arrays_without_names_are_numbered(tmp_path):
    loaded = osw.load_params(save_params(tmp_path, [ONE, ONE * 2]))
    assert loaded == {"0": 1, "1": 2}


@pytest.mark.parametrize("stype", ["csr", "row_sparse"])
@pytest.mark.parametrize("dense", [SPARSE, SPARSE * 0, SPARSE.astype(np.int32)])
def test_sparse_arrays_stay_sparse(stype, dense, tmp_path):
    (loaded,) = osw.load_params(save_params(tmp_path, [stored_as(dense, stype)])).values()
    assert osw.stype(loaded) == stype
    np.testing.assert_array_equal(osw.to_dense(loaded), dense, strict=True)


def test_a_csr_array_may_lack_row_pointers_and_its_float16_comes_as_float32(tmp_path):
    stored = [
        sparse_bytes((3, 2), ONE[:0], [], []),
        sparse_bytes((1, 2), ONE.astype("f2"), [0, 1], [1]),
    ]
    empty, half = osw.load_params(save_params(tmp_path, stored)).values()
    np.testing.assert_array_equal(empty.toarray(), np.zeros((3, 2), np.float32), strict=True)
    np.testing.assert_array_equal(half.toarray(), np.float32([[0, 1]]), strict=True)


def test_a_file_that_ends_anywhere_too_soon_is_called_truncated(tmp_path):
    arrays = {"a": normal(2), "b": csr_array(SPARSE), "c": stored_as(SPARSE, "row_sparse")}
    whole, path = params_bytes(arrays), tmp_path / "cut.params"
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(osw.OpswitchError, match=r"cut\.params.*truncated"):
            osw.load_params(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.example/spec/v1", "not in MXNet's .params format.*git-lfs"),
        (struct.pack("<QQQ", 0x112, 0, 2**40), "truncated or damaged"),
        (params_bytes([dense_header((2**15, 2**15))]), "array 1 of 1: .*4294967296 more bytes"),
        (params_bytes([dense_header((2**62, 4))]), "truncated or damaged"),
        (params_bytes([dense_header((0, 2**62, 2**62))]), "past the limit"),
        (params_bytes([dense_header((-2, -2))]), "negative"),
        (params_bytes([dense_header((1,), flag=13)]), "type flag must be from 0 to 12, got 13"),
        (params_bytes([struct.pack("<I", MAGIC[3] + 1)]), "newer encoding"),
        (params_bytes([struct.pack("<Ii", MAGIC[2], 7)]), "storage type"),
        (params_bytes([sparse_bytes((2, 2), ONE, [0, 1, 1], [2])]), r"lie in \[0, 2\)"),
        (params_bytes([sparse_bytes((2**40, 2), ONE, [0, 1], [0])]), "csr array is broken"),
        (params_bytes([sparse_bytes((2**30, 2), ONE[:0], [], [])]), "the limit is 16777216"),
        (params_bytes([sparse_bytes((2,), ONE, [5])]), r"lie in \[0, 2\)"),
        (params_bytes([ONE])[:-8] + struct.pack("<QQ", 1, 2**40), "truncated or damaged"),
        (params_bytes([ONE])[:-8] + struct.pack("<Q", 2), "one name for each"),
        (params_bytes({"a": ONE, "b": ONE})[:-1] + b"a", "two arrays have the name 'a'"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_damaged_file_is_refused_before_much_is_allocated(content, message, tmp_path):
    (path := tmp_path / "bad.params").write_bytes(content)
    tracemalloc.start()
    try:
        with pytest.raises(osw.OpswitchError, match=message):
            osw.load_params(path)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("limit", ["MAX_FILE_BYTES", "MAX_ARRAYS", "MAX_NAME_BYTES"])
def test_a_file_past_a_limit_is_refused(limit, monkeypatch, tmp_path):
    monkeypatch.setattr(params, limit, 1)
    with pytest.raises(osw.OpswitchError, match="the limit is 1"):
        osw.load_params(save_params(tmp_path, {"ab": ONE, "cd": ONE}))


def test_what_is_no_file_is_refused_with_the_fitting_built_in_error(tmp_path):
    for path, kind in ((tmp_path / "none", FileNotFoundError), (tmp_path, OSError), (0, TypeError)):
        with pytest.raises(kind, match="parameter file") as caught:
            osw.load_params(path)
        assert isinstance(caught.value, osw.OpswitchError)
