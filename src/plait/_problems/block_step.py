"""One step of a contraction of block tensors: each block of the output is a sum of products of the inputs' blocks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from plait._blocks.sectors import Integers, packed
from plait._core.problem import Problem
from plait._problems.network import Term
from plait._runtime.arrays import DType
from plait._runtime.places import Place

_LARGE_FLOPS = 5e9


class Blocks(NamedTuple):
    """These are strided boxes in a flat array. The arrays have a row for each label, and a column for each block."""

    labels: Term  # distinct, and slowest first
    coordinates: Integers  # the sectors' numbers
    extents: Integers
    strides: Integers  # in elements
    offsets: Integers  # one row
    inner: Mapping[int, int]  # for a label, the one that continues it in memory, in every block
    dtype: DType
    is_conjugate: bool = False

    def picked(self, numbers: Integers) -> Blocks:
        coordinates, extents, strides, offsets = (each.take(numbers, axis=-1) for each in self[1:5])
        return self._replace(coordinates=coordinates, extents=extents, strides=strides, offsets=offsets)

    @property
    def size(self) -> float:
        return float(self.extents.prod(axis=0, dtype=float).sum())


def inner_labels(labels: Term, units: frozenset[int]) -> dict[int, int]:
    """Gives `Blocks.inner` for row-major blocks."""
    return dict(pairwise(label for label in labels if label not in units))


def row_major(
    labels: Term, coordinates: Integers, extents: Integers, units: frozenset[int], dtype: DType
) -> tuple[Blocks, int]:
    """Packs blocks one after the other. Gives them, and their elements in all."""
    strides, offsets = packed(extents)
    blocks = Blocks(labels, coordinates, extents, strides, offsets[:-1], inner_labels(labels, units), dtype)
    return blocks, int(offsets[-1])


class Mode(NamedTuple):
    """A mode is one label, or several that follow each other in every tensor that has them."""

    extents: Integers  # in each block of the output, or for a summed mode in each block of the first input
    strides: tuple[Integers | None, ...]  # in each block of each tensor, or None if the tensor lacks the mode


class Spaces(NamedTuple):
    """A step's modes, fastest first. A step with one input has no columns and no batches."""

    kept: list[Mode]
    terms: list[Mode]
    rows: list[Mode]  # those of `kept` that only the first input has
    columns: list[Mode]
    batches: list[Mode]


@dataclass(frozen=True, eq=False)
class BlockStep(Problem):
    """Every block of the output has a product. Two inputs share their summed labels, and have the output's type."""

    name = "contraction of blocks"

    place: Place
    inputs: tuple[Blocks, ...]
    output: Blocks
    factors: tuple[Integers, ...]  # for each input, its block in each product
    starts: Integers  # of each output block's products, which follow each other, and then their end
    units: frozenset[int]  # labels whose extents are all 1
    adds: bool = False  # whether it takes beta as 1
    deterministic: bool = False
    room: float = np.inf  # bytes, for scratch memory
    reach: float = np.inf  # no array of the step has more elements

    @property
    def on_gpu(self) -> bool:
        return bool(self.place.gpu)

    @property
    def tensors(self) -> tuple[Blocks, ...]:
        return (*self.inputs, self.output)

    def __str__(self) -> str:
        return f"{len(self.factors[0])} products of blocks of {self.output.dtype}"

    def lies_along_terms(self, place: int) -> bool:
        """Says whether an input's fastest label is a summed one."""
        fastest = next((label for label in reversed(self.inputs[place].labels) if label not in self.units), None)
        return fastest is not None and fastest not in self.output.labels

    @cached_property
    def spaces(self) -> Spaces:
        first, output = self.inputs[0], self.output
        kept = self._modes(output, output.labels)
        terms = self._modes(first, [label for label in first.labels if label not in output.labels])
        if len(self.inputs) == 1:
            return Spaces(kept, terms, kept, [], [])
        rows, columns = ([mode for mode in kept if mode.strides[other] is None] for other in (1, 0))
        batches = [mode for mode in kept if mode.strides[0] is not None and mode.strides[1] is not None]
        return Spaces(kept, terms, rows, columns, batches)

    def _modes(self, owner: Blocks, labels: Sequence[int]) -> list[Mode]:
        modes: list[Mode] = []
        tensors, inner = self.tensors, None
        for label in reversed(labels):
            if label in self.units:
                continue
            extents = owner.extents[owner.labels.index(label)]
            if modes and all(
                each.inner.get(label) == inner if label in each.labels else inner not in each.labels for each in tensors
            ):
                modes[-1] = Mode(modes[-1].extents * extents, modes[-1].strides)
            else:
                strides = (each.strides[each.labels.index(label)] if label in each.labels else None for each in tensors)
                modes.append(Mode(extents, tuple(strides)))
            inner = label
        return modes

    @cached_property
    def volumes(self) -> tuple[Integers, Integers, Integers, Integers]:
        """Gives the rows, the columns and the batches of each output block, and the terms of each product."""
        spaces, ones = self.spaces, np.ones(max(len(self.output.offsets), len(self.inputs[0].offsets)), np.int64)
        rows, columns, batches = (
            _volume(modes, ones[: len(self.output.offsets)]) for modes in (spaces.rows, spaces.columns, spaces.batches)
        )
        return rows, columns, batches, _volume(spaces.terms, ones)[self.factors[0]]

    @cached_property
    def terms(self) -> Integers:
        """Gives the terms of each output block, over all its products."""
        return np.add.reduceat(self.volumes[3], self.starts[:-1])

    @cached_property
    def outputs(self) -> Integers:
        """Gives the elements of each output block."""
        rows, columns, batches, _ = self.volumes
        return rows * columns * batches if self.spaces.batches else rows * columns

    @cached_property
    def multiplications(self) -> float:
        return float(self.outputs @ self.terms.astype(float))

    @property
    def flops(self) -> float:
        count = len(self.inputs)
        return self.multiplications * count * (2 * count if self.output.dtype.kind == "c" else 1)

    @property
    def suits_a_library(self) -> bool:
        """Says whether the products are so few and large that a call for each costs nothing, and fills a GPU."""
        is_product = len(self.inputs) == 2 and self.output.dtype.char in "fdF"  # in complex128, cuBLAS is no faster
        return is_product and self.flops > _LARGE_FLOPS * len(self.factors[0])

    @property
    def owners(self) -> Integers:
        """Gives the output block of each product."""
        return np.arange(len(self.starts) - 1).repeat(np.diff(self.starts))


def _volume(modes: Sequence[Mode], ones: Integers) -> Integers:
    volume = modes[0].extents if modes else ones
    for mode in modes[1:]:
        volume = volume * mode.extents
    return volume
