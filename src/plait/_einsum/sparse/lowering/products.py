"""Lowers a sparse matrix times a dense value of any number of axes, with as few copies as the strides allow."""

from __future__ import annotations

from plait._core.cost_model import CALL_SECONDS
from plait._einsum.sparse.lowering.step_list import StepList, Value
from plait._einsum.sparse.lowering.steps import Multiply
from plait._matrix.matrix import SparseMatrix
from plait._problems.network import Term
from plait._runtime.numbers.halves import common_dtype
from plait._runtime.numbers.sparse_types import sum_dtype

_BYTES_A_CALL_ON_HOST = 1 << 17  # that a copy moves in the time of a call's Python
_SECTOR = 32


def takes(goal: Value, *values: Value | SparseMatrix) -> bool:
    """Says whether one step can write the values' product to `goal`, with no rounding before its sums."""
    return common_dtype([goal.dtype, *(value.dtype for value in values)]) == goal.dtype


def multiply(lowered: StepList, matrix: SparseMatrix, rows: Term, column: int, x: Value, goal: Value | None) -> Value:
    """Sums `matrix` times `x` over `column`, perhaps into `goal`. Its rows number an array over the labels `rows`."""
    order = lowered.in_memory_order(x)
    before, after = order[: order.index(column)], order[order.index(column) + 1 :]
    goal = goal if goal and takes(goal, matrix, x) else None
    loops = _loop_pays(lowered, matrix, x, before, after)
    if loops:
        x_groups, y_groups = [before, (column,), after], [before, rows, after]
    else:
        others = before + after
        if goal and not lowered.can_merge(x, [others]):  # it is copied anyway
            others = tuple(label for label in lowered.in_memory_order(goal) if label in others)
        x_groups, y_groups = [(column,), *[others] * bool(others)], [rows, *[others] * bool(others)]
    source, labels = lowered.view(x, x_groups), tuple(label for group in y_groups for label in group)
    if goal and lowered.can_merge(goal, y_groups) and takes(goal, Value((), lowered.arrays[source].dtype)):
        y = goal
        lowered.writes_in_parts |= loops
    else:
        y = lowered.new(labels, lowered.dtype_for(x, Value((), matrix.dtype)))
    width = lowered.size(after if loops else before + after)
    if width > 1 and not lowered.settings.place.gpu:  # SciPy makes its own result, and may convert x
        lowered.memory.allow_for(before + after, width * sum(matrix.shape) * sum_dtype(y.dtype).itemsize)
    flops = 2.0 * matrix.nnz * lowered.size(before + after)
    step = Multiply(matrix, source, lowered.view(y, y_groups), loops)
    lowered.add(step, [(*rows, column), x.labels], y.labels, flops, is_last=y is goal)
    return y


def _loop_pays(lowered: StepList, matrix: SparseMatrix, x: Value, before: Term, after: Term) -> bool:
    """Says whether a product for each element of `before` pays: it rereads the matrix, but spares two transposes."""
    count, row_bytes = lowered.size(before), lowered.size(after) * x.dtype.itemsize
    if count < 2 or row_bytes < _SECTOR or not lowered.can_merge(x, [before, after]):
        return False
    gpu = lowered.settings.place.gpu
    call_bytes = CALL_SECONDS * gpu.bytes_a_second if gpu else _BYTES_A_CALL_ON_HOST
    looping = count * max(matrix.nnz * (4 + matrix.dtype.itemsize), call_bytes)
    return looping < 2 * count * row_bytes * sum(matrix.shape) + 3 * call_bytes
