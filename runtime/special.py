"""The ufuncs of `scipy.special`, which is imported when the first of them is used.

With `SCIPY_ARRAY_API=1`, SciPy wraps them in plain functions. A traced call still arrives as the
ufunc itself, so that is what the engine's tables must hold.
"""

from importlib import import_module
from inspect import unwrap
from typing import Any


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    ufunc = globals()[name] = unwrap(getattr(import_module("scipy.special"), name))
    return ufunc
