"""The names of `scipy.sparse`, which is imported when the first sparse array is made.

Until somebody has imported it no value can be one of its arrays, so the tests need no import.
"""

import sys
from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    found = globals()[name] = getattr(import_module("scipy.sparse"), name)
    return found


def issparse(value: object) -> bool:
    test = getattr(sys.modules.get("scipy.sparse"), "issparse", None)
    return test is not None and test(value)


def is_csr_array(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("scipy.sparse"), "csr_array", ()))
