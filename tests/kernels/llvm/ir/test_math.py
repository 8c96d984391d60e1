"""The generated elementary functions, against references of higher precision."""

import ctypes
import fractions
import functools
import math
import platform
import re

import llvmlite.binding as llvm
import numpy as np
import pytest
import scipy.special
from llvmlite import ir

from opswitch.kernels.llvm.ir import math as generated
from tests.kernels.llvm.support import function_of

FUNCTIONS = {function_of(key): emit for key, emit in generated.FUNCTIONS.items()}
MAX_ULP = 4
PI = 4 * np.arctan(np.longdouble(1))

each_function = pytest.mark.parametrize("ufunc", FUNCTIONS, ids=lambda ufunc: ufunc.__name__)
each_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="names an x86 CPU")


def build_loop(ufunc, dtype, lanes, then=()):
    """A module whose `loop(count, result, *operands)` applies `ufunc`, `then` others, by vector."""
    vector = ir.VectorType(ir.FloatType() if dtype == np.float32 else ir.DoubleType(), lanes)
    index_type = ir.IntType(64)
    module = ir.Module()
    pointers = [vector.element.as_pointer()] * (ufunc.nin + 1)
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [index_type, *pointers]), "loop")
    count, *arrays = function.args
    entry, body = function.append_basic_block(), function.append_basic_block()
    builder = ir.IRBuilder(entry)
    builder.branch(body)
    builder.position_at_end(body)
    index = builder.phi(index_type)
    first = builder.mul(index, index_type(lanes))
    result, *operands = (
        builder.bitcast(builder.gep(array, [first]), vector.as_pointer()) for array in arrays
    )
    value = FUNCTIONS[ufunc](builder, *(builder.load(operand, align=1) for operand in operands))
    for other in then:
        value = FUNCTIONS[other](builder, *[value] * other.nin)
    builder.store(value, result, align=1)
    following = builder.add(index, index_type(1))
    index.add_incoming(index_type(0), entry)
    index.add_incoming(following, builder.block)
    end = function.append_basic_block()
    builder.cbranch(builder.icmp_signed("<", following, count), body, end)
    ir.IRBuilder(end).ret_void()
    parsed = llvm.parse_assembly(str(module))
    parsed.verify()
    return parsed


def target_machine(cpu=None):
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = "" if cpu else llvm.get_host_cpu_features().flatten()
    return llvm.Target.from_default_triple().create_target_machine(
        cpu or llvm.get_host_cpu_name(), features, jit=True
    )


@functools.cache
def compiled(ufunc, dtype, lanes=16, cpu=None, then=()):
    engine = llvm.create_mcjit_compiler(build_loop(ufunc, dtype, lanes, then), target_machine(cpu))
    engine.finalize_object()
    signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * (ufunc.nin + 1))

    def run(*operands):
        size = np.broadcast(*operands).size
        count = -(-size // lanes)
        padded = [np.resize(np.asarray(x, dtype), count * lanes) for x in operands]
        result = np.empty_like(padded[0])
        loop = signature(engine.get_function_address("loop"))
        loop(count, result.ctypes.data, *(x.ctypes.data for x in padded))
        return result[:size]

    return run


def long_erf_series(x):
    term = total = x
    for n in range(1, 40):
        term = term * 2 * x * x / (2 * n + 1)
        total = total + term
    return total * np.exp(-x * x) * 2 / np.sqrt(PI)


def long_erfc(x, rate=1):
    """erfc(x sqrt(rate)), since SciPy has none in long double and is far off in the tail."""
    x = np.clip(x, -50, 50)
    z = abs(x) * np.sqrt(np.longdouble(rate))
    fraction = z
    for n in range(120, 0, -1):
        fraction = z + n / 2 / fraction
    head = x.astype(np.float32).astype(np.longdouble)
    gaussian = np.exp(-rate * head * head) * np.exp(-rate * (x - head) * (x + head))
    tail = np.where(z < 1.5, 1 - long_erf_series(z), gaussian / fraction / np.sqrt(PI))
    return np.where(x < 0, 2 - tail, tail)


def long_erf(x):
    return np.where(abs(x) < 1.5, long_erf_series(np.clip(x, -2, 2)), 1 - long_erfc(x))


LONG_REFERENCES = {
    scipy.special.erf: long_erf,
    scipy.special.erfc: long_erfc,
    scipy.special.ndtr: lambda x: long_erfc(-x, 0.5) / 2,
}


@np.errstate(all="ignore")
def ulp_errors(ufunc, actual, operands):
    """Infinite where a NaN, an infinity or the sign of a zero is wrong."""
    dtype, info = actual.dtype, np.finfo(actual.dtype)
    if dtype == np.float32:
        exact = ufunc(*(x.astype(np.float64) for x in operands))
    else:
        exact = LONG_REFERENCES.get(ufunc, ufunc)(*(x.astype(np.longdouble) for x in operands))
    nearest, plain = exact.astype(dtype), ufunc(*operands)
    scale = abs(nearest)
    if ufunc is np.logaddexp:
        # Its two terms can cancel, here as in NumPy, so only the absolute error is small near 0.
        scale = np.maximum(scale, 1)
    ulp = np.spacing(np.minimum(scale, info.max / dtype.type(1.5)))
    errors = np.nan_to_num(abs(actual - exact) / ulp, nan=np.inf, posinf=np.inf)
    errors[np.isinf(nearest) & (actual == nearest)] = 0
    errors[(plain == 0) & (np.signbit(actual) != np.signbit(plain))] = np.inf
    errors[np.isnan(actual) & np.isnan(nearest)] = 0
    return errors


def assert_accurate(ufunc, operands, **target):
    actual = compiled(ufunc, operands[0].dtype.type, **target)(*operands)
    errors = ulp_errors(ufunc, actual, operands)
    worst = errors.argmax()
    arguments = [x[worst] for x in operands]
    assert errors[worst] <= MAX_ULP, f"{ufunc.__name__}{arguments} gave {actual[worst]!r}"


@np.errstate(all="ignore")
def samples(ufunc, dtype, count, seed=0):
    """Random bit patterns, and `count` more from each range where some function changes."""
    rng = np.random.default_rng(seed)
    info = np.finfo(dtype)
    underflow = -np.log(float(info.smallest_subnormal))

    def draw():
        signs = rng.choice([-1, 1], count)
        ranges = [
            np.frombuffer(rng.bytes(count * info.bits // 8), dtype),
            *(rng.uniform(-end, end, count) for end in (1, 2, 6, 40, 1.5 * underflow)),
            signs * 2 ** rng.uniform(-60, 60, count),
            signs * (1 + rng.uniform(-1, 1, count) * 2 ** rng.uniform(-info.nmant, 0, count)),
            signs * 2 ** rng.uniform(info.minexp - info.nmant, info.minexp + 2, count),
            signs * np.round(2 ** rng.uniform(0, info.nmant, count)) * (PI / 2),
        ]
        return np.concatenate([values.astype(dtype) for values in ranges])

    x = draw()
    if ufunc.nin == 1:
        return [x]
    operands = [np.tile(x, 2), np.concatenate([draw(), rng.permutation(draw())])]
    if ufunc is np.power:
        # Few random pairs have a power that is finite and not zero, so aim at such results too.
        y = (rng.uniform(-underflow, underflow, x.size) / np.log(abs(x))).astype(dtype)
        aimed = [np.concatenate([abs(x), x]), np.concatenate([y, np.round(y)])]
        return [np.concatenate(pair) for pair in zip(operands, aimed, strict=True)]
    return operands


@np.errstate(all="ignore")
def special_values(ufunc, dtype):
    info = np.finfo(dtype)
    limits = np.array([info.smallest_subnormal, info.smallest_normal, info.max], dtype)
    plain = [0, 0.5, 1, 2, 3, 200, 2.0**info.nmant + 1, 2.0 ** (info.nmant - 6), np.inf, np.nan]
    thresholds = [*np.log(limits), *np.log2(limits), np.log(info.max) + np.log(2)]
    values = np.array([*plain, *limits, *thresholds], dtype)
    values = np.concatenate([values, np.nextafter(values, 0), np.nextafter(values, np.inf)])
    values = np.concatenate([values, -values])
    return [grid.ravel() for grid in np.meshgrid(*[values] * ufunc.nin)]


@each_function
@each_dtype
def test_the_whole_domain_is_within_four_ulp(ufunc, dtype):
    assert_accurate(ufunc, samples(ufunc, dtype, 10_000 if dtype == np.float32 else 2_000))


@each_function
@each_dtype
def test_special_values_and_their_neighbours_are_right(ufunc, dtype):
    assert_accurate(ufunc, special_values(ufunc, dtype))


@each_dtype
@pytest.mark.parametrize("ufunc", [f for f in FUNCTIONS if f.nin == 1], ids=lambda f: f.__name__)
def test_zeros_and_infinities_give_exactly_the_limits(ufunc, dtype):
    x = np.array([0, -0.0, np.inf, -np.inf], dtype)
    with np.errstate(all="ignore"):
        expected = ufunc(x.astype(np.float64)).astype(dtype)
    np.testing.assert_array_equal(compiled(ufunc, dtype)(x), expected)


@each_dtype
def test_whole_powers_and_their_logarithms_are_exact(dtype):
    info = np.finfo(dtype)
    pairs = [(b, e) for b in range(-99, 100) for e in range(60) if abs(b**e) < 2**info.nmant]
    powers = compiled(np.power, dtype)(*np.transpose(pairs))
    np.testing.assert_array_equal(powers, [b**e for b, e in pairs])

    exponents = np.arange(info.minexp - info.nmant, info.maxexp)
    twos = np.ldexp(dtype(1), exponents)
    np.testing.assert_array_equal(compiled(np.exp2, dtype)(exponents), twos)
    np.testing.assert_array_equal(compiled(np.log2, dtype)(twos), exponents)

    digits = range(-int(np.log10(info.max)) + 1, int(np.log10(info.max)) + 1)
    tens = [float(f"1e{count}") for count in digits]
    np.testing.assert_array_equal(compiled(np.log10, dtype)(tens), digits)


@each_dtype
@pytest.mark.parametrize(
    "ufunc", [np.sin, np.cos, np.tanh, scipy.special.erf, scipy.special.expit, scipy.special.ndtr]
)
def test_a_function_bounded_by_one_never_exceeds_it(ufunc, dtype):
    assert np.nanmax(abs(compiled(ufunc, dtype)(*samples(ufunc, dtype, 10_000)))) == 1


def nearest_to_quarter_turns(dtype):
    """For each exponent, a float that nearly cancels against a multiple of pi / 2."""
    info, scale = np.finfo(dtype), 1 << 1400

    def arccot(x):
        return sum((-1) ** k * (scale // x ** (2 * k + 1)) // (2 * k + 1) for k in range(320))

    half_pi = 8 * arccot(5) - 2 * arccot(239)  # Machin's formula
    angles = []
    for exponent in range(-info.nmant, info.maxexp - info.nmant):
        quarter_turns = fractions.Fraction(2) ** exponent * scale / half_pi
        mantissa = quarter_turns.limit_denominator(2 ** (info.nmant + 1) - 1).denominator
        angles.append(math.ldexp(mantissa, exponent))
    return np.array(angles, dtype)


@each_dtype
def test_angles_next_to_a_quarter_turn_keep_their_digits(dtype):
    angles = nearest_to_quarter_turns(dtype)
    for ufunc in (np.sin, np.cos, np.tan):
        assert_accurate(ufunc, [angles])


@each_dtype
@pytest.mark.parametrize("lanes", [1, 3, 4, 32])
@pytest.mark.parametrize("ufunc", [np.sin, np.power])
def test_the_vector_length_does_not_change_a_result(ufunc, dtype, lanes):
    operands = samples(ufunc, dtype, 100)
    np.testing.assert_array_equal(
        compiled(ufunc, dtype, lanes)(*operands), compiled(ufunc, dtype)(*operands)
    )


def test_functions_with_a_rare_path_can_follow_one_another():
    (x,) = samples(np.tan, np.float32, 1000)
    together = compiled(np.tan, np.float32, then=(np.exp, np.sin))(x)
    for ufunc in (np.tan, np.exp, np.sin):
        x = compiled(ufunc, np.float32)(x)
    np.testing.assert_array_equal(together, x)


@on_x86
@each_dtype
@pytest.mark.parametrize(("cpu", "lanes"), [("haswell", 4), ("skylake-avx512", 16)])
def test_nothing_is_called_on_a_cpu_with_fused_multiply_add(cpu, lanes, dtype):
    module = build_loop(np.exp, dtype, lanes, then=FUNCTIONS)
    assert not re.search(r"\bcall", target_machine(cpu).emit_assembly(module))


@on_x86
@each_function
@each_dtype
def test_a_cpu_without_fused_multiply_add_is_as_accurate(ufunc, dtype):
    parts = zip(samples(ufunc, dtype, 200), special_values(ufunc, dtype), strict=True)
    assert_accurate(ufunc, [np.concatenate(part) for part in parts], lanes=2, cpu="x86-64")
