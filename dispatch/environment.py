"""Settings from environment variables. `import opswitch` runs this, so it imports little."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from opswitch.runtime.errors import InvalidOption

FALLBACK_POLICIES = ("warn", "error", "ignore")

_TRUTH = {"1": True, "true": True, "on": True, "yes": True}
_TRUTH |= {"0": False, "false": False, "off": False, "no": False}


class Setting(NamedTuple):
    """A value, and where it came from."""

    value: Any
    source: str


class _Format(NamedTuple):
    accepts: str
    parse: Callable[[str], Any]


def _count(text: str, least: int = 0) -> int:
    if int(text) < least:
        raise ValueError
    return int(text)


_SWITCH = _Format("0/1, true/false, on/off or yes/no", lambda text: _TRUTH[text.lower()])
_DISABLE = _Format(_SWITCH.accepts, lambda text: not _SWITCH.parse(text))
_VERBOSE = _Format(_SWITCH.accepts, lambda text: "warn" if _SWITCH.parse(text) else "ignore")
_POLICY = _Format(
    "warn, error or ignore", lambda text: FALLBACK_POLICIES[FALLBACK_POLICIES.index(text.lower())]
)
_COUNT = _Format("a whole number, 0 or more", _count)
# MXNet's -1 means no bound. The cache here always has one, so -1 leaves the default.
_MXNET_COUNT = _Format("a whole number, or -1", lambda t: None if _count(t, -1) < 0 else int(t))

# Later rows win, so MXNet's names come first.
VARIABLES = (
    ("MXNET_MKLDNN_ENABLED", "onednn", _SWITCH),
    ("MXNET_STORAGE_FALLBACK_LOG_VERBOSE", "fallback", _VERBOSE),
    ("MXNET_MKLDNN_CACHE_NUM", "cache_size", _MXNET_COUNT),
    ("MXNET_DISABLE_MKLDNN_FUSE_CONV_BN", "fuse_conv_bn", _DISABLE),
    ("MXNET_DISABLE_MKLDNN_FUSE_CONV_RELU", "fuse_conv_act", _DISABLE),
    ("MXNET_DISABLE_MKLDNN_FUSE_CONV_SUM", "fuse_conv_sum", _DISABLE),
    ("MXNET_DISABLE_MKLDNN_CONV_OPT", "conv_opt", _DISABLE),
    ("OPSWITCH_ONEDNN", "onednn", _SWITCH),
    ("OPSWITCH_MKL", "mkl", _SWITCH),
    ("OPSWITCH_LLVM", "llvm", _SWITCH),
    ("OPSWITCH_FALLBACK", "fallback", _POLICY),
    ("OPSWITCH_MAX_FALLBACK_BYTES", "max_fallback_bytes", _COUNT),
    ("OPSWITCH_PREFER", "prefer", _Format("a backend", str)),
    ("OPSWITCH_CACHE_SIZE", "cache_size", _COUNT),
    ("OPSWITCH_DISK_CACHE", "disk_cache", _SWITCH),
)


def read(
    switches: Mapping[str, str], variables: Iterable[tuple[str, str, _Format]] = VARIABLES
) -> dict[str, Setting]:
    """`switches` has further variables, each with the flag that it sets."""
    settings = {}
    for name, setting, form in (*variables, *((*pair, _SWITCH) for pair in switches.items())):
        for variable in dict.fromkeys((name, name.replace("MKLDNN", "ONEDNN"))):
            if not (text := os.environ.get(variable, "").strip()):
                continue
            try:
                value = form.parse(text)
            except (KeyError, ValueError):
                raise InvalidOption(f"{variable} must be {form.accepts}, got {text!r}") from None
            if value is not None:
                settings[setting] = Setting(value, f"{variable}={text}")
    return settings


AT_IMPORT = read({})
