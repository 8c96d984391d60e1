"""The nodes that read text. No trace holds strings, so they get real arrays of Python objects."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import pairwise, product
from typing import Any

import numpy as np

from opswitch.formats.onnx.nodes.table import contributed, replaces
from opswitch.formats.onnx.nodes.values import is_opaque
from opswitch.operators.primitives.calls import NumPyCall, Operand, numpy_call
from opswitch.runtime.errors import InvalidType, InvalidValue
from opswitch.storage import Array, Spec, Tensor
from opswitch.storage.casts import constant
from opswitch.storage.spec import require_memory

_CASES: dict[str, Callable[[str], str]] = {"NONE": str, "LOWER": str.lower, "UPPER": str.upper}
_START_MARK, _END_MARK = "\x02", "\x03"


def _texts(x: Tensor) -> list[str]:
    if not is_opaque(x):
        raise InvalidType(f"it takes strings, got {x.dtype}")
    return list(x.flat)


def _padded_rows(rows: Sequence[list[str]], shape: Sequence[int], filler: str) -> Array:
    longest = max(map(len, rows), default=0)
    filled = [row + [filler] * (longest - len(row)) for row in rows]
    return np.array(filled, object).reshape(*shape, longest)


def _pattern(text: str) -> re.Pattern[str]:
    """Files hold the syntax of RE2, whose classes are ASCII. Python misreads its named ones."""
    if re.search(r"\[:\^?[a-z]+:\]", text):
        raise InvalidValue(f"classes such as [:alpha:] are not supported, got {text!r:.200}")
    return re.compile(text, re.ASCII)


@replaces("StringConcat")
def _joined(first: Tensor, second: Tensor) -> Tensor:
    return np.asarray(first + second, object)


@replaces("RegexFullMatch")
def _matches(x: Tensor, *, pattern: str) -> Tensor:
    return np.array([*map(_pattern(pattern).fullmatch, _texts(x))], bool).reshape(x.shape)


@replaces("StringSplit")
def _split(x: Tensor, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Tensor, Tensor]:
    rows = [text.split(delimiter or None, maxsplit) if text else [] for text in _texts(x)]
    return _padded_rows(rows, x.shape, ""), np.array([*map(len, rows)], np.int64).reshape(x.shape)


@replaces("StringNormalizer")
def _normalized(
    x: Tensor, *, case_change_action: str = "NONE", is_case_sensitive: int = 0, locale: str = "",
    stopwords: Any = (),
) -> Tensor:  # fmt: skip
    if x.shape[:-1] not in ((), (1,)):
        raise ValueError(f"its input must be one row of strings, got shape {x.shape}")
    folded, changed = _CASES["NONE" if is_case_sensitive else "LOWER"], _CASES[case_change_action]
    dropped = {*map(folded, stopwords)}
    kept = [changed(text) for text in _texts(x) if folded(text) not in dropped]
    return np.array(kept or [""], object).reshape(*x.shape[:-1], -1)


@contributed("Tokenizer")
def _tokens(
    x: Tensor, *, mark: int, mincharnum: int, pad_value: str, tokenexp: str = "",
    separators: Any = (),
) -> Tensor:  # fmt: skip
    token, gaps = _pattern(tokenexp), [*map(_pattern, separators)]

    def tokens_of(text: str) -> list[str]:
        found = [each[0] for each in token.finditer(text)] if tokenexp else [text]
        for gap in gaps:
            found = [part for each in found for part in gap.split(each)[:: gap.groups + 1]]
        found = [each for each in found if len(each) >= max(mincharnum, 1)]
        return [_START_MARK, *found, _END_MARK] if mark else found

    return _padded_rows([*map(tokens_of, _texts(x))], x.shape, pad_value)


@replaces("TfIdfVectorizer")
def _tf_idf(
    x: Tensor, *, mode: str, min_gram_length: int, max_gram_length: int, max_skip_count: int,
    ngram_counts: Any, ngram_indexes: Any, pool_int64s: Any = (), pool_strings: Any = (),
    weights: Any = (),
) -> Tensor:  # fmt: skip
    columns, factors = _grams(pool_int64s or pool_strings, ngram_counts, ngram_indexes, weights)
    lengths = range(max(min_gram_length, 1), min(max_gram_length, len(ngram_counts)) + 1)
    require_memory(result := Spec((*x.shape[:-1], len(factors)), np.float32))

    def counted(tokens: Array) -> Array:
        counts = np.zeros((*tokens.shape[:-1], len(factors)), np.float32)
        for found, row in zip(np.atleast_2d(counts), np.atleast_2d(tokens).tolist(), strict=True):
            for length, step in product(lengths, range(1, min(max_skip_count, len(row)) + 2)):
                if length > 1 or step == 1:
                    seen = zip(*(row[at * step :] for at in range(length)), strict=False)
                    np.add.at(found, [columns[gram] for gram in seen if gram in columns], 1)
        return counts

    traced = partial(numpy_call, calls=[NumPyCall(counted, (Operand(0),), {})], results=[result])
    counts = counted(x) if is_opaque(x) else traced(x)[0]
    if mode == "TF":
        return counts
    return (np.minimum(counts, 1) if {"IDF": True, "TFIDF": False}[mode] else counts) * factors


@lru_cache(maxsize=16)
def _grams(pool: Any, starts: Any, columns: Any, weights: Any) -> tuple[dict[Any, int], Tensor]:
    """The column of each n-gram, and the weight of each column."""
    if not all(0 <= start <= len(pool) for start in starts):
        raise InvalidValue(f"'ngram_counts' must be places in the pool, got {starts!r:.200}")
    grams = [
        pool[at : at + length]
        for length, ends in enumerate(pairwise([*starts, len(pool)]), 1)
        for at in range(*ends, length)
    ]
    require_memory(row := Spec((max(columns) + 1,), np.float32))
    factors = np.ones(row.shape, row.dtype)
    factors[list(columns)] = weights or 1
    return dict(zip(grams, columns, strict=True)), constant(factors)
