"""The ufuncs of `scipy.special`, which is imported when the first of them is used.

With `SCIPY_ARRAY_API=1`, SciPy wraps them in plain functions. A traced call still arrives as the
ufunc itself, so that is what the engine's tables must hold.
"""

import sys
from functools import lru_cache
from importlib import import_module
from inspect import unwrap
from typing import Any

import numpy as np


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    ufunc = globals()[name] = unwrap(getattr(import_module("scipy.special"), name))
    return ufunc


@lru_cache(maxsize=1024)
def key(function: Any) -> Any:
    """A function's key in a table. SciPy's have names like "special.erf", to spare the import."""
    name = getattr(function, "__name__", "_")
    is_ufunc = type(function) is np.ufunc and getattr(np, name, None) is not function
    is_scipys = (
        is_ufunc and "scipy.special" in sys.modules and getattr(_this, name, None) is function
    )
    return f"special.{name}" if is_scipys else function


_this = sys.modules[__name__]
