"""Runs the kernels for batches on users' arrays in as few steps of Python as can be, with no matrix in between.

For arrays that have no `Form` it gives None, and the general way takes the call or says what is wrong with it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from plait._backends.native.batches.launches import Walk
from plait._core.cache import BoundedCache
from plait._errors import PlaitError
from plait._execution.batches.forms import FastTask, Form, form_of
from plait._execution.batches.task import COLUMNS, ROWS, VECTOR
from plait._matrix.derived.selection import select
from plait._matrix.siblings import Family
from plait._matrix.storage import Storage
from plait._runtime.arrays import Dense, DType, StreamFramework, describe, framework_of, known_framework
from plait._runtime.places import Place

if TYPE_CHECKING:
    from plait._runtime.cuda.gpu import Gpu

_Bound: TypeAlias = Callable[[Sequence[int]], tuple[Any, int, DType]]  # from the inputs' addresses to the result
_MOST_BOUND = 64  # for a pattern
_forms = BoundedCache[Form](256)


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
            bound = self._bound[known] = self._bind(task, arrays, key[3:])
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
        pattern, order, kept = self.pattern, None, self.pattern.kept
        if not (walk := kept.get(key := ("walk", transposed))):
            if transposed:
                selection = select(Place(self.gpu), pattern, "transpose", keep=True)
                pattern, order = selection.pattern, selection.order
            walk = kept[key] = Walk.of(pattern, order)
        return walk

    def _bind(self, task: FastTask, arrays: Sequence[Any], signatures: Sequence[Any]) -> _Bound | None:
        gpu, pattern = self.gpu, self.pattern
        extents, index = (*pattern.shape, pattern.nnz, 1), pattern.indices.dtype
        key: list[Any] = [task, gpu, index, self._dtype]
        for (framework, shape, *rest), (axes, extent) in zip(signatures, task.inputs, strict=True):
            if (axis := len(shape) - 1 - (axes is ROWS)) < (axes is COLUMNS) or shape[axis] != extents[extent]:
                return None
            key += framework, *shape[:axis], None, *shape[axis + 1 :], *rest
        if not (form := _forms.get(known := tuple(key))):
            if not (form := form_of(gpu, task, index, self._dtype, [describe(each, "an array") for each in arrays])):
                return None
            _forms.put(known, form)

        (launch, fields, dtype, members, width, has_rows_outermost), (axes, extent) = form, task.result
        rows, size, walk = extents[extent], dtype.itemsize, self._walk(task.transposed)
        step, down = (width, members * width) if has_rows_outermost else (rows * width, width)
        first, end = int(not members), 2 if axes is VECTOR else 3
        shape, strides = (members, rows, width)[first:end], (step, down, 1)[first:end]
        new = self.framework.strided_maker(gpu, shape, strides, dtype, task.variant == "scatter")
        scratch_bytes = launch.scratch_bytes(walk)
        new_scratch = scratch_bytes and self.framework.array_maker(gpu, (-(-scratch_bytes // size),), dtype)
        fields, of_result, sizes = fields.copy(), 5 * len(arrays), launch.sizes(walk)
        fields[of_result + 2 : of_result + 4], of_inputs = (step * size, down * size), slice(0, of_result, 5)

        def bound(addresses: Sequence[int]) -> tuple[Any, int, DType]:
            made, scratch, operands = new(), new_scratch() if new_scratch else (None, 0), fields.copy()
            operands[of_inputs], operands[of_result] = addresses, made[1]
            launch(sizes, scratch[1], 0, operands)
            return *made, dtype

        return bound
