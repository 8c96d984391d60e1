"""The nodes that prepare features, which are mostly of `ai.onnx.ml`.

`onnx.reference` gives them the dtype of their input, and takes only some ranks and attributes.
"""

import math
from functools import lru_cache
from itertools import repeat
from typing import Any

import numpy as np

from opswitch.formats.onnx.nodes.shapes import padded
from opswitch.formats.onnx.nodes.table import Known, gathered, in_dtype, replaces
from opswitch.formats.onnx.nodes.values import is_opaque, known
from opswitch.storage import Array, Tensor


@replaces("ArrayFeatureExtractor")
def _extracted(x: Tensor, indices: Tensor) -> Tensor:
    x, indices = np.atleast_2d(x), indices.reshape(-1)
    return x[..., indices] if is_opaque(x) else gathered(x, indices, axis=x.ndim - 1)


@replaces("Binarizer")
def _binarizer(x: Tensor, *, threshold: float = 0.0) -> Tensor:
    return (x > threshold).astype(x.dtype)


@replaces("ZipMap")
def _zip_map(
    x: Known, *, classlabels_int64s: Any = (), classlabels_strings: Any = ()
) -> list[dict[Any, float]]:
    labels = classlabels_int64s or classlabels_strings
    if x.ndim not in (1, 2) or x.shape[-1] != len(labels):
        raise ValueError(f"it has {len(labels)} labels, and gets the shape {x.shape}")
    return [*map(dict, map(zip, repeat(labels), np.atleast_2d(x).tolist()))]


@replaces("DictVectorizer")
def _dict_vectorizer(x: Any, *, int64_vocabulary: Any = (), string_vocabulary: Any = ()) -> Tensor:
    """The input is a `defaultdict`, whose blank value has the type of the others."""
    blank = x.default_factory()
    row = [x.get(key, blank) for key in int64_vocabulary or string_vocabulary]
    return np.array([row], getattr(blank, "dtype", object))


@replaces("Scaler")
def _scaler(x: Tensor, *, offset: Any = (0.0,), scale: Any = (1.0,)) -> Tensor:
    x = x if x.dtype.kind == "f" else x.astype(np.float32)
    return in_dtype((x - _per_feature(offset, x)) * _per_feature(scale, x), np.float32)


def _per_feature(values: Any, x: Tensor) -> Tensor:
    """The features lie along the second axis, or along the only one."""
    if len(values) == 1:
        return x.dtype.type(values[0])
    if len(values) != x.shape[min(1, x.ndim - 1)]:
        raise ValueError(f"it has values for {len(values)} features, and gets the shape {x.shape}")
    return np.array(values, x.dtype).reshape(-1, *[1] * (x.ndim - 2))


@replaces("Normalizer")
def _normalizer(x: Tensor, *, norm: str = "MAX") -> Tensor:
    x, order = in_dtype(x, np.float32), {"MAX": None, "L1": 1, "L2": 2}[norm]
    if order:
        norms = np.linalg.vector_norm(x, axis=-1, keepdims=True, ord=order)
    else:
        norms = x.max(-1, keepdims=True)
    return x / np.where(norms == 0, 1, norms)


@replaces("Imputer")
def _imputer(
    x: Tensor, *, imputed_value_floats: Any = (), imputed_value_int64s: Any = (),
    replaced_value_float: float = 0.0, replaced_value_int64: int = 0,
) -> Tensor:  # fmt: skip
    missing = replaced_value_float if imputed_value_floats else replaced_value_int64
    values = _per_feature(imputed_value_floats or imputed_value_int64s, x)
    return np.where(x != x if math.isnan(missing) else x == missing, values, x)


@replaces("FeatureVectorizer")
def _feature_vectorizer(*inputs: Tensor, inputdimensions: Any) -> Tensor:
    parts = []
    for x, width in zip(inputs, inputdimensions, strict=True):
        rows = x.reshape(x.shape[0], math.prod(x.shape[1:])) if x.ndim > 1 else x.reshape(1, -1)
        rows = in_dtype(rows[:, :width], np.float32)
        parts.append(padded(rows, [(0, 0), (0, width - rows.shape[1])]))
    return np.concatenate(parts, 1)


@lru_cache(maxsize=256)
def _numbered(keys: tuple[str, ...]) -> dict[str, int]:
    return {key: at for at, key in reversed([*enumerate(keys)])}


def _places_among(keys: tuple[str, ...], x: Tensor) -> Array:
    """A string that is none of the keys gets their count."""
    if not is_opaque(x):
        raise TypeError(f"it takes strings, got {x.dtype}")
    found = map(_numbered(keys).get, x.ravel().tolist(), repeat(len(keys)))
    return np.fromiter(found, np.int64, x.size).reshape(x.shape)


@replaces("OneHotEncoder")
def _one_hot_encoder(
    x: Tensor, *, cats_int64s: Any = (), cats_strings: Any = (), zeros: int = 1
) -> Tensor:
    if cats_strings:
        x, cats_int64s = _places_among(cats_strings, x), np.arange(len(cats_strings))
    is_hot = in_dtype(x if zeros else known(x), np.int64)[..., None] == np.array(cats_int64s)
    if not (zeros or is_hot.any(-1).all()):
        raise ValueError("a value is in no category, and 'zeros' is 0")
    return is_hot.astype(np.float32)


@replaces("LabelEncoder", since=2)
def _label_encoder(
    x: Tensor, *, keys_floats: Any = (), keys_int64s: Any = (), keys_tensor: Any = None,
    values_floats: Any = (), values_int64s: Any = (), values_tensor: Any = None,
    default_float: float = -0.0, default_int64: int = -1, default_tensor: Any = None,
    values_strings: Any = (), default_string: str = "_Unused", keys_strings: Any = (),
) -> Tensor:  # fmt: skip
    keys = keys_strings or keys_floats or keys_int64s if keys_tensor is None else keys_tensor
    if values_strings:
        values_tensor = np.array(values_strings, object)
    elif values_tensor is None:
        values_tensor = np.float32(values_floats) if values_floats else np.int64(values_int64s)
    if default_tensor is None:
        usual = {"f": default_float, "O": default_string}.get(
            values_tensor.dtype.kind, default_int64
        )
        default_tensor = np.array([usual], values_tensor.dtype)
    if not 0 < len(keys) == len(values_tensor):
        raise ValueError(f"it has {len(keys)} keys and {len(values_tensor)} values")
    table = np.concatenate([values_tensor, default_tensor.reshape(1)])
    if type(keys[0]) is str:
        return table[_places_among(tuple(keys), x), ...]
    x = known(x) if is_opaque(table) else x
    keys, firsts = np.unique(np.array(keys, x.dtype), return_index=True)
    places = np.minimum(np.searchsorted(keys, x), len(keys) - 1)
    nearest, table = gathered(keys, places), table[[*firsts, -1]]
    places = np.where((nearest == x) | ((nearest != nearest) & (x != x)), places, len(keys))
    return table[places, ...] if is_opaque(table) else gathered(table, places)


@replaces("CategoryMapper")
def _category_mapper(x: Tensor, *, cats_int64s: Any, cats_strings: Any, **defaults: Any) -> Tensor:
    if is_opaque(x):
        return _label_encoder(x, keys_strings=cats_strings, values_int64s=cats_int64s, **defaults)
    return _label_encoder(x, keys_int64s=cats_int64s, values_strings=cats_strings, **defaults)
