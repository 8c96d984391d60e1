"""The nodes that prepare features, which are mostly of `ai.onnx.ml`.

`onnx.reference` gives them the dtype of their input, and takes only some ranks and attributes.
"""

import math
from itertools import pairwise, product
from typing import Any

import numpy as np

from opswitch.formats.onnx.nodes.shapes import padded
from opswitch.formats.onnx.nodes.table import gathered, in_dtype, replaces
from opswitch.formats.onnx.nodes.values import known
from opswitch.operators.primitives.calls import NumPyCall, Operand, numpy_call
from opswitch.runtime.errors import InvalidValue
from opswitch.storage import Array, Spec, Tensor
from opswitch.storage.spec import require_memory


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


@replaces("OneHotEncoder")
def _one_hot_encoder(x: Tensor, *, cats_int64s: Any, zeros: int = 1) -> Tensor:
    is_hot = in_dtype(x if zeros else known(x), np.int64)[..., None] == np.array(cats_int64s)
    if not (zeros or is_hot.any(-1).all()):
        raise ValueError("a value is in no category, and 'zeros' is 0")
    return is_hot.astype(np.float32)


@replaces("LabelEncoder", since=2)
def _label_encoder(
    x: Tensor, *, keys_floats: Any = (), keys_int64s: Any = (), keys_tensor: Any = None,
    values_floats: Any = (), values_int64s: Any = (), values_tensor: Any = None,
    default_float: float = -0.0, default_int64: int = -1, default_tensor: Any = None,
    values_strings: Any = (), default_string: str = "_Unused",
) -> Tensor:  # fmt: skip
    keys = np.array(keys_floats or keys_int64s, x.dtype) if keys_tensor is None else keys_tensor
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
    keys, firsts = np.unique(keys, return_index=True)
    table = np.concatenate([values_tensor[firsts], default_tensor.reshape(1)])
    x = known(x) if "O" in (keys.dtype.kind, table.dtype.kind) else x
    places = np.minimum(np.searchsorted(keys, x), len(keys) - 1)
    nearest = looked_up(keys, places)
    is_found = (nearest == x) | ((nearest != nearest) & (x != x))
    return looked_up(table, np.where(is_found, places, len(keys)))


@replaces("TfIdfVectorizer")
def _tf_idf(
    x: Tensor, *, mode: str, min_gram_length: int, max_gram_length: int, max_skip_count: int,
    ngram_counts: Any, ngram_indexes: Any, pool_int64s: Any, weights: Any = (),
) -> Tensor:  # fmt: skip
    if not all(0 <= start <= len(pool_int64s) for start in ngram_counts):
        raise InvalidValue(f"'ngram_counts' must be places in the pool, got {ngram_counts!r:.200}")
    grams = [
        pool_int64s[at : at + length]
        for length, ends in enumerate(pairwise([*ngram_counts, len(pool_int64s)]), 1)
        for at in range(*ends, length)
    ]
    columns = dict(zip(grams, ngram_indexes, strict=True))
    lengths = range(max(min_gram_length, 1), min(max_gram_length, len(ngram_counts)) + 1)
    require_memory(result := Spec((*x.shape[:-1], max(ngram_indexes) + 1), np.float32))

    def counted(tokens: Array) -> Array:
        counts = np.zeros((*tokens.shape[:-1], result.shape[-1]), np.float32)
        for found, row in zip(np.atleast_2d(counts), np.atleast_2d(tokens).tolist(), strict=True):
            for length, step in product(lengths, range(1, min(max_skip_count, len(row)) + 2)):
                if length > 1 or step == 1:
                    seen = zip(*(row[at * step :] for at in range(length)), strict=False)
                    np.add.at(found, [columns[gram] for gram in seen if gram in columns], 1)
        return counts

    (counts,) = numpy_call(x, calls=[NumPyCall(counted, (Operand(0),), {})], results=[result])
    factors = np.ones(result.shape[-1], np.float32)
    factors[list(ngram_indexes)] = weights or 1
    return {"TF": counts, "IDF": np.minimum(counts, 1) * factors, "TFIDF": counts * factors}[mode]


def looked_up(table: Any, places: Tensor) -> Tensor:
    """No trace holds strings, so a table of them waits until the model runs."""
    return table[known(places)] if table.dtype.kind in "OU" else gathered(table, places)
