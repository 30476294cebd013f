"""What a fast call works out from its arrays' types and layouts alone, which new graphs have in common."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, Any, NamedTuple

from plait._backends.native.batches.launches import UNSCALED, BatchLaunch, launch_for
from plait._backends.native.batches.stacks import run_bits
from plait._execution.batches.task import COLUMNS, VECTOR, Axes
from plait._problems.batches import BatchProblem
from plait._runtime.arrays import ALIGNMENT, Dense, DType
from plait._runtime.numbers.scalars import is_value_type
from plait._runtime.numbers.sparse_types import product_dtype, sampled_dtype

if TYPE_CHECKING:
    from plait._runtime.cuda.gpu import Gpu


class Extent(IntEnum):
    """This is what the rows of an array stand for, in the pattern as it is stored."""

    ROWS, COLUMNS, ENTRIES, ANY = range(4)  # the last is for one row that stands for all


@dataclass(frozen=True, eq=False)
class FastTask:
    problem_type: type[BatchProblem]
    variant: str
    inputs: tuple[tuple[Axes, Extent], ...]
    result: tuple[Axes, Extent]
    transposed: bool = False  # whether the kernel walks the transposed pattern
    is_sampled: bool = False  # whether the matrix's type counts, though its values do not


class Form(NamedTuple):
    launch: BatchLaunch
    fields: list[Any]  # of its operands, but for the addresses and the result's strides
    dtype: DType
    members: int  # 0 without a leading axis
    width: int  # of the result
    has_rows_outermost: bool


def form_of(gpu: Gpu, task: FastTask, index: DType, of_matrix: DType, arrays: Sequence[Dense]) -> Form | None:
    """Takes real arrays with at most one leading axis and contiguous rows, and gives None for any others."""
    members, widths, stacks, bits = set[int](), set[int](), [], 0
    for dense, (axes, extent) in zip(arrays, task.inputs, strict=True):
        shape, strides, size = dense.shape, dense.strides, dense.dtype.itemsize
        if axes is VECTOR:
            shape, strides = (*shape, 1), (*strides, size)
        is_real = is_value_type(dense.dtype) and dense.dtype.kind != "c"
        if dense.device != gpu.index or not dense.address or not is_real or len(shape) > 3 or 0 in shape:
            return None
        (count, rows, width), (step, down, across) = (0, *shape)[-3:], (0, *strides)[-3:]
        if axes is COLUMNS:
            width, down, across = rows, across, down
        if across != size and width > 1:
            return None
        stacks.append(stack := [dense.address, 0, step, 0 if extent is Extent.ANY else down, across])
        members.add(count)
        if axes is not VECTOR:
            widths.add(width)
            bits |= run_bits(stack, size)
    members.discard(0)
    if len(members) > 1 or len(widths) > 1:
        return None

    count, width, dtypes = max(members, default=0), max(widths, default=1), [each.dtype for each in arrays]
    dtype = sampled_dtype(of_matrix, *dtypes) if task.is_sampled else product_dtype(dtypes[-1], dtypes[-2:][0])
    bits |= width | ALIGNMENT // dtype.itemsize | (task.variant == "scatter")
    kind = task.problem_type, task.variant, index, (*dtypes, dtype), count or 1, count or 1, width, bits & -bits
    fields = [*(field for stack in stacks for field in stack), 0, 0, 0, 0, dtype.itemsize, *UNSCALED]
    # Vectors lie as the first input does, and other results as the last.
    gives_vectors = task.result[0] is VECTOR
    *_, step, down, _ = stacks[0 if gives_vectors else -1]
    return Form(launch_for(gpu, *kind), fields, dtype, count, 1 if gives_vectors else width, 0 < step < down)
