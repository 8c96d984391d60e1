"""`.params` files: a header, a list of arrays, and a list of their names. All is little-endian."""

import math
import struct
from typing import Any, BinaryIO

import numpy as np

from opswitch.formats.files import FilePath, opened
from opswitch.runtime import sparse
from opswitch.runtime.errors import InvalidValue, LimitError, citing
from opswitch.runtime.memory import available_memory
from opswitch.storage import Array, Shape, Tensor
from opswitch.storage.csr import canonical_csr
from opswitch.storage.row_sparse import RowSparse, canonical_row_sparse
from opswitch.storage.spec import MAX_LENGTH, MAX_RANK, checked_shape

MAX_FILE_BYTES = 64 << 30
MAX_ARRAYS = 1_000_000
MAX_NAME_BYTES = 1 << 16
# An all-zero CSR array may be stored without its row pointers, so the file's size does not bound
# what they take. This is for all such arrays of one file together.
MAX_IMPLIED_ROWS = 1 << 24

_MAGIC = struct.pack("<Q", 0x112)
# V1 has 64-bit lengths, V2 adds the storage type, and in V3 a shape without axes is a scalar.
# Before these, an array starts with its rank.
_V1, _V2, _V3 = 0xF993FAC8, 0xF993FAC9, 0xF993FACA
_UNDEFINED, _DENSE, _ROW_SPARSE, _CSR = -1, 0, 1, 2
_INDEX_ARRAYS = {_UNDEFINED: 0, _DENSE: 0, _ROW_SPARSE: 1, _CSR: 2}

# By MXNet's type flag. The last one is bfloat16, which is the upper half of a float32.
DTYPES = ("f4", "f8", "f2", "u1", "i4", "i1", "i8", "?", "i2", "u2", "u4", "u8", "f4")
_BFLOAT16 = 12


def load_params(path: FilePath) -> dict[str, Tensor]:
    """Read an MXNet `.params` file into `{stored name: array}`.

    Names keep their `arg:` or `aux:` prefix; a file without names gives "0", "1" and so on. Sparse
    arrays stay sparse. bfloat16, and float16 in a CSR array, come as float32.
    """
    with opened(path, "parameter", min(MAX_FILE_BYTES, available_memory())) as (file, size):
        start = file.read(40)
        if start[:8] != _MAGIC[: len(start)]:
            raise InvalidValue(f"it is not in MXNet's .params format: it starts with {start!r}")
        file.seek(0)
        reader = _Reader(file, size)
        _, _, count = reader.numbers("<QQQ")
        reader.require(4 * count)
        if count > MAX_ARRAYS:
            raise LimitError(f"it lists {count} arrays; the limit is {MAX_ARRAYS}")
        arrays = []
        for position in range(count):
            with citing(f"array {position + 1} of {count}"):
                arrays.append(reader.tensor())
        named = zip(reader.names(count), arrays, strict=True)
        return {name: array for name, array in named if array is not None}


class _Reader:
    """Checks each size against the bytes that are left before it allocates."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file, self._size = file, size
        self._implied_rows = 0

    def require(self, count: int) -> None:
        if count > (left := self._size - self._file.tell()):
            raise InvalidValue(
                f"the file is truncated or damaged: {count} more bytes are needed at offset "
                f"{self._size - left}, and it has {left}"
            )

    def numbers(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self._elements((struct.calcsize(layout),), "u1").data)

    def names(self, count: int) -> list[str]:
        (listed,) = self.numbers("<Q")
        if listed == 0:
            return [str(position) for position in range(count)]
        if listed != count:
            raise InvalidValue(f"it must have one name for each of {count} arrays, got {listed}")
        names: dict[str, None] = {}
        for _ in range(count):
            (length,) = self.numbers("<Q")
            self.require(length)
            if length > MAX_NAME_BYTES:
                raise LimitError(f"a name has {length} bytes; the limit is {MAX_NAME_BYTES}")
            name = self._file.read(length).decode(errors="backslashreplace")
            if name in names:
                raise InvalidValue(f"two arrays have the name {name!r}")
            names[name] = None
        return list(names)

    def tensor(self) -> Tensor | None:
        """The next array, or None for one that was saved before it had a shape."""
        (version,) = self.numbers("<I")
        (storage,) = self.numbers("<i") if version in (_V2, _V3) else (_DENSE,)
        if storage not in _INDEX_ARRAYS:
            raise InvalidValue(f"the storage type must be 0, 1 or 2, got {storage}")
        stored_shape = self._shape() if _INDEX_ARRAYS[storage] else None
        shape = self._shape() if version in (_V1, _V2, _V3) else self._lengths(version, "I")
        if shape is None or (shape == () and version != _V3):
            return None
        _device_type, _device_number, flag = self.numbers("<iii")
        if not _INDEX_ARRAYS[storage]:
            return self._array(flag, shape)
        parts = [(self.numbers("<i")[0], self._shape()) for _ in range(_INDEX_ARRAYS[storage])]
        values = self._array(flag, stored_shape)
        indices = [self._array(*part) for part in parts]
        if storage == _CSR:
            return self._csr(values, *indices, shape=shape)
        return canonical_row_sparse(RowSparse(values, indices[0], shape))

    def _shape(self) -> Shape | None:
        (rank,) = self.numbers("<i")
        return None if rank == _UNDEFINED else self._lengths(rank, "q")

    def _lengths(self, rank: int, code: str) -> Shape | None:
        if not 0 <= rank <= MAX_RANK:
            raise InvalidValue(
                f"the file is damaged or in a newer encoding: the number of axes must be from 0 to "
                f"{MAX_RANK}, got {rank}"
            )
        lengths = self.numbers(f"<{rank}{code}")
        return None if _UNDEFINED in lengths else checked_shape(lengths)

    def _array(self, flag: int, shape: Shape | None) -> Array:
        if not 0 <= flag < len(DTYPES):
            raise InvalidValue(f"the type flag must be from 0 to {len(DTYPES) - 1}, got {flag}")
        if shape is None:
            raise InvalidValue("a part of the sparse array has no shape")
        if flag == _BFLOAT16:
            bits = self._elements(shape, "u2").astype(np.uint32)
            return np.left_shift(bits, 16, out=bits).view(np.float32)
        if DTYPES[flag] == "?":
            return self._elements(shape, "u1").astype(bool)
        return self._elements(shape, DTYPES[flag])

    def _elements(self, shape: Shape, code: str) -> Array:
        dtype = np.dtype("<" + code)
        self.require(math.prod(shape) * dtype.itemsize)
        # Even an empty array must have lengths whose product NumPy can count in bytes.
        if 8 * math.prod(filter(None, shape)) > MAX_LENGTH:
            raise LimitError(f"the shape {shape} is past the limit of 2**60 elements")
        array = np.empty(math.prod(shape), dtype)
        if self._file.readinto(array) != array.nbytes:  # type: ignore[attr-defined]
            raise InvalidValue("the file was truncated while it was being read")
        return array.reshape(shape)

    def _csr(self, values: Array, indptr: Array, indices: Array, *, shape: Shape) -> Tensor:
        if len(shape) != 2:
            raise InvalidValue(f"a csr array must have 2 axes, got shape {shape}")
        if not values.size and not indptr.size:
            self._implied_rows += shape[0]
            if self._implied_rows > MAX_IMPLIED_ROWS:
                raise LimitError(
                    f"all-zero csr arrays have {self._implied_rows} rows; "
                    f"the limit is {MAX_IMPLIED_ROWS}"
                )
            indptr = np.zeros(shape[0] + 1, np.int64)
        if indptr.dtype.kind not in "iu" or indices.dtype.kind not in "iu":
            raise InvalidValue(f"csr indices must be integers, got {indptr.dtype}, {indices.dtype}")
        if values.dtype == np.float16:
            values = values.astype(np.float32)
        try:
            matrix = sparse.csr_array((values, indices, indptr), shape=(shape[0], shape[1]))
        except ValueError as error:
            raise InvalidValue(f"the csr array is broken: {error}") from None
        return canonical_csr(matrix)
