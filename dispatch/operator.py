"""`@operator`, and the callable that it returns."""

import inspect
import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    ParamSpec,
    Self,
    TypedDict,
    TypeVar,
    Unpack,
    overload,
)

from opswitch.dispatch import pickling
from opswitch.dispatch.entry import set_entry
from opswitch.dispatch.signature import public_signature
from opswitch.registry import table
from opswitch.registry.modes import FCOMPUTE, FCOMPUTE_EX, DispatchMode
from opswitch.registry.records import Attrs, Definition, Facts, Function, Kernel, Objection
from opswitch.registry.samples import Sample
from opswitch.registry.schema import Schema
from opswitch.runtime.errors import OpswitchError, RegistrationError, nearest
from opswitch.runtime.locks import lazy
from opswitch.storage import Device, StorageType

P = ParamSpec("P")
R_co = TypeVar("R_co", covariant=True)
F = TypeVar("F", bound=Function)


class KernelOptions(TypedDict, total=False):
    """How a kernel is chosen and called.

    backend: the name that decisions report and `prefer=` selects. Default "custom".
    device: a mask of the devices that it runs on. Default `Device.CPU`.
    stypes: a storage type, or several, for each input; the last entry covers further inputs.
    priority: the higher wins. The default of 0 is ahead of every built-in kernel.
    prepared: the function takes Specs, once per signature, and returns `run(*inputs, out)`.
    unless: takes Specs and attributes, and returns why the kernel cannot run, or None.
    slower: the same for why it should not. `prefer=` sets this one aside.
    name: the name in `Decision.kernel` and `Decision.rejected`. Default: the function's.
    """

    backend: str
    device: Device
    stypes: Sequence[StorageType | str | Iterable[StorageType | str]]
    priority: float
    prepared: bool
    unless: Objection | None
    slower: Objection | None
    name: str


class OperatorOptions(TypedDict, total=False):
    """What an operator's signature cannot say. `operator` describes each."""

    derive: bool
    name: str
    aliases: Sequence[str]
    num_outputs: int | Callable[[Attrs, int], int]
    mutates: Sequence[str] | Callable[[Attrs], Sequence[str]]
    returns_view: bool
    pure: bool
    replace: bool


#: Gives a `derive=True` operator its rules. Tracing is `graph`'s job, so that folder fills this in.
derivers: list[Callable[[Definition, OperatorOptions], None]] = []


class _RuleSetter:
    """`@op.infer_shape`, or `@op.infer_shape(replace=True)` where there is a rule already."""

    def __init__(self, definition: Definition, field: str) -> None:
        self._definition, self._field = definition, field

    @overload
    def __call__(self, rule: F, /, *, replace: bool = False) -> F: ...
    @overload
    def __call__(self, /, *, replace: bool = False) -> Callable[[F], F]: ...
    def __call__(self, rule: Function | None = None, /, *, replace: bool = False) -> Function:
        def register(function: F) -> F:
            table.set_rule(self._definition, self._field, function, replace)
            return function

        return register if rule is None else register(rule)


class Operator(Generic[P, R_co]):
    """A registered operator. Call it like its function, with `out=` and `req=` besides."""

    def __init__(self, definition: Definition, signature: inspect.Signature | None = None) -> None:
        set_entry(type(self), definition)
        definition.operator = self
        self._definition = definition
        self.name = definition.name
        #: Decorates the storage rule, which takes a `StorageQuery` and returns the mode.
        self.infer_storage = _RuleSetter(definition, "storage_rule")
        #: Decorates the shape rule, which takes Specs and attributes and returns Specs.
        self.infer_shape = _RuleSetter(definition, "shape_rule")
        #: Decorates the gradient: `(dy, y, *inputs, **attributes)` to one result per input.
        self.gradient = _RuleSetter(definition, "gradient")
        #: Decorates the bound rule: from a bound on each input's magnitude to one on the result's.
        self.infer_bound = _RuleSetter(definition, "bound_rule")
        #: Decorates the int8 form: `(steps, *inputs, **attributes)`, from `Int8`s to an `Int8`.
        self.int8_form = _RuleSetter(definition, "int8_form")
        body = definition.body
        self.__name__ = self.__qualname__ = body.__name__
        self.__module__, self.__doc__, self.__wrapped__ = body.__module__, body.__doc__, body
        own: Any = type(self)
        # On its own class, since a property here would hide the signature of `Operator` itself.
        own.__signature__ = signature or property(cache(lambda _: public_signature(definition)))
        self._received = None

    @lazy
    def _carrier(self) -> pickling.Carrier:
        return pickling.carrier(self._definition, inspect.signature(self))

    if TYPE_CHECKING:
        # Typing cannot add keywords to a ParamSpec, so calls with `out` or `req` are looser.
        @overload
        def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...
        @overload
        def __call__(self, *args: Any, out: Any, req: Any = ..., **kwargs: Any) -> R_co: ...
        @overload
        def __call__(self, *args: Any, req: Any, **kwargs: Any) -> R_co: ...
        def __call__(self, *args: Any, **kwargs: Any) -> R_co: ...

    @overload
    def fcompute(self, kernel: F, /, **options: Unpack[KernelOptions]) -> F: ...
    @overload
    def fcompute(self, /, **options: Unpack[KernelOptions]) -> Callable[[F], F]: ...
    def fcompute(self, kernel: Any = None, /, **options: Unpack[KernelOptions]) -> Any:
        """Register a kernel for dense inputs and outputs. See `KernelOptions`."""
        register = self._kernel_decorator(FCOMPUTE, options)
        return register if kernel is None else register(kernel)

    @overload
    def fcompute_ex(self, kernel: F, /, **options: Unpack[KernelOptions]) -> F: ...
    @overload
    def fcompute_ex(self, /, **options: Unpack[KernelOptions]) -> Callable[[F], F]: ...
    def fcompute_ex(self, kernel: Any = None, /, **options: Unpack[KernelOptions]) -> Any:
        """Register a storage-aware kernel. See `KernelOptions`."""
        register = self._kernel_decorator(FCOMPUTE_EX, options)
        return register if kernel is None else register(kernel)

    def add_samples(self, *samples: Sample) -> None:
        """Add example calls, which `opswitch.testing.check_op` runs when given no inputs."""
        with table.changing():
            self._definition.samples += samples

    def _kernel_decorator(self, mode: DispatchMode, options: KernelOptions) -> Callable[[F], F]:
        _check_options(self.name, options, KernelOptions)
        chosen: dict[str, Any] = {"backend": "custom", "priority": 0, **options}
        for name, kind in (("backend", str), ("priority", numbers.Real), ("device", Device)):
            if name in chosen and not isinstance(chosen[name], kind):
                raise RegistrationError(
                    f"{self.name}: {name} must be a {kind.__name__}, got {chosen[name]!r}"
                )
        if stypes := chosen.get("stypes"):
            chosen["stypes"] = tuple(
                frozenset(map(StorageType, [entry] if isinstance(entry, str) else entry))
                for entry in ([stypes] if isinstance(stypes, str) else stypes)
            )

        def register(function: F) -> F:
            named = {"name": getattr(function, "__name__", chosen["backend"]), **chosen}
            table.add_kernel(self._definition, Kernel(function=function, mode=mode, **named))
            return function

        return register

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        # With this, `help` and `inspect` treat the operator as a function.
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.reduced(self)

    def __deepcopy__(self, memo: object = None) -> Self:
        return self

    __copy__ = __deepcopy__

    def __repr__(self) -> str:
        return f"<operator {self.name}>"


def definition_of(op: Operator[..., Any] | str) -> Definition:
    return op._definition if isinstance(op, Operator) else table.find(op)


def _check_options(owner: str, options: Iterable[str], known: type) -> None:
    for name in options:
        if name not in known.__annotations__:
            raise RegistrationError(
                f"{owner}: there is no option {name!r}; "
                f"the options are: {', '.join(known.__annotations__)}."
                f"{nearest(name, known.__annotations__)}"
            )


def _define(body: Function, options: OperatorOptions, facts: Facts) -> Definition:
    schema = Schema(body)
    name, aliases = options.get("name", body.__name__), options.get("aliases", ())
    aliases = (aliases,) if isinstance(aliases, str) else aliases
    count, mutates = options.get("num_outputs", 1), options.get("mutates", ())
    if not callable(count) and (type(count) is not int or count < 0):
        raise RegistrationError(f"num_outputs must be 0 or more, or a function, got {count!r}")
    if not callable(mutates):
        mutates = (mutates,) if isinstance(mutates, str) else tuple(mutates)
        if not set(mutates) <= set(schema.inputs):
            raise RegistrationError(f"mutates must name inputs from {schema.inputs}: {mutates}")
    for flag in ("derive", "pure"):
        if not isinstance(given := options.get(flag, False), bool):
            raise RegistrationError(f"{flag} must be True or False, got {given!r}")
    known_as = [body.__name__] * body.__name__.isidentifier() + list(aliases)
    return Definition(
        name=name,
        aliases=tuple(alias for alias in dict.fromkeys(known_as) if alias != name),
        body=body,
        schema=schema,
        place=table.place_of(inspect.unwrap(body)),
        num_outputs=count,
        mutates=mutates,
        returns_view=options.get("returns_view", False),
        kernels=(Kernel("reference", body, FCOMPUTE, "numpy", -math.inf),),
        pure=options.get("pure", True),
        derived=options.get("derive", False),
        **facts,
    )


def unlisted(
    body: Function, options: OperatorOptions, /, **facts: Unpack[Facts]
) -> Operator[..., Any]:
    """An operator that is not in the table, so that nothing finds it by name."""
    try:
        definition = _define(body, options, facts)
    except OpswitchError as error:
        error.blame(options.get("name", body.__name__))
        raise
    # A class of its own lets the generated entry be `__call__` itself, with no frame between.
    made: Operator[..., Any] = type("Operator", (Operator,), {})(definition)
    for derive in derivers if definition.derived else ():
        derive(definition, options)
    return made


@overload
def operator(
    body: Callable[P, R_co], /, **options: Unpack[OperatorOptions]
) -> Operator[P, R_co]: ...
@overload
def operator(
    **options: Unpack[OperatorOptions],
) -> Callable[[Callable[P, R_co]], Operator[P, R_co]]: ...
def operator(body: Any = None, /, **options: Unpack[OperatorOptions]) -> Any:
    """Register a NumPy function as an operator. These are the options:

    derive: trace the body, and derive its shape rule, gradient, sparse form and generated kernel.
    name: the name in decisions. Default: the function's, which otherwise becomes an alias.
    aliases: further names.
    num_outputs: a number, or a function of the attributes and the input count. Default 1.
    mutates: the inputs that it changes in place, or a function of the attributes that names them.
    returns_view: its outputs may share memory with its first input.
    pure: False if it is random or has effects. A graph then never folds, fuses or drops a call.
    replace: take the place of an operator of the same name. A notebook's cell does so anyway.

    Positional parameters are tensors. Keyword-only ones are attributes, checked against their type
    hints. The function is the last kernel to be tried, and the oracle for all the others.
    """
    _check_options("operator", options, OperatorOptions)

    def register(function: Function) -> Operator[..., Any]:
        if not callable(function) or not hasattr(function, "__name__"):
            raise RegistrationError(
                f"@operator decorates a function, got {function!r}; a name goes in name=..."
            )
        made = unlisted(function, options)
        table.add(made._definition, options.get("replace", False))
        return made

    return register if body is None else register(body)
