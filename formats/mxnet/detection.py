"""MXNet's detection operators as operator calls. vocabulary.py says what the tables mean."""

from collections.abc import Callable

from opswitch.registry.records import Attrs, Function

TRANSLATIONS: dict[str, Function] = {}
SPELLINGS: dict[str, str] = {}
OUTPUT_COUNTS: dict[str, Callable[[Attrs], int]] = {}
