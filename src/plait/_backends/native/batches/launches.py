"""The launches of the kernels for batches. Each serves every pattern, whose sizes come with each run."""

from __future__ import annotations

import struct
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from plait._kernels import kernel
from plait._matrix.pattern import Pattern
from plait._problems import batches
from plait._runtime.arrays import Array, DType
from plait._runtime.cuda.launch import BLOCK, WARP, KernelName, blocks_for, lanes_for, pack
from plait._runtime.numbers.sparse_types import sum_dtype

if TYPE_CHECKING:
    from plait._runtime.cuda.gpu import Gpu

UNSCALED = 1.0, 0.0, 0, 0, 0.0, 0.0, 0, 0  # the fields of alpha and beta
_STACK_FIELDS = 5
_VARIANTS = {"sum, conjugated": 1, "mean": 2, "mean, conjugated": 3, "min": 4}  # as in product.cu


class Walk(NamedTuple):
    """This is what the kernels must know of a pattern. It keeps no memory alive."""

    index_dtype: DType
    fields: tuple[int, int, int, int, int]  # the addresses of indptr, indices and the order; the rows and the entries
    longest_row: int

    @classmethod
    def of(cls, pattern: Pattern, order: Array | None) -> Walk:
        addresses = pattern.indptr.data.ptr, pattern.indices.data.ptr, 0 if order is None else order.data.ptr
        return cls(pattern.indices.dtype, (*addresses, pattern.shape[0], pattern.nnz), pattern.longest_row)


class Kind(NamedTuple):
    """This is all that selects a launch."""

    problem_type: type[batches.BatchProblem]
    variant: str
    index_dtype: DType
    dtypes: tuple[DType, ...]
    members: int
    inner: int  # of those, along the inner one of two leading axes
    width: int
    run: int


class BatchLaunch(ABC):
    description: str

    def __init__(self, gpu: Gpu, kind: Kind, name: KernelName, fixed: list[Any], sizes: int, threads: int) -> None:
        """The arguments are the `fixed` ones, a struct of so many `sizes`, the inputs' stacks and the `Output`."""
        stacks = [[0] * _STACK_FIELDS for _ in kind.dtypes]
        stacks[-1] += [0] * len(UNSCALED)
        arguments = pack(gpu, [[kind.members, kind.inner], *fixed, [0] * sizes, *stacks])
        self._buffer, self._start, self._lock = arguments.buffer, 8 * (2 + len(fixed)), threading.Lock()
        self._write = struct.Struct(f"<{sizes + _STACK_FIELDS * len(stacks)}q2d2q2d2q").pack_into
        self._launch = gpu.launcher_of_any_size(name, arguments, threads)

    def scratch_bytes(self, walk: Walk) -> int:
        return 0

    @abstractmethod
    def sizes(self, walk: Walk) -> tuple[int, ...]:
        """Gives the fields that depend on the pattern."""

    @abstractmethod
    def __call__(self, sizes: tuple[int, ...], scratch: int, stream: int, operands: Sequence[Any]) -> None:
        """`operands` has the fields of each stack, of alpha and of beta. The result has elements."""


class _ByRows(BatchLaunch):
    """See row_teams.cuh."""

    description = "a team of threads for each short row, and a warp for each piece of a long one"
    _THREADS, _SIZES, _BLOCKS_A_STRIPE, _IS_SECOND_LAUNCH = 128, 13, 14, 15  # the last two among all fields

    def __init__(self, gpu: Gpu, kind: Kind, name: KernelName, sums: int = 1, entries_a_group: int = 14) -> None:
        """A piece leaves so many `sums` for each column."""
        runs = kind.width // kind.run
        super().__init__(gpu, kind, name, [runs, _VARIANTS.get(kind.variant, 0)], self._SIZES, self._THREADS)
        self._columns, self._lanes = kind.members * runs, lanes_for(kind.members * runs)
        self._stripes, self._entries_a_group = blocks_for(self._columns, self._lanes), entries_a_group
        self._threads_a_stripe = gpu.resident_threads // self._stripes
        self._piece_bits = max(7, kind.width.bit_length() - 2)  # their sums must not outweigh the values
        self._piece_bytes = sums * kind.members * kind.width * sum_dtype(kind.dtypes[-1]).itemsize

    def _pieces(self, walk: Walk) -> int:
        """A row of two pieces does not repay a second launch."""
        return blocks_for(walk.fields[4], 1 << self._piece_bits) if walk.longest_row > 2 << self._piece_bits else 0

    def scratch_bytes(self, walk: Walk) -> int:
        return self._pieces(walk) * self._piece_bytes

    def sizes(self, walk: Walk) -> tuple[int, ...]:
        (*_, rows, entries), pieces, lanes = walk.fields, self._pieces(walk), self._lanes
        team = lanes
        if lanes < WARP:  # beyond a few groups, summing across them costs more than their loads gain
            work = lanes * entries / rows
            team = lanes_for(
                max(min(work / self._entries_a_group, 8), min(self._threads_a_stripe / rows, work / 4)), lanes
            )
        piece_blocks, bits = blocks_for(pieces, self._THREADS // WARP), self._piece_bits + (not pieces)
        blocks = piece_blocks + blocks_for(rows * team, self._THREADS)
        return *walk.fields, self._columns, bits, lanes.bit_length() - 1, team.bit_length() - 1, piece_blocks, blocks, 0

    def __call__(self, sizes: tuple[int, ...], scratch: int, stream: int, operands: Sequence[Any]) -> None:
        with self._lock:
            self._write(self._buffer, self._start, *sizes, scratch, *operands)
            self._launch(sizes[-2] * self._stripes, stream)
            if scratch:
                self._buffer[self._BLOCKS_A_STRIPE], self._buffer[self._IS_SECOND_LAUNCH] = sizes[-3], 1
                self._launch(sizes[-3] * self._stripes, stream)


class _ByEntries(BatchLaunch):
    """See batches/sampled.cu."""

    description = "equal shares of the entries"
    _MEMBERS_A_STRIPE = 32  # more are left to other blocks, so that a small pattern fills the GPU

    def __init__(self, gpu: Gpu, kind: Kind, name: KernelName, lanes: int) -> None:
        super().__init__(gpu, kind, name, [kind.width], 9, BLOCK)
        # Members that lie side by side in memory are best served by neighbouring threads.
        together = min(lanes_for(kind.members), BLOCK // lanes)
        self._division = self._MEMBERS_A_STRIPE, together.bit_length() - 1, lanes.bit_length() - 1
        self._stripes = blocks_for(kind.members, self._MEMBERS_A_STRIPE)

    def sizes(self, walk: Walk) -> tuple[int, ...]:
        return *walk.fields, blocks_for(walk.fields[4]), *self._division

    def __call__(self, sizes: tuple[int, ...], scratch: int, stream: int, operands: Sequence[Any]) -> None:
        with self._lock:
            self._write(self._buffer, self._start, *sizes, *operands)
            self._launch(sizes[5] * self._stripes, stream)


def _launch_for(gpu: Gpu, *fields: Any) -> BatchLaunch:
    kind = Kind(*fields)
    problem_type, variant, index, dtypes, _, _, width, run = kind
    match problem_type:
        case batches.BatchProductProblem if variant == "scatter":
            return _ByRows(gpu, kind, kernel("scatter_product", index, *dtypes), sums=0)
        case batches.BatchProductProblem:
            return _ByRows(gpu, kind, kernel("batch_product", index, *dtypes, run, int(variant in ("max", "min"))))
        case batches.ChosenProductProblem:
            return _ByRows(gpu, kind, kernel("chosen_product", index, *dtypes, run, int(variant == "transposed")))
        case batches.SoftmaxProblem:
            return _ByRows(gpu, kind, kernel("softmax", index, dtypes[0]), sums=2, entries_a_group=6)
        case batches.SoftmaxGradientProblem:
            return _ByRows(gpu, kind, kernel("softmax_gradient", index, *dtypes), entries_a_group=6)
        case batches.SampledAddProblem:
            return _ByEntries(gpu, kind, kernel("sampled_add", index, *dtypes), 1)
    name = "batch_sampled_product" if problem_type is batches.BatchSampledProblem else "chosen_sampled_product"
    return _ByEntries(gpu, kind, kernel(name, index, *dtypes, run), lanes_for(width / run, fewest=4))


# It takes the GPU and the fields of a `Kind`, which would take as long to make as the rest of the call.
launch_for: Callable[..., BatchLaunch] = lru_cache(256)(_launch_for)
