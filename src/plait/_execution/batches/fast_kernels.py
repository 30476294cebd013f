"""Runs the kernels for batches on users' arrays in as few steps of Python as can be, with no matrix in between.

It takes real arrays with at most one leading axis and contiguous rows, on the default stream. For anything else it
gives None, and the general way takes the call or says what is wrong with it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, Any, TypeAlias

from plait._backends.native.batches.launches import UNSCALED, Walk, launch_for
from plait._backends.native.batches.stacks import run_bits
from plait._errors import PlaitError
from plait._execution.batches.task import COLUMNS, VECTOR, Axes
from plait._matrix.derived.selection import select
from plait._matrix.siblings import Family
from plait._matrix.storage import Storage
from plait._problems.batches import BatchProblem
from plait._runtime.arrays import ALIGNMENT, Dense, DType, StreamFramework, describe, framework_of, known_framework
from plait._runtime.numbers.scalars import is_value_type
from plait._runtime.numbers.sparse_types import product_dtype, sampled_dtype
from plait._runtime.places import Place

if TYPE_CHECKING:
    from plait._runtime.cuda.gpu import Gpu

_Bound: TypeAlias = Callable[[Sequence[int]], tuple[Any, int, DType]]  # from the inputs' addresses to the result
_MOST_BOUND = 64  # for a pattern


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


class FastKernels:
    """It serves one call on a matrix, and then its gradients."""

    __slots__ = ("_bound", "_dtype", "_lock", "_made", "_usage", "family", "framework", "gpu", "pattern")

    _made: list[Any]  # the address and the dtype of the latest result

    def __init__(self, framework: StreamFramework, gpu: Gpu, storage: Storage) -> None:
        """The results are of that framework."""
        self.framework, self.gpu, self._dtype = framework, gpu, storage.dtype
        self.pattern, self.family = storage.pattern, storage.family
        self._lock, self._usage = storage.lock, storage.usage_on(0)
        self._bound: dict[Any, _Bound | None] = storage.pattern.kept.setdefault("fast kernels", {})
        if storage.family:
            storage.family.usage.enter(0)

    def share_pattern(self, holder: Storage) -> None:
        """Readies the pattern for a result, and for a backward pass that outlives its holder."""
        if not self.family:
            holder.usage.share()
            self.family = holder.family = Family.of(self.gpu, self.pattern)
            self.family.usage.enter(0)

    def run(self, task: FastTask, *arrays: Any) -> Any:
        """Gives a new array, or None. The GPU and its default stream must be current."""
        key: list[Any] = [task, self.framework, self._dtype]
        addresses = []
        try:
            for array in arrays:
                if not (framework := known_framework(type(array)) or framework_of(array)):
                    return None
                signature, address = framework.signature_of(array)
                key.append(signature)
                addresses.append(address)
        except PlaitError:
            return None
        try:
            bound = self._bound[known := tuple(key)]
        except KeyError:
            if len(self._bound) >= _MOST_BOUND:
                self._bound.clear()
            bound = self._bound[known] = self._bind(task, arrays)
        if not bound:
            return None
        if self.gpu.pending_frees:
            self.gpu.release_pending()
        with self._lock:
            self._usage.enter(0)
            try:
                result, *self._made = bound(addresses)
            except (MemoryError, RuntimeError):
                return None  # the general way says why
        return result

    def described(self, result: Any) -> Dense:
        """Describes the latest result, but for its strides."""
        address, dtype = self._made
        return Dense(self.framework, result, tuple(result.shape), dtype, self.gpu.index, address)

    def _walk(self, transposed: bool) -> Walk:
        if not transposed:
            return Walk.of(self.pattern, None)
        selection = select(Place(self.gpu), self.pattern, "transpose", keep=True)
        return Walk.of(selection.pattern, selection.order)

    def _bind(self, task: FastTask, arrays: Sequence[Any]) -> _Bound | None:
        gpu, extents = self.gpu, (*self.pattern.shape, self.pattern.nnz, 1)
        members, widths, dtypes, stacks, bits = set[int](), set[int](), [], [], 0
        for array, (axes, extent) in zip(arrays, task.inputs, strict=True):
            dense = describe(array, "an operand")
            shape, strides, size = dense.shape, dense.strides, dense.dtype.itemsize
            if axes is VECTOR:
                shape, strides = (*shape, 1), (*strides, size)
            if (
                dense.device != gpu.index
                or not dense.address
                or dense.dtype.kind == "c"
                or not is_value_type(dense.dtype)
                or not 1 < len(shape) < 4
                or 0 in shape
            ):
                return None
            (count, rows, width), (step, down, across) = (0, *shape)[-3:], (0, *strides)[-3:]
            if axes is COLUMNS:
                rows, width, down, across = width, rows, across, down
            if rows != extents[extent] or (across != size and width > 1):
                return None
            stacks.append(stack := [dense.address, 0, step, down if rows > 1 else 0, across])
            dtypes.append(dense.dtype)
            members.add(count)
            if axes is not VECTOR:
                widths.add(width)
                bits |= run_bits(stack, size)
        members.discard(0)
        if len(members) > 1 or len(widths) > 1:
            return None

        count, width, (axes, extent) = max(members, default=1), max(widths, default=1), task.result
        dtype = sampled_dtype(self._dtype, *dtypes) if task.is_sampled else product_dtype(dtypes[-1], dtypes[-2:][0])
        bits |= width | ALIGNMENT // (size := dtype.itemsize) | (is_scattered := task.variant == "scatter")
        walk = self._walk(task.transposed)
        kind = task.problem_type, task.variant, walk.index_dtype, (*dtypes, dtype), count, count, width, bits & -bits
        launch = launch_for(gpu, *kind)
        # Vectors lie as the first input does, and other results as the last.
        (*_, step, down, _), rows, width = (
            stacks[-(axes is not VECTOR)],
            extents[extent],
            1 if axes is VECTOR else width,
        )
        step, down = (width, count * width) if 0 < step < down else (rows * width, width)
        first, end = int(not members), 2 if axes is VECTOR else 3
        shape, strides = (count, rows, width)[first:end], (step, down, 1)[first:end]
        new = self.framework.strided_maker(gpu, shape, strides, dtype, is_scattered)
        scratch_bytes = launch.scratch_bytes(walk)
        new_scratch = scratch_bytes and self.framework.array_maker(gpu, (-(-scratch_bytes // size),), dtype)
        fields: list[Any] = [field for stack in (*stacks, [0, 0, step * size, down * size, size]) for field in stack]
        of_inputs, of_result, sizes = slice(0, len(fields) - 5, 5), len(fields) - 5, launch.sizes(walk)
        fields += UNSCALED

        def bound(addresses: Sequence[int]) -> tuple[Any, int, DType]:
            made, scratch, operands = new(), new_scratch() if new_scratch else (None, 0), fields.copy()
            operands[of_inputs], operands[of_result] = addresses, made[1]
            launch(sizes, scratch[1], 0, operands)
            return *made, dtype

        return bound
