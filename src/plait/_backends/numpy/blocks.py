"""A step on blocks, by NumPy. Large products run on views, and small ones of one shape are gathered into a batch."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from plait._blocks.sectors import Integers, codes_of
from plait._core.kernel import HostKernel
from plait._problems.block_step import BlockStep, Mode
from plait._runtime.arrays import Array
from plait._runtime.numbers.scalars import Scalar, scale_in_place
from plait._runtime.numbers.sparse_types import sum_dtype

_MOST_SMALL_ELEMENTS = 2000  # of a product's three blocks: gathering so many takes as long as Python's loop
_MOST_THIN, _SHORTEST_RUN = 8, 8
_FEWEST_FOR_BATCH, _BATCH_ELEMENTS = 4, 1 << 17


class _Box(NamedTuple):
    """A box is the shape and the strides, in bytes, that a tensor's blocks have in some products."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def at(self, array: Array, offset: int) -> Array:
        return np.ndarray(self.shape, array.dtype, array, offset * array.itemsize, self.strides)

    def everywhere(self, array: Array, last: int) -> Array:
        """Gives the box at every offset up to `last`, so that indexing gathers whole blocks."""
        return np.ndarray((last + 1, *self.shape), array.dtype, array, 0, (array.itemsize, *self.strides))


class _Shapes(NamedTuple):
    boxes: list[_Box]  # of the inputs and the output
    matrices: list[tuple[int, ...]]  # the shape of each input's stack, as it lies


class _Batch(NamedTuple):
    shapes: _Shapes
    offsets: list[Integers]  # of each input's blocks, and of the output's distinct ones
    starts: Integers | None  # of each output block's products, if any has several
    is_first: Any  # for each output block, whether nothing has been added to it yet


class BlockProducts(HostKernel):
    def __init__(self, step: BlockStep) -> None:
        spaces, count = step.spaces, len(step.inputs)
        self._adds, self._sum_dtype = step.adds, sum_dtype(step.output.dtype)
        # The output's fastest mode goes to the columns, so that a product lies as the output does.
        is_swapped = count == 2 and bool(spaces.kept) and spaces.kept[0].strides[1] is None
        self._order = [1, 0] if is_swapped else range(count)
        self._conjugates = [step.inputs[at].is_conjugate for at in self._order]
        rows, columns = (spaces.columns, spaces.rows) if is_swapped else (spaces.rows, spaces.columns)
        self._is_matrix = count == 2 and len(rows) <= 1 and len(columns) <= 1 and not spaces.batches
        self._is_stack = count == 2 and len(rows) == 1 and len(columns) == 2 and not spaces.batches

        # An input keeps its fastest modes last, so that a copy of it moves long runs.
        self._turned = [step.lies_along_terms(at) == bool(place) for place, at in enumerate(self._order)]
        groups, sides = [spaces.batches, rows, spaces.terms, columns], [(1, 2), (2, 3)]
        self._groups = [(0, *(own[::-1] if turned else own)) for own, turned in zip(sides, self._turned, strict=False)]
        self._groups.append((0, 1, 3))

        # A row for each extent and each stride, and a column for each product.
        owners, self._counts = step.owners, [*map(len, groups)]
        blocks = [*step.factors, owners]
        fields = [
            mode.extents[blocks[0] if group is spaces.terms else owners] for group in groups for mode in reversed(group)
        ]
        for at, own in zip((*self._order, count), self._groups, strict=True):
            modes = [mode for group in own for mode in reversed(groups[group])]
            fields += _strides_of(modes, at, blocks[at], step.tensors[at].dtype.itemsize)
        table = np.array(fields, np.int64).reshape(len(fields), len(owners))
        offsets = [step.tensors[at].offsets[blocks[at]] for at in (*self._order, count)]

        high, wide, batches, terms = step.volumes
        sizes = ((high + wide)[owners] * terms + (high * wide)[owners]) * batches[owners]
        kinds, firsts, members = _kinds_of(table)
        shapes = [self._shapes_of(column) for column in table[:, firsts].T.tolist()]
        has_work = step.outputs[owners] > 0
        is_small = (sizes <= _MOST_SMALL_ELEMENTS) & (members[kinds] >= _FEWEST_FOR_BATCH) & (terms > 0)

        large, is_written = np.flatnonzero(has_work & ~is_small), np.zeros(len(step.outputs), bool)
        # Products that share a large factor follow each other, so that it is copied, or fetched from memory, once.
        *of_inputs, of_output = (each.size for each in step.tensors)
        if max(len(rows), len(spaces.terms), len(columns)) > 1 or max(of_inputs) > of_output:
            large = large[np.argsort(step.factors[int(np.argmax(of_inputs))][large], kind="stable")]
        is_first = np.zeros(len(large), bool)
        is_first[np.unique(owners[large], return_index=True)[1]] = True
        own_offsets = np.array([each[large] for each in offsets]).T.tolist()
        self._large = [
            *zip(map(shapes.__getitem__, kinds[large].tolist()), own_offsets, is_first.tolist(), strict=True)
        ]
        is_written[owners[large]] = True
        self._batches = []
        for batch in _batches(np.flatnonzero(has_work & is_small), kinds, sizes):
            starts = np.flatnonzero(np.diff(owners[batch], prepend=-1))
            outputs = owners[batch[starts]]
            places = [*(each[batch] for each in offsets[:-1]), offsets[-1][batch[starts]]]
            several = starts if len(starts) < len(batch) else None
            self._batches.append(_Batch(shapes[kinds[batch[0]]], places, several, ~is_written[outputs]))
            is_written[outputs] = True
        self.description = f"{len(self._large)} products one by one, and {len(self._batches)} batches"

    def _shapes_of(self, column: list[int]) -> _Shapes:
        """`column` has the extents of the batches, rows, terms and columns, and then each tensor's strides."""
        numbers, groups = iter(column), []
        for count in self._counts:
            groups.append([next(numbers) for _ in range(count)])
        shapes = [(*groups[a], *groups[b], *groups[c]) for a, b, c in self._groups]
        boxes = [_Box(shape, tuple(next(numbers) for _ in shape)) for shape in shapes]
        return _Shapes(boxes, [tuple(math.prod(groups[each]) for each in own) for own in self._groups[:-1]])

    @property
    def workspace_bytes(self) -> int:
        return 200 * len(self._large) + sum(each.nbytes for batch in self._batches for each in batch.offsets)

    def run(self, inputs: Sequence[Array], out: Array | None, alpha: Scalar, beta: Scalar) -> Array:
        assert out is not None
        inputs, beta = [inputs[at] for at in self._order], 1 if self._adds else beta
        is_plain = alpha == 1 and not beta
        held: list[Any] = [None] * len(inputs)
        factors: list[Array] = [*held]
        for (boxes, matrices), offsets, is_first in self._large:
            target = boxes[-1].at(out, offsets[-1])
            if 0 in matrices[0]:
                self._write(target, 0, 1, beta if is_first else 1)
                continue
            for at, array in enumerate(inputs):
                if (key := (offsets[at], boxes[at])) != held[at]:
                    held[at], factors[at] = key, self._matrices(at, boxes[at].at(array, offsets[at]), matrices[at])
            own = factors
            if self._is_stack and max(factors[0].shape) <= _MOST_THIN and target.shape[2] >= _SHORTEST_RUN:
                # A thin product takes no longer than moving its result, so it is cut into ones that lie as the output.
                own = [factors[0], factors[1].reshape(-1, *target.shape[1:]).swapaxes(0, 1)]
                target = target.swapaxes(0, 1)
            if is_first and is_plain and (self._is_matrix or own is not factors):
                self._product(own, target.reshape(len(own[1]), own[0].shape[1], -1))
            else:
                self._write(target, self._product(own).reshape(target.shape), alpha, beta if is_first else 1)

        for (boxes, matrices), offsets, starts, is_first in self._batches:
            for at, (array, firsts) in enumerate(zip(inputs, offsets, strict=False)):
                gathered = boxes[at].everywhere(array, firsts.max())[firsts]
                factors[at] = self._matrices(at, gathered, (len(firsts), *matrices[at]))
            sums = self._product(factors)
            sums = sums if starts is None else np.add.reduceat(sums, starts, axis=0, dtype=self._sum_dtype)
            targets = boxes[-1].everywhere(out, offsets[-1].max())
            sums = self._scaled(sums.reshape(len(is_first), *boxes[-1].shape), alpha)
            if beta or not is_first.all():
                old = targets[offsets[-1]].astype(self._sum_dtype, copy=False)
                old[is_first] = self._scaled(old[is_first], beta) if beta else 0
                sums = sums + old
            targets[offsets[-1]] = sums
        return out

    def _matrices(self, at: int, blocks: Array, shape: tuple[int, ...]) -> Array:
        """Gives an input's blocks as a stack of matrices. They are copied only if their strides force that."""
        stack = blocks.reshape(shape).conj() if self._conjugates[at] else blocks.reshape(shape)
        return stack.mT if self._turned[at] else stack

    def _product(self, factors: Sequence[Array], out: Array | None = None) -> Array:
        """Multiplies stacks of matrices. With one input it sums the rows, and may give a view."""
        if len(factors) == 1:
            return factors[0].sum(axis=-1, dtype=self._sum_dtype) if self._counts[2] else factors[0]
        return (np.multiply if factors[0].shape[-1] == 1 else np.matmul)(factors[0], factors[1], out=out)

    def _scaled(self, array: Array, factor: Scalar) -> Array:
        return array if factor == 1 else scale_in_place(np.array(array, self._sum_dtype), factor)

    def _write(self, target: Array, sums: Array, alpha: Scalar, beta: Scalar) -> None:
        sums = self._scaled(sums, alpha)
        if not beta:
            target[...] = sums
        else:
            np.add(self._scaled(target, beta), sums, out=target, dtype=self._sum_dtype, casting="unsafe")


def _strides_of(modes: Sequence[Mode], tensor: int, blocks: Integers, itemsize: int) -> list[Integers]:
    return [strides[blocks] * itemsize for mode in modes if (strides := mode.strides[tensor]) is not None]


def _kinds_of(table: Integers) -> tuple[Integers, Integers, Integers]:
    """Numbers the distinct columns. Gives each column's number, and for each number one column and their count."""
    codes = np.zeros(table.shape[1], np.int64)
    for row in table:
        counts = [int(codes.max(initial=0)) + 1, int(row.max(initial=0)) + 1]
        if math.prod(counts) > 1 << 60:
            codes = np.unique(codes, return_inverse=True)[1]
            counts[0] = len(codes)
        codes = codes_of(np.array([codes, row]), counts)
    _, firsts, kinds, members = np.unique(codes, return_index=True, return_inverse=True, return_counts=True)
    return kinds, firsts, members


def _batches(products: Integers, kinds: Integers, sizes: Integers) -> Iterator[Integers]:
    """Groups the products by kind, in batches that stay in the cache."""
    products = products[np.argsort(kinds[products], kind="stable")]
    for alike in np.split(products, np.flatnonzero(np.diff(kinds[products])) + 1) if len(products) else ():
        length = _BATCH_ELEMENTS // int(sizes[alike[0]])
        for start in range(0, len(alike), length):
            yield alike[start : start + length]
