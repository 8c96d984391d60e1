"""The same inputs in other layouts and storage types."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from opswitch.storage import CSR, DENSE, ROW_SPARSE, Array, StorageType, Tensor, layout
from opswitch.storage.casts import cast, constant, map_buffers, to_dense
from opswitch.storage.tensors import stype
from opswitch.testing._case import Case, copied

# Beyond this many inputs, every combination of storage types would be thousands.
_ALL_COMBINATIONS_UP_TO = 4


def poisoned(like: Array) -> Array:
    """An array like this one, of values that show wherever they are read by mistake."""
    return np.full_like(like, np.nan if like.dtype.kind in "fc" else 77)


def stepped(array: Array, step: int = 2) -> Array:
    if array.ndim == 0:
        return array.copy()
    # Spare memory follows it, so a native kernel that ignores strides cannot crash.
    room = poisoned(np.empty((2, *array.shape[:-1], abs(step) * array.shape[-1]), array.dtype))
    view = room[0, ..., ::step]
    view[...] = array
    return view


def _read_only(array: Array) -> Array:
    copy = array.copy("K")
    copy.flags.writeable = False
    return copy


_LAYOUTS: dict[str, Callable[[Array], Array]] = {
    "C-ordered": lambda array: array.copy("C"),
    "transposed": lambda array: array.copy("F"),
    "channels-last": lambda array: layout.copy_in_order(array, layout.channels_last(array.ndim)),
    "stepped": stepped,
    "reversed": lambda array: stepped(array, -1),
    "read-only": _read_only,
    "constant": constant,
}


def layouts(case: Case) -> Iterator[tuple[str, list[Tensor]]]:
    """Fresh copies of the inputs in each layout, with its description."""
    present = [at for at, each in enumerate(case.inputs) if each is not None]

    def changed(change: Callable[[Tensor], Tensor], positions: Sequence[int]) -> list[Tensor]:
        return [(change if at in positions else copied)(x) for at, x in enumerate(case.inputs)]

    for name, convert in _LAYOUTS.items():
        # An input that is changed in place must stay writable and, if sparse, canonical.
        movable = name not in ("read-only", "constant")
        chosen = [
            at
            for at in present
            if at not in case.request.mutated or (movable and stype(case.inputs[at]) is DENSE)
        ]
        yield f"{name} inputs", changed(partial(map_buffers, convert=convert), chosen)
    for at in present if len(present) > 1 else ():
        if stype(case.inputs[at]) is DENSE and case.inputs[at].ndim > 1:
            yield f"{case.input_name(at)} transposed", changed(_LAYOUTS["transposed"], [at])
    if CSR in case.request.stypes:
        yield "64-bit indices", changed(_wide_indices, present)


def _wide_indices(tensor: Tensor) -> Tensor:
    copy = copied(tensor)
    if stype(copy) is CSR:
        copy.indices, copy.indptr = copy.indices.astype(np.int64), copy.indptr.astype(np.int64)
    return copy


def combinations(options: Sequence[Sequence[StorageType]]) -> list[tuple[StorageType, ...]]:
    """Ways to choose a storage type for each input, starting with all dense."""
    if len(options) <= _ALL_COMBINATIONS_UP_TO:
        return list(itertools.product(*options))
    groups = [range(len(options)), *([at] for at in range(len(options)))]
    found = [
        tuple(kind if at in group and kind in each else DENSE for at, each in enumerate(options))
        for kind in StorageType
        for group in groups
    ]
    return list(dict.fromkeys(found))


def storage_variants(case: Case) -> Iterator[Case]:
    """The call with its inputs in every other storage type that they can have."""
    options = [
        [DENSE] if each is None or at in case.request.mutated else _possible(each)
        for at, each in enumerate(case.inputs)
    ]
    for stypes in combinations(options):
        if stypes != tuple(map(stype, case.inputs)):
            pairs = zip(case.inputs, stypes, strict=True)
            yield case.with_inputs([None if x is None else cast(x, kind) for x, kind in pairs])


def _possible(tensor: Tensor) -> list[StorageType]:
    as_csr = tensor.ndim == 2 and tensor.dtype != np.float16
    return [DENSE] + [CSR] * as_csr + [ROW_SPARSE] * (tensor.ndim > 0)


def thinned(case: Case, rng: np.random.Generator) -> Case:
    """The call with some rows and elements dropped from each sparse input.

    A cast of dense values stores them all, and so hides what a kernel does about the others.
    """

    def thin(tensor: Tensor) -> Tensor:
        dense = np.array(to_dense(tensor))
        dense[rng.permutation(len(dense))[: (len(dense) + 1) // 3]] = 0
        dense[rng.random(dense.shape) < 0.3] = 0
        return cast(dense, stype(tensor))

    return case.with_inputs([x if stype(x) is DENSE else thin(x) for x in case.inputs])
