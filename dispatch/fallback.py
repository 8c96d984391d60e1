"""What happens before a call falls back: the refusals, and the logger that speaks once."""

import logging
import sys
from collections.abc import Hashable
from types import FrameType

from opswitch.dispatch.decision import Decision
from opswitch.dispatch.settings import Flags, current_settings
from opswitch.storage.errors import FallbackError
from opswitch.storage.kinds import DENSE
from opswitch.storage.memory import format_bytes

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
    if not flags.onednn and _first_time("hint"):
        logger.warning("%s", _hint())


def _report(decision: Decision, flags: Flags) -> str:
    start = f"Fallback in {decision.op} {_storage(decision)}, called at {_caller()}:"
    if _densifies(decision):
        return (
            f"{start} no sparse kernel takes these inputs, so they are densified into "
            f"{_amount(decision.densified_bytes)}. {_SILENCE}, or make it an error with "
            "fallback='error'."
        )
    cause = "its storage rule asks for that" if flags.onednn else "oneDNN is off"
    return f"{start} the {decision.backend} kernel runs, as {cause}. {_SILENCE}."


def _hint() -> str:
    source = current_settings()["onednn"].source
    undo = (
        source.replace("False", "True")
        if source.startswith("opswitch.")
        else f"{source.partition('=')[0]}=1"
    )
    return f"oneDNN was switched off by {source}. Switch it back on with {undo}."


def _caller() -> str:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "opswitch":
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "an unknown place"
