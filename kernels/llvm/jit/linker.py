"""Loading a kernel's object file on x86-64 Linux, without LLVM.

Importing llvmlite takes longer than loading a whole model's kernels. Code and constants share one
mapping, and reach the C library through stubs in it, so every distance fits in 32 bits.
"""

import ctypes
import mmap
import platform
import struct
import sys
from functools import cache
from typing import NamedTuple

WORKS_HERE = (sys.platform, platform.machine(), sys.maxsize) == ("linux", "x86_64", 2**63 - 1)

# The layouts and numbers are those of the ELF format, and of its supplement for x86-64.
_HEADER = struct.Struct("<40xQ12xH2x")
_SECTION = struct.Struct("<4xIQ8xQQIIQ8x")
_SYMBOL = struct.Struct("<IBxHQ8x")
_RELOCATION = struct.Struct("<QIIq")
_PROGRAM_BITS, _SYMBOL_TABLE, _RELOCATIONS = 1, 2, 4
_ALLOCATED = 2
# The kinds of relocation that ask for the distance to a symbol, and to a pointer to it.
_TO_SYMBOL, _TO_POINTER = (2, 4), (9, 41, 42)
_DISTANCE, _POINTER = struct.Struct("<i"), struct.Struct("<Q")
# A stub is this jump through the pointer that follows it.
_JUMP = bytes.fromhex("ff25020000000f0b")


class _Section(NamedTuple):
    kind: int
    flags: int
    offset: int
    size: int
    link: int
    target: int
    alignment: int

    def contents(self, code: bytes) -> bytes:
        return code[self.offset : self.offset + self.size]


class _Symbol(NamedTuple):
    """Section 0 means that the process has it."""

    name: str
    is_global: bool
    section: int
    offset: int


@cache
def _process() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _function(name: str) -> int:
    try:
        return ctypes.cast(_process()[name], ctypes.c_void_p).value or 0
    except AttributeError:
        raise OSError(f"the C library has no function {name}") from None


def _sections(code: bytes) -> list[_Section]:
    start, count = _HEADER.unpack_from(code)
    return [*map(_Section._make, _SECTION.iter_unpack(code[start:][: count * _SECTION.size]))]


def _symbols(code: bytes, sections: list[_Section]) -> list[_Symbol]:
    table = next(each for each in sections if each.kind == _SYMBOL_TABLE)
    names = sections[table.link].contents(code)
    return [
        _Symbol(names[at : names.index(0, at)].decode(), info >> 4 != 0, section, offset)
        for at, info, section, offset in _SYMBOL.iter_unpack(table.contents(code))
    ]


def load(code: bytes, entry: str) -> tuple[int, object] | None:
    """The address of the function `entry`, and what must be kept for as long as that is used.

    None if it takes LLVM to load this code.
    """
    if not WORKS_HERE:
        return None
    sections = _sections(code)
    symbols = _symbols(code, sections)
    image, starts, stubs = bytearray(), dict[int, int](), dict[_Symbol, int]()
    for number, section in enumerate(sections):
        if section.kind == _PROGRAM_BITS and section.flags & _ALLOCATED:
            starts[number] = _append(image, section.contents(code), section.alignment or 1)
    for symbol in symbols:
        if symbol.is_global:
            stubs[symbol] = _append(image, _JUMP + bytes(_POINTER.size), _POINTER.size)
    memory = mmap.mmap(-1, len(image), mmap.MAP_PRIVATE)
    memory.write(image)
    base = ctypes.addressof(ctypes.c_char.from_buffer(memory))

    def place_of(symbol: _Symbol) -> int:
        return starts[symbol.section] + symbol.offset if symbol.section else stubs[symbol]

    for symbol, stub in stubs.items():
        address = base + place_of(symbol) if symbol.section else _function(symbol.name)
        _POINTER.pack_into(memory, stub + len(_JUMP), address)
    for section in sections:
        if section.kind != _RELOCATIONS or section.target not in starts:
            continue
        for offset, kind, number, addend in _RELOCATION.iter_unpack(section.contents(code)):
            if kind in _TO_SYMBOL:
                target = place_of(symbols[number])
            elif kind in _TO_POINTER and symbols[number] in stubs:
                target = stubs[symbols[number]] + len(_JUMP)
            else:
                return None
            here = starts[section.target] + offset
            _DISTANCE.pack_into(memory, here, target + addend - here)

    extent = ctypes.c_void_p(base), ctypes.c_size_t(len(image))
    if _process().mprotect(*extent, mmap.PROT_READ | mmap.PROT_EXEC):
        raise OSError(ctypes.get_errno(), "the system does not allow executable memory")
    return base + place_of(next(each for each in symbols if each.name == entry)), memory


def _append(image: bytearray, part: bytes, alignment: int) -> int:
    """Where the part starts."""
    image += bytes(-len(image) % alignment) + part
    return len(image) - len(part)
