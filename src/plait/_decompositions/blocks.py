"""A block tensor as the matrices of its groups. There is no Python for each block, only for each label."""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from plait._blocks.layout import BlockLayout, table_for
from plait._blocks.sectors import Integers, Sectors, codes_of
from plait._blocks.tensor import BlockTensor
from plait._decompositions.groups import Groups, Strips
from plait._decompositions.operand import Operand
from plait._decompositions.subscripts import Side, sides_of
from plait._einsum.blocks.copies import copy_blocks
from plait._problems.decompositions import DecompositionProblem, Reals, numbered
from plait._runtime.arrays import Array


class _Bond(NamedTuple):
    """The bond is the new index. A *run* is a group's consecutive vectors that stay consecutive in their sector."""

    sectors: Sectors
    of_groups: Integers  # the sector of each group that keeps a vector
    groups: Integers  # of each run
    first_vectors: Integers  # in the group
    lengths: Integers
    starts: Integers  # in the sector
    values: Reals | None


def _bond(problem: DecompositionProblem, keys: list[Any], counts: Integers, values: Reals | None) -> _Bond:
    kept, sizes = np.flatnonzero(counts), Counter[Any]()
    kept_keys = [keys[group] for group in kept.tolist()]
    for key, count in zip(kept_keys, counts[kept].tolist(), strict=True):
        sizes[key] += count
    sectors, of_groups = Sectors._checked(sizes, "the new index, which label gave,"), np.zeros(len(keys), np.int64)
    of_groups[kept] = sectors._numbers_of(kept_keys)
    groups, numbers = numbered(counts)
    own = np.zeros(len(groups)) if values is None else values[problem.value_offsets[groups] + numbers]
    order = np.lexsort((-own, of_groups[groups]))
    groups, numbers = groups[order], numbers[order]
    firsts = np.flatnonzero(np.diff(groups, prepend=-1))
    groups, lengths = groups[firsts], np.diff(firsts, append=len(order))
    starts = firsts - sectors._starts[of_groups[groups]]
    return _Bond(sectors, of_groups, groups, numbers[firsts], lengths, starts, None if values is None else own[order])


class BlockOperand(Operand):
    def __init__(self, function: str, subscripts: Any, tensor: BlockTensor, label: Any) -> None:
        super().__init__(function, tensor._stored)
        self._left, self._right = sides_of(function, subscripts, tensor.shape)
        self._is_conjugate, self._groups = tensor._is_conjugate, Groups(tensor.layout, self._left, self._right)
        self.rows, self.columns = self._groups.rows.lengths, self._groups.columns.lengths
        self._keys = self._groups.keys(label)

    def matrices(self, problem: DecompositionProblem) -> Array:
        groups, place = self._groups, self.place
        rows, columns = groups.rows, groups.columns
        owners = rows.groups[rows.of_blocks]
        down: Integers = np.where(problem.is_row_major, self.columns, 1)[owners]
        across: Integers = np.where(problem.is_row_major, 1, self.rows)[owners]
        corners = down * rows.starts[rows.of_blocks] + across * columns.starts[columns.of_blocks]
        offsets = problem.offsets[owners] + corners
        strides = np.concatenate(
            [down * rows.strides[:, rows.of_blocks], across * columns.strides[:, columns.of_blocks]]
        )
        source, size = place.xp.ascontiguousarray(place.fetch(self.source), self.dtype), int(problem.offsets[-1])
        matrices = (place.xp.empty if size == source.size else place.xp.zeros)(size, self.dtype)
        copy_blocks(
            place,
            source,
            matrices,
            groups.extents,
            groups.offsets,
            groups.strides,
            offsets,
            strides.T,
            self._is_conjugate,
        )
        place.finish_reading(self.source)
        return matrices

    def factors(
        self, problem: DecompositionProblem, vectors: Array, counts: Integers, values: Reals | None, wanted: bool
    ) -> tuple[Any, Any, Any]:
        bond, s = _bond(problem, self._keys, counts, values), None
        left = self._factor(self._left, self._groups.rows, bond, counts, vectors, problem.left_offsets)
        right = self._factor(self._right, self._groups.columns, bond, counts, vectors, problem.right_offsets)
        if wanted and bond.values is not None:
            layout = BlockLayout._of([bond.sectors], table_for([bond.sectors], np.arange(len(bond.sectors))[None]))
            s = BlockTensor._of(layout, self._values_in_kind(bond.values))
        return left, s, right

    def _factor(
        self, side: Side, strips: Strips, bond: _Bond, counts: Integers, vectors: Array, offsets: Integers
    ) -> BlockTensor:
        """Gives a factor with a row-major block for each strip of a group that keeps a vector, sorted by key."""

        def with_new(rows: Integers, new: Integers) -> Integers:
            return np.concatenate([rows[: side.new_axis], new[None], rows[side.new_axis :]])

        sectors = [*strips.sectors[: side.new_axis], bond.sectors, *strips.sectors[side.new_axis :]]
        kept, blocks = np.flatnonzero(counts[strips.groups]), np.empty(len(strips.groups), np.int64)
        coordinates = with_new(strips.coordinates[:, kept], bond.of_groups[strips.groups[kept]])
        order = codes_of(coordinates, [*map(len, sectors)]).argsort()
        table, blocks[kept[order]] = table_for(sectors, coordinates[:, order]), np.arange(len(kept))

        # A box for each run and each strip of its group.
        runs, numbers = numbered(strips.firsts[bond.groups + 1] - strips.firsts[bond.groups])
        groups = bond.groups[runs]
        own, lengths = strips.firsts[groups] + numbers, strips.lengths[groups]
        extents, strides = (
            with_new(strips.extents[:, own], bond.lengths[runs]),
            with_new(strips.strides[:, own], lengths),
        )
        sources = offsets[groups] + bond.first_vectors[runs] * lengths + strips.starts[own]
        target_strides = table.strides[:, blocks[own]]
        targets = table.offsets[blocks[own]] + bond.starts[runs] * target_strides[side.new_axis]
        size = int(table.offsets[-1])

        def fill(data: Array) -> None:
            if size != counts @ strips.lengths:  # groups that share a sector are zero in each other's places
                data.fill(0)
            if size:
                copy_blocks(self.place, vectors, data, extents.T, sources, strides.T, targets, target_strides.T)

        return BlockTensor._of(BlockLayout._of(sectors, table), self._result((size,), self.dtype, fill))
