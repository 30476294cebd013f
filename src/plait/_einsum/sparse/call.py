"""One call of a contraction with sparse operands: brings the arrays to its steps, and the result back in kind."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from plait._backends.for_contractions import TENSOR_BACKENDS
from plait._backends.for_matrices import SPARSE_BACKENDS
from plait._core.progress import Progress
from plait._einsum.parse.signature import scalars_for
from plait._einsum.sparse.lowering.steps import Settings
from plait._einsum.sparse.request import SparseRequest
from plait._einsum.sparse.slices import Slices
from plait._matrix.matrix import SparseMatrix
from plait._runtime.arrays import Array, Dense, tensor_kind
from plait._runtime.arrays.overlap import overlap
from plait._runtime.numbers.scalars import on_device
from plait._runtime.places import Place

UNPLANNED = "a contraction with a sparse operand and no plan"
_COPYING = "a contraction without out=, or on operands that overlap, must be copied or are not laid out as planned,"


class Call(ExitStack):
    """While a call is open, `arrays` has the result and dense operands as NumPy's or CuPy's, where the work is."""

    def __init__(
        self,
        request: SparseRequest,
        operands: Sequence[Dense],
        model: Dense,
        out: Dense | SparseMatrix | None,
        alpha: Any,
        beta: Any,
        stream: int | None,
    ) -> None:
        super().__init__()
        self._request, self._operands, self._model, self._alpha, self._beta = request, operands, model, alpha, beta
        self._target = out if isinstance(out, Dense) else None
        factors = scalars_for(request, alpha, beta, has_out=out is not None)
        self._storages = [matrix._view.storage for matrix in request.matrices if matrix is not None]
        self._also_read = [
            *on_device(alpha=factors[0], beta=factors[1]).values(),
            *(a.external_values for a in self._storages),
        ]
        leaders = [model, *operands] if operands or request.has_tensors else []
        self.place = Place.on(
            request.device, *leaders, self._target, *self._also_read, stream=stream, allocator=request.options.allocator
        )
        self._reads_out, self._may_allocate = bool(factors[1]), False
        self._result: Any = None  # a new one, if the steps write it where the user gets it
        self._writes_in_place = True
        self.arrays: list[Any] = [None if self._target else out]

    def __enter__(self) -> Call:
        with ExitStack() as on_failure:
            on_failure.push(self)
            if self.place.gpu:
                self.enter_context(self.place.gpu.made_current())
                self.enter_context(self.place.in_order())
            if not self._request.is_sparse:
                self.arrays[0] = self._result_array()
            if not self.place.gpu or not all(map(self._lies_here, self._operands)):
                self._work()
            self.arrays += map(self.place.fetch, self._operands)
            on_failure.pop_all()
        return self

    def _lies_here(self, dense: Dense) -> bool:
        if self.place.gpu:
            return dense.is_stream_ordered and dense.device == self.place.device and dense.address != 0
        return not dense.framework.reads_a_copy(dense)

    def _work(self) -> None:
        """Lets the call allocate from here on."""
        if not self._may_allocate:
            self._may_allocate = True
            self.enter_context(self.place.allocating(_COPYING if self.place.gpu else self._request.title))

    def _result_array(self) -> Array:
        request, target, model = self._request, self._target, self._model
        if target:
            target.framework.prepare_to_write(target)
            return target.framework.read(target) if self._lies_here(target) else self._stand_in()
        if not model.is_stream_ordered or model.device != request.device:
            request.require_room_for_result(model)
            return self._stand_in()
        with replace(self.place, allocator=None).allocating(_COPYING):
            self._result, array = self.place.empty_like_kind(model, request.network.shape, request.dtype)
        return array

    def _stand_in(self) -> Array:
        self._work()
        self._writes_in_place, array = False, self.place.result(self._request.network.shape, self._request.dtype)
        if self._target and self._reads_out:
            array[...] = self.place.fetch(self._target)
        return array

    def slices(self, progress: Progress, constants: Collection[int] = (), **traits: bool) -> Slices:
        """Makes and prepares the steps of the slices. `traits` are the flags of `Settings`."""
        request, stream = self._request, self.place.stream
        if self.place.gpu:
            self.place.gpu.refuse_capture(stream, UNPLANNED)
        sparse, dense = (request.options_among(names, stream) for names in (SPARSE_BACKENDS, TENSOR_BACKENDS))
        settings = Settings(self.place, sparse, dense, **traits)
        slices = Slices(request, self.arrays, self._model, settings, constants, progress)
        slices.prepare(self._alpha, self._beta)
        return slices

    def run(
        self, slices: Slices, progress: Progress, in_turn: Callable[[Callable[[], Any]], Any], *, may_copy: bool = False
    ) -> Any:
        """Runs `slices`. `in_turn` calls its argument once their memory is free. `may_copy` lets views be copies."""
        arrays, place = self.arrays, self.place
        if may_copy:
            self._work()
        if self._target and self._writes_in_place:
            is_unfit = slices.merges_result and not arrays[0].flags.c_contiguous
            if is_unfit or (slices.writes_in_parts and self._overlaps(self._target)):
                arrays[0] = self._stand_in()
        result = in_turn(lambda: slices.run(arrays, self._alpha, self._beta, place.stream, progress))
        for dense in self._operands:
            place.finish_reading(dense)
        if not self._request.is_sparse:
            return self._in_kind()
        if arrays[0] is None:
            result._view.storage.tensor_kind = tensor_kind(place.device, self._model, *self._operands)
        return result

    @property
    def is_direct(self) -> bool:
        """Says whether the call has run on the user's own memory alone."""
        return not self._may_allocate

    def _overlaps(self, target: Dense) -> bool:
        if self.place.gpu:
            others = [each for each in (*self._operands, *self._also_read) if each and each.address]
            lent = [each.values for each in self._storages if each.borrowed and each.gpu]
            return any(overlap(each, target) for each in others) or any(
                self.place.xp.may_share_memory(each, self.arrays[0]) for each in lent
            )
        others = [*self.arrays[1:], *(storage.values for storage in self._storages)]
        return any(np.may_share_memory(each, self.arrays[0]) for each in others)

    def _in_kind(self) -> Any:
        if self._writes_in_place:
            return self._target.source if self._target else self._result
        return self.place.deliver(self.arrays[0], self._model, self._target)
