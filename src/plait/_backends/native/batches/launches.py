"""The launches of the kernels for batches. Each serves every pattern, whose sizes come with each run."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from plait._kernels import kernel
from plait._matrix.pattern import Pattern
from plait._problems import batches
from plait._runtime.arrays import Array, DType
from plait._runtime.cuda.launch import BLOCK, WARP, KernelName, ReusedLaunch, blocks_for, lanes_for
from plait._runtime.numbers.sparse_types import sum_dtype

if TYPE_CHECKING:
    from plait._runtime.cuda.gpu import Gpu

UNSCALED = 1.0, 0.0, 0, 0, 0.0, 0.0, 0, 0  # the fields of alpha and beta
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

    def __init__(self, gpu: Gpu, kind: Kind, name: KernelName, leading: str, threads: int) -> None:
        """The arguments are the `Batch`, those that `leading` lays out, the inputs' stacks and the `Output`."""
        layout = f"2q {leading} {'5q ' * (len(kind.dtypes) - 1)} 5q2d2q2d2q"
        self._batch, self._launch = (kind.members, kind.inner), ReusedLaunch(gpu, name, layout, threads)

    def scratch_bytes(self, walk: Walk) -> int:
        return 0

    @abstractmethod
    def sizes(self, walk: Walk) -> tuple[int, ...]:
        """Gives the fields that come before the operands."""

    @abstractmethod
    def __call__(self, sizes: tuple[int, ...], scratch: int, stream: int, operands: Sequence[Any]) -> None:
        """`operands` has the fields of each stack, of alpha and of beta. The result has elements."""


class _ByRows(BatchLaunch):
    """See row_teams.cuh."""

    description = "a team of threads for each short row, and a warp for each piece of a long one"
    _THREADS = 128

    def __init__(self, gpu: Gpu, kind: Kind, name: KernelName, sums: int = 1, entries_a_group: int = 14) -> None:
        """A piece leaves so many `sums` for each column."""
        runs = kind.width // kind.run
        super().__init__(gpu, kind, name, "q q 13q", self._THREADS)
        self._fixed = *self._batch, runs, _VARIANTS.get(kind.variant, 0)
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
        division = self._columns, bits, lanes.bit_length() - 1, team.bit_length() - 1, piece_blocks, blocks
        return *self._fixed, *walk.fields, *division

    def __call__(self, sizes: tuple[int, ...], scratch: int, stream: int, operands: Sequence[Any]) -> None:
        self._launch(sizes[-1] * self._stripes, stream, *sizes, 0, scratch, *operands)
        if scratch:  # only the pieces' blocks run again
            self._launch(sizes[-2] * self._stripes, stream, *sizes[:-1], sizes[-2], 1, scratch, *operands)


class _ByEntries(BatchLaunch):
    """See batches/sampled.cu."""

    description = "equal shares of the entries"
    _MEMBERS_A_STRIPE = 32  # more are left to other blocks, so that a small pattern fills the GPU

    def __init__(self, gpu: Gpu, kind: Kind, name: KernelName, lanes: int) -> None:
        super().__init__(gpu, kind, name, "q 9q", BLOCK)
        self._width = kind.width
        # Members that lie side by side in memory are best served by neighbouring threads.
        together = min(lanes_for(kind.members), BLOCK // lanes)
        self._division = self._MEMBERS_A_STRIPE, together.bit_length() - 1, lanes.bit_length() - 1
        self._stripes = blocks_for(kind.members, self._MEMBERS_A_STRIPE)

    def sizes(self, walk: Walk) -> tuple[int, ...]:
        return *self._batch, self._width, *walk.fields, blocks_for(walk.fields[4]), *self._division

    def __call__(self, sizes: tuple[int, ...], scratch: int, stream: int, operands: Sequence[Any]) -> None:
        self._launch(sizes[-4] * self._stripes, stream, *sizes, *operands)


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
