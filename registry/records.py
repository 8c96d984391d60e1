"""The records that describe operators and their kernels."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, TypedDict

import attrs

from opswitch.registry import backends
from opswitch.registry.costs import Cost, Work
from opswitch.registry.modes import DispatchMode, StorageQuery, StorageRule
from opswitch.registry.samples import Sample
from opswitch.registry.schema import Schema
from opswitch.storage import Device, Order, StorageType

Attrs: TypeAlias = Mapping[str, Any]
Function: TypeAlias = Callable[..., Any]
Objection: TypeAlias = Callable[..., str | None]

# Below an extension's default of 0. Built-in kernels order themselves a little under this.
BUILT_IN_PRIORITY = -10


class Code(Protocol):
    """The text of a generated kernel. It can be pickled."""

    def ir(self) -> str: ...
    def assembly(self) -> str: ...


@attrs.frozen
class Prepared:
    """What a `prepared=True` kernel may return in place of a bare `run` function.

    run: called as `run(*inputs, out)`. It fills `out`, a tuple if there are several outputs.
    implementation: a name for `Decision.implementation`.
    orders: for each output, its axes from outermost to innermost in memory. C order by default.
    slower: why it should not run, where that shows only once it is prepared.
    needs_moderate: positions of inputs in which the kernel mishandles NaN, infinities or values
        past 1e19. The engine checks them, and gives such calls to the next kernel.
    tolerates: given a bound on each input, as a bound rule is, whether that check can be left out.
    overwrites: the position of an input that may itself be passed as `out`.
    skips_null: outputs with `req="null"` come as None in `out`, and are not computed.
    bind: `bind(*inputs, out)` returns a function without arguments that does what `run` does, for
        arrays that stay in place. Graphs use it to spend less time per step.
    launches: for a generated kernel, from the same arguments to the calls that a driver makes.
    candidates: returns other ways to run this call, by a stable name, for tuning to time.
    nbytes: the memory that this object holds, which counts against the plan cache's bound.
    code: for `Decision.code`, if the kernel is generated.
    steps: for `Decision.steps`, if it runs a graph.
    on_numpy: says which of those steps computes on NumPy, if one does.
    may_fail: it may raise an error midway, so it never gets the caller's own array as `out`.
    """

    run: Function
    implementation: str | None = attrs.field(default=None, kw_only=True)
    orders: Sequence[Order] | None = attrs.field(default=None, kw_only=True)
    slower: str | None = attrs.field(default=None, kw_only=True)
    needs_moderate: tuple[int, ...] = attrs.field(default=(), kw_only=True)
    tolerates: Callable[..., bool] | None = attrs.field(default=None, kw_only=True)
    overwrites: int | None = attrs.field(default=None, kw_only=True)
    skips_null: bool = attrs.field(default=False, kw_only=True)
    bind: Callable[..., Callable[[], object]] | None = attrs.field(default=None, kw_only=True)
    launches: Callable[..., Any] | None = attrs.field(default=None, kw_only=True)
    candidates: Callable[[], Mapping[str, Callable[[], "Prepared"]]] | None = attrs.field(
        default=None, kw_only=True
    )
    nbytes: int = attrs.field(default=0, kw_only=True)
    code: Code | None = attrs.field(default=None, kw_only=True)
    steps: tuple[Any, ...] = attrs.field(default=(), kw_only=True)
    on_numpy: str | None = attrs.field(default=None, kw_only=True)
    may_fail: bool = attrs.field(default=False, kw_only=True)


@attrs.frozen(eq=False)
class Kernel:
    """One way to compute an operator. `unless` says *cannot*, and `slower` says *should not*."""

    name: str
    function: Function
    mode: DispatchMode
    backend: str
    priority: float
    device: Device = Device.CPU
    stypes: tuple[frozenset[StorageType], ...] | None = None
    prepared: bool = False
    unless: Objection | None = None
    slower: Objection | None = None
    # For a storage-aware kernel: why the storage rule passed it over.
    explain: Callable[[StorageQuery], str | None] | None = None
    # It checks the indices of CSR inputs as it uses them, and hands on what is not canonical.
    checks_indices: bool = False
    # A graph may prefer a kernel that has an estimate to the one that a direct call would get.
    cost: Callable[[Work], Cost] | None = None

    def takes(self, stypes: Sequence[StorageType]) -> bool:
        """Whether the storage types fit. The last declared entry covers any further inputs."""
        declared = self.stypes
        return not declared or all(
            stype in declared[min(position, len(declared) - 1)]
            for position, stype in enumerate(stypes)
        )


class Call(NamedTuple):
    """An operator with all its attributes. Where the call stands says what its inputs are."""

    op: "Definition"
    attrs: Attrs


class Facts(TypedDict, total=False):
    """What a built-in operator's registration may tell the engine, beyond what a user's can.

    primitive: its body is what a line of NumPy does, with NumPy's checks and handling of overlaps.
    as_primitive: for a row, from Specs and attributes to the call of a primitive that has the same
        values, or None if there is none.
    inlined: says, from a call's inputs and attributes, whether a trace records the body instead.
    takes_overlaps: it gets the inputs that overlap one which it changes as they are, not as copies.
    may_copy: its view is a copy for some layouts of the input.
    guesses_shapes: its shape rule is a guess. The call must run, so that a wrong one shows.
    why_foreign: from the attributes to why a call runs on another library, as a fallback.
    explicit_cast: the caller asked for densifying, so the limit on dense results does not apply.
    products: from the result's Spec, the inputs' and the attributes to the multiplications.
    int8_layer: for a linear layer, the name of the operator that multiplies in 8 bits.
    """

    primitive: bool
    as_primitive: Callable[..., Call | None]
    inlined: Callable[[Sequence[Any], Attrs], bool]
    takes_overlaps: bool
    may_copy: bool
    guesses_shapes: bool
    why_foreign: Callable[[Attrs], str]
    explicit_cast: bool
    products: Callable[..., int]
    int8_layer: str


@attrs.define(eq=False, repr=False)
class Definition:
    """Everything that is known of one operator. `kernels` ends with the reference body."""

    name: str
    aliases: tuple[str, ...]
    body: Function
    schema: Schema
    place: str
    num_outputs: int | Callable[[Attrs, int], int]
    mutates: tuple[str, ...] | Callable[[Attrs], Sequence[str]]
    returns_view: bool
    kernels: tuple[Kernel, ...]
    storage_rule: StorageRule | None = None
    shape_rule: Function | None = None
    gradient: Function | None = None
    bound_rule: Function | None = None
    int8_form: Function | None = None
    samples: tuple[Sample, ...] = ()
    # False if it is random or has effects, so that every call must run.
    pure: bool = True
    # Its body is traced, and the rules that nobody wrote follow from it.
    derived: bool = False
    # The fields that hold derived rules, which a rule written by hand may replace.
    derived_rules: frozenset[str] = frozenset()
    # From Specs and attributes to the `Graph` of its body, for a loop to take in.
    expansion: Callable[[Sequence[Any], Attrs], Any] | None = None
    # The traces of a derived operator's body, which `graph` keeps here.
    traced_body: Any = None
    # Gives a number that changes whenever something has that its body reads from outside.
    version: Callable[[], int] | None = None
    # Some graph holds a call of it, which a new rule could change.
    was_traced: bool = False
    # The callable that users hold, which `dispatch` makes.
    operator: Any = None

    # `Facts` explains these.
    primitive: bool = False
    as_primitive: Callable[..., Call | None] | None = None
    inlined: Callable[[Sequence[Any], Attrs], bool] | None = None
    takes_overlaps: bool = False
    may_copy: bool = False
    guesses_shapes: bool = False
    why_foreign: Callable[[Attrs], str] | None = None
    explicit_cast: bool = False
    products: Callable[..., int] | None = None
    int8_layer: str | None = None

    @property
    def returns_tuple(self) -> bool:
        return callable(self.num_outputs) or self.num_outputs > 1

    @property
    def built_in(self) -> bool:
        return str(self.body.__module__).startswith("opswitch.")

    @property
    def has_own_kernel(self) -> bool:
        """Whether an extension has attached one, which must then get its turn."""
        return any(
            each.priority >= 0 or not backends.find(each.backend).built_in for each in self.kernels
        )

    def output_count(self, attributes: Attrs, input_count: int) -> int:
        count = self.num_outputs
        return count(attributes, input_count) if callable(count) else count

    def mutated_positions(self, attributes: Attrs) -> tuple[int, ...]:
        if not self.mutates:
            return ()
        names = self.mutates(attributes) if callable(self.mutates) else self.mutates
        return tuple(map(self.schema.input_position, names))

    def __repr__(self) -> str:
        return f"<definition of {self.name}>"
