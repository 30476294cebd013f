"""A triangular solve with leading axes, as one ordinary solve.

One matrix takes all right-hand sides as columns. A batch becomes the blocks of a block-diagonal matrix.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from plait._core.choice import Choice
from plait._execution.batches.task import as_stack
from plait._execution.batches.work import BatchWork
from plait._execution.dense_results.call import DenseResultCall
from plait._execution.dense_results.diagonal import SingularError, singular
from plait._matrix.matrix import SparseMatrix, from_view, on_pattern
from plait._matrix.pattern import Pattern
from plait._matrix.view import Part
from plait._runtime.arrays import Array, Dense, describe
from plait._runtime.numbers.scalars import Factor
from plait._runtime.numbers.sparse_types import index_dtype
from plait._runtime.places import Place

if TYPE_CHECKING:
    from plait._execution.batches.call import BatchCall


class BatchSolve(BatchWork):
    doing = "a solve with leading axes"
    _triangle: Any

    def _prepare(self, call: BatchCall, place: Place, planned: bool) -> None:
        self._operation, self._options, self._planned = call.operation, call.options, planned
        (self._triangle,), (b,) = call.matrices, call.dense.values()
        self._blocks: Array = None  # their values
        self._title, self.choice = "a solve", Choice("none", "", ("there is nothing to solve",))
        if 0 in self.shape:
            return
        if self._triangle.ndim > 2:
            self._triangle = self._block_diagonal(place)
        if planned:
            with place.allocating("making a plan"), self._naming_members():
                product = self._solve_for(b, place).counted(place, 0)[0].first
            self.choice, self.kernel, self._title = product.choice, product.kernel, product.title

    @property
    def title(self) -> str:
        return f"{self._title}, for a result of shape {self.shape}"

    @property
    def workspace_bytes(self) -> int:
        return 0 if self._blocks is None else self._triangle._view.storage.nbytes

    def close(self) -> None:
        with self._locked():
            super().close()
            self._blocks = self._triangle = None

    @contextmanager
    def _naming_members(self) -> Iterator[None]:
        try:
            yield
        except SingularError as error:
            if self._blocks is None:
                raise
            member, row = divmod(error.row, self.task.entries.shape[0])
            raise singular(row, f"{error.fault} in the batch's matrix {member}") from None

    def _with_scale(self, alpha: Factor) -> Factor:
        return alpha  # the triangle keeps its scale

    def _block_diagonal(self, place: Place) -> SparseMatrix:
        view, count, stored = self.task.entries, math.prod(self.batch), self._steps[-1].selection.pattern
        size = stored.shape[0]

        def repeated() -> Pattern:
            with place.allocating(self.doing) as xp:
                members = xp.arange(count, dtype=index_dtype(count * size, count * stored.nnz))[:, None]
                indptr = xp.zeros(count * size + 1, members.dtype)
                indptr[1:] = (stored.indptr[1:] + members * stored.nnz).ravel()
                indices = (stored.indices + members * size).ravel().astype(members.dtype, copy=False)
                place.wait()
            return Pattern((count * size,) * 2, indptr, indices, stored.longest_row)

        pattern, dtype = stored.derive(place, ("blocks", count), repeated, keep=False), self._steps[-1].dtype
        with place.allocating(self.doing) as xp:
            self._blocks = xp.empty(pattern.nnz, dtype)
        whole = on_pattern(pattern, self._blocks, place.stream if place.gpu else None)
        parts = (Part("triangle", view.parts[-1].lower, dtype, 1.0),)
        return from_view(replace(view, storage=whole._view.storage, shape=pattern.shape, parts=parts), whole._plans)

    def _solve_for(self, b: Dense, place: Place) -> DenseResultCall:
        given = as_stack(place.fetch(b), self.task.result)
        given = place.xp.broadcast_to(given, self.batch + given.shape[-2:])
        if self._blocks is None:
            columns = place.xp.moveaxis(given, -2, 0).reshape(given.shape[-2], -1)
        else:
            values = place.fetch(self._values(self.task.entries.storage, place))
            self._blocks.reshape(*self.batch, -1)[...] = values
            columns = given.reshape(-1, given.shape[-1])
        options = self._options._replace(stream=place.stream if place.gpu else None)
        operands, out = (self._triangle, describe(columns, "b")), place.xp.empty(columns.shape, self.dtype)
        return DenseResultCall(self._operation, operands, describe(out, "out"), 1, 0, options)

    def _compute(self, dense: Sequence[Dense], out: Dense | None, alpha: Factor, beta: Factor, place: Place) -> Any:
        if 0 in self.shape:
            return self._delivered(place.xp.empty(self.shape, self.dtype), dense, out, place)
        inner = self._solve_for(dense[0], place)
        inner.alpha = alpha
        with self._naming_members():
            found = inner.run()
        if self._blocks is None:
            found = place.xp.moveaxis(found.reshape(len(found), *self.batch, -1), 0, -2)
        result = self._delivered(found.reshape(self.shape), dense, out, place)
        if self._planned:  # the next run overwrites the blocks, on whatever stream
            place.wait()
        return result
