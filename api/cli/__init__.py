"""The command line. Each verb is a module here, with `add_arguments(parser)` and `run(arguments)`.

A verb's module is imported only once it is chosen, so that `doctor` and `--help` work where the
engine cannot load.
"""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NamedTuple, NoReturn

from opswitch import __version__
from opswitch.runtime.errors import InvalidOption, InvalidType, InvalidValue, OpswitchError, nearest

VERBS = {
    "doctor": "check the native libraries, the settings and the plugins",
    "ops": "list the operators, or describe one",
    "explain": "show what would run for a call, or for a model",
    "run": "run an ONNX model or an MXNet checkpoint on .npy or .npz files",
    "tune": "time the candidates for each step of a model",
    "convert": "write an MXNet checkpoint as an ONNX file",
}

# Exit codes: something is wrong with the installation or the work; with the command itself.
PROBLEM, MISTAKE = 1, 2
_INTERRUPTED, _PIPE_CLOSED = 130, 141

JSON_VERSION = 1


class Report(NamedTuple):
    """What a verb found, for programs and for people."""

    data: dict[str, Any]
    text: str
    status: int = 0


class _Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str | None, epilog: str | None = None) -> None:
        style = argparse.RawDescriptionHelpFormatter
        super().__init__(prog, None, description, epilog, formatter_class=style, allow_abbrev=False)
        self.add_argument("--json", action="store_true", help="print JSON, for programs")

    def error(self, message: str) -> NoReturn:
        raise InvalidOption(f"{message}\n{self.format_usage().strip()}")


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit code."""
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        report = _report(words)
    except (OpswitchError, OSError, MemoryError) as error:
        print(f"opswitch: {error}", file=sys.stderr)
        is_mistake = isinstance(error, InvalidValue | InvalidType | KeyError | OSError)
        report = Report({"error": str(error)}, "", MISTAKE if is_mistake else PROBLEM)
    except KeyboardInterrupt:
        return _INTERRUPTED
    as_json = "--json" in words
    text = (
        json.dumps({"version": JSON_VERSION, **report.data}, indent=2) if as_json else report.text
    )
    try:
        print(text, end="\n" if text else "", flush=True)
    except BrokenPipeError:
        # Without this, Python would report the closed pipe again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    return report.status


def _report(words: Sequence[str]) -> Report:
    verbs = "\n".join(f"  {name:9}{summary}" for name, summary in VERBS.items())
    parser = _Parser("opswitch", "Inspect and run opswitch.", f"verbs:\n{verbs}")
    parser.add_argument("--version", action="version", version=f"opswitch {__version__}")
    parser.add_argument("verb", metavar=f"{{{','.join(VERBS)}}}")
    parser.add_argument("rest", nargs=argparse.REMAINDER, default=[], help=argparse.SUPPRESS)
    if not set(words) - {"--json"}:
        parser.error("a verb is required")
    chosen = parser.parse_args(words)
    if chosen.verb not in VERBS:
        parser.error(f"there is no verb {chosen.verb!r}.{nearest(chosen.verb, VERBS)}")
    if chosen.verb != "doctor":
        # Every built-in operator and kernel, whichever modules the verb itself imports.
        import_module("opswitch._public")
    verb = import_module(f"{__name__}.{chosen.verb}")
    parser = _Parser(f"opswitch {chosen.verb}", verb.__doc__)
    verb.add_arguments(parser)
    report: Report = verb.run(parser.parse_intermixed_args(chosen.rest))
    return report
