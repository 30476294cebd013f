"""A machine runs the sections of a recording, and holds its vectors and scalars."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from typing import Any

from plait._execution.sparse_results.computation import locked
from plait._linalg.engine.operator import Apply, Ranks
from plait._linalg.engine.recording import Recording, Scalar, Status, Vector
from plait._runtime.arrays import Array
from plait._runtime.places import Place

LONGEST_BATCH = 1024
_FIRST_BATCH, _FIRST_BATCH_OF_PASSES = 8, 256  # a section of passes alone works in the cache, and so is quick
_WATCHED_BATCH = 24
_ROUNDED = 64  # elements, so that each vector is aligned
_BATCH_SECONDS = 0.05  # after which Ctrl-C and the progress bar get their turn
_MOST_AMONG_RANKS = 32


class Machine(ABC):
    """Use it while `allocating` at its `place`, which may change between runs. No work is under way between them."""

    stops_at_once = True  # or else the rest of a batch still applies the operators
    is_watched = False  # whether the host may give up, and so wants to see the progress early

    def __init__(self, recording: Recording, place: Place, ranks: Ranks) -> None:
        self.recording, self.place, self._ranks = recording, place, ranks
        # One block: the host's allocator would give several back to the system, and fault their pages in again.
        lengths = {at: length for at, length in enumerate(recording.lengths) if recording.sources[at] is None}
        lengths = {at: length * self._is_stored(at) for at, length in lengths.items()}
        *starts, total = accumulate((-(-length // _ROUNDED) * _ROUNDED for length in lengths.values()), initial=0)
        place.require_memory(total * recording.dtype.itemsize, "a solver's vectors")
        self._block = place.xp.empty(total, recording.dtype)
        self._arrays: list[Array] = [*recording.sources]
        for (number, length), start in zip(lengths.items(), starts, strict=True):
            self._arrays[number] = self._block[start : start + length]
        self._iterations, self._batch = 0, LONGEST_BATCH
        self._calls = {
            name: [each.number for each in statements if each.kind == "apply"]
            for name, statements in recording.sections.items()
        }

    def _is_stored(self, vector: int) -> bool:
        return True

    def array(self, vector: Vector) -> Array:
        return self._arrays[vector.number]

    @property
    def nbytes(self) -> int:
        return int(self._block.nbytes) + (self.recording.basis.nbytes if self.recording.basis else 0)

    @abstractmethod
    def __getitem__(self, variable: Scalar) -> Any: ...

    def __setitem__(self, variable: Scalar, value: complex) -> None:
        self._set(variable.name, complex(value) if variable.is_complex else float(value.real))

    @abstractmethod
    def _set(self, name: str, value: complex) -> None: ...

    def refresh(self, place: Place) -> None:
        """Moves to another stream, and reads what may have changed since the last solve."""
        self.place, self._iterations = place, 0
        if self.recording.basis:
            self.recording.basis.place = place
        for operator in self.recording.operators:
            operator.refresh()
        self.read_variables()

    def read_variables(self) -> None:
        for name, read in self.recording.variables.items():
            if read:
                self._set(name, float(read()))

    def run(self, section: str) -> Status:
        """Runs a section that is no iteration."""
        with self._operators(section, 1) as (applies, mark):
            return self._run(section, 0, applies, mark)[0]

    def iterate(self, section: str, most: int, one_by_one: bool = False) -> Iterator[tuple[Status, list[float]]]:
        """Repeats a section up to `most` times. Gives the status and the residuals of each batch of iterations."""
        status = Status.PAUSED
        while most > 0 and status is Status.PAUSED:
            count = 1 if one_by_one else min(self._next_batch(section), most)
            with self._operators(section, count) as (applies, mark):
                start = time.perf_counter()
                status, residuals = self._run(section, count, applies, mark)
            if residuals:
                self._batch = int(_BATCH_SECONDS * len(residuals) / (time.perf_counter() - start + 1e-9))
            self._iterations, most = self._iterations + len(residuals), most - len(residuals)
            yield status, residuals

    def _next_batch(self, section: str) -> int:
        if self._ranks.are_several:  # their clocks differ
            return min(1 + self._iterations // 4, _MOST_AMONG_RANKS)
        # A short solve must not pay for the plan of a long batch, nor for the products after its end.
        first = _FIRST_BATCH if self._calls[section] else _FIRST_BATCH_OF_PASSES
        first, growth = (_WATCHED_BATCH, 2) if self.is_watched else (first, 16)
        by_count = max(growth * self._iterations, first) if self.stops_at_once else self._iterations // 8
        return max(min(self._batch, by_count, LONGEST_BATCH), 1)

    @contextmanager
    def _operators(self, section: str, times: int) -> Iterator[tuple[list[Apply], Hashable]]:
        operators, dtype = self.recording.operators, self.recording.dtype
        calls = self._calls[section]
        with ExitStack() as held:
            if self.place.gpu:
                held.enter_context(locked(storage for each in operators for storage in each.storages))
            ready = [
                held.enter_context(each.ready(self.place, dtype, times * calls.count(number)))
                for number, each in enumerate(operators)
            ]
            held.enter_context(self._ranks.batch())
            yield [self._ranks.guarded(apply) for apply, _ in ready], tuple(mark for _, mark in ready)

    @abstractmethod
    def _run(self, section: str, count: int, applies: list[Apply], mark: Hashable) -> tuple[Status, list[float]]:
        """Runs at most `count` iterations, or for 0 a section that is none."""
