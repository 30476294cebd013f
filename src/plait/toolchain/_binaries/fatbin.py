"""The GPUs that a library has code for, from the fat binaries embedded in it. NVIDIA does not document the format."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from plait.toolchain._binaries.base import Binary, Reader, Span, reading

_MAGIC, _PTX, _CUBIN = 0xBA55ED50, 1, 2
_SUFFIXES = {0x100000: "a", 0x200000: "f"}
_MOST_ENTRIES = 200_000  # cuBLASLt has 4,000


class Target(NamedTuple):
    is_ptx: bool
    architecture: int
    suffix: str

    def __str__(self) -> str:
        return f"{'compute' if self.is_ptx else 'sm'}_{self.architecture}{self.suffix}"

    def runs_on(self, architecture: int) -> bool:
        if self.suffix == "a":
            return architecture == self.architecture
        crosses_generations = self.is_ptx and not self.suffix
        is_same_generation = architecture // 10 == self.architecture // 10
        return architecture >= self.architecture and (crosses_generations or is_same_generation)


def read_targets(binary: Binary) -> list[Target]:
    section = binary.sections.get(".nv_fatbin") or binary.sections.get(".nv_fatb")  # a DLL's names have 8 letters
    if not section:
        return []
    with reading(binary.path) as file:
        counts = Counter(islice(_entries(file, section), _MOST_ENTRIES))
    # Releases keep a few stray kernels for GPUs that they have dropped: cuTENSOR 2.3 has 2 for sm_70, 53 for sm_75.
    return sorted(target for target, count in counts.items() if 4 * count * len(counts) >= counts.total())


def _entries(file: Reader, section: Span) -> Iterator[Target]:
    offset, end = section.offset, section.offset + section.size
    while offset + 16 <= end:
        magic, header_bytes, body_bytes = file.unpack("<I2xHQ", offset)
        if magic != _MAGIC:
            padding = file.read(offset, min(4096, end - offset))
            zeros = len(padding) - len(padding.lstrip(b"\0"))
            if zeros in (0, 4096):
                return
            offset += zeros
            continue
        entry = offset + max(header_bytes, 16)
        offset = min(entry + body_bytes, end)
        while entry + 48 <= offset:
            kind, header_bytes, payload_bytes, architecture, flags = file.unpack("<H2xIQ12xI8xQ", entry)
            if kind in (_PTX, _CUBIN):
                yield Target(kind == _PTX, architecture, "".join(s for bit, s in _SUFFIXES.items() if flags & bit))
            elif not header_bytes:
                return
            entry += max(header_bytes, 48) + payload_bytes
