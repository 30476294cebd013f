"""Repeats a prepared contraction on a GPU as one `Program`, since Python's steps set the time of a small one."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from plait._core.cache import BoundedCache
from plait._core.program import Program
from plait._einsum.dense.gpu.workspace import HeldWorkspace
from plait._einsum.parse.signature import scalars_for, signature_of
from plait._einsum.sparse.lowering.buffers import Buffers
from plait._einsum.sparse.lowering.step_list import StepList
from plait._einsum.sparse.request import SparseRequest
from plait._runtime.arrays import Array, Dense, StreamFramework, describe, framework_of, known_framework
from plait._runtime.arrays.overlap import reach
from plait._runtime.numbers.scalars import Factor, are_plain

if TYPE_CHECKING:
    from plait._runtime.cuda.gpu import Gpu

_MOST_SIGNATURES = 16


class _Known(NamedTuple):
    program: Program
    # A dense result overlaps a buffer, or with None a matrix, if its address lies between these offsets from that.
    overlaps: list[tuple[int | None, int, int]]


class FastCalls:
    """This keeps a program for each signature that has run on the user's own memory. There must be one slice."""

    def __init__(
        self, gpu: Gpu, request: SparseRequest, steps: StepList, workspace: HeldWorkspace, kind: Dense
    ) -> None:
        """`kind` has the framework of the operands, and the shape and dtype of the result."""
        assert isinstance(kind.framework, StreamFramework)
        self._gpu, self._request, self._steps, self._workspace = gpu, request, steps, workspace
        self._is_sparse, self._may_be_captured = request.is_sparse, steps.settings.planned
        self._framework, self._current_stream = kind.framework, kind.framework.stream_reader(gpu)
        self._new_result = kind.framework.array_maker(gpu, kind.shape, kind.dtype)
        self._lone_step = steps.lone_step if request.is_sparse else None
        self._known = BoundedCache[_Known](_MOST_SIGNATURES)

    def run(self, operands: Sequence[Any], out: Any, alpha: Any, beta: Any, stream: int | None) -> Any:
        """Gives the result, or None if the call must take the general way. A sparse `out` is already checked."""
        gpu = self._gpu
        if type(alpha) is not float or type(beta) is not float:
            alpha, beta = scalars_for(self._request, alpha, beta, out is not None)
        if gpu.pending_frees or not gpu.is_current() or not are_plain(alpha, beta):
            return None
        own_stream = self._current_stream() if stream is None else stream
        if self._lone_step and out is not None and not operands:
            self._lone_step.run([out], alpha, beta, own_stream)
            return out
        capturing, is_new = gpu.is_capturing(own_stream), out is None
        if capturing and not self._may_be_captured:
            return None
        if is_new:
            if self._is_sparse or capturing or stream is not None or beta:
                return None
            try:
                out = self._new_result()[0]
            except (MemoryError, RuntimeError):
                return None  # the general way says why
        arrays = operands if self._is_sparse else (*operands, out)
        if not all(map(known_framework, map(type, arrays))):
            return None
        key, addresses = _key(arrays, alpha, beta)
        if not (known := self._known.get(key)):
            return None
        for buffer, low, high in () if is_new else known.overlaps:
            if low < addresses[-1] - (0 if buffer is None else addresses[buffer]) < high:
                return None

        def queue(workspace: int) -> None:
            known.program.run(addresses, (), alpha, beta, own_stream)
            if self._is_sparse:
                self._steps.steps[-1].run([out], alpha, beta, own_stream)
            else:
                self._framework.note_write(out)

        self._workspace.run(0, own_stream, capturing, queue)
        return out

    def learn(
        self, operands: Sequence[Any], out: Any, alpha: Any, beta: Any, given: Sequence[Array], slots: Sequence[int]
    ) -> None:
        """Makes the program of a call that needed no copy. `given` is as for `StepList.run`, and has the operands at
        `slots`.
        """
        arrays, slots = (operands, slots) if self._is_sparse else ((*operands, out), (*slots, 0))
        if type(alpha) is not float or type(beta) is not float:
            alpha, beta = scalars_for(self._request, alpha, beta, has_out=True)
        if not are_plain(alpha, beta) or any(type(framework_of(each)) is not type(self._framework) for each in arrays):
            return  # another framework has other streams
        key, _ = _key(arrays, alpha, beta)
        if self._known.get(key) or (overlaps := self._overlaps([given[slot] for slot in slots])) is None:
            return
        buffers = Buffers(self._gpu, self._steps.with_given([None, *given[1:]] if self._is_sparse else given), slots)
        steps = self._steps.steps[:-1] if self._is_sparse else self._steps.steps
        launches = [launch for step in steps for launch in step.launches(buffers, bool(beta))]
        self._known.put(key, _Known(Program(self._gpu, launches), overlaps))

    def _overlaps(self, buffers: Sequence[Array]) -> list[tuple[int | None, int, int]] | None:
        """Gives `_Known.overlaps`, or None if these very buffers may overlap, so that their steps make copies."""
        if self._is_sparse:
            return []
        *operands, result = (describe(each, "an operand") for each in buffers)
        storages = [
            each._view.storage for each in self._request.matrices if each is not None and each._view.storage.gpu
        ]
        values = [describe(storage.values, "values") for storage in storages if storage.external_values]
        (start, end), found = reach(result), []
        for buffer, dense in [*enumerate(operands), *((None, each) for each in values)]:
            low, high = reach(dense)
            if low - end < result.address - dense.address < high - start:
                return None
            origin = dense.address if buffer is None else 0
            found.append((buffer, origin + low - end, origin + high - start))
        return found


def _key(arrays: Sequence[Any], alpha: Factor, beta: Factor) -> tuple[Hashable, list[int]]:
    _, kinds, addresses = signature_of(arrays, None)
    return (type(alpha) is complex, type(beta) is complex, not beta, *kinds), addresses
