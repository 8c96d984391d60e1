"""What happens before a call falls back: the refusals, and the logger that speaks once."""

import logging
from collections.abc import Hashable

from opswitch.dispatch.decision import Decision
from opswitch.dispatch.settings import Flags, current_settings
from opswitch.registry import backends
from opswitch.registry.backends import Backend
from opswitch.runtime.callers import users_line
from opswitch.runtime.errors import FallbackError
from opswitch.runtime.memory import format_bytes
from opswitch.storage import DENSE

logger = logging.getLogger("opswitch.fallback")

_SILENCE = "Silence this with OPSWITCH_FALLBACK=ignore or opswitch.config(fallback='ignore')"
_spoken: dict[Hashable, object] = {}


def reset_warnings() -> None:
    """Rearm every fallback warning, and the hint about oneDNN."""
    _spoken.clear()


def _first_time(case: Hashable) -> bool:
    # setdefault is atomic, so exactly one of any number of threads sees its own mark.
    mark = object()
    return _spoken.setdefault(case, mark) is mark


def _storage(decision: Decision) -> str:
    inputs = ", ".join(spec.stype for spec in decision.inputs)
    return f"({inputs}) -> ({', '.join(decision.out_stypes)}) on {decision.device.name}"


def _densifies(decision: Decision) -> bool:
    return any(spec.stype is not DENSE for spec in decision.inputs)


def _amount(count: int) -> str:
    return f"{count} bytes" + (f" ({format_bytes(count)})" if count >= 1024 else "")


def check_limit(count: int, what: str, flags: Flags) -> None:
    if count > flags.fallback_limit:
        raise FallbackError(
            f"{what} would take {_amount(count)}, and max_fallback_bytes is "
            f"{_amount(flags.fallback_limit)}. Keep the data sparse, or raise the limit with "
            "opswitch.config(max_fallback_bytes=...) or OPSWITCH_MAX_FALLBACK_BYTES."
        )


def admit(decision: Decision, flags: Flags) -> None:
    """Refuse a fallback that the settings forbid, and report one that they allow."""
    if _densifies(decision):
        if flags.fallback == "error":
            raise FallbackError(
                f"no sparse kernel takes {_storage(decision)}, and fallback='error' forbids "
                f"densifying {_amount(decision.densified_bytes)}. Cast the input yourself, or "
                f"allow it with opswitch.config(fallback='warn').\n{decision}"
            )
        check_limit(decision.densified_bytes, f"densifying for {_storage(decision)}", flags)
    if flags.fallback == "ignore":
        return
    if _first_time((decision.op, decision.device, *(spec.stype for spec in decision.inputs))):
        logger.warning("%s", _report(decision, flags))
    for backend in _causes(flags):
        if _first_time(backend.name):
            logger.warning("%s", _hint(backend))


def admit_foreign(why: str, flags: Flags) -> None:
    """The same for a call that runs on another library's implementation."""
    if flags.fallback == "error":
        raise FallbackError(
            f"{why}, and fallback='error' forbids that. Register an operator of that name, or "
            "allow it with opswitch.config(fallback='warn')"
        )
    if flags.fallback != "ignore" and _first_time(why):
        logger.warning(
            "Fallback: %s. %s, or make it an error with fallback='error'.", why, _SILENCE
        )


def _causes(flags: Flags) -> list[Backend]:
    return [each for each in map(backends.find, flags.switched_off) if each.falls_back]


def _report(decision: Decision, flags: Flags) -> str:
    start = f"Fallback in {decision.op} {_storage(decision)}, called at {users_line()}:"
    if _densifies(decision):
        return (
            f"{start} no sparse kernel takes these inputs, so they are densified into "
            f"{_amount(decision.densified_bytes)}. {_SILENCE}, or make it an error with "
            "fallback='error'."
        )
    cause = next(
        (f"{each.title} is off" for each in _causes(flags)), "its storage rule asks for that"
    )
    return f"{start} the {decision.backend} kernel runs, as {cause}. {_SILENCE}."


def _hint(backend: Backend) -> str:
    source = current_settings()[backend.name].source
    undo = (
        source.replace("False", "True")
        if source.startswith("opswitch.")
        else f"{source.partition('=')[0]}=1"
    )
    return f"{backend.title} was switched off by {source}. Switch it back on with {undo}."
