"""Brings a few numbers from kernels to the host, with one wait and no allocation or copy. See report.cuh."""

from __future__ import annotations

import ctypes
import struct
from collections import defaultdict
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from plait._runtime.cuda.gpu import Gpu


class Findings(NamedTuple):
    """These are the kinds of `Finding` in report.cuh. One that no kernel has reported is 0."""

    total: int
    longest: int
    in_long_rows: int
    invalid: int
    unsorted: int
    duplicates: int


_FINDINGS = struct.Struct(f"<{len(Findings._fields)}q")
_NOTHING_FOUND = bytes(_FINDINGS.size)
_OWN_TILES = 2048
_TALLY_BYTES = _FINDINGS.size + 8 * (2 + 2 * _OWN_TILES)


class _Memory:
    """This is a report's memory on the host and on the GPU. It is never freed, and belongs to no pool."""

    def __init__(self, gpu: Gpu) -> None:
        on_host, on_gpu = gpu.pinned(_FINDINGS.size), gpu.lasting_zeros(_TALLY_BYTES)
        _kept.append((on_host, on_gpu))
        self.findings = (ctypes.c_char * _FINDINGS.size).from_address(on_host.ptr)
        self.fields = [on_host.ptr, on_gpu.ptr, 0]


_kept: list[object] = []
_idle: defaultdict[Gpu, list[_Memory]] = defaultdict(list)


class Report:
    """Kernels on one stream write to a report, and then it is read once. Use it while `allocating`.

    Only reading frees its memory for another report, so a kernel whose caller was interrupted can spoil none.
    """

    __slots__ = ("_memory", "_posts", "gpu", "stream")

    def __init__(self, gpu: Gpu, stream: int) -> None:
        self.gpu, self.stream = gpu, stream
        try:
            self._memory = _idle[gpu].pop()
        except IndexError:
            self._memory = _Memory(gpu)
        self._memory.findings.raw = _NOTHING_FOUND

    def fields(self, tiles: int = 0) -> list[int]:
        """Gives the argument for one launch, in which that many tiles call `sum_before`."""
        if tiles <= _OWN_TILES:
            return self._memory.fields
        self._posts = self.gpu.xp.zeros(2 * tiles, np.uint64)
        return [*self._memory.fields[:2], self.gpu.address(self._posts)]

    def read(self) -> Findings:
        """Waits for the stream, and gives what its kernels have found."""
        self.gpu.wait(self.stream)
        found = Findings._make(_FINDINGS.unpack(self._memory.findings))
        _idle[self.gpu].append(self._memory)
        return found
