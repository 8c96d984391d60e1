"""What every oneDNN kernel shares: its registration, its limits, and the running of a primitive."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import attrs

from opswitch.dispatch.operator import Operator, definition_of
from opswitch.kernels.onednn.costs import checked_pass_cost
from opswitch.kernels.onednn.library import onednn
from opswitch.kernels.onednn.operands import Operand
from opswitch.kernels.onednn.primitive import Descriptor, Primitive
from opswitch.operators.define.checks import not_float32
from opswitch.registry import table
from opswitch.registry.costs import Cost, Work
from opswitch.registry.modes import FCOMPUTE, FCOMPUTE_EX
from opswitch.registry.records import BUILT_IN_PRIORITY, Kernel, Objection, Prepared
from opswitch.runtime.errors import Unsupported
from opswitch.runtime.native import NativeCalls
from opswitch.storage import DENSE, Array, Order, Shape, Spec
from opswitch.storage.constants import is_constant
from opswitch.storage.magnitude import magnitude

Prepare = Callable[..., Prepared]

# oneDNN's generated code computes offsets in bytes, in 32 bits.
MAX_BYTES = 2**31 - 1
# What a primitive's generated code and descriptors are taken to weigh in the plan cache.
PRIMITIVE_BYTES = 256 << 10
_LONGEST_VECTOR = 1 << 15


def require_size(shape: Shape, itemsize: int = 4) -> None:
    count = math.prod(shape)
    if count == 0:
        raise Unsupported("an array is empty")
    if count * itemsize > MAX_BYTES:
        raise Unsupported("an array is 2 GiB or larger")


def require_short_sums(rows: int, length: int, columns: int) -> None:
    """oneDNN multiplies two matrices in blocks, but may add up a vector's products one by one."""
    if 1 in (rows, columns) and length > _LONGEST_VECTOR:
        raise Unsupported(f"its product with a vector drifts past {_LONGEST_VECTOR} elements")


def smaller_than(count: int) -> Objection:
    """For kernels with so little work per element that starting one costs more than it saves."""
    return lambda *specs, **_: (
        f"NumPy is faster below {count} elements"
        if sum(spec.size for spec in specs if spec) < count
        else None
    )


def slow_implementation(name: str) -> str | None:
    return f"oneDNN has only its slow {name} implementation" if "ref" in name else None


def onednn_kernel(
    op: Operator[..., Any],
    *,
    unless: Objection = not_float32,
    slower: Objection | None = None,
    fcompute: bool = False,
    tolerates: Callable[..., bool] | None = None,
    cost: Callable[[Work], Cost] = checked_pass_cost,
) -> Callable[[Prepare], Prepare]:
    """Register a function from Specs and attributes to `Prepared` as the operator's oneDNN kernel.

    It is an FComputeEx kernel for dense inputs, unless `fcompute`.
    """

    def register(prepare: Prepare) -> Prepare:
        def guarded(*specs: Spec | None, **attributes: Any) -> Prepared:
            for spec in filter(None, specs):
                require_size(spec.shape, spec.dtype.itemsize)
            prepared = _per_thread_count(partial(prepare, *specs, **attributes))
            check = tolerates and partial(tolerates, **attributes)
            return adapted(prepared, partial(attrs.evolve, tolerates=check)) if check else prepared

        kernel = Kernel(
            f"onednn_{op.__name__}", guarded, FCOMPUTE if fcompute else FCOMPUTE_EX, "onednn",
            BUILT_IN_PRIORITY, stypes=(frozenset([DENSE]),), prepared=True, unless=unless,
            slower=slower, cost=cost,
        )  # fmt: skip
        table.add_kernel(definition_of(op), kernel)
        return prepare

    return register


def _per_thread_count(prepare: Callable[[], Prepared]) -> Prepared:
    """A primitive sizes its work and scratchpad for the thread count at which it was made."""
    threads = onednn().threads
    by_count: dict[int, Prepared] = {}

    def current() -> Prepared:
        count = threads()
        if count not in by_count:
            by_count[count] = prepare()
        return by_count[count]

    first = current()

    def run(*arrays: Any, **runtime: Any) -> None:
        current().run(*arrays, **runtime)

    def bind(*arrays: Any) -> Callable[[], object]:
        made = current()
        if made.bind is None:
            return partial(run, *arrays)
        bound = made.bind(*arrays)
        if isinstance(bound, NativeCalls):
            return bound
        return lambda: bound() if current() is made else run(*arrays)

    def candidates() -> dict[str, Callable[[], Prepared]]:
        offered = first.candidates() if first.candidates else {}
        return {name: partial(_per_thread_count, make) for name, make in offered.items()}

    nbytes = first.nbytes or PRIMITIVE_BYTES
    return attrs.evolve(first, run=run, bind=bind, candidates=candidates, nbytes=nbytes)


def adapted(prepared: Prepared, adapt: Callable[[Prepared], Prepared]) -> Prepared:
    """`adapt(prepared)`, whose candidates for tuning are adapted in the same way."""

    def candidates() -> dict[str, Callable[[], Prepared]]:
        offered = prepared.candidates() if prepared.candidates else {}
        return {name: partial(lambda make: adapt(make()), make) for name, make in offered.items()}

    return attrs.evolve(adapt(prepared), candidates=candidates)


def requiring(
    prepared: Prepared, position: int, holds: Callable[[Array], bool], otherwise: str
) -> Prepared:
    """Hand on the calls in which one input fails a test. A constant takes it once when bound."""

    def run(*arrays: Array) -> None:
        if not holds(arrays[position]):
            raise Unsupported(otherwise)
        prepared.run(*arrays)

    def bind(*arrays: Array) -> Callable[[], object]:
        is_settled = is_constant(arrays[position]) and holds(arrays[position])
        return prepared.bind(*arrays) if prepared.bind and is_settled else partial(run, *arrays)

    return attrs.evolve(prepared, run=run, bind=bind)


def requiring_below(prepared: Prepared, position: int, limit: float, name: str) -> Prepared:
    """A limit on one input's magnitude, in the place of the engine's scan of it."""
    others = tuple(at for at in prepared.needs_moderate if at != position)
    unscanned = attrs.evolve(prepared, needs_moderate=others)
    reason = f"{name!r} holds NaN, infinite or huge values"
    return requiring(unscanned, position, lambda array: magnitude(array) < limit, reason)


def other_implementations(
    describe: Callable[[], Descriptor],
    prepare: Callable[[Descriptor], Prepared],
    hopeless: Sequence[str] = (),
) -> dict[str, Callable[[], Prepared]]:
    """Candidates for tuning: what oneDNN lists after its first choice, but for `hopeless` names."""

    # By name, since oneDNN's cache makes the position of an implementation in the list vary.
    def named(name: str) -> Prepared:
        descriptor = describe()
        while descriptor.implementation != name:
            if not descriptor.advance():
                raise Unsupported(f"oneDNN does not offer {name} for this call")
        return prepare(descriptor)

    listing = describe()
    first, names = listing.implementation, []
    while listing.advance():
        names.append(listing.implementation)
    # Code for narrower vectors has never won, and is slow to time.
    hopeless = ["ref", "sse41", *["avx2"] * ("avx512" in first), *hopeless]
    return {
        name: partial(named, name)
        for name in names
        if name != first and not any(part in name for part in hopeless)
    }


def launch(
    descriptor: Descriptor,
    operands: Mapping[Any, Operand],
    order: Order,
    needs_moderate: Sequence[int] = (),
) -> Prepared:
    """A kernel that is one primitive, with one output in `order`."""
    primitive = Primitive(descriptor, {role: each.desc for role, each in operands.items()})
    steps = [(each.convert, each.source) for each in operands.values()]
    all_lasting = all(each.lasting for each in operands.values())

    def run(*arrays: Array) -> None:
        primitive(*[convert(arrays[source]) for convert, source in steps])

    def bind(*arrays: Array) -> Callable[[], object]:
        if not all_lasting:
            return partial(run, *arrays)
        return NativeCalls(
            [primitive.bound([convert(arrays[source]) for convert, source in steps])]
        )

    name = descriptor.implementation
    return Prepared(
        run,
        implementation=name,
        orders=[order],
        slower=slow_implementation(name),
        needs_moderate=tuple(needs_moderate),
        bind=bind,
    )
