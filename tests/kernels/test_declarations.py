"""Our cffi declarations and constants, compiled against the libraries' own headers."""

import importlib
import os
import re
import subprocess
import sys
from enum import IntEnum
from functools import cache
from importlib import metadata
from pathlib import Path

import pytest

from opswitch.kernels.onednn import declarations as onednn

KERNELS = Path(onednn.__file__).parents[1]
# For each folder of kernels: the header, and the wheel that ships it.
HEADERS = {"onednn": ("dnnl.h", "onednn-devel-cpu-gomp"), "mkl": ("mkl.h", "mkl-include")}

MODULES = [
    pytest.param(
        path.parent.name,
        importlib.import_module(f"opswitch.kernels.{path.parent.name}.{path.stem}"),
        id=f"{path.parent.name}.{path.stem}",
        marks=getattr(pytest.mark, path.parent.name),
    )
    for path in sorted(KERNELS.glob("*/*declarations.py"))
]

ENUM = re.compile(r"typedef\s+enum\s*\w*\s*(\{[^}]*\})\s*(\w+)\s*;")
STRUCT = re.compile(r"typedef struct (\{[^}]*\}) (\w+);|(struct \w+) (\{[^}]*\});")


@cache
def include_line(library):
    header, wheel = HEADERS[library]
    shipped = [
        Path(file.locate())
        for distribution in metadata.distributions(name=wheel)
        for file in distribution.files
        if file.match(f"include/{header}")
    ]
    found = [path for path in (*shipped, Path(sys.prefix, "include", header)) if path.is_file()]
    assert found, f"{header} is missing: pip install {wheel}"
    return found[0].resolve().parent, f"#include <stddef.h>\n#include <{header}>\n"


def run_compiler(library, source, *options):
    command = [os.environ.get("CC", "cc"), "-std=gnu11", "-w", "-I", include_line(library)[0]]
    return subprocess.run(
        [*command, *options, "-x", "c", "-"], input=source, capture_output=True, text=True
    )


def errors(library, source):
    done = run_compiler(library, source, "-fsyntax-only")
    return done.stderr if done.returncode else ""


@cache
def header_with_enums_as(library, integer):
    """The preprocessed header, in which each enum type is `integer`, as on our side."""
    done = run_compiler(library, include_line(library)[1], "-E", "-P")
    assert done.returncode == 0, done.stderr
    return ENUM.sub(rf"enum \1; typedef {integer} \2;", done.stdout)


def claim(condition, about):
    return f'_Static_assert({condition}, "{about} differs");\n'


def same_type(theirs, ours):
    return f"__builtin_types_compatible_p(__typeof__({theirs}), __typeof__({ours}))"


def struct_claims(match):
    body, theirs = match[1] or match[4], match[2] or match[3]
    ours = f"struct our_{theirs.split()[-1]}"
    claims = [f"{ours} {body};\n", claim(f"sizeof({theirs}) == sizeof({ours})", theirs)]
    for field in re.findall(r"(\w+);", body):
        places = (f"__builtin_offsetof({each}, {field})" for each in (theirs, ours))
        claims.append(claim(" == ".join(places), f"{theirs}.{field}"))
        members = (f"(({each} *)0)->{field}" for each in (theirs, ours))
        claims.append(claim(same_type(*members), f"{theirs}.{field}"))
    return "".join(claims)


def declaration_errors(library, types, functions):
    names = re.findall(r"(\w+)\(", functions)
    assert names
    source = STRUCT.sub(struct_claims, types) + re.sub(r"(\w+)\(", r"our_\1(", functions)
    source += "".join(claim(same_type(name, f"our_{name}"), name) for name in names)
    attempts = (header_with_enums_as(library, kind) + source for kind in ("int", "unsigned"))
    return min((errors(library, attempt) for attempt in attempts), key=len)


def constant_errors(library, constants):
    # An enum's docstring gives, in backticks, the prefix that its names have in the header.
    prefix = "".join(re.findall(r"`(\w+)`", constants.__doc__)[:1])
    claims = [
        claim(f"{prefix}{name} == {member.value}", name)
        for name, member in constants.__members__.items()
    ]
    return errors(library, include_line(library)[1] + "".join(claims))


@pytest.mark.parametrize(("library", "module"), MODULES)
def test_types_and_functions_match_the_header(library, module):
    assert not declaration_errors(library, module.TYPES, module.FUNCTIONS)


@pytest.mark.parametrize(("library", "module"), MODULES)
def test_constants_match_the_header(library, module):
    enums = [each for each in vars(module).values() if IntEnum in getattr(each, "__bases__", ())]
    assert enums
    for constants in enums:
        assert not constant_errors(library, constants)


@pytest.mark.onednn
@pytest.mark.parametrize(
    ("right", "wrong", "culprit"),
    [
        ("dnnl_engine_t *, int, size_t", "dnnl_engine_t *, int, int", "dnnl_engine_create"),
        ("dnnl_engine_t *, int, size_t", "dnnl_engine_t *, int", "dnnl_engine_create"),
        ("size_t dnnl_memory_desc_get_size", "int dnnl_memory_desc_get_size", "get_size"),
        ("dnnl_stream_destroy", "dnnl_stream_demolish", "dnnl_stream_demolish"),
        ("int major; int minor;", "int minor; int major;", "dnnl_version_t.major"),
        ("int arg;", "float arg;", "dnnl_exec_arg_t.arg"),
        (" unsigned gpu_runtime;", " unsigned gpu_runtime; int more;", "dnnl_version_t"),
        ("int64_t dnnl_dim_t", "int32_t dnnl_dim_t", "dnnl_dim_t"),
    ],
)
def test_a_wrong_declaration_is_caught(right, wrong, culprit):
    assert right in onednn.TYPES + onednn.FUNCTIONS
    changed = (text.replace(right, wrong) for text in (onednn.TYPES, onednn.FUNCTIONS))
    assert culprit in declaration_errors("onednn", *changed)


@pytest.mark.onednn
def test_a_wrong_constant_is_caught():
    class Wrong(IntEnum):
        """Each `dnnl_` plus its name."""

        f32 = 4

    assert "f32 differs" in constant_errors("onednn", Wrong)
