"""Reads a 64-bit Windows DLL."""

import os

from plait.toolchain._binaries.base import Binary, Reader, Span, UnreadableError, require_machine, text_at

_MACHINES = {0x8664: "x86_64", 0xAA64: "aarch64", 0x14C: "32-bit x86"}
_IMPORT_BYTES, _MOST_IMPORTS, _LONGEST_NAME = 20, 1024, 260


def read_pe(path: str, file: Reader) -> Binary:
    if file.read(0, min(file.size, 2)) != b"MZ":
        raise UnreadableError("it is not a Windows library")
    (start,) = file.unpack("<I", 0x3C)
    signature, machine, count, optional_bytes = file.unpack("<4sHH12xH2x", start)
    if signature != b"PE\0\0":
        raise UnreadableError("it is not a Windows library")
    require_machine(_MACHINES.get(machine))
    sections = list(file.table("<8s4xIII16x", start + 24 + optional_bytes, count))
    for _, _, size, offset in sections:
        file.require(offset, size)

    def position(address: int) -> int:
        for _, base, size, offset in sections:
            if base <= address < base + size:
                return offset + address - base
        raise LookupError(address)

    needed = []
    (imports,) = file.unpack("<I", start + 24 + 120)
    for index in range(_MOST_IMPORTS if imports else 0):
        (name,) = file.unpack("<12xI4x", position(imports) + index * _IMPORT_BYTES)
        if not name:
            break
        at = position(name)
        needed.append(text_at(file.read(at, min(_LONGEST_NAME, file.size - at)), 0))
    spans = {os.fsdecode(name.rstrip(b"\0")): Span(offset, size) for name, _, size, offset in sections}
    return Binary(path, needed=needed, sections=spans)
