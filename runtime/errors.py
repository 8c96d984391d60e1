"""Every error that opswitch raises. Each also derives from the fitting built-in class."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class OpswitchError(Exception):
    """The base of every error that opswitch raises."""

    operator: str | None = None

    def blame(self, operator: str) -> None:
        """Put the operator's name before the message, unless a nested call already has."""
        if self.operator is None:
            self.operator = operator
            self.args = (f"{operator}: {self}",)

    def __str__(self) -> str:
        # KeyError would print the message in quotes.
        return Exception.__str__(self)


class InvalidValue(OpswitchError, ValueError):
    """A shape, a sparse structure or another value that is not accepted."""


class InvalidType(OpswitchError, TypeError):
    """A dtype, a kind of object or an argument list that is not accepted."""


class InvalidOption(InvalidValue, InvalidType):
    """An attribute or setting that is not accepted, whether for its type or its value."""


class UnknownOperator(OpswitchError, KeyError, AttributeError, ValueError):
    """No operator has this name, whether it was looked up as a key or as `ops.name`."""


class RegistrationError(OpswitchError, ValueError, TypeError):
    """An operator, rule or kernel is declared wrongly, or twice."""


class DispatchError(OpswitchError, RuntimeError):
    """No kernel can run the call, or a rule or kernel broke its contract."""


class DeviceError(DispatchError, ValueError):
    """The inputs are on different devices, or on one that no kernel serves."""


class FallbackError(OpswitchError, RuntimeError):
    """The call would densify sparse data, and the settings forbid it."""


class LimitError(OpswitchError, MemoryError, ValueError):
    """The call is past a documented limit."""


class TracingError(OpswitchError, TypeError):
    """A traced function did something that cannot be recorded."""


class GradientError(OpswitchError, RuntimeError):
    """A gradient cannot be computed, or would be wrong."""


class NativeError(OpswitchError, RuntimeError):
    """A native library failed, or cannot be loaded from the path that the user gave."""


class Unsupported(OpswitchError, NotImplementedError):
    """Raised by a kernel, before it writes anything, to pass the call to the next kernel."""


@contextmanager
def citing(place: str) -> Iterator[None]:
    """Put `place` before the message of any of our errors that leaves the block."""
    try:
        yield
    except OpswitchError as error:
        error.args = (f"{place}: {error}",)
        raise


def nearest(word: object, known: Iterable[str]) -> str:
    """A sentence that suggests the closest of `known`, or nothing."""
    # Imported here, because only a mistake needs it, and `import opswitch` runs this file.
    from difflib import get_close_matches

    by_lowercase = {name.lower(): name for name in known}
    matches = get_close_matches(str(word).lower(), by_lowercase, n=1)
    return f" Did you mean {by_lowercase[matches[0]]!r}?" if matches else ""
