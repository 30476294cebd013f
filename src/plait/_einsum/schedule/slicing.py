"""Keeps a contraction within its memory by running it on ranges of some indices, one after another."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from plait._core.cost_model import Machine
from plait._einsum.schedule.stages import Buffer, Schedule
from plait._errors import OutOfMemoryError
from plait._problems.network import Network, Term
from plait._runtime.arrays import Array
from plait._runtime.cuda.launch import blocks_for
from plait._runtime.memory import format_bytes

MOST_SLICES = 2**30
_MOST_UNEVEN = 2  # each index whose last range is shorter doubles the shapes to prepare


class Slice(NamedTuple):
    starts: dict[int, int]  # of each sliced label
    extents: tuple[int, ...]
    is_first: bool  # of those that add up to the same part of the output
    is_last: bool

    def part_of(self, array: Array, axes: Term) -> Array:
        starts, extents = self.starts, self.extents
        ranges = (slice(starts[each], starts[each] + extents[each]) if each in starts else slice(None) for each in axes)
        return array[*ranges, ...]


@dataclass(frozen=True)
class Slicing:
    network: Network
    extents: tuple[int, ...]  # of a slice

    @cached_property
    def counts(self) -> dict[int, int]:
        """Gives the number of ranges of each sliced label. Summed labels come first, and change fastest."""
        whole = self.network.extents
        labels = [label for label, extent in enumerate(self.extents) if extent != whole[label]]
        labels.sort(key=lambda label: label in self.network.output)
        return {label: blocks_for(whole[label], self.extents[label]) for label in labels}

    @cached_property
    def count(self) -> int:
        return math.prod(self.counts.values())

    def shapes(self) -> list[tuple[int, ...]]:
        """Gives the extents of every shape of slice, the largest first."""
        pairs = zip(self.network.extents, self.extents, strict=True)
        lengths = ((extent, whole % extent) if extent and whole % extent else (extent,) for whole, extent in pairs)
        return [*itertools.product(*lengths)]

    def __iter__(self) -> Iterator[Slice]:
        to_add = math.prod(count for label, count in self.counts.items() if label not in self.network.output)
        for number in range(self.count):
            rest, starts, extents = number, {}, [*self.extents]
            for label, count in self.counts.items():
                rest, place = divmod(rest, count)
                starts[label] = place * extents[label]
                extents[label] = min(extents[label], self.network.extents[label] - starts[label])
            yield Slice(starts, tuple(extents), number % to_add == 0, number % to_add == to_add - 1)

    def __str__(self) -> str:
        cuts = (f"{self.network.names[label]} by {self.extents[label]:,}" for label in self.counts)
        return f"{self.count:,} ({', '.join(cuts)})" if self.counts else "none"


def live_bytes(buffers: Sequence[Buffer], extents: Sequence[int]) -> int:
    """Gives the most bytes that the buffers need at once."""
    changes = [0] * (max((buffer.last for buffer in buffers), default=0) + 2)
    for buffer in buffers:
        changes[buffer.first] += (nbytes := buffer.nbytes(extents))
        changes[buffer.last + 1] -= nbytes
    return max(itertools.accumulate(changes))


class Slicer:
    """A slicer shortens one index at a time: the one that saves the most memory for the least repeated work."""

    def __init__(self, schedule: Schedule, buffers: Sequence[Buffer], machine: Machine) -> None:
        self._network, self._machine = schedule.network, machine
        self._stages = len(schedule.stages)
        self._in_buffers = self._incidence([buffer.value.term for buffer in buffers])
        self._in_stages = self._incidence([*map(schedule.labels_of, schedule.stages)])
        self._in_values = self._incidence([value.term for value in schedule.values])
        self._itemsizes = np.array([buffer.value.dtype.itemsize for buffer in buffers])
        self._alive = self._incidence([tuple(range(each.first, each.last + 1)) for each in buffers], self._stages).T

    def _incidence(self, terms: Sequence[Term], columns: int | None = None) -> Any:
        starts = [0, *itertools.accumulate(map(len, terms))]
        shape = len(terms), columns or len(self._network.extents)
        return scipy.sparse.csr_array((np.ones(starts[-1]), [*itertools.chain(*terms)], starts), shape)

    def seconds(self, slicing: Slicing) -> float:
        return float(self._seconds(np.log(np.array([slicing.extents], float).T))[0])

    def _seconds(self, logs: Any) -> Any:
        """Estimates the total time for each column of `logs`, which holds the logarithms of a slice's extents."""
        machine, slices = self._machine, _exp(np.log(np.array(self._network.extents, float)).sum() - logs.sum(0))
        products, elements = _exp(self._in_stages @ logs).sum(0), _exp(self._in_values @ logs).sum(0)
        busy = products / machine.products + 2 * elements / machine.elements
        return slices * (busy + self._stages * machine.step_seconds)

    def _bytes(self, logs: Any) -> Any:
        """Gives the bytes in use at each stage, for each column of `logs`."""
        return self._alive @ (self._itemsizes[:, None] * _exp(self._in_buffers @ logs))

    def fit(self, start: Slicing, limit: int, peak_of: Callable[[Sequence[int]], int]) -> Slicing:
        """Slices until `peak_of` fits `limit`. That gives a slice's real bytes: its buffers and their gaps."""
        slicing = start
        while (peak := peak_of(slicing.extents)) > limit:
            logs = np.log(np.array([slicing.extents], float).T)
            used = self._bytes(logs)[:, 0]
            crowded = used >= used.max() * limit / peak
            alive = (self._alive.T @ crowded) > 0
            in_alive = np.flatnonzero(self._in_buffers.T @ alive).tolist()
            labels = [label for label in in_alive if slicing.extents[label] > 1]
            if peak * slicing.count > limit * MOST_SLICES and labels:  # so many slices shrink it at most so much
                raise OutOfMemoryError(f"it would take over {MOST_SLICES:,} slices")
            if not labels:
                raise OutOfMemoryError(f"even one element at a time needs {format_bytes(peak)}")
            shorter = [self._shortened(slicing, label, min(peak / limit, 2)) for label in labels]
            trials = np.repeat(logs, len(labels), axis=1)
            trials[labels, range(len(labels))] = np.log(np.array(shorter, float))
            saved = np.log(used[crowded].sum() / self._bytes(trials)[crowded].sum(0))
            repeated = np.log(self._seconds(trials) / self._seconds(logs))
            best = int(np.argmax(np.minimum(saved, math.log(peak / limit)) / (np.maximum(repeated, 0) + 1e-3)))
            extents = [*slicing.extents]
            extents[labels[best]] = shorter[best]
            slicing = Slicing(self._network, tuple(extents))
        return slicing

    def _shortened(self, slicing: Slicing, label: int, factor: float) -> int:
        """Gives a shorter extent for `label`: one that divides the whole, if one is near."""
        whole, extent = self._network.extents[label], slicing.extents[label]
        count = blocks_for(whole, max(min(int(extent / max(factor, 1.2)), extent - 1), 1))
        for even in range(count, min(count + count // 2, count + 10_000) + 1):
            if whole % even == 0:
                return whole // even
        others = slicing.counts.keys() - {label}
        uneven = sum(bool(self._network.extents[other] % slicing.extents[other]) for other in others)
        longest = blocks_for(whole, count)
        return longest if uneven < _MOST_UNEVEN else next(each for each in range(longest, 0, -1) if whole % each == 0)


def _exp(logs: Any) -> Any:
    return np.exp(np.minimum(logs, 300))
