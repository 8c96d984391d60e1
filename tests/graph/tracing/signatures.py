"""Calls of NumPy's functions and methods, with each parameter by position and by keyword."""

import copy
import inspect
import itertools
import warnings

import numpy as np

import opswitch as osw
from tests.graph.tracing.promise import assert_same, function_of
from tests.support import one_graph

# A line has a function, its required arguments, and after a bar the parameters that NumPy 2.0
# does not tell. A name that starts with `a.` is a method.
_UFUNC = "out * where casting order dtype subok"
_REDUCE = "axis dtype out keepdims initial where"
CALLS = f"""
np.sum a; np.prod a; np.any a; np.all a; np.max a; np.amax a; np.min a; np.amin a; np.mean a
np.var a; np.std a; np.nansum a; np.nanmean a; np.ptp a; np.linalg.norm a; np.nanmax a
np.linalg.vector_norm a; np.linalg.matrix_norm a; np.cumsum a; np.argmax a; np.round a
np.full_like a 2.5; np.full_like a None; np.full_like a b; np.zeros_like a; np.ones_like a
np.astype a 'f4'; np.copy a; np.real a; np.reshape a (-1,1); np.ravel a; np.transpose a
np.swapaxes a 0 -1; np.moveaxis a 0 -1; np.rollaxis a -1; np.flip a; np.split a 1; np.hsplit a 1
np.vsplit a 1; np.dsplit a 1; np.array_split a 2; np.array_split a [2,1]; np.matrix_transpose a
np.expand_dims a (0,-1); np.squeeze a; np.atleast_1d a; np.atleast_2d a b; np.atleast_3d a
np.broadcast_to a (2,3,3); np.broadcast_arrays a b; np.meshgrid a b; np.stack [a,b]; np.size a
np.hstack [a,b]; np.vstack [a,b]; np.dstack [a,b]; np.column_stack [a,b]; np.append a b
np.roll a 1; np.roll a (1,-1); np.diff a; np.pad a 1; np.pad a (1,2); np.ndim a; np.shape a
np.tensordot a b; np.linalg.tensordot a b; np.linalg.matmul a b; np.outer a b; np.linalg.outer a b
np.nan_to_num a; np.select [m,~m] [a,b]; np.take a i; np.take a 1; np.take_along_axis a i 0
np.fill_diagonal a 2; np.fill_diagonal a b; np.put a i b; np.place a m b; np.put_along_axis a i b 0
np.choose i [a,b]; np.tril_indices_from a; np.iscomplexobj a; np.trace a; np.compress [1,0] a
np.clip a 0 1 | {_UFUNC}; np.clip a b None | {_UFUNC}; np.clip a | * min max a_min a_max out where
np.concatenate [a,b] | axis out * dtype casting; np.dot a b | out; np.inner a b |; np.vdot a b |
np.where m a b |; np.copyto a b | casting where; np.copyto a 2.5 | casting where
np.putmask a m b |; np.putmask a i 2.5 |; np.can_cast a 'f4' | casting; np.result_type a b |
np.add a b | {_UFUNC} signature; np.power a b | {_UFUNC}; np.divide a 0 | {_UFUNC}
np.log a | {_UFUNC}; np.less a b | {_UFUNC}; np.less a 2**70 | {_UFUNC}; np.arctanh a | {_UFUNC}
np.divmod a b | * out where dtype; np.modf a | * out where; np.matmul a b | out * dtype axes order
np.add.outer a b | * out where dtype casting order; np.power.outer a b | * out where dtype
np.add.reduce a | {_REDUCE}; np.maximum.reduce a | {_REDUCE}; np.logical_or.reduce a | {_REDUCE}
np.subtract.reduce a | {_REDUCE}; np.add.accumulate a | axis dtype out; np.add.at a i 2 |
np.add.reduceat a [0,1] | axis dtype out; np.negative.at a i |; np.multiply.at a m 2 |
a.sum | {_REDUCE}; a.prod | {_REDUCE}; a.max | axis out keepdims initial where
a.min | axis out keepdims initial where; a.mean | axis dtype out keepdims * where
a.any | axis dtype out keepdims * where; a.all | axis dtype out keepdims * where
a.var | axis dtype out ddof keepdims * where mean; a.std | axis dtype out ddof keepdims * where
a.argmax | axis out * keepdims; a.argmin | axis out * keepdims; a.argsort | axis kind * stable
a.argpartition 0 | axis; a.cumsum | axis dtype out; a.cumprod | axis dtype out
a.diagonal | offset axis1 axis2; a.trace | offset axis1 axis2 dtype out; a.dot b | out
i.choose a b | * out mode; i.choose [a,b] | * out mode; a.conj |; a.conjugate b |
a.put i b | mode; a.put indices=i values=b | * mode; a.ravel | order; a.flatten | order
a.repeat 2 | axis; a.round | decimals out; a.searchsorted b | side; a.squeeze | axis
a.swapaxes 0 -1 |; a.take i | axis out mode; a.astype 'f4' | order casting subok copy
a.astype a.dtype | order casting subok copy; a.clip | min max out * where dtype; a.copy | order
a.compress [1,0] | axis out; a.fill 2.5 |; a.fill None |; a.partition 0 | axis; a.transpose 1 0 |
a.reshape -1 | * order copy; a.reshape 1 -1 | * order; a.sort | axis kind * stable
a.view | dtype type; a.transpose None |
"""

#: The first value of each is the usual one, which fills the positions before another parameter.
VALUES = {
    "axis": "0 -1 None (0,-1) () [0] np.int8(1) 5",
    "dtype": "None 'f4' 'f8' 'i8' bool",
    "out": "None OUT OUT.astype('f4') OUT.astype('i2') OUT.astype(complex) a",
    "where": "True m False [True,False,True] m[...,None] i np.True_",
    "keepdims": "False True 1",
    "initial": "1 -0.5 None b.max()",
    "casting": "'same_kind' 'unsafe' 'safe' 'no'",
    "order": "'C' 'F' 'A' 'K' 'f' None",
    "subok": "True False",
    "copy": "True False None",
    "shape": "None (3,3) 3 [2,3,3]",
    "device": "None 'cpu' 'gpu'",
    "ddof": "0 1 0.5 20",
    "correction": "0 1",
    "mean": "b",
    "ord": "None 2 1 0 -1 3 np.inf -np.inf 'fro'",
    "mode": "'raise' 'wrap' 'clip' 'edge' 'constant'",
    "axes": "None 0 1 (1,0) [-1,0] ([0],[1])",
    "n": "1 0 2 5",
    "prepend": "0 b None",
    "append": "0.5 b None",
    "constant_values": "0 2.5 None (1,2) -1 np.nan b.max()",
    "default": "0 2.5 b None",
    "indexing": "'xy' 'ij'",
    "side": "'left' 'right'",
    "kind": "None 'stable'",
    "signature": "'ff->f'",
    "type": "np.ndarray np.matrix",
    **dict.fromkeys(["min", "a_min", "nan", "posinf", "neginf"], "0 None -0.5"),
    **dict.fromkeys(["max", "a_max"], "1 None b 2**70"),
    **dict.fromkeys(["sparse", "wrap", "stable"], "False True"),
    **dict.fromkeys(["k", "offset", "decimals", "start", "axis1"], "0 1 -1"),
    "axis2": "1 0",
}
VALUES = {name: values.split() for name, values in VALUES.items()}


def _options(name, written_out):
    """The names of the optional parameters, and how many can be given by position."""
    if written_out is not None:
        positional, _, others = (part.split() for part in written_out.partition("*"))
        return positional + others, len(positional)
    listed = inspect.signature(eval(name)).parameters.values()
    options = [each for each in listed if each.default is not each.empty]
    names = [each.name for each in options] + ["constant_values"] * (name == "np.pad")
    return names, sum(each.kind <= each.POSITIONAL_OR_KEYWORD for each in options)


def sources():
    """Each value of each parameter in both ways, and each pair of parameters."""
    for line in CALLS.strip().replace("\n", "; ").split("; "):
        call, bar, written_out = line.partition("|")
        name, *required = call.split()
        names, positional = _options(name, written_out if bar else None)
        if name == "np.take_along_axis":
            names = []
        choices = [[]]
        for at, option in enumerate(names):
            choices += [[f"{option}={value}"] for value in VALUES[option]]
            before = [VALUES[each][0] for each in names[:at]]
            choices += [[*before, value] for value in VALUES[option] if at < positional]
        for pair in itertools.combinations(names, 2):
            for values in itertools.product(*(VALUES[each][1:3] or VALUES[each] for each in pair)):
                choices.append([f"{x}={value}" for x, value in zip(pair, values, strict=True)])
        for choice in choices:
            yield f"{name}({', '.join([*required, *choice])})"
        if not bar:
            listed = inspect.signature(eval(name)).parameters
            yield f"{name}({', '.join(map('{}={}'.format, listed, required))})"


def arguments(rng, dtype, shape=(3, 3), order="C"):
    """`a` and `b` of any sign, a mask `m` that leaves out what is not positive, and indices `i`."""
    a, b = (np.asarray(rng.integers(-12, 13, shape) / 4).astype(float) for _ in range(2))
    arrays = a.astype(dtype), b.astype(dtype), (a > 0) & (b >= 0), rng.integers(0, 2, shape)
    return [np.array(each, order=order) for each in arrays]


def _outcome(fn, given):
    given = copy.deepcopy(given)
    with warnings.catch_warnings(action="ignore"):
        try:
            return fn(*given), given
        except Exception as error:
            return error


def _with_out(source, given):
    """The arrays that `OUT` stands for are filled with 7, in the shape of the plain result."""
    if "OUT" not in source:
        return function_of("a, b, m, i", source), given
    bare = source.replace(source[source.index("OUT") :].split(",")[0].rstrip(")"), "None")
    bare = bare.replace("None))", "None)") if "astype" in source else bare
    bare = bare.replace("None),", "None,") if "astype" in source else bare
    found = _outcome(function_of("a, b, m, i", bare.replace(", out=None", "")), given)
    result = given[0] if isinstance(found, Exception) else found[0]
    if type(result) is tuple:
        source = source.replace("OUT", "(OUT, OUT + 1)", 1) if "astype" not in source else source
        result = result[0]
    return function_of("a, b, m, i, OUT", source), [*given, np.full_like(result, 7, order="C")]


def difference(source, given, transform=one_graph):
    """How the traced call differs from the plain one, if it does."""
    fn, given = _with_out(source, given)
    expected, found = _outcome(fn, given), _outcome(transform(fn), given)
    if isinstance(expected, Exception):
        return None if isinstance(found, Exception) else f"accepted: {expected!r}"
    if isinstance(found, Exception):
        return f"{'refused' if isinstance(found, osw.OpswitchError) else 'failed'}: {found!r}"
    is_uninitialised = "where=" in source and "reduce" not in source and not _is_reduction(source)
    is_uninitialised &= "copyto" not in source and not ("OUT" in source or "out=a" in source)
    try:
        assert_same(found[1], expected[1])
        assert_same(*(_blanked(x[0]) if is_uninitialised else x[0] for x in (found, expected)))
    except (AssertionError, ValueError) as error:
        return f"differs: {found[0]!r} for {expected[0]!r} {error}"
    return None


def _is_reduction(source):
    name = source.partition("(")[0].rpartition(".")[2].removeprefix("nan").removeprefix("a")
    return name in ("sum", "prod", "ny", "ll", "max", "min", "mean", "var", "std")


def _blanked(result):
    return tuple(map(_blanked, result)) if type(result) is tuple else np.zeros_like(result)
