"""Reads a 64-bit, little-endian ELF shared object."""

import os
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from plait.toolchain._binaries.base import (
    Binary,
    ForeignMachineError,
    Reader,
    Span,
    UnreadableError,
    reading,
    require_machine,
    text_at,
)

_MACHINES = {62: "x86_64", 183: "aarch64", 21: "ppc64le"}
_SHARED_OBJECT, _LOADED_SEGMENT, _WEAK = 3, 1, 2
_NEEDED, _SONAME, _RPATH, _RUNPATH = 1, 14, 15, 29
_SYMBOL = "<IBxH16x"  # name, binding and type, section
_MOST_VERSIONS = 1 << 15  # their index has 15 bits


class Symbols(NamedTuple):
    exported: set[str]
    # Each undefined symbol, with the file that it must come from if its version says so.
    imported: dict[str, str | None]


def read_elf(path: str, file: Reader) -> Binary:
    sections = _sections(file)
    if ".dynamic" not in sections or ".dynstr" not in sections:
        return Binary(path)  # stripped of its section table: only the loader can judge it
    strings = file.read(*sections[".dynstr"])
    entries = list(struct.iter_unpack("<qQ", file.read(*sections[".dynamic"])))

    def texts(wanted: int) -> list[str]:
        return [text_at(strings, value) for tag, value in entries if tag == wanted]

    def folders(tag: int) -> list[str]:
        origin = os.path.dirname(path)
        parts = (part for text in texts(tag) for part in text.split(":") if part)
        return [os.path.abspath(part.replace("${ORIGIN}", "$ORIGIN").replace("$ORIGIN", origin)) for part in parts]

    def section(name: str) -> bytes:
        return file.read(*sections[name]) if name in sections else b""

    runpath = folders(_RUNPATH)
    return Binary(
        path,
        soname="".join(texts(_SONAME)),
        needed=texts(_NEEDED),
        rpath=[] if runpath else folders(_RPATH),
        runpath=runpath,
        versions=_defined_versions(section(".gnu.version_d"), strings),
        needed_versions=_needed_versions(section(".gnu.version_r"), strings),
        sections=sections,
    )


def read_symbols(binary: Binary) -> Symbols:
    symbols = Symbols(set(), {})
    if ".dynsym" not in binary.sections:
        return symbols
    with reading(binary.path) as file:
        strings = file.read(*binary.sections[".dynstr"])
        table = list(struct.iter_unpack(_SYMBOL, file.read(*binary.sections[".dynsym"])))
        versions = binary.sections.get(".gnu.version")
        indices = file.unpack(f"<{len(table)}H", versions.offset) if versions else [0] * len(table)
        for (name, info, section), index in zip(table, indices, strict=True):
            if section:
                symbols.exported.add(text_at(strings, name))
            elif name and info >> 4 != _WEAK:
                needed = binary.needed_versions.get(index)
                symbols.imported[text_at(strings, name)] = needed[0] if needed else None
    return symbols


def _sections(file: Reader) -> dict[str, Span]:
    start = file.read(0, min(file.size, 6))
    if not start:
        raise UnreadableError("file too short: it is empty")
    if not start.startswith(b"\x7fELF"):
        raise UnreadableError("invalid ELF header: it is not a Linux library")
    if start[4:] not in (b"\x02\x01", b"\x02", b""):
        raise ForeignMachineError("wrong ELF class: it is not a 64-bit, little-endian library")
    kind, machine, segments_at, sections_at, segment_count, count, names_index = file.unpack("<16xHH12xQQ8xH2xHH", 0)
    require_machine(_MACHINES.get(machine))
    if kind != _SHARED_OBJECT:
        raise UnreadableError("it is a program or an object file, not a shared library")
    for segment, offset, size in file.table("<I4xQ16xQ16x", segments_at, segment_count):
        if segment == _LOADED_SEGMENT:
            file.require(offset, size)  # the loader does not check this, and dies of SIGBUS
    headers = list(file.table("<I20xQQ24x", sections_at, count))
    if not headers:
        return {}
    names = file.read(*headers[names_index][1:])
    if not names.strip(b"\0"):
        raise UnreadableError("it is damaged: its end is all zeros, as after a copy that was cut short")
    return {text_at(names, name): Span(offset, size) for name, offset, size in headers}


def _chain(data: bytes, offset: int, layout: str) -> Iterator[tuple[int, list[Any]]]:
    """Gives each record with its offset, in a chain where the last field is the distance to the next."""
    for _ in range(_MOST_VERSIONS if data else 0):
        *fields, step = struct.unpack_from(layout, data, offset)
        yield offset, fields
        if not step:
            return
        offset += step


def _defined_versions(data: bytes, strings: bytes) -> list[str]:
    records = _chain(data, 0, "<12xII")
    return [text_at(strings, struct.unpack_from("<I", data, offset + names)[0]) for offset, (names,) in records]


def _needed_versions(data: bytes, strings: bytes) -> dict[int, tuple[str, str]]:
    found = {}
    for offset, (file, first) in _chain(data, 0, "<4xIII"):
        for _, (flags, index, name) in _chain(data, offset + first, "<4xHHII"):
            if index in found:
                raise ValueError("a version's index is used twice")
            if not flags & _WEAK:
                found[index] = text_at(strings, file), text_at(strings, name)
    return found
