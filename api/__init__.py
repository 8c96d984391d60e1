"""opswitch: an operator registry and dispatch engine for NumPy and SciPy arrays.

`opswitch.ops` holds the built-in operators, `opswitch.operator` registers a new one, and
`opswitch.resolve` says what a call would run and why.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from opswitch._startup import read_environment as _read_environment
from opswitch.runtime import openmp as _openmp  # noqa: F401 - prepares for forks
from opswitch.runtime.errors import nearest as _nearest

__version__ = "0.1.0"

# All else loads on first use, so that the pytest plugin, which every test run on the machine
# imports, does not bring in NumPy and SciPy.
_read_environment()

if TYPE_CHECKING:
    from opswitch import testing as testing
    from opswitch._public import *  # noqa: F403
    from opswitch._public_formats import *  # noqa: F403
    from opswitch._public_graph import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        if name in ("ops", "testing"):
            return _import_module(f"opswitch.{name}")
        if name == "__all__" or not name.startswith("_"):
            names: list[str] = []
            # Each takes a while to import, so only those up to the wanted name are.
            for part in ("_public", "_public_graph", "_public_formats"):
                public = _import_module(f"opswitch.{part}")
                globals().update({each: getattr(public, each) for each in public.__all__})
                if name in public.__all__:
                    return globals()[name]
                names += public.__all__
            globals()["__all__"] = sorted(names)
        if name not in globals():
            suggestion = _nearest(name, globals().get("__all__", ()))
            raise AttributeError(f"module 'opswitch' has no attribute {name!r}.{suggestion}")
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), "testing", "__version__"]
