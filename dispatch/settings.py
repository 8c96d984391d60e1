"""Settings in force: `config` over `set_config` over the environment over the defaults."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Annotated, Any, Literal, TypedDict, TypeVar, Unpack, get_type_hints

import attrs

from opswitch.dispatch import environment
from opswitch.dispatch.environment import Setting
from opswitch.registry import backends, plugins, table
from opswitch.registry.hints import Must, checker_for
from opswitch.runtime import locks
from opswitch.runtime.errors import InvalidOption, RegistrationError, Unsupported, nearest
from opswitch.runtime.memory import available_memory
from opswitch.runtime.scoping import Assigned

Count = Annotated[int, Must("0 or more", lambda count: count >= 0)]
P = TypeVar("P", bound=Callable[[], object])


class Changes(TypedDict, total=False):
    onednn: bool
    mkl: bool
    llvm: bool
    fallback: Literal["warn", "error", "ignore"]
    max_fallback_bytes: Count | None
    prefer: str | None
    fuse_conv_bn: bool
    fuse_conv_act: bool
    fuse_conv_sum: bool
    conv_opt: bool
    cache_size: Count
    disk_cache: bool


# Equal settings share one object, so that a plan's key hashes them by identity.
@attrs.frozen(eq=False)
class Flags:
    switched_off: frozenset[str] = frozenset()
    fallback: str = "warn"
    max_fallback_bytes: int | None = None
    prefer: str | None = None
    fuse_conv_bn: bool = True
    fuse_conv_act: bool = True
    fuse_conv_sum: bool = True
    conv_opt: bool = True
    cache_size: int = 1024
    disk_cache: bool = True

    def __getattr__(self, name: str) -> Any:
        if not backends.find(name).probe:
            raise AttributeError(name)
        return name not in self.switched_off

    @property
    def fallback_limit(self) -> int:
        limit = self.max_fallback_bytes
        return available_memory() // 2 if limit is None else limit


_shared_flags = lru_cache(maxsize=256)(Flags)
_CHECKERS = {
    name: checker_for(hint) for name, hint in get_type_hints(Changes, include_extras=True).items()
}
_DEFAULTS = {field.name: Setting(field.default, "default") for field in attrs.fields(Flags)[1:]}

_from_environment = environment.AT_IMPORT
_process_wide: dict[str, Setting] = {}


class Scope:
    """The settings of one `config` block. `flags` follows later process-wide changes."""

    __slots__ = ("__weakref__", "flags", "overrides")

    def __init__(self, overrides: Mapping[str, Setting]) -> None:
        self.overrides = dict(overrides)
        with locks.tables:
            self.refresh()
            _scopes.add(self)

    def settings(self) -> dict[str, Setting]:
        switches = {each.name: Setting(True, "default") for each in backends.switchable()}
        known = switches | _DEFAULTS
        chosen = known | _from_environment | _process_wide | self.overrides
        return {name: chosen[name] for name in known}

    def refresh(self) -> None:
        values = {name: setting.value for name, setting in self.settings().items()}
        off = frozenset(each.name for each in backends.switchable() if not values[each.name])
        self.flags = _shared_flags(off, *map(values.get, _DEFAULTS))


_scopes: weakref.WeakSet[Scope] = weakref.WeakSet()
_OUTERMOST = Scope({})
scope: ContextVar[Scope] = ContextVar("opswitch.settings", default=_OUTERMOST)


def current_flags() -> Flags:
    return scope.get().flags


def current_settings() -> dict[str, Setting]:
    """Every setting in force, with its source."""
    return scope.get().settings()


def check_backend(backend: str | None, source: str) -> None:
    # Listing the others takes a pass over every kernel.
    if backend is None or backend in [*backends.by_name]:
        return
    if backend not in (known := table.backend_names()):
        raise InvalidOption(
            f"{source}: prefer must be one of {', '.join(map(repr, known))}, "
            f"got {backend!r}.{nearest(backend, known)}"
        )


def _checked(changes: Mapping[str, Any], caller: str) -> dict[str, Setting]:
    settings = {}
    for name, value in changes.items():
        if name not in _CHECKERS:
            plugins.load()
        known = {each.name: checker_for(bool) for each in backends.switchable()} | _CHECKERS
        if name not in known:
            raise InvalidOption(
                f"{caller}: there is no setting {name!r}; "
                f"the settings are: {', '.join(known)}.{nearest(name, known)}"
            )
        try:
            converted = known[name].convert(value)
        except (TypeError, ValueError):
            accepts = known[name].accepts
            raise InvalidOption(f"{caller}: {name} must be {accepts}, got {value!r}") from None
        settings[name] = Setting(converted, f"opswitch.{caller}({name}={value!r})")
    check_backend(changes.get("prefer"), caller)
    return settings


def overriding(settings: Mapping[str, Setting]) -> AbstractContextManager[None]:
    outer = scope.get()
    return Assigned(scope, Scope({**outer.overrides, **settings}) if settings else outer)


@contextmanager
def config(**changes: Unpack[Changes]) -> Iterator[None]:
    """Change settings inside a `with` block, for this thread or asyncio task alone."""
    with overriding(_checked(changes, "config")):
        yield


def set_config(**changes: Unpack[Changes]) -> None:
    """Change settings for the whole process. An enclosing `config` block still wins."""
    checked = _checked(changes, "set_config")
    with locks.tables:
        _process_wide.update(checked)
        _refresh_scopes()


def reload_flags() -> None:
    """Read the environment variables again. If one is not understood, nothing changes."""
    global _from_environment
    found = environment.read(_switches())
    if "prefer" in found:
        check_backend(*found["prefer"])
    with locks.tables:
        _from_environment = found
        _refresh_scopes()


def _switches() -> dict[str, str]:
    return {each.variable: each.name for each in backends.switchable()}


def backend(name: str, *, title: str | None = None, replace: bool = False) -> Callable[[P], P]:
    """Give the kernels with `backend=name` a flag, a variable and a line in `opswitch doctor`.

    The flag is `name`, and the variable `OPSWITCH_<NAME>`. The decorated function is called once,
    before the first kernel. It returns the library's version, or raises `Unsupported`, `OSError`
    or `ImportError` to say why it cannot run here. `replace` registers a name again.
    """
    if not (isinstance(name, str) and name.isidentifier() and name.islower()):
        raise RegistrationError(f"a backend's name must be a lowercase identifier, got {name!r}")
    is_taken = name in backends.by_name and (backends.find(name).built_in or not replace)
    if is_taken or name in _CHECKERS or hasattr(Flags, name):
        raise RegistrationError(f"{name!r} is the name of a backend or a setting already")

    def register(load: P) -> P:
        cure = f"repair it, or set OPSWITCH_{name.upper()}=0"

        def probe() -> backends.Library | backends.Missing:
            try:
                return backends.Library("", str(load()), "", lambda: 1)
            except (Unsupported, OSError, ImportError) as error:
                return backends.Missing(f"{record.title}: {error}", cure)

        global _from_environment
        record = backends.Backend(name, title or name, locks.Once(probe))
        found = environment.read({record.variable: name}, ())
        with locks.tables:
            _from_environment = _from_environment | found
            table.add_backend(record)
            _refresh_scopes()
        return load

    return register


@contextmanager
def scratch_settings() -> Iterator[None]:
    """Undo every `set_config` and `reload_flags` of the block when it ends."""
    global _from_environment, _process_wide
    saved = _from_environment, dict(_process_wide)
    try:
        yield
    finally:
        with locks.tables:
            _from_environment, _process_wide = saved
            _refresh_scopes()


def _refresh_scopes() -> None:
    for live in list(_scopes):
        live.refresh()
